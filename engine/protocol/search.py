"""What the engine offers to a program. `Node` is the face that the program's author sees of it."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor

from decodelab.engine.inputs.request import Request
from decodelab.engine.results.output_text import FinishReason
from decodelab.engine.results.path import Path
from decodelab.engine.results.result import Output

SpanEnd = Literal["until", "length"]


class Place(NamedTuple):
    """A path, and how it came about."""

    path: Path
    finish_reason: FinishReason | None = None
    span_end: SpanEnd | None = None
    score: float | None = None
    extras: Mapping[str, Any] = MappingProxyType({})


@dataclass(frozen=True, kw_only=True)
class PathOutput(Output):
    """One that a program has made, and that still knows its path."""

    path: Path = field(compare=False, repr=False)


class Search(Protocol):
    """One request's tree of tokens. Each call has a `key`, which seeds its draws and tells it from all others."""

    @property
    def request(self) -> Request: ...

    @property
    def seed(self) -> int: ...

    @property
    def root(self) -> Path:
        """It has no tokens, unless the program is the strategy of another one's span."""

    @property
    def limit(self) -> int:
        """The most tokens on a path."""

    def text(self, place: Place) -> str | None: ...

    def output(self, place: Place, score: float, extras: dict[str, Any]) -> PathOutput: ...

    async def generate(
        self, place: Place, key: int, strategy: object, options: Mapping[str, object]
    ) -> list[Place]: ...

    async def extend(self, place: Place, key: int, given: str | Sequence[int]) -> Place: ...

    async def next_logprobs(self, place: Place, top: int | None) -> Tensor | list[tuple[int, float]]: ...


Main = Callable[[Search], Awaitable[list[PathOutput]]]
"""A program as the engine runs it."""
