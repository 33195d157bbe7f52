"""The gated activation of a Llama-style MLP, in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from decodelab.kernels.card_triton import early, wait
from decodelab.kernels.sizes import ceil_div

_CHUNK = 1024


@triton.jit
def _silu_gate(
    gates: tl.tensor, ups: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, N: tl.constexpr, EARLY: tl.constexpr
) -> None:
    wait(EARLY)
    column = tl.program_id(1) * N + tl.arange(0, N)
    offsets = tl.program_id(0).to(tl.int64) * SIZE + column
    gate = tl.load(gates + offsets, column < SIZE, 0.0).to(tl.float32)
    up = tl.load(ups + offsets, column < SIZE, 0.0).to(tl.float32)
    tl.store(out + offsets, gate * tl.sigmoid(gate) * up, column < SIZE)


def silu_gate(gate: Tensor, up: Tensor) -> Tensor:
    """See the torch version."""
    size, out = gate.shape[-1], gate.new_empty(gate.shape)
    _silu_gate[out.numel() // size, ceil_div(size, _CHUNK)](
        gate.contiguous(), up.contiguous(), out, SIZE=size, N=_CHUNK, **early(gate.device)
    )
    return out
