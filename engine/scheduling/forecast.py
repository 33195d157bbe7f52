"""How many jobs can run on together in a pool that has run short.

Running all of them and preempting the youngest would compute a third of the tokens twice. This is the only place where
limits and the lengths seen so far count, and it decides only who waits.
"""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from decodelab.engine.kv.pool import Pool

_PAUSED_SHARE = 0.25  # of a pool, which paused jobs may keep rather than be computed again
_LEAST_HORIZON = 64  # tokens
_BURST = 0.25  # of a job's life: how far the jobs that end together may be ahead of an even pace
_PATIENCE = 4  # with no end seen, a job is expected to go on for so many times the age of the oldest


class Demand(NamedTuple):
    """A job in one pool. All are in tokens."""

    age: int
    limit: int
    in_use: int
    ceiling: float  # what a window lets it hold at most
    owned: int  # what its tail blocks hold now
    prompt: int  # what admitting it would add besides


class Forecast:
    """Learns from the jobs that end, for as long as the loop has work."""

    def __init__(self) -> None:
        self._ended = self._tokens = self._longest = 0

    def note_end(self, length: int) -> None:
        self._ended, self._tokens, self._longest = self._ended + 1, self._tokens + length, max(self._longest, length)

    def count_that_fit(self, pool: Pool, demands: Sequence[Demand]) -> int:
        """How many of the jobs, from the first on, would fit even when they hold most. The others would pause."""
        age, limit, in_use, ceiling, owned, prompt = np.array(demands, np.float64).T
        left = np.clip(limit - age, 1, horizon := self._horizon(age))
        rate = np.minimum(in_use / (age + 1), np.maximum(0, ceiling - in_use) / left)
        room = pool.blocks.available * pool.block_size + owned.sum()
        most_paused = _PAUSED_SHARE * pool.blocks.size * pool.block_size

        def too_many(count: int) -> bool:
            # The use peaks just before some job ends, when those that end no sooner are all there.
            order = np.argsort(-left[:count])
            peak = ((in_use[order] + pool.block_size).cumsum() + rate[order].cumsum() * left[order]).max()
            return peak + prompt[:count].sum() + min(owned[count:].sum(), most_paused) > room

        # Jobs that run to their limits together would leave the pool half empty on average. So their ends are spread
        # out, to the rate at which a full pool gets through such jobs.
        work = (in_use + rate * left) * (age + left) / 2 * (limit - age <= horizon)

        def too_close(count: int) -> bool:
            order = np.argsort(-left[:count])
            latest = left[order[0]]
            return (work[order].cumsum() > room * (latest - left[order] + _BURST * latest)).any()

        counts = range(1, len(demands) + 1)
        if not too_many(len(demands)):
            return len(demands)
        return min(bisect.bisect_left(counts, True, key=test) for test in (too_many, too_close))

    def _horizon(self, ages: np.ndarray) -> float:
        """How many more tokens to expect of a job, were it not for its limit."""
        cautious = max(_LEAST_HORIZON, _PATIENCE * ages.max(), self._longest)
        # The jobs that have not ended count too, or the first and shortest ends would set the mean.
        return max(1, min(cautious, (self._tokens + ages.sum()) / self._ended)) if self._ended else cautious
