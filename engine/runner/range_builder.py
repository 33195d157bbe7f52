"""Making block ranges, and taking in exported ones."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch

from decodelab.engine.base.errors import BadExport, CacheError, ChainTooShort, UnknownBlock
from decodelab.engine.kv import export
from decodelab.engine.kv.allocator import blocks_for
from decodelab.engine.kv.block_hash import Prefix
from decodelab.engine.kv.block_table import SequenceBlocks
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


@dataclass(frozen=True)
class RangeBuilder:
    runner: PagedRunner
    make_room: Callable[[Mapping[Pool, int]], None]  # for so many more blocks, as far as the pools may grow
    chunk_size: int

    def of_request(self, request: KeptRequest, row: int) -> BlockRange:
        """A row's tokens lie scattered among its siblings', so they are computed again, into whole blocks.

        A sliding pool keeps all from the prompt's last window on, so that the range also serves the prompt alone.
        """
        cache, prefix = self.runner.cache, self._prefix(request.source, request.prompt + request.rows[row])
        shared = (len(request.prompt) - 1) // cache.block_size * cache.block_size
        sequence = SequenceBlocks(cache, prefix, reuse=True, keep_from=shared)
        spans = sequence.match()
        with self._opening(sequence, sequence.wanted(spans)):
            sequence.open(spans)
            prefill = Prefill(self.runner, self.chunk_size)
            prefill.add(sequence)
            prefill.flush()
        return self._range(sequence)

    def of_hash(self, last: str, count: int | None) -> BlockRange:
        """The widest pool must have them all. A narrower one gives as many of the newest as it has."""
        cache = self.runner.cache
        self.runner.fingerprint()  # other weights' blocks leave the prefix cache
        try:
            key = bytes.fromhex(last)
        except (TypeError, ValueError):
            key = b""
        lead = next(
            (pool for pool in (*cache.pools[:1], *cache.pools[len(cache.tails) :]) if key in pool.blocks.by_hash), None
        )
        if lead is None:
            raise UnknownBlock(f"the prefix cache has no block with the hash {last!r}")
        sequence = SequenceBlocks(cache, lead.blocks.prefix[lead.blocks.by_hash[key]], reuse=True)
        stop = sequence.block_tables[cache.pools.index(lead)].hashes.index(key) + 1
        spans: list[tuple[int, int]] = []
        for table in sequence.block_tables:
            end = stop if table.pool.is_source == lead.is_source else len(table.hashes) * table.pool.is_source
            there = [*reversed(table.found(0, end)), None].index(None)
            if table.pool is lead and there < (count := count or there):
                raise ChainTooShort(
                    f"the prefix cache has a chain of {there} blocks that ends with {last}, not {count}"
                )
            whole = table.pool.is_source != lead.is_source or count is None
            spans.append((end - (there if whole else min(there, count or 0)), end))
        sequence.open(spans)
        return self._range(sequence)

    def hashes(self, source: list[int], prompt: list[int]) -> list[str]:
        prefix = self._prefix(source, prompt[:-1])
        return [key.hex() for key in prefix.source_hashes + prefix.hashes]

    def load(self, path: str | os.PathLike[str]) -> int:
        cache, size = self.runner.cache, self.runner.cache.block_size
        if not self.runner.model.stock:
            raise BadExport("a model with hooks or custom modules has no fingerprint, so it cannot import blocks")
        prefix, parts = export.read(path, cache, self.runner.fingerprint(), self.runner.model.settings())
        sequence, added = SequenceBlocks(cache, prefix, reuse=True), 0
        spans = [(part.start // size, blocks_for(part.start + part.entries.shape[2], size)) for part in parts]
        wanted = [
            stop - first - table.pool.blocks.count_held(filter(None, table.found(first, stop)))
            for table, (first, stop) in zip(sequence.block_tables, spans, strict=True)
        ]
        with self._opening(sequence, wanted):
            sequence.open([(first, first) for first, _ in spans])
            for table, part in zip(sequence.block_tables, parts, strict=True):
                pool, device = table.pool, table.pool.entries.device
                slots = torch.from_numpy(table.extend(part.start, part.start + part.entries.shape[2], reuse=True))
                new = slots != SCRATCH
                pool.entries[:, :, slots[new].to(device)] = part.entries[:, :, new].to(device)
                pool.index_keys[:, slots[new].to(device)] = part.index_keys[:, new].to(device)
                added += int(new[::size].sum())
            sequence.close()
        return added

    def _range(self, sequence: SequenceBlocks) -> BlockRange:
        spans = {table.pool.shape.window: range(table.first, table.stop) for table in sequence.block_tables}
        return BlockRange(Pin(sequence, self.runner.model.settings()), spans)

    def _prefix(self, source: Sequence[int], tokens: Sequence[int]) -> Prefix:
        fingerprint = self.runner.fingerprint() if self.runner.model.stock else None
        return Prefix(source, tokens, self.runner.cache.block_size, fingerprint)

    @contextmanager
    def _opening(self, sequence: SequenceBlocks, wanted: Sequence[int]) -> Iterator[None]:
        self.make_room(dict(zip(sequence.cache.pools, wanted, strict=True)))
        for pool, count in zip(sequence.cache.pools, wanted, strict=True):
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
