"""Adding the low-rank terms of LoRA adapters to linear layers' results, in torch. `x` is [rows, inputs]."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import linear

from decodelab.kernels.gate import gated


class Adapter(NamedTuple):
    """It computes in its own dtype, which PEFT makes float32 also in a half-precision model."""

    down: Tensor  # [rank, inputs], contiguous
    up: Tensor  # [outputs, rank], contiguous
    scale: float


def adapt(x: Tensor, results: Sequence[Tensor], adapters: Sequence[Adapter]) -> None:
    """Add each of one to three adapters' terms to its layer's result [rows, outputs]."""
    for result, (down, up, scale) in zip(results, adapters, strict=True):
        result.add_(linear(linear(x.to(down.dtype), down), up), alpha=scale)


def adapt_gated(x: Tensor, results: Sequence[Tensor], adapters: Sequence[Adapter]) -> Tensor:
    """The SiLU gate of two adapted results, which may be overwritten."""
    adapt(x, results, adapters)
    return gated(results[0], results[1])
