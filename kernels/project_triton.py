"""Linear layers together with what follows them, in Triton for a few rows and through cuBLAS for many.

Layers that share an input share a launch. The kernel gets a pointer to each weight, so the weights stay where they are.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import linear

from decodelab.kernels.card_triton import early, roomy, wait
from decodelab.kernels.gate import Activation
from decodelab.kernels.gate_triton import gated, opening
from decodelab.kernels.linear import Linear, Packed
from decodelab.kernels.sizes import ceil_div, power_of_two


class Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


_MULTIPROCESSORS = 132  # of an H100
_QKV_TILINGS = (
    Tiling(32, 64, 128, 4, 6),
    Tiling(64, 64, 128, 4, 6),
    Tiling(64, 128, 128, 8, 4),
    Tiling(128, 128, 64, 8, 5),
)
_GATED_TILINGS = Tiling(128, 64, 64, 8, 4), Tiling(128, 128, 64, 8, 4)


def tiling(rows: int, outputs: int, dtype: torch.dtype) -> Tiling | None:
    """The fastest on an H100; None where that is cuBLAS."""
    if rows > (32 if outputs > 4096 and dtype != torch.float32 else 16):
        return None
    if dtype == torch.float32:
        return Tiling(16, 32, 64, 4, 2)
    if rows > 16:
        return Tiling(32, 64, 128, 4, 4)
    if outputs <= 4096:
        return Tiling(16, 16, 512, 2, 4)
    return Tiling(16, 64, 256, 4, 3) if outputs < 8192 else Tiling(16, 64, 128, 4, 4)


def single_tiling(rows: int, outputs: int, inputs: int, dtype: torch.dtype) -> Tiling | None:
    """A layer with few outputs leaves multiprocessors idle. If it has many inputs, cuBLAS shares those out instead."""
    tile = tiling(rows, outputs, dtype)
    lopsided = tile and inputs > 4096 and _waves(tile, rows, outputs) < 0.75 and dtype != torch.float32
    return None if lopsided else tile


def gated_tiling(rows: int, outputs: int, inputs: int, dtype: torch.dtype) -> Tiling | None:
    """Saving the gate's pass is worth it for more rows."""
    if rows <= 32 or dtype == torch.float32:
        return tiling(rows, outputs, dtype)
    if rows <= 64:
        # A few programs that are left for a second wave cannot keep the memory busy. Two of the slim tile run at once.
        deep, slim = Tiling(64, 64, 128, 4, 4), Tiling(64, 64, 64, 4, 4)
        return slim if 1 < _waves(deep, rows, outputs) < 1.4 else deep
    if rows > 128 and inputs > 2048:  # with so much to multiply, the gate no longer counts
        return None
    return _in_one_wave(_GATED_TILINGS, rows, outputs)


def qkv_tiling(rows: int, outputs: int, dtype: torch.dtype) -> Tiling | None:
    """cuBLAS needs three launches, two of them narrow."""
    if rows <= 16 or dtype == torch.float32:
        return tiling(rows, outputs, dtype)
    return _in_one_wave(_QKV_TILINGS, rows, outputs)


def _waves(tile: Tiling, rows: int, outputs: int) -> float:
    """The programs for each multiprocessor."""
    return ceil_div(rows, tile.rows) * ceil_div(outputs, tile.outputs) / _MULTIPROCESSORS


def _in_one_wave(tiles: Sequence[Tiling], rows: int, outputs: int) -> Tiling | None:
    return next((tile for tile in tiles if _waves(tile, rows, outputs) <= 1), None)


@triton.jit
def _tile(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    up_weight: tl.tensor,
    up_bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    tile: tl.tensor,
    INPUTS: tl.constexpr,
    ADD: tl.constexpr,
    ACTIVATION: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """M rows of the `tile`th N outputs. With an `up_weight`, `weight` is the gate's."""
    row, output, k = tl.program_id(0) * M + tl.arange(0, M), tile * N + tl.arange(0, N), tl.arange(0, K)
    safe = tl.minimum(output, outputs - 1).to(tl.int64)[:, None]
    wait(EARLY)

    total, up = tl.zeros([N, M], tl.float32), tl.zeros([N, M], tl.float32)
    for start in range(0, INPUTS, K):
        within, offsets = (start + k < INPUTS) | (INPUTS % K == 0), safe * INPUTS + (start + k)[None, :]
        given = tl.load(x + row[None, :] * INPUTS + (start + k)[:, None], (row < rows)[None, :] & within[:, None], 0.0)
        total = tl.dot(tl.load(weight + offsets, within[None, :], 0.0), given, total, "ieee")
        if up_weight is not None:
            up = tl.dot(tl.load(up_weight + offsets, within[None, :], 0.0), given, up, "ieee")
    if bias is not None:
        total += tl.load(bias + safe).to(tl.float32)
    if up_bias is not None:
        up += tl.load(up_bias + safe).to(tl.float32)
    if up_weight is not None:
        total *= opening(total, ACTIVATION) * up
    places, real = out + row[None, :] * outputs + output[:, None], (row < rows)[None, :] & (output < outputs)[:, None]
    if ADD:
        total += tl.load(places, real, 0.0).to(tl.float32)
    tl.store(places, total, real)


@triton.jit(do_not_specialize=["rows"])
def _project(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    up_weight: tl.tensor,
    up_bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    ADD: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INPUTS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    tile = tl.program_id(1)
    _tile(x, weight, bias, up_weight, up_bias, out, rows, OUTPUTS, tile, INPUTS, ADD, ACTIVATION, M, N, K, EARLY)


@triton.jit
def _one_of(layer: tl.tensor, query: tl.tensor, key: tl.tensor, value: tl.tensor) -> tl.tensor:
    return tl.where(layer == 0, query, tl.where(layer == 1, key, value))


@triton.jit(do_not_specialize=["rows"])
def _project_qkv(
    x: tl.tensor,
    q_weight: tl.tensor,
    q_bias: tl.tensor,
    k_weight: tl.tensor,
    k_bias: tl.tensor,
    v_weight: tl.tensor,
    v_bias: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    rows: tl.tensor,
    Q_SIZE: tl.constexpr,
    K_SIZE: tl.constexpr,
    V_SIZE: tl.constexpr,
    INPUTS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The tiles of the three layers follow one another along the grid's second axis."""
    k_first: tl.constexpr = (Q_SIZE + N - 1) // N
    v_first: tl.constexpr = k_first + (K_SIZE + N - 1) // N
    layer = (tl.program_id(1) >= k_first).to(tl.int32) + (tl.program_id(1) >= v_first).to(tl.int32)
    weight, out = _one_of(layer, q_weight, k_weight, v_weight), _one_of(layer, q, k, v)
    bias = None if q_bias is None else _one_of(layer, q_bias, k_bias, v_bias)
    outputs, tile = _one_of(layer, Q_SIZE, K_SIZE, V_SIZE), tl.program_id(1) - _one_of(layer, 0, k_first, v_first)
    _tile(x, weight, bias, None, None, out, rows, outputs, tile, INPUTS, False, None, M, N, K, EARLY)


def _suits(x: Tensor, *layers: Linear) -> bool:
    plain = all(layer.weight.is_contiguous() for layer in layers)
    return plain and len(x) > 0 and x.shape[1] % 16 == 0 and roomy(x.device)


def _settings(x: Tensor, tile: Tiling) -> dict[str, Any]:
    inputs = x.shape[1]
    sizes = {"INPUTS": inputs, "M": tile.rows, "N": tile.outputs, "K": min(tile.inputs, power_of_two(inputs))}
    return sizes | {"num_warps": tile.warps, "num_stages": tile.stages, **early(x.device)}


def project(x: Tensor, layer: Linear, packed: Packed | None, out: Tensor | None = None, add: bool = False) -> Tensor:
    """See the torch version."""
    rows, outputs = len(x), len(layer.weight)
    if not (_suits(x, layer) and (tile := single_tiling(rows, outputs, x.shape[1], x.dtype))):
        if out is None:
            return linear(x, *layer)
        if layer.bias is None:
            return out.addmm_(x, layer.weight.T) if add else torch.mm(x, layer.weight.T, out=out)
        return out.add_(linear(x, *layer)) if add else out.copy_(linear(x, *layer))
    out = x.new_empty(rows, outputs) if out is None else out
    grid = ceil_div(rows, tile.rows), ceil_div(outputs, tile.outputs)
    _project[grid](x.contiguous(), *layer, None, None, out, rows, outputs, add, None, **_settings(x, tile))
    return out


def project_qkv(x: Tensor, query: Linear, key: Linear, value: Linear, packed: Packed | None) -> Sequence[Tensor]:
    """See the torch version."""
    rows, layers = len(x), (query, key, value)
    sizes = [len(layer.weight) for layer in layers]
    alike = len({layer.bias is None for layer in layers}) == 1
    if not (alike and _suits(x, *layers) and (tile := qkv_tiling(rows, sum(sizes), x.dtype))):
        return [linear(x, *layer) for layer in layers]
    outs = [x.new_empty(rows, size) for size in sizes]
    grid = ceil_div(rows, tile.rows), sum(ceil_div(size, tile.outputs) for size in sizes)
    _project_qkv[grid](x.contiguous(), *query, *key, *value, *outs, rows, *sizes, **_settings(x, tile))
    return outs


def project_gated(
    x: Tensor, gate: Linear, up: Linear, packed: Packed | None, activation: Activation = "silu"
) -> Tensor:
    """See the torch version."""
    (rows, inputs), outputs = x.shape, len(gate.weight)
    if not (_suits(x, gate, up) and (tile := gated_tiling(rows, outputs, inputs, x.dtype))):
        return gated(linear(x, *gate), linear(x, *up), activation)
    out = x.new_empty(rows, outputs)
    grid = ceil_div(rows, tile.rows), ceil_div(outputs, tile.outputs)
    _project[grid](x.contiguous(), *gate, *up, out, rows, outputs, False, activation, **_settings(x, tile))
    return out
