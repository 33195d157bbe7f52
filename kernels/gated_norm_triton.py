"""The RMS norm with a gate that follows a recurrence, in Triton."""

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
    gate_row: tl.tensor,
    eps: tl.tensor,
    GATE_FIRST: tl.constexpr,
    SIZE: tl.constexpr,
    R: tl.constexpr,
    N: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row, column = (tl.program_id(0).to(tl.int64) * R + tl.arange(0, R))[:, None], tl.arange(0, N)[None, :]
    scale, mask = tl.load(weight + column, column < SIZE, 0.0).to(tl.float32), (row < rows) & (column < SIZE)
    wait(EARLY)
    values = tl.load(x + row * SIZE + column, mask, 0.0).to(tl.float32)
    opening = tl.load(gate + row * gate_row + column, mask, 0.0).to(tl.float32)
    gated = values * opening * tl.sigmoid(opening)
    measured = gated if GATE_FIRST else values
    tl.store(out + row * SIZE + column, gated * tl.rsqrt(tl.sum(measured * measured, 1) / SIZE + eps)[:, None] * scale, mask)


def gated_norm(x: Tensor, gate: Tensor, norm: GatedRMSNorm) -> Tensor:
    """See the torch version."""
    size, out = x.shape[-1], gate.new_empty(x.shape)
    gates = (gate if gate.stride(-1) == 1 else gate.contiguous()).reshape(-1, size)
    n = power_of_two(size)
    r = max(1, _VALUES // n)
    _gated_norm[(ceil_div(len(gates), r),)](
        *(x.contiguous(), gates, norm.weight, out, len(gates), gates.stride(0), norm.eps),
        GATE_FIRST=norm.gate_first,
        SIZE=size,
        R=r,
        N=n,
        num_warps=4 if n <= _VALUES else 8,
        **early(x.device),
    )
    return out
