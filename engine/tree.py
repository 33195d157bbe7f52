"""A request's tree of tokens, as the host keeps it: an append-only table with a node for every branch."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from decodelab.engine import details
from decodelab.engine.job import Job
from decodelab.engine.result import Output, Trace
from decodelab.engine.strategy import KEEP
from decodelab.engine.table import Fate
from decodelab.engine.text import Reader

_FATE_NAMES = np.array(["kept", "parked", "finished"])


class Step(NamedTuple):
    """One request's part of a `Record`."""

    links: np.ndarray
    values: np.ndarray
    extras: Mapping[str, np.ndarray]
    details: Mapping[str, np.ndarray]
    rows: Mapping[str, Tensor]


class _Nodes(NamedTuple):
    parent: np.ndarray
    token: np.ndarray
    fate: np.ndarray
    score: np.ndarray
    logprob: np.ndarray
    step: np.ndarray


class Tree:
    """Steps are only noted as they come; paths are walked once, for the outputs that the result holds."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._late: list[tuple[np.ndarray, np.ndarray]] = []

    def amend(self, nodes: np.ndarray, logprobs: np.ndarray) -> None:
        """Log-probabilities that came a step after their nodes."""
        self._late.append((nodes[nodes >= 0], logprobs[nodes >= 0]))

    def outputs(self, job: Job, reader: Reader) -> list[Output]:
        nodes = self._nodes
        finished = np.flatnonzero(nodes.fate == Fate.FINISHED)
        best = finished[np.argsort(-nodes.score[finished], kind="stable")[: job.bounds.outputs]]
        branch = best - nodes.step.searchsorted(nodes.step[best])
        indices = branch if job.bounds.lanes else np.arange(len(best))
        fields = {name: np.concatenate([step.details[name] for step in self.steps]) for name in self.steps[0].details}

        def output(index: int, end: int, column: int) -> Output:
            path = self._path(end)
            ids, logprobs = nodes.token[path].tolist(), nodes.logprob[path].tolist()
            text, reason = reader.finish(ids)
            return Output(
                id=f"{index}_{job.id}",
                index=index,
                token_ids=ids,
                text=text,
                score=nodes.score.item(end),
                logprob=math.fsum(logprobs),
                token_logprobs=logprobs,
                finish_reason=reason,
                extras={name: values.item(column) for name, values in self.steps[nodes.step[end]].extras.items()},
                details=details.assemble({k: v[path].tolist() for k, v in fields.items()}) if fields else None,
            )

        return [output(*found) for found in sorted(zip(indices.tolist(), best.tolist(), branch.tolist(), strict=True))]

    def trace(self) -> Trace:
        nodes = self._nodes
        shown = nodes.fate != Fate.DROPPED
        renumbered = np.append(shown.cumsum() - 1, -1)  # the last entry serves the parent -1
        return Trace(
            step=nodes.step[shown],
            parent=renumbered[nodes.parent[shown]],
            token=nodes.token[shown],
            score=nodes.score[shown],
            fate=_FATE_NAMES[nodes.fate[shown]],
        )

    def rows(self, name: str) -> tuple[Tensor, ...]:
        return tuple(step.rows[name] for step in self.steps)

    @cached_property
    def _nodes(self) -> _Nodes:
        parent, token, fate = np.concatenate([step.links for step in self.steps]).T
        score, logprob = np.concatenate([step.values for step in self.steps]).T
        for nodes, late in self._late:
            logprob[nodes] = late
        step = np.repeat(np.arange(len(self.steps)), [len(step.links) for step in self.steps])
        return _Nodes(parent, token, fate, score, logprob, step)

    def _path(self, node: int) -> np.ndarray:
        """The nodes that hold the tokens up to `node`."""
        parent, path = self._nodes.parent, []
        while node >= 0:
            path.append(node)
            node = parent.item(node)
        nodes = np.array(path[::-1])
        return nodes[self._nodes.token[nodes] != KEEP]
