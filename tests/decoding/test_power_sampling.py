import asyncio
import math
from collections import Counter

import pytest

from decodelab import Engine, PowerSampling, Sampling, check_strategy, program
from tests.models import table_model
from tests.statistics import p_value

PROMPT, EOS, LENGTH, ALPHA = [1], 0, 3, 2.0
ROWS = {
    (0, 1): [0.2, 0.45, 0.35],
    (1, 1): [0.3, 0.4, 0.3],
    (1, 2): [0.1, 0.1, 0.8],
    (2, 1): [0.3, 0.3, 0.4],
    (2, 2): [0.05, 0.9, 0.05],
}


def powered(eos=EOS, banned=None):
    """Every output, with its share of p ** ALPHA."""
    weights, waiting = {}, [((), 1.0)]
    for tokens, p in waiting:
        if len(tokens) == LENGTH or tokens[-1:] == (eos,):
            weights[tokens] = p**ALPHA
        else:
            row = ROWS.get((len(tokens), [*PROMPT, *tokens][-1]), [1 / 3] * 3)
            waiting += [((*tokens, token), p * row[token]) for token in range(3) if token != banned]
    return {tokens: weight / sum(weights.values()) for tokens, weight in weights.items()}


def fit(outputs, target):
    counts = Counter(tuple(one.token_ids) for one in outputs)
    assert counts.keys() <= target.keys()
    return p_value([counts[tokens] for tokens in target], list(target.values()))


@program
async def one_move(node, method):
    """From each of many texts that are drawn from the target."""
    q, target = Sampling(600, temperature=1 / ALPHA), powered()
    hot = await node.generate(q, logprobs=0, logprobs_of="processed")
    texts = {tuple(one.token_ids): one for one in hot}
    known = [tokens for tokens in target if tokens in texts]
    assert sum(target[tokens] for tokens in known) > 0.995
    starts = [texts[tokens] for tokens in node.random.choices(known, [target[one] for one in known], k=1200)]
    moved = await asyncio.gather(*(method.move(start, LENGTH, node.random) for start in starts))
    assert sum(new.token_ids != old.token_ids for new, old in zip(moved, starts, strict=True)) > 200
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
    return Engine(table_model(3, ROWS))


@pytest.mark.parametrize("kind", [PowerSampling, IgnoresLengths, IgnoresTheProposal, AcceptsAll])
def test_one_move_leaves_the_target_unchanged_unless_it_has_a_planted_fault(kind, engine):
    (result,) = engine.generate([PROMPT], one_move(kind(ALPHA)), max_new_tokens=LENGTH, eos_token_id=EOS, seed=0)
    p = fit(result.outputs, powered())
    assert p > 0.01 if kind is PowerSampling else p < 1e-4


@pytest.mark.parametrize("moves", [0, 10])
def test_blocks_and_moves_reach_the_target_under_a_ban_and_a_temperature_alone_does_not(moves, engine):
    method = PowerSampling(ALPHA, moves, block_size=2)
    results = engine.generate([PROMPT] * 150, method, max_new_tokens=LENGTH, suppress_tokens=[0], seed=0)
    outputs = [result.outputs[0] for result in results]
    assert {one.extras["proposed"] for one in outputs} == {2 * moves}
    p = fit(outputs, powered(eos=None, banned=0))
    assert p > 0.01 if moves else p < 1e-4


def test_at_a_power_of_one_every_move_between_equal_lengths_is_accepted(engine):
    (result,) = engine.generate([PROMPT], PowerSampling(1.0, 5, 2), max_new_tokens=5, seed=0)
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
