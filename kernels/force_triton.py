"""Forced tokens, in Triton."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _force(
    scores: tl.tensor, tokens: tl.tensor, vocab: tl.tensor, row_stride: tl.tensor, stride: tl.tensor, N: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    forced = tl.load(tokens + row)
    if forced >= 0:
        for first in range(0, vocab, N):
            token = first + tl.arange(0, N).to(tl.int64)
            value = tl.where(token == forced, 0.0, -float("inf"))
            tl.store(scores + row * row_stride + token * stride, value, token < vocab)


def force(scores: Tensor, tokens: Tensor) -> None:
    """See the torch version."""
    _force[(len(scores),)](scores, tokens.contiguous(), scores.shape[1], *scores.stride(), N=2048)
