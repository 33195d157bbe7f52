"""Paged attention in Triton, for prefill and decoding alike.

A program takes one tile and one KV head. All the tile's tokens and all the query heads of that KV head form the rows
of one matrix, so a prompt's keys are read once for all of them. Where the card has no room for that matrix, several
programs share its rows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from decodelab.kernels.card_triton import early, roomy, tile_values, wait
from decodelab.kernels.layout import Layout
from decodelab.kernels.sizes import ceil_div, power_of_two
from decodelab.kernels.tree_mask_triton import MOST_TOKENS, list_nodes

_LOG2_E = tl.constexpr(1.4426950408889634)
_MAX_SPLITS = 16
_PROGRAMS = 256  # about two for each multiprocessor of a large card; with fewer, the context is split
_RAGGED_PIECES = 8  # times as many, so that the card does not end up waiting for the longest context


def tile_size(rows: int, group: int, dim: int, dtype: torch.dtype, prefill: bool) -> int:
    """Tokens in a tile: enough for `rows` if the registers allow, and filling a power of two of matrix rows."""
    most = 32 if dtype == torch.float32 else 128 if prefill and dim <= 64 else 64
    wanted = most if prefill else max(16, power_of_two(rows * group))
    size = max(1, min(most, wanted) // group)
    return size if prefill else min(size, MOST_TOKENS)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """By its series near 0, where the quotient would lose x's bits."""
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(square < 0.02, series, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def _accumulate(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    offsets: tl.tensor,
    readable: tl.tensor,
    visible: tl.tensor,
    distance: tl.tensor,
    biases: tl.tensor,
    scale: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
    total: tl.tensor,
    SOFTCAP: tl.constexpr,
    BIASES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold one chunk of keys into a running softmax, in base 2. `biases` points to each matrix row's head."""
    k = tl.load(keys + offsets, readable, 0.0)
    v = tl.load(values + offsets, readable, 0.0)
    scores = tl.dot(q, tl.trans(k), input_precision="ieee")
    if SOFTCAP is None:
        scores *= scale * _LOG2_E
    else:
        scores = _tanh(scores * (scale / SOFTCAP)) * (SOFTCAP * _LOG2_E)
    if biases is not None:
        scores += tl.load(biases[:, None] + tl.minimum(distance, BIASES - 1), visible, 0.0).to(tl.float32) * _LOG2_E
    if visible is not None:
        scores = tl.where(visible, scores, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp2(scores - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
    return new_peak, mass * decay + tl.sum(weights, 1), total


@triton.jit(do_not_specialize=["blocks_stride", "splits"])
def _attend(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    log_mass: tl.tensor,
    tiles: tl.tensor,
    blocks: tl.tensor,
    shared: tl.tensor,
    tail_length: tl.tensor,
    reach: tl.tensor,
    nodes: tl.tensor,
    node_count: tl.tensor,
    bias: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    blocks_stride: tl.tensor,
    nodes_stride: tl.tensor,
    splits: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BIASES: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    D: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    wait(EARLY)
    piece, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    tile, split = piece // splits, piece % splits  # the oldest requests come first, and tend to take longest
    first = tl.load(tiles + tile * 3)
    count = tl.load(tiles + tile * 3 + 1).to(tl.int32)
    prompt = blocks + tl.load(tiles + tile * 3 + 2) * blocks_stride

    line = tl.program_id(1) * M + tl.arange(0, M)
    member, head = line // GROUP, kv_head * GROUP + line % GROUP
    token, present = first + member, member < count
    dim = tl.arange(0, D)[None, :]
    wanted = present[:, None] & (dim < DIM)
    q = tl.load(query + token[:, None] * token_stride + head[:, None] * head_stride + dim, wanted, 0.0)

    peak = tl.full([M], -1e30, tl.float32)  # finite, so that a row which sees nothing in a chunk gives no NaN
    mass = tl.zeros([M], tl.float32)
    total = tl.zeros([M, D], tl.float32)
    if sinks is not None:
        peak = tl.where(present & (split == 0), tl.load(sinks + head).to(tl.float32) * _LOG2_E, peak)
        mass += (split == 0).to(tl.float32)
    biases = None if bias is None else bias + head * BIASES

    seen = tl.load(shared + token, present, 0).to(tl.int32)
    if nodes is None:
        longest, oldest, clear = tl.max(seen), 0, 0
        if WINDOW is not None:
            window = (
                tl.full([M], WINDOW, tl.int32) if reach is None else tl.load(reach + token, present, 0).to(tl.int32)
            )
            oldest = tl.min(tl.where(seen > 0, tl.maximum(seen - window, 0), longest))
        elif bias is None:  # whole chunks that every token sees need no mask
            clear = tl.min(tl.where(present, seen, longest)) // (splits * N) * (splits * N)
            for start in range(split * N, clear, splits * N):
                position = start + tl.arange(0, N)
                slot = tl.load(prompt + position // BLOCK_SIZE) * BLOCK_SIZE + position % BLOCK_SIZE
                offsets = (slot[:, None] * KV_HEADS + kv_head) * DIM + dim
                peak, mass, total = _accumulate(
                    q, keys, values, offsets, dim < DIM, None, None, None, scale, peak, mass, total, SOFTCAP, BIASES
                )
        for start in range(oldest + clear + split * N, longest, splits * N):
            position = start + tl.arange(0, N)
            used = position < longest
            slot = tl.load(prompt + position // BLOCK_SIZE, used, 0) * BLOCK_SIZE + position % BLOCK_SIZE
            offsets, read = (slot[:, None] * KV_HEADS + kv_head) * DIM + dim, used[:, None] & (dim < DIM)
            distance = (seen - 1)[:, None] - position[None, :]
            visible = distance >= 0 if WINDOW is None else (distance >= 0) & (distance < window[:, None])
            peak, mass, total = _accumulate(
                q, keys, values, offsets, read, visible, distance, biases, scale, peak, mass, total, SOFTCAP, BIASES
            )
    else:
        entries, listed = nodes + tile.to(tl.int64) * 3 * nodes_stride, tl.load(node_count + tile)
        bit = tl.where(present, 1 << member % 32, 0)
        last = seen + tl.load(tail_length + token, present, 0).to(tl.int32) - 1
        for start in range(split * N, listed, splits * N):
            entry = start + tl.arange(0, N)
            used = entry < listed
            slot = tl.load(entries + entry, used, 0).to(tl.int64)
            offsets, read = (slot[:, None] * KV_HEADS + kv_head) * DIM + dim, used[:, None] & (dim < DIM)
            visible = (tl.load(entries + nodes_stride + entry, used, 0)[None, :] & bit[:, None]) != 0
            distance = None if bias is None else last[:, None] - tl.load(entries + 2 * nodes_stride + entry, used, 0)
            peak, mass, total = _accumulate(
                q, keys, values, offsets, read, visible, distance, biases, scale, peak, mass, total, SOFTCAP, BIASES
            )

    mass = tl.where(mass == 0, 1.0, mass)
    row = (token * KV_HEADS * GROUP + head) * splits + split
    tl.store(out + row[:, None] * DIM + dim, total / mass[:, None], wanted)
    if log_mass is not None:
        tl.store(log_mass + row, peak + tl.log2(mass), present)


@triton.jit(do_not_specialize=["rows", "splits"])
def _merge(
    parts: tl.tensor,
    log_mass: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    R: tl.constexpr,
    S: tl.constexpr,
    D: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    wait(EARLY)
    row, split, dim = tl.program_id(0).to(tl.int64) * R + tl.arange(0, R), tl.arange(0, S), tl.arange(0, D)
    place, real = row[:, None] * splits + split[None, :], (row < rows)[:, None] & (split < splits)[None, :]
    logs = tl.load(log_mass + place, real, -1e30)
    part = tl.load(parts + place[:, :, None] * DIM + dim, real[:, :, None] & (dim < DIM), 0.0)
    weights = tl.exp2(logs - tl.max(logs, 1, keep_dims=True))
    merged = tl.sum(part * weights[:, :, None], 1) / tl.sum(weights, 1, keep_dims=True)
    tl.store(out + row[:, None] * DIM + dim, merged, (row < rows)[:, None] & (dim < DIM))


class Tuning(NamedTuple):
    splits: int  # of the context, across programs
    rows: int  # of the matrix, in one program
    keys: int  # in a chunk
    warps: int
    stages: int


def tuning(programs: int, m: int, d: int, like: Tensor, layout: Layout) -> Tuning:
    """For so many `programs` that each have `m` matrix rows of the size `d`: the fastest on an H100, cut to fit."""
    wanted = _PROGRAMS // 2 if d == 128 or m * d >= 64 * 128 else _PROGRAMS  # such a program fills a multiprocessor
    pieces = _RAGGED_PIECES * wanted if layout.ragged else wanted
    splits = 1 if layout.prefill else max(1, min(_MAX_SPLITS, pieces // programs))
    if d > 128 or like.dtype == torch.float32:
        n, stages = 32, 2
    elif layout.prefill or not roomy(like.device):
        n, stages = 64, 3 if d <= 64 else 2
    else:  # a shallow pipeline leaves room for a second program, where there is one
        n, stages = 128, 5 if m == 64 or (d == 128 and programs * splits <= wanted) else 3

    # Shared memory holds the queries, a chunk's keys and values, and its weights. No matmul is smaller than 16.
    room = tile_values(like.device, like.dtype)
    while m * d + 2 * n * d + m * n > room and max(m, n) > 16:
        m, n = (m, n // 2) if n > 16 and 2 * n >= m else (m // 2, n)
    return Tuning(splits, m, n, 8 if m >= 128 else 4, stages)


class Attention:
    """The attention of one forward pass. A padding token's output is undefined."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._nodes = None if layout.tails is None else list_nodes(layout, layout.tails)

    def __call__(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """See the torch version, which alone has sparse attention."""
        layout = self._layout
        tokens, heads, dim = query.shape
        tiles, kv_heads = len(layout.tiles), keys.shape[1]
        m = max(16, power_of_two(layout.tile_size * heads // kv_heads))
        d = max(16, power_of_two(dim))
        splits, matrix_rows, chunk, warps, stages = tuning(tiles * kv_heads, m, d, query, layout)

        out = parts = query.new_empty(query.shape)
        log_mass = None
        if splits > 1:
            parts = query.new_empty((tokens, heads, splits, dim), dtype=torch.float32)
            log_mass = query.new_empty((tokens, heads, splits), dtype=torch.float32)
        _attend[tiles * splits * kv_heads, m // matrix_rows](
            query,
            keys,
            values,
            parts,
            log_mass,
            layout.tiles,
            layout.blocks,
            layout.shared,
            layout.tail_length,
            layout.reach,
            *(self._nodes or (None, None)),
            layout.bias,
            sinks,
            scale,
            query.stride(0),
            query.stride(1),
            layout.blocks.stride(0),
            self._nodes.entries.stride(1) if self._nodes else 0,
            splits,
            KV_HEADS=kv_heads,
            GROUP=heads // kv_heads,
            DIM=dim,
            BLOCK_SIZE=layout.block_size,
            WINDOW=layout.window,
            SOFTCAP=softcap,
            BIASES=0 if layout.bias is None else layout.bias.shape[1],
            M=matrix_rows,
            N=chunk,
            D=d,
            num_warps=warps,
            num_stages=stages,
            **early(query.device),
        )
        if splits > 1:
            rows, each = tokens * heads, 4 if splits > 4 else 16
            sizes = {"DIM": dim, "R": each, "S": 64 // each, "D": d}
            _merge[(ceil_div(rows, each),)](parts, log_mass, out, rows, splits, **sizes, **early(query.device))
        return out
