"""The caller's own Python under speculation: what it does with a guess must not change the outputs."""

import functools
import math
from dataclasses import dataclass

import pytest
import torch
from transformers import LogitNormalization

from decodelab import Bounds, Branches, Engine, Greedy, Request, Sampling, Speculative, Strategy
from tests.models import blurred, shared, table_model
from tests.references import assert_same

bases = pytest.mark.parametrize("base", [Greedy(), Sampling(top_k=1)], ids=["greedy", "sampling"])


class Latch:
    """Once it has seen `token` it says so for ever, like a criterion that tracks which rows are done."""

    def __init__(self, token):
        self.token, self.calls = token, []

    def __call__(self, ids, _):
        self.calls += ids.tolist()
        return any(call[-1] == self.token for call in self.calls)


def latched(strategy):
    """The results of a request for each token's latch, and the calls that each latch got."""
    latches = [Latch(token) for token in range(19)]
    requests = [Request([1, 2, one.token, 4, 5], stopping_criteria=one, max_new_tokens=24) for one in latches]
    return Engine(shared()).generate(requests, strategy), [one.calls for one in latches]


latched_plainly = functools.cache(latched)


@bases
@pytest.mark.parametrize("branching", [[], [3, 2]], ids=["chain", "tree"])
@pytest.mark.parametrize("draft", ["ngram", "model"])
def test_a_stopping_criterion_gets_the_calls_of_plain_decoding(draft, branching, base):
    plain, expected = latched_plainly(base)
    drafter = blurred(shared()) if draft == "model" else draft
    results, calls = latched(Speculative(drafter, 3, base, branching=branching))
    assert_same(results, plain)
    assert calls == expected
    assert any(result.outputs[0].finish_reason == "stop" and result.outputs[0].extras["accepted"] for result in results)


@pytest.mark.parametrize("after", [{}, {"logits_processor": LogitNormalization()}], ids=["alone", "before a processor"])
def test_the_allowed_tokens_are_never_asked_for_after_a_banned_guess(after):
    trie = {(): [4], (4,): [6], (4, 6): [0]}
    options = {"prefix_allowed_tokens_fn": lambda _, ids: trie[tuple(ids[5:].tolist())], "eos_token_id": 0, **after}
    (result,) = Engine(shared()).generate([[4, 9, 5, 9, 1]], Speculative(), **options)
    assert result.outputs[0].token_ids == [4, 6, 0]
    assert result.outputs[0].extras["proposed"]


@bases
def test_nan_that_a_processor_makes_of_the_drafts_scores_fails_nothing(base):
    """A draft's missing tokens score -inf."""
    engine, options = Engine(shared(vocab_size=24)), {"logits_processor": lambda _, x: x / x.std(1, keepdim=True)}
    results = engine.generate([[1, 2]], Speculative(shared(), 3, base), **options)
    assert_same(results, engine.generate([[1, 2]], base, **options))


@bases
@pytest.mark.parametrize("draft", ["ngram", "model"])
@pytest.mark.parametrize(
    ("beyond", "message"), [([], "NaN after the logits processor"), ([99], "outside the vocabulary")]
)
def test_a_callback_that_fails_at_a_guess_fails_the_request_only_if_the_guess_is_right(beyond, message, draft, base):
    trie = {(): [4], (4,): [6, 9], (4, 6): [0]}
    options = {
        "prefix_allowed_tokens_fn": lambda _, ids: trie.get(tuple(ids[3:].tolist()), beyond),
        "logits_processor": LogitNormalization(),
        "eos_token_id": 0,
    }
    requests = [Request([4, 9, 1], sequence_bias=[[[9], bias]], **options) for bias in (-50.0, 50.0)]
    strategy = Speculative(shared() if draft == "model" else draft, 3, base, branching=[2])
    wrong, right = Engine(shared()).generate(requests, strategy)
    assert wrong.outputs[0].token_ids == [4, 6, 0]
    assert message in right.error


def test_nan_at_a_right_guess_does_not_just_prune_that_sample():
    def processor(ids, scores):
        return scores.masked_fill((ids[:, -1:] == 4) & (ids.shape[1] == 4), math.nan)

    options = {"logits_processor": processor, "prefix_allowed_tokens_fn": lambda *_: [4, 18], "seed": 0}
    for strategy in Sampling(n=64), Speculative(shared(), 3, Sampling(n=64)):
        (result,) = Engine(shared()).generate([[1, 2]], strategy, **options)
        assert "NaN after the logits processor" in result.error


@pytest.mark.parametrize("draft", ["ngram", "model"])
@pytest.mark.parametrize(
    "later",
    [{"forced_eos_token_id": 0}, {"logits_processor": lambda _, x: x.clamp(min=-1e9)}],
    ids=["a forced token", "a processor that lifts bans"],
)
def test_no_later_rule_hides_a_callbacks_fault_at_a_right_guess(later, draft):
    options = {"prefix_allowed_tokens_fn": lambda _, ids: [[7], [4], [99]][len(ids) - 3], "max_new_tokens": 3, **later}
    for strategy in Greedy(), Speculative(shared() if draft == "model" else draft):
        (result,) = Engine(shared()).generate([[7, 4, 1]], strategy, **options)
        assert "outside the vocabulary" in result.error


def _nan_if_flat(scores):
    return scores.masked_fill((scores.amax(1) == scores.amin(1))[:, None], math.nan)


def _flat_after_3(otherwise):
    return table_model(5, {(position, 3): [0.2] * 5 for position in range(12)}, [p or 1e-9 for p in otherwise])


def test_nan_from_a_truncation_at_a_wrong_guess_fails_nothing():
    engine, base = Engine(_flat_after_3([0, 1, 0, 0, 0])), Sampling(truncation=_nan_if_flat)
    (result,) = engine.generate([[1, 3, 2]], Speculative("ngram", 2, base), max_new_tokens=4)
    assert result.error is None
    assert result.outputs[0].token_ids == [1, 1, 1, 1]
    assert result.outputs[0].extras["proposed"] > result.outputs[0].extras["accepted"]


@pytest.mark.parametrize("draft", ["ngram", "model"])
def test_nan_from_a_truncation_in_some_samples_fails_the_request(draft):
    model, base = _flat_after_3([0, 0.5, 0, 0.5, 0]), Sampling(n=8, truncation=_nan_if_flat)
    for strategy in base, Speculative(model if draft == "model" else draft, 2, base):
        (result,) = Engine(model).generate([[1, 3, 2]], strategy, max_new_tokens=3, seed=0)
        assert "the score NaN" in result.error


@dataclass(frozen=True)
class Trusting(Strategy):
    """Guesses the token 5 after each greedy one, and keeps it unchecked."""

    def bounds(self, max_new_tokens):
        return Bounds(rows=2, chain=2, lanes=True)

    def step_batch(self, rows):
        parent = rows.length.where(rows.live, -1).argmax(1, keepdim=True)
        token, found = (values.gather(1, parent) for values in rows.argmax())
        ends = rows.ends(parent, token)
        return Branches(
            torch.cat([parent, torch.full_like(parent, rows.width)], 1),
            torch.cat([token, torch.full_like(token, 5)], 1),
            torch.where(torch.cat([found, found & ~ends], 1), 0.0, -math.inf),
            torch.cat([ends, torch.zeros_like(ends)], 1),
        )


def test_a_neighbours_processor_does_not_change_what_follows_a_banned_guess():
    request = Request([1, 2], suppress_tokens=[5], stopping_criteria=lambda *_: False)
    neighbour = Request([3], logits_processor=lambda _, scores: scores)
    alone = Engine(shared()).generate([request], Trusting(), max_new_tokens=5)
    assert alone[0].outputs[0].token_ids[1::2] == [5, 5]
    assert_same(Engine(shared()).generate([request, neighbour], Trusting(), max_new_tokens=5)[:1], alone)
