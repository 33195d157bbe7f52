"""A short causal convolution of each channel along the tokens' paths, in one Triton launch."""

import triton
import triton.language as tl
from torch import Tensor

from decodelab.kernels.card_triton import early, wait
from decodelab.kernels.convolution import Convolution
from decodelab.kernels.sizes import ceil_div, power_of_two
from decodelab.kernels.state_layout import StateLayout


@triton.jit(do_not_specialize=["tokens"])
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    old: tl.tensor,
    windows: tl.tensor,
    out: tl.tensor,
    previous: tl.tensor,
    line: tl.tensor,
    target: tl.tensor,
    tokens: tl.tensor,
    x_token: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    T: tl.constexpr,
    N: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A token that starts a path in this pass has its window in that `line` of `old`."""
    wait(EARLY)
    token = (tl.program_id(0).to(tl.int64) * T + tl.arange(0, T))[:, None]
    channel = (tl.program_id(1) * N + tl.arange(0, N))[None, :]
    real, within = token < tokens, channel < CHANNELS
    mask, slot = real & within, tl.load(target + token, real, 0)
    value = tl.load(x + token * x_token + channel, mask, 0.0)
    total = value.to(tl.float32) * tl.load(weight + channel * WIDTH + WIDTH - 1, within, 0.0).to(tl.float32)

    at, behind = token, tl.zeros_like(token)  # an input lies `behind` places before the token `at`
    for lag in tl.static_range(WIDTH - 1):
        tl.store(windows + (slot * (WIDTH - 1) + lag) * CHANNELS + channel, value, mask & (slot != 0))
        earlier = tl.load(previous + at, real, 0)
        in_pass = earlier != 0
        at, behind = tl.where(in_pass, earlier - 1, at), tl.where(in_pass, 0, behind + 1)
        kept = (tl.load(line + at, real, 0) * (WIDTH - 1) + behind - 1) * CHANNELS
        value = tl.where(
            in_pass,
            tl.load(x + at * x_token + channel, mask & in_pass, 0.0),
            tl.load(old + kept + channel, mask & ~in_pass, 0.0),
        )
        total += value.to(tl.float32) * tl.load(weight + channel * WIDTH + WIDTH - 2 - lag, within, 0.0).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + channel, within, 0.0).to(tl.float32)
    if SILU:
        total *= tl.sigmoid(total)
    tl.store(out + token * CHANNELS + channel, total, mask)


def convolve(x: Tensor, convolution: Convolution, windows: Tensor, layout: StateLayout) -> Tensor:
    """See the torch version."""
    x = x if x.stride(1) == 1 else x.contiguous()
    (tokens, channels), out = x.shape, x.new_empty(x.shape)
    old, line, tile = windows, layout.source, 4
    if layout.prefill is not None:  # a run may end in its source, which its first tokens have yet to read
        old, line, tile = windows[layout.prefill.runs[:, 2]], layout.prefill.run, 16
    n = min(256, power_of_two(channels))
    _convolve[ceil_div(tokens, tile), ceil_div(channels, n)](
        *(x, convolution.weight, convolution.bias, old, windows, out),
        *(layout.previous, line, layout.target, tokens, x.stride(0)),
        CHANNELS=channels,
        WIDTH=convolution.weight.shape[1],
        SILU=convolution.silu,
        T=tile,
        N=n,
        **early(x.device),
    )
    return out
