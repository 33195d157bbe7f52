"""A request as the caller states it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from decodelab.engine.options import checked_options

if TYPE_CHECKING:
    from decodelab.engine.strategy import Strategy

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Text, token ids or chat messages."""


class Request:
    """A prompt with its own strategy and options. What it leaves out comes from the call to `generate`."""

    def __init__(
        self, prompt: Prompt, strategy: "Strategy | None" = None, *, id: str | None = None, **options: object
    ) -> None:
        if id is not None and not isinstance(id, str):
            raise TypeError(f"id must be a string, not {id!r}")
        self.prompt = prompt
        self.strategy = strategy
        self.id = id
        self.options: Mapping[str, Any] = checked_options(options)

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"Request({self.prompt!r}, {self.strategy!r}, id={self.id!r}{options})"
