"""A job's tree of tokens, as the host keeps it: a table with a node for every branch of every step."""

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from decodelab.engine.base.constants import KEEP
from decodelab.engine.inputs.bounds import Bounds
from decodelab.engine.inputs.request_spec import RequestSpec
from decodelab.engine.kv.generated import Path
from decodelab.engine.results import trace_tokens
from decodelab.engine.results.deferred import deferred
from decodelab.engine.results.output_text import finished, output_text_of
from decodelab.engine.results.result import Output
from decodelab.engine.results.trace import Trace
from decodelab.engine.step import details
from decodelab.engine.step.accounting import Work
from decodelab.kernels.layout import SCRATCH
from decodelab.kernels.row_table import Status

_TRACE_FATES = np.array(["kept", "parked", "finished"])
# numpy is slow to compare with an enum.
_LIVE, _FINISHED, _PARKED = int(Status.LIVE), int(Status.FINISHED), int(Status.PARKED)


@dataclass
class Attachments:
    """A job's part of the fields of `StepOutput` that few steps have."""

    extras: dict[int, Mapping[str, np.ndarray]] = field(default_factory=dict)  # by step
    notes: dict[int, Mapping[str, np.ndarray]] = field(default_factory=dict)
    rows: list[Mapping[str, Tensor]] = field(default_factory=list)


class TokenTree:
    def __init__(self, nodes: Mapping[str, np.ndarray], late: Mapping[str, np.ndarray], attached: Attachments) -> None:
        self._links, self._step, self._attached = nodes["links"], nodes["step"], attached
        parent, self._token, self._status = self._links.T[:3]
        self._parent = parent.clip(-1, np.arange(-1, len(parent) - 1))  # a step that has failed may have left a cycle
        self._score, self._logprob = nodes["values"].T
        self._ahead = nodes.get("ahead")
        self._details = {name: nodes[name] for name in details.FIELDS if name in nodes}
        if late:
            came = late["node"] >= 0
            for name, values in {"raw_logprob": self._logprob, **self._details}.items():
                values[late["node"][came]] = late[name][came]
        self.steps = self._step.item(-1) + 1
        self._ends: list[tuple[int, int, int, np.ndarray]] = []  # index, last node, its branch in its step, path

    def held(self) -> list[list[int]]:
        """The tokens of each row that the latest step left."""
        (ends,) = ((self._step == self.steps - 1) & (self._status <= _PARKED)).nonzero()
        return [self._token[self._path(end)].tolist() for end in ends[np.argsort(self._status[ends], kind="stable")]]

    def end_walk(self, tokens: Sequence[int]) -> None:
        """Its placeholders stand for `tokens`, but for the last, which no pass has read."""
        self._token[: len(tokens)], self._status[-1], self._links[-1, 3:] = tokens, _FINISHED, SCRATCH

    def conclude(self, bounds: Bounds, sample: int) -> None:
        """Once the job has ended: find its outputs."""
        (best,) = (self._status == _FINISHED).nonzero()
        if len(best) > 1:
            best = best[np.argsort(-self._score[best], kind="stable")[: bounds.outputs]]
        branches = (best - self._step.searchsorted(self._step[best])).tolist()
        self._ends = [
            (sample + (branch if bounds.lanes else rank), end, branch, self._path(end))
            for rank, (end, branch) in enumerate(zip(best.tolist(), branches, strict=True))
        ]
        self._ends.sort(key=lambda end: end[:2])

    def paths(self, first_token: int, first_slots: Sequence[int]) -> list[Path]:
        """Its outputs for the prefix cache, given their prompt's last token and its slots."""
        return [
            (np.concatenate([[first_token], self._token[path]]), partial(_slots, self._links, end, first_slots))
            for _, end, _, path in self._ends
        ]

    def outputs(self, spec: RequestSpec) -> list[Output]:
        def output(index: int, end: int, branch: int, path: np.ndarray) -> Output:
            ids, logprobs = self._token[path].tolist(), self._logprob[path].tolist()
            text, reason = finished(spec, ids)
            extras = self._attached.extras.get(self._step.item(end), {})
            fields = {name: values[path] for name, values in self._details.items()}
            return Output(
                id=f"{index}_{spec.id}",
                index=index,
                token_ids=ids,
                text=text,
                score=self._score.item(end),
                logprob=math.fsum(logprobs),
                token_logprobs=logprobs,
                finish_reason=reason,
                extras={name: values[branch].tolist() for name, values in extras.items()},
                details=deferred(partial(details.assemble, fields)) if fields else None,
                fed_embeddings=spec.fed_embeddings,
            )

        return [output(*found) for found in self._ends]

    def work(self) -> Work:
        """A live row that is only carried over needs no new logits, and a parked one gets them when it is woken."""
        grows = self._token != KEEP
        if len(grows) == self.steps == np.count_nonzero(grows):  # one sample, with a token from each step
            return Work(range(1, self.steps), self._ahead)
        woken = np.append(self._status, _LIVE)[self._parent] == _PARKED
        scored = (self._status == _LIVE) & (self._step < self.steps - 1) & (grows | woken)
        lengths = _lengths(self._parent, grows)[scored]
        return Work(lengths[lengths > 0], self._ahead)

    def rows(self, name: str) -> tuple[Tensor, ...]:
        return tuple(step[name] for step in self._attached.rows)

    def trace(self, spec: RequestSpec) -> Trace:
        """Without texts."""
        shown = self._status != Status.DROPPED
        renumbered = np.append(shown.cumsum() - 1, -1)  # the last entry serves the parent -1
        notes: dict[str, np.ndarray] = {}
        for number, named in self._attached.notes.items():
            first = self._step.searchsorted(number)
            for name, values in named.items():
                if name not in notes:
                    notes[name] = np.zeros(len(shown), values.dtype)
                notes[name][first : first + len(values)] = values
        step, parent, token = self._step[shown], renumbered[self._parent[shown]], self._token[shown]
        logprob = np.where(token == KEEP, 0, self._logprob[shown])
        logprob[(parent >= 0) & (step[parent] == self.steps - 1)] = np.nan  # it would have come a step later
        return Trace(
            step=step,
            parent=parent,
            token=token,
            score=self._score[shown],
            fate=_TRACE_FATES[self._status[shown]],
            notes={name: values[shown] for name, values in notes.items()},
            paths=[] if spec.error else [renumbered[path] for *_, path in self._ends],
            logprob=logprob,
            text=None,
            strategy=type(spec.strategy).__name__,
        )

    def _path(self, node: int) -> np.ndarray:
        """The nodes that hold the tokens up to `node`."""
        found = _ancestry(self._parent, node)
        return found[self._token[found] != KEEP]


def trace_of(
    spec: RequestSpec, traces: Sequence[Trace], roots: Sequence[int] | None = None
) -> tuple[Trace, np.ndarray]:
    """A request's trace: `traces` side by side, with the nodes in the order of their steps.

    Each may hang on one of the `roots`, which count the nodes of all of them end to end; -1 is the prompt. Also
    returns where each node, counted in that way, has come to stand.
    """
    sizes = [len(trace.step) for trace in traces]
    order = np.concatenate([trace.step for trace in traces]).argsort(kind="stable")
    moved = np.append(order.argsort(), -1)
    places = np.split(moved[:-1], np.cumsum(sizes)[:-1])
    named = {name: values.dtype for trace in traces for name, values in trace.notes.items()}
    columns: dict[str, Any] = {
        name: np.concatenate([getattr(trace, name) for trace in traces])[order]
        for name in ("step", "token", "score", "fate", "logprob")
    }
    pairs = list(zip(traces, places, strict=True))
    hung = zip(traces, places, roots or [-1] * len(traces), strict=True)
    parent = np.concatenate([np.append(place, moved[root])[trace.parent] for trace, place, root in hung])[order]
    texts = None
    if reader := output_text_of(spec):
        texts = deferred(partial(trace_tokens.texts, reader.start, parent.tolist(), columns["token"].tolist()))
    whole = replace(
        traces[0],
        **columns,
        parent=parent,
        notes={
            name: np.concatenate([trace.notes.get(name, np.zeros(len(place), dtype)) for trace, place in pairs])[order]
            for name, dtype in named.items()
        },
        paths=[place[path] for trace, place in pairs for path in trace.paths],
        text=texts,
    )
    return whole, moved


def _ancestry(parent: np.ndarray, node: int) -> np.ndarray:
    """`node` and all above it, oldest first."""
    if parent.item(node) == node - 1 and (parent[: node + 1] == (line := np.arange(node + 1)) - 1).all():
        return line  # the tree of one sample
    path, above = [], parent.data  # a memoryview is much quicker to index than the array
    while node >= 0:
        path.append(node)
        node = above[node]
    return np.array(path[::-1])


def _lengths(parent: np.ndarray, grows: np.ndarray) -> np.ndarray:
    """The tokens on the path to each node. Each round doubles the ancestors that a node has counted."""
    length, above = np.append(grows, 0), np.append(parent, -1)  # the last entry serves the parent -1
    while above.max() >= 0:
        length, above = length + length[above], above[above]
    return length[:-1]


def _slots(
    links: np.ndarray, end: int, first_slots: Sequence[int], pools: Sequence[int], start: int
) -> list[list[int]]:
    """As in `Path`, for the path to the node `end`. A slot belongs to the latest node that has had it."""
    nodes = [0, *(_ancestry(links[:, 0], end) + 1).tolist()]  # 0 is the prompt's token
    grows = [False, *(links[:, 1] != KEEP).tolist()]  # a parked row gets its slot by a later KEEP
    places = list(itertools.accumulate(map(grows.__getitem__, nodes)))
    skipped = bisect.bisect_left(places, start)
    del nodes[:skipped], places[:skipped]
    found = []
    for pool in pools:
        slots, own = [first_slots[pool], *links[:, 3 + pool].tolist()], [SCRATCH] * (places[-1] + 1)
        latest = dict(zip(slots[nodes[0] :], itertools.count(nodes[0])))
        for node, place in zip(nodes, places, strict=True):
            if (slot := slots[node]) != SCRATCH and latest[slot] == node:
                own[place] = slot
        found.append(own[start:])
    return found
