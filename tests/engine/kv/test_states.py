"""The pool of recurrent states: how much it holds, and what later prompts find in it."""

import random
from pathlib import Path

import pytest
import torch

from decodelab import BeamHF, Engine, Greedy, Request, RewardModel, Sampling, UnknownWindow
from decodelab.engine.kv.pool import StatePool
from decodelab.engine.scheduling import pool_sizing
from tests import programs
from tests.decodelab.reward.test_reward_model import by_hf, classifier, tokenizer
from tests.models import VOCAB, shared, tiny
from tests.references import assert_right, assert_same, close, needs_pinned_rules

pytestmark = needs_pinned_rules

QWEN = "qwen3_5_text"
SAMPLE = Path(__file__).parents[2] / "samples" / "blocks_format_2.safetensors"


def ids(length, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=length)


def cached(engine, *prompts):
    """For each prompt, the tokens that it did not compute. Its outputs must be right."""
    requests = [Request(prompt, BeamHF(2), max_new_tokens=3) for prompt in prompts]
    results = engine.generate(requests)
    for request, result in zip(requests, results, strict=True):
        assert_right(engine.model, request, result)
    return [result.stats.cached_tokens for result in results]


def pool_of(engine):
    return engine._core.runner.cache.states


@pytest.mark.parametrize("strategy", [BeamHF(4), Sampling(n=4)])
def test_a_row_has_two_states_however_long_it_grows(strategy, pace):
    engine = Engine(shared(QWEN), block_size=4)
    engine.generate([ids(41), ids(50, 1)], strategy, max_new_tokens=60, seed=0)
    assert engine.stats.peak_states == 2 * (2 * 4 + 1)  # and each prompt has that at its end
    assert pool_of(engine).blocks.held == 0
    engine.clear_cache()
    assert [len(state) for state in pool_of(engine).states] == [1] * 4


def test_a_model_without_recurrent_layers_has_no_such_pool():
    engine = Engine(shared())
    engine.generate([ids(5)], BeamHF(2), max_new_tokens=3)
    assert (pool_of(engine), engine.stats.peak_states) == (None, 0)


@pytest.mark.parametrize("family", [QWEN, "mamba2"])
def test_prompts_of_one_pass_share_a_checkpoint(family):
    engine = Engine(shared(family), block_size=4)
    assert cached(engine, ids(15), ids(15), ids(15) + ids(9, 1), ids(13)) == [0, 12, 12, 12]
    assert cached(Engine(shared(family), block_size=4, reuse=False), ids(15), ids(15)) == [0, 0]


def test_where_two_prompts_have_parted_the_third_finds_a_checkpoint():
    prompts = [[*ids(18), seed, *ids(12, seed)] for seed in range(4)]
    assert cached(Engine(shared(QWEN), block_size=4), *prompts) == [0, 0, 16, 16]


@pytest.mark.parametrize("family", [QWEN, "mamba2"])
def test_a_next_turn_goes_on_from_the_outputs_last_state(family, pace):
    engine = Engine(shared(family), block_size=4)
    (result,) = engine.generate([ids(10)], Greedy(), max_new_tokens=9)
    whole = ids(10) + result.outputs[0].token_ids
    assert cached(engine, whole + ids(5, 1), whole + ids(6, 2)) == [18, 18]
    assert cached(engine, whole[:-4]) == [8]


@pytest.mark.parametrize("family", [QWEN, "mamba2"])
@pytest.mark.parametrize("reuse", [True, False])
def test_a_program_goes_on_for_free_and_back_from_the_start_of_a_span(family, reuse):
    engine = Engine(shared(family), reuse=reuse)

    async def spans(node):
        for _ in range(3):
            (node,) = await node.generate(max_new_tokens=7)
        (again,) = await node[:17].generate(max_new_tokens=4)
        return node.token_ids, again.token_ids

    first, again = programs.inspected(spans, engine, max_new_tokens=30)
    assert first == again
    assert engine.stats.prefill_tokens == 2 + 3  # the prompt's, and those from the third span's start to the slice


def test_evicted_checkpoints_only_cost_time(small_steps):
    engine = Engine(shared(QWEN), block_size=4, cache_tokens=4096)
    for seed in range(12):
        cached(engine, ids(9, seed))
    assert pool_of(engine).blocks.size < 12
    assert cached(engine, ids(9, 11)) + cached(engine, ids(9, 0)) == [8, 0]


def with_memory_for(states, monkeypatch):
    """An engine, and the bytes that its pools share with the activations."""
    engine = Engine(shared(QWEN), block_size=4)
    cache, memory = engine._core.runner.cache, states * pool_of(engine).block_bytes
    monkeypatch.setattr(pool_sizing, "free_bytes", lambda _: memory - sum(pool.bytes for pool in cache.pools))
    return engine, memory


def test_many_samples_take_turns_in_the_states_that_fit(monkeypatch, small_steps):
    expected = Engine(shared(QWEN)).generate([ids(5)], Sampling(n=64), max_new_tokens=3, seed=0)
    engine, memory = with_memory_for(40, monkeypatch)
    assert_same(engine.generate([ids(5)], Sampling(n=64), max_new_tokens=3, seed=0), expected)
    assert sum(pool.bytes for pool in engine._core.runner.cache.pools) <= 0.7 * memory


def test_an_idle_pool_gives_back_the_memory_that_another_needs(monkeypatch, small_steps, pace):
    engine, _ = with_memory_for(40, monkeypatch)
    long, wide = Request(ids(250), Greedy(), max_new_tokens=2), Request(ids(5), BeamHF(9), max_new_tokens=6)
    for request in (long, wide, long):
        assert_right(engine.model, request, engine.generate(request)[0])
    assert engine.generate(long)[0].stats.cached_tokens == 248
    programs.assert_idle(engine)


def test_states_leave_the_keys_room_to_grow(monkeypatch, small_steps):
    engine, memory = with_memory_for(100, monkeypatch)
    results = engine.generate([ids(2, seed) for seed in range(12)], BeamHF(4), max_new_tokens=40)
    assert [result.error for result in results] == [None] * 12
    assert 0.4 * memory < pool_of(engine).bytes < 0.55 * memory


@pytest.fixture
def room_for_14_states(monkeypatch):
    resize = StatePool.resize
    monkeypatch.setattr(StatePool, "resize", lambda pool, blocks, **_: resize(pool, min(blocks, 14)))


@pytest.mark.parametrize("family", [QWEN, "mamba2"])
def test_requests_wait_for_states_and_fail_only_if_they_do_not_fit_alone(family, room_for_14_states, pace):
    kinds = [BeamHF(3), Sampling(n=5), Greedy(), programs.wandering(2)] * 2
    requests = [Request(ids(6 + seed, seed), kind, max_new_tokens=8) for seed, kind in enumerate(kinds)]
    expected = Engine(shared(family), backend="reference").generate(requests, seed=0)
    engine = Engine(shared(family), block_size=4)
    assert_same(engine.generate(requests, seed=0), expected)
    assert pool_of(engine).blocks.size == 14
    wide, narrow = engine.generate([Request(ids(5), BeamHF(16)), Request(ids(5), BeamHF(2))], max_new_tokens=5)
    assert "needs more recurrent states than the" in wide.error
    assert narrow.error is None


@pytest.mark.parametrize("family", [QWEN, "mamba2"])
def test_a_request_that_fits_alone_also_does_after_a_preemption(family, room_for_14_states, all_are_preempted):
    all_are_preempted()
    engine, request = Engine(shared(family), chunk_size=16), Request(ids(9), BeamHF(6), max_new_tokens=16)
    assert_right(engine.model, request, engine.generate(request)[0])
    assert engine.stats.preemptions


def test_a_model_without_keys_refuses_cache_tokens():
    with pytest.raises(ValueError, match="has no keys, so it has no use for cache_tokens"):
        Engine(shared("mamba2"), cache_tokens=64)


@pytest.mark.parametrize(("family", "blocks"), [(QWEN, 4), ("mamba2", 0)])
def test_an_export_carries_its_checkpoints(family, blocks, tmp_path):
    source, target = (Engine(shared(family), block_size=4) for _ in range(2))
    cached(source, ids(19))
    source.cached_range(source.block_hashes(ids(19))[-1]).export(tmp_path / "blocks")
    assert [target.import_blocks(tmp_path / "blocks") for _ in range(2)] == [blocks + 1, 0]
    assert cached(target, ids(19)) == [16]


@pytest.mark.parametrize("family", [QWEN, "mamba2"])
def test_a_requests_range_serves_both_its_prompt_and_its_whole_row(family, tmp_path):
    source, target = (Engine(shared(family), block_size=4) for _ in range(2))
    (result,) = source.generate([Request(ids(11), id="own")], Greedy(), max_new_tokens=8, keep_cache=True)
    with source.block_range("own") as blocks:
        cached(source, *(ids(9, seed) for seed in range(1, 4)))
        blocks.export(tmp_path / "blocks")
    target.import_blocks(tmp_path / "blocks")
    assert cached(target, ids(11), ids(11) + result.outputs[0].token_ids) == [8, 16]


def test_the_parts_of_a_range_import_in_any_order(tmp_path):
    source, target = (Engine(shared(QWEN), block_size=4) for _ in range(2))
    cached(source, ids(19))
    whole = source.cached_range(source.block_hashes(ids(19))[-1])
    for part, new in (whole.narrow(2), 3), (whole.narrow(0, 2), 2):
        part.export(tmp_path / "blocks")
        assert target.import_blocks(tmp_path / "blocks") == new
    assert cached(target, ids(19)) == [16]


def test_a_range_without_keys_has_nothing_to_narrow():
    engine = Engine(shared("mamba2"), block_size=4)
    cached(engine, ids(9))
    with pytest.raises(UnknownWindow, match="only recurrent layers"):
        engine.cached_range(engine.block_hashes(ids(9))[-1]).narrow(1)


def sample_model():
    """Its weights do not depend on torch's random numbers."""
    model = tiny(QWEN)
    for offset, (_, parameter) in enumerate(sorted(model.named_parameters())):
        values = ((torch.arange(parameter.numel()) + offset) ** 2 % 23 - 11) / 32
        parameter.data.copy_(values.view_as(parameter))
    return model


def test_an_export_of_format_2_opens():
    engine = Engine(sample_model(), block_size=4)
    assert engine.import_blocks(SAMPLE) == 3
    assert cached(engine, list(range(11))) == [8]


def test_a_reward_model_with_recurrent_layers_goes_on_from_its_checkpoints():
    model = classifier("qwen3_next")
    reward = RewardModel(model, tokenizer())
    texts = ["First, add the two numbers up." + " Then halve it." * count for count in range(3)]

    async def scored(node):
        return await reward.score([await node.extend(text) for text in texts])

    engine = Engine(tiny(vocab_size=257), tokenizer())
    for _ in range(2):
        found = programs.inspected(scored, engine, prompt="Q", max_new_tokens=99)
        assert found == close([by_hf(model, "Q" + text) for text in texts])
    assert reward._paged.runner.cache.states.blocks.idle == 3
