"""Rows of scores on their way to and from the caller's Python, in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from decodelab.kernels.scores import CERTAIN

_CHUNK = 4096


@triton.jit
def _move_rows(
    source: tl.tensor,
    lines: tl.tensor,
    target: tl.tensor,
    places: tl.tensor,
    has_nan: tl.tensor,
    VOCAB: tl.constexpr,
    MOST: tl.constexpr,
    N: tl.constexpr,
) -> None:
    index, column = tl.program_id(0), tl.program_id(1) * N + tl.arange(0, N)
    line, place = tl.load(lines + index), tl.load(places + index)
    if place >= 0:
        values = tl.load(source + line * VOCAB + column, (column < VOCAB) & (line >= 0), 0.0)
        tl.store(target + place * VOCAB + column, tl.where(values == float("inf"), MOST, values), column < VOCAB)
        found = tl.max((values != values).to(tl.int32)) > 0
        tl.store(has_nan + index, found, found)


@triton.jit
def _keep_allowed(
    scores: tl.tensor,
    masks: tl.tensor,
    lines: tl.tensor,
    words: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    VOCAB: tl.constexpr,
    N: tl.constexpr,
) -> None:
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * N + tl.arange(0, N)
    word = tl.load(masks + tl.load(lines + row) * words + token // 32, token // 32 < words, 0)
    banned = ((word >> (token % 32)) & 1) == 0
    tl.store(scores + row * row_stride + token.to(tl.int64) * stride, -float("inf"), banned & (token < VOCAB))


def move_rows(source: Tensor, lines: Tensor, target: Tensor, places: Tensor) -> Tensor:
    """See the torch version. `target` is contiguous."""
    vocab, has_nan = source.shape[1], torch.zeros_like(lines, dtype=torch.bool)
    grid = len(lines), triton.cdiv(vocab, _CHUNK)
    given = source.contiguous(), lines.contiguous(), target, places.contiguous()
    _move_rows[grid](*given, has_nan, VOCAB=vocab, MOST=CERTAIN, N=_CHUNK)
    return has_nan


def keep_allowed(scores: Tensor, masks: Tensor, lines: Tensor) -> None:
    """See the torch version."""
    rows, vocab = scores.shape
    given = masks.contiguous(), lines.contiguous(), masks.shape[1]
    _keep_allowed[rows, triton.cdiv(vocab, _CHUNK)](scores, *given, *scores.stride(), VOCAB=vocab, N=_CHUNK)
