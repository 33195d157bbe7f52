"""An event loop for the programs of a call that blocks."""

import asyncio
from collections.abc import Collection, Coroutine
from typing import Any

_GRACE = 1.0  # seconds for cancelled tasks to clean up


class PrivateLoop:
    """It runs on its caller's thread, even if that is inside another event loop, as a notebook's cells are."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()

    def run(self, coroutine: Coroutine[Any, Any, None]) -> None:
        blocked = asyncio._get_running_loop()
        asyncio._set_running_loop(None)
        try:
            self._loop.run_until_complete(coroutine)
        finally:
            asyncio._set_running_loop(blocked)

    def close(self) -> None:
        try:
            self.run(cancel(asyncio.all_tasks(self._loop)))
            self.run(self._loop.shutdown_asyncgens())
        finally:
            self._loop.close()


async def cancel(tasks: Collection[asyncio.Task[Any]]) -> None:
    """A task that will not end is left behind, so that no program can keep its call from returning."""
    for task in tasks:
        if not task.cancelling():
            task.cancel()
    if tasks:
        await asyncio.wait(tasks, timeout=_GRACE)
