"""How large the pools are: as the caller has fixed them, or as the work needs and the memory allows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import psutil
import torch

from decodelab.engine.base.staging import power_of_two
from decodelab.engine.kv.allocator import blocks_for
from decodelab.engine.kv.pool import Pool
from decodelab.engine.scheduling.job import Job

_MEMORY_SHARE = 0.7  # of what is free, at most; the rest is for activations and logits
_REUSE_BYTES = {"cuda": 2**32, "cpu": 2**30}  # in a pool, for a call's prompts beyond those that run at once


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return psutil.virtual_memory().available


class Sizing:
    """`fixed` is every pool's number of blocks, if the caller has set it. A pool never shrinks."""

    def __init__(self, fixed: int | None, reuse: bool) -> None:
        self._fixed, self._reuse = fixed, reuse

    def refuse_oversized(self, jobs: Sequence[Job], device: torch.device) -> None:
        """Fail the jobs that could not run even alone."""
        spare = None
        for job in (job for job in jobs if not job.error):
            need = {pool: job.most_blocks(pool) for pool in job.pools()}
            if self._fixed:
                most = {pool: self._fixed - pool.blocks.held for pool in need}
            elif missing := sum(max(0, n - pool.blocks.available) * pool.block_bytes for pool, n in need.items()):
                spare = _MEMORY_SHARE * free_bytes(device) if spare is None else spare
                have = {pool: min(n, pool.blocks.available) for pool, n in need.items()}
                most = {pool: int(n + (need[pool] - n) * spare / missing) for pool, n in have.items()}
            else:
                continue
            if pool := next((pool for pool in need if need[pool] > most[pool]), None):
                job.fail(self._shortage(pool, need[pool], most[pool]))

    def _shortage(self, pool: Pool, need: int, most: int) -> str:
        remedy = "raise cache_tokens" if self._fixed else "free some memory"
        pinned = " beside the open ranges and kept requests" if pool.blocks.held else ""
        return (
            f"the request may need {need * pool.block_size} tokens of cache, and the whole pool holds "
            f"{most * pool.block_size}{pinned}; {remedy}, or shorten the prompt, the width or max_new_tokens"
        )

    def for_call(self, jobs: Sequence[Job], rows: int, chunk_size: int) -> bool:
        """Make room for as many of `jobs` as `rows` can run at once. Returns whether any pool has moved."""
        users: dict[Pool, list[Job]] = defaultdict(list)
        for job in jobs:
            for pool in job.pools():
                users[pool].append(job)
        least, wanted = {}, {}
        for pool, own in users.items():
            each = sorted((job.most_blocks(pool) for job in own), reverse=True)
            running = rows // min(job.width for job in own)
            prompts = sorted((job.prompt_blocks(pool) for job in own), reverse=True)
            spare = min(sum(prompts[running:]), _reuse_blocks(pool)) * self._reuse
            kept = sum(job.prompt_blocks(pool) for job in own if job.options.keep_cache) * (len(own) > running)
            chunk = blocks_for(min(chunk_size, sum(len(job.prompt) for job in own)), pool.block_size) * bool(
                pool.window
            )
            least[pool], wanted[pool] = each[0], sum(each[:running]) + spare + kept + chunk
        return self._provide(least, wanted)

    def for_range(self, blocks: Mapping[Pool, int], running: Sequence[Job]) -> bool:
        """Make room for `blocks` that will be pinned, and leave each of `running` enough to run alone."""
        wanted = {pool: n + max((job.most_blocks(pool) for job in running), default=0) for pool, n in blocks.items()}
        # What waits in the prefix cache stays if there is room: it may just have been imported.
        idle = {pool: min(pool.blocks.idle, _reuse_blocks(pool)) for pool in wanted}
        return self._provide(wanted, {pool: count + idle[pool] for pool, count in wanted.items()})

    def _provide(self, least: Mapping[Pool, int], wanted: Mapping[Pool, int]) -> bool:
        """Let each pool have its `wanted` available blocks or, if memory is short, as near to its `least` as needed."""
        sizes = {pool: self._fixed or _rounded(pool.blocks.held + count) for pool, count in wanted.items()}
        short = [pool for pool in sizes if pool.blocks.size < (self._fixed or pool.blocks.held + wanted[pool])]
        if not short:
            return False
        free = free_bytes(short[0].entries.device)
        if not self._fixed:
            floor = {pool: max(pool.blocks.size, pool.blocks.held + least[pool]) for pool in short}
            spare = _MEMORY_SHARE * free - sum((floor[pool] - pool.blocks.size) * pool.block_bytes for pool in short)
            share = spare / max(1, sum((sizes[pool] - floor[pool]) * pool.block_bytes for pool in short))
            sizes = {pool: floor[pool] + int((sizes[pool] - floor[pool]) * min(1, max(0, share))) for pool in short}
        # A pool is copied when it grows, so with memory short it grows only if that buys much.
        short = [pool for pool in short if pool.blocks.available < least[pool] or sizes[pool] > 1.02 * pool.blocks.size]
        for pool in short:
            pool.grow(sizes[pool], through_host=sizes[pool] * pool.block_bytes > 0.9 * free_bytes(pool.entries.device))
        return bool(short)


def _reuse_blocks(pool: Pool) -> int:
    return _REUSE_BYTES[pool.entries.device.type] // pool.block_bytes


def _rounded(blocks: int) -> int:
    grain = max(32, power_of_two(blocks) // 32)
    return -(-blocks // grain) * grain
