"""A program's trace: those of its spans, each hung on the token that it went on from."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from decodelab.engine.base.constants import KEEP
from decodelab.engine.inputs.request_spec import RequestSpec
from decodelab.engine.protocol.search import PathOutput
from decodelab.engine.records.token_tree import trace_of
from decodelab.engine.results.path import Path
from decodelab.engine.results.trace import Trace

_Key = tuple[int, ...]  # of the calls that a span is inside, of its own call, and which of its samples


class _Nodes(NamedTuple):
    """Some of one span's."""

    span: _Key
    numbers: np.ndarray


class Traces:
    """They stand in the order of their keys, so that the whole does not depend on which span ended first."""

    def __init__(self) -> None:
        self._spans: dict[_Key, tuple[Trace, list[_Nodes]]] = {}  # each with the token that it hangs on, if any

    def add(self, path: Path, key: _Key, trace: Trace, given: bool) -> list[_Nodes]:
        """That of a job after `path`. Returns the nodes of each of its outputs."""
        own = replace(
            trace,
            step=trace.step + path.segment.steps,
            fate=np.where(trace.fate == "finished", "parked", trace.fate),  # only the program finishes a path
            notes={**trace.notes, "given": np.ones(len(trace.step), bool)} if given else trace.notes,
            paths=[],
        )
        self._spans[key] = own, _nodes_of(path, max(0, path.length - 1))
        return [_Nodes(key, numbers) for numbers in trace.paths]

    def joined(self, spec: RequestSpec, outputs: Sequence[PathOutput]) -> Trace | None:
        if not self._spans:
            return None
        keys = sorted(self._spans)
        traces = [self._spans[key][0] for key in keys]
        firsts = dict(zip(keys, np.cumsum([0, *(len(trace.step) for trace in traces)]).tolist(), strict=False))

        def numbered(parts: Sequence[_Nodes]) -> list[int]:
            return [firsts[key] + number for key, numbers in parts for number in numbers.tolist()]

        paths = [numbered(_nodes_of(output.path, 0)) for output in outputs]
        roots = [[-1, *nodes][-1] for nodes in (*(numbered(self._spans[key][1]) for key in keys), *paths)]
        last_step = 1 + max(int(trace.step.max(initial=0)) for trace in traces)
        traces += [_end(last_step, output.score) for output in outputs]
        whole, places = trace_of(spec, traces, roots)
        return replace(whole, paths=[places[path] for path in paths], strategy=type(spec.strategy).__name__)


def _nodes_of(path: Path, start: int) -> list[_Nodes]:
    return [_Nodes(part.nodes.span, part.nodes.numbers[first:stop]) for part, first, stop in path.parts(start)]


def _end(step: int, score: float) -> Trace:
    """One node, which finishes the path that it hangs on."""
    columns = {"step": step, "parent": -1, "token": KEEP, "score": np.float32(score), "logprob": np.float32(0)}
    return Trace(**{name: np.array([value]) for name, value in columns.items()}, fate=np.array(["finished"]))  # type: ignore[arg-type]
