"""Where top-k, top-p and min-p cut a row of scores, in Triton and without a sort.

A program searches for its row's threshold with two kinds of pass. One weighs the scores above seven pivots, which
narrows the range to an eighth. The other, once few scores seem left, gives each lane its four largest in that range. If
no lane has had more, the search ends in registers. A peaked row takes two passes, and a large flat one four.
"""

import math
import struct

import torch
import triton
import triton.language as tl
from torch import Tensor

from decodelab.kernels.topk_topp import LEAST_TEMPERATURE, Cut, Warp, rows_per_request

_LANES = 4096
_WARPS = 16
_GROUPS = tl.constexpr(128)
_INF = tl.constexpr(float("inf"))
_LOG2_E, _LEAST_TEMPERATURE = tl.constexpr(math.log2(math.e)), tl.constexpr(LEAST_TEMPERATURE)


def argument(number: float | Tensor) -> int | Tensor:
    """What `_number` reads. A plain number goes as its float64's bits, since Triton would round it to float32."""
    return number.contiguous() if isinstance(number, Tensor) else struct.unpack("q", struct.pack("d", number))[0]


@triton.jit
def _number(given: tl.tensor, request: tl.tensor) -> tl.tensor:
    """In float64, so that what is derived from it rounds only once, and alike for numbers and tensors."""
    if given.dtype.is_ptr():
        number = tl.load(given + request).to(tl.float64)
    else:
        number = given.to(tl.int64).to(tl.float64, bitcast=True)
    return number


@triton.jit
def divisor_of(temperatures: tl.tensor, request: tl.tensor) -> tl.tensor:
    temperature, least = _number(temperatures, request), tl.full([], _LEAST_TEMPERATURE, tl.float64)
    return tl.where(temperature > least, temperature, least)


@triton.jit
def _weight(x: tl.tensor, counts: tl.tensor, peak: tl.tensor, scale: tl.tensor, BY_MASS: tl.constexpr) -> tl.tensor:
    return tl.where(counts, tl.exp2((x - peak) * scale) if BY_MASS else 1.0, 0.0)


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """Between a float's bits and an integer that sorts as the float does; its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _key(x: tl.tensor) -> tl.tensor:
    return _ordered(x.to(tl.int32, bitcast=True)).to(tl.int64)


@triton.jit
def _value(key: tl.tensor) -> tl.tensor:
    return _ordered(key.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _pivot(low: tl.tensor, high: tl.tensor, EIGHTH: tl.constexpr) -> tl.tensor:
    """Pivot 0 is `low`. Every other is above it and at most `high`, so each pass leaves out some token."""
    pivot = tl.minimum(low * (1 - EIGHTH / 8) + high * (EIGHTH / 8), high)
    return low if EIGHTH == 0 else tl.where(pivot > low, pivot, high)


@triton.jit
def _settle(
    left: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    missing: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    BY_MASS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Bisect the few scores `left`. Returns the threshold, the weight still missing above it, and its ties."""
    weight = _weight(left, left > -_INF, peak, scale, BY_MASS)
    bottom, top = _key(low), _key(high)
    while bottom < top:
        middle = (bottom + top + 1) >> 1
        enough = tl.sum(tl.where(left >= _value(middle), weight, 0.0)) >= missing
        bottom, top = tl.where(enough, middle, bottom), tl.where(enough, top, middle - 1)
    found = _value(bottom)
    return found, missing - tl.sum(tl.where(left > found, weight, 0.0)), tl.sum((left == found).to(tl.int32))


@triton.jit
def _chunk(row: tl.tensor, stride: tl.tensor, vocab: tl.tensor, start: tl.tensor, N: tl.constexpr) -> tl.tensor:
    token = start + tl.arange(0, N)
    return tl.load(row + token * stride, token < vocab, -_INF)


@triton.jit
def _weigh(
    row: tl.tensor,
    stride: tl.tensor,
    vocab: tl.tensor,
    pivots: tl.tuple,
    high: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    BY_MASS: tl.constexpr,
    N: tl.constexpr,
) -> tl.tuple:
    """For each of the eight `pivots`, the weight of the scores from there up to `high`."""
    # Tuples, since a tensor [8, N] would go through shared memory on every turn.
    above = [tl.zeros([N], tl.float32) for _ in pivots]
    ahead = [_chunk(row, stride, vocab, i * N, N) for i in (0, 1, 2, 3)]  # loads run some turns ahead of their use
    for start in tl.range(4 * N, vocab + 4 * N, N, loop_unroll_factor=4):
        x, ahead = ahead[0].to(tl.float32), [ahead[1], ahead[2], ahead[3], _chunk(row, stride, vocab, start, N)]
        weight = _weight(x, x <= high, peak, scale, BY_MASS)
        above = [tl.where(x >= pivots[i], above[i] + weight, above[i]) for i in (0, 1, 2, 3, 4, 5, 6, 7)]
    return [tl.sum(lanes) for lanes in above]


@triton.jit
def _eighth(
    pivots: tl.tuple, above: tl.tuple, high: tl.tensor, missing: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The highest that has a token and completes the `missing` weight: its ends, its weight and the weight above it."""
    low, through, gained, passing = pivots[0], above[0], 0.0, True
    for i in tl.static_range(7, 0, -1):
        stops = passing & (above[i] >= missing) & (above[i] > 0)
        low, through, passing = tl.where(stops, pivots[i], low), tl.where(stops, above[i], through), passing & ~stops
        under = _value(_key(pivots[i]) - 1 - (pivots[i] == 0))  # the next float down, past both zeros
        high = tl.where(passing, tl.minimum(high, under), high)
        gained = tl.where(passing, tl.maximum(gained, above[i]), gained)
    return low, high, through - gained, gained


@triton.jit
def _collect(
    row: tl.tensor, stride: tl.tensor, vocab: tl.tensor, low: tl.tensor, high: tl.tensor, N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Of the scores from `low` to `high`: each lane's four largest and its count, the least and the largest."""
    none = tl.full([N], -_INF, tl.float32)
    a, b, c, d, least, count = none, none, none, none, -none, tl.zeros([N], tl.int32)
    ahead = [_chunk(row, stride, vocab, i * N, N) for i in (0, 1, 2, 3)]
    for start in tl.range(4 * N, vocab + 4 * N, N, loop_unroll_factor=4):
        x, ahead = ahead[0].to(tl.float32), [ahead[1], ahead[2], ahead[3], _chunk(row, stride, vocab, start, N)]
        inside = (x >= low) & (x <= high)
        count += inside.to(tl.int32)
        least, x = tl.where(inside, tl.minimum(least, x), least), tl.where(inside, x, -_INF)
        a, x = tl.maximum(a, x), tl.minimum(a, x)
        b, x = tl.maximum(b, x), tl.minimum(b, x)
        c, d = tl.maximum(c, x), tl.maximum(d, tl.minimum(c, x))
    return tl.join(tl.join(a, b), tl.join(c, d)), count, tl.min(least), tl.max(a)


@triton.jit
def _select(
    row: tl.tensor,
    stride: tl.tensor,
    vocab: tl.tensor,
    low: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    wanted: tl.tensor,
    BY_MASS: tl.constexpr,
    N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Going down from the peak to `low`, the score at which the tokens reach the count or share of mass `wanted`.

    Also returns how many of the tokens with that very score are needed, and how many there are.
    """
    high, missing, ties, going = peak, tl.cast(wanted, tl.float32), 0, True
    is_share, few = tl.full([], BY_MASS, tl.int1), tl.full([], not BY_MASS, tl.int1)
    while going:
        if few:
            left, count, low, high = _collect(row, stride, vocab, low, high, N)
            if low == high:
                ties, going = tl.sum(count), False
            elif tl.max(count) <= 4:
                high, missing, ties = _settle(left, low, high, missing, peak, scale, BY_MASS)
                going = False
        if going:
            pivots = [_pivot(low, high, i) for i in (0, 1, 2, 3, 4, 5, 6, 7)]
            above = _weigh(row, stride, vocab, pivots, high, peak, scale, BY_MASS, N)
            missing = tl.minimum(tl.where(is_share, missing * above[0], missing), above[0])
            low, high, weight, gained = _eighth(pivots, above, high, missing)
            missing, is_share = missing - gained, False
            # Where the weight hardly shrinks, it may all be ties, which no pivot can part.
            few = (weight <= N // 3 * _weight(high, True, peak, scale, BY_MASS)) | (2 * weight > above[0])
    needed = tl.ceil(missing / tl.maximum(_weight(high, ties > 0, peak, scale, BY_MASS), 1e-30))
    return high, tl.minimum(tl.maximum(needed, 1.0), ties).to(tl.int32), ties


@triton.jit
def _nth_tie(
    row: tl.tensor, stride: tl.tensor, vocab: tl.tensor, score: tl.tensor, n: tl.tensor, N: tl.constexpr
) -> tl.tensor:
    """The id of the n-th token that has `score`. One pass counts them in each stretch; only one stretch is scanned."""
    stretch, lane = tl.arange(0, _GROUPS), tl.arange(0, N // _GROUPS)
    size = tl.cdiv(vocab, N) * (N // _GROUPS)
    counts = tl.zeros([_GROUPS, N // _GROUPS], tl.int32)
    for offset in tl.range(0, size, N // _GROUPS, loop_unroll_factor=4):
        token = stretch[:, None] * size + offset + lane[None, :]
        counts += (tl.load(row + token * stride, token < vocab, -_INF).to(tl.float32) == score).to(tl.int32)
    within = tl.sum(counts, 1)
    earlier = tl.cumsum(within) < n
    start, seen = tl.sum(earlier.to(tl.int32)) * size, tl.sum(tl.where(earlier, within, 0))
    last = start
    for offset in range(0, size, N):
        tie = (_chunk(row, stride, vocab, start + offset, N).to(tl.float32) == score).to(tl.int32)
        last += tl.sum((seen + tl.cumsum(tie) < n).to(tl.int32))
        seen += tl.sum(tie)
    return last


@triton.jit(do_not_specialize=["temperatures", "top_ks", "top_ps", "min_ps", "keep", "per_request"])
def _find_cut(
    scores: tl.tensor,
    rows: tl.tensor,
    peaks: tl.tensor,
    floors: tl.tensor,
    lasts: tl.tensor,
    vocab: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    keep: tl.tensor,
    per_request: tl.tensor,
    TOP_K: tl.constexpr,
    TOP_P: tl.constexpr,
    MIN_P: tl.constexpr,
    KEEP: tl.constexpr,
    N: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, request = scores + tl.load(rows + index) * row_stride, tl.program_id(0) // per_request
    divisor = divisor_of(temperatures, request)
    top_k, top_p, min_p = _number(top_ks, request), _number(top_ps, request), _number(min_ps, request)
    scale = (tl.full([], _LOG2_E, tl.float64) / divisor).to(tl.float32)
    most, least = tl.full([N], -_INF, tl.float32), tl.full([N], _INF, tl.float32)
    for first in tl.range(0, vocab, N, loop_unroll_factor=4):
        x = _chunk(row, stride, vocab, first, N).to(tl.float32)
        most, least = tl.where(x > most, x, most), tl.where((x < least) & (x > -_INF), x, least)
    peak, lowest = tl.max(most), tl.min(least)
    floor, last = -_INF, vocab

    if (peak > -_INF) & (peak < _INF):
        # Each group of lanes has a score as high as the lowest of their maxima, which so bounds a small top-k.
        common = tl.maximum(lowest, tl.min(tl.max(tl.reshape(most, [_GROUPS, N // _GROUPS]), 1)))
        if TOP_K and top_k > 0:
            count = tl.minimum(tl.maximum(top_k, keep), vocab).to(tl.int32)
            low = tl.where(count <= _GROUPS, common, lowest)
            floor, _needed, _ties = _select(row, stride, vocab, low, peak, scale, count, False, N)
        if TOP_P and top_p < 1:
            low = tl.maximum(tl.maximum(floor, lowest), peak - 126 / scale)  # below that, a weight is 0
            floor, needed, ties = _select(row, stride, vocab, low, peak, scale, top_p, True, N)
            if needed < ties:
                last = _nth_tie(row, stride, vocab, floor, needed, N)
        if MIN_P and min_p > 0:
            bound = peak + (divisor * tl.log(min_p)).to(tl.float32)
            floor, last = tl.maximum(floor, bound), tl.where(bound > floor, vocab, last)
        if KEEP:
            low = tl.where(keep <= _GROUPS, common, lowest)
            safe, due, _ties = _select(row, stride, vocab, low, peak, scale, keep, False, N)
            if safe <= floor:
                enough = _nth_tie(row, stride, vocab, safe, due, N)
                floor, last = safe, tl.where(safe < floor, enough, tl.maximum(last, enough))
    tl.store(peaks + index, peak)
    tl.store(floors + index, floor)
    tl.store(lasts + index, last)


def find_cut(scores: Tensor, rows: Tensor, warp: Warp) -> Cut:
    """See the torch version."""
    vocab, cuts = scores.shape[1], warp.cuts
    peak, floor = (scores.new_empty(len(rows), dtype=torch.float32) for _ in range(2))
    cut = Cut(peak, floor, torch.empty_like(rows))
    _find_cut[(len(rows),)](
        scores,
        rows,
        *cut,
        vocab,
        *scores.stride(),
        *map(argument, (warp.temperature, warp.top_k, warp.top_p, warp.min_p)),
        warp.keep,
        rows_per_request(rows, *warp),
        TOP_K="top_k" in cuts,
        TOP_P="top_p" in cuts,
        MIN_P="min_p" in cuts,
        KEEP=warp.keep > 1 and bool(cuts),
        N=_LANES,
        num_warps=_WARPS,
    )
    return cut
