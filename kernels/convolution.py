"""A short causal convolution of each channel along the tokens' paths, in torch."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from decodelab.kernels.state_layout import StateLayout


class Convolution(NamedTuple):
    weight: Tensor  # [channels, width], contiguous; the last column is for the token itself
    bias: Tensor | None
    silu: bool


def convolve(x: Tensor, convolution: Convolution, windows: Tensor, layout: StateLayout) -> Tensor:
    """`x` and the result are [tokens, channels], and the arithmetic is in float32.

    The state is a path's latest inputs, newest first: `windows` is [slots, width - 1, channels].
    """
    weight, tokens = convolution.weight.float(), len(x)
    starts = (layout.previous == 0).nonzero()[:, 0]
    inputs = torch.cat([x, windows[layout.source[starts]].flatten(0, 1)])
    # For each line of `inputs`, that of the input before it. No token reaches past the end of a window.
    before = torch.cat([layout.previous - 1, torch.arange(tokens + 1, len(inputs) + 1, device=x.device)])
    before[starts] = tokens + windows.shape[1] * torch.arange(len(starts), device=x.device)

    written, at = layout.target.nonzero()[:, 0], torch.arange(tokens, device=x.device)
    total = x * weight[:, -1]
    for lag in range(windows.shape[1]):
        windows[layout.target[written], lag] = inputs[at[written]]
        at = before[at]
        total.addcmul_(inputs[at], weight[:, -2 - lag])
    if convolution.bias is not None:
        total += convolution.bias
    return (silu(total) if convolution.silu else total).to(x.dtype)
