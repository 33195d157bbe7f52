"""Through the drop-in, callbacks are HF's: one call a step, with the whole padded batch in HF's order."""

import itertools
import threading
from functools import partial
from unittest import mock

import pytest
import torch
import transformers as hf

import decodelab
from decodelab import Engine, Greedy, Sampling
from decodelab.engine.core import loop
from decodelab.engine.models import wrappers
from tests.models import DEVICE, VOCAB, byte_tokenizer, shared, tiny
from tests.references import needs_pinned_rules

IDS = torch.tensor([[7, 7, 7, 3, 4], [1, 2, 3, 4, 5], [7, 7, 7, 7, 9]], device=DEVICE)
BATCH = {"input_ids": IDS, "attention_mask": (IDS != 7).long(), "max_new_tokens": 12, "pad_token_id": 7}
ENDING = BATCH | {"eos_token_id": [2, 4, 11, 16]}
SCORES = {"return_dict_in_generate": True, "output_scores": True}


class RowBias:
    """Row i likes the token i + 12."""

    def __call__(self, ids, scores):
        return scores + 3.0 * torch.eye(len(ids) + 12, VOCAB, device=DEVICE)[12:]


class Counting:
    """It likes the token of its call's number."""

    calls = 0

    def __call__(self, ids, scores):
        self.calls += 1
        scores[:, self.calls % VOCAB] += 3.0
        return scores


class Flags:
    """Keeps a flag for each of three rows, as lm-eval's criterion does."""

    def __init__(self):
        self.done = [False] * 3

    def __call__(self, ids, scores):
        self.done = [done or ids[row, -1].item() in (1, 12, 13) for row, done in enumerate(self.done)]
        return all(self.done)


class Recorder:
    def __init__(self):
        self.processed, self.asked = [], []

    def callbacks(self):
        return {"logits_processor": [self.process], "stopping_criteria": [self.ask]}

    def process(self, ids, scores):
        self.processed.append((ids, scores))
        return scores - 0.5 * scores.mean(0)  # every row counts for every other

    def ask(self, ids, scores):
        self.asked.append((ids, scores))
        return ids[:, -1] == 13


def with_pool(model, **settings):
    decodelab.engine_of(model)
    vars(model)[wrappers.ENGINE].engine = engine = Engine(model, **settings)
    return engine


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("kind", [RowBias, Counting])
def test_a_processor_may_tell_rows_apart_or_count_its_calls(kind, beams, pace):
    ours, theirs = (
        call(**ENDING, num_beams=beams, logits_processor=[kind()])
        for call in (partial(decodelab.generate, shared()), shared().generate)
    )
    assert torch.equal(ours, theirs)
    assert not torch.equal(ours, shared().generate(**ENDING, num_beams=beams))


@pytest.mark.parametrize("ends", [BATCH, BATCH | {"eos_token_id": 2}], ids=["without an EOS", "with one"])
def test_a_criterion_may_keep_a_flag_for_each_row(ends, pace):
    ours = decodelab.generate(shared(), **ends | {"max_new_tokens": 40}, stopping_criteria=[Flags()])
    assert torch.equal(ours, shared().generate(**ends | {"max_new_tokens": 40}, stopping_criteria=[Flags()]))
    assert ours.shape[1] < 45


@pytest.mark.parametrize("family", ["llama", "bart"])
@pytest.mark.parametrize(
    "settings",
    [ENDING, BATCH, ENDING | SCORES, ENDING | SCORES | {"do_sample": True, "num_return_sequences": 2, "top_k": 6}],
    ids=["greedy", "without an EOS", "scores", "samples"],
)
def test_callbacks_get_exactly_the_calls_that_hf_makes(settings, family, pace):
    model, ours, theirs = shared(family), Recorder(), Recorder()
    settings = settings | {"attention_mask": None} if family == "bart" else settings
    torch.manual_seed(0)
    decodelab.generate(model, **settings, **ours.callbacks())
    draws = (ids[:, -1:] for ids, _ in ours.asked)
    with mock.patch("torch.multinomial", side_effect=draws):
        model.generate(**settings, **theirs.callbacks())
    assert len(ours.asked) > 2
    for mine, expected in zip(ours.processed + ours.asked, theirs.processed + theirs.asked, strict=True):
        torch.testing.assert_close(mine, expected, atol=1e-4, rtol=1e-4)


@needs_pinned_rules
def test_beams_are_shown_in_hfs_order_and_a_search_that_has_ended_keeps_its_place(pace):
    def calls(generate):
        seen = []
        callbacks = {"logits_processor": [lambda ids, scores: seen.append(ids) or scores]}
        callbacks["stopping_criteria"] = [lambda ids, scores: seen.append(ids) or (ids[:, -1] == len(scores))]
        return generate(**ENDING, **SCORES, num_beams=2, early_stopping=True, **callbacks), seen

    (ours, mine), (theirs, expected) = calls(partial(decodelab.generate, shared())), calls(shared().generate)
    assert torch.equal(ours.sequences, theirs.sequences)
    running = torch.stack(ours.scores).view(len(ours.scores), 3, -1).any(2).repeat_interleave(2, 0)
    assert not running.all()
    for step, (ids, wanted) in enumerate(zip(mine, expected, strict=True)):
        assert ids.shape == wanted.shape
        assert torch.equal(*(one.unflatten(0, (3, -1))[running[step]] for one in (ids, wanted)))


def test_a_callback_that_does_nothing_changes_no_sample():
    found = []
    for processors in [], [lambda ids, scores: scores]:
        torch.manual_seed(0)
        settings = {"do_sample": True, "num_return_sequences": 3, "logits_processor": processors}
        found.append(decodelab.generate(shared(), **ENDING, **settings))
    assert torch.equal(*found)


@pytest.mark.parametrize("more", [{"pad_token_id": VOCAB}, {"max_new_tokens": 300}], ids=["pad", "limit"])
def test_a_finished_row_that_the_model_could_not_read_on_is_shown_with_padding(more):
    seen = []
    look = {"logits_processor": [lambda ids, scores: seen.append(ids) or scores]}
    found = decodelab.generate(shared(), **ENDING | more, **look)
    assert torch.equal(found, decodelab.generate(shared(), **ENDING | more))
    assert torch.equal(seen[-1], found[:, :-1])
    assert (found[:, -2] == (ENDING | more)["pad_token_id"]).any()


def test_an_hf_processor_that_is_tied_to_the_batch_works_and_a_draft_gives_way():
    tied = {"logits_processor": [hf.PrefixConstrainedLogitsProcessor(lambda row, _: [row, row + 8], 1)]}
    ours = decodelab.generate(shared(), **BATCH, **tied, prompt_lookup_num_tokens=2)
    assert torch.equal(ours, shared().generate(**BATCH, **tied))
    assert any("draft" in cause for cause in decodelab.engine_of(shared()).stats.slow_paths)


def test_a_criterion_sees_what_the_streamer_has_been_given(pace):
    streamer, lags = mock.Mock(), set()
    criterion = [lambda ids, _: lags.add(ids.shape[1] - 5 - streamer.put.call_count) or False]
    decodelab.generate(shared(), **BATCH, streamer=streamer, stopping_criteria=criterion)
    assert lags == {0}


def test_a_batch_may_have_more_rows_than_the_engine_would_run_at_once(monkeypatch):
    monkeypatch.setitem(loop.MOST_ROWS, DEVICE.type, 2)
    ours = decodelab.generate(tiny(), **ENDING, logits_processor=[Counting()])
    assert torch.equal(ours, tiny().generate(**ENDING, logits_processor=[Counting()]))


@pytest.mark.parametrize("beams", [1, 2])
def test_a_batch_is_preempted_whole_and_no_callback_notices(beams, all_are_preempted, pace):
    model, settings = tiny(), BATCH | {"num_beams": beams}
    all_are_preempted()
    ours = decodelab.generate(model, **settings, logits_processor=[Counting(), RowBias()])
    assert torch.equal(ours, model.generate(**settings, logits_processor=[Counting(), RowBias()]))
    assert decodelab.engine_of(model).stats.preemptions >= 3


@pytest.mark.parametrize("cache_tokens", [60, 68, 80, 96, 128])
@pytest.mark.parametrize("head_start", [1, 20])
def test_a_batch_shares_a_small_pool_with_older_and_younger_calls(cache_tokens, head_start, pace):
    model = tiny()
    engine, options = with_pool(model, cache_tokens=cache_tokens, block_size=4), {"max_new_tokens": 30, "seed": 0}
    older, younger = (engine.stream([[1, 2], [3]], one, **options) for one in (Greedy(), Sampling(2)))
    events = list(itertools.islice(older, head_start))
    streamer = mock.Mock(put=lambda ids: ids.ndim == 1 and next(younger, None))
    ours = decodelab.generate(model, **BATCH, logits_processor=[Counting(), RowBias()], streamer=streamer)
    assert torch.equal(ours, model.generate(**BATCH, logits_processor=[Counting(), RowBias()]))
    results = [event.result for event in (*events, *older, *younger) if event.result]
    assert results
    assert not any(result.error for result in results)


@pytest.mark.parametrize("cache_tokens", [4, 16, 40], ids=["one prompt", "the prompts", "the outputs"])
def test_a_batch_that_cannot_fit_fails_with_that_cause(cache_tokens, pace):
    with_pool(model := tiny(), cache_tokens=cache_tokens, block_size=4)
    with pytest.raises(ValueError, match=f"all rows of a batch run together.*holds {cache_tokens}; raise cache_tokens"):
        decodelab.generate(model, **BATCH, logits_processor=[Counting()])
    if cache_tokens > 16:
        assert torch.equal(decodelab.generate(model, **BATCH), model.generate(**BATCH))


def test_two_threads_each_get_their_own_batch():
    model, found = tiny(), {}

    def run(size):
        batch = ENDING | {name: ENDING[name][:size] for name in ("input_ids", "attention_mask")}
        found[size] = batch, decodelab.generate(model, **batch, logits_processor=[Counting(), RowBias()])

    threads = [threading.Thread(target=run, args=[size]) for size in (2, 3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    for batch, ours in found[2], found[3]:
        assert torch.equal(ours, model.generate(**batch, logits_processor=[Counting(), RowBias()]))


@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_lm_evals_hflm_gives_hfs_answers(batch_size):
    harness = pytest.importorskip("lm_eval.models.huggingface", reason="lm-eval is not installed")
    instance, tokenizer = pytest.importorskip("lm_eval.api.instance").Instance, byte_tokenizer()
    model, settings = tiny(vocab_size=len(tokenizer)), {"until": list("aeiou0123456789"), "max_gen_toks": 24}
    prompts = ["Q: one?", "Two", "A longer question", "4", "And the fifth"]
    requests = [instance("generate_until", {}, (prompt, settings), i) for i, prompt in enumerate(prompts)]
    lm = harness.HFLM(model, tokenizer=tokenizer, batch_size=batch_size)
    expected = lm.generate_until(requests)
    model.generate = partial(decodelab.generate, model)
    assert lm.generate_until(requests) == expected
    assert len(set(map(len, expected))) > 2
    assert decodelab.engine_of(model).stats.steps
