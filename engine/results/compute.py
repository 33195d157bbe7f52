"""The work that a request needs, and the meter that takes work done elsewhere to the request that asked for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class Compute:
    """What an algorithm needs of all its models, whatever the batch, the pool or the prefix cache."""

    rows: int = 0
    """Outputs of a model's head: next-token distributions, and a reward model's numbers."""
    tokens: int = 0
    """Tokens that went through a model, with those of prompts."""
    flops: int = 0
    """Two for each multiplication by a weight, and those of attention over the context."""

    def __add__(self, other: "Compute") -> "Compute":
        return Compute(self.rows + other.rows, self.tokens + other.tokens, self.flops + other.flops)


class Meter:
    """Adds up what is charged to it, from any thread."""

    def __init__(self) -> None:
        self._charges: list[Compute] = []

    @property
    def total(self) -> Compute:
        return sum(self._charges, Compute())

    def charge(self, compute: Compute) -> None:
        self._charges.append(compute)


_current = ContextVar[Meter | None]("meter", default=None)


@contextmanager
def metered(meter: Meter | None = None) -> Iterator[Meter]:
    """Inside, and in the tasks that start there, work is charged to this meter and not to any outer one."""
    meter = meter or Meter()
    token = _current.set(meter)
    try:
        yield meter
    finally:
        _current.reset(token)


def charge(compute: Compute) -> None:
    """To the innermost meter, if there is one."""
    if meter := _current.get():
        meter.charge(compute)
