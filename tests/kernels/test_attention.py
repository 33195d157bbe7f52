"""Both versions of paged attention against a loop over tokens in float64."""

import dataclasses
import random

import pytest
import torch

from decodelab.kernels.backend import TORCH
from decodelab.kernels.layout import Layout
from tests.models import DEVICE, DTYPES

TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
SHAPES = [(64, 4, 16), (80, 3, 16), (96, 7, 5), (256, 1, 16), (128, 4, 1), (8, 2, 16)]  # head size, group, block size


def scene(requests, tile_size, block_size, decoding, first_block=1):
    """A layout of (prompt length, tokens) requests in shuffled blocks, and the slots that each token must see."""
    rng = random.Random(0)
    free = list(range(first_block, first_block + 700))
    rng.shuffle(free)
    blocks, tiles, shared, tails, seen = [], [], [], [], []
    for request, (length, count) in enumerate(requests):
        blocks.append([free.pop() for _ in range(-(-length // block_size))])
        prompt = [blocks[-1][i // block_size] * block_size + i % block_size for i in range(length)]
        tiles += [(len(shared) + i, min(tile_size, count - i), request) for i in range(0, count, tile_size)]
        own = [free.pop() * block_size for _ in range(30)]
        for i in range(count):
            shared.append(length if decoding else length - count + i + 1)
            tails.append(rng.sample(own, rng.randint(1, 12)) if decoding else [])
            seen.append(prompt[: shared[-1]] + tails[-1])

    def table(lines, width):
        return torch.tensor([line + [0] * (width - len(line)) for line in lines], device=DEVICE)

    layout = Layout(
        slot=torch.tensor([slots[-1] for slots in seen], device=DEVICE),
        shared=torch.tensor(shared, device=DEVICE),
        tiles=torch.tensor([*tiles, (0, 0, 0)], device=DEVICE),
        tile_size=tile_size,
        blocks=table(blocks, 200),
        block_size=block_size,
        prefill=not decoding,
        tails=table(tails, 17) if decoding else None,
        tail_length=torch.tensor([len(tail) for tail in tails], device=DEVICE) if decoding else None,
    )
    return layout, seen


def check(
    kernels,
    requests,
    dim,
    group,
    block_size,
    dtype,
    decoding,
    kv_heads=2,
    first_block=1,
    window=None,
    softcap=None,
    sinks=False,
    bias=False,
    ragged=False,
    chunked=False,
):
    torch.manual_seed(0)
    tile_size = kernels.tile_size(max(count for _, count in requests), group, dim, dtype, not decoding)
    layout, seen = scene(requests, tile_size, block_size, decoding, first_block)
    heads = kv_heads * group
    sinks, bias = (
        torch.randn(shape, device=DEVICE).to(dtype) if on else None
        for shape, on in [(heads, sinks), ((heads, 9), bias)]
    )
    reach = torch.tensor([(len(slots) - 1) % window + 1 for slots in seen], device=DEVICE) if chunked else None
    layout = dataclasses.replace(layout, window=window, bias=bias, ragged=ragged, reach=reach)
    seen = [slots[(len(slots) - 1) // window * window if chunked else -(window or 999) :] for slots in seen]
    # Every slot that nobody may read is NaN, and the query is a slice, as it is of a joined projection.
    pool = torch.full((2, (first_block + 700) * block_size, kv_heads, dim), torch.nan, dtype=dtype, device=DEVICE)
    used = sorted({slot for slots in seen for slot in slots})
    pool[:, used] = torch.randn(2, len(used), kv_heads, dim, device=DEVICE).to(dtype)
    query = torch.randn(len(seen), kv_heads * group + 3, dim, device=DEVICE).to(dtype)[:, :-3]

    out = kernels.Attention(layout)(query, pool[0], pool[1], dim**-0.5, softcap, sinks)

    for token, slots in enumerate(seen):
        keys, values = pool[:, slots].double().repeat_interleave(group, 2)
        scores = torch.einsum("hd,nhd->hn", query[token].double(), keys) * dim**-0.5
        if softcap:
            scores = softcap * (scores / softcap).tanh()
        if bias is not None:
            scores = scores + bias[:, [min(8, distance) for distance in reversed(range(len(slots)))]]
        weights = (scores if sinks is None else torch.cat([scores, sinks[:, None]], 1)).softmax(-1)[:, : len(slots)]
        expected = torch.einsum("hn,nhd->hd", weights, values)
        torch.testing.assert_close(out[token].double(), expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


@pytest.fixture
def few_splits(kernels, monkeypatch):
    """The interpreter runs a launch's programs one by one."""
    if kernels is not TORCH and DEVICE.type == "cpu":
        monkeypatch.setattr("decodelab.kernels.attention_triton._PROGRAMS", 48)


@pytest.mark.usefixtures("few_splits")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("dim", "group", "block_size"), SHAPES)
def test_a_row_sees_its_prompt_and_its_own_tail(kernels, dim, group, block_size, dtype):
    check(kernels, [(150, 5), (0, 2), (33, 19)], dim, group, block_size, dtype, decoding=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("dim", "group", "block_size"), SHAPES)
def test_a_prompt_chunk_sees_what_comes_before_it(kernels, dim, group, block_size, dtype):
    check(kernels, [(140, 70), (1, 1), (37, 37)], dim, group, block_size, dtype, decoding=False)


FEATURES = {
    "window": {"window": 5},
    "wide window and sinks": {"window": 40, "sinks": True},
    "chunks": {"window": 6, "chunked": True},
    "softcap": {"softcap": 1.5},
    "wide softcap": {"softcap": 50.0},
    "bias": {"bias": True},
}


@pytest.mark.parametrize("dtype", [DTYPES[0], DTYPES[2]])
@pytest.mark.parametrize("decoding", [True, False], ids=["decoding", "prefill"])
@pytest.mark.parametrize("feature", FEATURES)
def test_windows_chunks_softcap_sinks_and_position_bias(kernels, feature, decoding, dtype):
    check(kernels, [(70, 9), (3, 3)], 64, 2, 4, dtype, decoding, kv_heads=2, **FEATURES[feature])


@pytest.mark.parametrize("decoding", [True, False], ids=["decoding", "prefill"])
@pytest.mark.parametrize("feature", ["window", "bias"])
def test_a_cpu_takes_many_tiles_a_few_at_a_time(monkeypatch, feature, decoding):
    monkeypatch.setattr("decodelab.kernels.attention._CACHED", 100 * 256 // torch.get_num_threads())
    requests = [(5, 3), (28, 4), (12, 4), (4, 3), (20, 4), (9, 4), (27, 3)] * 2
    check(TORCH, requests, 16, 2, 4, torch.float32, decoding, **FEATURES[feature])


def test_many_requests_need_no_split_of_the_context(kernels):
    check(kernels, [(70, 2)] * 17, 16, 1, 16, torch.float32, decoding=True, kv_heads=8)


def test_one_long_context_among_short_ones_is_split_further(triton, monkeypatch):
    monkeypatch.setattr("decodelab.kernels.attention_triton._PROGRAMS", 5)
    check(triton, [(400, 2), (3, 1), (20, 2), (5, 1)], 16, 2, 4, torch.float32, decoding=True, ragged=True)


def test_a_group_may_be_larger_than_a_tile(kernels):
    check(kernels, [(20, 3)], 16, 71, 16, torch.float32, decoding=True, kv_heads=1)


@pytest.mark.parametrize("decoding", [True, False], ids=["decoding", "prefill"])
@pytest.mark.parametrize("window", [None, 5])
def test_on_a_small_card_several_programs_share_a_tile(triton, window, decoding, monkeypatch):
    monkeypatch.setattr("decodelab.kernels.attention_triton.tile_values", lambda *_: 0)
    monkeypatch.setattr("decodelab.kernels.attention_triton._PROGRAMS", 12)
    check(triton, [(70, 13), (3, 3)], 16, 3, 4, torch.float32, decoding, window=window, sinks=True)


@pytest.mark.gpu
def test_a_pool_may_have_more_elements_than_32_bits_count(triton):
    check(triton, [(150, 5)], 128, 4, 16, torch.bfloat16, decoding=True, first_block=2**31 // (16 * 2 * 128))
