"""Cost follows the tokens that exist: no limit and no pool changes an output, and neither costs anything unused."""

import functools
from dataclasses import replace

import pytest
import torch

import decodelab
from decodelab import (
    BeamHF,
    BeamLegacy,
    Bounds,
    ContrastiveDecoding,
    ContrastiveSearch,
    DiverseBeam,
    DoLa,
    Engine,
    Greedy,
    Guidance,
    Request,
    Sampling,
    Speculative,
    StochasticBeam,
)
from decodelab.engine.scheduling import pool_sizing
from tests.models import blurred, scripted_model, shared, tiny
from tests.references import assert_right, assert_same
from tests.strategies import Interjecting
from tests.sweeps import sweep

PROMPTS = [[3, 1, 4, 1, 5, 9, 2, 6, 5], [2, 7], [1, 6, 1, 8, 0, 3, 3, 9, 8, 8, 7, 4, 9]]


def every_kind(family):
    other = blurred(shared(family))
    kinds = [Greedy(), Sampling(n=3, top_p=0.9), BeamHF(3, num_return_sequences=2), BeamLegacy(3, 3), Interjecting()]
    kinds += [Speculative("ngram", 3, Sampling(n=2)), Speculative(other, 2, branching=[2]), StochasticBeam(3)]
    kinds += [DiverseBeam(4, 2), ContrastiveDecoding(other, base=Sampling(n=2))]
    return kinds if family == "t5" else [*kinds, Guidance(base=Sampling(n=2)), DoLa([0]), ContrastiveSearch()]


@functools.cache
def workload(family):
    """Each request, and its result alone on a new engine."""
    requests = [
        Request(PROMPTS[i % 3], kind, id=str(i), max_new_tokens=22, eos_token_id=2, min_new_tokens=4 + i)
        for i, kind in enumerate(every_kind(family))
    ]
    return requests, [Engine(shared(family), reuse=False).generate(request, seed=0)[0] for request in requests]


FAMILIES = sweep(["llama", "gemma2", "mistral", "t5"], quick=["gemma2"])


@pytest.mark.parametrize("family", FAMILIES)
def test_tables_and_pools_that_grow_at_every_turn_change_no_output(family, request, pace):
    requests, expected = workload(family)
    request.getfixturevalue("small_steps")
    assert_same(Engine(shared(family), block_size=2).generate(requests, seed=0), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_it_changes_no_output_when_and_beside_what_a_request_arrives(family, pace):
    (requests, expected), results = workload(family), {}
    engine, streams = Engine(shared(family), cache_tokens=160, block_size=4), []
    clock = engine.stream([[1]], Greedy(), max_new_tokens=200)
    for request in requests:
        streams.append(engine.stream(request, seed=0))
        for event in (next(streams[-1]), next(clock)):
            if event.finished:
                results[event.request_id] = event.result
    clock.close()
    results |= {event.request_id: event.result for stream in streams for event in stream if event.finished}
    assert_same([results[request.id] for request in requests], expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_preempting_every_kind_of_job_changes_no_output(family, all_are_preempted):
    requests, expected = workload(family)
    all_are_preempted()
    engine = Engine(shared(family), block_size=4)
    assert_same(engine.generate(requests, seed=0), expected)
    assert engine.stats.recomputed_tokens > engine.stats.preemptions > len(requests)


@pytest.mark.parametrize("strategy", [Greedy(), Sampling(n=8), BeamHF(4, early_stopping=True)], ids=repr)
def test_a_limit_that_is_never_reached_changes_no_output_and_no_size(strategy, pace, monkeypatch):
    model, options = shared(max_position_embeddings=32768), {"sequence_bias": [[[2], 3.0]], "eos_token_id": 2}

    def run(limit):
        engine = Engine(model)
        results = engine.generate(PROMPTS * 4, strategy, seed=0, max_new_tokens=limit, **options)
        buffers = engine._core.loops[0].buffers
        return results, (engine.stats, buffers.table.slots.shape)

    (short, cost), (long, same) = run(128), run(32768)
    assert max(result.stats.steps for result in short) < 100
    assert_same(long, short)
    assert same == cost


def test_parked_rows_that_are_declared_and_never_used_cost_nothing(pace):
    class Loose(Interjecting):
        def bounds(self, max_new_tokens):
            return Bounds(rows=2, parked=10**6, outputs=2)

    tight, loose = Engine(shared()), Engine(shared())
    assert_same(loose.generate(PROMPTS, Loose()), tight.generate(PROMPTS, Interjecting()))
    assert replace(loose.stats, slow_paths=[]) == replace(tight.stats, slow_paths=[])
    assert len(loose._core.loops[0].buffers.table.length) < 64


def test_an_output_that_reaches_the_context_ends_with_length(pace):
    model, options = shared("gpt2", max_position_embeddings=32), {"min_new_tokens": 500, "eos_token_id": 2}
    for strategy in Greedy(), BeamHF(2):
        (result,) = Engine(model).generate([[1] * 20], strategy, max_new_tokens=10**6, forced_eos_token_id=2, **options)
        assert_right(model, Request([1] * 20, strategy, max_new_tokens=12, min_new_tokens=12, eos_token_id=[2]), result)
        assert result.outputs[0].finish_reason == "length"


def test_the_drop_in_raises_only_if_an_output_reaches_the_context():
    model = scripted_model([3, 4, 5])
    ids, options = torch.tensor([[1]], device=model.device), {"max_new_tokens": 10**6, "pad_token_id": 0}
    assert decodelab.generate(model, ids, eos_token_id=5, **options).tolist() == [[1, 3, 4, 5]]
    model, ids = shared("gpt2", max_position_embeddings=32), ids.repeat(1, 31)
    with pytest.raises(ValueError, match="an output has reached the model's context of 32"):
        decodelab.generate(model, ids, eos_token_id=None, **options)
    assert decodelab.generate(model, ids, eos_token_id=list(range(19)), **options).shape == (1, 32)


def test_a_request_fails_only_when_the_tokens_that_it_has_do_not_fit(pace):
    engine = Engine(shared(), cache_tokens=32, block_size=4)
    requests = [Request([1] * 9, Greedy(), max_new_tokens=new) for new in (24, 25, 3)]
    fits, too_long, small = engine.generate(requests)
    assert_right(shared(), requests[0], fits)
    assert_right(shared(), requests[2], small)
    assert "at step 24, the request needs more tokens of cache, and the whole pool holds 32; raise" in too_long.error


def test_beams_that_share_their_past_run_in_a_pool_far_below_their_bounds():
    request = Request([1, 2], BeamHF(8), max_new_tokens=100)
    assert_right(shared(), request, Engine(shared(), cache_tokens=400, block_size=4).generate(request)[0])


def test_a_pool_stops_growing_where_the_memory_ends(monkeypatch, small_steps):
    expected = Engine(shared()).generate(PROMPTS * 4, Sampling(n=2), seed=0, max_new_tokens=60)
    engine = Engine(shared(), block_size=4)
    (pool,) = engine._core.runner.cache.pools
    memory = 100 * pool.block_bytes
    monkeypatch.setattr(pool_sizing, "free_bytes", lambda device: memory - pool.bytes)
    for _ in range(2):
        assert_same(engine.generate(PROMPTS * 4, Sampling(n=2), seed=0, max_new_tokens=60), expected)
        assert 0.3 * memory < pool.bytes <= 0.7 * memory


def test_clear_cache_gives_the_memory_back_but_for_what_is_held(pace):
    engine = Engine(shared(), block_size=4)
    (pool,) = engine._core.runner.cache.pools
    (first,) = engine.generate(PROMPTS[:1], Greedy(), keep_cache=True)
    with engine.block_range("0") as blocks:
        before, size = [block.clone() for block in blocks[None]], pool.blocks.size
        engine.clear_cache(keep_memory=True)
        assert pool.blocks.size == size
        stream = engine.stream(PROMPTS[:1], Greedy())
        next(stream)
        engine.clear_cache()
        assert pool.blocks.size < size / 4
        assert all(map(torch.equal, blocks[None], before))
        assert_same([list(stream)[-1].result], [first])
    engine.clear_cache()
    assert pool.entries.numel() == 0
    assert not engine._core.loops


def test_a_strategy_may_look_further_ahead_than_the_table_reaches(small_steps):
    seen = []

    class Scout(Greedy):
        capturable = False

        def step_batch(self, rows):
            ahead, first = rows, torch.zeros_like(rows.length)
            for _ in range(6):
                ahead = ahead.extend(first, first + 7, first == 0)
            seen.append(ahead.tokens[0, 0, int(rows.length) :][:6].tolist())
            return super().step_batch(rows)

    Engine(tiny()).generate([[1]], Scout(), max_new_tokens=30)
    assert seen[:24] == [[7] * 6] * 24
