"""A request as the caller states it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from decodelab.engine.inputs.options import checked_options

if TYPE_CHECKING:
    from decodelab.engine.protocol.strategy import Strategy

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Text, token ids or chat messages."""


class Request:
    """A prompt with its own strategy and options. What it leaves out comes from the call to `generate`.

    `record` is for strategies and their scorers: whatever else is known of the prompt, such as its line in a data file.
    """

    def __init__(
        self,
        prompt: Prompt,
        strategy: "Strategy | None" = None,
        *,
        id: str | None = None,
        record: Mapping[str, Any] | None = None,
        **options: object,
    ) -> None:
        if record is not None and not isinstance(record, Mapping):
            raise TypeError(f"record must be a mapping, not {record!r:.80}")
        if id is not None and not isinstance(id, str):
            raise TypeError(f"id must be a string, not {id!r}")
        self.prompt = prompt
        self.strategy = strategy
        self.id = id
        self.record: Mapping[str, Any] = {} if record is None else record
        self.options: Mapping[str, Any] = checked_options(options)

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"Request({self.prompt!r}, {self.strategy!r}, id={self.id!r}{options})"
