"""Samples that run alone, and requests that differ only in numbers."""

from dataclasses import dataclass, replace

import pytest

from decodelab import (
    BeamHF,
    BestOfN,
    ContrastiveDecoding,
    DoLa,
    Engine,
    Greedy,
    Guidance,
    Request,
    Sampling,
    Speculative,
)
from decodelab.decoding.contrast import Contrast
from decodelab.decoding.selection import Selection
from decodelab.decoding.wrapper import Wrapper
from tests.cache_free import letter_tokenizer
from tests.models import blurred, shared
from tests.references import close

PROMPT, OPTIONS = [4, 8, 15, 4, 8], {"max_new_tokens": 8, "eos_token_id": 3}


class InOrder(Selection):
    def scores(self, outputs, request):
        return [0.0] * len(outputs)


AROUND = {
    "alone": lambda base: base,
    "wrapper": lambda base: Wrapper(base=base),
    "selection": lambda base: InOrder(base=base),
    "guidance": lambda base: Guidance(2.0, base=base),
    "dola": lambda base: DoLa([0, 1], 0.01, base=base),
    "contrastive": lambda base: ContrastiveDecoding(shared(seed=1), 0.01, base=base),
    "ngram": lambda base: Speculative("ngram", 3, base),
    "tree": lambda base: Speculative(blurred(shared()), 3, base, branching=[2], adaptive=True),
}


def outcomes(result):
    return [(one.token_ids, one.extras) for one in result.outputs]


def scores(result):
    return [one.score for one in result.outputs]


@pytest.mark.parametrize("name", AROUND)
def test_one_sample_with_the_seed_plus_i_is_sample_i(name, pace):
    engine = Engine(shared(), letter_tokenizer())
    whole, *seeded = (AROUND[name](Sampling(3, seed, 1.5, top_p=0.95)) for seed in (7, 7, 8, 9))
    assert whole.bounds(8).independent
    (together,) = engine.generate([PROMPT], whole, **OPTIONS)
    alone = engine.generate([Request(PROMPT, one.one_sample()) for one in seeded], **OPTIONS)
    assert [outcomes(one) for one in alone] == [[outcome] for outcome in outcomes(together)]
    assert [scores(one)[0] for one in alone] == close(scores(together))
    assert len({tuple(one.token_ids) for one in together.outputs}) == 3


class Choosing:
    def choose(self, rows, parent, seed, scores=None):
        return super().choose(rows, parent, seed * 0 + self.n, scores)


class Mixed(Choosing, Sampling):
    pass


class Inheriting(Mixed):
    pass


class Stepping(Wrapper):
    def step_batch(self, rows):
        return self.base.step_batch(rows)


class Averaging(Contrast):
    def scores(self, rows):
        return rows.logits + rows.logits.mean(1, keepdim=True)


class Deeper(Speculative):
    def _adapted_reach(self, reach, proposed, accepted):
        return reach.amax(1, keepdim=True).expand_as(reach)


WHOLE = [
    Mixed(3),
    Inheriting(3),
    Stepping(base=Sampling(3)),
    Averaging(base=Sampling(3)),
    Deeper(base=Sampling(3)),
    BestOfN(base=Mixed(3)),
]


@pytest.mark.parametrize("strategy", WHOLE, ids=lambda strategy: type(strategy).__name__)
def test_a_subclass_that_changes_a_step_stays_whole(strategy):
    assert strategy.bounds(8).lanes
    assert not strategy.bounds(8).independent
    assert strategy.one_sample() is None
    assert strategy.split_settings() == (strategy, {})


@pytest.mark.parametrize("strategy", [BestOfN(base=BeamHF()), Guidance(base=Greedy()), Speculative()], ids=str)
def test_a_wrapper_is_no_more_independent_than_its_base(strategy):
    assert not strategy.bounds(8).independent
    assert strategy.one_sample() is None


def test_a_subclass_splits_if_it_leaves_the_steps_alone_or_says_so():
    @dataclass(frozen=True)
    class Reversed(Sampling):
        n: int = 5

        def select_outputs(self, outputs, request):
            return outputs[::-1]

    class Promising(Stepping):
        splittable = True

    class Overriding(Promising):
        def step_batch(self, rows):
            return super().step_batch(rows)

    assert Reversed().one_sample() == Reversed(1)
    assert Promising(base=Reversed()).bounds(8).independent
    assert Promising(base=Reversed()).one_sample() == Promising(base=Reversed(1))
    assert not Overriding(base=Reversed()).bounds(8).independent


def test_a_subclass_that_declares_independence_in_its_bounds_keeps_its_n():
    class Declaring(Mixed):
        def bounds(self, max_new_tokens):
            return replace(super().bounds(max_new_tokens), independent=True)

    assert BestOfN(base=Declaring(3)).bounds(8).independent
    assert BestOfN(base=Declaring(3)).one_sample() is None


def test_one_sample_of_a_subclass_with_a_constructor_keeps_its_attributes():
    class Longest(Selection):
        def __init__(self, count):
            super().__init__(base=Sampling(count))
            self.count = count

    one = Longest(4).one_sample()
    assert (one.base, one.count) == (Sampling(1), 4)
