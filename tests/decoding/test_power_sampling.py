import asyncio
import math
from collections import Counter

import pytest

from decodelab import Engine, PowerSampling, Sampling, check_strategy, program, toy_model
from tests.statistics import p_value

LENGTH, ALPHA = 3, 2.0
TABLE = {
    "q": {"<eos>": 0.2, "a": 0.45, "b": 0.35},
    "q a": {"<eos>": 0.3, "a": 0.4, "b": 0.3},
    "q b": {"<eos>": 0.1, "a": 0.1, "b": 0.8},
    "a": {"<eos>": 0.3, "a": 0.3, "b": 0.4},
    "b": {"<eos>": 0.05, "a": 0.9, "b": 0.05},
}


def powered(words=("<eos>", "a", "b")):
    """Every output of those words, with its share of p ** ALPHA."""
    weights, waiting = {}, [([], 1.0)]
    for path, p in waiting:
        if len(path) == LENGTH or path[-1:] == ["<eos>"]:
            weights[" ".join(word for word in path if word != "<eos>")] = p**ALPHA
        else:
            row = TABLE.get(" ".join(["q", *path])) or TABLE[path[-1]]
            waiting += [([*path, word], p * row[word]) for word in words]
    return {text: weight / sum(weights.values()) for text, weight in weights.items()}


def fit(outputs, target):
    counts = Counter(one.text for one in outputs)
    assert counts.keys() <= target.keys()
    return p_value([counts[text] for text in target], list(target.values()))


@program
async def three_moves(node, method):
    """From each of many texts that are drawn from the target."""
    q, target = Sampling(600, temperature=1 / ALPHA), powered()
    hot = await node.generate(q, logprobs=0, logprobs_of="processed")
    texts = {one.text: one for one in hot}
    known = [text for text in target if text in texts]
    assert sum(target[text] for text in known) > 0.995
    starts = [texts[text] for text in node.random.choices(known, [target[one] for one in known], k=400)]
    moved = starts
    for _ in range(3):
        moved = await asyncio.gather(*(method.move(one, LENGTH, node.random) for one in moved))
    assert sum(new.token_ids != old.token_ids for new, old in zip(moved, starts, strict=True)) > 100
    return moved


class IgnoresLengths(PowerSampling):
    def _log_weight(self, node, start):
        return super()._log_weight(node, start) + math.log(len(node))


class IgnoresTheProposal(PowerSampling):
    def _log_weight(self, node, start):
        return self.alpha * sum(node.token_logprobs[start:]) - math.log(len(node))


class AcceptsAll(PowerSampling):
    def _log_weight(self, node, start):
        return 0.0


@pytest.fixture(scope="module")
def engine():
    return Engine(*toy_model(TABLE))


@pytest.mark.parametrize("kind", [PowerSampling, IgnoresLengths, IgnoresTheProposal, AcceptsAll])
def test_moves_leave_the_target_unchanged_unless_they_have_a_planted_fault(kind, engine):
    (result,) = engine.generate(["q"], three_moves(kind(ALPHA)), max_new_tokens=LENGTH, seed=0)
    p = fit(result.outputs, powered())
    assert p > 0.01 if kind is PowerSampling else p < 1e-4, p


@pytest.mark.parametrize("moves", [0, 10])
def test_blocks_and_moves_reach_the_target_under_a_ban_and_a_temperature_alone_does_not(moves, engine):
    method = PowerSampling(ALPHA, moves, block_size=2)
    results = engine.generate(["q"] * 100, method, max_new_tokens=LENGTH, min_new_tokens=LENGTH, seed=0)
    outputs = [result.outputs[0] for result in results]
    assert {one.extras["proposed"] for one in outputs} == {2 * moves}
    p = fit(outputs, powered(["a", "b"]))
    assert p > 0.01 if moves else p < 1e-4, p


def test_at_a_power_of_one_every_move_between_equal_lengths_is_accepted(engine):
    (result,) = engine.generate(["q"], PowerSampling(1.0, 5, 2), max_new_tokens=5, ignore_eos=True, seed=0)
    (output,) = result.outputs
    assert (len(output.token_ids), output.extras) == (5, {"proposed": 15, "accepted": 15})
    assert output.score == output.logprob


@pytest.mark.parametrize("wrong", [{"alpha": 0}, {"alpha": "4"}, {"moves": -1}, {"block_size": 0}])
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        PowerSampling(**wrong)


def test_it_passes_the_check():
    report = check_strategy(PowerSampling(moves=2, block_size=3), ["12 34", "3"], max_new_tokens=5)
    assert report.passed, report
