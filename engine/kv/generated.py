"""Generated tokens in the prefix cache.

They lie wherever a slot was free, and most are never asked for again. So an ended job's blocks merely stay idle, and
a path is copied into whole blocks when a later prompt continues it.
"""

import weakref
from collections.abc import Callable, Sequence

import numpy as np

from decodelab.engine.kv.block_table import SequenceBlocks, TailBlocks
from decodelab.engine.kv.pool import KVCache
from decodelab.kernels.layout import SCRATCH

Path = tuple[np.ndarray, Callable[[], np.ndarray]]
"""The tokens from the prompt's last one on, and what gives their slots [pools, tokens], or SCRATCH for none."""


class Generated:
    """One output of an ended job, from the first block that its prompt left unfilled."""

    def __init__(self, prompt: SequenceBlocks, path: Path, key: object) -> None:
        self._prefix, (self._tokens, self._slots), self._key = prompt.prefix, path, key
        self._last_blocks = _unfilled_blocks(prompt)
        self.rivals: object = None  # the outputs that fill that block alike; this keeps their entry in the index

    def common(self, tokens: np.ndarray) -> int:
        """How many of `tokens` lie on its path, given that they agree up to the end of its first block."""
        start = len(self._prefix.tokens)
        theirs = tokens[start : start + len(self._tokens)]
        return start + int(np.append(theirs != self._tokens[: len(theirs)], True).argmax())

    def slots(self, cache: KVCache, start: int, stop: int) -> list[np.ndarray]:
        """In each tail pool, those of the tokens from `start` to `stop`; SCRATCH where their keys are gone."""
        found, size = [], cache.block_size
        skipped, unfilled = start - len(self._prefix.hashes) * size, len(self._prefix.tokens) % size
        for pool, last, own in zip(cache.tails, self._last_blocks, self._slots(), strict=True):
            cached = pool.blocks.by_hash
            blocks, place = np.unique(own // size, return_inverse=True)
            kept = np.array([(self._key, block) in cached for block in blocks.tolist()])[place]
            before = (last * size + np.arange(unfilled)) * ((self._prefix, last) in cached)
            found.append(np.concatenate([before, own * kept])[skipped : skipped + stop - start])
        return found


def remember(prompt: SequenceBlocks, tail: TailBlocks, paths: Sequence[Path]) -> None:
    """Let the blocks of a job that is about to release them stay idle, for prompts that continue one of its `paths`."""
    cache, key, outputs = prompt.cache, object(), []
    for path in paths:
        if block_hash := prompt.prefix.next_hash(path[0]):
            outputs.append(output := Generated(prompt, path, key))
            output.rivals = rivals = cache.generated.setdefault(block_hash, weakref.WeakKeyDictionary())
            rivals[output] = None
    if not outputs:
        return
    for pool, last, blocks in zip(cache.tails, _unfilled_blocks(prompt), tail.blocks, strict=True):
        if last != SCRATCH:
            pool.blocks.publish(last, (prompt.prefix, last), prompt.prefix)
        for block in blocks:
            pool.blocks.publish(block, (key, block), outputs)


def recall(sequence: SequenceBlocks) -> int:
    """Extend a prompt that has just been opened by the whole blocks that were generated. Returns their tokens."""
    cache, start, size = sequence.cache, sequence.done, sequence.cache.block_size
    if not (sequence.reuse and cache.generated):
        return 0
    rivals = filter(None, map(cache.generated.get, sequence.prefix.hashes[: start // size + 1]))
    reach = {output: output.common(sequence.prefix.tokens) for outputs in rivals for output in outputs}
    for output, common in sorted(reach.items(), key=lambda item: -item[1]):
        if common < start + size:
            break
        if stop := _copy(sequence, output.slots(cache, start, common)):
            sequence.done = stop
            return stop - start
    return 0


def _copy(sequence: SequenceBlocks, slots: Sequence[np.ndarray]) -> int | None:
    """Extend `sequence` from these `slots` by as many blocks as every pool can serve. Returns its new length."""
    start, size, pools = sequence.done, sequence.cache.block_size, sequence.cache.tails
    whole = [np.append(own, SCRATCH).argmin() for pool, own in zip(pools, slots, strict=True) if not pool.window]
    known = np.flatnonzero(slots[0]).max(initial=-1) + 1  # an output's last token was never scored
    stop = start + int(min([known, *whole])) // size * size
    seen_from = min(stop, sequence.keep_from)
    firsts = [max(start, pool.first_needed(seen_from) * size) for pool in pools]
    sources = [own[first - start : stop - start] for first, own in zip(firsts, slots, strict=True)]
    if stop == start or not all(source.all() for source in sources):
        return None
    for table, first, source in zip(sequence.tails, firsts, sources, strict=True):
        table.skip_to(seen_from)
        if len(source):
            table.pool.copy(source, table.extend(first, stop, reuse=True))
    return stop


def _unfilled_blocks(prompt: SequenceBlocks) -> list[int]:
    """In each tail pool, the prompt's last block if it is not full; else SCRATCH."""
    unfilled = len(prompt.prefix.tokens) % prompt.cache.block_size
    return [table.prompt.item(-1) if unfilled else SCRATCH for table in prompt.tails]
