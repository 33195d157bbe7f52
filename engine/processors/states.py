"""The states of `Processor`s. Each hangs on a path, which grows with its row on the host and dies with it."""

import itertools
from collections.abc import Sequence
from functools import reduce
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

    __slots__ = ("before", "length", "states", "token")

    def __init__(self, before: "Path | None", token: int) -> None:
        self.before, self.token = before, token
        self.length: int = 0 if before is None else before.length + 1
        self.states: tuple[Any, ...] = ()  # one for each `Processor` of its request


def _advance(paths: Sequence[Any], processors: Sequence[Processor]) -> None:
    """Give `paths` their states, a token at a time for all of them together. Their first paths have theirs."""
    levels = []
    while paths := [path for path in dict.fromkeys(paths) if path.before]:
        levels.append(paths)
        paths = [path.before for path in paths]
    for level in reversed(levels):
        due = [path for path in level if path.before]  # one may also be the ancestor of another
        tokens, before = [path.token for path in due], zip(*[path.before.states for path in due], strict=True)
        after = [processor.advance_all(list(own), tokens) for processor, own in zip(processors, before, strict=False)]
        for path, states in zip(due, zip(*after, strict=True), strict=True):
            path.states, path.before = states, None


class Paths:
    """Those of the rows that a group's jobs hold, for the requests that have a `Processor`."""

    def __init__(self) -> None:
        self._held: dict[int, dict[int, Path]] = {}  # by the job's line, and then by node
        self._nodes: dict[int, int] = {}  # how many each job's tree has
        self._made: dict[tuple[Path, int], Path] = {}  # since the last step was read, so that equal paths are one

    def start(self, line: int, spec: RequestSpec) -> None:
        if processors := _stateful(spec):
            spec.memory[Paths] = tuple(map(id, processors))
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
        """Its state for each `row` of a `job`, in the order of their requests. `tokens` is as in a `RowTable`."""
        held, nodes = self._held, zip(jobs.lines[job].tolist(), jobs.rows.node[job, row].tolist(), strict=True)
        paths, lengths = [held[line][node] for line, node in nodes], jobs.rows.length[job, row].tolist()
        if [path.length for path in paths] != lengths:  # the strategy has extended its rows in this step
            rows = zip(paths, tokens.cpu().numpy()[job, row], lengths, strict=True)
            paths = [
                reduce(self._after, ids[path.length + 1 : length + 1].tolist(), path) for path, ids, length in rows
            ]

        # Neighbours that have the same processors advance together.
        owners, counts = np.unique(jobs.owner[job], return_counts=True)
        requests = zip(map(jobs.requests.__getitem__, owners.tolist()), counts.tolist(), strict=True)
        states: list[Any] = []
        for key, alike in itertools.groupby(requests, lambda pair: pair[0].memory[Paths]):
            size = 0
            for request, count in alike:
                size += count
                if not (first := request.memory[Path]).states:
                    new = _stateful(request)[len(request.states) :]
                    first.states = (*request.states, *(one.start(request.prompt[request.unseen :]) for one in new))
            own, which = paths[len(states) : len(states) + size], key.index(id(processor))
            _advance(own, _stateful(request))
            states += [path.states[which] for path in own]
        return states

    def _after(self, path: Path, token: int) -> Path:
        if (longer := self._made.get((path, token))) is None:
            longer = self._made[path, token] = Path(path, token)
        return longer
