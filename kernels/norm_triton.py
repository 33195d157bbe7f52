"""RMS normalisation in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from decodelab.kernels.card_triton import early, wait
from decodelab.kernels.norm import RMSNorm
from decodelab.kernels.sizes import power_of_two


@triton.jit
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    ROUNDS_FIRST: tl.constexpr,
    ADD: tl.constexpr,
    SIZE: tl.constexpr,
    N: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    column = tl.arange(0, N)
    offsets = tl.program_id(0).to(tl.int64) * SIZE + column
    scale = tl.load(weight + column, column < SIZE, 0.0).to(tl.float32)
    if OFFSET != 0:
        scale += OFFSET
    wait(EARLY)
    row = tl.load(x + offsets, column < SIZE, 0.0).to(tl.float32)
    normed = row * tl.rsqrt(tl.sum(row * row) / SIZE + eps)
    if ROUNDS_FIRST:
        normed = normed.to(out.dtype.element_ty).to(tl.float32)
    result = normed * scale
    if ADD:
        result += tl.load(out + offsets, column < SIZE, 0.0).to(tl.float32)
    tl.store(out + offsets, result, column < SIZE)


def rms_norm(x: Tensor, norm: RMSNorm, residual: Tensor | None = None) -> Tensor:
    """See the torch version."""
    size = x.shape[-1]
    out = x.new_empty(x.shape) if residual is None else residual
    n = power_of_two(size)
    form = {"OFFSET": norm.offset, "ROUNDS_FIRST": norm.rounds_first, "ADD": residual is not None}
    sizes = {"SIZE": size, "N": n, "num_warps": min(8, n // 256 or 1)}
    _rms_norm[(x.numel() // size,)](x.contiguous(), norm.weight, out, norm.eps, **form, **sizes, **early(x.device))
    return out
