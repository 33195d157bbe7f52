"""The softmax of chosen rows of logits, in Triton. A row is spread over programs, so a few rows fill the card."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from decodelab.kernels.sizes import power_of_two

_CHUNK = 4096
_LEAST_NORMAL = tl.constexpr(2.0**-126)  # a GPU's logarithm may take a smaller float32 for 0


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


@triton.jit
def _entr(p: tl.tensor, log_p: tl.tensor) -> tl.tensor:
    return -p * tl.where(p == 0, 0.0, log_p)


@triton.jit
def _rank_and_entropy(
    x: tl.tensor,
    rows: tl.tensor,
    normalisers: tl.tensor,
    tokens: tl.tensor,
    above: tl.tensor,
    entropies: tl.tensor,
    SIZE: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """Each chunk's share of both."""
    index, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, normaliser, column = (
        x + tl.load(rows + index) * SIZE,
        tl.load(normalisers + index),
        chunk * N + tl.arange(0, N),
    )
    logprobs = tl.load(row + column, column < SIZE, -float("inf")).to(tl.float32) - normaliser
    chosen = tl.load(row + tl.load(tokens + index)).to(tl.float32) - normaliser
    place = index * tl.num_programs(1) + chunk
    tl.store(above + place, tl.sum((logprobs > chosen).to(tl.int32)) + (chunk == 0).to(tl.int32))
    tl.store(entropies + place, tl.sum(_entr(tl.exp(logprobs), logprobs)))


@triton.jit
def _jensen_shannon(
    first: tl.tensor,
    second: tl.tensor,
    first_normalisers: tl.tensor,
    second_normalisers: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """Each chunk's share."""
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    column = chunk * N + tl.arange(0, N)
    place, real = row * SIZE + column, column < SIZE
    log_p = tl.load(first + place, real, -float("inf")).to(tl.float32) - tl.load(first_normalisers + row)
    log_q = tl.load(second + place, real, -float("inf")).to(tl.float32) - tl.load(second_normalisers + row)
    p, q = tl.exp(log_p), tl.exp(log_q)
    middle = (p + q) / 2
    terms = _entr(middle, tl.log(tl.maximum(middle, _LEAST_NORMAL))) - (_entr(p, log_p) + _entr(q, log_q)) / 2
    tl.store(out + row * tl.num_programs(1) + chunk, tl.sum(terms))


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
    # Graphs reuse each other's scratch only where it is large enough, so ever larger batches would each add their own.
    captured = logits.is_cuda and torch.cuda.is_current_stream_capturing()
    room = logits.new_empty((power_of_two(rows.numel()) if captured else rows.numel(), vocab), dtype=torch.float32)
    out, grid = room[: rows.numel()].view(*rows.shape, vocab), (rows.numel(), triton.cdiv(vocab, _CHUNK))
    _shifted[grid](logits.contiguous(), rows.contiguous(), shift.contiguous(), out, SIZE=vocab, N=_CHUNK)
    return out


def rank_and_entropy(logits: Tensor, rows: Tensor, normaliser: Tensor, token: Tensor) -> tuple[Tensor, Tensor]:
    """See the torch version."""
    vocab = logits.shape[1]
    grid = len(rows), triton.cdiv(vocab, _CHUNK)
    above, entropies = rows.new_empty(grid), normaliser.new_empty(grid)
    given = (tensor.contiguous() for tensor in (logits, rows, normaliser, token))
    _rank_and_entropy[grid](*given, above, entropies, SIZE=vocab, N=_CHUNK)
    return above.sum(1), entropies.sum(1)


def jensen_shannon(first: Tensor, second: Tensor) -> Tensor:
    """See the torch version."""
    (count, vocab), both = first.shape, (first.contiguous(), second.contiguous())
    rows, grid = torch.arange(count, device=first.device), (count, triton.cdiv(vocab, _CHUNK))
    shares = first.new_empty(grid, dtype=torch.float32)
    _jensen_shannon[grid](*both, *(logsumexp(scores, rows) for scores in both), shares, SIZE=vocab, N=_CHUNK)
    return shares.sum(1)
