"""Token details, and the scoring of given continuations."""

import math
import random

import pytest
import torch

from decodelab import BeamHF, BeamLegacy, Engine, Greedy, Sampling
from tests.models import VOCAB, byte_tokenizer, shared
from tests.references import close, next_logprobs, random_prompt, token_logprobs
from tests.strategies import ShrinkingBeam, VerifyTree


@pytest.mark.parametrize("kind", ["raw", "processed"])
@pytest.mark.parametrize(
    "strategy", [Greedy(), Sampling(3, 0, 0.5, 2), BeamHF(3, 1.0, False, 2), ShrinkingBeam(2)], ids=repr
)
def test_details_describe_the_distribution_that_each_token_came_from(strategy, kind, pace):
    model, prompt, banned = shared(), [1, 2, 3], list(range(0, VOCAB, 2))
    options = {"logprobs": 3, "logprobs_of": kind, "suppress_tokens": banned, "max_new_tokens": 5, "eos_token_id": 7}
    for output in Engine(model).generate([prompt], strategy, **options)[0].outputs:
        for step, (token, details) in enumerate(zip(output.token_ids, output.details, strict=True)):
            scores = torch.tensor(next_logprobs(model, prompt + output.token_ids[:step]))
            if kind == "processed":
                scores[banned] = -math.inf
                if isinstance(strategy, Sampling):
                    scores = (scores / 0.5).masked_fill(scores < scores.topk(2).values[-1], -math.inf)
            exact = torch.distributions.Categorical(logits=scores)
            ranked = [t for t in scores.argsort(descending=True).tolist() if scores[t].isfinite()]
            assert details.rank == 1 + ranked.index(token)
            assert [details.logprob, details.entropy] == close([exact.logits[token].item(), exact.entropy().item()])
            assert dict(details.top) == close({t: exact.logits[t].item() for t in ranked[:3]})


@pytest.mark.parametrize(
    ("strategy", "options", "message"),
    [
        (Greedy(), {"logprobs_of": "processed"}, "logprobs_of needs logprobs"),
        (Greedy(), {"logprobs": VOCAB + 1}, "logprobs must be"),
        (VerifyTree(((1,),)), {"output_logits": True}, "which VerifyTree does not keep"),
        (BeamLegacy(2), {"output_scores": True}, "BeamLegacy does not keep"),
    ],
)
def test_what_cannot_be_shown_is_refused(strategy, options, message):
    with pytest.raises(ValueError, match=message):
        Engine(shared()).generate([[1]], strategy, **options)


def test_score_gives_each_continuations_logprobs_and_computes_a_prompt_once(pace):
    rng, model = random.Random(0), shared()
    first, second = [1, 2, 3, 4], [5] * 20
    prompts = [first, second, first, []]
    continuations = [[random_prompt(rng, 9), [], [7], [3] * 70, [3] * 33], random_prompt(rng), [[4, 4]], [1]]
    engine = Engine(model)

    *results, empty = engine.score(prompts, continuations)

    assert engine.stats.prefill_tokens == 3 + 19
    assert engine.stats.steps <= 7  # not a pass for each token
    assert "empty" in empty.error
    for prompt, given, result in zip(prompts, [continuations[0], [continuations[1]], [[4, 4]]], results, strict=False):
        assert [output.token_ids for output in result.outputs] == given
        for output in result.outputs:
            expected = token_logprobs(model, prompt, output.token_ids)
            assert (output.token_logprobs, output.score) == (close(expected), close(sum(expected)))


def test_score_takes_text_and_names_what_is_wrong():
    engine = Engine(shared(vocab_size=257), byte_tokenizer())
    assert [[o.text for o in r.outputs] for r in engine.score(["a", "b"], [[" x", " y"], "z"])] == [[" x", " y"], ["z"]]
    assert [bool(result.error) for result in engine.score([[1], [1]], [[2] * 300, [3]])] == [True, False]
    with pytest.raises(ValueError, match="an entry for each of the 1 prompts"):
        engine.score(["a"], ["x", "y"])
    with pytest.raises(ValueError, match="each id in continuations"):
        engine.score(["a"], [[257]])
