"""What the running jobs of a group have done so far, as the host notes it step by step."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from decodelab.engine.base.lines import Lines
from decodelab.engine.base.staging import Arrays
from decodelab.engine.records.token_tree import Attachments, TokenTree

_STAGED_STEPS = 8  # at least, and at least so many entries:
_STAGED_ENTRIES = 256


class _Log:
    """For each line, a list of entries that only grows.

    A step writes the entries of all lines at once, into a table. A line that is full moves its part out.
    """

    def __init__(self) -> None:
        self._staged, self._fill = Lines(), np.zeros(0, np.int64)
        self._moved: dict[int, list[Arrays]] = defaultdict(list)

    def append(self, lines: np.ndarray, entries: Arrays) -> None:
        """Each of `entries` is [lines, count, ...]."""
        count = next(iter(entries.values())).shape[1]
        if (last := int(lines.max())) >= self._staged.capacity:
            self._staged.fit(last + 1)
            self._fill = np.pad(self._fill, (0, self._staged.capacity - len(self._fill)))
        room = max(_STAGED_ENTRIES, _STAGED_STEPS * count)
        for line in lines[self._fill[lines] + count > room].tolist():
            self._move_out(line)
        fill = self._fill[lines]
        places = lines[:, None], fill[:, None] + np.arange(count)
        for name, values in entries.items():
            self._staged.widened(name, room, values)[places] = values
        self._fill[lines] = fill + count

    def extend(self, line: int, entries: Arrays) -> None:
        """Each of `entries` is [count, ...]."""
        self._move_out(line)
        self._moved[line].append(entries)

    def read(self, line: int) -> Arrays:
        self._move_out(line)
        if len(parts := self._moved.get(line, [{}])) > 1:
            parts[:] = [{name: np.concatenate([part[name] for part in parts]) for name in parts[0]}]
        return parts[0]

    def drop(self, line: int) -> None:
        self._moved.pop(line, None)
        self._fill[line : line + 1] = 0

    def _move_out(self, line: int) -> None:
        if line < len(self._fill) and (fill := self._fill.item(line)):
            self._moved[line].append({name: one[line, :fill].copy() for name, one in self._staged.columns.items()})
            self._fill[line] = 0


class History:
    """By the jobs' lines in their roster."""

    def __init__(self) -> None:
        self.nodes, self.late = _Log(), _Log()  # as in `StepOutput`; a node also has its "step"
        self._attached: dict[int, Attachments] = defaultdict(Attachments)

    def attach(self, line: int, step: int, extras: Arrays, notes: Arrays, rows: Mapping[str, Tensor]) -> None:
        attached = self._attached[line]
        if extras:
            attached.extras[step] = extras
        if notes:
            attached.notes[step] = notes
        if rows:
            attached.rows.append(rows)

    def tree(self, line: int) -> TokenTree | None:
        """None before its first step."""
        nodes = self.nodes.read(line)
        return TokenTree(nodes, self.late.read(line), self._attached[line]) if nodes else None

    def drop(self, line: int) -> None:
        self.nodes.drop(line)
        self.late.drop(line)
        self._attached.pop(line, None)
