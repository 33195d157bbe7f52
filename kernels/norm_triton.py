"""RMS normalisation in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from decodelab.kernels.card_triton import early, wait
from decodelab.kernels.sizes import power_of_two


@triton.jit
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    N: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    column = tl.arange(0, N)
    offsets = tl.program_id(0).to(tl.int64) * SIZE + column
    scale = tl.load(weight + column, column < SIZE, 0.0).to(tl.float32)
    wait(EARLY)
    row = tl.load(x + offsets, column < SIZE, 0.0).to(tl.float32)
    normed = (row * tl.rsqrt(tl.sum(row * row) / SIZE + eps)).to(out.dtype.element_ty)
    tl.store(out + offsets, normed.to(tl.float32) * scale, column < SIZE)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """See the torch version."""
    size = x.shape[-1]
    out = x.new_empty(x.shape)
    n = power_of_two(size)
    _rms_norm[(x.numel() // size,)](
        x.contiguous(), weight, out, eps, SIZE=size, N=n, num_warps=min(8, n // 256 or 1), **early(x.device)
    )
    return out
