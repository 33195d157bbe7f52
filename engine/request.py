"""A request as the caller states it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from decodelab.engine import checks

if TYPE_CHECKING:
    from decodelab.engine.strategy import Strategy

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Text, token ids or chat messages."""


def _token_or_none(name: str, value: object) -> int | None:
    return None if value is None else checks.integer(name, value, 0)


_CHECKS: dict[str, Callable[[str, object], object]] = {
    "max_new_tokens": partial(checks.integer, least=1),
    "min_new_tokens": partial(checks.integer, least=0),
    "eos_token_id": checks.token_ids,
    "ignore_eos": checks.boolean,
    "forced_bos_token_id": _token_or_none,
    "forced_eos_token_id": _token_or_none,
    "trace": checks.boolean,
}
OPTION_NAMES = tuple(_CHECKS)


def checked_options(options: Mapping[str, object]) -> dict[str, Any]:
    checks.known("option", options, OPTION_NAMES)
    return {name: _CHECKS[name](name, value) for name, value in options.items()}


@dataclass(frozen=True)
class Options:
    """A request's options, with nothing left to inherit."""

    max_new_tokens: int = 20
    min_new_tokens: int = 0
    eos_token_id: tuple[int, ...] = ()
    ignore_eos: bool = False
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | None = None
    trace: bool = False

    def __post_init__(self) -> None:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(f"min_new_tokens ({self.min_new_tokens}) exceeds max_new_tokens ({self.max_new_tokens})")

    def check_ids(self, vocab: int) -> None:
        for name in ("eos_token_id", "forced_bos_token_id", "forced_eos_token_id"):
            for token in checks.token_ids(name, getattr(self, name)):
                checks.integer(name, token, 0, vocab - 1)

    @property
    def eos(self) -> tuple[int, ...]:
        """The ids that end this request."""
        return () if self.ignore_eos else self.eos_token_id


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
