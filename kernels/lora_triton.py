"""LoRA's terms in Triton: two launches for all the layers that share an input.

The first multiplies by the adapters' down matrices. Its result is so narrow that it would occupy few multiprocessors,
so the inputs are split among programs. The second sums their parts, multiplies by the up matrices and adds. Both get a
pointer to each weight, so the weights stay where an optimizer changes them.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from decodelab.kernels import gate_triton
from decodelab.kernels.card_triton import card, early, roomy, wait
from decodelab.kernels.lora import Adapter

_FEW_ROWS = 512  # more give enough programs without a split
_SPLIT_INPUTS, _MOST_SPLITS = 512, 8
_OUTPUTS = 128  # in one program


@triton.jit
def _one_of(layer: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    return tl.where(layer == 0, first, tl.where(layer == 1, second, third))


@triton.jit(do_not_specialize=["rows"])
def _down(
    x: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    SPAN: tl.constexpr,
    LAYERS: tl.constexpr,
    RANK: tl.constexpr,
    PRECISION: tl.constexpr,
    M: tl.constexpr,
    R: tl.constexpr,
    K: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """M rows and R ranks of one layer, over SPAN inputs, into `parts` [splits, LAYERS, rows, RANK]."""
    wait(EARLY)
    chunks: tl.constexpr = (RANK + R - 1) // R
    layer, split = tl.program_id(1) // chunks, tl.program_id(2)
    row = tl.program_id(0).to(tl.int64) * M + tl.arange(0, M)[:, None]
    rank = tl.program_id(1) % chunks * R + tl.arange(0, R)[None, :]
    weight = _one_of(layer, first, second, third)
    total = tl.zeros([M, R], tl.float32)
    for start in range(0, SPAN, K):
        k = split * SPAN + start + tl.arange(0, K)
        given = tl.load(x + row * INPUTS + k[None, :], (row < rows) & (k < INPUTS)[None, :], 0.0)
        down = tl.load(weight + rank * INPUTS + k[:, None], (rank < RANK) & (k < INPUTS)[:, None], 0.0)
        total = tl.dot(given.to(down.dtype), down, total, PRECISION)
    tl.store(parts + ((split * LAYERS + layer) * rows + row) * RANK + rank, total, (row < rows) & (rank < RANK))


@triton.jit
def _adapted(
    parts: tl.tensor,
    weight: tl.tensor,
    result: tl.tensor,
    scale: tl.tensor,
    layer: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    output: tl.tensor,
    outputs: tl.tensor,
    SPLITS: tl.constexpr,
    LAYERS: tl.constexpr,
    RANK: tl.constexpr,
    PRECISION: tl.constexpr,
    R: tl.constexpr,
) -> tl.tensor:
    """A layer's `result` with its term, at `row` [M, 1] and `output` [1, N]."""
    base = tl.load(result + row * outputs + output, (row < rows) & (output < outputs), 0.0)
    term = tl.zeros(base.shape, tl.float32)
    for start in range(0, RANK, R):
        rank = start + tl.arange(0, R)
        low = tl.zeros([row.shape[0], R], tl.float32)
        for split in tl.static_range(SPLITS):
            places = ((split * LAYERS + layer) * rows + row) * RANK + rank[None, :]
            low += tl.load(parts + places, (row < rows) & (rank < RANK)[None, :], 0.0)
        up = tl.load(weight + output * RANK + rank[:, None], (output < outputs) & (rank < RANK)[:, None], 0.0)
        term = tl.dot(low.to(up.dtype), up, term, PRECISION)
    return base.to(tl.float32) + scale * term


@triton.jit(do_not_specialize=["rows"])
def _up(
    parts: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    first_result: tl.tensor,
    second_result: tl.tensor,
    third_result: tl.tensor,
    first_scale: tl.tensor,
    second_scale: tl.tensor,
    third_scale: tl.tensor,
    rows: tl.tensor,
    FIRST_SIZE: tl.constexpr,
    SECOND_SIZE: tl.constexpr,
    THIRD_SIZE: tl.constexpr,
    GATED: tl.constexpr,
    SPLITS: tl.constexpr,
    LAYERS: tl.constexpr,
    RANK: tl.constexpr,
    PRECISION: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    R: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The tiles of the layers follow one another along the grid's second axis.

    If GATED, there are only the first layer's tiles, and each is gated with the second's.
    """
    wait(EARLY)
    second_tile: tl.constexpr = (FIRST_SIZE + N - 1) // N
    third_tile: tl.constexpr = second_tile + (SECOND_SIZE + N - 1) // N
    layer = (tl.program_id(1) >= second_tile).to(tl.int32) + (tl.program_id(1) >= third_tile).to(tl.int32)
    weight, scale = _one_of(layer, first, second, third), _one_of(layer, first_scale, second_scale, third_scale)
    result = _one_of(layer, first_result, second_result, third_result)
    size = _one_of(layer, FIRST_SIZE, SECOND_SIZE, THIRD_SIZE)
    row = tl.program_id(0).to(tl.int64) * M + tl.arange(0, M)[:, None]
    output = (tl.program_id(1) - _one_of(layer, 0, second_tile, third_tile)) * N + tl.arange(0, N)[None, :]
    total = _adapted(parts, weight, result, scale, layer, row, rows, output, size, SPLITS, LAYERS, RANK, PRECISION, R)
    if GATED:
        total *= tl.sigmoid(total) * _adapted(
            parts, second, second_result, second_scale, 1, row, rows, output, size, SPLITS, LAYERS, RANK, PRECISION, R
        )
    tl.store(result + row * size + output, total, (row < rows) & (output < size))


def _alike(adapters: Sequence[Adapter]) -> bool:
    return len({(len(adapter.down), adapter.down.dtype) for adapter in adapters}) == 1


def _three(values: Sequence[Any]) -> list[Any]:
    return [*values, *[values[0]] * (3 - len(values))]


def _launch(x: Tensor, results: Sequence[Tensor], adapters: Sequence[Adapter], gated: bool) -> None:
    (rows, inputs), rank, few = x.shape, len(adapters[0].down), len(x) <= _FEW_ROWS
    downs, ups, scales = zip(*_three(adapters), strict=True)
    splits = max(1, min(_MOST_SPLITS, inputs // _SPLIT_INPUTS)) if few else 1
    parts = x.new_empty((splits, len(adapters), rows, rank), dtype=torch.float32)
    # TF32 has the 11 bits of float16, and more than bfloat16, to which the result is rounded.
    precision = "tf32" if x.dtype != torch.float32 and card(x.device).capability >= 80 else "ieee"
    r = 16 if rank <= 16 else 32
    common = {"LAYERS": len(adapters), "RANK": rank, "PRECISION": precision, "R": r, **early(x.device)}

    m, k = (16, 128 if roomy(x.device) else 64) if few else (64, 64)
    span = triton.cdiv(inputs, splits * k) * k
    grid = triton.cdiv(rows, m), len(adapters) * triton.cdiv(rank, r), splits
    _down[grid](x.contiguous(), *downs, parts, rows, inputs, span, M=m, K=k, **common)

    m, sizes = 32 if few else 64, [result.shape[1] for result in results]
    tiles = sum(triton.cdiv(size, _OUTPUTS) for size in (sizes[:1] if gated else sizes))
    _up[triton.cdiv(rows, m), tiles](
        parts,
        *ups,
        *_three(results),
        *scales,
        rows,
        *_three(sizes),
        gated,
        splits,
        M=m,
        N=_OUTPUTS,
        num_stages=1,
        **common,
    )


def adapt(x: Tensor, results: Sequence[Tensor], adapters: Sequence[Adapter]) -> None:
    """See the torch version. The results must be contiguous."""
    if not len(x):
        return
    if _alike(adapters):
        return _launch(x, results, adapters, gated=False)
    for result, adapter in zip(results, adapters, strict=True):
        _launch(x, [result], [adapter], gated=False)


def adapt_gated(x: Tensor, results: Sequence[Tensor], adapters: Sequence[Adapter]) -> Tensor:
    """See the torch version. The results must be contiguous."""
    if not _alike(adapters):
        adapt(x, results, adapters)
        return gate_triton.gated(results[0], results[1])
    if len(x):
        _launch(x, results, adapters, gated=True)
    return results[0]
