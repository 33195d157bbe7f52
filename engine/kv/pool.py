"""One model's cache: a pool for each attention window, one for recurrent states, and the holders of their blocks."""

import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch

from decodelab.engine.base.staging import upload
from decodelab.engine.kv.allocator import BlockAllocator, blocks_for
from decodelab.engine.kv.spec import SOURCE, KVSpec, StateSpec

if TYPE_CHECKING:
    from decodelab.engine.kv.block_table import SequenceBlocks, TailBlocks
    from decodelab.engine.kv.generated import Generated

_COPY_BYTES = 2**28  # in transit at once
_REFILL_DEPTH = 16  # tokens of each row in one pass, when a sliding pool is filled again after a preemption
_ALL = 2**31


class Pool:
    """What the scheduler knows of any pool. A slot holds what the model keeps at one token."""

    device: torch.device
    block_bytes: int
    is_source = False
    slides = False  # whether a prompt lets go of its blocks as its rows grow
    slots_per_path = _ALL  # at most; they are those of its last tokens, even while it is being computed

    def __init__(self, block_size: int) -> None:
        self.block_size, self.blocks = block_size, BlockAllocator()

    @property
    def bytes(self) -> int:
        return self.blocks.size * self.block_bytes

    @property
    def slots(self) -> int:
        return (self.blocks.size + 1) * self.block_size

    def kept_window(self, rows: int, most_blocks: float) -> int | None:
        """How many of its last tokens a row has slots for; None for all."""
        raise NotImplementedError

    def prompt_blocks(self, tokens: int) -> int:
        """The fewest blocks in which a prompt of so many tokens can be computed, and then used."""
        raise NotImplementedError

    def starting_blocks(self, rows: int) -> int:
        """What to provide for a new job that may have so many `rows`."""
        raise NotImplementedError

    def slots_for_runs(self, lengths: Sequence[int]) -> int:
        """Enough for adding so many known tokens to each of some paths."""
        raise NotImplementedError

    def slots_to_recompute(self, in_use: int, rows: int, longest: int, kept: int | None) -> int:
        """With so many, a preempted job is computed again quickly. `kept` is its `kept_window`.

        It had `in_use` slots, for `rows` rows of up to `longest` tokens.
        """
        raise NotImplementedError

    def resize(self, blocks: int, through_host: bool = False) -> None:
        """Keeps what it holds. With `through_host`, there is no room for the old tensors beside the new ones."""
        raise NotImplementedError

    def return_to_device(self) -> None:
        """After a `resize` that may have failed."""


class KeyPool(Pool):
    """The keys and values of the layers that have one window."""

    def __init__(self, shape: KVSpec, block_size: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(block_size)
        self.shape = shape
        self.is_source = shape.window == SOURCE
        self.window = shape.window if isinstance(shape.window, int) else None
        self.slides = self.window is not None
        self.entries = torch.empty((shape.layers, 2, 0, shape.kv_heads, shape.dim), dtype=dtype, device=device)
        self.index_keys = torch.empty((shape.layers, 0, shape.index_dim), dtype=dtype, device=device)
        self.device = self.entries.device
        per_layer = 2 * shape.kv_heads * shape.dim + shape.index_dim
        self.block_bytes = block_size * shape.layers * per_layer * dtype.itemsize

    def kept_window(self, rows: int, most_blocks: float) -> int | None:
        """How far back a row keeps its keys, so that a later request can go on from the end of its last whole block.

        Just the window, if so many `rows` and their prompt would otherwise need more than `most_blocks`.
        """
        if self.window is None:
            return None
        kept = self.window + 2 * self.block_size
        return kept if blocks_for((rows + 1) * (kept + 1), self.block_size) + 2 <= most_blocks else self.window

    def first_needed(self, position: int) -> int:
        """The oldest block that the token at `position` sees."""
        return 0 if self.window is None else max(0, position - self.window + 1) // self.block_size

    def prompt_blocks(self, tokens: int) -> int:
        count = blocks_for(tokens, self.block_size)
        return count if self.window is None else min(count, blocks_for(self.window - 1, self.block_size) + 1)

    def starting_blocks(self, rows: int) -> int:
        return blocks_for(1 + rows, self.block_size)

    def slots_for_runs(self, lengths: Sequence[int]) -> int:
        return sum(lengths)

    def slots_to_recompute(self, in_use: int, rows: int, longest: int, kept: int | None) -> int:
        return max(in_use, rows * min(longest + 1, kept + _REFILL_DEPTH)) if kept else in_use

    def resize(self, blocks: int, through_host: bool = False) -> None:
        """If the way `through_host` fails, the old tensors wait there for `return_to_device`."""
        layers, slots = self.shape.layers, (blocks + 1) * self.block_size if blocks else 0
        kept = min(slots, self.entries.shape[2])
        with torch.inference_mode(False):  # ranges hand out views, which the caller must be able to use in any mode
            if through_host:
                self.entries, self.index_keys = self.entries.cpu(), self.index_keys.cpu()
            entries = self.entries.new_empty((layers, 2, slots, *self.entries.shape[3:]), device=self.device)
            index_keys = entries.new_empty((layers, slots, self.shape.index_dim))
        # In contiguous pieces, since any other copy from the host would first take as much again of the device.
        for new, old in (entries.flatten(0, 1), self.entries.flatten(0, 1)), (index_keys, self.index_keys):
            for piece, values in zip(new, old, strict=True) if kept and new.numel() else ():
                piece[:kept] = values[:kept]
        self.entries, self.index_keys = entries, index_keys
        self.blocks.resize(blocks)

    def return_to_device(self) -> None:
        if self.entries.device != self.device or self.index_keys.device != self.device:
            with torch.inference_mode(False):
                self.entries, self.index_keys = self.entries.to(self.device), self.index_keys.to(self.device)

    def copy(self, source: np.ndarray, target: np.ndarray) -> None:
        """From slots to slots, which may be among the sources."""
        plan = upload({"source": source, "target": target}, self.entries.device)
        layers = max(1, _COPY_BYTES * self.shape.layers * self.block_size // (len(source) * self.block_bytes))
        for entries, index_keys in zip(self.entries.split(layers), self.index_keys.split(layers), strict=True):
            entries[:, :, plan["target"]] = entries[:, :, plan["source"]]
            if self.shape.index_dim:
                index_keys[:, plan["target"]] = index_keys[:, plan["source"]]


class StatePool(Pool):
    """A slot has the states of all recurrent layers after one token, and is a block of its own.

    To a row this is a sliding window of two tokens: a step reads the state after the parent and writes the row's own.
    Forks, drafts and parked rows therefore work as they do for keys, and scoring a token again changes nothing.
    """

    WINDOW = 2
    slots_per_path = WINDOW

    def __init__(self, specs: Sequence[StateSpec], dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(block_size=1)
        self.states = empty_states(specs, 1, dtype, device)  # slot 0 is never written
        self.device = self.states[0].device
        self.block_bytes = sum(state.nbytes for state in self.states)

    def kept_window(self, rows: int, most_blocks: float) -> int:
        return self.WINDOW

    def prompt_blocks(self, tokens: int) -> int:
        """The state that it goes on from, and that at its end."""
        return 2 * bool(tokens)

    def starting_blocks(self, rows: int) -> int:
        """Nearly every job soon has all its states, and the pool should not grow twice."""
        return self.WINDOW * rows

    def slots_for_runs(self, lengths: Sequence[int]) -> int:
        return self.WINDOW * len(lengths)

    def slots_to_recompute(self, in_use: int, rows: int, longest: int, kept: int | None) -> int:
        """The nodes at which its paths part get one too."""
        return in_use + min(in_use, rows) - 1

    def resize(self, blocks: int, through_host: bool = False) -> None:
        """A layer at a time, so it needs little more room than its new size and never the host."""
        kept = min(blocks, self.blocks.size) + 1
        with torch.inference_mode(False):
            for place, old in enumerate(self.states):
                new = old.new_empty((blocks + 1, *old.shape[1:]))
                new[:kept] = old[:kept]
                self.states[place] = new
        self.blocks.resize(blocks)


def empty_states(
    specs: Sequence[StateSpec], slots: int, dtype: torch.dtype, device: torch.device
) -> list[torch.Tensor]:
    """[slots, ...] for each of `specs`."""
    with torch.inference_mode(False):
        return [
            torch.zeros((slots, *shape), dtype=torch.float32 if is_matrix else dtype, device=device)
            for shape, is_matrix in specs
        ]


class Closable(Protocol):
    def close(self) -> None: ...


class KVCache:
    def __init__(
        self,
        shapes: Iterable[KVSpec],
        states: Sequence[StateSpec],
        block_size: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """A model with `states` has no encoder and no sliding window."""
        self.block_size = block_size
        self.key_pools = [KeyPool(shape, block_size, dtype, device) for shape in shapes]
        self.key_tails = [pool for pool in self.key_pools if not pool.is_source]  # they come first
        self.states = StatePool(states, dtype, device) if states else None
        self.pools: list[Pool] = [*self.key_pools, *filter(None, [self.states])]
        self.tails = [pool for pool in self.pools if not pool.is_source]  # those that a row has slots in
        self.holders: set[SequenceBlocks | TailBlocks] = set()  # the open ones
        # By the hash of the first block that they would fill. Their idle blocks keep them alive.
        self.generated = weakref.WeakValueDictionary[bytes, "weakref.WeakKeyDictionary[Generated, None]"]()
        self.epoch = 0  # counts the resets of the prefix cache; what was computed before one must not enter it
        self.dropped: deque[Closable] = deque()  # to be closed; any thread may add to it, at any time

    def release_dropped(self) -> None:
        while self.dropped:
            self.dropped.popleft().close()

    def reset_prefix_cache(self) -> None:
        self.epoch += 1
        for pool in self.pools:
            pool.blocks.reset_prefix_cache()

    def repair(self, lost: Iterable["SequenceBlocks | TailBlocks"]) -> None:
        """After an exception: drop the `lost` holders, and the prefix cache, which may name unwritten blocks."""
        self.holders.difference_update(list(lost))
        self.epoch += 1
        for index, pool in enumerate(self.pools):
            pool.blocks.repair(self._references(index))

    def check(self) -> None:
        for index, pool in enumerate(self.pools):
            pool.blocks.check(self._references(index))

    def _references(self, index: int) -> list[int]:
        return [block for holder in self.holders for block in holder.held(index)]
