"""Subclasses of `Greedy` and `Sampling` as the base of another strategy."""

from dataclasses import dataclass

import pytest

from decodelab import Engine, Greedy, Guidance, Sampling, Speculative
from tests.models import shared
from tests.references import assert_same


class Even:
    def choose(self, rows, parent, seed, scores=None):
        token, found = super().choose(rows, parent, seed, scores)
        return token - token % 2, found


class EvenGreedy(Even, Greedy):
    pass


class EvenSampling(Even, Sampling):
    pass


@dataclass(frozen=True)
class Nucleus(Sampling):
    top_p: float = 0.8


class Stepping(Greedy):
    def step_batch(self, rows):
        return super().step_batch(rows)


@pytest.mark.parametrize(
    "base", [EvenGreedy(), EvenSampling(2, 0), Nucleus(2, 0)], ids=lambda base: type(base).__name__
)
@pytest.mark.parametrize("around", [Speculative, lambda base: Guidance(1.0, base=base)], ids=["ngram", "guidance"])
def test_a_subclass_keeps_its_own_choice(around, base, pace):
    engine, prompts = Engine(shared()), [[2, 4, 2, 4, 2], [1]]
    alone = engine.generate(prompts, base, max_new_tokens=8)
    assert_same(engine.generate(prompts, around(base=base), max_new_tokens=8), alone)
    assert isinstance(base, Even) == all(token % 2 == 0 for one in alone for token in one.outputs[0].token_ids)


@pytest.mark.parametrize(
    ("make", "method"),
    [
        (lambda: Guidance(base=Stepping()), "Stepping.step_batch"),
        (lambda: Speculative(base=Stepping()), "Stepping.step_batch"),
        (lambda: Speculative(shared(), base=EvenSampling()), "EvenSampling.choose"),
    ],
)
def test_a_method_that_would_be_passed_over_is_refused(make, method):
    with pytest.raises(TypeError, match=f"{method} would not run"):
        make()
