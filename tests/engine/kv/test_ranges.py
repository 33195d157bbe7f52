"""Block ranges, and their transfer in files."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

from decodelab import (
    BadExport,
    BeamHF,
    CacheError,
    ChainTooShort,
    Engine,
    Greedy,
    Request,
    Sampling,
    UnknownBlock,
    UnknownRequest,
    UnknownWindow,
)
from tests.engine.kv.test_reuse import WINDOWS, workload
from tests.models import DEVICE, shared, tiny
from tests.references import assert_same
from tests.sweeps import sweep

pytestmark = pytest.mark.filterwarnings("ignore:.*past_key_values")  # the only name in older transformers

PROMPT = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18]


def kept(family="llama", strategy=None, **settings):
    engine = Engine(shared(family), block_size=4, **settings)
    (result,) = engine.generate([PROMPT], strategy or Greedy(), max_new_tokens=5, keep_cache=True)
    return engine, result


def assert_holds_hfs_keys(model, blocks):
    cache, ids = DynamicCache(), torch.tensor([blocks.token_ids], device=DEVICE)
    with torch.no_grad():
        model(ids, past_key_values=cache)
    for window in blocks.windows:
        kinds = getattr(model.config, "layer_types", None) or ["full"] * 2
        layers = [layer for layer, kind in zip(cache.layers, kinds, strict=True) if ("sliding" in kind) == bool(window)]
        expected = torch.stack([torch.cat([layer.keys, layer.values]) for layer in layers]).transpose(2, 3)
        ours = torch.cat(list(blocks[window]), 2)
        torch.testing.assert_close(
            ours,
            expected[:, :, 4 * blocks[window].first : 4 * (blocks[window].first + len(blocks[window]))],
            atol=1e-4,
            rtol=1e-4,
        )


def held(engine):
    engine._core.runner.cache.release_dropped()
    engine._core.runner.cache.check()
    return [pool.blocks.held for pool in engine._core.runner.cache.pools]


@pytest.mark.parametrize("reuse", [True, False])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_range_holds_the_keys_of_any_output_of_a_kept_request(family, reuse):
    engine, result = kept(family, BeamHF(3, num_return_sequences=3), reuse=reuse)
    ranges = [engine.block_range("0", row) for row in range(3)]
    for blocks, output in zip(ranges, result.outputs, strict=True):
        assert blocks.token_ids == PROMPT + output.token_ids
        assert blocks[None].ids[:4] == ranges[0][None].ids[:4]
        assert blocks[None].hashes[:4] == engine.block_hashes(PROMPT)
        assert (len(blocks[None]), blocks[None].hashes[-1]) == (6, None)
        assert_holds_hfs_keys(engine.model, blocks)
    del blocks, ranges
    assert engine.release("0")
    assert not any(held(engine))


def test_a_running_request_has_ranges_and_goes_on_unharmed(pace):
    engine, request = Engine(shared("gemma2"), block_size=4), Request(PROMPT * 4, Sampling(n=2, seed=0), id="a")
    expected, tokens = Engine(shared("gemma2")).generate(request), []
    for event in engine.stream(request):
        tokens += event.token_ids * event.index
        if event.index == 1 and len(tokens) in (1, 13):
            with engine.block_range("a", 1) as blocks:
                assert blocks.token_ids == PROMPT * 4 + tokens
                assert_holds_hfs_keys(engine.model, blocks)
    assert_same([event.result], expected)
    with pytest.raises(UnknownRequest, match="keep_cache"):
        engine.block_range("a")


def test_blocks_are_views_of_the_pool():
    engine, _ = kept()
    first, second = (next(iter(engine.block_range("0")[None])) for _ in range(2))
    assert first.shape == (2, 2, 4, 2, 8)
    assert first.data_ptr() == second.data_ptr()
    assert first.untyped_storage().data_ptr() == engine._core.runner.cache.pools[0].entries.data_ptr()


def test_the_tree_gives_the_last_blocks_oldest_first():
    engine, _ = kept("gemma2")
    hashes, whole = engine.block_hashes(PROMPT), engine.block_range("0")
    blocks = engine.cached_range(hashes[-1], 3)
    assert blocks.windows == (None, 6)
    assert (blocks[None].hashes, blocks[None].ids, blocks[None].first) == (hashes[1:], whole[None].ids[1:4], 1)
    assert blocks[6].hashes == hashes[1:]
    assert engine.cached_range(hashes[1])[None].hashes == hashes[:2]


def test_a_range_is_narrowed_for_one_window_or_all():
    blocks = kept("gemma2")[0].block_range("0")
    full, sliding = blocks[None].ids, blocks[6].ids
    assert (len(full), blocks[6].first, len(sliding)) == (6, 2, 4)
    both, one = blocks.narrow(1, 4), blocks.narrow(-1, window=6)
    blocks.close()
    assert (both[None].ids, both[6].ids) == (full[1:4], sliding[:2])
    assert (one[None].ids, one[6].ids) == (full, sliding[-1:])
    assert list(both.narrow(0, 1)[6]) == []


def test_the_indexers_keys_are_a_pool_of_their_own():
    engine, _ = kept("deepseek_v32")
    blocks, indexer, seen = engine.block_range("0"), engine.model.model.layers[1].self_attn.indexer, []
    with indexer.k_norm.register_forward_hook(lambda _, __, keys: seen.append(keys[0])), torch.no_grad():
        engine.model(torch.tensor([blocks.token_ids], device=DEVICE))
    assert (blocks.indexer.ids, blocks.indexer.hashes) == (blocks[None].ids, blocks[None].hashes)
    # The first four entries of a key are rotated afterwards.
    torch.testing.assert_close(torch.cat(list(blocks.indexer), 1)[1, :, 4:], seen[0][:, 4:], atol=1e-4, rtol=1e-4)
    assert len(blocks.narrow(2).indexer) == 4


def test_each_failure_has_a_name():
    engine, _ = kept()
    blocks, last = engine.block_range("0"), engine.block_hashes(PROMPT)[-1]
    for error, message, action in [
        (UnknownWindow, r"window 6; the model has \[None\]", lambda: blocks[6]),
        (UnknownWindow, "window 6", lambda: blocks.narrow(1, window=6)),
        (UnknownWindow, "no indexer pool", lambda: blocks.indexer),
        (UnknownBlock, "no block with the hash", lambda: engine.cached_range("0" * 32)),
        (UnknownBlock, "no block with the hash None", lambda: engine.cached_range(None)),
        (ChainTooShort, "chain of 4 blocks .*not 5", lambda: engine.cached_range(last, 5)),
        (UnknownRequest, "'b' is not running", lambda: engine.block_range("b")),
        (ValueError, "row must be an integer from 0 to 0", lambda: engine.block_range("0", 1)),
        (CacheError, "closed", lambda: (blocks.close(), blocks[None].ids)),
    ]:
        with pytest.raises(error, match=message):
            action()
    engine.clear_cache()
    assert held(engine) == [0]


def test_a_range_outlasts_pressure_and_clearing_and_a_dropped_one_lets_go():
    engine, _ = kept(cache_tokens=48)
    blocks = engine.block_range("0")
    engine.clear_cache()
    fits, large = engine.generate([[7] * 15, [8] * 30], Greedy(), max_new_tokens=5)
    assert fits.error is None
    assert "beside the open ranges" in large.error
    assert_holds_hfs_keys(engine.model, blocks)
    del blocks
    assert engine.generate([[8] * 30], Greedy(), max_new_tokens=5)[0].error is None


def test_kept_requests_that_fill_a_fixed_pool_fail_the_rest_with_the_cause():
    engine = Engine(shared(), cache_tokens=48, block_size=4)
    results = engine.generate([[i] * 18 for i in range(3)], Greedy(), max_new_tokens=2, keep_cache=True)
    assert [result.error for result in results[:2]] == [None, None]
    assert "beside the open ranges and kept requests; raise cache_tokens" in results[2].error


def test_the_hashes_follow_the_weights_and_stale_blocks_are_gone():
    engine = Engine(tiny(), block_size=4)
    engine.generate([PROMPT], Greedy())
    before = engine.block_hashes(PROMPT)
    assert before == Engine(tiny(), block_size=4).block_hashes(PROMPT)
    engine.model.model.layers[0].self_attn.v_proj.weight.data[0, 0] += 1
    assert set(before).isdisjoint(engine.block_hashes(PROMPT))
    with pytest.raises(UnknownBlock):
        engine.cached_range(before[-1])


@pytest.mark.parametrize("windows", sweep(WINDOWS, quick=["full", "mixed"]))
def test_a_transfer_changes_no_output(windows, tmp_path):
    model, (requests, expected) = shared(WINDOWS[windows]), workload(WINDOWS[windows])
    sender, receiver = Engine(model, block_size=4), Engine(model, block_size=4, cache_tokens=1000)
    sender.generate([request.prompt for request in requests], Greedy(), max_new_tokens=9, keep_cache=True)
    for index in range(len(requests)):
        sender.block_range(str(index)).export(tmp_path / "blocks")
        receiver.import_blocks(tmp_path / "blocks")
    assert receiver.import_blocks(tmp_path / "blocks") == 0
    results = receiver.generate(requests)
    assert_same(results, expected)
    assert all(result.stats.cached_tokens >= result.stats.prompt_tokens - 4 for result in results)


def test_an_import_skips_what_the_engine_has(tmp_path):
    engine, _ = kept()
    engine.cached_range(engine.block_hashes(PROMPT)[-1]).export(tmp_path / "blocks")
    receiver = Engine(shared(), block_size=4)
    receiver.generate([PROMPT[:9]], Greedy())
    assert receiver.import_blocks(tmp_path / "blocks") == 2
    assert_holds_hfs_keys(shared(), receiver.cached_range(engine.block_hashes(PROMPT)[-1]).narrow(0, 4))


@pytest.mark.extended
def test_another_process_finds_the_same_hashes_and_takes_the_blocks(tmp_path):
    """That one is on the CPU, also where this one has a GPU."""
    engine, result = kept("gemma2")
    engine.block_range("0").export(tmp_path / "blocks")
    engine.model.save_pretrained(tmp_path)
    code = (
        f"import decodelab; engine = decodelab.Engine.from_pretrained({str(tmp_path)!r}, block_size=4, device='cpu');"
        f"engine.import_blocks({str(tmp_path / 'blocks')!r});"
        f"(result,) = engine.generate([{PROMPT}], decodelab.Greedy(), max_new_tokens=5);"
        f"print(engine.block_hashes({PROMPT}), result.stats.cached_tokens, result.outputs[0].token_ids)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert done.stdout.strip() == f"{engine.block_hashes(PROMPT)} 16 {result.outputs[0].token_ids}", done.stderr


def rewritten(path, **changes):
    with safe_open(path, "pt") as file:
        header, tensors = file.metadata(), {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    save_file(tensors, path, header | changes)


DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "truncated, or no safetensors": lambda path: path.write_bytes(b""),
    "checksum": lambda path: path.write_bytes((raw := path.read_bytes())[:-200] + bytes([raw[-200] ^ 1]) + raw[-199:]),
    "not an export": lambda path: save_file({"weight": torch.ones(1)}, path),
    "format version 3": lambda path: rewritten(path, version="3"),
    "another model": lambda path: export_of(shared(seed=1), path),
    "another model: the config": lambda path: export_of(shared(rms_norm_eps=0.1), path),
    "block_size=2": lambda path: export_of(shared(), path, block_size=2),
}


def export_of(model, path, block_size=4):
    engine = Engine(model, block_size=block_size)
    engine.generate([PROMPT], Greedy(), max_new_tokens=1)
    engine.cached_range(engine.block_hashes(PROMPT)[-1]).export(path)


@pytest.mark.parametrize("cause", [*DAMAGE, "needs 4 blocks"])
def test_a_bad_file_is_refused_and_the_pool_is_untouched(cause, tmp_path):
    export_of(shared(), path := tmp_path / "blocks")
    DAMAGE.get(cause, lambda path: None)(path)
    engine = Engine(shared(), block_size=4, cache_tokens=24 if cause in DAMAGE else 12)
    engine.generate([[5] * 9], Greedy(), max_new_tokens=1)
    pool = engine._core.runner.cache.pools[0]
    tree, entries = dict(pool.blocks.by_hash), pool.entries.clone()
    with pytest.raises(BadExport if cause in DAMAGE else CacheError, match=cause):
        engine.import_blocks(path)
    assert (pool.blocks.by_hash, held(engine)) == (tree, [0])
    assert torch.equal(pool.entries.view(torch.int32), entries.view(torch.int32))


def sample_model():
    """Its weights come from integers, so they are the same on every machine."""
    config = LlamaConfig(
        vocab_size=19, hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=4, eos_token_id=None
    )
    model = LlamaForCausalLM(config)
    for offset, (_, parameter) in enumerate(sorted(model.named_parameters())):
        parameter.data = ((torch.arange(parameter.numel()) + offset) ** 2 % 17 - 8).view_as(parameter) / 16
    return model.to(DEVICE).eval()


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("layers.0.self_attn.scaling", lambda model: setattr(model.model.layers[0].self_attn, "scaling", 2.0)),
        ("rotary_emb.inv_freq", lambda model: model.model.rotary_emb.inv_freq.mul_(0.999)),
    ],
)
def test_an_export_is_refused_after_an_edit_that_no_checkpoint_holds(name, edit, tmp_path):
    engine = Engine(sample_model(), block_size=4)
    engine.generate([PROMPT], Greedy())
    engine.cached_range(engine.block_hashes(PROMPT)[-1]).export(tmp_path / "blocks")
    edit(engine.model)
    with pytest.raises(BadExport, match=f"another value of model.{name}"):
        engine.import_blocks(tmp_path / "blocks")


def test_an_export_of_format_1_opens():
    engine = Engine(sample_model(), block_size=4)
    assert engine.import_blocks(Path(__file__).parents[2] / "samples" / "blocks_format_1.safetensors") == 4
    results = engine.generate([PROMPT], BeamHF(2))
    assert results[0].stats.cached_tokens == 16
    assert_same(results, Engine(sample_model()).generate([PROMPT], BeamHF(2)))


def test_imports_do_not_evict_each_other(tmp_path):
    source, target, prompts = Engine(shared()), Engine(shared(), block_size=16), [[i] * 241 for i in range(5)]
    for prompt in prompts:
        source.generate([prompt], Greedy(), max_new_tokens=1)
        with source.cached_range(source.block_hashes(prompt)[-1]) as blocks:
            blocks.export(tmp_path / "blocks")
        target.import_blocks(tmp_path / "blocks")
    assert [one.stats.cached_tokens for one in target.generate(prompts, Greedy(), max_new_tokens=1)] == [240] * 5
