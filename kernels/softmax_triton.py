"""The log-softmax of chosen rows of logits, in Triton. A row is spread over programs, so a few rows fill the card."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_CHUNK = 4096


@triton.jit
def _logsumexp(x: tl.tensor, rows: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, N: tl.constexpr) -> None:
    """Reduce each chunk of N columns to one value."""
    index, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = index if rows is None else tl.load(rows + index)
    column = chunk * N + tl.arange(0, N)
    values = tl.load(x + row * SIZE + column, column < SIZE, -float("inf")).to(tl.float32)
    peak = tl.max(values)
    peak = tl.where(peak > -float("inf"), peak, 0.0)
    tl.store(out + index * tl.num_programs(1) + chunk, peak + tl.log(tl.sum(tl.exp(values - peak))))


@triton.jit
def _shifted(
    x: tl.tensor, rows: tl.tensor, shift: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, N: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * N + tl.arange(0, N)
    values = tl.load(x + tl.load(rows + index) * SIZE + column, column < SIZE).to(tl.float32)
    tl.store(out + index * SIZE + column, values - tl.load(shift + index), column < SIZE)


def logsumexp(logits: Tensor, rows: Tensor) -> Tensor:
    """See the torch version."""
    vocab = logits.shape[1]
    chunks = triton.cdiv(vocab, _CHUNK)
    parts = logits.new_empty((rows.numel(), chunks), dtype=torch.float32)
    out = parts.new_empty(rows.shape)
    _logsumexp[rows.numel(), chunks](logits.contiguous(), rows.contiguous(), parts, SIZE=vocab, N=_CHUNK)
    _logsumexp[rows.numel(), 1](parts, None, out, SIZE=chunks, N=triton.next_power_of_2(chunks), num_warps=1)
    return out


def shifted(logits: Tensor, rows: Tensor, shift: Tensor) -> Tensor:
    """See the torch version."""
    vocab = logits.shape[1]
    out = logits.new_empty((*rows.shape, vocab), dtype=torch.float32)
    grid = rows.numel(), triton.cdiv(vocab, _CHUNK)
    _shifted[grid](logits.contiguous(), rows.contiguous(), shift.contiguous(), out, SIZE=vocab, N=_CHUNK)
    return out
