"""The recurrences of Mamba-2 and of the gated delta rule, in Triton.

The lines of a head's state do not depend on each other, so a program takes a few of them. A step reads and writes each
state once. A prefill takes two launches: what needs no state is computed for all chunks at once, and then each run's
chunks follow one another, in a few matmuls each.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from decodelab.kernels.card_triton import card, early, roomy, wait
from decodelab.kernels.scan import LENGTH_EPS, ScanInputs
from decodelab.kernels.sizes import ceil_div, power_of_two
from decodelab.kernels.state_layout import Runs, StateLayout

_EPS = tl.constexpr(LENGTH_EPS)
_STEP_VALUES = 1024  # of a state, in one program. That is one warp, since several would each get a part of every line
_LONG_CHUNK, _SHORT_CHUNK = 64, 16
_FACTORS = tl.constexpr(4)  # see `_prepare`


@triton.jit
def _inverse_length(x: tl.tensor) -> tl.tensor:
    """Of each line."""
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, 1) + _EPS)


@triton.jit
def _updated(
    state: tl.tensor, key: tl.tensor, value: tl.tensor, decay: tl.tensor, rate: tl.tensor, DELTA: tl.constexpr
) -> tl.tensor:
    """`state` [V, K] after a token with that `key` [1, K] and `value` [V, 1]. Its `decay` and `rate` are pointers."""
    key, new = key.to(tl.float32), value.to(tl.float32)
    state *= tl.exp(tl.load(decay).to(tl.float32))
    if DELTA:
        key *= _inverse_length(key)[:, None]
        new -= tl.sum(state * key, 1)[:, None]
    return state + new * tl.load(rate).to(tl.float32) * key


@triton.jit(do_not_specialize=["tokens"])
def _step(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    decay: tl.tensor,
    rate: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    previous: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    tokens: tl.tensor,
    query_token: tl.tensor,
    key_token: tl.tensor,
    value_token: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    DELTA: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A token whose ancestors are in the pass applies their updates too, so that no program waits for another."""
    wait(EARLY)
    parts: tl.constexpr = (VALUE + V - 1) // V
    program = tl.program_id(0).to(tl.int64)
    token, head = program // (parts * HEADS), program // parts % HEADS
    line, column = (program % parts * V + tl.arange(0, V))[:, None], tl.arange(0, K)[None, :]
    lines, columns = line < VALUE, column < KEY
    place, in_group = (head * VALUE + line) * KEY + column, head // GROUP * KEY + column

    root, depth, above = token, 0, tl.load(previous + token)
    while (above != 0) & (depth < tokens):  # after a fault, the slots may form a cycle
        root, depth = above - 1, depth + 1
        above = tl.load(previous + root)
    state = tl.load(states + tl.load(source + root) * (HEADS * VALUE * KEY) + place, lines & columns, 0.0)
    keys, values = key + in_group, value + head * VALUE + line
    for done in range(depth):
        at = token
        for _ in range(depth - done):
            at = tl.load(previous + at) - 1
        k, v = tl.load(keys + at * key_token, columns, 0.0), tl.load(values + at * value_token, lines, 0.0)
        state = _updated(state, k, v, decay + at * HEADS + head, rate + at * HEADS + head, DELTA)
    k, v = tl.load(keys + token * key_token, columns, 0.0), tl.load(values + token * value_token, lines, 0.0)
    state = _updated(state, k, v, decay + token * HEADS + head, rate + token * HEADS + head, DELTA)

    slot = tl.load(target + token)
    tl.store(states + slot * (HEADS * VALUE * KEY) + place, state, lines & columns & (slot != 0))
    q = tl.load(query + token * query_token + in_group, columns, 0.0).to(tl.float32)
    if DELTA:
        q *= _inverse_length(q)[:, None] * KEY**-0.5
    tl.store(out + (token * HEADS + head) * VALUE + line, tl.sum(state * q, 1)[:, None], lines)


@triton.jit
def _inverse(lower: tl.tensor, LEVELS: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """Of the identity plus the strictly `lower` triangle. The inverted blocks on the diagonal double at each level."""
    later, earlier = tl.arange(0, lower.shape[0])[:, None], tl.arange(0, lower.shape[0])[None, :]
    inverse = tl.where(later == earlier, 1.0, tl.where((later ^ earlier) == 1, -lower, 0.0))
    for level in range(1, LEVELS):
        corners = tl.where((later ^ earlier) >> level == 1, lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def _prepare(
    query: tl.tensor,
    key: tl.tensor,
    decay: tl.tensor,
    rate: tl.tensor,
    chunks: tl.tensor,
    reads: tl.tensor,
    solves: tl.tensor,
    factors: tl.tensor,
    query_token: tl.tensor,
    key_token: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    DELTA: tl.constexpr,
    K: tl.constexpr,
    LEVELS: tl.constexpr,
    C: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """For each token and head of a chunk, with the rates and the lengths of queries and keys multiplied in:

    `reads` [C] is how much of each u is in its output, and `solves` [C] how its u follows from what the chunk's first
    state lacks. Its `factors` scale what its query and its key read of that state, what it writes to the chunk's last
    state, and the first state itself.
    """
    head = tl.program_id(1)
    first, count = tl.load(chunks + 2 * tl.program_id(0)), tl.load(chunks + 2 * tl.program_id(0) + 1)
    if count > 0:
        index, column = tl.arange(0, C), tl.arange(0, K)[None, :]
        token, real = first + index, index < count
        own, in_group, mask = token * HEADS + head, head // GROUP * KEY + column, real[:, None] & (column < KEY)
        q = tl.load(query + token[:, None] * query_token + in_group, mask, 0.0).to(reads.dtype.element_ty)
        k = tl.load(key + token[:, None] * key_token + in_group, mask, 0.0).to(reads.dtype.element_ty)
        total = tl.cumsum(tl.load(decay + own, real, 0.0).to(tl.float32))
        rates = tl.load(rate + own, real, 0.0).to(tl.float32)
        left = tl.exp(tl.minimum(total[:, None] - total[None, :], 0.0))
        square = own[:, None] * C + index[None, :]

        q_scale, k_scale = tl.full((C,), 1.0, tl.float32), tl.full((C,), 1.0, tl.float32)
        if DELTA:
            q_scale, k_scale = _inverse_length(q) * KEY**-0.5, _inverse_length(k)
            system = tl.dot(k, tl.trans(k), input_precision=PRECISION) * left
            system *= (rates * k_scale)[:, None] * k_scale[None, :]
            inverse = _inverse(tl.where(index[:, None] > index[None, :], system, 0.0), LEVELS, PRECISION)
            tl.store(solves + square, inverse * rates[None, :], real[:, None])
            tl.store(factors + own * _FACTORS + 1, tl.exp(total) * k_scale, real)
        writes = k_scale if DELTA else rates
        scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * left * q_scale[:, None] * writes[None, :]
        tl.store(reads + square, tl.where(index[:, None] >= index[None, :], scores, 0.0), real[:, None])
        whole = tl.sum(tl.where(index == count - 1, total, 0.0))
        tl.store(factors + own * _FACTORS, tl.exp(total) * q_scale, real)
        tl.store(factors + own * _FACTORS + 2, tl.exp(whole - total) * writes, real)
        tl.store(factors + own * _FACTORS + 3, tl.exp(total), real)


@triton.jit
def _run(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    runs: tl.tensor,
    chunks: tl.tensor,
    target: tl.tensor,
    reads: tl.tensor,
    solves: tl.tensor,
    factors: tl.tensor,
    query_token: tl.tensor,
    key_token: tl.tensor,
    value_token: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    DELTA: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Here the state is transposed, [K, V]."""
    operand: tl.constexpr = reads.dtype.element_ty
    run, head = runs + 3 * tl.program_id(0), tl.program_id(1)
    begin, length = tl.load(run).to(tl.int32), tl.load(run + 1).to(tl.int32)
    index, column, line = tl.arange(0, C), tl.arange(0, K), (tl.program_id(2) * V + tl.arange(0, V))[None, :]
    place, held = (head * VALUE + line) * KEY + column[:, None], (column[:, None] < KEY) & (line < VALUE)
    in_group = head // GROUP * KEY + column[None, :]
    state = tl.load(states + tl.load(run + 2) * (HEADS * VALUE * KEY) + place, held & (length > 0), 0.0)
    for chunk in range(begin, begin + length):
        first, count = tl.load(chunks + 2 * chunk), tl.load(chunks + 2 * chunk + 1)
        token, real, last = (first + index)[:, None], (index < count)[:, None], first + count - 1
        own, of_keys, of_values = token * HEADS + head, real & (column[None, :] < KEY), real & (line < VALUE)
        k = tl.load(key + token * key_token + in_group, of_keys, 0.0).to(operand)
        new = tl.load(value + token * value_token + head * VALUE + line, of_values, 0.0).to(tl.float32)
        old = state.to(operand)
        if DELTA:
            new -= tl.load(factors + own * _FACTORS + 1, real, 0.0) * tl.dot(k, old, input_precision=PRECISION)
            solve = tl.load(solves + own * C + index[None, :], real, 0.0)
            new = tl.dot(solve, new.to(operand), input_precision=PRECISION)

        q = tl.load(query + token * query_token + in_group, of_keys, 0.0).to(operand)
        found = tl.load(factors + own * _FACTORS, real, 0.0) * tl.dot(q, old, input_precision=PRECISION)
        read = tl.load(reads + own * C + index[None, :], real, 0.0)
        tl.store(out + own * VALUE + line, tl.dot(read, new.to(operand), found, PRECISION), of_values)

        new *= tl.load(factors + own * _FACTORS + 2, real, 0.0)
        state *= tl.load(factors + (last * HEADS + head) * _FACTORS + 3)
        state = tl.dot(tl.trans(k), new.to(operand), state, PRECISION)
        slot = tl.load(target + last)
        if slot != 0:
            tl.store(states + slot * (HEADS * VALUE * KEY) + place, state, held)


def chunk_size(dtype: torch.dtype, value_size: int, key_size: int) -> int:
    """Long chunks are multiplied in bfloat16, and short ones in float32, which would not fit the registers otherwise.

    On Hopper, ptxas 12.8 can give a matmul of 64 rows a wrong address if its operand lies where another's has lain
    with another swizzle. Chunks are therefore long only in shapes whose loads are pipelined into buffers of their own.
    """
    return _LONG_CHUNK if dtype == torch.bfloat16 and key_size == 128 and value_size % 16 == 0 else _SHORT_CHUNK


def scan(inputs: ScanInputs, delta: bool, states: Tensor, layout: StateLayout) -> Tensor:
    """See the torch version."""
    inputs = ScanInputs._make([*map(_by_token, inputs[:3]), inputs.decay.contiguous(), inputs.rate.contiguous()])
    (tokens, heads, size), (_, groups, key_size) = inputs.value.shape, inputs.key.shape
    k = max(16, power_of_two(key_size))
    shape = {"HEADS": heads, "GROUP": heads // groups, "KEY": key_size, "DELTA": delta, "K": k}
    if layout.prefill is not None:
        return _prefill(inputs, states, layout.prefill, layout.target, shape)
    out, v = inputs.value.new_empty(inputs.value.shape), min(power_of_two(size), max(1, _STEP_VALUES // k))
    _step[(tokens * heads * ceil_div(size, v),)](
        *(*inputs, states, out, layout.previous, layout.source, layout.target, tokens),
        *(part.stride(0) for part in inputs[:3]),
        **shape,
        VALUE=size,
        V=v,
        num_warps=1,
        **early(states.device),
    )
    return out


def _by_token(heads: Tensor) -> Tensor:
    """Only the tokens may lie apart."""
    return heads if heads[:1].is_contiguous() else heads.contiguous()


def _prefill(inputs: ScanInputs, states: Tensor, runs: Runs, target: Tensor, shape: dict[str, Any]) -> Tensor:
    query, key, value, decay, rate = inputs
    (tokens, heads, size), c, device = value.shape, runs.chunk_size, states.device
    has_tf32 = card(device).capability >= 80
    operand = torch.bfloat16 if c == _LONG_CHUNK and has_tf32 else torch.float32
    common = shape | {"C": c, "PRECISION": "tf32" if value.dtype != torch.float32 and has_tf32 else "ieee"}
    reads, out = value.new_empty((tokens, heads, c), dtype=operand), value.new_zeros(value.shape)
    solves = torch.empty_like(reads) if shape["DELTA"] else None
    prepared = reads, solves, states.new_empty((tokens, heads, _FACTORS.value))
    strides = [part.stride(0) for part in (query, key, value)]
    _prepare[len(runs.chunks), heads](
        query, key, decay, rate, runs.chunks, *prepared, *strides[:2], **common, LEVELS=c.bit_length() - 1, num_stages=1
    )
    v = 32 if size > 16 and operand == torch.bfloat16 else 16
    _run[len(runs.runs), heads, ceil_div(size, v)](
        *(query, key, value, states, out, runs.runs, runs.chunks, target, *prepared, *strides),
        **common,
        VALUE=size,
        V=v,
        num_stages=2 if roomy(device) and operand == torch.bfloat16 else 1,
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _delta_gates(
    a: tl.tensor,
    b: tl.tensor,
    log_scale: tl.tensor,
    bias: tl.tensor,
    decay: tl.tensor,
    rate: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    N: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    place = tl.program_id(0) * N + tl.arange(0, N)
    scale = tl.exp(tl.load(log_scale + place % HEADS).to(tl.float32))
    wait(EARLY)
    x = tl.load(a + place, place < count, 0.0).to(tl.float32) + tl.load(bias + place % HEADS).to(tl.float32)
    small = tl.exp(-tl.abs(x))  # adding 1 to it would round a slow decay away, so a series takes over
    softplus = tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    tl.store(decay + place, -scale * softplus, place < count)
    tl.store(rate + place, tl.sigmoid(tl.load(b + place, place < count, 0.0).to(tl.float32)), place < count)


def delta_gates(a: Tensor, b: Tensor, log_scale: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """See the torch version."""
    decay, rate = (a.new_empty(a.shape, dtype=torch.float32) for _ in range(2))
    _delta_gates[(ceil_div(a.numel(), 256),)](
        a.contiguous(), b.contiguous(), log_scale, bias, decay, rate, a.numel(), a.shape[1], 256, **early(a.device)
    )
    return decay, rate
