"""The RMS norm with a gate that follows a recurrence, in torch."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu


class GatedRMSNorm(NamedTuple):
    weight: Tensor  # [size]
    eps: float
    gate_first: bool  # as in Mamba-2; the delta rule normalises first


def gated_norm(x: Tensor, gate: Tensor, norm: GatedRMSNorm) -> Tensor:
    """`x` [..., size], normalised and multiplied by silu(`gate`), in float32. The result has the gate's dtype."""
    wide, opening, weight = x.float(), silu(gate.float()), norm.weight.float()
    if norm.gate_first:
        return torch.rms_norm(wide * opening, weight.shape, weight, norm.eps).to(gate.dtype)
    return (torch.rms_norm(wide, weight.shape, weight, norm.eps) * opening).to(gate.dtype)
