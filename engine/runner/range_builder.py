"""Making block ranges, and taking in exported ones."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch

from decodelab.engine.base.errors import BadExport, CacheError, ChainTooShort, UnknownBlock
from decodelab.engine.inputs.media import Features
from decodelab.engine.kv import export
from decodelab.engine.kv.allocator import blocks_for
from decodelab.engine.kv.block_hash import Prefix
from decodelab.engine.kv.block_table import BlockTable, SequenceBlocks
from decodelab.engine.kv.pool import Pool
from decodelab.engine.kv.ranges import BlockRange, Pin
from decodelab.engine.runner.prefill import Prefill
from decodelab.engine.runner.runner import PagedRunner
from decodelab.kernels.layout import SCRATCH


class KeptRequest(NamedTuple):
    """What a range needs of a request."""

    source: list[int]
    prompt: list[int]
    rows: list[list[int]]
    sequence: SequenceBlocks | None  # pins its prompt's blocks, where a range finds them
    fed_embeddings: bool
    features: Features | None


@dataclass(frozen=True)
class RangeBuilder:
    """Pins blocks of one runner's cache as ranges, and adds exported blocks to its prefix cache."""

    runner: PagedRunner
    make_room: Callable[[Mapping[Pool, int]], None]  # for so many more blocks, as far as the pools may grow
    chunk_size: int

    def of_request(self, request: KeptRequest, row: int) -> BlockRange:
        """A row's tokens lie scattered among its siblings', so they are computed again, into whole blocks.

        A sliding pool keeps all from the prompt's last window on, so that the range also serves the prompt alone.
        """
        if request.fed_embeddings:
            raise CacheError(
                "the request was fed embeddings in place of tokens, and a block is known by its tokens alone; "
                "cached_range gives its prompt's blocks"
            )
        cache = self.runner.cache
        prefix = self._prefix(request.source, request.prompt + request.rows[row], request.features)
        shared = (len(request.prompt) - 1) // cache.block_size * cache.block_size
        sequence = SequenceBlocks(cache, prefix, reuse=True, keep_from=shared)
        spans = sequence.match()
        wanted = sequence.wanted(spans)
        if sequence.states:
            wanted[-1] += 2  # for its checkpoints
        with self._opening(sequence, wanted):
            sequence.open(spans)
            prefill = Prefill(self.runner, self.chunk_size)
            prefill.add(sequence, prompt_length=len(request.prompt), pin=True)
            prefill.flush()
        return self._range(sequence)

    def of_hash(self, last: str, count: int | None) -> BlockRange:
        """The `count` cached blocks that end with the hash `last`; by default, as many as there are.

        The widest pool must have them all. A narrower one gives as many of the newest as it has. The range
        also holds the checkpoints of recurrent states among them, which are all that a model without keys has.
        """
        cache = self.runner.cache
        self.runner.fingerprint()  # other weights' blocks leave the prefix cache
        try:
            key = bytes.fromhex(last)
        except (TypeError, ValueError):
            key = b""
        widest_and_source = (*cache.pools[:1], *cache.key_pools[len(cache.key_tails) :])
        lead = next((pool for pool in widest_and_source if key in pool.blocks.by_hash), None)
        if lead is None:
            raise UnknownBlock(f"the prefix cache has no block with the hash {last!r}")
        prefix = lead.blocks.contents[lead.blocks.by_hash[key]]
        sequence = SequenceBlocks(cache, prefix, reuse=True)
        stop = (prefix.source_hashes if lead.is_source else prefix.hashes).index(key) + 1
        chain = stop if lead is cache.states else _cached_before(sequence.block_tables[cache.pools.index(lead)], stop)
        count = count or chain
        if chain < count:
            raise ChainTooShort(f"the prefix cache has a chain of {chain} blocks that ends with {last}, not {count}")

        spans: list[tuple[int, int]] = []
        for table in sequence.block_tables:
            if table.pool.is_source == lead.is_source:
                end = stop
                length = min(_cached_before(table, end), count)
            else:
                # A decoder's blocks come with their whole source, and a source's blocks with none of the decoder's.
                end = len(table.hashes) if table.pool.is_source else 0
                length = _cached_before(table, end)
            spans.append((end - length, end))
        sequence.open(spans)
        if sequence.states:
            for blocks in range(stop - count + 1, stop + 1):
                sequence.states.adopt(blocks * cache.block_size, sequence.states.cached(blocks * cache.block_size))
        return self._range(sequence)

    def hashes(self, source: list[int], prompt: list[int]) -> list[str]:
        prefix = self._prefix(source, prompt[:-1])
        return [key.hex() for key in prefix.source_hashes + prefix.hashes]

    def load(self, path: str | os.PathLike[str]) -> int:
        """Add an export's blocks and checkpoints to the prefix cache, and return how many of them were new."""
        cache = self.runner.cache
        size = cache.block_size
        if not self.runner.model.hashable:
            raise BadExport("a model with hooks or custom modules has no fingerprint, so it cannot import blocks")
        prefix, parts, checkpoints = export.read(path, cache, self.runner.fingerprint(), self.runner.model.settings())
        sequence = SequenceBlocks(cache, prefix, reuse=True)
        spans = [(part.start // size, blocks_for(part.stop, size)) for part in parts]
        wanted = []
        for table, (first, stop) in zip(sequence.block_tables, spans, strict=True):
            cached = filter(None, table.found(first, stop))
            wanted.append(stop - first - table.pool.blocks.count_held(cached))
        if sequence.states:
            checkpoints = {place: own for place, own in checkpoints.items() if not sequence.states.cached(place)}
            wanted.append(len(checkpoints))

        added = len(checkpoints)
        with self._opening(sequence, wanted):
            sequence.open([(first, first) for first, _ in spans])
            for table, part in zip(sequence.block_tables, parts, strict=True):
                pool = table.pool
                device = pool.entries.device
                slots = torch.from_numpy(table.extend(part.start, part.stop, reuse=True))
                new = slots != SCRATCH
                new_slots = slots[new].to(device)
                pool.entries[:, :, new_slots] = part.entries[:, :, new].to(device)
                pool.index_keys[:, new_slots] = part.index_keys[:, new].to(device)
                added += int(new[::size].sum())
            for position, states in checkpoints.items():
                assert sequence.states is not None
                sequence.states.store(position, states)
            sequence.close()
        return added

    def _range(self, sequence: SequenceBlocks) -> BlockRange:
        spans = {table.pool.shape.window: range(table.first, table.stop) for table in sequence.block_tables}
        return BlockRange(Pin(sequence, self.runner.model.settings()), spans)

    def _prefix(self, source: Sequence[int], tokens: Sequence[int], features: Features | None = None) -> Prefix:
        fingerprint = self.runner.fingerprint() if self.runner.model.hashable else None
        return Prefix(source, tokens, self.runner.cache.block_size, fingerprint, features=features)

    @contextmanager
    def _opening(self, sequence: SequenceBlocks, wanted: Sequence[int]) -> Iterator[None]:
        """Make room for the blocks `wanted` in each pool, and repair the cache if filling them fails."""
        self.make_room(dict(zip(sequence.cache.pools, wanted, strict=True)))
        for pool, count in zip(sequence.cache.pools, wanted, strict=True):
            if count > pool.blocks.available and pool is sequence.cache.states:
                raise CacheError(f"this needs {count} recurrent states, and the free memory has no room for them")
            if count > pool.blocks.available:
                raise CacheError(
                    f"this needs {count} blocks, and the pool has {pool.blocks.available} that nobody holds; close "
                    "ranges, release kept requests or raise cache_tokens"
                )
        try:
            yield
        except BaseException:
            sequence.cache.repair([sequence])
            raise


def _cached_before(table: BlockTable, end: int) -> int:
    """How many consecutive blocks just before the block `end` the prefix cache has."""
    newest_first = [*reversed(table.found(0, end)), None]
    return newest_first.index(None)
