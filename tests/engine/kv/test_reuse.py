"""Prefix reuse, window pools and preemption: none may change an output."""

import functools
import gc
import random

import pytest
import torch

from decodelab import BeamHF, BeamLegacy, Engine, Greedy, Request, Sampling, Speculative
from tests.models import DEVICE, blurred, shared, tiny
from tests.references import assert_right, assert_same, random_prompt
from tests.strategies import BestFirst
from tests.sweeps import sweep

WINDOWS = {"full": "llama", "mixed": "gemma2", "sliding": "mistral", "encoder": "t5", "indexer": "deepseek_v32"}


@functools.cache
def workload(family):
    """Every kind of strategy on prompts with common prefixes, and what a roomy engine without reuse makes of it."""
    rng, draft = random.Random(0), blurred(shared(family))
    stem = random_prompt(rng, 1) + rng.choices(range(19), k=30)
    kinds = [
        Greedy(),
        BeamHF(3, num_return_sequences=2),
        BeamLegacy(3, 3),
        Sampling(n=3, seed=1),
        Speculative("ngram", 2),
    ]
    kinds += [Speculative(draft, 2, branching=[2]), Speculative(draft, 2, Sampling(n=2, seed=2))]
    requests = [
        Request(
            stem[: rng.choice([9, 21, 30])] + random_prompt(rng, 3) * (i % 2),
            kind,
            max_new_tokens=18,
            eos_token_id=[2] * (i == 2),
        )
        for i, kind in enumerate(kinds)
    ]
    results = Engine(shared(family), reuse=False).generate(requests)
    for request, result in zip(requests[:2], results, strict=False):
        assert_right(shared(family), request, result)
    return requests, results


@pytest.mark.parametrize(("block_size", "chunk_size"), [(1, 7), (4, None), (7, 3)])
@pytest.mark.parametrize("windows", sweep(["full", "mixed"], quick=["mixed"]))
def test_reuse_and_the_sizes_of_blocks_and_chunks_change_no_output(windows, block_size, chunk_size):
    requests, expected = workload(WINDOWS[windows])
    engine = Engine(shared(WINDOWS[windows]), block_size=block_size, chunk_size=chunk_size, cache_tokens=1000)
    first, second = engine.generate(requests), engine.generate(requests)
    assert_same(first, expected)
    assert_same(second, expected)
    assert first[0].stats.cached_tokens == 0 < sum(result.stats.cached_tokens for result in first)
    assert [r.stats.cached_tokens for r in second] == [
        (len(r.prompt_ids) - 1) // block_size * block_size for r in second
    ]


@pytest.mark.parametrize(("windows", "cache_tokens"), [("full", 84), ("mixed", 84), ("encoder", 64)])
def test_a_pool_that_holds_little_more_than_one_request_changes_no_output(windows, cache_tokens, pace):
    requests, expected = workload(WINDOWS[windows])
    engine = Engine(shared(WINDOWS[windows]), cache_tokens=cache_tokens, block_size=2, reuse=pace == "ahead")
    assert_same(engine.generate(requests), expected)
    assert engine.stats.steps > 3 * 18  # they have had to take turns


@pytest.mark.parametrize("windows", WINDOWS)
def test_every_strategys_tree_is_computed_again_exactly(windows, all_are_preempted):
    requests, expected = workload(WINDOWS[windows])
    all_are_preempted()
    engine = Engine(shared(WINDOWS[windows]), block_size=4)
    results = engine.generate(requests)
    assert_same(results, expected)
    assert engine.stats.preemptions > 2 * len(requests)
    assert [r.outputs[0].extras for r in results] == [r.outputs[0].extras for r in expected]  # the draft's cache too


@pytest.mark.parametrize("window", [None, 2])
def test_a_preempted_search_gets_its_parked_rows_back(window, all_are_preempted):
    model = tiny("mistral", vocab_size=4, sliding_window=window, initializer_range=0.1)
    request = Request([1, 2, 3] * 3, BestFirst(200), max_new_tokens=4)
    expected = Engine(model).generate(request)
    all_are_preempted()
    engine = Engine(model, block_size=2)
    assert_same(engine.generate(request), expected)
    assert engine.stats.preemptions > 3


def test_a_preempted_stream_repeats_nothing(pace):
    engine, streamed = Engine(shared(), cache_tokens=48, block_size=2), {}
    for event in engine.stream([[i] for i in range(5)], Sampling(), seed=0, max_new_tokens=30):
        streamed.setdefault(event.request_id, []).extend(event.token_ids)
        assert not event.finished or streamed[event.request_id] == event.result.outputs[0].token_ids
    assert engine.stats.preemptions > 0


def test_a_large_request_is_not_starved_by_small_ones_behind_it():
    engine, order = Engine(shared(), cache_tokens=64, block_size=4), []
    requests = [Request([1], max_new_tokens=8 + i % 5) for i in range(30)]
    requests[3] = Request([2] * 30, max_new_tokens=30)
    results = engine.generate(requests, Greedy(), on_result=lambda result: order.append(result.id))
    assert not any(result.error for result in results)
    assert order.index("3") < 10


def cached(engine, *prompts):
    return [result.stats.cached_tokens for result in engine.generate(prompts, Greedy(), max_new_tokens=1)]


A, B = [1, 2, 3, 4, 5, 6, 7, 8, 9], [9, 8, 7, 6, 5, 4, 3, 2, 1]


def test_a_block_is_found_by_its_whole_prefix():
    engine = Engine(shared(), block_size=4)
    assert cached(engine, A, A, A[:6] + B, B[:4] + A[4:]) == [0, 8, 4, 0]
    assert engine.stats.prefill_tokens == 8 + 0 + 10 + 8


def test_an_evicted_block_has_lost_its_key():
    engine = Engine(shared(), cache_tokens=12, block_size=4)
    first, _, again = (engine.generate([prompt], Greedy(), max_new_tokens=3) for prompt in (A, B, A))
    assert again[0].stats.cached_tokens == 0
    assert_same(again, first)


def test_the_least_recently_used_go_first_and_leaves_before_parents():
    engine = Engine(shared(), cache_tokens=20, block_size=4)
    assert [cached(engine, prompt)[0] for prompt in (A, B, A, [0] * 5)] == [0, 0, 8, 0]
    assert cached(engine, A) + cached(engine, B) == [8, 4]


def test_reuse_can_be_turned_off_and_cleared():
    assert cached(Engine(shared(), block_size=4, reuse=False), A, A) == [0, 0]
    engine = Engine(shared(), block_size=4)
    cached(engine, A)
    engine.clear_cache()
    assert cached(engine, A) == [0]


def test_the_tree_survives_growth_of_the_pool_and_a_closed_stream(small_steps):
    engine = Engine(shared(), block_size=4)
    (first,), small = engine.generate([A], Greedy()), engine.stats.cache_tokens
    stream = engine.stream([B], Sampling(n=20), max_new_tokens=100)
    next(stream)
    stream.close()
    (again,) = engine.generate([A], Greedy())
    assert engine.stats.cache_tokens > small
    assert again.stats.cached_tokens == 8
    assert_same([again], [first])


def test_an_encoders_output_is_reused_only_for_the_same_whole_input():
    engine = Engine(shared("bart"), block_size=4)
    assert cached(engine, A, A, A[:8], [*A[:8], 1]) == [0, 9, 0, 0]
    assert cached(engine, A) == [9]


def test_a_model_with_a_hook_reuses_nothing():
    model = tiny()
    model.model.norm.register_forward_hook(lambda *_: None)
    assert cached(Engine(model, block_size=4), A, A) == [0, 0]


def test_a_missing_window_is_computed_again_from_the_start():
    engine, prompt = Engine(shared("gemma2"), block_size=2), A * 3
    first = engine.generate([prompt], Greedy())
    engine._core.runner.cache.pools[1].blocks.reset_prefix_cache()
    again = engine.generate([prompt], Greedy())
    assert again[0].stats.cached_tokens == 0
    assert_same(again, first)


@pytest.mark.parametrize(
    "strategy", [Greedy(), Sampling(n=4), BeamHF(4), Speculative("ngram", 3)], ids=lambda s: type(s).__name__
)
def test_at_ten_times_the_window_a_sliding_pool_holds_a_window_for_each_row(strategy, pace):
    window, chunk, block = 12, 8, 2
    engine = Engine(shared("gemma2", sliding_window=window), block_size=block, chunk_size=chunk, reuse=False)
    (result,) = engine.generate([A * 7], strategy, max_new_tokens=10 * window - 63, seed=0)
    assert result.stats.prompt_tokens + result.stats.longest == 10 * window
    assert engine.stats.peak_by_window[None] >= 10 * window - 1
    assert engine.stats.peak_by_window[window] <= strategy.bounds(1).rows * window + chunk + block


def test_a_prompt_longer_than_a_sliding_pool_runs():
    request = Request(A * 20, Greedy(), max_new_tokens=30)
    engine = Engine(shared("mistral"), cache_tokens=36, block_size=4)
    assert_right(engine.model, request, engine.generate(request)[0])


@pytest.mark.extended
def test_after_ten_thousand_requests_with_aborts_no_block_is_lost_and_nothing_grows():
    rng, engine = random.Random(0), Engine(tiny("gemma2", hidden_size=8, head_dim=2), cache_tokens=1024, block_size=4)
    kinds, sizes, aborted = [Greedy(), BeamHF(2), BeamLegacy(2), Sampling(n=2), Speculative("ngram", 1)], [], 0
    for _ in range(10):
        requests = [
            Request(A[: rng.randint(0, 9)] + random_prompt(rng, 6), rng.choice(kinds), max_new_tokens=rng.randint(1, 3))
            for _ in range(1000)
        ]
        results = engine.generate(
            requests, on_result=lambda result: engine.abort(str(int(result.id) + rng.randint(1, 400)))
        )
        assert {result.error for result in results} == {None, "the request was aborted"}
        aborted += sum(bool(result.error and result.stats.steps) for result in results)
        del requests, results
        gc.collect()
        sizes.append((len(gc.get_objects()), torch.cuda.memory_allocated() if DEVICE.type == "cuda" else 0))
    engine._core.runner.cache.check()
    assert aborted > 50  # while they ran
    assert [pool.blocks.held for pool in engine._core.runner.cache.pools] == [0, 0]
    # One object for each request would be 5,000. The tree's entries vary, and on a GPU a graph may still be added.
    assert sizes[-1][0] - sizes[4][0] < 1500
    assert sizes[-1][1] - sizes[4][1] < 2**20


def test_an_edit_during_a_stream_leaves_no_stale_blocks():
    model, prompts = tiny(), [[1] * 40, [2] * 40]
    engine, weight = Engine(model, cache_tokens=64), model.get_input_embeddings().weight.data
    stream = engine.stream(prompts, Greedy(), max_new_tokens=2)  # the pool takes them one after the other
    next(stream)
    weight.mul_(2)
    list(stream)
    weight.div_(2)
    assert engine.generate(prompts[1:], Greedy(), max_new_tokens=2)[0].stats.cached_tokens == 0


def test_without_reuse_a_call_repeats_to_the_last_bit():
    engine, prompts = Engine(shared(), block_size=2, reuse=False), [[1, 2, 3], [4] * 9]
    first, second = (engine.generate(prompts, BeamHF(3), max_new_tokens=12) for _ in range(2))
    assert first == second
