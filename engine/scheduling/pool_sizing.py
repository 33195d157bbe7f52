"""How large the pools are: as the caller has fixed them, or as their use needs and the memory allows."""

import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress

import psutil
import torch

from decodelab.engine.base.graphs import Graphs
from decodelab.engine.kv.pool import KeyPool, Pool, StatePool

_MEMORY_SHARE = 0.7  # of what the pools have and what is free, at most; the rest is for activations and logits
_LEAST_TOKENS = {"cuda": 8192, "cpu": 1024}  # growing costs a GPU its graphs, so it does not start from nothing
_LEAST_BYTES = 2**30  # at most, for those
_SLACK = 1.25  # new prompts grow a pool a little early, so that they do not evict what their neighbours will reuse
_STATE_SHARE = 0.75  # of the pools' memory, at most: states are all there from the start, and keys have yet to grow


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return psutil.virtual_memory().available


class Sizing:
    """Of all an engine's pools. `fixed` is the number of blocks in each pool of keys, if the caller has set it."""

    def __init__(self, fixed: int | None) -> None:
        self.fixed = fixed
        self.graphs = weakref.WeakSet[Graphs]()  # which hold the pools' addresses
        self._pools = weakref.WeakSet[Pool]()

    def provide(self, wanted: Mapping[Pool, int], early: bool = False) -> list[Pool]:
        """Let each pool have so many available blocks. Returns those that cannot.

        A pool that would be full grows to twice its use, or by half if it holds states. With `early` it does so a
        little before, and also for the paths that programs hold on to. It may then also empty other pools, so nothing
        may have been planned on their cached blocks.
        """
        self._pools.update(wanted)
        use = {pool: pool.blocks.held + count for pool, count in wanted.items()}
        kept = {pool: pool.blocks.kept_tokens // pool.block_size for pool in use if early}
        wished = {pool: max(blocks, kept.get(pool, 0)) for pool, blocks in use.items()}
        for pool, blocks in wished.items():
            fixed = self._fixed_size(pool)
            if fixed and pool.blocks.size < fixed:
                self._resize(pool, fixed)
            elif not fixed and blocks * (_SLACK if early else 1) > pool.blocks.size:
                self._grow(pool, use, blocks)
            pool.return_to_device()  # after a failure to grow, now or in an earlier call
        short = [pool for pool, blocks in use.items() if blocks > pool.blocks.size]
        if early and (hoarding := self._hoarding(use, short)):
            for pool in hoarding:
                pool.blocks.reset_prefix_cache()
            self.shrink(hoarding)
            return self.provide(wanted)
        return short

    def shrink(self, pools: Iterable[Pool]) -> None:
        """Give back all but the blocks that are held. The prefix caches are empty."""
        for pool in pools:
            if (last := pool.blocks.last_held) < pool.blocks.size:
                self._resize(pool, last)

    def drop_graphs(self) -> None:
        for graphs in self.graphs:
            graphs.clear()

    def shortage(self, needs: str, pool: Pool, own_blocks: int) -> str:
        """Why a request fails that has all of `pool` to itself."""
        remedy = "raise cache_tokens" if self._fixed_size(pool) else "free some memory, or call engine.clear_cache()"
        pinned = pool.blocks.held - own_blocks
        others = ", beside the open ranges and kept requests" if pinned > 0 else ""
        if isinstance(pool, StatePool):
            held = f"{pool.blocks.size - pinned} states of {pool.block_bytes / 2**20:.3g} MiB"
            return f"the request needs more recurrent states than the {held} that their pool holds{others}; {remedy}"
        return f"{needs}, and the whole pool holds {(pool.blocks.size - pinned) * pool.block_size}{others}; {remedy}"

    def _fixed_size(self, pool: Pool) -> int | None:
        return self.fixed if isinstance(pool, KeyPool) else None

    def _share(self, pool: Pool, use: Mapping[Pool, int]) -> float:
        """In blocks. Where memory is short, each pool gets its share by use, and so leaves the others theirs."""
        budget = _MEMORY_SHARE * (free_bytes(pool.device) + sum(one.bytes for one in self._pools))
        return budget * use[pool] / sum(use.get(one, one.blocks.held) * one.block_bytes for one in self._pools)

    def _hoarding(self, use: Mapping[Pool, int], short: Iterable[Pool]) -> list[Pool]:
        """The unused pools that earlier calls have left above their share, if a `short` one has under half of its."""
        if not any(not self._fixed_size(pool) and 2 * pool.blocks.size < self._share(pool, use) for pool in short):
            return []
        unused = [pool for pool in use if not (self._fixed_size(pool) or pool.blocks.held or pool.blocks.kept_tokens)]
        return [pool for pool in unused if pool.blocks.size > self._share(pool, use)]

    def _grow(self, pool: Pool, use: Mapping[Pool, int], wished: int) -> None:
        device, size = pool.device, pool.blocks.size
        least = min(_LEAST_TOKENS[device.type] // pool.block_size, _LEAST_BYTES // pool.block_bytes)
        free, have = free_bytes(device), sum(one.bytes for one in self._pools)
        budget = _MEMORY_SHARE * (free + have)
        if isinstance(pool, StatePool):
            growth, room = 1.5, _STATE_SHARE * budget
        else:
            # The way through the host takes seconds, so a smaller step that fits beside the old tensors comes first.
            fits_beside = 0.9 * free >= max(1.25 * size, use[pool]) * pool.block_bytes
            growth, room = 2, 0.9 * (free if fits_beside or not _host_has_room(pool) else free + pool.bytes)
        most = min(self._share(pool, use), size + (budget - have) / pool.block_bytes, room / pool.block_bytes)
        blocks = int(min(max(growth * wished, least), most))
        if blocks > 1.05 * size or size < use[pool] <= blocks:  # a copy must be worth its time
            with suppress(torch.OutOfMemoryError):
                self._resize(pool, blocks)

    def _resize(self, pool: Pool, blocks: int) -> None:
        self.drop_graphs()
        pool.resize(blocks, through_host=blocks * pool.block_bytes > 0.95 * free_bytes(pool.device))
        if pool.device.type == "cuda":
            torch.cuda.empty_cache()  # or the allocator would keep every earlier size


def _host_has_room(pool: Pool) -> bool:
    """Whether the pool can leave its device while a larger one is made."""
    return isinstance(pool, KeyPool) and pool.entries.is_cuda and pool.bytes < 0.8 * psutil.virtual_memory().available
