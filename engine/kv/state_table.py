"""The recurrent states that a prompt holds."""

from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor

from decodelab.engine.kv.block_hash import Prefix
from decodelab.engine.kv.pool import StatePool
from decodelab.kernels.layout import SCRATCH


class StateTable:
    """Slots by position, which is the number of tokens that a state has seen.

    Rows go on from the state at the prompt's `end`. A state at the end of a block is a **checkpoint**: it enters the
    prefix cache under that block's hash, and a later prompt can go on from there.
    """

    def __init__(self, pool: StatePool, prefix: Prefix) -> None:
        self.pool, self.prefix = pool, prefix
        self.length = len(prefix.tokens) + (prefix.last is not None)
        self.held: dict[int, int] = {}

    @property
    def end(self) -> int:
        """For an empty prompt that is SCRATCH, which holds the empty state."""
        return self.held.get(self.length, SCRATCH)

    def blocks(self) -> list[int]:
        return list(self.held.values())

    def cached(self, position: int) -> int:
        """The slot of the checkpoint at that position, or SCRATCH."""
        return self.pool.blocks.by_hash.get(self._hash_at(position), SCRATCH)

    def latest_checkpoint(self, most: int) -> tuple[int, int]:
        """Its position, up to `most`, and its slot. The empty state at 0 is always there."""
        size = self.prefix.block_size
        positions = range(most - most % size, 0, -size)
        return next(((position, slot) for position in positions if (slot := self.cached(position))), (0, SCRATCH))

    def adopt(self, position: int, slot: int) -> None:
        """Hold a state of the prefix cache."""
        if slot != SCRATCH and position not in self.held:
            self.pool.blocks.share([slot])
            self.held[position] = slot

    def reserve(self, start: int, checkpoints: Iterable[int] = ()) -> None:
        """Take slots for a computation from `start` on: one for its end and, given room, for the new `checkpoints`."""
        if start < self.length and self.length not in self.held:
            self.held[self.length] = self.pool.blocks.take()
        for position in checkpoints:
            is_new = position not in self.held and self._hash_at(position) and not self.cached(position)
            if position > start and is_new and self.pool.blocks.available:
                self.held[position] = self.pool.blocks.take()

    def extend(self, start: int, stop: int) -> tuple[int, np.ndarray]:
        """The slot that the tokens from `start` to `stop` go on from, and their targets.

        Those must be written before anyone reads them. Between two passes, the state waits in the slot of the end.
        """
        targets = np.zeros(stop - start, np.int64)
        targets[-1] = self.end
        for position, slot in self.held.items():
            if start < position <= stop:
                targets[position - start - 1] = slot
                self._publish(position)
        return self.held.get(start, self.end if start else SCRATCH), targets

    def store(self, position: int, states: Sequence[Tensor]) -> None:
        """Add a checkpoint that was computed elsewhere."""
        slot = self.held[position] = self.pool.blocks.take()
        for own, state in zip(self.pool.states, states, strict=True):
            own[slot] = state
        self._publish(position)

    def release_checkpoints(self) -> None:
        """Leave all but its end to the prefix cache. The pass that ends it has been launched."""
        self.pool.blocks.release([self.held.pop(position) for position in sorted(self.held.keys() - {self.length})])

    def _publish(self, position: int) -> None:
        if block_hash := self._hash_at(position):
            self.pool.blocks.publish(self.held[position], block_hash, self.prefix)

    def _hash_at(self, position: int) -> bytes | None:
        blocks, rest = divmod(position, self.prefix.block_size)
        return self.prefix.hashes[blocks - 1] if not rest and 0 < blocks <= len(self.prefix.hashes) else None
