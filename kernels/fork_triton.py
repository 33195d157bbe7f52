"""A step's forks in Triton: one launch for the branches, and one for each pool."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from decodelab.kernels import fork as in_torch
from decodelab.kernels.fork import Choices, Fault, Forked, Rules, Scores, Target
from decodelab.kernels.row_table import RowTable, Status
from decodelab.kernels.slots import Space
from decodelab.kernels.slots_triton import list_free

MOST_BRANCHES = 4096  # in one program's registers; with more, the torch version runs
_LIVE, _PARKED, _FINISHED, _DROPPED = (tl.constexpr(int(status)) for status in Status)
_FAULTS, _NODES = tl.constexpr(len(Fault)), tl.constexpr(list(Fault).index(Fault.NODES))
_INF = tl.constexpr(float("inf"))
_MOVE = tl.constexpr(5)  # for each new row: the old row above it, its token, status and length, and its `source`
_ROWS, _ENTRIES = 16, 2048  # in one turn of a loop


@triton.jit
def _any(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) > 0


@triton.jit
def _intended(scores: tl.tensor, finishing: tl.tensor, parking: tl.tensor, at: tl.tensor, real: tl.tensor) -> tl.tensor:
    """The statuses that the strategy gave the branches `at`."""
    status = tl.zeros_like(at) if parking is None else tl.load(parking + at, real, 0).to(tl.int64)
    status = tl.where(tl.load(finishing + at, real, 0), _FINISHED, status)
    return tl.where(tl.load(scores + at, real, -_INF) != -_INF, status, _DROPPED)


@triton.jit
def _of(values: tl.tensor, above: tl.tensor) -> tl.tensor:
    """`values` at `above`, and 0 where that is -1."""
    return tl.where(above >= 0, tl.gather(values, tl.maximum(above, 0).to(tl.int32), 0), 0)


@triton.jit(do_not_specialize=["count", "width", "scored", "span", "pools"])
def _judge(
    parents: tl.tensor,
    tokens: tl.tensor,
    scores: tl.tensor,
    finishing: tl.tensor,
    parking: tl.tensor,
    old_length: tl.tensor,
    old_status: tl.tensor,
    old_node: tl.tensor,
    old_source: tl.tensor,
    logits: tl.tensor,
    lines: tl.tensor,
    normalisers: tl.tensor,
    index: tl.tensor,
    first_node: tl.tensor,
    limits: tl.tensor,
    ended: tl.tensor,
    new_length: tl.tensor,
    new_status: tl.tensor,
    new_score: tl.tensor,
    new_node: tl.tensor,
    new_branch: tl.tensor,
    new_source: tl.tensor,
    counts: tl.tensor,
    faults: tl.tensor,
    links: tl.tensor,
    values: tl.tensor,
    order: tl.tensor,
    moves: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    scored: tl.tensor,
    span: tl.tensor,
    pools: tl.tensor,
    VOCAB: tl.constexpr,
    SHRINKS: tl.constexpr,
    GUESSES: tl.constexpr,
    CHAIN: tl.constexpr,
    B: tl.constexpr,
) -> None:
    request, column = tl.program_id(0).to(tl.int64), tl.arange(0, B)
    real, branch, rows = column < count, request * count + column, request * width
    parent, token = tl.load(parents + branch, real, 0), tl.load(tokens + branch, real, 0)
    score = tl.load(scores + branch, real, -_INF)
    last = width + count - 1 if CHAIN > 1 else width - 1
    place, grows, wanted = tl.minimum(tl.maximum(parent, 0), last), token != -1, score != -_INF
    root, length, hangs = place, grows.to(tl.int64), place >= width
    for _ in range(CHAIN - 1):
        at, climbs = request * count + root - width, root >= width
        length += (tl.load(tokens + at, climbs, -1) != -1).to(tl.int64)
        root = tl.where(climbs, tl.minimum(tl.maximum(tl.load(parents + at, climbs, 0), 0), last), root)
    rooted, root = root < width, tl.minimum(root, width - 1)
    length += tl.load(old_length + rows + root)

    status = _intended(scores, finishing, parking, branch, real)
    parent_status, tangled = tl.load(old_status + rows + root), hangs
    if CHAIN > 1:
        parent_status = tl.where(hangs, _of(status, place - width), parent_status)
        tangled &= wanted & ~(rooted & (place - width < column) & grows & (status == _LIVE))
    invalid, stray = wanted & (score != score), wanted & ((token < -1) | (token >= VOCAB))
    orphan = wanted & ((place != parent) | (parent_status > tl.where(grows, _LIVE, _PARKED)))
    too_long = wanted & (length > tl.load(limits + request))
    status = tl.where(invalid | stray | orphan | tangled | too_long, _DROPPED, status)

    # A stable sort by status, with the four counted side by side in one integer.
    ones = real.to(tl.int64) << (16 * status)
    each = tl.sum(ones)
    position = ((tl.cumsum(ones) - ones + each * 0x1000100010000) >> (16 * status)) & 0xFFFF
    longest = tl.max(tl.where(status != _DROPPED, length, 0))
    stays, held = real & (position < width), status <= _PARKED
    end = tl.minimum(length, tl.minimum(longest, span - 1))
    target, source = tl.load(index + rows + position, stays, 0), tl.full([B], -1, tl.int64)
    if CHAIN > 1:
        runs = stays & (status == _LIVE)
        source += _of(tl.where(runs, position + 1, 0), tl.where(runs, place - width, -1))
    tl.store(new_length + target, end, stays)
    tl.store(new_status + target, status, stays)
    tl.store(new_score + target, tl.where(held, score, -_INF), stays)
    tl.store(new_node + target, tl.load(first_node + request) + column, stays)
    tl.store(new_branch + target, column, stays)
    tl.store(new_source + target, source, stays)
    tl.store(order + rows + position, column, stays)
    move = moves + (rows + position) * _MOVE
    tl.store(move, root, stays)
    tl.store(move + 1, tl.where(grows & (status != _DROPPED), token, 0), stays)
    tl.store(move + 2, status, stays)
    tl.store(move + 3, end, stays)
    tl.store(move + 4, source, stays)

    row = request * scored + tl.minimum(place, scored - 1)
    logit = tl.load(logits + tl.load(lines + row) * VOCAB + tl.minimum(tl.maximum(token, 0), VOCAB - 1))
    sibling = tl.load(first_node + request) + tl.minimum(parent - width, count - 1)
    link = links + branch * (3 + pools)
    tl.store(link, tl.where(parent < width, tl.load(old_node + rows + root), sibling), real)
    tl.store(link + 1, token, real)
    tl.store(link + 2, status, real)
    for pool in range(pools):
        tl.store(link + 3 + pool, tl.zeros_like(token), real)
    tl.store(values + branch * 2, score, real)
    tl.store(values + branch * 2 + 1, logit.to(tl.float32) - tl.load(normalisers + row), real)

    live, parked, first = each & 0xFFFF, (each >> 16) & 0xFFFF, tl.load(index + rows)
    finished = tl.load(ended + first) + ((each >> 32) & 0xFFFF)
    tl.debug_barrier()  # every thread has read the count that one of them now writes
    tl.store(ended + first, finished)
    counted = counts + request * (4 + pools)
    tl.store(counted, live)
    tl.store(counted + 1, finished)
    tl.store(counted + 2, tl.min(tl.where(held, length, 2**31)))
    tl.store(counted + 3, longest)

    settled = tl.load(old_status + rows + column, column < scored, _DROPPED) == _LIVE
    if GUESSES:
        settled &= tl.load(old_source + rows + column, settled, -1) < 0
    unsound = ~(tl.abs(tl.load(normalisers + request * scored + column, settled, 0.0)) < _INF)
    if GUESSES:
        unsound |= ~(tl.abs(tl.load(normalisers + row, wanted & ~hangs & (parent_status == _LIVE), 0.0)) < _INF)
    crowded = ((live + finished if SHRINKS else live) > scored) | (parked > width - scored)
    fault = tl.arange(0, 16)
    found = (fault == 0) & _any(unsound) | (fault == 1) & _any(invalid) | (fault == 2) & _any(stray)
    found |= (fault == 3) & _any(orphan) | (fault == 4) & _any(tangled) | (fault == 5) & _any(too_long)
    found |= (fault == 6) & crowded
    tl.store(faults + request * _FAULTS + fault, found, fault < _FAULTS)


@triton.jit(do_not_specialize=["count", "width", "span", "pools", "pool", "full_span", "all_pools", "owned"])
def _extend(
    old_tokens: tl.tensor,
    old_slots: tl.tensor,
    new_tokens: tl.tensor,
    new_slots: tl.tensor,
    index: tl.tensor,
    moves: tl.tensor,
    order: tl.tensor,
    blocks: tl.tensor,
    offers: tl.tensor,
    reached: tl.tensor,
    spare: tl.tensor,
    counts: tl.tensor,
    faults: tl.tensor,
    links: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    span: tl.tensor,
    pools: tl.tensor,
    pool: tl.tensor,
    full_span: tl.tensor,
    all_pools: tl.tensor,
    owned: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    CHAIN: tl.constexpr,
    W: tl.constexpr,
    R: tl.constexpr,
    D: tl.constexpr,
) -> None:
    """Copy the old rows' paths in one pool, and append each branch and those that it hangs on.

    A live branch gets the lowest slot that no path reaches or, in a companion's pool, what that `offers`.
    """
    request = tl.program_id(0).to(tl.int64)
    rows = request * width
    for first in range(0, width, R):
        row = first + tl.arange(0, R)[:, None]
        real, move = row < width, moves + (rows + row) * _MOVE
        source, target = rows + tl.load(move, real, 0), tl.load(index + rows + row, real, 0)
        held, end = tl.load(move + 2, real, _DROPPED) <= _PARKED, tl.load(move + 3, real, 0)
        for start in range(0, span, D):
            depth = start + tl.arange(0, D)[None, :]
            inside = real & (depth < span)
            kept = inside & held if WINDOW is None else inside & held & (depth > end - WINDOW)
            slot = tl.load(old_slots + (source * pools + pool) * span + depth, kept, 0)
            path = tl.load(old_tokens + source * span + depth, inside & (pool == 0), 0)
            tl.store(reached + slot, 1, slot != 0)
            tl.store(new_slots + (target * all_pools + pool) * full_span + depth, slot, inside)
            tl.store(new_tokens + target * full_span + depth, path, inside & (pool == 0))
    free, used = list_free(blocks + request * owned, owned, reached, spare + rows, width, BLOCK_SIZE)

    member = tl.arange(0, W)
    there, step = member < width, moves + (rows + member) * _MOVE
    token, live = tl.load(step + 1, there, 0), tl.load(step + 2, there, _DROPPED) == _LIVE
    length, above = tl.load(step + 3, there, 0), tl.load(step + 4, there, -1)
    table_row, branch = tl.load(index + rows + member, there, 0), tl.load(order + rows + member, there, 0)
    own_slots = new_slots + (table_row * all_pools + pool) * full_span
    if offers is None:
        needs = live & (tl.load(own_slots + length, live, 0) == 0)
        asked = tl.cumsum(needs.to(tl.int32))
        entry = tl.load(spare + rows + asked - 1, needs & (asked <= free), 0)
    else:
        entry = tl.load(offers + request * count + branch, live, 0)
        for _ in range(CHAIN - 1):
            entry = tl.where(_of(entry, above) < 0, -1, entry)
        needs, entry = entry > 0, tl.maximum(entry, 0)
    total = tl.sum(needs.to(tl.int32))
    tl.store(counts + request * (4 + pools) + 4 + pool, used + total)
    tl.store(links + (request * count + branch) * (3 + pools) + 3 + pool, entry, there)
    tl.store(faults + request * _FAULTS + _NODES, True, total > free)

    tl.debug_barrier()
    place = length
    for _ in range(CHAIN):
        tl.store(own_slots + place, entry, entry != 0 if WINDOW is None else (entry != 0) & (place > length - WINDOW))
        tl.store(new_tokens + table_row * full_span + place, token, (token != 0) & (pool == 0))
        if CHAIN > 1:
            entry, token, place = _of(entry, above), _of(token, above), _of(place, above)


def fork(
    choices: Choices,
    old: RowTable,
    scores: Scores,
    target: Target,
    pools: Sequence[tuple[Space, Tensor | None]],
    rules: Rules,
) -> Forked:
    """See the torch version."""
    (count, width, span), wanted = old.tokens.shape, choices.parent.shape[1]
    if wanted > MOST_BRANCHES:
        return in_torch.fork(choices, old, scores, target, pools, rules)
    index, new = target.rows, target.table
    forked = Forked(
        index.new_empty((count, 4 + len(pools))),
        index.new_empty((count, _FAULTS.value), dtype=torch.bool),
        index.new_empty((count, wanted, 3 + len(pools))),
        index.new_empty((count, wanted, 2), dtype=torch.float32),
        index.new_empty((count, width)),
    )
    moves, spare = index.new_empty((count, width, _MOVE.value)), index.new_empty((count, width))
    lanes = max(32, triton.next_power_of_2(wanted))
    _judge[(count,)](
        *(tensor if tensor is None else tensor.contiguous() for tensor in choices),
        *(old.length, old.status, old.node, old.source),
        *(tensor.contiguous() for tensor in scores),
        *(index, target.first_node, rules.limit, target.finished),
        *new[2:],
        *forked,
        moves,
        *(wanted, width, scores.line.shape[1], span, len(pools)),
        VOCAB=scores.logits.shape[1],
        SHRINKS=rules.shrinks,
        GUESSES=rules.guesses,
        CHAIN=rules.chain,
        B=lanes,
        num_warps=min(16, max(1, lanes // 64)),
    )
    members = triton.next_power_of_2(width)
    for pool, (space, offers) in enumerate(pools):
        _extend[(count,)](
            *(old.tokens, old.slots, new.tokens, new.slots, index, moves, forked.order, space.blocks),
            offers if offers is None else offers.contiguous(),
            index.new_zeros(space.slots, dtype=torch.int8),
            *(spare, forked.counts, forked.faults, forked.links, wanted, width, span, len(pools), pool),
            *(new.tokens.stride(0), new.slots.stride(0) // new.tokens.stride(0), space.blocks.shape[1]),
            BLOCK_SIZE=space.block_size,
            WINDOW=space.window,
            CHAIN=rules.chain,
            W=max(32, members),
            R=min(_ROWS, members),
            D=_ENTRIES // min(_ROWS, members),
            num_warps=8,
        )
    return forked
