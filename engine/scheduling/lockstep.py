"""Scheduling the jobs of a batch that runs in lockstep: they start, pause and are preempted as one."""

import itertools
from collections.abc import Iterable, Sequence

from decodelab.engine.kv.pool import Pool
from decodelab.engine.scheduling.job import Job, OpenRequest
from decodelab.engine.scheduling.scheduler import Scheduler

_CAUSE = "with callbacks or hooks all rows of a batch run together, and they need more tokens of cache"


class LockstepScheduler(Scheduler):
    """A batch's jobs arrive together, so they stand side by side in the order of age, and only one can be cut in two.

    Wherever the scheduler has drawn its line through a batch, this moves the line to one of the batch's ends.
    """

    def admit(self) -> list[Job]:
        admitted = super().admit()
        if not (admitted and _mates(admitted[-1], self.waiting)):
            return admitted
        last = admitted[-1]
        self.preempt(last)
        if not self.running and not self._borrow():
            self._refuse(last.request, next(iter(self._short)))
        return [job for job in admitted if job.tails]

    def preempt(self, job: Job) -> None:
        for mate in _mates(job, itertools.chain(reversed(self.paused), reversed(self.running))) or [job]:
            super().preempt(mate)

    def relieve(self) -> bool:
        """If a batch has all that there is, its requests fail."""
        first = next(iter(self.running))
        if self.paused or len(_mates(first, self.running)) < len(self.running):
            return super().relieve()
        if self._close_idle_prompts() or self._borrow():
            return True
        self._refuse(first.request, next(iter(self._short)))
        return False

    def _next_in_line(self) -> list[Job]:
        """A batch may pass the usual number of rows."""
        wave = super()._next_in_line()
        return wave + _mates(wave[-1], itertools.islice(self.waiting, len(wave), None)) if wave else wave

    def _replan(self, wave: Sequence[Job], resume: bool = True) -> list[Job]:
        chosen = super()._replan(wave, resume)
        for job in _mates(next(reversed(self.running)), self.paused) if self.running else ():
            del self.paused[job]
            self.running[job] = None
            self.rosters[job.request].set_running(job, True)
        if not (rest := _mates(chosen[-1], wave[len(chosen) :]) if chosen else []):
            return chosen
        older = chosen[: len(chosen) - len(_mates(rest[0], reversed(chosen)))]
        return older if older or self.running else chosen + rest

    def _refuse(self, request: OpenRequest, pool: Pool) -> None:
        if not request.lockstep:
            return super()._refuse(request, pool)
        mates = [one for one in self.rosters if one.lockstep is request.lockstep]
        tables = [table for one in mates for prompt in one.prompts for table in prompt.tables]
        own = {block for table in tables if table.pool is pool for block in table.blocks()}
        for job in itertools.chain.from_iterable(one.jobs for one in mates):
            pairs = zip(self.rosters[job.request].pools, job.blocks(), strict=False)
            own.update(*(blocks for holder, blocks in pairs if holder is pool))
        for one in mates:
            one.fail(self._sizing.shortage(_CAUSE, pool, len(own)))


def _mates(job: Job, jobs: Iterable[Job]) -> list[Job]:
    """The first of `jobs`, for as long as they are in lockstep with `job`."""
    batch = job.request.lockstep
    return list(itertools.takewhile(lambda one: one.request.lockstep is batch, jobs)) if batch else []
