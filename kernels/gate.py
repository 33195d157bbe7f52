"""The gated activation of a Llama-style MLP, in torch."""

from torch import Tensor
from torch.nn.functional import silu


def silu_gate(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up, for two tensors of one shape."""
    return silu(gate).mul_(up)
