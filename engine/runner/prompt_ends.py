"""What the passes over whole prompts found at their last tokens.

A row that has no token of its own yet stands for such a token. To a hook it would look like any generated one, so its
results are taken from here instead.
"""

import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from decodelab.engine.base.graphs import between_graphs
from decodelab.engine.kv.block_table import SequenceBlocks
from decodelab.kernels.sizes import power_of_two


class PromptEnds:
    """A line for each open prompt. Line 0 means none. The tables move as they grow, so no graph reads them."""

    def __init__(self) -> None:
        self._lines = weakref.WeakKeyDictionary[SequenceBlocks, int]()
        self._tables: dict[str, Tensor] = {}  # "logits" [lines, vocab], and perhaps "hidden"
        self._size = 1

    def assign(self, sequences: Sequence[SequenceBlocks]) -> list[int]:
        """Lines for `sequences`, among them those of the prompts that have been closed."""
        self._lines = weakref.WeakKeyDictionary({one: line for one, line in self._lines.items() if one.is_open})
        self._size = max(self._size, power_of_two(len(self._lines) + len(sequences)) + 1)
        free = sorted(set(range(1, self._size)).difference(self._lines.values()))[: len(sequences)]
        self._lines.update(zip(sequences, free, strict=True))
        return free

    def lines(self, sequences: Sequence[SequenceBlocks]) -> np.ndarray:
        return np.array([self._lines.get(sequence, 0) for sequence in sequences])

    def put(self, line: int, logits: Tensor, hidden: Tensor | None) -> None:
        for name, values in {"logits": logits, "hidden": hidden}.items():
            if values is None:
                continue
            table = self._tables.get(name)
            if table is None or len(table) < self._size:
                self._tables[name] = values.new_zeros((self._size, *values.shape))
                if table is not None:
                    self._tables[name][: len(table)] = table
            self._tables[name][line] = values

    def serves(self, hidden: Tensor | None) -> bool:
        """Whether it has all that a pass would give."""
        return hidden is None or "hidden" in self._tables

    def read(self, lines: Tensor, hidden: Tensor | None) -> Tensor:
        """The logits [rows, vocab] at `lines` [rows], in place of a pass."""
        if hidden is not None:
            hidden.copy_(self._tables["hidden"][lines])
        return self._tables["logits"][lines]

    def restore(self, lines: Tensor, logits: Tensor, hidden: Tensor | None) -> None:
        """After a pass: overwrite its results for the rows that have `lines` [rows]."""
        between_graphs(self._overwrite, lines, {"logits": logits, "hidden": hidden})

    def _overwrite(self, lines: Tensor, results: dict[str, Tensor | None]) -> bool:
        for name, values in results.items():
            if values is not None and name in self._tables:
                has_line = (lines > 0).view(-1, *[1] * (values.ndim - 1))
                torch.where(has_line, self._tables[name][lines], values, out=values)
        return True
