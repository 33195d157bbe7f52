"""The states of `Processor`s. Each hangs on a path, which grows with its row on the host and dies with it."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from decodelab.engine.base.constants import KEEP
from decodelab.engine.inputs.request_spec import RequestSpec
from decodelab.engine.processors.processor import Processor
from decodelab.engine.processors.views import Jobs
from decodelab.kernels.row_table import Status

_PARKED = int(Status.PARKED)


def _stateful(spec: RequestSpec) -> list[Processor]:
    return [one for one in spec.options.logits_processor if isinstance(one, Processor)]


class Path:
    """It holds on to the path before it only until its own states are known.

    They are computed when they are asked for, since a processor may have none for a guess that it has banned.
    """

    __slots__ = ("_before", "_states", "_token", "length")

    def __init__(self, before: "Path | None", token: int) -> None:
        self._before, self._token = before, token
        self.length: int = 0 if before is None else before.length + 1
        self._states: list[Any] | None = None

    def states(self, spec: RequestSpec, processors: Sequence[Processor]) -> list[Any]:
        """One for each of `processors`, which are all that the request has."""
        path, later = self, []
        while path._before is not None:
            later.append(path)
            path = path._before
        if (states := path._states) is None:
            states = path._states = [processor.start(list(spec.prompt)) for processor in processors]
        for path in reversed(later):
            states = [one.advance(state, path._token) for one, state in zip(processors, states, strict=True)]
            path._states, path._before = states, None
        return states


class Paths:
    """Those of the rows that a group's jobs hold, for the requests that have a `Processor`."""

    def __init__(self) -> None:
        self._held: dict[int, dict[int, Path]] = {}  # by the job's line, and then by node
        self._nodes: dict[int, int] = {}  # how many each job's tree has
        self._made: dict[tuple[Path, int], Path] = {}  # since the last step was read, so that equal paths are one

    def start(self, line: int, spec: RequestSpec) -> None:
        if _stateful(spec):
            self._held[line], self._nodes[line] = {-1: spec.memory.setdefault(Path, Path(None, KEEP))}, 0

    def follow(self, lines: Sequence[int], links: np.ndarray) -> None:
        """The jobs at `lines` have taken a step. `links` [jobs, branches, ...] is as in `Forked`."""
        if not self._held:
            return
        for line, branches in zip(lines, links[..., :3].tolist(), strict=True):
            if (before := self._held.get(line)) is None:
                continue
            held = self._held[line] = {}
            for node, (parent, token, status) in enumerate(branches, self._nodes[line]):
                if status <= _PARKED and (path := before.get(parent) or held.get(parent)):
                    held[node] = path if token == KEEP else self._after(path, token)
            self._nodes[line] += len(branches)
        self._made = {}

    def end(self, line: int) -> None:
        self._held.pop(line, None)
        self._nodes.pop(line, None)

    def states(self, processor: Processor, jobs: Jobs, tokens: Tensor, job: np.ndarray, row: np.ndarray) -> list[Any]:
        """Its state for each `row` of a `job`. `tokens` is as in the jobs' `RowTable`."""
        states, on_host = [], functools.cache(lambda: tokens.cpu().numpy())
        columns = jobs.owner[job], job, row, jobs.lines[job], jobs.rows.node[job, row], jobs.rows.length[job, row]
        entries = zip(*(column.tolist() for column in columns), strict=True)
        for owner, own in itertools.groupby(entries, operator.itemgetter(0)):
            processors = _stateful(request := jobs.requests[owner])
            which = [one is processor for one in processors].index(True)
            for _, place, index, line, node, length in own:
                path = self._held[line][node]
                if path.length < length:  # the strategy has extended the row in this step
                    further = on_host()[place, index, path.length + 1 : length + 1].tolist()
                    path = functools.reduce(self._after, further, path)
                states.append(path.states(request, processors)[which])
        return states

    def _after(self, path: Path, token: int) -> Path:
        if (longer := self._made.get((path, token))) is None:
            longer = self._made[path, token] = Path(path, token)
        return longer
