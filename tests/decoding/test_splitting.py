"""Samples that run alone, and requests that differ only in numbers."""

from dataclasses import dataclass, replace
from functools import cache

import pytest
import torch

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
    Warp,
)
from decodelab.decoding.contrast import Contrast
from decodelab.decoding.selection import Selection
from decodelab.decoding.wrapper import Wrapper
from decodelab.engine.protocol.strategy import identity
from tests.cache_free import letter_tokenizer
from tests.models import blurred, shared
from tests.references import close

PROMPT, OPTIONS = [4, 8, 15, 4, 8], {"max_new_tokens": 8, "eos_token_id": 3}


class InOrder(Selection):
    splittable = True

    def scores(self, outputs, request):
        return [0.0] * len(outputs)


@cache
def draft():
    return blurred(shared())


AROUND = {
    "alone": lambda base: base,
    "wrapper": lambda base: Wrapper(base=base),
    "selection": lambda base: InOrder(base=base),
    "guidance": lambda base: Guidance(2.0, base=base),
    "dola": lambda base: DoLa([0, 1], 0.01, base=base),
    "contrastive": lambda base: ContrastiveDecoding(shared(seed=1), 0.01, base=base),
    "ngram": lambda base: Speculative("ngram", 3, base),
    "tree": lambda base: Speculative(draft(), 3, base, branching=[2], adaptive=True),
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


@pytest.mark.parametrize(
    "strategy",
    [BestOfN(base=BeamHF()), Guidance(base=Greedy()), Speculative()],
    ids=lambda strategy: type(strategy).__name__,
)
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


NUMBERS = {
    "temperature": [{"temperature": t} for t in (0.3, 1.0, 2.5, 1e-40, 1.1)],
    "nucleus": [{"temperature": 0}, {"top_p": 0.5}, {"temperature": 3, "top_p": 0.9}],
    "all": [
        {"temperature": 2, "top_k": 3, "top_p": 0.95, "min_p": 0.01},
        {"temperature": 0.8, "top_k": 10**6, "top_p": 0.6, "min_p": 0.1},
        {"temperature": 4, "top_k": 12, "top_p": 0.99, "min_p": 0.5},
    ],
    "typical": [{"temperature": t, "top_k": k, "typical_p": 0.8} for t, k in ((0.5, 4), (3, 9))],
}


def groups(strategies):
    split = [strategy.split_seed()[0].split_settings() for strategy in strategies]
    return len({(identity(strategy), *settings) for strategy, settings in split})


def assert_equal_to_whole(strategies, monkeypatch):
    engine, requests = Engine(shared(), letter_tokenizer()), [Request(PROMPT, one) for one in strategies]
    split = engine.generate(requests, **OPTIONS)
    for kind in Sampling, BeamHF:
        monkeypatch.setattr(kind, "split_settings", lambda self: (self, {}))
    whole = engine.generate(requests, **OPTIONS)
    assert [outcomes(one) for one in split] == [outcomes(one) for one in whole]
    assert [score for one in split for score in scores(one)] == close([score for one in whole for score in scores(one)])
    assert len({str((outcomes(one), scores(one))) for one in split}) > 1


@pytest.mark.parametrize("numbers", NUMBERS)
@pytest.mark.parametrize("name", AROUND)
def test_samples_that_differ_in_numbers_step_together_and_keep_their_outputs(name, numbers, pace, monkeypatch):
    strategies = [AROUND[name](Sampling(2, 0, **given)) for given in NUMBERS[numbers]]
    assert groups(strategies) == (2 if (name, numbers) == ("tree", "temperature") else 1)  # one has no rule at all
    assert_equal_to_whole(strategies, monkeypatch)


@pytest.mark.parametrize("early_stopping", [False, "never"])
@pytest.mark.parametrize(("width", "sampled"), [(3, False), (3, True), (1, True)])
def test_beams_that_differ_in_numbers_step_together(width, sampled, early_stopping, pace, monkeypatch):
    strategies = [
        BeamHF(width, penalty, early_stopping, width, sampling=Sampling(1, 0, heat, top_k) if sampled else None)
        for penalty, heat, top_k in [(1, 1, 9), (0, 0.5, 3), (-1.5, 2, 1), (2, 3, 20), (0.6, 1.5, 5)]
    ]
    assert groups(strategies) == 1
    assert_equal_to_whole(strategies, monkeypatch)


def test_a_length_penalty_divides_as_a_plain_power_does():
    length = torch.arange(1, 2**17)[None]
    for penalty in 1, 0, 0.5, 0.6, 2, 3, -0.5, -1, -2:
        divisor = BeamHF()._divisor(length, torch.tensor([[penalty]], dtype=torch.float64))
        assert torch.equal(divisor, (length.double() ** penalty).float())


def test_a_subclass_sees_its_true_numbers_outside_steps_too():
    class Noting(Sampling):
        def select_outputs(self, outputs, request):
            return [replace(one, score=self.temperature) for one in outputs]

    class Peeking(Selection):
        def scores(self, outputs, request):
            return [self.base.temperature] * len(outputs)

    class Penalised(BeamHF):
        def select_outputs(self, outputs, request):
            return [replace(one, score=self.length_penalty) for one in outputs]

    strategies = Noting(temperature=0.25), Peeking(base=Sampling(temperature=0.25)), Penalised(2, 0.25)
    results = Engine(shared(), letter_tokenizer()).generate([Request(PROMPT, one) for one in strategies], **OPTIONS)
    assert [scores(one) for one in results] == [[0.25]] * 3


def test_a_sampling_that_was_not_split_ignores_the_settings_of_another():
    @dataclass(frozen=True)
    class Second(Wrapper):
        def split_settings(self):
            return self, {"temperature": 50.0}

    engine, base = Engine(shared()), Sampling(4, 0, 0.5)
    (ours,), (plain,) = (engine.generate([PROMPT], one, **OPTIONS) for one in (Second(base=base), base))
    assert outcomes(ours) == outcomes(plain)


@pytest.mark.parametrize("method", ["warp", "draw"])
def test_a_warp_with_a_tensor_of_another_shape_is_refused(method):
    class Misshapen(Greedy):
        capturable = False

        def step_batch(self, rows):
            warp = Warp(top_p=rows.score.new_ones(7))
            return rows.warp(rows.logits, warp) if method == "warp" else rows.draw(rows.length, warp=warp)

    with pytest.raises(ValueError, match=r"Warp.top_p must be a number, or a tensor of the shape \[1\]"):
        Engine(shared()).generate([PROMPT], Misshapen(), **OPTIONS)
