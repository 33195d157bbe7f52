"""Calls from threads, tasks, streams and scorers share one loop, and none can harm another."""

import asyncio
import functools
import gc
import random
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from transformers import TextIteratorStreamer

import decodelab
from decodelab import BeamHF, Engine, Greedy, Request, Sampling, Speculative
from decodelab.engine.core.loop import Loop
from decodelab.engine.models.model import PagedModel
from decodelab.engine.scheduling import scheduler
from decodelab.engine.step.group import Group
from tests.models import DEVICE, blurred, byte_tokenizer, shared, tiny
from tests.references import assert_same
from tests.strategies import ShrinkingBeam

KINDS = [Greedy(), Sampling(n=2, seed=1), BeamHF(2), ShrinkingBeam(2)]


def request_for(number, new=12, **more):
    return Request([number % 19, number % 7, 3], KINDS[number % 4], max_new_tokens=new, **more)


@functools.cache
def alone(number, new=12):
    return Engine(shared(), reuse=False).generate(request_for(number, new))


def assert_idle(engine):
    cache = engine._core.runner.cache
    cache.check()
    assert not cache.holders
    assert not any(loop.calls or loop.scheduler.rosters for loop in engine._core.loops)


@pytest.fixture
def passes(monkeypatch):
    """The thread of each step."""
    threads, advance = [], Loop.advance
    monkeypatch.setattr(Loop, "advance", lambda *given: threads.append(threading.get_ident()) or advance(*given))
    return threads


def test_tasks_share_their_forward_passes_and_each_has_its_own_stats(passes, pace):
    engine, expected = Engine(shared()), [alone(number, 5 + number) for number in range(8)]

    async def one(number):
        return await engine.agenerate(request_for(number, 5 + number)), engine.stats.steps

    async def main():
        return await asyncio.gather(*map(one, range(8)))

    passes.clear()
    for number, (results, steps) in enumerate(asyncio.run(main())):
        assert_same(results, expected[number])
        assert steps in (5 + number, 6 + number)
    assert passes in ([threading.get_ident()] * count for count in (12, 13))
    assert_idle(engine)


def test_threads_share_their_forward_passes(passes):
    engine, expected, gate = Engine(shared()), [alone(number, 100) for number in range(6)], threading.Barrier(6)

    def one(number):
        gate.wait()
        return engine.generate(request_for(number, 100)), engine.stats.rows

    passes.clear()
    with ThreadPoolExecutor(6) as pool:
        for (results, rows), wanted in zip(pool.map(one, range(6)), expected, strict=True):
            assert_same(results, wanted)
            assert rows == pytest.approx(wanted[0].stats.rows, abs=2)
    assert len(passes) < 300


def test_requests_that_differ_only_in_numbers_take_one_step(monkeypatch, pace):
    steps, step, engine = [], Group.step, Engine(shared())
    monkeypatch.setattr(Group, "step", lambda *given: steps.append(1) or step(*given))
    kinds = [Sampling(n=2 + i % 2, temperature=0.5 + i / 10, top_p=0.8 + i / 100) for i in range(8)]
    requests = [Request([i], kind, id=str(i), repetition_penalty=1 + i / 10) for i, kind in enumerate(kinds)]
    results = engine.generate(requests, seed=0, max_new_tokens=6)
    assert len(steps) == 6
    assert_same(results, [engine.generate(request, seed=0, max_new_tokens=6)[0] for request in requests])


def test_a_long_lived_loop_keeps_its_token_buffer_small():
    engine, rng = Engine(shared(max_position_embeddings=4096)), random.Random(0)
    options = {"max_new_tokens": 300, "repetition_penalty": 1.5, "bad_words_ids": [[4, 5], [6]]}
    stream = engine.stream([[1, 2, 3]], Greedy(), **options)
    next(stream)
    for _ in range(40):
        words = [rng.choices(range(19), k=6) for _ in range(500)]
        engine.generate([[1]], Greedy(), max_new_tokens=2, bad_words_ids=words)
    assert len(engine._core.loops[0].buffers.token_buffer) == 2**16
    assert_same([list(stream)[-1].result], Engine(engine.model).generate([[1, 2, 3]], Greedy(), **options))


def test_a_blocking_call_inside_a_task_does_not_wait_for_the_task_that_drives():
    engine = Engine(shared())

    async def main():
        other = asyncio.ensure_future(engine.agenerate(request_for(1)))
        await asyncio.sleep(0)
        return engine.generate(request_for(2)), await other

    for results, number in zip(asyncio.run(main()), (2, 1), strict=True):
        assert_same(results, alone(number))


def test_abort_ends_every_open_request_with_the_id():
    engine = Engine(shared())
    streams = [engine.stream([request_for(0, id="a"), request_for(1, id="b")]) for _ in range(3)]
    for stream in streams[:2]:
        next(stream)
    assert engine.abort("a")
    for stream in streams:
        results = {event.request_id: event.result for event in stream if event.finished}
        assert results["a"].error == "the request was aborted"
        assert_same([results["b"]], alone(1))
    assert not engine.abort("a")


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_callbacks_exception_goes_to_its_own_call_whoever_drives(error, pace):
    engine, calls = Engine(shared()), iter(range(3))

    def failing(ids, scores):
        if next(calls, None) is None:
            raise error
        return scores

    faulty = engine.stream([[1, 2]], Greedy(), logits_processor=failing)
    next(faulty)
    assert_same(engine.generate(request_for(0)), alone(0))
    with pytest.raises(error):
        list(faulty)
    assert_idle(engine)


def test_a_call_that_raises_delivers_only_the_results_that_were_complete():
    seen = []

    def failing(ids, scores):
        return scores if ids.shape[1] < 5 else 1 / 0

    requests = [Request([1], max_new_tokens=new) for new in (9, 2)]
    with pytest.raises(ZeroDivisionError):
        Engine(shared()).generate(requests, Greedy(), logits_processor=failing, on_result=seen.append)
    assert [(result.id, result.error) for result in seen] == [("1", None)]


@pytest.mark.parametrize("culprit_drives", [False, True])
@pytest.mark.parametrize("failing_at", [30, 43], ids=["prefill", "step"])
def test_an_exception_in_a_shared_pass_ends_only_the_call_that_causes_it(failing_at, culprit_drives, monkeypatch):
    engine, run = Engine(shared()), PagedModel.__call__
    others = [engine.stream(request_for(number, 20)) for number in (0, 1)]
    for stream in others:
        next(stream)

    def failing(model, tokens, positions, *more):
        logits = run(model, tokens, positions, *more)
        if positions.max() >= failing_at:
            raise torch.OutOfMemoryError
        return logits

    async def main():
        culprit = functools.partial(engine.agenerate, [[5] * 40], BeamHF(2))
        calls = [culprit(), engine.agenerate(request_for(2))]
        return await asyncio.gather(*(calls if culprit_drives else calls[::-1]), return_exceptions=True)

    monkeypatch.setattr(PagedModel, "__call__", failing)
    error, results = asyncio.run(main())[:: 1 if culprit_drives else -1]
    assert isinstance(error, torch.OutOfMemoryError)
    assert_same(results, alone(2))
    for number, stream in enumerate(others):
        assert_same([list(stream)[-1].result], alone(number, 20))
    assert_idle(engine)


@pytest.mark.parametrize("steps_before", [0, 3])
def test_ctrl_c_in_another_calls_step_ends_only_the_interrupted_call(steps_before, monkeypatch, pace):
    engine, step, left = Engine(shared()), Group.step, iter(range(steps_before * 2))
    other = engine.stream(request_for(1, 30))
    next(other)

    def interrupted(*given):
        if next(left, None) is None:
            monkeypatch.setattr(Group, "step", step)
            signal.raise_signal(signal.SIGINT)
        return step(*given)

    monkeypatch.setattr(Group, "step", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            engine.generate(request_for(2))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert_same([list(other)[-1].result], alone(1, 30))
    assert_idle(engine)


@dataclass(frozen=True)
class Asking(ShrinkingBeam):
    """Scores its first row with the engine that is running it."""

    ask: object

    def step(self, rows):
        if path := rows.tokens[0, : rows.length[0]].tolist():
            (result,) = self.ask([rows.prompt_ids + path], [[1, 2, 3]])
            assert result.error is None
        return super().step(rows)


def test_a_scorers_call_uses_the_same_cache(pace):
    engine, cached = Engine(shared(), block_size=4), []

    def ask(*given):
        results = engine.score(*given)
        cached.append(results[0].stats.cached_tokens)
        return results

    engine.generate([[1, 2, 3] * 7], Asking(2, ask), max_new_tokens=5)
    assert min(cached) >= 20
    assert engine.stats.steps == 5


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_scorers_call_preempts_the_requests_that_wait_for_it(family, pace):
    engine, prompts = Engine(shared(family), cache_tokens=48, block_size=4), [[1, 2, 3] * 5, [4, 5] * 6, [6]]
    results = engine.generate(prompts, Asking(2, engine.score), max_new_tokens=10)
    assert_same(results, Engine(shared(family)).generate(prompts, ShrinkingBeam(2), max_new_tokens=10))
    assert engine.stats.preemptions > 0
    assert_idle(engine)


def test_samples_that_end_in_the_step_in_which_they_lend_leave_their_siblings_a_sound_prompt(monkeypatch):
    monkeypatch.setitem(scheduler.MOST_ROWS, DEVICE.type, 2)
    engine = Engine(shared(), cache_tokens=32, block_size=4)

    def asking(scores):
        assert engine.generate([[7] * 28], Greedy(), max_new_tokens=1)[0].error is None
        return scores

    options = {"seed": 0, "max_new_tokens": 1}
    results = engine.generate([[1, 2, 3] * 5], Sampling(n=6, truncation=asking), **options)
    assert_same(results, Engine(shared()).generate([[1, 2, 3] * 5], Sampling(n=6), **options))


def test_a_scorer_may_use_the_draft_of_the_requests_that_wait_for_it():
    engine, draft, errors = Engine(shared(), cache_tokens=48, block_size=4), blurred(shared()), []

    def asking(ids, scores):
        errors.append(engine.generate([[7] * 30], Speculative(draft, 2), max_new_tokens=2)[0].error)
        return scores

    results = engine.generate([[1, 2, 3] * 10], Speculative(draft, 2), max_new_tokens=4, logits_processor=asking)
    assert set(errors) == {None}
    assert_same(results, Engine(shared()).generate([[1, 2, 3] * 10], Greedy(), max_new_tokens=4))


def test_a_hook_that_calls_its_own_engine_is_refused():
    model = tiny()
    engine = Engine(model)
    model.model.norm.register_forward_hook(lambda *_: engine.generate([[1]], Greedy()) and None)
    with pytest.raises(RuntimeError, match="hook cannot call the engine"):
        engine.generate([[1]], Greedy())


def test_two_threads_stream_through_the_drop_in():
    model, tokenizer = tiny(vocab_size=257), byte_tokenizer()
    prompts = [torch.tensor([[first, 7]], device=model.device) for first in (1, 2)]
    streamers = [TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60) for _ in prompts]
    options = {"max_new_tokens": 40, "do_sample": False, "pad_token_id": 0}
    with ThreadPoolExecutor(2) as pool:
        calls = [
            pool.submit(decodelab.generate, model, ids, streamer=streamer, **options)
            for ids, streamer in zip(prompts, streamers, strict=True)
        ]
    for ids, streamer, call in zip(prompts, streamers, calls, strict=True):
        assert torch.equal(call.result(), wanted := model.generate(ids, **options))
        assert "".join(streamer) == tokenizer.decode(wanted[0, 2:])
    assert_idle(decodelab.engine_of(model))


@pytest.mark.extended
def test_a_program_may_end_with_a_stream_open():
    code = "from tests.models import *; from decodelab import *; s = Engine(tiny()).stream([[1]], Greedy()); next(s)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert (done.returncode, "Traceback" in done.stderr) == (0, False)


def test_an_engine_that_nobody_holds_is_freed_at_once():
    gc.disable()
    try:
        engine = Engine(shared())
        engine.generate([request_for(number) for number in range(4)])
        pool = weakref.ref(engine._core.runner.cache.pools[0])
        del engine
        assert pool() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("count", [400, pytest.param(10_000, marks=pytest.mark.slow)])
def test_many_requests_with_aborts_and_cancellations_lose_no_block_and_leave_no_thread(count):
    engine, expected = Engine(shared(), cache_tokens=256, block_size=4), [alone(number, 6) for number in range(28)]
    threads, checked = threading.active_count(), []

    def batch(rng):
        numbers = rng.sample(range(28), 5)
        return numbers, [request_for(number, 6, id=str(number)) for number in numbers]

    def check(results):
        for result in results:
            if result.error != "the request was aborted":
                assert_same([result], expected[int(result.id)])
                checked.append(1)

    def blocking(seed):
        rng = random.Random(seed)
        for _ in range(count // 20):
            numbers, requests = batch(rng)
            if rng.random() < 0.5:
                check(engine.generate(requests, on_result=lambda _: rng.random() < 0.1 and engine.abort(str(seed))))
                continue
            for event in engine.stream(requests):
                check([event.result] * event.finished)
                if rng.random() < 0.03:
                    break
                if rng.random() < 0.02:
                    engine.abort(str(numbers[0]))

    async def task(rng):
        running = asyncio.ensure_future(engine.agenerate(batch(rng)[1]))
        if rng.random() < 0.2:
            await asyncio.sleep(rng.random() / 30)
            running.cancel()
        await asyncio.wait([running])
        check([] if running.cancelled() else running.result())

    async def tasks(seed):
        for turn in range(count // 100):
            await asyncio.gather(*(task(random.Random(f"{seed} {turn} {place}")) for place in range(5)))

    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(blocking, seed) for seed in (0, 1)]
        calls += [pool.submit(asyncio.run, tasks(seed)) for seed in (2, 3)]
    for call in calls:
        call.result()
    assert count / 2 < len(checked) < count
    assert_idle(engine)
    assert threading.active_count() == threads
