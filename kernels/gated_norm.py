"""The RMS norm with a gate that follows the delta rule, in torch."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu


class GatedRMSNorm(NamedTuple):
    weight: Tensor  # [size]
    eps: float


def gated_norm(x: Tensor, gate: Tensor, norm: GatedRMSNorm) -> Tensor:
    """`x` [..., size], normalised and multiplied by silu(`gate`), in float32."""
    normed = torch.rms_norm(x.float(), norm.weight.shape, norm.weight.float(), norm.eps)
    return (normed * silu(gate.float())).to(x.dtype)
