"""Who holds which block of one pool, and which prefix each block holds. No tensors here."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np


class BlockAllocator:
    """Blocks 1 to `size`; block 0 is scratch.

    A block is held, idle or free. An idle one is in the prefix cache with no holder, and is taken when none is free.
    The prefix cache is a table of hashes, each of a whole prefix, so it needs no tree of pointers.
    """

    def __init__(self) -> None:
        self.size = self.peak = 0
        self.kept_tokens = 0  # on the paths that programs may still go on from
        self.repair(())

    def repair(self, held: Iterable[int]) -> None:
        """Forget everything but these references, whatever state an interrupt has left."""
        self._holders = dict(Counter(held))
        self._free = [block for block in range(self.size, 0, -1) if block not in self._holders]
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._hash_of: dict[int, Hashable] = {}
        self.by_hash: dict[Hashable, int] = {}
        # Of each cached block: a `Prefix` that passes through it, or the `Generated` tokens that lie in it.
        self.contents: dict[int, Any] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    def count_held(self, blocks: Iterable[int]) -> int:
        return sum(map(self._holders.__contains__, blocks))

    def hash_of(self, block: int) -> Hashable | None:
        return self._hash_of.get(block)

    @property
    def last_held(self) -> int:
        return max(self._holders, default=0)

    def resize(self, size: int) -> None:
        """The blocks that it loses must be free."""
        self._free = [*range(size, self.size, -1), *(block for block in self._free if block <= size)]
        self.size = size

    def take(self) -> int:
        if not self._free:
            self._evict(next(iter(self._idle)))
        self._holders[block := self._free.pop()] = 1
        self.peak = max(self.peak, len(self._holders))
        return block

    def share(self, blocks: Iterable[int]) -> None:
        """One more reference to each of these cached blocks."""
        holders, idle = self._holders, self._idle
        for block in blocks:
            if block in holders:
                holders[block] += 1
            else:
                holders[block] = 1
                del idle[block]
        self.peak = max(self.peak, len(holders))

    def publish(self, block: int, block_hash: Hashable, contents: object) -> None:
        """Put a held block into the prefix cache, unless it is there already or another has its hash."""
        if block not in self._hash_of and self.by_hash.setdefault(block_hash, block) == block:
            self._hash_of[block], self.contents[block] = block_hash, contents

    def release(self, blocks: Iterable[int]) -> None:
        """They will be evicted in this order."""
        holders = self._holders
        for block in blocks:
            if (others := holders.pop(block) - 1) > 0:
                holders[block] = others
            elif block in self._hash_of:
                self._idle[block] = None
            else:
                self._free.append(block)

    def demote(self, keys: Iterable[Hashable]) -> None:
        """The idle blocks with these hashes will be evicted first."""
        for block in map(self.by_hash.get, keys):
            if block is not None and block in self._idle:
                self._idle.move_to_end(block, last=False)

    def reset_prefix_cache(self) -> None:
        """Empty the prefix cache. Held blocks stay with their holders."""
        self._free.extend(self._idle)
        self._idle, self._hash_of, self.by_hash, self.contents = OrderedDict(), {}, {}, {}

    def check(self, held: Iterable[int]) -> None:
        """Raise unless the references are `held`, every block is in exactly one place, and the hashes agree."""
        if self._holders != Counter(held):
            raise AssertionError("the references do not add up")
        if sorted([*self._holders, *self._idle, *self._free]) != list(range(1, self.size + 1)):
            raise AssertionError("a block is lost or held twice")
        if (
            self.by_hash != {block_hash: block for block, block_hash in self._hash_of.items()}
            or self.contents.keys() != self._hash_of.keys()
        ):
            raise AssertionError("a block and its key disagree")
        if not self._idle.keys() <= self._hash_of.keys() or not self._hash_of.keys().isdisjoint(self._free):
            raise AssertionError("an idle block has no key, or a free one has")

    def _evict(self, block: int) -> None:
        del self._idle[block], self.by_hash[self._hash_of.pop(block)], self.contents[block]
        self._free.append(block)


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


def slots_of(blocks: np.ndarray, block_size: int) -> np.ndarray:
    return (blocks[:, None] * block_size + np.arange(block_size)).ravel()
