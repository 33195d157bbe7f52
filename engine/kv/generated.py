"""Generated tokens in the prefix cache.

They lie wherever a slot was free, and most are never asked for again. So an ended job's blocks merely stay idle, and
a path is copied into whole blocks when a later prompt continues it. A prompt finds the path by the hash of a block. A
program's span is told it, and so gets its keys up to the last token.

Of a path's recurrent states only the last two are left, and a prompt that continues it shares one as it lies.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from decodelab.engine.kv.block_hash import Prefix
from decodelab.engine.kv.block_table import SequenceBlocks, TailBlocks
from decodelab.engine.kv.pool import KeyPool, KVCache, StatePool
from decodelab.kernels.layout import SCRATCH

_SHORT_SPAN = 64  # tokens; most such spans are dropped, and a later prompt can as well compute the last one again
_KEPT_STATE_BYTES = 2**32  # of the states that programs hold on to, for which a pool grows at most

Path = tuple[np.ndarray, Callable[[Sequence[int], int], list[list[int]]]]
"""The tokens from the prompt's last one on, and a function of some tail pools and a place among those tokens.

It gives their slots [pools, tokens] from that place on, with SCRATCH for none.
"""


class Copy(NamedTuple):
    """It must be made before anything is written to its pool."""

    pool: KeyPool
    source: list[int]
    target: np.ndarray


class Generated:
    """One output of an ended job, from the first block that its prompt left unfilled."""

    def __init__(self, prompt: SequenceBlocks, path: Path, key: object) -> None:
        self._prefix, (self._tokens, self._slots), self._key = prompt.prefix, path, key
        self._last_blocks = _unfilled_blocks(prompt)
        self.states: dict[int, Hashable] = {}  # by their positions, the keys under which its states are cached
        self.rivals: object = None  # the outputs that fill that block alike; this keeps their entry in the index

    @property
    def start(self) -> int:
        return len(self._prefix.hashes) * self._prefix.block_size

    def common(self, prefix: Prefix) -> int:
        """How many tokens of `prefix` lie on its path, given that they agree up to the end of its first block."""
        start = len(self._prefix.tokens)
        theirs = prefix.tokens[start : min(start + len(self._tokens), prefix.plain_until(start + 1))]
        (differing,) = (theirs != self._tokens[: len(theirs)]).nonzero()
        return start + (differing.item(0) if len(differing) else len(theirs))

    def slots(self, cache: KVCache, start: int, stop: int) -> list[list[int]]:
        """In each tail pool of keys, those of the tokens from `start` to `stop`; SCRATCH where their keys are gone."""
        found, size = [], cache.block_size
        skipped, unfilled = start - self.start, len(self._prefix.tokens) % size
        in_pools = self._slots(range(len(cache.key_tails)), 0)
        for pool, last, own in zip(cache.key_tails, self._last_blocks, in_pools, strict=True):
            cached = pool.blocks.by_hash
            if gone := {block for block in {slot // size for slot in own} if (self._key, block) not in cached}:
                own = [SCRATCH if slot // size in gone else slot for slot in own]
            before = (
                range(last * size, last * size + unfilled) if (self._prefix, last) in cached else [SCRATCH] * unfilled
            )
            found.append([*before, *own][skipped : skipped + stop - start])
        return found

    def keep_states(self, prompt: SequenceBlocks, outputs: Sequence["Generated"], for_program: bool) -> None:
        """Put the states at its end into the prefix cache and, for a program that may go back, that at its start."""
        assert prompt.states is not None
        blocks, first = prompt.states.pool.blocks, len(self._prefix.tokens) + 1
        skipped = max(0, len(self._tokens) - StatePool.WINDOW)
        (latest,) = self._slots([len(prompt.cache.key_tails)], skipped)
        slots = dict(enumerate(latest, first + skipped))
        if prompt.prefix.last is not None:  # the path's first token was computed with the prompt, and not as a row
            slots.pop(first, None)
        if for_program:
            slots[prompt.states.length] = prompt.states.end
        for position, slot in slots.items():
            if slot != SCRATCH:
                blocks.publish(slot, (self._key, slot), outputs)
                self.states[position] = blocks.hash_of(slot)

    def states_for(self, prefix: Prefix, pool: StatePool) -> Iterator[tuple[int, int]]:
        """The positions and the slots of those that are left, and lie on the path of `prefix`."""
        if np.array_equal(prefix.tokens[: len(self._prefix.tokens)], self._prefix.tokens):
            common = self.common(prefix)
            for position, key in self.states.items():
                if position <= common and key in pool.blocks.by_hash:
                    yield position, pool.blocks.by_hash[key]


Handle = Callable[[], Generated | None]
"""Gives an output for as long as any of its keys are left. While it exists, they are evicted after unwanted ones."""


class _Wish:
    """That a job's idle blocks stay, and that the pools have room for them."""

    def __init__(self, tail: TailBlocks, key: object, tokens: int, paths: int) -> None:
        self.cache, self._blocks, self._key = tail.cache, tail.blocks, key
        self._tokens = [tokens] * len(self.cache.key_tails)
        if pool := self.cache.states:
            self._tokens.append(min(paths, _KEPT_STATE_BYTES // pool.block_bytes - pool.blocks.kept_tokens))
        for one, count in zip(self.cache.tails, self._tokens, strict=True):
            one.blocks.kept_tokens += count

    def close(self) -> None:
        for pool, blocks, count in zip(self.cache.tails, self._blocks, self._tokens, strict=True):
            pool.blocks.kept_tokens -= count
            pool.blocks.demote((self._key, block) for block in blocks)


class _Keeper:
    """What the handles of one job's outputs share."""

    def __init__(self, wish: _Wish) -> None:
        self._wish = wish

    def output(self, reference: "weakref.ref[Generated]") -> Generated | None:
        return reference()

    def __del__(self) -> None:
        self._wish.cache.dropped.append(self._wish)


def remember(prompt: SequenceBlocks, tail: TailBlocks, paths: Sequence[Path], for_program: bool) -> list[Handle]:
    """Let the blocks of a job that is about to release them stay idle, for prompts that continue one of its `paths`.

    A program gets a handle for each path.
    """
    cache, key, outputs = prompt.cache, object(), []
    for path in paths:
        findable = not for_program or len(path[0]) > _SHORT_SPAN
        if (block_hash := findable and prompt.prefix.next_hash(path[0])) or for_program:
            outputs.append(output := Generated(prompt, path, key))
        if block_hash:
            output.rivals = rivals = cache.generated.setdefault(block_hash, weakref.WeakKeyDictionary())
            rivals[output] = None
    if not outputs:
        return []
    for pool, last, blocks in zip(cache.key_tails, _unfilled_blocks(prompt), tail.blocks, strict=False):
        if last != SCRATCH:
            pool.blocks.publish(last, (prompt.prefix, last), prompt.prefix)
        for block in blocks:
            pool.blocks.publish(block, (key, block), outputs)
    for output in outputs if cache.states else ():
        output.keep_states(prompt, outputs, for_program)
    if not for_program:
        return []
    # Blocks that are mostly empty are not worth a larger pool.
    room = min(len(tail.held(0)) * cache.block_size, 2 * sum(len(tokens) - 1 for tokens, _ in paths))
    keeper = _Keeper(_Wish(tail, key, room, len(paths)))
    return [partial(keeper.output, weakref.ref(output)) for output in outputs]


def recall(sequence: SequenceBlocks, continued: Generated | None) -> list[Copy]:
    """Extend the keys of a prompt that has just been opened by what was generated: by `continued`, or by any output.

    The latter gives whole blocks, unless the keys must reach a recurrent state.
    """
    cache, start = sequence.cache, sequence.done
    if not (sequence.reuse and sequence.tails) or start == len(sequence.prefix.tokens):
        return []
    if continued and continued.start <= start:
        slots = continued.slots(cache, start, continued.common(sequence.prefix))
        if copies := _extended(sequence, slots, unit=1):
            return copies
    if not cache.generated:
        return []
    reach = {output: output.common(sequence.prefix) for output in _outputs_on(sequence, start)}
    unit = 1 if cache.states else cache.block_size
    for output, common in sorted(reach.items(), key=lambda item: -item[1]):
        if common < start + unit:
            break
        if copies := _extended(sequence, output.slots(cache, start, common), unit):
            return copies
    return []


def latest_state(sequence: SequenceBlocks, continued: Generated | None, most: int) -> tuple[int, int]:
    """The position, up to `most`, and the slot of the cached state from which a prompt has least to compute."""
    assert sequence.states is not None
    if not sequence.reuse:
        return 0, SCRATCH
    outputs = [*filter(None, [continued]), *_outputs_on(sequence, most)]
    states = [state for output in outputs for state in output.states_for(sequence.prefix, sequence.states.pool)]
    return max([sequence.states.latest_checkpoint(most), *(state for state in states if state[0] <= most)])


def _outputs_on(sequence: SequenceBlocks, position: int) -> Iterator[Generated]:
    """Those whose first block is one of the prompt's, and starts no later than `position`."""
    cache = sequence.cache
    for outputs in filter(None, map(cache.generated.get, sequence.prefix.hashes[: position // cache.block_size + 1])):
        yield from outputs


def _extended(sequence: SequenceBlocks, slots: Sequence[list[int]], unit: int) -> list[Copy]:
    """Extend `sequence` from these `slots`, by as many times `unit` tokens as every pool can serve."""
    start, size, pools = sequence.done, sequence.cache.block_size, sequence.cache.key_tails
    whole = [[*own, SCRATCH].index(SCRATCH) for pool, own in zip(pools, slots, strict=True) if not pool.window]
    known = min(whole) if whole else int(np.flatnonzero(slots[0]).max(initial=-1)) + 1  # the last was never scored
    stop = start + known // unit * unit
    seen_from = min(stop, sequence.keep_from)
    firsts = [max(start, pool.first_needed(seen_from) * size) for pool in pools]
    sources = [own[first - start : stop - start] for first, own in zip(firsts, slots, strict=True)]
    if stop == start or any(SCRATCH in source for source in sources):
        return []
    copies = []
    for table, first, source in zip(sequence.tails, firsts, sources, strict=True):
        table.skip_to(seen_from)
        copies.append(Copy(table.pool, source, table.extend(first, stop, reuse=True) if source else np.zeros(0, int)))
    sequence.done = stop
    return copies


def make(copies: Sequence[Copy]) -> None:
    """All of a pool's at once."""
    for pool in {copy.pool: None for copy in copies if copy.source}:
        own = [copy for copy in copies if copy.pool is pool]
        pool.copy(np.array([slot for one in own for slot in one.source]), np.concatenate([one.target for one in own]))


def _unfilled_blocks(prompt: SequenceBlocks) -> list[int]:
    """In each tail pool of keys, the prompt's last block if it is not full; else SCRATCH."""
    unfilled = len(prompt.prefix.tokens) % prompt.cache.block_size
    return [table.prompt.item(-1) if unfilled else SCRATCH for table in prompt.tails]
