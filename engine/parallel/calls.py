"""An engine's calls as a script sees them: every rank makes each one, rank 0 runs it, and all get its outcome."""

import asyncio
import hashlib
import io
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from decodelab.engine.inputs.request import Request
from decodelab.engine.parallel.failures import portable
from decodelab.engine.parallel.mirror import Letter, Mirror

T = TypeVar("T")

_inside = ContextVar("inside a shared call", default=False)


def is_within_a_call() -> bool:
    return _inside.get()


class Signature(NamedTuple):
    """What the ranks compare, to be sure that they mean the same call."""

    method: str
    arguments: str = ""

    @classmethod
    def of(cls, method: str, *arguments: object) -> "Signature":
        return cls(method, hashlib.sha256(repr(_plain(arguments)).encode(errors="replace")).hexdigest())


class _Outcome(NamedTuple):
    signature: Signature
    value: bytes = b""
    error: BaseException | None = None


class SharedCalls:
    """Calls are matched by their order, so only those of one thread are shared.

    A call from another thread, or from inside a call, is rank 0's own. The followers serve it while they are in a call.
    """

    def __init__(self, mirror: Mirror, device: torch.device) -> None:
        self._mirror, self._device, self._thread = mirror, device, threading.current_thread()

    @property
    def shares_next(self) -> bool:
        return not _inside.get() and threading.current_thread() is self._thread

    def run(self, signature: Signature, work: Callable[[], T]) -> T:
        if not self.shares_next:
            self._check_leads()
            return work()
        number = next(self._mirror.calls)
        if self._mirror.follows:
            self._follow_until(number)
            return self._received(number, signature)
        with self._publishing(number, signature) as values:
            values.append(work())
        return values[0]

    async def run_async(self, signature: Signature, work: Callable[[], Awaitable[T]]) -> T:
        if not self.shares_next:
            self._check_leads()
            return await work()
        number = next(self._mirror.calls)
        if not self._mirror.follows:
            with self._publishing(number, signature) as values:
                values.append(await work())
            return values[0]
        try:
            while number not in self._mirror.letters:
                await asyncio.sleep(0)  # other tasks make their calls, or take their outcomes
                if number not in self._mirror.letters:
                    self._follow_one()
        except asyncio.CancelledError:  # rank 0 may still need this one
            self._follow_until(number)
            del self._mirror.letters[number]
            raise
        return self._received(number, signature)

    def _check_leads(self) -> None:
        if self._mirror.follows:
            with self._mirror.ranks.failures.fatal():
                raise RuntimeError(
                    "only rank 0 may call a sharded engine from another thread than the one that made it"
                )

    def _follow_until(self, number: int) -> None:
        while number not in self._mirror.letters:
            self._follow_one()

    def _follow_one(self) -> None:
        with _within_a_call():
            self._mirror.follow()

    @contextmanager
    def _publishing(self, number: int, signature: Signature) -> Iterator[list[Any]]:
        """The followers get the value that is put into the list, or else the exception."""
        values, failures = list[Any](), self._mirror.ranks.failures
        try:
            with _within_a_call():
                yield values
        except (Exception, asyncio.CancelledError) as error:
            if not failures.has_failed:
                self._mirror.send(Letter(number, _Outcome(signature, error=portable(error, "raised on rank 0"))))
            raise
        except BaseException:  # an interrupt may have come between an order and rank 0's part of it
            with failures.fatal():
                raise
        self._mirror.send(Letter(number, _outcome(signature, values[0])))

    def _received(self, number: int, own: Signature) -> Any:
        outcome: _Outcome = self._mirror.letters.pop(number)
        if (theirs := outcome.signature) != own:
            differs = "with other arguments" if theirs.method == own.method else f"where rank 0 called {theirs.method}"
            with self._mirror.ranks.failures.fatal():
                raise ValueError(
                    f"rank {self._mirror.ranks.rank} called {own.method} {differs}. The ranks of a sharded engine must "
                    "make the same calls in the same order"
                )
        if outcome.error is not None:
            raise outcome.error
        return torch.load(io.BytesIO(outcome.value), self._own_place, weights_only=False)

    def _own_place(self, storage: Any, location: str) -> Any:
        return storage if location == "cpu" else storage.to(device=self._device)


@contextmanager
def _within_a_call() -> Iterator[None]:
    outer = _inside.get()
    _inside.set(True)
    try:
        yield
    finally:
        _inside.set(outer)


def _outcome(signature: Signature, value: object) -> _Outcome:
    try:
        torch.save(value, pickled := io.BytesIO())
    except Exception as error:
        cause = f"rank 0 cannot send what {signature.method} returned, since that cannot be pickled: {error}"
        return _Outcome(signature, error=TypeError(cause))
    return _Outcome(signature, pickled.getvalue())


def _plain(value: object) -> object:
    """Of any other object only its class counts. It may have a state, which changes on rank 0 alone."""
    if isinstance(value, Request):
        return _plain([value.prompt, value.strategy, value.options])
    if isinstance(value, list | tuple):
        return [_plain(one) for one in value]
    if isinstance(value, Mapping):
        return {str(name): _plain(one) for name, one in value.items()}
    if isinstance(value, np.ndarray | torch.Tensor) and value.ndim == 1:
        return value.tolist()
    return value if isinstance(value, str | int | float | None) else type(value).__name__
