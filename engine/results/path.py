"""The paths of a program: immutable, and sharing all that they have in common."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import reduce
from operator import attrgetter, iadd
from typing import Any

from decodelab.engine.results.result import TokenDetails

_MOST_MERGED = 64


@dataclass(eq=False, slots=True, kw_only=True)
class Segment:
    """The tokens that one call has added, after the first `start` of the path to the end of `before`."""

    before: "Segment | None" = None
    start: int = 0
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    details: Callable[[], list[TokenDetails] | None] | None = None
    given: bool = False
    fed_embeddings: bool = False  # as in `Output`; no segment can follow such a one
    steps: int = 0  # of that call, and of those that it has built on
    keys: Any = None  # where the cache may still have them
    nodes: Any = None  # where a trace has them


class Path:
    """The tokens after a prompt, up to a place in their last `segment`."""

    __slots__ = ("_carried", "length", "memory", "segment")

    def __init__(self, segment: Segment, length: int, carried: dict[Hashable, tuple[int, Any]] | None = None) -> None:
        self.segment, self.length, self._carried = segment, length, carried or {}
        self.memory: dict[Hashable, Any] = {}  # what is known of just this path

    def then(self, ids: list[int], steps: int, **fields: Any) -> "Path":
        """With a further segment, whose call took so many `steps`."""
        segment = Segment(before=self.segment, start=self.length, ids=ids, steps=self.segment.steps + steps, **fields)
        return Path(segment, self.length + len(ids), self._carried.copy())

    def then_given(self, token: int, logprob: float, keys: Any) -> "Path":
        """With one token, of one step. Those with the same `keys` share segments, so that a long path has few."""
        last, count = self.segment, self.length - self.segment.start
        if last.keys is not keys or count >= _MOST_MERGED:
            return self.then([token], 1, logprobs=[logprob], given=True, keys=keys)
        ids, logprobs, steps = [*last.ids[:count], token], [*last.logprobs[:count], logprob], last.steps + 1
        merged = Segment(
            before=last.before, start=last.start, ids=ids, logprobs=logprobs, given=True, steps=steps, keys=keys
        )
        return Path(merged, self.length + 1, self._carried.copy())

    def cut(self, length: int) -> "Path":
        if length == self.length:
            return self
        segment = self.segment
        while segment.before and segment.start >= length:
            segment = segment.before
        return Path(segment, length, {key: known for key, known in self._carried.items() if known[0] <= length})

    def ids(self, start: int = 0) -> list[int]:
        return self._joined(attrgetter("ids"), start)

    def logprobs(self, start: int = 0) -> list[float]:
        return self._joined(attrgetter("logprobs"), start)

    def given(self, start: int = 0) -> list[bool]:
        return self._joined(lambda segment: [segment.given] * len(segment.ids), start)

    def details(self, start: int = 0) -> list[TokenDetails | None]:
        return self._joined(lambda one: (one.details and one.details()) or [None] * len(one.ids), start)

    def parts(self, start: int = 0) -> list[tuple[Segment, int, int]]:
        """Each segment, with the start and the stop of its tokens that lie on the path from `start` on."""
        parts, segment, stop = [], self.segment, self.length
        while stop > start and segment.before:
            parts.append((segment, start - segment.start if start > segment.start else 0, stop - segment.start))
            segment, stop = segment.before, segment.start
        return parts[::-1]

    def fold(
        self, key: Hashable, start: int, first: Callable[[], Any], advance: Callable[[Any, list[int]], Any]
    ) -> Any:
        """`advance(first(), ids(start))`. Later paths go on from the result, so each token is read only once."""
        done, value = self._carried.get(key) or (start, first())
        if done < self.length:
            value = advance(value, self.ids(done))
        self._carried[key] = self.length, value
        return value

    def _joined(self, values_of: Callable[[Segment], list[Any]], start: int) -> list[Any]:
        pieces, segment, stop = [], self.segment, self.length
        while stop > start and segment.before:
            values = values_of(segment)
            pieces.append(values if segment.start + len(values) == stop else values[: stop - segment.start])
            segment, stop = segment.before, segment.start
        joined: list[Any] = reduce(iadd, reversed(pieces), [])
        return joined[start - stop :] if start > stop else joined
