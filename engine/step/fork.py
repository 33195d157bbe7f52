"""From a strategy's branches to the next rows: on the device, in fixed shapes, and without moving a key."""

import math
from collections.abc import Mapping, Sequence
from enum import Enum
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from decodelab.engine.base.constants import KEEP
from decodelab.engine.inputs.bounds import Bounds
from decodelab.engine.protocol.branches import Branches
from decodelab.engine.protocol.rows import Rows, context_of
from decodelab.engine.state.row_table import Lineage, RowTable, Status, take
from decodelab.kernels.layout import SCRATCH
from decodelab.kernels.slots import Space, allocate, in_window


class Fault(Enum):
    """Why a step failed a request, most telling first. A faulty branch is dropped, so it harms nothing else."""

    LOGITS = "the model's logits hold NaN or infinity"
    SCORE = "{strategy} gave a branch or a token the score NaN"
    TOKEN = "{strategy} chose a token outside the vocabulary"
    PARENT = "{strategy} named a parent that does not exist, or gave a token to a row that is still parked"
    CHAIN = "{strategy} hung a branch on another: both must be live, the later must add a token, within Bounds.chain"
    LENGTH = "{strategy} went on past max_new_tokens; finish the branches that rows.ends marks"
    ROWS = "{strategy} kept more live or parked rows than its Bounds allow"
    NODES = "{strategy} kept more tokens than Bounds.nodes allows"
    MISSED_TOKENS = "{strategy} asked a companion about a row of which it has missed more than the last token"


class StepOutput(NamedTuple):
    """What the host learns of a step."""

    # [requests, ...]: live rows, branches finished so far, the tail slots in use in each pool and, if a pool slides,
    # the shortest row's length
    counts: Tensor
    faults: Tensor  # [requests, len(Fault)]
    links: Tensor  # [requests, branches, 3]: the parent's node, the token, the status
    values: Tensor  # [requests, branches, 2]: the score, the token's log-probability
    # Tokens of the step before that hung on another branch have a log-probability only now.
    late_nodes: Tensor | None  # [requests, width]; -1 for none
    late_logprobs: Tensor | None
    extras: Mapping[str, Tensor]  # each [requests, branches, ...]
    notes: Mapping[str, Tensor]  # each [requests, branches]
    details: Mapping[str, Tensor]  # each [requests, branches, ...]; see details.py
    late_details: Mapping[str, Tensor]  # each [requests, width, ...]
    rows: Mapping[str, Tensor]  # each [requests, rows, vocab]; these stay on the device


class TableIndex(NamedTuple):
    """Where a step's requests stand in the engine's tables."""

    table: RowTable  # [capacity]
    finished: Tensor  # [capacity]: each request's count of finished branches, at its first row
    rows: Tensor  # [requests, width]
    first_node: Tensor  # [requests]: the node that the first branch becomes


class Forks(NamedTuple):
    row_state: Mapping[str, Tensor]  # each [requests, width, ...]
    branches: Branches  # as the record has them, padded
    record: StepOutput


def fork(rows: Rows, branches: Branches, bounds: Bounds, spaces: Sequence[Space], table_index: TableIndex) -> Forks:
    """Write the next rows to their `table_index`. `spaces` has every pool of the table."""
    branches, kernels, ahead = (
        _at_least(branches, rows.width),
        context_of(rows).pipeline.backend.forks,
        context_of(rows).ahead,
    )
    offers: list[Tensor | None] = [None] * len(spaces)
    for companion in ahead.companions.values():
        offers[companion.pools] = companion.offers(branches.parent, branches.token).unbind(2)
    if kernels and branches.parent.shape[1] <= kernels.MOST_BRANCHES:
        order, record = _fused(kernels, rows, branches, spaces, offers, table_index)
    else:
        order, record = _in_torch(rows, branches, spaces, offers, table_index)

    for fault, flags in (Fault.NODES, ahead.overflow), (Fault.MISSED_TOKENS, ahead.missed_tokens):
        if flags:
            record.faults[:, list(Fault).index(fault)].logical_or_(torch.stack(flags).any(0))
    for requests, met in context_of(rows).unsound:
        record.faults[requests, list(Fault).index(Fault.SCORE)].logical_or_(met)
    if bounds.chain > 1:
        table = context_of(rows).table
        record = record._replace(
            late_nodes=table.node.where(table.source >= 0, -1),
            late_logprobs=rows.logprob(table.source, table.tokens.gather(2, table.length[..., None])[..., 0]),
        )
    kept = {name: values for name, values in rows.row_state.items() if name not in branches.row_state}
    state = Lineage(branches.parent, rows.width, bounds.chain).inherit_all(kept) if kept else {}
    state |= branches.row_state
    return Forks({name: take(values, order) for name, values in state.items()}, branches, record)


def _fused(
    kernels: ModuleType,
    rows: Rows,
    branches: Branches,
    spaces: Sequence[Space],
    offers: Sequence[Tensor | None],
    table_index: TableIndex,
) -> tuple[Tensor, StepOutput]:
    logits = context_of(rows).logits
    *fields, order = kernels.fork(
        (branches.parent, branches.token, branches.score, branches.finished, branches.parked),
        context_of(rows).table,
        table_index.table,
        (logits.packed, logits.index, logits.normaliser),
        (table_index.rows, table_index.first_node, rows.max_new_tokens, table_index.finished),
        list(zip(spaces, offers, strict=True)),
        context_of(rows).bounds.shrinks,
        context_of(rows).bounds._guesses,
        context_of(rows).bounds.chain,
    )
    return order, _record(branches, *fields)


def _in_torch(
    rows: Rows, branches: Branches, spaces: Sequence[Space], offers: Sequence[Tensor | None], table_index: TableIndex
) -> tuple[Tensor, StepOutput]:
    """Returns which branch [requests, width] each row is, and the record.

    `offers` has `CompanionStep.offers` [requests, branches] for each pool of a companion.
    """
    table, logits, width, bounds = context_of(rows).table, context_of(rows).logits, rows.width, context_of(rows).bounds
    parent, token, chain = branches.parent, branches.token, bounds.chain
    column = torch.arange(parent.shape[1], device=parent.device)

    grows, lineage = token != KEEP, Lineage(parent, width, chain)
    length = lineage.inherit(table.length) + lineage.along(grows).sum(2)
    status, flaws = _judge(rows, branches, length, lineage)
    live, held = status == Status.LIVE, status <= Status.PARKED
    grows &= status != Status.DROPPED

    # Paths are zero past their end, so adding an entry appends it, and adding zero changes nothing.
    end = length.clamp(max=table.tokens.shape[-1] - 1)[..., None]
    places = lineage.along(end[..., 0])
    tokens = lineage.inherit(table.tokens).scatter_add_(2, places, lineage.along(token * grows))

    # The model's own pools give each live branch a slot. A companion's have one only for what it has scored.
    inherited = lineage.inherit(table.slots) * held[..., None, None]
    entries, in_use, overflow = parent.new_zeros(inherited.shape[:3]), [], live.new_zeros(len(live))
    for pool, (space, offer) in enumerate(zip(spaces, offers, strict=True)):
        paths = in_window(space, inherited[:, :, pool], length)
        if offer is None:
            found = allocate(space, paths, live & (paths.gather(2, end)[..., 0] == SCRATCH))
            entries[..., pool] = found.slot
        else:
            entries[..., pool] = offer.where(live & ~lineage.along(offer < 0).any(2), SCRATCH)
            found = allocate(space, paths, entries[..., pool] != SCRATCH)
        in_use.append(found.in_use)
        overflow |= found.overflow

    added = (lineage.along(entries) * held[..., None, None]).transpose(2, 3)
    slots = inherited.scatter_add_(3, places[:, :, None].expand_as(added), added)
    sliding = [pool for pool, space in enumerate(spaces) if space.window]
    for pool in sliding:
        slots[:, :, pool] = in_window(spaces[pool], slots[:, :, pool], length)
    shortest = [length.where(held, 2**31).amin(1)] if sliding else []

    node = table_index.first_node[:, None] + column
    parent_node = take(torch.cat([table.node, node], 1), parent.clamp(0, width + len(column) - 1))
    source = torch.full_like(parent, -1)
    if chain > 1:
        above = take(live.cumsum(1) * live - 1, (parent - width).clamp(0, len(column) - 1))
        source = above.where(live & (parent >= width), -1)

    order = status.argsort(dim=1, stable=True)[:, :width]
    score = branches.score.where(held, -math.inf)
    grown = RowTable(tokens, slots, end[..., 0], status, score, node, column.expand_as(node), source)
    table_index.table.write(table_index.rows, RowTable(*(take(values, order) for values in grown)))

    statuses = torch.arange(Status.DROPPED, device=status.device)
    live_rows, parked_rows, just_finished = (status[..., None] == statuses).sum(1).unbind(1)
    finished = table_index.finished[table_index.rows[:, 0]] = rows.finished + just_finished
    too_many = (live_rows + finished if bounds.shrinks else live_rows) > bounds.rows
    unsound = _unsound(rows, branches)
    too_many |= parked_rows > bounds.parked
    return order, _record(
        branches,
        torch.stack([live_rows, finished, *in_use, *shortest], 1),
        torch.stack([unsound, *flaws.unbind(1), too_many, overflow, torch.zeros_like(unsound)], 1),
        torch.stack([parent_node, token, status], 2),
        torch.stack([branches.score, logits.logprob(parent, token)], 2),
    )


def _unsound(rows: Rows, branches: Branches) -> Tensor:
    """[requests]: whether a row that counts has no distribution. A guess counts only once a branch builds on it."""
    scored = context_of(rows).bounds.rows
    broken = rows.live[:, :scored] & ~context_of(rows).logits.normaliser.isfinite()
    if not context_of(rows).bounds._guesses:
        return broken.any(1)
    place = branches.parent.clamp(0, scored - 1)
    built_on = take(broken, place) & (place == branches.parent) & ~branches.score.isneginf()
    return (broken & context_of(rows).settled[:, :scored]).any(1) | built_on.any(1)


def _record(branches: Branches, counts: Tensor, faults: Tensor, links: Tensor, values: Tensor) -> StepOutput:
    return StepOutput(counts, faults, links, values, None, None, branches.extras, branches.notes, {}, {}, {})


def _judge(rows: Rows, branches: Branches, length: Tensor, lineage: Lineage) -> tuple[Tensor, Tensor]:
    """Each branch's status, and [requests, 5]: whether any has each of the faults from SCORE to LENGTH."""
    parent, token, width, chain = branches.parent, branches.token, rows.width, context_of(rows).bounds.chain
    wanted = ~branches.score.isneginf()
    status = torch.where(
        branches.finished, Status.FINISHED, Status.LIVE if branches.parked is None else branches.parked * 1
    )

    parents = context_of(rows).table.status
    if chain > 1:
        parents = torch.cat([parents, status.where(wanted, Status.DROPPED)], 1)
    place = parent.clamp(0, parents.shape[1] - 1)
    parent_status = take(parents, place)
    orphan = (place != parent) | (parent_status > (token == KEEP))  # a live parent will do, and for KEEP a parked one
    tangled = torch.zeros_like(wanted)
    if chain > 1:
        hops = lineage.along(torch.ones_like(parent)).sum(2)
        above = (place - width).clamp(min=0)
        sound = (above < torch.arange(parent.shape[1], device=parent.device)) & (take(hops, above) < chain)
        tangled = (parent >= width) & ~(sound & (token != KEEP) & (status == Status.LIVE))

    stray = token != token.clamp(KEEP, rows.vocab - 1)
    too_long = length > rows.max_new_tokens[:, None]
    flaws = torch.stack([branches.score.isnan(), stray, orphan, tangled, too_long], 2) & wanted[..., None]
    return status.where(wanted & ~flaws.any(2), Status.DROPPED), flaws.any(1)


def _at_least(branches: Branches, count: int) -> Branches:
    """Pad with dropped branches, so that there is one for every row."""
    missing = count - branches.parent.shape[1]
    if missing <= 0:
        return branches

    def padded(values: Tensor, fill: float = 0) -> Tensor:
        return pad(values, (0, 0) * (values.ndim - 2) + (0, missing), value=fill)

    return Branches(
        padded(branches.parent),
        padded(branches.token),
        padded(branches.score, -math.inf),
        padded(branches.finished),
        parked=None if branches.parked is None else padded(branches.parked),
        row_state={name: padded(values) for name, values in branches.row_state.items()},
        extras={name: padded(values) for name, values in branches.extras.items()},
        notes={name: padded(values) for name, values in branches.notes.items()},
    )
