import pytest
import torch

from decodelab import Engine, Greedy, check_strategy
from decodelab.decoding import contexts
from decodelab.decoding.contrastive_search import ContrastiveSearch
from tests.cache_free import ended, forward, processed, random_requests
from tests.models import shared
from tests.references import assert_matches, assert_same, token_logprobs


def reference(model, request):
    """Equation 5 of the paper."""
    k, alpha, tokens = request.strategy.top_k, request.strategy.penalty_alpha, []
    start = getattr(model.config, "decoder_start_token_id", None)

    def value(token, probability):
        *context, own = forward(model, request.prompt, [*tokens, token])[1][-1]
        return (1 - alpha) * probability - alpha * max(torch.cosine_similarity(own, one, 0).item() for one in context)

    while not ended(request, tokens):
        p = processed(forward(model, request.prompt, tokens)[0], request, tokens, start).softmax(0)
        tokens.append(max((v for v in p.topk(k).indices.tolist() if p[v] > 0), key=lambda v: value(v, p[v])))
    return tokens


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_random_cases_equal_the_reference(family):
    model = shared(family)
    requests = random_requests(family, 4, lambda rng: ContrastiveSearch(rng.choice([2, 4]), rng.choice([0.6, 0.9])))
    for request, result in zip(requests, Engine(model).generate(requests), strict=True):
        tokens = reference(model, request)
        assert_matches(result, [(tokens, sum(token_logprobs(model, request.prompt, tokens)))])


def test_it_is_greedy_only_without_a_choice_or_a_penalty():
    engine, options = Engine(shared()), {"max_new_tokens": 8, "repetition_penalty": 1.3}
    greedy = engine.generate([[1], [2, 3, 4]], Greedy(), **options)
    for strategy in ContrastiveSearch(1), ContrastiveSearch(30, 0.0):  # 30 is more than the vocabulary
        assert_same(engine.generate([[1], [2, 3, 4]], strategy, **options), greedy)
    assert (
        engine.generate([[1]], ContrastiveSearch(), **options)[0].outputs[0].token_ids != greedy[0].outputs[0].token_ids
    )


@pytest.mark.parametrize("wrong", [{"top_k": 0}, {"penalty_alpha": 1.5}])
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        ContrastiveSearch(**wrong)


def test_it_passes_the_check():
    report = check_strategy(ContrastiveSearch(), ["12 34", "3"], max_new_tokens=5)
    assert report.passed, report


def test_contexts_stay_right_while_requests_come_go_and_outgrow_their_blocks(monkeypatch, all_are_preempted):
    monkeypatch.setattr(contexts, "_BLOCK", 2)
    model, requests = shared(), random_requests("ragged", 8, lambda rng: ContrastiveSearch(3))
    all_are_preempted()
    for request, result in zip(requests, Engine(model, cache_tokens=64, block_size=4).generate(requests), strict=True):
        assert result.outputs[0].token_ids == reference(model, request)


def test_a_subclass_that_overrides_step_gets_single_requests():
    ids = []

    class Watching(ContrastiveSearch):
        def step(self, rows):
            ids.append(rows.prompt_ids[0])
            return super().step(rows)

    engine, prompts = Engine(shared()), [[1], [2, 3, 4]]
    assert_same(*(engine.generate(prompts, one, max_new_tokens=4) for one in (Watching(), ContrastiveSearch())))
    assert ids == [1, 2] * 5
