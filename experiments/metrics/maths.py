"""Answers that math-verify extracts and compares, for metrics and for votes."""

import functools
import threading
from typing import Any

from decodelab.experiments.config.errors import needs_extra
from decodelab.experiments.metrics.extractors import final_part

_SECONDS = 5  # for one parse or comparison; sympy may never end on a tower of powers


class MathAnswer:
    """Equal to any that math-verify accepts for it or that accepts it, so `1/2` and `0.5` are one key of a dict."""

    def __init__(self, parsed: list[Any]) -> None:
        self.parsed, self.source = parsed, repr(parsed)
        self._verdicts = {self.source: True}  # a prompt's samples repeat a few answers many times

    def accepts(self, answer: object) -> bool:
        """As the reference. That is not symmetric: the reference `1` accepts `x = 1`."""
        if not isinstance(answer, MathAnswer):
            return False
        if answer.source not in self._verdicts:
            self._verdicts[answer.source] = _library().verify(self.parsed, answer.parsed, timeout_seconds=_limit())
        return self._verdicts[answer.source]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MathAnswer) and (self.accepts(other) or other.accepts(self))

    def __hash__(self) -> int:
        return 0  # equal answers have no common form

    def __repr__(self) -> str:
        return self.source


def math_answer(text: str) -> MathAnswer | None:
    """What math-verify finds in `text`, or after GSM8K's mark `#### `. Bare mathematics needs no dollar signs."""
    return _found(text)


@functools.lru_cache(maxsize=1024)  # each metric asks for the same texts
def _found(text: str) -> MathAnswer | None:
    part, is_bare = final_part(text)
    parsed = _library().parse(f"${part}$" if is_bare else part, parsing_timeout=_limit())
    return MathAnswer(parsed) if parsed else None


def _limit() -> int | None:
    """Its time-outs are signals, which only the main thread gets."""
    return _SECONDS if threading.current_thread() is threading.main_thread() else None


@functools.cache
def _library() -> Any:
    try:
        import math_verify
    except ImportError as error:
        raise ValueError(needs_extra("math_answer", "math")) from error
    return math_verify
