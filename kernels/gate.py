"""The gated activation of an MLP, in torch."""

from typing import Literal

from torch import Tensor
from torch.nn.functional import gelu, silu

Activation = Literal["silu", "gelu_tanh"]


def gated(gate: Tensor, up: Tensor, activation: Activation = "silu") -> Tensor:
    """activation(gate) * up, for two tensors of one shape."""
    return (silu(gate) if activation == "silu" else gelu(gate, approximate="tanh")).mul_(up)
