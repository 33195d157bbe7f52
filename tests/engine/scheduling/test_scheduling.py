import random

import pytest

from decodelab import BeamHF, BeamLegacy, Engine, Greedy, Request
from decodelab.engine.kv.allocator import BlockAllocator
from decodelab.engine.models.model import PagedModel
from decodelab.engine.scheduling import scheduler
from decodelab.engine.step.group import Group
from tests.models import DEVICE, shared
from tests.references import assert_matches, assert_right, random_options, random_prompt, right_outputs

RIGHT = {}  # many tests make the same requests


def mixed(count, seed=0):
    rng, kinds = random.Random(seed), [Greedy(), BeamHF(3, num_return_sequences=2), BeamLegacy(4, 4)]
    return [Request(random_prompt(rng), kinds[i % 3], **random_options(rng)) for i in range(count)]


def assert_all_right(engine, requests):
    for request, result in zip(requests, engine.generate(requests), strict=True):
        if (key := (engine.model, repr((request.prompt, request.strategy, dict(request.options))))) not in RIGHT:
            RIGHT[key] = right_outputs(engine.model, request)
        assert_matches(result, RIGHT[key])


def test_different_strategies_and_lengths_share_their_steps(pace):
    engine = Engine(shared())
    requests = [
        Request([1] * 30, Greedy(), max_new_tokens=12),
        Request([2] * 3, BeamHF(4), max_new_tokens=12),
        Request([3], BeamLegacy(2), max_new_tokens=12),
    ]
    assert_all_right(engine, requests)
    assert engine.stats.steps == 12
    assert engine.stats.prefill_tokens == 29 + 2  # each prompt once, whatever its width
    assert engine.stats.rows == 3 + 11 * (1 + 4 + 2)


@pytest.mark.parametrize(("cache_tokens", "block_size"), [(125, 1), (140, 7), (256, 16)])
def test_requests_wait_for_a_small_pool(cache_tokens, block_size, pace):
    engine, requests = Engine(shared(), cache_tokens=cache_tokens, block_size=block_size), mixed(15)
    assert_all_right(engine, requests)
    assert engine.stats.steps > 20
    assert engine.stats.peak_cache_tokens <= engine.stats.cache_tokens == cache_tokens


def test_requests_wait_for_rows_and_a_finished_one_leaves_at_once(pace, monkeypatch):
    monkeypatch.setitem(scheduler.MOST_ROWS, DEVICE.type, 2)
    requests = [Request([1, 2], Greedy(), max_new_tokens=n) for n in (40, 5, 5, 5, 5, 5)]
    engine, order = Engine(shared()), []
    engine.generate(requests, on_result=lambda result: order.append(result.id))
    assert order == ["1", "2", "3", "4", "5", "0"]
    assert engine.stats.steps == 40
    assert_all_right(engine, requests)


def test_long_prompts_go_in_chunks(pace, monkeypatch):
    """A graph pads a smaller chunk to this size."""
    engine, sizes, forward = Engine(shared(), chunk_size=64), [], PagedModel.__call__
    monkeypatch.setattr(
        PagedModel, "__call__", lambda *args, **more: sizes.append(len(args[1])) or forward(*args, **more)
    )
    assert_all_right(engine, [Request(list(range(19)) * 6, BeamHF(2), max_new_tokens=3), *mixed(3)])
    assert sizes[:2] == [64, 64] == [max(sizes)] * 2


def test_beams_share_their_prompt_and_reuse_dead_branches_slots(pace):
    engine = Engine(shared(), block_size=4)
    engine.generate([list(range(10)) * 10], BeamHF(8), max_new_tokens=100)
    assert engine.stats.peak_cache_tokens < 100 + 8 * 100 / 2


def test_a_pool_grows_with_its_use_in_the_middle_of_a_call(pace, small_steps):
    engine = Engine(shared())
    assert_all_right(engine, mixed(2))
    small = engine.stats.cache_tokens
    assert_all_right(engine, [*mixed(12), Request([1], BeamHF(6), max_new_tokens=70)])
    assert small < engine.stats.cache_tokens <= 2 * engine.stats.peak_cache_tokens
    assert not engine.stats.preemptions
    assert_all_right(engine, mixed(2))


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize(
    ("owner", "method", "calls"),
    [
        (PagedModel, "__call__", 0),
        (PagedModel, "__call__", 2),
        (Group, "_step", 0),
        (Group, "step", 7),
        (BlockAllocator, "take", 9),
        (BlockAllocator, "release", 1),
    ],
)
def test_after_an_interrupt_every_block_is_back_and_the_engine_works(owner, method, calls, error, pace, monkeypatch):
    engine, original, left = Engine(shared(), cache_tokens=256), getattr(owner, method), iter(range(calls))

    def interrupted(*args, **kwargs):
        result = original(*args, **kwargs)
        if next(left, None) is None:
            raise error
        return result

    with monkeypatch.context() as patch:
        patch.setattr(owner, method, interrupted)
        with pytest.raises(error):
            engine.generate(mixed(6))
    engine._core.runner.cache.check()
    assert not engine._core.runner.cache.holders
    assert_all_right(engine, mixed(3, seed=1))


def test_a_call_from_inside_a_call_is_served():
    engine, requests, inner = Engine(shared()), mixed(4), []
    outer = engine.generate(requests, on_result=lambda _: inner.extend(engine.generate(requests[1:2])))
    for request, result in zip(requests + requests[1:2] * 4, outer + inner, strict=True):
        assert_right(shared(), request, result)
