"""The gated activation of a Llama-style MLP, in torch."""

from torch import Tensor
from torch.nn.functional import silu


def silu_gate(both: Tensor) -> Tensor:
    """silu(gate) * up, where `both` [..., 2 * size] holds the gate and then the up projection."""
    gate, up = both.chunk(2, -1)
    return silu(gate).mul_(up)
