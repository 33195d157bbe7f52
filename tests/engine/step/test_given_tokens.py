"""Given tokens are computed as a prompt's are, with the results of appending them a step at a time."""

import random
from dataclasses import dataclass

import numpy as np
import pytest

from decodelab import Bounds, Branches, Companion, Engine, Request, Strategy
from decodelab.engine.step import given_tokens
from tests.models import byte_tokenizer, shared, spoiled, tiny
from tests.references import assert_same, close
from tests.strategies import Interjecting

PROMPTS = [[3, 1, 4, 1, 5, 9, 2, 6, 5], [7]]


@dataclass(frozen=True)
class Dictating(Strategy):
    """Starts each lane with the record's tokens, and goes on greedily, by a companion if there is one."""

    lanes: int = 2
    twin: bool = False
    chain: int = 1

    def bounds(self, max_new_tokens):
        return Bounds(rows=self.lanes, outputs=self.lanes, lanes=True, chain=self.chain)

    def companions(self):
        return {"twin": Companion()} if self.twin else {}

    def step(self, rows):
        parent, running = rows.lanes()
        token, then = (rows.companion("twin") if self.twin else rows).logits.argmax(-1)[parent], ()
        if rows.branch[0] < 0:
            starts = rows.request.record["starts"]
            token, then = token.new_tensor([start[0] for start in starts]), [start[1:] for start in starts]
        return Branches(parent, token, running.float().log(), rows.ends(parent, token), then=then)


def dictated(*lengths, vocab=19, seed=0):
    rng = random.Random(seed)
    return [
        Request(prompt, record={"starts": [rng.choices(range(3, vocab), k=length) for length in lengths]})
        for prompt in PROMPTS
    ]


def assert_as_by_steps(monkeypatch, engine, requests, strategy, logprobs=2, **options):
    """Returns the steps that were saved."""
    events = list(engine.stream(requests, strategy, trace=True, logprobs=logprobs, **options))
    steps = engine.stats.steps
    with monkeypatch.context() as patch:
        patch.setattr(given_tokens, "_LEAST_SKIP", 10**9)
        wanted = list(engine.stream(requests, strategy, trace=True, logprobs=logprobs, **options))
    for id in map(str, range(len(requests))):
        ours, theirs = ([event for event in each if event.request_id == id] for each in (events, wanted))
        assert [(e.index, e.token_ids, e.text) for e in ours if e.token_ids] == [
            (e.index, e.token_ids, e.text) for e in theirs if e.token_ids
        ]
        result, expected = ours[-1].result, theirs[-1].result
        assert_same([result], [expected])
        assert result.stats == expected.stats
        for name in ("step", "parent", "token", "fate"):
            assert np.array_equal(getattr(result.trace, name), getattr(expected.trace, name))
        for output, same in zip(result.outputs, expected.outputs, strict=True):
            assert [one.rank for one in output.details] == [one.rank for one in same.details]
            assert [one.entropy for one in output.details] == close([one.entropy for one in same.details])
    return engine.stats.steps - steps


@pytest.mark.parametrize("family", ["llama", "gemma2", "t5", "deepseek_v32"])
@pytest.mark.parametrize("strategy", [Dictating(), Dictating(twin=True), Dictating(chain=2), Interjecting(9)], ids=repr)
def test_skipped_steps_leave_what_taking_them_would(family, strategy, monkeypatch, small_steps):
    engine = Engine(shared(family), block_size=4, chunk_size=16)
    assert assert_as_by_steps(monkeypatch, engine, dictated(30, 12), strategy, max_new_tokens=36) > 20


def test_they_have_details_without_alternatives(monkeypatch):
    engine, options = Engine(shared()), {"logprobs": 0, "max_new_tokens": 36}
    assert assert_as_by_steps(monkeypatch, engine, dictated(30, 12), Dictating(), **options) > 20


@pytest.mark.parametrize("options", [{"eos_token_id": 11}, {"max_new_tokens": 20}, {"stop_token_ids": [5, 6]}], ids=str)
def test_they_obey_the_stop_rules(options, monkeypatch, pace):
    options = {"max_new_tokens": 50, **options}
    assert assert_as_by_steps(monkeypatch, Engine(shared()), dictated(40, 25), Dictating(), **options) > 0


@pytest.mark.parametrize(
    "text", ["one two three, and STOP here", "a long way ahead of it comes the word STOP, at last"]
)
def test_a_stop_string_ends_them(text, monkeypatch):
    engine = Engine(shared(vocab_size=257), tokenizer := byte_tokenizer())
    request = Request("x", record={"starts": [tokenizer.encode(text, add_special_tokens=False)]})
    options = {"stop_strings": "STOP", "max_new_tokens": 80}
    assert assert_as_by_steps(monkeypatch, engine, [request], Dictating(1), **options) > 15
    assert engine.generate(request, Dictating(1), **options)[0].outputs[0].text == text[: text.index("STOP")]


def test_a_small_sliding_pool_takes_them_in_instalments(monkeypatch):
    engine = Engine(shared("mistral"), cache_tokens=64, block_size=4)
    assert assert_as_by_steps(monkeypatch, engine, dictated(150)[:1], Dictating(1), max_new_tokens=160) > 100


def test_nan_among_them_fails_only_their_request():
    bad, good = dictated(20)
    bad.record["starts"][0][7] = 19
    results = Engine(spoiled(tiny(vocab_size=20), 19)).generate([bad, good], Dictating(1), max_new_tokens=20)
    assert "the model's logits hold NaN or infinity" in results[0].error
    assert results[1].error is None


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_scoring_takes_a_few_passes_at_any_length(family, pace):
    model, rng = shared(family), random.Random(0)
    continuations = [rng.choices(range(19), k=length) for length in (200, 1, 0, 37)]
    engine = Engine(model)
    (result,) = engine.score(PROMPTS[:1], [continuations])
    assert engine.stats.steps <= (3 if family == "llama" else 6)
    for output, tokens in zip(result.outputs, continuations, strict=True):
        ids = model.lm_head.weight.new_tensor([PROMPTS[0] + tokens]).long()
        logprobs = model(ids).logits[0, len(PROMPTS[0]) - 1 :].log_softmax(-1)
        assert output.token_ids == tokens
        assert output.token_logprobs == close([logprobs[place, token].item() for place, token in enumerate(tokens)])
