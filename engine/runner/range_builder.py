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
from decodelab.engine.kv.block_table import Claim
from decodelab.engine.kv.pool import Pool
from decodelab.engine.kv.ranges import BlockRange, Pin
from decodelab.engine.runner.prefill import Prefill
from decodelab.engine.runner.runner import PagedRunner
from decodelab.kernels.layout import SCRATCH


class Kept(NamedTuple):
    """What a range needs of a request."""

    source: list[int]
    prompt: list[int]
    rows: list[list[int]]
    claim: Claim | None  # pins its prompt's blocks, where a range finds them


@dataclass(frozen=True)
class Shelf:
    runner: PagedRunner
    make_room: Callable[[Mapping[Pool, int]], None]  # for so many more blocks, as far as the pools may grow
    chunk_size: int

    def of_request(self, request: Kept, row: int) -> BlockRange:
        """A row's tokens lie scattered among its siblings', so they are computed again, into whole blocks.

        A sliding pool keeps all from the prompt's last window on, so that the range also serves the prompt alone.
        """
        cache, prefix = self.runner.cache, self._prefix(request.source, request.prompt + request.rows[row])
        shared = (len(request.prompt) - 1) // cache.block_size * cache.block_size
        claim = Claim(cache, prefix, reuse=True, keep_from=shared)
        spans = claim.match()
        with self._opening(claim, claim.wanted(spans)):
            claim.open(spans)
            prefill = Prefill(self.runner, self.chunk_size)
            prefill.add(claim)
            prefill.flush()
        return self._range(claim)

    def of_hash(self, last: str, count: int | None) -> BlockRange:
        """The widest pool must have them all. A narrower one gives as many of the newest as it has."""
        cache = self.runner.cache
        self.runner.fingerprint()  # other weights' blocks leave the tree
        try:
            key = bytes.fromhex(last)
        except (TypeError, ValueError):
            key = b""
        lead = next(
            (pool for pool in (*cache.pools[:1], *cache.pools[len(cache.tails) :]) if key in pool.blocks.tree), None
        )
        if lead is None:
            raise UnknownBlock(f"the reuse tree has no block with the hash {last!r}")
        claim = Claim(cache, lead.blocks.prefix[lead.blocks.tree[key]], reuse=True)
        stop = claim.leases[cache.pools.index(lead)].keys.index(key) + 1
        spans: list[tuple[int, int]] = []
        for lease in claim.leases:
            end = stop if lease.pool.is_source == lead.is_source else len(lease.keys) * lease.pool.is_source
            there = [*reversed(lease.found(0, end)), None].index(None)
            if lease.pool is lead and there < (count := count or there):
                raise ChainTooShort(f"the reuse tree has a chain of {there} blocks that ends with {last}, not {count}")
            whole = lease.pool.is_source != lead.is_source or count is None
            spans.append((end - (there if whole else min(there, count or 0)), end))
        claim.open(spans)
        return self._range(claim)

    def hashes(self, source: list[int], prompt: list[int]) -> list[str]:
        prefix = self._prefix(source, prompt[:-1])
        return [key.hex() for key in prefix.source_keys + prefix.keys]

    def load(self, path: str | os.PathLike[str]) -> int:
        cache, size = self.runner.cache, self.runner.cache.block_size
        if not self.runner.model.stock:
            raise BadExport("a model with hooks or custom modules has no fingerprint, so it cannot import blocks")
        prefix, parts = export.read(path, cache, self.runner.fingerprint(), self.runner.model.settings())
        claim, added = Claim(cache, prefix, reuse=True), 0
        spans = [(part.start // size, blocks_for(part.start + part.entries.shape[2], size)) for part in parts]
        wanted = [
            stop - first - lease.pool.blocks.count_held(filter(None, lease.found(first, stop)))
            for lease, (first, stop) in zip(claim.leases, spans, strict=True)
        ]
        with self._opening(claim, wanted):
            claim.open([(first, first) for first, _ in spans])
            for lease, part in zip(claim.leases, parts, strict=True):
                pool, device = lease.pool, lease.pool.entries.device
                slots = torch.from_numpy(lease.extend(part.start, part.start + part.entries.shape[2], reuse=True))
                new = slots != SCRATCH
                pool.entries[:, :, slots[new].to(device)] = part.entries[:, :, new].to(device)
                pool.index_keys[:, slots[new].to(device)] = part.index_keys[:, new].to(device)
                added += int(new[::size].sum())
            claim.close()
        return added

    def _range(self, claim: Claim) -> BlockRange:
        spans = {lease.pool.shape.window: range(lease.first, lease.stop) for lease in claim.leases}
        return BlockRange(Pin(claim, self.runner.model.settings()), spans)

    def _prefix(self, source: Sequence[int], tokens: Sequence[int]) -> Prefix:
        fingerprint = self.runner.fingerprint() if self.runner.model.stock else None
        return Prefix(source, tokens, self.runner.cache.block_size, fingerprint)

    @contextmanager
    def _opening(self, claim: Claim, wanted: Sequence[int]) -> Iterator[None]:
        self.make_room(dict(zip(claim.cache.pools, wanted, strict=True)))
        for pool, count in zip(claim.cache.pools, wanted, strict=True):
            if count > pool.blocks.available:
                raise CacheError(
                    f"this needs {count} blocks, and the pool has {pool.blocks.available} that nobody holds; close "
                    "ranges, release kept requests or raise cache_tokens"
                )
        try:
            yield
        except BaseException:
            claim.cache.repair([claim])
            raise
