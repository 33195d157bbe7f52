"""The temperature, the cut, the noise and the draw in one Triton pass. See the torch version for the method."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from decodelab.kernels import gumbel_sample as reference
from decodelab.kernels.gumbel_sample import RandomKey
from decodelab.kernels.topk_topp import Cut, rows_per_request
from decodelab.kernels.topk_topp_triton import argument, divisor_of

_CHUNK, _TILE = 2048, 256
_MIX_1, _MIX_2, _GOLDEN = tl.constexpr(reference.MIX_1), tl.constexpr(reference.MIX_2), tl.constexpr(reference.GOLDEN)
_INF = tl.constexpr(float("inf"))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ ((x >> 16) & 0xFFFF)) * _MIX_1
    x = (x ^ ((x >> 15) & 0x1FFFF)) * _MIX_2
    return x ^ ((x >> 16) & 0xFFFF)


@triton.jit
def _absorb(a: tl.tensor, b: tl.tensor, word: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    b = b ^ _mix(a + _GOLDEN)
    return a ^ _mix(b + word), b


@triton.jit
def _key(
    seeds: tl.tensor, positions: tl.tensor, lanes: tl.tensor, purpose: tl.tensor, index: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    seed = tl.load(seeds + index)
    a, b = _absorb(seed.to(tl.int32), (seed >> 32).to(tl.int32), purpose)
    a, b = _absorb(a, b, tl.load(positions + index).to(tl.int32))
    a, b = _absorb(a, b, tl.load(lanes + index).to(tl.int32))
    return _absorb(a, b, 0)


@triton.jit
def _uniform(a: tl.tensor, b: tl.tensor, token: tl.tensor) -> tl.tensor:
    bits = _mix(_mix(token + a) ^ b)
    return tl.minimum((((bits >> 1) & 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)


@triton.jit
def _gumbel_bound(u: tl.tensor) -> tl.tensor:
    """Above `_gumbel(u)`, which is at most -log(u), and from the exponent of `u` alone."""
    return (127 - (u.to(tl.int32, bitcast=True) >> 23)).to(tl.float32) * 0.6932 + 0.001


@triton.jit
def _gumbel(u: tl.tensor) -> tl.tensor:
    # -log(1 - u), by its series where the subtraction would lose u's bits.
    exponential = tl.where(u < 2.0**-5, u * (1 + u * (0.5 + u * (1 / 3 + u * 0.25))), -tl.log(1 - u))
    return -tl.log(exponential)


@triton.jit(do_not_specialize=["purpose", "temperatures", "per_request"])
def _draw_in_chunks(
    scores: tl.tensor,
    rows: tl.tensor,
    peaks: tl.tensor,
    floors: tl.tensor,
    lasts: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    lanes: tl.tensor,
    purpose: tl.tensor,
    best: tl.tensor,
    winners: tl.tensor,
    vocab: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    temperatures: tl.tensor,
    per_request: tl.tensor,
    size: tl.tensor,
    N: tl.constexpr,
) -> None:
    index, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = scores + tl.load(rows + index) * row_stride
    peak, floor, last = tl.load(peaks + index), tl.load(floors + index), tl.load(lasts + index).to(tl.int32)
    a, b = _key(seeds, positions, lanes, purpose, index)
    scale = (1 / divisor_of(temperatures, tl.program_id(0) // per_request)).to(tl.float32)

    top, winner = -_INF, -1
    token = chunk * size + tl.arange(0, N)
    ahead = tl.load(row + token * stride, token < vocab, -_INF)
    for offset in range(0, size, N):
        x = ahead.to(tl.float32)
        ahead = tl.load(row + (token + N) * stride, (token + N < vocab) & (offset + N < size), -_INF)
        kept = (x > floor) | ((x == floor) & (token <= last))
        if tl.max(kept.to(tl.int32)) > 0:
            u, scaled = _uniform(a, b, token), (x - peak) * scale
            kept &= scaled + _gumbel_bound(u) >= top
            if tl.max(kept.to(tl.int32)) > 0:  # seldom, and the logarithms cost more than all the rest
                noisy = tl.where(kept, scaled + _gumbel(u), -_INF)
                most = tl.max(noisy)
                if most > top:
                    top, winner = most, tl.min(tl.where(noisy == most, token, vocab))
        token += N
    place = index * tl.num_programs(1) + chunk
    tl.store(best + place, top)
    tl.store(winners + place, winner)


def draw(scores: Tensor, rows: Tensor, cut: Cut, temperature: float | Tensor, random_key: RandomKey) -> Tensor:
    """See the torch version."""
    vocab = scores.shape[1]
    chunk = min(_CHUNK * (4 if len(rows) >= 128 else 1), triton.cdiv(vocab, _TILE) * _TILE)
    grid = len(rows), triton.cdiv(vocab, chunk)
    best, winners = scores.new_empty(grid, dtype=torch.float32), rows.new_empty(grid)
    numbers = vocab, *scores.stride(), argument(temperature), rows_per_request(rows, temperature)
    _draw_in_chunks[grid](scores, rows, *cut, *random_key, best, winners, *numbers, chunk, N=_TILE, num_warps=1)
    return winners.gather(1, best.argmax(1, keepdim=True))[:, 0]


@triton.jit(do_not_specialize=["purpose", "count"])
def _fill_uniform(
    seeds: tl.tensor,
    positions: tl.tensor,
    lanes: tl.tensor,
    purpose: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    N: tl.constexpr,
) -> None:
    index, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * N + tl.arange(0, N)
    a, b = _key(seeds, positions, lanes, purpose, index)
    tl.store(out + index * count + token, _uniform(a, b, token), token < count)


def uniform(random_key: RandomKey, vocab: int) -> Tensor:
    """See the torch version."""
    out = random_key.seed.new_empty((len(random_key.seed), vocab), dtype=torch.float32)
    if len(out):
        _fill_uniform[len(out), triton.cdiv(vocab, _CHUNK)](*random_key, out, vocab, N=_CHUNK)
    return out
