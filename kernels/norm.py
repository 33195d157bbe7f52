"""RMS normalisation in torch."""

from typing import NamedTuple

import torch
from torch import Tensor


class RMSNorm(NamedTuple):
    """The arithmetic is in float32. The defaults are those of HF's Llama."""

    weight: Tensor  # [size]
    eps: float
    offset: float = 0.0  # added to the weight, as Gemma adds one
    rounds_first: bool = True  # whether the values go back to their dtype before they are scaled


def rms_norm(x: Tensor, norm: RMSNorm, residual: Tensor | None = None) -> Tensor:
    """Normalise `x` [..., size]. With a contiguous `residual` of that shape, the result is added to it in place."""
    weight = norm.weight.float() + norm.offset if norm.offset else norm.weight
    if x.dtype == weight.dtype == torch.float32:
        result = torch.rms_norm(x, weight.shape, weight, norm.eps)
    else:
        normed = torch.rms_norm(x.float(), weight.shape, None, norm.eps)
        result = (weight * (normed.to(x.dtype) if norm.rounds_first else normed)).to(x.dtype)
    return result if residual is None else residual.add_(result)
