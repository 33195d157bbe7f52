"""From a step's branches to the next rows, in torch: in fixed shapes, and without moving a key."""

import math
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from decodelab.kernels.layout import SCRATCH
from decodelab.kernels.row_table import Lineage, RowTable, Status, take
from decodelab.kernels.slots import Space, allocate, in_window

_KEEP = -1  # as a token: the parent row is carried over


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


class Choices(NamedTuple):
    """The branches of a step. Each is [requests, branches], with at least as many branches as rows."""

    parent: Tensor
    token: Tensor
    score: Tensor
    finished: Tensor
    parked: Tensor | None


class Scores(NamedTuple):
    logits: Tensor  # [lines, vocab]
    line: Tensor  # [requests, scored]: each row's
    normaliser: Tensor  # [requests, scored]


class Target(NamedTuple):
    """Where a step's requests stand in the engine's tables."""

    table: RowTable  # [capacity]
    finished: Tensor  # [capacity]: each request's count of finished branches, at its first row
    rows: Tensor  # [requests, width]
    first_node: Tensor  # [requests]: the node that the first branch becomes


class Rules(NamedTuple):
    """See `Bounds`."""

    limit: Tensor  # [requests]: max_new_tokens
    shrinks: bool
    guesses: bool
    chain: int


class Forked(NamedTuple):
    # [requests, 4 + pools]: the live rows, the branches finished so far, the length of the shortest row that is held,
    # that of the longest row, and the slots in use in each pool
    counts: Tensor
    faults: Tensor  # [requests, len(Fault)]
    links: Tensor  # [requests, branches, 3 + pools]: the parent's node, the token, the status, and any slots it got
    values: Tensor  # [requests, branches, 2]: the score, and the token's log-probability
    order: Tensor  # [requests, width]: which branch each row is


def fork(
    choices: Choices,
    old: RowTable,
    scores: Scores,
    target: Target,
    pools: Sequence[tuple[Space, Tensor | None]],
    rules: Rules,
) -> Forked:
    """Write the rows that `choices` make of `old` [requests, width] to their `target`.

    A live branch gets the lowest slot that no path reaches. A companion's pool comes with the slots [requests,
    branches] that it offers instead, which are -1 where it has scored another node.
    """
    parent, token, width, scored = choices.parent, choices.token, old.status.shape[1], scores.line.shape[1]
    column = torch.arange(parent.shape[1], device=parent.device)

    grows, lineage = token != _KEEP, Lineage(parent, width, rules.chain)
    length = lineage.inherit(old.length) + lineage.along(grows).sum(2)
    status, flaws = _judge(choices, old, length, lineage, scores.logits.shape[1], rules)
    live, held, exists = status == Status.LIVE, status <= Status.PARKED, status != Status.DROPPED
    grows &= exists
    shortest, longest = length.where(held, 2**31).amin(1), (length * exists).amax(1)

    # Paths are zero past their end, so adding an entry appends it, and adding zero changes nothing.
    end = length.minimum(longest[:, None].clamp(max=old.tokens.shape[2] - 1))[..., None]
    places = lineage.along(end[..., 0])
    tokens = lineage.inherit(old.tokens).scatter_add_(2, places, lineage.along(token * grows))

    inherited = lineage.inherit(old.slots) * held[..., None, None]
    entries, in_use, overflow = parent.new_zeros(inherited.shape[:3]), [], live.new_zeros(len(live))
    for pool, (space, offer) in enumerate(pools):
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
    for pool, (space, _) in enumerate(pools):
        if space.window:
            slots[:, :, pool] = in_window(space, slots[:, :, pool], length)

    node = target.first_node[:, None] + column
    parent_node = take(torch.cat([old.node, node], 1), parent.clamp(0, width + len(column) - 1))
    source = torch.full_like(parent, -1)
    if rules.chain > 1:
        above = take(live.cumsum(1) * live - 1, (parent - width).clamp(0, len(column) - 1))
        source = above.where(live & (parent >= width), -1)

    order = status.argsort(dim=1, stable=True)[:, :width]
    score = choices.score.where(held, -math.inf)
    grown = RowTable(tokens, slots, end[..., 0], status, score, node, column.expand_as(node), source)
    target.table.write(target.rows, RowTable(*(take(values, order) for values in grown)))

    statuses = torch.arange(Status.DROPPED, device=status.device)
    live_rows, parked_rows, just_finished = (status[..., None] == statuses).sum(1).unbind(1)
    finished = target.finished[target.rows[:, 0]] = target.finished[target.rows[:, 0]] + just_finished
    too_many = ((live_rows + finished if rules.shrinks else live_rows) > scored) | (parked_rows > width - scored)
    unsound = _unsound(choices, old, scores.normaliser, rules.guesses)
    row = parent.clamp(0, scored - 1)
    logit = scores.logits[scores.line.gather(1, row), token.clamp(0, scores.logits.shape[1] - 1)]
    return Forked(
        torch.stack([live_rows, finished, shortest, longest, *in_use], 1),
        torch.stack([unsound, *flaws.unbind(1), too_many, overflow, torch.zeros_like(unsound)], 1),
        torch.cat([torch.stack([parent_node, token, status], 2), entries], 2),
        torch.stack([choices.score, logit - scores.normaliser.gather(1, row)], 2),
        order,
    )


def _unsound(choices: Choices, old: RowTable, normaliser: Tensor, guesses: bool) -> Tensor:
    """[requests]: whether a row that counts has no distribution. A guess counts only once a branch builds on it."""
    scored = normaliser.shape[1]
    broken = (old.status[:, :scored] == Status.LIVE) & ~normaliser.isfinite()
    if not guesses:
        return broken.any(1)
    place = choices.parent.clamp(0, scored - 1)
    built_on = take(broken, place) & (place == choices.parent) & ~choices.score.isneginf()
    return (broken & (old.source[:, :scored] < 0)).any(1) | built_on.any(1)


def _judge(
    choices: Choices, old: RowTable, length: Tensor, lineage: Lineage, vocab: int, rules: Rules
) -> tuple[Tensor, Tensor]:
    """Each branch's status, and [requests, 5]: whether any has each of the faults from SCORE to LENGTH."""
    parent, token, width, chain = choices.parent, choices.token, old.status.shape[1], rules.chain
    wanted = ~choices.score.isneginf()
    status = torch.where(
        choices.finished, Status.FINISHED, Status.LIVE if choices.parked is None else choices.parked * 1
    )

    parents = old.status
    if chain > 1:
        parents = torch.cat([parents, status.where(wanted, Status.DROPPED)], 1)
    place = parent.clamp(0, parents.shape[1] - 1)
    parent_status = take(parents, place)
    orphan = (place != parent) | (parent_status > (token == _KEEP))  # a live parent will do, and for KEEP a parked one
    tangled = torch.zeros_like(wanted)
    if chain > 1:
        hops = lineage.along(torch.ones_like(parent)).sum(2)
        above = (place - width).clamp(min=0)
        sound = (above < torch.arange(parent.shape[1], device=parent.device)) & (take(hops, above) < chain)
        tangled = (parent >= width) & ~(sound & (token != _KEEP) & (status == Status.LIVE))

    stray = token != token.clamp(_KEEP, vocab - 1)
    too_long = length > rules.limit[:, None]
    flaws = torch.stack([choices.score.isnan(), stray, orphan, tangled, too_long], 2) & wanted[..., None]
    return status.where(wanted & ~flaws.any(2), Status.DROPPED), flaws.any(1)
