"""The gated activation of an MLP, in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from decodelab.kernels.card_triton import early, wait
from decodelab.kernels.gate import Activation
from decodelab.kernels.sizes import ceil_div

_CHUNK = 1024


@triton.jit
def opening(gate: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """activation(gate) / gate. For GELU, (1 + tanh(z)) / 2 is sigmoid(2 z), and the constant is 2 sqrt(2 / pi)."""
    if ACTIVATION == "gelu_tanh":
        gate = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    return tl.sigmoid(gate)


@triton.jit
def _gated(
    gates: tl.tensor,
    ups: tl.tensor,
    out: tl.tensor,
    ACTIVATION: tl.constexpr,
    SIZE: tl.constexpr,
    N: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    wait(EARLY)
    column = tl.program_id(1) * N + tl.arange(0, N)
    offsets = tl.program_id(0).to(tl.int64) * SIZE + column
    gate = tl.load(gates + offsets, column < SIZE, 0.0).to(tl.float32)
    up = tl.load(ups + offsets, column < SIZE, 0.0).to(tl.float32)
    tl.store(out + offsets, gate * opening(gate, ACTIVATION) * up, column < SIZE)


def gated(gate: Tensor, up: Tensor, activation: Activation = "silu") -> Tensor:
    """See the torch version."""
    size, out = gate.shape[-1], gate.new_empty(gate.shape)
    _gated[out.numel() // size, ceil_div(size, _CHUNK)](
        gate.contiguous(), up.contiguous(), out, activation, SIZE=size, N=_CHUNK, **early(gate.device)
    )
    return out
