"""Independent samples start, wait and are preempted alone, on one copy of their prompt."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from decodelab import Bounds, Branches, Engine, Processor, Regex, Sampling, Speculative, Strategy
from tests.models import byte_tokenizer, shared
from tests.references import assert_same

PROMPT = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9]


class Whole(Sampling):
    """Its samples take every step together."""

    def bounds(self, max_new_tokens):
        return replace(super().bounds(max_new_tokens), independent=False)


@dataclass(frozen=True)
class OwnSampler(Strategy):
    independent: bool

    def bounds(self, max_new_tokens):
        return Bounds(rows=5, outputs=5, lanes=True, independent=self.independent)

    def step(self, rows):
        parent, running = rows.lanes()
        token, _ = rows.draw(parent, lane=parent.new_tensor(range(5)))
        score = (rows.score[parent] + rows.logprob(parent, token)).where(running, -float("inf"))
        return Branches(parent, token, score, rows.ends(parent, token))


class NoRepeat(Processor):
    def advance(self, state, token):
        return token

    def __call__(self, states, scores):
        for row, last in enumerate(states):
            if last is not None:
                scores[row, last] = -float("inf")
        return scores


@pytest.mark.parametrize("reuse", [True, False])
@pytest.mark.parametrize("family", ["llama", "gemma2", "t5"])
def test_any_n_runs_in_a_pool_that_holds_one_sample(family, reuse, pace):
    options = {"seed": 0, "max_new_tokens": 12, "eos_token_id": 2}
    expected = Engine(shared(family)).generate([PROMPT], Whole(n=9), **options)
    engine = Engine(shared(family), cache_tokens=16 if family == "t5" else 24, block_size=4, reuse=reuse)
    assert_same(engine.generate([PROMPT], Sampling(n=9), **options), expected)
    if family != "gemma2":  # whose last sample of a turn lets the prompt slide away
        assert engine.stats.prefill_tokens == len(PROMPT) - (family != "t5")


def test_512_samples_run_under_a_limit_of_32768():
    engine = Engine(shared(max_position_embeddings=32768))
    options = {"eos_token_id": 2, "sequence_bias": [[[2], 2.0]], "max_new_tokens": 32768}
    (result,) = engine.generate([PROMPT], Sampling(n=512, seed=5), **options)
    assert [output.index for output in result.outputs] == list(range(512))
    assert engine.stats.prefill_tokens == len(PROMPT) - 1
    (lone,) = engine.generate([PROMPT], Sampling(seed=5 + 400), **options)
    assert lone.outputs[0].token_ids == result.outputs[400].token_ids


def test_a_short_pool_computes_few_tokens_twice():
    """A quarter of what all the samples need. Running all and preempting the youngest would recompute a third."""
    engine = Engine(shared(), cache_tokens=32 * 192 // 4, block_size=4)
    engine.generate([PROMPT[:5]] * 4, Sampling(n=8), seed=0, max_new_tokens=192)
    assert engine.stats.recomputed_tokens <= 0.15 * 32 * 192


@pytest.mark.extended
def test_a_short_pool_stays_full_since_the_samples_do_not_end_together():
    engine = Engine(shared(max_position_embeddings=1024), cache_tokens=64 * 640 // 4, block_size=4)
    engine.generate([PROMPT[:5]] * 4, Sampling(n=16), seed=0, max_new_tokens=640)
    assert engine.stats.recomputed_tokens <= 0.15 * 64 * 640
    assert engine.stats.steps < 3.8 * 640  # four turns of sixteen samples would take 4


@pytest.mark.parametrize(
    "options",
    [{"stop_strings": ["a", "bb"]}, {"logits_processor": NoRepeat()}, {"logits_processor": Regex("[ab]{3,}c")}],
    ids=["stop strings", "processor", "grammar"],
)
@pytest.mark.parametrize("draft", [False, True])
def test_samples_with_python_of_their_own_run_alone_too(options, draft):
    model, tokenizer = shared(vocab_size=257), byte_tokenizer()
    bias = [[[token], 6.0] for token in tokenizer.encode("abc", add_special_tokens=False)]
    options = {"seed": 1, "max_new_tokens": 10, "sequence_bias": bias, "eos_token_id": 256, **options}
    whole, split = (Speculative("ngram", 2, one) if draft else one for one in (Sampling(n=6), Sampling(n=6)))
    together = {"stopping_criteria": lambda ids, scores: False}
    expected = Engine(model, tokenizer).generate(["xy", "z"], whole, **options, **together)
    for tokens in 16, 400:
        engine = Engine(model, tokenizer, cache_tokens=tokens, block_size=4)
        assert_same(engine.generate(["xy", "z"], split, **options), expected)


def test_an_hf_processor_keeps_the_samples_in_lockstep():
    shapes = []

    def processor(ids, scores):
        shapes.append(ids.shape)
        return scores

    engine = Engine(shared(), cache_tokens=64, block_size=4)
    engine.generate([[1], [2]], Sampling(n=3), max_new_tokens=12, logits_processor=processor)
    assert sorted(shapes) == [(3, length) for length in range(1, 13) for _ in range(2)]


def test_a_users_strategy_needs_only_to_say_that_its_samples_are_independent():
    options = {"seed": 0, "max_new_tokens": 12, "eos_token_id": 2}
    expected = Engine(shared()).generate([PROMPT], OwnSampler(False), **options)
    small = Engine(shared(), cache_tokens=24, block_size=4)
    assert_same(small.generate([PROMPT], OwnSampler(True), **options), expected)
    assert "needs more tokens of cache" in small.generate([PROMPT], OwnSampler(False), **options)[0].error


def test_their_trace_details_and_stream_are_those_of_one_request(pace):
    options = {"seed": 0, "max_new_tokens": 12, "eos_token_id": 2, "trace": True, "logprobs": 2}
    (whole,) = Engine(shared()).generate([PROMPT], Whole(n=4), **options)
    events = list(Engine(shared(), cache_tokens=32, block_size=4).stream([PROMPT], Sampling(n=4), **options))
    split = events[-1].result
    for name in ("step", "parent", "token", "fate"):
        assert np.array_equal(getattr(split.trace, name), getattr(whole.trace, name))
    assert [path.tolist() for path in split.trace.paths] == [path.tolist() for path in whole.trace.paths]
    assert split.stats == whole.stats
    for output, same in zip(split.outputs, whole.outputs, strict=True):
        assert [token for event in events if event.index == output.index for token in event.token_ids] == same.token_ids
        assert [one.rank for one in output.details] == [one.rank for one in same.details]
