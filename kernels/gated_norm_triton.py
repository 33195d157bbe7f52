"""The RMS norm with a gate that follows the delta rule, in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from decodelab.kernels.card_triton import early, wait
from decodelab.kernels.gated_norm import GatedRMSNorm
from decodelab.kernels.sizes import ceil_div, power_of_two

_VALUES = 1024  # in one program, at the least


@triton.jit(do_not_specialize=["rows"])
def _gated_norm(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    R: tl.constexpr,
    N: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row, column = (tl.program_id(0).to(tl.int64) * R + tl.arange(0, R))[:, None], tl.arange(0, N)[None, :]
    scale, mask = tl.load(weight + column, column < SIZE, 0.0).to(tl.float32), (row < rows) & (column < SIZE)
    wait(EARLY)
    values = tl.load(x + row * SIZE + column, mask, 0.0).to(tl.float32)
    opening = tl.load(gate + row * SIZE + column, mask, 0.0).to(tl.float32)
    normed = values * tl.rsqrt(tl.sum(values * values, 1) / SIZE + eps)[:, None] * scale
    tl.store(out + row * SIZE + column, normed * opening * tl.sigmoid(opening), mask)


def gated_norm(x: Tensor, gate: Tensor, norm: GatedRMSNorm) -> Tensor:
    """See the torch version."""
    size, out = x.shape[-1], x.new_empty(x.shape)
    rows, n = x.numel() // size, power_of_two(size)
    r = max(1, _VALUES // n)
    _gated_norm[(ceil_div(rows, r),)](
        x.contiguous(), gate.contiguous(), norm.weight, out, rows, norm.eps, SIZE=size, R=r, N=n, **early(x.device)
    )
    return out
