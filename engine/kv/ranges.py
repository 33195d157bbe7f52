"""Block ranges: the public view of the cache. docs/cache.md is their manual."""

import os
import weakref
from collections.abc import Iterator, Mapping
from types import EllipsisType
from typing import Self

from torch import Tensor

from decodelab.engine.base.errors import CacheError, UnknownWindow
from decodelab.engine.kv import export
from decodelab.engine.kv.block_table import BlockTable, SequenceBlocks
from decodelab.engine.kv.spec import SOURCE, Window


class Pin:
    """Holds a sequence's blocks for as long as any range refers to them."""

    def __init__(self, sequence: SequenceBlocks, settings: export.Settings) -> None:
        self.sequence, self.settings = sequence, settings  # those of the model that computed its blocks
        weakref.finalize(self, sequence.cache.dropped.append, sequence)


class BlockRange:
    """Consecutive blocks of one sequence, in each pool. They are neither evicted nor changed until it is closed."""

    def __init__(self, pin: Pin, spans: Mapping[Window, range]) -> None:
        self._pin: Pin | None = pin
        self._spans = dict(spans)  # of blocks, counted from the sequence's start

    @property
    def windows(self) -> tuple[Window, ...]:
        """The pools of keys, widest first: None for full attention, a window's size, or "source" for an encoder's."""
        return tuple(self._spans)

    @property
    def token_ids(self) -> list[int]:
        """The whole sequence that the blocks are part of; under an encoder, the decoder's."""
        return self._sequence.prefix.tokens.tolist()

    def __getitem__(self, window: Window) -> "Blocks":
        if window not in self.windows:
            raise UnknownWindow(f"there is no pool for the window {window!r}; the model has {list(self.windows)}")
        return Blocks(self, window, indexer=False)

    @property
    def indexer(self) -> "Blocks":
        """The indexer's keys, in a sparse-attention model. They have the ids and hashes of the attention's blocks."""
        for block_table in self._sequence.block_tables:
            if block_table.pool.shape.index_dim:
                return Blocks(self, block_table.pool.shape.window, indexer=True)
        raise UnknownWindow("there is no indexer pool: the model has no sparse attention")

    def narrow(self, start: int | None = None, stop: int | None = None, *, window: Window | EllipsisType = ...) -> Self:
        """A new range with the slice `start:stop` of one window's blocks or, by default, of the sequence's.

        The sequence's are counted in the widest pool, and the others keep what they have of the same tokens.
        """
        if not self.windows:
            raise UnknownWindow("there are no blocks to narrow: the model has only recurrent layers")
        own = self.windows[0] if window is ... else self[window].window
        kept = self._spans[own][start:stop]
        spans = dict(self._spans)
        for other, span in self._spans.items():
            if other == own or (window is ... and other != SOURCE):
                first = max(span.start, kept.start)
                end = min(span.stop, kept.stop)
                spans[other] = range(first, max(first, end))
        return type(self)(self._open_pin, spans)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the blocks that have hashes to a safetensors file, for `Engine.import_blocks`."""
        export.save(self._sequence, list(self._spans.values()), self._open_pin.settings, path)

    def close(self) -> None:
        self._pin = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"BlockRange({self._spans if self._pin else 'closed'})"

    @property
    def _open_pin(self) -> Pin:
        if self._pin is None:
            raise CacheError("this range is closed")
        return self._pin

    @property
    def _sequence(self) -> SequenceBlocks:
        return self._open_pin.sequence


class Blocks:
    """A range's blocks in one pool, oldest first."""

    def __init__(self, owner: BlockRange, window: Window, indexer: bool) -> None:
        self._owner, self._span, self._indexer = owner, owner._spans[window], indexer
        self.window = window
        self.first = self._span.start
        """The first block's place among its sequence's."""

    @property
    def ids(self) -> list[int]:
        return self._block_table.prompt[self._span.start : self._span.stop].tolist()

    @property
    def hashes(self) -> list[str | None]:
        """None for a last block that is not full."""
        hashes = self._block_table.hashes
        return [hashes[index].hex() if index < len(hashes) else None for index in self._span]

    def __len__(self) -> int:
        return len(self._span)

    def __iter__(self) -> Iterator[Tensor]:
        """The pool's views: [layers, keys and values, tokens, kv heads, dim], or an indexer's [layers, tokens, dim]."""
        for index, block in zip(self._span, self.ids, strict=True):
            pool = self._block_table.pool
            size = pool.block_size
            filled = min(size, self._block_table.length - index * size)
            slots = slice(block * size, block * size + filled)
            yield pool.index_keys[:, slots] if self._indexer else pool.entries[:, :, slots]

    @property
    def _block_table(self) -> BlockTable:
        return self._owner._sequence.block_tables[self._owner.windows.index(self.window)]
