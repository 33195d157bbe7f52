"""Nodes that a strategy tries out inside a step, and a companion model's scores for them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from decodelab.engine.base.staging import Tensors
from decodelab.engine.inputs.bounds import Bounds
from decodelab.engine.runner.runner import Batch, Runner, tiles_for
from decodelab.engine.state.logits import Logits
from decodelab.kernels.layout import SCRATCH
from decodelab.kernels.row_table import RowTable, Status, take
from decodelab.kernels.slots import Space

SCORED, CAUGHT_UP = range(2)  # the last axis of `Lookahead.work`


class _Nodes(NamedTuple):
    parent: Tensor  # [requests, n], numbered as in `Branches`
    token: Tensor
    slots: Tensor  # [requests, n, pools]


@dataclass
class CompanionStep:
    """A companion in one step. Its slots stand in the row table too, and are SCRATCH for tokens it has not seen."""

    runner: Runner
    plan: Tensors
    pools: slice  # of the row table
    spaces: Sequence[Space]
    made: list[_Nodes] = field(default_factory=list)
    # For each of `made`, [requests, n, 2]: the lengths of the nodes that it scored and of the parents that it lacked.
    work: list[Tensor] = field(default_factory=list)
    logits: Logits | None = None  # for the step's own rows, once they are asked for

    def offers(self, parent: Tensor, token: Tensor) -> Tensor:
        """[requests, branches, pools]: the slots of each branch's node, or -1 where the branch is not that node."""
        count = parent.shape[1]
        if not self.made:
            return parent.new_zeros((*parent.shape, len(self.spaces)))
        made = _Nodes(*(torch.cat(parts, 1)[:, :count] for parts in zip(*self.made, strict=True)))
        made = _Nodes(*(pad(part, (0, 0) * (part.ndim - 2) + (0, count - part.shape[1])) for part in made))
        differs = (made.parent != parent) | (made.token != token)
        return made.slots.masked_fill(differs[..., None], -1)


class Lookahead:
    def __init__(
        self, table: RowTable, companions: Mapping[str, CompanionStep], bounds: Bounds, limit: Tensor, vocab: int
    ) -> None:
        """`table` has the step's rows, and `limit` [requests] is max_new_tokens."""
        self.companions, self._table, self._limit, self._vocab = companions, table, limit, vocab
        self._most = bounds.rows  # nodes that a companion scores
        self._room = bounds.chain  # the table has room for so many more tokens on each path
        # Each [requests]: whether a companion was asked about a path that it lacks.
        self.missed_tokens: list[Tensor] = []
        self.overflow: list[Tensor] = []

    def named(self, name: str) -> CompanionStep:
        if name not in self.companions:
            raise ValueError(f"a step names the companion {name!r}, and the strategy has {list(self.companions)}")
        return self.companions[name]

    def work(self, branches: int) -> Tensor:
        """[requests, branches, companions, 2]: each companion's `work` in this step, with -1 for none."""
        found = self._limit.new_full((len(self._limit), branches, len(self.companions), 2), -1, dtype=torch.int64)
        for place, companion in enumerate(self.companions.values()):
            if companion.work:
                own = torch.cat(companion.work, 1) if len(companion.work) > 1 else companion.work[0]
                found[:, : own.shape[1], place] = own
        return found

    def extend(
        self, origin: RowTable, first: int, parent: Tensor, token: Tensor, wanted: Tensor, name: str | None
    ) -> tuple[RowTable, int, Tensor | None]:
        """New nodes on the rows of `origin`, which are numbered from `first`.

        Returns their table [requests, n], the first one's number, and the companion's logits [requests * n, vocab].
        """
        parent = parent.clamp(0, origin.status.shape[1] - 1)
        before = RowTable(*(take(column, parent) for column in origin))
        self._room -= 1
        if self._room < 0 and origin is not self._table:
            before = before._replace(tokens=pad(before.tokens, (0, 1)), slots=pad(before.slots, (0, 1)))
        live = wanted & (before.status == Status.LIVE) & (token < self._vocab)
        live &= (token < 0) | (before.length < self._limit[:, None])
        grows = live & (token >= 0)
        length = before.length + grows
        nodes = before._replace(
            tokens=before.tokens.scatter_add(2, length[..., None], (token * grows)[..., None]),
            length=length,
            status=torch.where(live, Status.LIVE, Status.DROPPED),
            score=before.score.where(live, -math.inf),
            source=torch.full_like(parent, -1),
        )
        if name is None:
            return nodes, -1, None
        companion = self.named(name)
        number = sum(made.parent.shape[1] for made in companion.made)
        if first < 0 or number + parent.shape[1] > self._most:
            raise ValueError("a companion scores at most Bounds.rows nodes in a step, on rows or on its own nodes")

        parts, caught_up = [], torch.zeros_like(live)
        if origin is self._table:
            caught_up = grows & self._catch_up(companion, parent, live)
            before = before._replace(slots=take(origin.slots, parent))
            parts.append((before, caught_up))
        slots = self._allocate(companion, grows)
        nodes = nodes._replace(slots=before.slots.clone())
        end = length[..., None, None].expand(*slots.shape, 1)
        nodes.slots[:, :, companion.pools].scatter_add_(3, end, slots[..., None])
        companion.made.append(_Nodes(first + parent, token, slots))
        companion.work.append(torch.stack([length.where(live, -1), before.length.where(caught_up, -1)], 2))
        logits = _score(companion, [*parts, (nodes, live)])
        fitted = logits[:, : self._vocab].contiguous()
        if fitted.shape[1] < self._vocab:
            fitted = pad(fitted, (0, self._vocab - fitted.shape[1]), value=-math.inf)
        return nodes, self._table.status.shape[1] + number, fitted

    def _catch_up(self, companion: CompanionStep, parent: Tensor, live: Tensor) -> Tensor:
        """Give the parents' last tokens slots where they have none. Returns where that was so."""
        table, end = self._table, self._table.length[..., None]
        if not companion.spaces:
            return torch.zeros_like(live)
        asked = torch.zeros_like(table.length).scatter_add_(1, parent, live.long()) > 0
        paths = table.slots[:, :, companion.pools]
        lacking = asked & (paths[:, :, 0].gather(2, end)[..., 0] == SCRATCH)
        if companion.spaces[0].window != 1:
            unseen = (paths[:, :, 0].gather(2, (end - 1).clamp(min=0)) == SCRATCH) & (end > 0)
            self.missed_tokens.append((asked & unseen[..., 0]).any(1))
        slots = self._allocate(companion, lacking)
        paths.scatter_add_(3, end[..., None].expand(*slots.shape, 1), slots[..., None])
        return lacking.gather(1, parent)

    def _allocate(self, companion: CompanionStep, needs_slot: Tensor) -> Tensor:
        """[requests, n, pools]."""
        slots, allocate = [], companion.runner.model.backend.allocate
        for pool, space in enumerate(companion.spaces):
            held = self._table.slots[:, :, companion.pools.start + pool].flatten(1)
            found = allocate(space, torch.cat([held, *(m.slots[..., pool] for m in companion.made)], 1), needs_slot)
            slots.append(found.slot)
            self.overflow.append(found.overflow)
        return torch.stack(slots, 2) if slots else needs_slot.new_zeros((*needs_slot.shape, 0), dtype=torch.int64)


def _score(companion: CompanionStep, parts: Sequence[tuple[RowTable, Tensor]]) -> Tensor:
    """One pass over the rows of `parts`, each a table and which of its rows count. Returns the last part's logits."""
    runner, (requests, count), device = companion.runner, parts[-1][1].shape, parts[-1][1].device
    columns = [(table.tokens, table.slots[:, :, companion.pools], table.length, live) for table, live in parts]
    tokens, slots, length, live = (
        (torch.cat(column, 1) if len(parts) > 1 else column[0]).flatten(0, 1) for column in zip(*columns, strict=True)
    )
    each, tokens = count * len(parts), tokens.clamp(max=runner.model.vocab - 1)
    if "first" in companion.plan:  # a path starts with its prompt's last token
        tokens.view(requests, each, -1)[:, :, 0] = companion.plan["first"][:, None]
    row, tile_size = torch.arange(requests * each, device=device), runner.tile_size(each)
    keep = row.view(requests, each)[:, -count:].flatten()
    if runner.model.backend.static:
        first = row.view(requests, each)[:, ::tile_size].flatten()
        tiles = torch.stack([first, (each - first % each).clamp(max=tile_size), first // each], 1)
        batch = Batch(tokens, slots, length, live, row // each, tiles, tile_size)
        return runner.score(companion.plan, batch, keep if len(parts) > 1 else None)

    # The host may look, so it leaves out the rows that do not count, and the whole pass if none does.
    logits = torch.zeros((requests * count, runner.model.vocab), dtype=runner.model.dtype, device=device)
    if len(row := row[live]):
        tiles = torch.from_numpy(tiles_for(live.view(requests, each).sum(1).cpu().numpy(), tile_size)).to(device)
        batch = Batch(tokens[row], slots[row], length[row], live[row], row // each, tiles, tile_size)
        wanted, place_in_batch = live[keep], live.cumsum(0) - 1
        logits[wanted] = runner.score(companion.plan, batch, place_in_batch[keep[wanted]]).to(logits.dtype)
    return logits
