"""A request's search, as `trace=True` returns it. docs/tracing.md is its manual."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from decodelab.engine.base import checks
from decodelab.engine.results import trace_svg, trace_tokens
from decodelab.engine.results.deferred import deferrable
from decodelab.engine.results.trace_svg import Drawing

if TYPE_CHECKING:
    import pandas

_COLUMNS = ("step", "position", "parent", "token", "text", "score", "logprob", "total", "fate")


@deferrable("text")
@dataclass(frozen=True, kw_only=True, eq=False)
class Trace:
    """Every branch that a strategy did not drop, in the order made. Each array is [nodes]."""

    step: np.ndarray
    parent: np.ndarray
    """An earlier node, or -1 for the prompt."""
    token: np.ndarray
    """-1 where a row was carried over with KEEP."""
    score: np.ndarray
    fate: np.ndarray
    """Each "kept", "parked" or "finished", as of its own step. `to_frame` tells what became of it."""
    notes: dict[str, np.ndarray] = field(default_factory=dict)
    """What the strategy noted of each."""
    paths: list[np.ndarray] = field(default_factory=list)
    """For each output, the nodes of its tokens."""
    logprob: np.ndarray | None = field(default=None, repr=False)
    """The model's own, of each token; 0 for KEEP."""
    text: list[str] | None = field(default=None, repr=False)
    """What each token adds to its path's text, decoded when it is first read. None if the engine has no tokenizer."""
    strategy: str = "Strategy"
    """Its class's name."""

    def to_frame(self) -> "pandas.DataFrame":
        """A row for each token, under its node's number, with its `fate`: kept, pruned, finished or rejected."""
        import pandas

        tokens = trace_tokens.read(self)
        columns = {name: [getattr(token, name) for token in tokens.values()] for name in _COLUMNS}
        nodes = np.fromiter(tokens, np.int64)
        notes = {f"note_{name}" if name in columns else name: values[nodes] for name, values in self.notes.items()}
        return pandas.DataFrame(columns | notes, pandas.Index(nodes, name="node"))

    def parting(self, other: "Trace") -> int | None:
        """The first position at which the two searches held different paths, rejected guesses aside; or None."""
        return trace_tokens.parting(trace_tokens.read(self), trace_tokens.read(_checked(other))).position

    def draw(self, *, width: int = 16, length: int | None = None) -> Drawing:
        """At most `width` tokens at each of the first `length` positions. Outputs come first, then long paths."""
        return _draw([self], [self.strategy], width, length)

    def beside(
        self, other: "Trace", *, names: Sequence[str] | None = None, width: int = 16, length: int | None = None
    ) -> Drawing:
        """Both searches along the same positions, with marks where they part and where their first outputs do."""
        traces = [self, _checked(other)]
        if names is not None and (isinstance(names, str) or len(names) != 2):
            raise ValueError(f"names must be two texts, one for each trace, not {names!r}")
        return _draw(traces, names or [trace.strategy for trace in traces], width, length)

    def _repr_svg_(self) -> str:
        return self.draw().svg


def _checked(other: object) -> Trace:
    if not isinstance(other, Trace):
        raise TypeError(f"other must be the result.trace of a request with trace=True, not {type(other).__name__}")
    return other


def _draw(traces: Sequence[Trace], names: Sequence[str], width: int, length: int | None) -> Drawing:
    width, length = checks.integer("width", width, 1), None if length is None else checks.integer("length", length, 1)
    return trace_svg.draw([trace_tokens.read(trace) for trace in traces], list(map(str, names)), width, length)
