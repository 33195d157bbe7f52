"""The work that a request needs, and the meter that takes work done elsewhere to the request that asked for it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from decodelab.engine.inputs.request_spec import RequestSpec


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
        self.charges: list[Sequence[Compute]] = []

    @property
    def total(self) -> Compute:
        return sum((part for parts in self.charges for part in parts), Compute())

    def charge(self, *parts: Compute) -> None:
        """One call's work, with a part for each of its inputs."""
        self.charges.append(parts)


_current = ContextVar[Meter | None]("meter", default=None)


def meter_of(spec: RequestSpec) -> Meter:
    """For the work that other models and engines do on behalf of this request."""
    return spec.memory.get(Meter) or spec.memory.setdefault(Meter, Meter())


def current_meter() -> Meter | None:
    return _current.get()


def charge(*parts: Compute) -> None:
    """To the innermost meter, if there is one."""
    if meter := _current.get():
        meter.charge(*parts)


@contextmanager
def metered(meter: Meter | None = None) -> Iterator[Meter]:
    """Inside, and in the tasks that start there, work is charged to this meter and not to any outer one."""
    meter = meter or Meter()
    token = _current.set(meter)
    try:
        yield meter
    finally:
        _current.reset(token)


@contextmanager
def shared_among(payers: Sequence[Meter | None]) -> Iterator[None]:
    """Inside runs code that serves several inputs at once. Each has a payer, or None for the present meter.

    A call with a part for each input is matched to them in order, and so are as many calls as there are inputs. Any
    other work is split evenly among the inputs.
    """
    outer, count = current_meter(), len(payers)
    if count and all(payer is payers[0] for payer in payers):
        with metered(payers[0] or outer):
            yield
        return
    with metered() as joint:
        yield
    matched = [parts for parts in joint.charges if len(parts) == count]
    if others := [sum(parts, Compute()) for parts in joint.charges if len(parts) != count]:
        matched.append(others if len(others) == count else _evenly(sum(others, Compute()), count))
    for parts in matched:
        for payer, part in zip(payers, parts, strict=True):
            if meter := payer or outer:
                meter.charge(part)


def _evenly(whole: Compute, count: int) -> list[Compute]:
    """Parts that add up to `whole`."""
    return [Compute(*((amount + place) // count for amount in vars(whole).values())) for place in range(count)]
