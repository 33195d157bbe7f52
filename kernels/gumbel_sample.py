"""Counter-based randomness and the draw of a token, in torch.

A draw takes the largest of the scores plus Gumbel noise. The noise is a hash of (seed, purpose, position, lane, token),
so it depends on nothing else in the batch, and rounding in the scores changes a draw only at a near tie.
"""

import math
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from decodelab.kernels.topk_topp import Cut, Warp, column, division, request_of

# The multipliers of Chris Wellons's lowbias32 hash and the golden ratio's bits, as signed 32-bit integers.
MIX_1, MIX_2, GOLDEN = 0x7FEB352D, 0x846CA68B - 2**32, 0x9E3779B9 - 2**32
_FEW_SCORES = 2**15  # drawing from so few costs less than looking for repeats

Bits = TypeVar("Bits", Tensor, np.ndarray)


class RandomKey(NamedTuple):
    seed: Tensor  # [n]
    position: Tensor  # [n]
    lane: Tensor  # [n]
    purpose: int


def _mix(x: Bits) -> Bits:
    """A bijection of int32 with good avalanche. The masks make the shifts logical."""
    for shift, multiplier in (16, MIX_1), (15, MIX_2), (16, None):
        folded = x >> shift
        folded &= (1 << 32 - shift) - 1
        folded ^= x
        if multiplier:
            folded *= multiplier
        x = folded
    return x


def _row_keys(random_key: RandomKey) -> list[Tensor]:
    """Two int32 [n]. On a CPU by numpy, whose many small operations cost a fraction of torch's."""
    words: list[Any] = [part.int() for part in (random_key.seed, random_key.seed >> 32, *random_key[1:3])]
    a, b, position, lane = [word.numpy() for word in words] if random_key.seed.is_cpu else words
    for word in ((random_key.purpose + 2**31) % 2**32 - 2**31, position, lane, 0):
        b = b ^ _mix(a + GOLDEN)
        a = a ^ _mix(b + word)
    return [torch.as_tensor(half, device=random_key.seed.device) for half in (a, b)]


def uniform(random_key: RandomKey, vocab: int) -> Tensor:
    """[n, vocab], strictly between 0 and 1."""
    a, b = _row_keys(random_key)
    bits = _mix(_mix(torch.arange(vocab, dtype=torch.int32, device=a.device) + a[:, None]) ^ b[:, None])
    # Small uniforms are the ones that win, and there float32 keeps all 31 bits.
    return (
        bits.bitwise_right_shift_(1).bitwise_and_(0x7FFFFFFF).float().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    )


def gumbel(uniform: Tensor) -> Tensor:
    """Standard Gumbel noise, in place of `uniform`."""
    return uniform.neg_().log1p_().neg_().log_().neg_()


def draw(scores: Tensor, rows: Tensor, cut: Cut, temperature: float | Tensor, random_key: RandomKey) -> Tensor:
    """A token [n] from softmax(`scores` / `temperature`) at each of `rows` [n], within its cut; -1 if it has none.

    The temperature may be a tensor with one for each request, as in `Warp`.
    """
    request = request_of(rows, temperature)
    divisor = column(Warp(temperature).divisor, request)
    if len(rows) * scores.shape[1] <= _FEW_SCORES:
        return _draw(scores[rows], cut, divisor, random_key)
    # A request's unused places repeat a draw, and the noise is most of the work. Requests may share a row and a key.
    deciding = rows, request, cut.floor.view(torch.int32), cut.last, *random_key[:3]
    distinct, again = torch.stack([part.long() for part in deciding], 1).unique(dim=0, return_inverse=True)
    one = again.new_empty(len(distinct)).scatter_(0, again, torch.arange(len(rows), device=rows.device))
    own_key = RandomKey(random_key.seed[one], random_key.position[one], random_key.lane[one], random_key.purpose)
    return _draw(scores[rows[one]], Cut(*(part[one] for part in cut)), divisor[one], own_key)[again]


def _draw(scores: Tensor, cut: Cut, divisor: Tensor, random_key: RandomKey) -> Tensor:
    x, (divide, by) = scores.float(), division(divisor)
    noisy = gumbel(uniform(random_key, x.shape[1])).add_(divide(x - cut.peak[:, None], by))
    noisy.nan_to_num_(nan=-math.inf, posinf=math.inf, neginf=-math.inf)
    best, token = noisy.masked_fill_(~cut.keeps(x), -math.inf).max(1)
    return token.masked_fill(best.isneginf(), -1)
