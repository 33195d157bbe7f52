"""Speculation with a model whose numbers overflow, as they may in float16."""

import math
import random
from collections import Counter
from dataclasses import dataclass

import pytest
import torch
from transformers import LogitNormalization

from decodelab import Drafter, Engine, Greedy, Processor, Request, Sampling, Speculative
from tests.models import DEVICE, VOCAB, blurred, shared, spoiled, table_model, tiny
from tests.references import assert_same, random_prompt
from tests.statistics import p_value
from tests.sweeps import sweep

shapes = pytest.mark.parametrize("branching", [[], [3]], ids=["chain", "tree"])


@shapes
def test_nan_in_the_draft_model_costs_acceptance_alone(branching, pace):
    engine, prompts = Engine(shared(), block_size=2), [[7, 1, 2], [1, 2]]
    plain = engine.generate(prompts, Greedy(), suppress_tokens=[7])
    strategy = Speculative(spoiled(blurred(shared()), 7), 3, branching=branching)
    bad, good = results = engine.generate(prompts, strategy, suppress_tokens=[7])
    assert_same(results, plain)
    assert bad.outputs[0].extras["accepted"] < good.outputs[0].extras["accepted"]


@pytest.mark.parametrize("base", [Greedy(), Sampling(top_k=1)], ids=["greedy", "sampling"])
@pytest.mark.parametrize("overflow", [math.nan, math.inf])
@pytest.mark.parametrize(
    "options",
    [{"logits_processor": LogitNormalization()}, {"prefix_allowed_tokens_fn": lambda _, ids: [1, 2, 3]}],
    ids=["processor", "allowed tokens"],
)
def test_a_processor_is_not_blamed_for_the_drafts_overflow(options, overflow, base):
    engine, draft = Engine(shared()), tiny()
    draft.lm_head = torch.nn.Linear(32, VOCAB, device=DEVICE).requires_grad_(False)
    draft.lm_head.bias[4] = overflow
    results = engine.generate([[1, 2]], Speculative(draft, 3, base, branching=[2]), **options)
    assert_same(results, engine.generate([[1, 2]], base, **options))


@pytest.mark.parametrize("strategy", [Greedy(), Speculative()], ids=["plain", "speculative"])
def test_nor_for_the_main_models(strategy):
    (result,) = Engine(spoiled(tiny(), 7)).generate([[7]], strategy, logits_processor=LogitNormalization())
    assert "the model's logits hold NaN" in result.error


@dataclass(frozen=True)
class Overflowing(Drafter):
    first: float

    def scores(self, nodes):
        return torch.tensor([self.first, 1.0, 0.0, -1.0], device=DEVICE).expand(*nodes.length.shape, 4)


@shapes
@pytest.mark.parametrize("score", [math.nan, math.inf])
def test_draft_scores_that_are_no_distribution_leave_the_targets_alone(score, branching):
    exact, strategy = [0.1, 0.2, 0.3, 0.4], Speculative(Overflowing(score), 2, Sampling(n=100), branching=branching)
    results = Engine(table_model(4, {}, exact)).generate([[0]] * 4, strategy, max_new_tokens=6, seed=0)
    tokens = Counter(token for result in results for output in result.outputs for token in output.token_ids[1:])
    assert tokens.total() == 2000
    assert p_value([tokens[token] for token in range(4)], exact) > 0.001


@dataclass(frozen=True)
class Unlucky(Drafter):
    """Guesses the token VOCAB where the prompt ends in 1, and else 3."""

    reads_prompt = True

    def guess(self, nodes, count):
        return torch.where(nodes.prompt[:, -1, None, None] == 1, VOCAB, 3).expand(-1, nodes.width, count)


@pytest.mark.parametrize("family", sweep(["llama", "gpt2", "gemma2", "deepseek_v32"], quick=["llama", "deepseek_v32"]))
@pytest.mark.parametrize("base", [Greedy(), Sampling(top_k=1)], ids=["greedy", "sampling"])
def test_nan_in_the_target_at_a_rejected_guess_changes_nothing(family, base, pace):
    engine = Engine(spoiled(tiny(family, vocab_size=VOCAB + 1), VOCAB), block_size=2)
    requests = [Request([5, 1], suppress_tokens=[VOCAB]), Request([5, 2], suppress_tokens=[VOCAB])]
    assert_same(engine.generate(requests, Speculative(Unlucky(), base=base), seed=0), engine.generate(requests, base))


@shapes
@pytest.mark.parametrize("cache_tokens", [None, 96], ids=["roomy", "preempting"])
def test_a_request_meets_the_targets_nan_just_when_plain_decoding_does(branching, cache_tokens, pace):
    model, rng = spoiled(tiny(), 7), random.Random(0)
    prompts = [[token for token in random_prompt(rng, 6) if token != 7] or [1] for _ in range(24)]
    plain = Engine(model).generate(prompts, Greedy(), max_new_tokens=10)
    engine = Engine(model, cache_tokens=cache_tokens, block_size=2)
    results = engine.generate(prompts, Speculative(blurred(shared(), 0.1), 3, branching=branching), max_new_tokens=10)
    causes = [[result.error and result.error.partition(", ")[2] for result in each] for each in (results, plain)]
    assert causes[0] == causes[1]
    assert set(causes[0]) == {None, "the model's logits hold NaN or infinity"}
    assert_same(*([result for result in each if not result.error] for each in (results, plain)))
    assert bool(engine.stats.preemptions) == bool(cache_tokens)


def test_nan_in_the_target_lets_no_banned_guess_reach_a_grammar():
    class Twos(Processor):
        def start(self, prompt_ids):
            return None

        def advance(self, state, token):
            assert token == 2

        def __call__(self, states, scores):
            return scores + (torch.arange(VOCAB, device=DEVICE) == 2).log()

    (result,) = Engine(spoiled(tiny(), 2)).generate([[5]], Speculative(Unlucky()), logits_processor=Twos())
    assert "the model's logits hold NaN" in result.error
