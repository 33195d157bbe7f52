"""Computing preempted jobs' trees again, from the tokens and embeddings that their rows still hold."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from decodelab.engine.kv.allocator import slots_of
from decodelab.engine.kv.block_table import SequenceBlocks, TailBlocks
from decodelab.engine.runner import paths
from decodelab.engine.runner.paths import Stretch
from decodelab.engine.runner.runner import PagedRunner, Runner
from decodelab.engine.scheduling.embedding_store import EmbeddingStore
from decodelab.engine.scheduling.job import Job
from decodelab.engine.scheduling.roster import IN_USE, Roster
from decodelab.kernels.row_table import RowTable, Status


class _NoRoom(Exception):
    """A sliding pool lacks the slots for some level of a tree."""


def recompute(
    roster: Roster, jobs: Sequence[Job], table: RowTable, store: EmbeddingStore | None, chunk_size: int
) -> None:
    """Their prompts are in the pools again, and they have tail blocks. Give their rows new slots, and fill them."""
    lines = np.array([job.line for job in jobs])
    table = table.narrow(len(roster.pools), roster.span(lines))
    index = torch.from_numpy(roster.rows(lines)).to(table.status.device)
    tokens, before, status = (column[index].cpu().numpy() for column in (table.tokens, table.slots, table.status))
    fed = store.paths[:, : tokens.shape[2]][index].cpu().numpy() if store else np.broadcast_to(0, tokens.shape)
    slots, planned = np.zeros_like(before), defaultdict[Runner, list[list[Stretch]]](list)
    for place, job in enumerate(jobs):
        request, held, first = job.request, int((status[place] <= Status.PARKED).sum()), 0
        for runner, prompt, tail in zip(request.runners, request.prompts, job.tails, strict=True):
            own = slice(first, first := first + len(tail.blocks))
            if not tail.blocks:
                continue
            # A row's last token may have had no slot: if it is parked, or a companion has not seen it.
            extent = ((before[place, :held, own.start] != 0) * np.arange(1, before.shape[3] + 1)).max(1)
            known = request.paths_for(runner, tokens[place, :held]), fed[place, :held]
            states = before[place, :held, own.stop - 1] != 0 if prompt.states else None
            try:
                rounds = list(
                    _rounds(prompt, tail, roster.windows[own], *known, extent, states, slots[place, :held, own])
                )
            except _NoRoom:
                request.fail("the pool is too small to compute the request again after a preemption")
                break
            planned[runner] += [[] for _ in rounds[len(planned[runner]) :]]
            for together, stretches in zip(planned[runner], rounds, strict=False):
                together.extend(stretches)
            if runner is request.runner:
                request.stats.recomputed_tokens += sum(one.stop - one.start for each in rounds for one in each)
    for runner, rounds in planned.items():
        assert isinstance(runner, PagedRunner)
        for stretches in rounds:
            paths.compute(runner, stretches, chunk_size, roster.bounds._guesses, store.vectors if store else None)
    table.slots[index] = torch.from_numpy(slots).to(index.device)
    roster["counts"][lines, IN_USE] = slots_in_use(slots)


def slots_in_use(slots: np.ndarray) -> np.ndarray:
    """[jobs, pools], from `slots` [jobs, rows, pools, span]."""
    ordered = np.sort(slots.transpose(0, 2, 1, 3).reshape(*slots.shape[::2], slots.shape[1] * slots.shape[3]))
    return np.count_nonzero(np.diff(ordered, prepend=0), axis=2)


def free_slots(tail: TailBlocks, slots: np.ndarray) -> list[np.ndarray]:
    """In each pool, those of `tail` that are not among `slots` [rows, pools, span]."""
    pools = zip(tail.cache.tails, tail.blocks, strict=True)
    owned = [slots_of(np.array(blocks), pool.block_size) for pool, blocks in pools]
    return [own[~np.isin(own, slots[:, pool])] for pool, own in enumerate(owned)]


def _rounds(
    prompt: SequenceBlocks,
    tail: TailBlocks,
    windows: Sequence[int | None],
    tokens: np.ndarray,
    lines: np.ndarray,
    extent: np.ndarray,
    states: np.ndarray | None,
    slots: np.ndarray,
) -> Iterator[list[Stretch]]:
    """Plan the first `extent` [rows] tokens of each path, each distinct node once, and note them in `slots`.

    A round takes as many levels of the tree as there are free slots for. A sliding pool then has room for the next.
    Equal tokens are distinct nodes if their embeddings lie in different `lines`.

    A model with recurrent layers has no such pool. `states` [rows, span] marks the nodes whose states its rows keep.
    A path then goes on from the latest state that it shares, even if it must compute some shared nodes again.
    """
    depth, row = np.arange(extent.max()), np.arange(len(tokens))[:, None]
    wanted = depth < extent[:, None]
    owner = _owners(np.where(wanted, tokens[:, : len(depth)] | lines[:, : len(depth)] << 32, -1))
    new = wanted & (owner == row)
    before = np.append(0, new.sum(0).cumsum())  # the nodes above each level
    start = 0
    while start < len(depth):
        free = free_slots(tail, slots)
        keys = free[: len(prompt.tails)]
        stop = int(before.searchsorted(before[start] + min(map(len, keys), default=before[-1]), "right")) - 1
        if stop == start or (states is not None and stop < len(depth)):
            raise _NoRoom
        levels, made = slice(start, stop), new[:, start:stop]
        for pool, spare in enumerate(keys):
            own = slots[:, pool, levels]
            own[made] = spare[: made.sum()]
            own[:] = np.take_along_axis(own, owner[:, levels], 0) * wanted[:, levels]
        ends = np.minimum(extent, stop)
        firsts = ends - made.sum(1)
        if states is not None:
            slots[:, -1, levels] = _state_slots(states[:, levels], owner, new, free[-1]) * wanted
            firsts = ((slots[:, -1, levels] != 0) * (depth < firsts[:, None]) * (depth + 1)).max(1)
        yield [
            Stretch(prompt, tokens[row], slots[row, :, :stop].copy(), firsts.item(row), ends.item(row), lines[row])
            for row in np.flatnonzero(made.any(1)).tolist()
        ]
        if states is not None:
            slots[:, -1] *= states
        for pool, window in enumerate(windows[: len(keys)]):
            if window:
                slots[:, pool, : len(depth)] *= depth >= ends[:, None] - window
        start = stop


def _state_slots(kept: np.ndarray, owner: np.ndarray, new: np.ndarray, free: np.ndarray) -> np.ndarray:
    """[rows, depth]: a slot for each node that some row has `kept` and, given room, for those at which paths part."""
    parting = np.pad(new[:, 1:] & ~new[:, :-1], ((0, 0), (0, 1)))
    node = owner + len(owner) * np.arange(owner.shape[1])  # numbered level by level
    needed = np.unique(node[kept])
    if len(needed) > len(free):
        raise _NoRoom
    chosen = np.append(needed, np.setdiff1d(node[parting], needed))[: len(free)]
    slots = np.zeros(owner.size, np.int64)
    slots[chosen] = free[: len(chosen)]
    return slots[node]


def _owners(tokens: np.ndarray) -> np.ndarray:
    """[rows, depth]: for each node, the first row whose path goes through it."""
    owner = np.repeat(np.arange(len(tokens))[:, None], tokens.shape[1], 1)
    for row in range(1, len(tokens) if tokens.size else 0):
        common = np.logical_and.accumulate(tokens[:row] == tokens[row], 1).sum(1)
        owner[row, : common.max()] = owner[common.argmax(), : common.max()]
    return owner
