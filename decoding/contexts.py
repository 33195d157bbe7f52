"""For contrastive search: each request's earlier hidden states, laid out so that one product serves a whole batch."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from decodelab.engine.base.staging import upload

_BLOCK = 64  # states


@dataclass(eq=False)
class Context:
    """One request's. `states` [at least size, hidden] may be part of the blocks of its latest `batch`."""

    states: Tensor | None = None
    size: int = 0
    batch: "Contexts | None" = None


class Contexts:
    """The contexts of the requests that step together, in blocks, so that a long one makes no other cost more."""

    def __init__(self, members: Sequence[Context]) -> None:
        own = [one.states[: one.size] for one in members if one.states is not None]
        sizes = np.array([one.size for one in members])
        counts = -(-sizes // _BLOCK) + 1  # of blocks, with room for a block's worth of steps
        starts = (counts.cumsum() - counts) * _BLOCK
        owner = np.arange(len(members)).repeat(counts)
        plan = upload({"owner": owner, "end": starts + sizes}, own[0].device)
        self._owner, self._end, self._room = plan["owner"], plan["end"], _BLOCK
        self._place = torch.arange(len(owner) * _BLOCK, device=own[0].device).view(-1, 1, _BLOCK)

        zeros = own[0].new_zeros(2 * _BLOCK, own[0].shape[1])
        spare = [zeros[:size] for size in (counts * _BLOCK - sizes).tolist()]
        self._states = torch.cat([part for pair in zip(own, spare, strict=True) for part in pair])
        self._members = [weakref.ref(one) for one in members]  # a cycle would outlive the requests
        for batch in {one.batch for one in members if one.batch}:
            batch._release(but=members)
        for one, states in zip(members, self._states.split((counts * _BLOCK).tolist()), strict=True):
            one.states, one.batch = states, self

    @classmethod
    def of(cls, members: list[Context]) -> "Contexts":
        """The batch of the step before, if it has the same members and room for one more state each."""
        batch = members[0].batch
        return batch if batch and batch._room and [one() for one in batch._members] == members else cls(members)

    def largest_cosine(self, states: Tensor) -> Tensor:
        """[requests, n]: between each of the unit vectors `states` [requests, n, hidden] and its request's context."""
        blocks = self._states.view(len(self._owner), _BLOCK, -1)
        cosines = states[self._owner] @ blocks.mT  # [blocks, n, _BLOCK]
        largest = cosines.masked_fill_(self._place >= self._end[self._owner, None, None], -1).amax(2)
        owner = self._owner[:, None].expand_as(largest)
        return largest.new_full(states.shape[:2], -1).scatter_reduce_(0, owner, largest, "amax")

    def append(self, states: Tensor) -> None:
        """One unit vector for each request, as [requests, hidden]."""
        self._states.index_copy_(0, self._end, states)
        self._end, self._room = self._end + 1, self._room - 1
        for one in self._living():
            one.size += 1

    def _release(self, but: Sequence[Context]) -> None:
        """Those that stay behind get copies, so that they do not keep all the blocks alive."""
        for one in set(self._living()).difference(but):
            one.states, one.batch = None if one.states is None else one.states[: one.size].clone(), None

    def _living(self) -> list[Context]:
        return [one for reference in self._members if (one := reference()) is not None]
