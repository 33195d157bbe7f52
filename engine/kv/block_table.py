"""The blocks that one sequence holds in each pool of a cache."""

from collections.abc import Sequence

import numpy as np

from decodelab.engine.kv.allocator import blocks_for
from decodelab.engine.kv.block_hash import Prefix
from decodelab.engine.kv.pool import Cache, Pool
from decodelab.kernels.layout import SCRATCH


class Lease:
    """In one pool: the prompt's blocks from `first` to `stop`, which others may share, and tail blocks of its own."""

    def __init__(self, pool: Pool, prefix: Prefix) -> None:
        self.pool, self.prefix = pool, prefix
        self.length = len(prefix.source if pool.is_source else prefix.tokens)
        self.keys = prefix.source_keys if pool.is_source else prefix.keys
        self.prompt = np.zeros(blocks_for(self.length, pool.block_size), np.int64)
        self.tail = np.zeros(0, np.int64)
        self.first = self.stop = 0
        self._borrowed = np.zeros(len(self.prompt), bool)

    def blocks(self) -> list[int]:
        return self.prompt[self.first : self.stop].tolist() + self.tail.tolist()

    def found(self, first: int, stop: int) -> list[int | None]:
        """These of its blocks, as far as the tree has them."""
        return list(map(self.pool.blocks.tree.get, self.keys[first:stop]))

    def adopt(self, first: int, stop: int) -> None:
        """Start with these blocks of the tree."""
        blocks = list(map(self.pool.blocks.tree.__getitem__, self.keys[first:stop]))
        self.pool.blocks.share(blocks)
        self.prompt[first:stop], self.first, self.stop = blocks, first, stop

    def extend(self, start: int, stop: int, reuse: bool) -> np.ndarray:
        """The slots for the tokens from `start` to `stop`, which must be written before anyone reads them.

        With `reuse`, a block that the tree has is taken as it is, and its tokens get SCRATCH. So a key has one block,
        and whoever holds a block holds its ancestors.
        """
        blocks, size = self.pool.blocks, self.pool.block_size
        for index in range(self.stop, blocks_for(stop, size)):
            if reuse and index < len(self.keys) and (block := blocks.tree.get(self.keys[index])):
                blocks.share([block])
                self._borrowed[index] = True
            else:
                block = blocks.take()
            self.prompt[index], self.stop = block, index + 1
        for index in range(start // size, len(self.keys) if stop == self.length else min(len(self.keys), stop // size)):
            blocks.publish(self.prompt.item(index), self.keys[index], self.prefix)
        place, offset = np.divmod(np.arange(start, stop), size)
        return np.where(self._borrowed[place], SCRATCH, self.prompt[place] * size + offset)

    def supply(self, count: int) -> bool:
        """Let it have `count` tail blocks, if the pool can."""
        if (missing := count - len(self.tail)) > self.pool.blocks.available:
            return False
        if missing > 0:
            self.tail = np.append(self.tail, [self.pool.blocks.take() for _ in range(missing)])
        return True

    def slide(self, position: int) -> None:
        """Let go of the prompt's blocks that no token from `position` on sees."""
        if (first := min(self.pool.first_needed(position), self.stop)) > self.first:
            gone, self.first = slice(self.first, first), first
            self.pool.blocks.release(self.prompt[gone].tolist())
            self.prompt[gone] = SCRATCH

    def drop_tail(self) -> None:
        tail, self.tail = self.tail, self.tail[:0]
        self.pool.blocks.release(tail[::-1].tolist())


class Claim:
    """Made with nothing held; `open` takes what the tree has of the prefix, and a prefill then extends it.

    A sliding pool keeps all that the tokens from position `keep_from` on see; by default, from the last full block's
    end, which is where a later request can go on.
    """

    def __init__(self, cache: Cache, prefix: Prefix, reuse: bool, keep_from: int | None = None) -> None:
        self.cache, self.prefix, self.reuse, length = cache, prefix, reuse, len(prefix.tokens)
        self.keep_from = length - length % cache.block_size if keep_from is None else keep_from
        self.leases = [Lease(pool, prefix) for pool in cache.pools]
        self.tails = self.leases[: len(cache.tails)]
        self.source = self.leases[-1] if len(self.leases) > len(self.tails) else None
        self.done = 0  # tokens computed or found

    def match(self) -> list[tuple[int, int]]:
        """For each lease, the first and the stop of the blocks that it can take from the tree.

        A sliding pool needs only the window behind the point from which the computation goes on.
        """
        size, count = self.cache.block_size, len(self.prefix.keys) * self.reuse
        for lease in self.tails:
            if lease.pool.window is None:
                count = [*lease.found(0, count), None].index(None)
            else:
                count = min(count, self.keep_from // size)
        while (gap := self._latest_gap(count)) is not None:
            count = gap
        spans = [(lease.pool.first_needed(count * size), count) for lease in self.tails]
        if self.source is not None:
            whole = len(self.source.keys) * self.reuse
            spans.append((0, whole if all(self.source.found(0, whole)) else 0))
        return spans

    def wanted(self, spans: Sequence[tuple[int, int]]) -> list[int]:
        """How many available blocks of each pool the prompt takes, at the least."""
        return [
            max(lease.pool.prompt_blocks(lease.length), len(lease.prompt) - lease.pool.first_needed(self.keep_from))
            - (0 if lease.pool.window else lease.pool.blocks.count_held(filter(None, lease.found(*span))))
            for lease, span in zip(self.leases, spans, strict=True)
        ]

    def open(self, spans: Sequence[tuple[int, int]]) -> int:
        """Returns how many tokens need no computing."""
        self.cache.claims.add(self)
        for lease, span in zip(self.leases, spans, strict=True):
            lease.adopt(*span)
        self.done = spans[0][1] * self.cache.block_size if self.tails else len(self.prefix.tokens)
        return self.done * bool(self.tails) + (self.source.length if self.source and self.source.stop else 0)

    def close(self) -> None:
        """Leaves go before their parents, so they are evicted first."""
        if self in self.cache.claims:
            self.cache.claims.remove(self)
            for lease in self.leases:
                lease.pool.blocks.release(reversed(lease.blocks()))

    def _latest_gap(self, count: int) -> int | None:
        """A block that a sliding pool lacks in the window behind the first `count` blocks."""
        for lease in self.tails:
            if lease.pool.window is not None:
                for index in range(count - 1, lease.pool.first_needed(count * self.cache.block_size) - 1, -1):
                    if lease.keys[index] not in lease.pool.blocks.tree:
                        return index
        return None
