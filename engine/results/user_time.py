"""Counting the time that a call spends in its caller's code."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from decodelab.engine.results.result import Stats


@contextmanager
def users_time(stats: Stats) -> Iterator[None]:
    """It may be nested, as when a strategy's step runs a processor, and then counts once."""
    before, start = stats.user_seconds, time.perf_counter()
    try:
        yield
    finally:
        stats.user_seconds = before + time.perf_counter() - start
