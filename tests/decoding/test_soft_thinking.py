import math
from dataclasses import replace

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from decodelab import BeamHF, BestOfN, Engine, Greedy, Request, Sampling, SoftThinking, Speculative, check_strategy
from decodelab.engine.runner import paths
from decodelab.engine.scheduling.forecast import Forecast
from tests.cache_free import embedded, ended, letter_tokenizer, logits_after, noise, processed, random_requests
from tests.models import VOCAB, scripted_model, shared
from tests.references import assert_matches, assert_same


def steady():
    """A concept feeds rounding back. With the usual larger weights, HF's own float32 and float64 soon part."""
    return shared(initializer_range=0.15)


def soft_thinking(model, request, sample):
    """A sample's tokens and its score, and how its thinking ended."""
    strategy, base, end = request.strategy, request.strategy.base, list(request.strategy.end_of_thinking)
    tokens, fed, score, calm, ending = [], [], 0.0, 0, None
    while not ended(request, tokens):
        logits = logits_after(model, request.prompt, fed)
        scores = tempered = processed(logits, request, tokens) / base.temperature
        for rule in TopKLogitsWarper(base.top_k), TopPLogitsWarper(base.top_p), MinPLogitsWarper(base.min_p):
            scores = rule(None, scores[None])[0]
        concept = None
        if ending:
            token = int((scores + noise(base.seed + sample, len(tokens))).argmax())
        else:
            entropy = torch.distributions.Categorical(logits=tempered).entropy()
            calm = calm + 1 if entropy < strategy.entropy_threshold or calm >= strategy.patience else 0
            best = scores.topk(strategy.num_tokens)
            closer = end[max(n for n in range(len(end)) if tokens[len(tokens) - n :] == end[:n])]
            forced = calm >= strategy.patience and tempered[closer] > -math.inf
            token = closer if forced else int(best.indices[0])
            if [*tokens, token][-len(end) :] == end:
                ending = "cold stop" if forced else "its own"
            elif not forced:
                concept = best.values.softmax(0) @ embedded(model, best.indices.tolist()).double().cpu()
        tokens.append(token)
        fed.append(embedded(model, [token])[0] if concept is None else concept)
        score += float(logits.log_softmax(0)[token])
    return tokens, score, ending


def long_requests(name, count):
    def strategy(rng):
        base = Sampling(rng.choice([1, 2]), rng.randrange(99), rng.choice([0.6, 1.5]), 6, 0.95, 0.02)
        return SoftThinking(4, 2.0, 3, rng.sample(range(VOCAB), rng.choice([1, 1, 2])), base=base)

    requests = random_requests(name, count, strategy)
    for request in requests:
        request.options = {**request.options, "max_new_tokens": 14, "min_new_tokens": 9}
    return requests


def endings_that_match(model, requests, results):
    endings = set()
    for request, result in zip(requests, results, strict=True):
        expected = [soft_thinking(model, request, sample) for sample in range(request.strategy.base.n)]
        assert_matches(result, [(tokens, score) for tokens, score, _ in expected])
        endings.update(ending for *_, ending in expected)
    return endings


def test_random_cases_equal_the_reference_in_a_pool_that_preempts(pace, monkeypatch):
    # The forecast would pause requests in time to avoid any preemption.
    monkeypatch.setattr(Forecast, "count_that_fit", lambda self, pool, demands: len(demands))
    requests, engine = long_requests("soft", 10), Engine(steady(), block_size=4, cache_tokens=64)
    assert endings_that_match(steady(), requests, engine.generate(requests)) == {None, "cold stop", "its own"}
    assert engine.stats.preemptions > 2


def test_recomputing_from_the_ids_is_caught(monkeypatch, all_are_preempted):
    all_are_preempted()
    compute, requests = paths.compute, long_requests("soft", 2)
    endings_that_match(steady(), requests, Engine(steady()).generate(requests))
    monkeypatch.setattr(paths, "compute", lambda *given: compute(*given[:4]))
    with pytest.raises(AssertionError):
        endings_that_match(steady(), requests, Engine(steady()).generate(requests))


def test_recording_the_best_token_and_feeding_it_too_is_caught(monkeypatch):
    step, requests = SoftThinking.step_batch, long_requests("soft", 2)
    monkeypatch.setattr(SoftThinking, "step_batch", lambda *given: replace(step(*given), embedding=None, embedded=None))
    with pytest.raises(AssertionError):
        endings_that_match(steady(), requests, Engine(steady()).generate(requests))


def test_samples_in_lockstep_equal_the_reference():
    requests = long_requests("lockstep", 3)
    assert max(request.strategy.base.n for request in requests) == 2
    endings_that_match(steady(), requests, Engine(steady()).generate(requests, output_logits=True))


def test_one_token_thinks_greedily():
    engine, prompts, options = Engine(steady()), [[1, 2, 3], [4]], {"max_new_tokens": 12, "suppress_tokens": [0]}
    thought = engine.generate(prompts, SoftThinking(1, end_of_thinking=0), **options)
    assert_same(thought, engine.generate(prompts, Greedy(), **options))


def test_a_text_ends_the_thinking_with_its_tokens():
    engine = Engine(steady(), letter_tokenizer())
    (result,) = engine.generate([[1, 2]], SoftThinking(3, 99.0, 4, "ab"), max_new_tokens=6, ignore_eos=True)
    assert result.outputs[0].token_ids[3:5] == [3, 4]


def test_it_passes_the_check_also_under_a_selection():
    for strategy in SoftThinking(), BestOfN(base=SoftThinking(3, 2.0, 2, "\n", base=Sampling(n=2))):
        report = check_strategy(strategy, ["12 34", "3"], max_new_tokens=6)
        assert report.passed, report


@pytest.mark.parametrize(
    "wrong",
    [
        {"num_tokens": 0},
        {"entropy_threshold": -1},
        {"patience": 0},
        {"end_of_thinking": ""},
        {"end_of_thinking": None},
        {"end_of_thinking": [-1]},
        {"base": Greedy()},
        {"base": BeamHF()},
    ],
)
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        SoftThinking(**wrong)


def test_an_end_that_it_could_not_find_is_refused():
    engine = Engine(steady())
    results = engine.generate([Request([1], SoftThinking()), Request([1], SoftThinking(end_of_thinking=[1, 1, 2]))])
    assert "needs a tokenizer" in results[0].error
    assert "must not begin again" in results[1].error
    with pytest.raises(ValueError, match="end_of_thinking must be an integer from 0 to 18"):
        engine.generate([[1]], SoftThinking(end_of_thinking=VOCAB))


def test_speculation_over_it_is_refused():
    with pytest.raises(TypeError, match=r"base must be Greedy.*not SoftThinking"):
        Speculative(base=SoftThinking())


def test_a_model_that_looks_its_tokens_up_elsewhere_is_refused():
    model = scripted_model([1, 2])
    model.table[:, 1] = model.table[:, 1].flip(-1)
    with pytest.raises(ValueError, match="cannot be fed embeddings"):
        Engine(model).generate([[1]], SoftThinking(end_of_thinking=0))
