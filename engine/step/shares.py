"""How the groups divide a step among them: which of their jobs take it together, and where their logits lie."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from decodelab.engine.processors.host_rows import HostRows
from decodelab.engine.step.forward import Part
from decodelab.engine.step.group import Group


class Share(NamedTuple):
    group: Group
    part: Part
    first_rows: np.ndarray  # [jobs]: where each one's rows begin in the forward pass
    rows: Callable[[], HostRows] | None  # if the group calls Python

    def remaining(self) -> "Share | None":
        """Without the jobs that have ended since the forward pass was planned."""
        (places,) = self.part.roster["serial"][self.part.lines].nonzero()
        if not len(places):
            return None
        part, rows = Part(self.part.roster, self.part.lines[places]), self.rows
        return Share(self.group, part, self.first_rows[places], rows and (lambda: rows().at(places)))


def shares_of(groups: Iterable[Group]) -> list[Share]:
    """In the order of the next forward pass. The rows that callbacks need leave for the host before that pass."""
    shares, first = [], 0
    for group in groups:
        for lines in filter(len, _alike(group)):
            part = Part(group.roster, lines)
            ends = first + part.counts.cumsum()
            rows = group.fetch_rows(part) if group.calls_python else None
            shares.append(Share(group, part, ends - part.counts, rows))
            first = ends.item(-1)
    return shares


def _alike(group: Group) -> list[np.ndarray]:
    """The lines of its running jobs: those that their strategy steps, and those that have given tokens left."""
    lines = group.roster.running
    if group.capturable:
        return [lines]
    appending = np.array([bool(group.roster.jobs[line].given) for line in lines.tolist()], bool)
    return [lines[~appending], lines[appending]]
