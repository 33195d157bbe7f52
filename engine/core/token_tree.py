"""A request's tree of tokens, as the host keeps it: an append-only table with a node for every branch."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from decodelab.engine.base.constants import KEEP
from decodelab.engine.results import trace_tokens
from decodelab.engine.results.output_text import finished, output_text_of
from decodelab.engine.results.result import Output
from decodelab.engine.results.trace import Trace
from decodelab.engine.scheduling.job import Job
from decodelab.engine.state.row_table import Status
from decodelab.engine.step import details

_TRACE_FATES = np.array(["kept", "parked", "finished"])


class StepRecord(NamedTuple):
    """One request's part of a `StepOutput`."""

    links: np.ndarray
    values: np.ndarray
    extras: Mapping[str, np.ndarray]
    notes: Mapping[str, np.ndarray]
    details: Mapping[str, np.ndarray]
    rows: Mapping[str, Tensor]


class _Nodes(NamedTuple):
    parent: np.ndarray
    token: np.ndarray
    status: np.ndarray
    score: np.ndarray
    logprob: np.ndarray
    step: np.ndarray


class TokenTree:
    """Steps are only noted as they come; paths are walked once, for the outputs that the result holds."""

    def __init__(self) -> None:
        self.steps: list[StepRecord] = []
        self._late: list[tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]] = []

    def amend(self, nodes: np.ndarray, logprobs: np.ndarray, details: Mapping[str, np.ndarray]) -> None:
        """What came a step after its nodes."""
        late = nodes >= 0
        self._late.append((nodes[late], logprobs[late], {name: values[late] for name, values in details.items()}))

    def held(self) -> list[list[int]]:
        """The tokens of each row that the latest step left."""
        if not self.steps:
            return [[]]
        nodes = self._gather()
        ends = np.flatnonzero((nodes.step == len(self.steps) - 1) & (nodes.status <= Status.PARKED))
        return [nodes.token[_path(nodes, end)].tolist() for end in ends[np.argsort(nodes.status[ends], kind="stable")]]

    def outputs(self, job: Job) -> list[Output]:
        nodes = self._nodes
        fields = {name: np.concatenate([step.details[name] for step in self.steps]) for name in self.steps[0].details}
        for late, _, values in self._late:
            for name, field in fields.items():
                field[late] = values[name]

        def output(index: int, end: int, column: int) -> Output:
            path = _path(nodes, end)
            ids, logprobs = nodes.token[path].tolist(), nodes.logprob[path].tolist()
            text, reason = finished(job, ids)
            return Output(
                id=f"{index}_{job.id}",
                index=index,
                token_ids=ids,
                text=text,
                score=nodes.score.item(end),
                logprob=math.fsum(logprobs),
                token_logprobs=logprobs,
                finish_reason=reason,
                extras={name: values[column].tolist() for name, values in self.steps[nodes.step[end]].extras.items()},
                details=details.assemble({k: v[path].tolist() for k, v in fields.items()}) if fields else None,
            )

        return [output(*found) for found in self._ends(job)]

    def trace(self, job: Job) -> Trace:
        nodes = self._nodes
        shown = nodes.status != Status.DROPPED
        renumbered = np.append(shown.cumsum() - 1, -1)  # the last entry serves the parent -1
        names = {name: values.dtype for step in self.steps for name, values in step.notes.items()}
        notes = {
            name: np.concatenate([step.notes.get(name, np.zeros(len(step.links), dtype)) for step in self.steps])[shown]
            for name, dtype in names.items()
        }
        step, parent, token = nodes.step[shown], renumbered[nodes.parent[shown]], nodes.token[shown]
        logprob = np.where(token == KEEP, 0, nodes.logprob[shown])
        logprob[(parent >= 0) & (step[parent] == len(self.steps) - 1)] = np.nan  # it would have come a step later
        reader = output_text_of(job)
        return Trace(
            step=step,
            parent=parent,
            token=token,
            score=nodes.score[shown],
            fate=_TRACE_FATES[nodes.status[shown]],
            notes=notes,
            paths=[] if job.error else [renumbered[_path(nodes, end)] for _, end, _ in self._ends(job)],
            logprob=logprob,
            text=trace_tokens.texts(reader.start, parent.tolist(), token.tolist()) if reader else None,
            strategy=type(job.strategy).__name__,
        )

    def rows(self, name: str) -> tuple[Tensor, ...]:
        return tuple(step.rows[name] for step in self.steps)

    def _ends(self, job: Job) -> list[tuple[int, int, int]]:
        """Each output's index, its last node, and which branch of its step that was."""
        nodes = self._nodes
        ended = np.flatnonzero(nodes.status == Status.FINISHED)
        best = ended[np.argsort(-nodes.score[ended], kind="stable")[: job.bounds.outputs]]
        branch = best - nodes.step.searchsorted(nodes.step[best])
        indices = branch if job.bounds.lanes else np.arange(len(best))
        return sorted(zip(indices.tolist(), best.tolist(), branch.tolist(), strict=True))

    @cached_property
    def _nodes(self) -> _Nodes:
        """Once the job has ended."""
        return self._gather()

    def _gather(self) -> _Nodes:
        parent, token, status = np.concatenate([step.links for step in self.steps]).T
        score, logprob = np.concatenate([step.values for step in self.steps]).T
        for nodes, late, _ in self._late:
            logprob[nodes] = late
        step = np.repeat(np.arange(len(self.steps)), [len(step.links) for step in self.steps])
        return _Nodes(parent, token, status, score, logprob, step)


def _path(nodes: _Nodes, node: int) -> np.ndarray:
    """The nodes that hold the tokens up to `node`."""
    path, parent = [], nodes.parent.data  # a memoryview is much quicker to index than the array
    while node >= 0:
        path.append(node)
        node = parent[node]
    found = np.array(path[::-1])
    return found[nodes.token[found] != KEEP]
