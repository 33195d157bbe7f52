"""Which candidates meet a stop id, the length limit or a stop string, in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_CHUNK = 128


@triton.jit(do_not_specialize=["width", "span", "ids", "count", "first"])
def _ends(
    tokens: tl.tensor,
    lengths: tl.tensor,
    stops: tl.tensor,
    limits: tl.tensor,
    parents: tl.tensor,
    given: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    span: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    N: tl.constexpr,
) -> None:
    request, place = tl.program_id(0).to(tl.int64), tl.program_id(1) * N + tl.arange(0, N)
    real, place = place < count, request * count + place
    request += first
    row = request * width + tl.minimum(tl.maximum(tl.load(parents + place, real, 0), 0), width - 1)
    token, length = tl.load(given + place, real, 0), tl.load(lengths + row)
    last = tl.where(token >= 0, token, tl.load(tokens + row * span + length, token < 0, 0))
    length += (token >= 0).to(tl.int64)
    ended = length >= tl.load(limits + request)
    for i in range(ids):
        ended |= (last == tl.load(stops + request * ids + i)) & (length > 0)
    tl.store(out + place, ended, real)


@triton.jit(do_not_specialize=["width", "span", "count", "first"])
def _completes(
    tokens: tl.tensor,
    lengths: tl.tensor,
    buffer: tl.tensor,
    rules: tl.tensor,
    parents: tl.tensor,
    given: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    span: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    N: tl.constexpr,
) -> None:
    request, index = tl.program_id(0).to(tl.int64), tl.program_id(1) * N + tl.arange(0, N)
    real, index = index < count, request * count + index
    request += first
    rule = rules + 5 * request
    classes, vocab, back = buffer + tl.load(rule), tl.load(rule + 1), tl.load(rule + 2)
    prompt, size = buffer + tl.load(rule + 3), tl.load(rule + 4)
    row = request * width + tl.minimum(tl.maximum(tl.load(parents + index, real, 0), 0), width - 1)
    token, made = tl.load(given + index, real, 0), tl.load(lengths + row)
    length = made + (token >= 0).to(tl.int64)
    entry = tl.zeros([N], tl.int32)
    while back > 0:
        place = length - back  # among the generated tokens; below 0 in the prompt
        early = tl.load(prompt + size + place, (place < 0) & (place >= -size), -1).to(tl.int64)
        generated = tl.load(tokens + row * span + place + 1, (place >= 0) & (place < made), -1)
        ids = tl.where(place < 0, early, tl.where(place < made, generated, token))
        kind = tl.load(classes + ids, (ids >= 0) & (ids < vocab), 0)
        entry = tl.load(classes + vocab + (entry >> 1) + kind)
        back -= 1
    tl.store(out + index, ((entry & 1) == 1) & (length > 0), real)


def ends(
    tokens: Tensor, length: Tensor, stops: Tensor, limit: Tensor, parent: Tensor, token: Tensor, first: int = 0
) -> Tensor:
    """See the torch version."""
    (requests, count), out = parent.shape, parent.new_empty(parent.shape, dtype=torch.bool)
    given = map(Tensor.contiguous, (tokens, length, stops, limit, parent, token))
    if count:
        _ends[requests, -(-count // _CHUNK)](*given, out, *tokens.shape[1:], stops.shape[1], count, first, N=_CHUNK)
    return out


def completes(
    tokens: Tensor, length: Tensor, buffer: Tensor, rules: Tensor, parent: Tensor, token: Tensor, first: int = 0
) -> Tensor:
    """See the torch version."""
    (requests, count), out = parent.shape, parent.new_empty(parent.shape, dtype=torch.bool)
    given = map(Tensor.contiguous, (tokens, length, buffer, rules, parent, token))
    if count:
        _completes[requests, -(-count // _CHUNK)](*given, out, *tokens.shape[1:], count, first, N=_CHUNK)
    return out
