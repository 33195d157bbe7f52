"""The blocks that a prompt or a job holds in each pool of a cache."""

from collections.abc import Sequence

import numpy as np

from decodelab.engine.kv.allocator import blocks_for, slots_of
from decodelab.engine.kv.block_hash import Prefix
from decodelab.engine.kv.pool import KeyPool, KVCache
from decodelab.engine.kv.state_table import StateTable
from decodelab.kernels.layout import SCRATCH


class BlockTable:
    """In one pool: the prompt's blocks from `first` to `stop`, which others may share."""

    def __init__(self, pool: KeyPool, prefix: Prefix) -> None:
        self.pool, self.prefix = pool, prefix
        self.length = len(prefix.source if pool.is_source else prefix.tokens)
        self.hashes = prefix.source_hashes if pool.is_source else prefix.hashes
        self.stored = self.length + (prefix.last is not None and not pool.is_source)  # the tokens that have slots here
        self.prompt = np.zeros(blocks_for(self.stored, pool.block_size), np.int64)
        self.first = self.stop = 0
        self._borrowed = np.zeros(len(self.prompt), bool)

    def blocks(self) -> list[int]:
        return self.prompt[self.first : self.stop].tolist()

    def found(self, first: int, stop: int) -> list[int | None]:
        """These of its blocks, as far as the prefix cache has them."""
        return list(map(self.pool.blocks.by_hash.get, self.hashes[first:stop]))

    def adopt(self, first: int, stop: int) -> None:
        """Start with these cached blocks."""
        blocks = list(map(self.pool.blocks.by_hash.__getitem__, self.hashes[first:stop]))
        self.pool.blocks.share(blocks)
        self.prompt[first:stop], self.first, self.stop = blocks, first, stop

    def extend(self, start: int, stop: int, reuse: bool) -> np.ndarray:
        """The slots for the tokens from `start` to `stop`, which must be written before anyone reads them.

        With `reuse`, a cached block is taken as it is, and its tokens get SCRATCH. So a hash has one block,
        and whoever holds a block holds its ancestors.
        """
        blocks, size = self.pool.blocks, self.pool.block_size
        for index in range(self.stop, blocks_for(stop, size)):
            if reuse and index < len(self.hashes) and (block := blocks.by_hash.get(self.hashes[index])):
                blocks.share([block])
                self._borrowed[index] = True
            else:
                block = blocks.take()
            self.prompt[index], self.stop = block, index + 1
        complete = len(self.hashes) if stop == self.length else min(len(self.hashes), stop // size)
        for index in range(start // size, complete):
            blocks.publish(self.prompt.item(index), self.hashes[index], self.prefix)
        place, offset = np.divmod(np.arange(start, stop), size)
        return np.where(self._borrowed[place], SCRATCH, self.prompt[place] * size + offset)

    def slots(self) -> np.ndarray:
        """Those of its tokens. Where it holds no block, they lie in the scratch block."""
        return slots_of(self.prompt, self.pool.block_size)[: self.stored]

    def slide(self, position: int) -> None:
        """Let go of the prompt's blocks that no token from `position` on sees."""
        if (first := min(self.pool.first_needed(position), self.stop)) > self.first:
            gone, self.first = slice(self.first, first), first
            self.pool.blocks.release(self.prompt[gone].tolist())
            self.prompt[gone] = SCRATCH

    def skip_to(self, position: int) -> None:
        """Slide, and never take the blocks before `position` that no token from there on sees."""
        self.slide(position)
        if (first := self.pool.first_needed(position)) > self.stop:
            self.first = self.stop = first


class SequenceBlocks:
    """A table for each pool. `open` takes the keys that are cached of the prefix, and a prefill then extends it.

    A sliding pool keeps all that the tokens from position `keep_from` on see; by default, from the last full block's
    end, which is where a later request can go on. A checkpoint of any recurrent state is made there too.
    """

    def __init__(self, cache: KVCache, prefix: Prefix, reuse: bool, keep_from: int | None = None) -> None:
        self.cache, self.prefix, self.reuse, length = cache, prefix, reuse, len(prefix.tokens)
        self.keep_from = length - length % cache.block_size if keep_from is None else keep_from
        self.block_tables = [BlockTable(pool, prefix) for pool in cache.key_pools]
        self.tails = self.block_tables[: len(cache.key_tails)]
        self.states = StateTable(cache.states, prefix) if cache.states else None
        self.source = self.block_tables[-1] if len(self.block_tables) > len(self.tails) else None
        self.done = 0  # tokens computed or found
        self.epoch = cache.epoch  # in which it was opened

    @property
    def tables(self) -> list[BlockTable | StateTable]:
        return [*self.block_tables, *filter(None, [self.states])]

    @property
    def is_open(self) -> bool:
        return self in self.cache.holders

    @property
    def has_slid(self) -> bool:
        """Whether it has let go of a block that the token after it sees."""
        return any(table.first > table.pool.first_needed(table.length) for table in self.tails)

    def held(self, pool: int) -> list[int]:
        return self.tables[pool].blocks()

    def match(self) -> list[tuple[int, int]]:
        """For each pool of keys, the first and the stop of the blocks that it can take from the prefix cache.

        A sliding pool needs only the window behind the point from which the computation goes on.
        """
        size, count = self.cache.block_size, len(self.prefix.hashes) * self.reuse
        for table in self.tails:
            if table.pool.window is None:
                count = [*table.found(0, count), None].index(None)
            else:
                count = min(count, self.keep_from // size)
        while (gap := self._latest_gap(count)) is not None:
            count = gap
        spans = [(table.pool.first_needed(count * size), count) for table in self.tails]
        if self.source is not None:
            whole = len(self.source.hashes) * self.reuse
            spans.append((0, whole if all(self.source.found(0, whole)) else 0))
        return spans

    def wanted(self, spans: Sequence[tuple[int, int]]) -> list[int]:
        """How many available blocks of each pool the prompt takes, at the least."""
        counts = []
        for table, span in zip(self.block_tables, spans, strict=True):
            pool = table.pool
            needed = max(pool.prompt_blocks(table.length), len(table.prompt) - pool.first_needed(self.keep_from))
            held_by_others = 0 if pool.window else pool.blocks.count_held(filter(None, table.found(*span)))
            counts.append(needed - held_by_others)
        if self.states:
            counts.append(self.states.pool.prompt_blocks(self.states.length))
        return counts

    def open(self, spans: Sequence[tuple[int, int]]) -> int:
        """Returns how many tokens have their keys."""
        self.cache.holders.add(self)
        self.epoch = self.cache.epoch
        for table, span in zip(self.block_tables, spans, strict=True):
            table.adopt(*span)
        if self.tails:
            self.done = spans[0][1] * self.cache.block_size
        elif not self.states:
            self.done = len(self.prefix.tokens)
        return self.done * bool(self.tails) + (self.source.length if self.source and self.source.stop else 0)

    def close(self) -> None:
        """Leaves go before their parents, so they are evicted first."""
        if self.is_open:
            self.cache.holders.remove(self)
            for table in self.tables:
                table.pool.blocks.release(reversed(table.blocks()))

    def _latest_gap(self, count: int) -> int | None:
        """A block that a sliding pool lacks in the window behind the first `count` blocks."""
        for table in self.tails:
            if table.pool.window is not None:
                for index in range(count - 1, table.pool.first_needed(count * self.cache.block_size) - 1, -1):
                    if table.hashes[index] not in table.pool.blocks.by_hash:
                        return index
        return None


class TailBlocks:
    """The blocks that one job has for its own tokens, in each of a cache's tail pools."""

    __slots__ = ("blocks", "cache", "epoch")

    def __init__(self, cache: KVCache) -> None:
        self.cache, self.epoch = cache, cache.epoch
        self.blocks: list[list[int]] = [[] for _ in cache.tails]
        cache.holders.add(self)

    @property
    def is_open(self) -> bool:
        return self in self.cache.holders

    def first_slots(self) -> list[int]:
        """Those of the prompt's last token, with which its paths start."""
        return [blocks[0] * pool.block_size for pool, blocks in zip(self.cache.tails, self.blocks, strict=True)]

    def held(self, pool: int) -> list[int]:
        return self.blocks[pool] if pool < len(self.blocks) else []

    def close(self) -> None:
        if self.is_open:
            self.cache.holders.remove(self)
            for pool, blocks in zip(self.cache.tails, self.blocks, strict=True):
                pool.blocks.release(reversed(blocks))
