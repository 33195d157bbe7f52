"""How callers share a loop. The engine has no thread of its own: one of the callers that wait takes the steps."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from decodelab.engine.core.call import Call


class FairLock:
    """Re-entrant. A thread that lets go of it cannot take it again before one that was waiting."""

    def __init__(self) -> None:
        self._lock, self._turnstile = threading.RLock(), threading.Lock()

    @property
    def is_mine(self) -> bool:
        return self._lock._is_owned()  # type: ignore[attr-defined]

    def held(self) -> AbstractContextManager[object]:
        """For a `with` statement. That is the lock's own, so no interrupt can come between it and its release."""
        if not self.is_mine:
            with self._turnstile, self._lock:
                pass
        return self._lock

    def if_free(self, function: Callable[[], object]) -> None:
        """For a finaliser, which may run inside any other lock and so must not wait for long."""
        if not self.is_mine and self._lock.acquire(timeout=0.5):
            try:
                function()
            finally:
                self._lock.release()


def waker(event: asyncio.Event) -> Callable[[], None]:
    """Sets an event of the running event loop, from any thread."""
    event_loop, thread = asyncio.get_running_loop(), threading.get_ident()

    def wake() -> None:
        with suppress(RuntimeError):  # the event loop has been closed
            if threading.get_ident() == thread:  # which saves a system call
                event.set()
            else:
                event_loop.call_soon_threadsafe(event.set)

    return wake


class Turns:
    """Of the threads that wait for news from one loop, the first drives it, and the others sleep.

    The tasks of each event loop form a queue of their own, since an event loop may be blocked or stopped.
    """

    def __init__(self) -> None:
        self._queues: dict[asyncio.AbstractEventLoop | None, OrderedDict[Call, None]] = {}
        self._guard = threading.RLock()

    def wait(self, call: Call, step: Callable[[], None], may_sleep: bool) -> None:
        """Until `call` has news. A caller that has the engine's lock must not sleep, since nobody else can drive."""
        woken = threading.Event()
        with self._queued(call, None, woken.set) as queue:
            while not call.has_news:
                if not may_sleep or self._is_first(queue, call):
                    step()
                else:
                    woken.wait()
                    woken.clear()

    async def wait_async(self, call: Call, step: Callable[[], None]) -> None:
        woken = asyncio.Event()
        with self._queued(call, asyncio.get_running_loop(), waker(woken)) as queue:
            while not call.has_news:
                if self._is_first(queue, call):
                    await asyncio.sleep(0)  # other tasks may join the step
                    step()
                else:
                    await woken.wait()
                    woken.clear()

    def forget(self, call: Call) -> None:
        """An interrupt may have kept it from leaving its queue."""
        with self._guard:
            for host in [host for host, queue in self._queues.items() if call in queue]:
                self._leave(call, host)

    def _is_first(self, queue: OrderedDict[Call, None], call: Call) -> bool:
        with self._guard:
            return next(iter(queue)) is call

    @contextmanager
    def _queued(
        self, call: Call, host: asyncio.AbstractEventLoop | None, wake: Callable[[], object]
    ) -> Iterator[OrderedDict[Call, None]]:
        try:
            with self._guard:
                queue = self._queues.setdefault(host, OrderedDict())
                queue[call], call.wake = None, wake
            yield queue
        finally:
            self._leave(call, host)

    def _leave(self, call: Call, host: asyncio.AbstractEventLoop | None) -> None:
        with self._guard:
            queue, call.wake = self._queues.get(host, OrderedDict()), None
            queue.pop(call, None)
            if not queue:
                self._queues.pop(host, None)
            elif wake := next(iter(queue)).wake:
                wake()
