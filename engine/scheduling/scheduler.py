"""Which jobs run, and the rows and blocks that each holds."""

import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from decodelab.engine.kv.block_table import SequenceBlocks, TailBlocks
from decodelab.engine.kv.pool import Pool
from decodelab.engine.runner.prefill import Prefill
from decodelab.engine.runner.runner import Runner
from decodelab.engine.scheduling.forecast import Forecast
from decodelab.engine.scheduling.job import Job, OpenRequest
from decodelab.engine.scheduling.needs import Needs
from decodelab.engine.scheduling.pool_sizing import Sizing, free_bytes
from decodelab.engine.scheduling.roster import LONGEST, Roster

MOST_ROWS = {"cuda": 1024, "cpu": 256}  # at once, unless one job is wider; more would not use the device better
_COPIES = 3  # of a cache outside the pools, for which there must be room: a fork makes a second, and a pass needs more
_REPLAN_STEPS = 16


class Scheduler:
    """Jobs are running, paused with their blocks, or waiting without any, and in that order they are ever younger.

    All run until a pool that cannot grow runs short. Then the youngest pause, and lose their blocks only when the
    others need them. The oldest job always runs, so none starves.
    """

    def __init__(self, sizing: Sizing, reuse: bool, most_rows: int, prefill: Callable[[Runner], Prefill]) -> None:
        self.running: dict[Job, None] = {}
        self.paused, self.waiting = OrderedDict[Job, None](), OrderedDict[Job, None]()
        self.rosters: dict[OpenRequest, Roster] = {}  # of the open requests
        self.rows = 0  # the last row that it has ever handed out; row 0 is padding
        self.lenders: list[Scheduler] = []  # others that use the same cache
        self.evicted: list[Job] = []  # they have lent their blocks, and must be preempted before the next step
        self._sizing, self._reuse, self._most_rows, self._prefill = sizing, reuse, most_rows, prefill
        self._serials, self._free_rows = 0, list[int]()
        self._needs = Needs(self.rosters, reuse)
        self._short: set[Pool] = set()
        self._suspects = 0  # the jobs up to this serial run one call at a time
        self._forecast, self._replan_in = Forecast(), 0.0

    def roster_for(self, request: OpenRequest) -> Roster:
        return Roster(request, (self._sizing.fixed or math.inf) if self._reuse else 0)

    def add(self, request: OpenRequest, roster: Roster) -> None:
        if not self.rosters:
            self._forecast, self._short = Forecast(), set()
        request.jobs = {Job(request, sample, self._serials + 1 + sample): None for sample in range(request.samples)}
        self._serials += request.samples
        self.rosters[request], self._replan_in = roster, 0
        self.waiting.update(request.jobs)
        longest = min(len(request.ids) + request.options.max_new_tokens, request.runner.model.context.tokens)
        if each := sum(runner.row_bytes(longest) for runner in request.runners):  # no pool can preempt for those
            self._most_rows = min(self._most_rows, free_bytes(request.runner.model.device) // (_COPIES * each))

    def admit(self) -> list[Job]:
        """Open the jobs that start or go on now, and compute their prompts. The caller must then `run` them.

        If a job could not start although it had the pools to itself, its request has an error.
        """
        self._replan_in -= 1
        if self._short and self.running and self._replan_in > 0:
            return []
        wave = self._next_in_line()
        if wave and not self._short:
            self._short.update(self._sizing.provide(self._needs.of_wave(wave), early=True))
        if self._short:
            wave = self._replan(wave)
            if not self.paused and len(wave) == len(self.waiting):
                self._short.clear()
        prefills: dict[Runner, Prefill] = {}
        admitted: list[Job] = []
        for job in wave:
            alone = not self.running
            # A planned pass holds more of a sliding pool than its prompts keep.
            while (pool := self._open(job, prefills, alone)) and (_flush(prefills) or (alone and self._borrow())):
                pass
            if pool:
                self._short.add(pool)
                if alone:
                    self._refuse(job.request, pool)
                break
            self._needs.forget(job.request)
            admitted.append(job)
        _flush(prefills)
        return admitted

    def run(self, roster: Roster, jobs: Sequence[Job]) -> None:
        """`jobs` have been admitted, and have lines in their roster."""
        roster.note_blocks(jobs)
        for job in jobs:
            roster.set_running(job, True)

    def supply(self, rosters: Iterable[Roster]) -> bool:
        """Give the running jobs the tail blocks for their next step. Returns whether all have them."""
        for roster in rosters:
            if len(lines := roster.running) and (missing := roster.missing_blocks(lines)).any():
                if short := self._sizing.provide(dict(zip(roster.pools, missing.sum(0).tolist(), strict=True))):
                    self._short.update(short)
                    return False
                _hand_out(roster, lines, missing)
        return True

    def offer(self, roster: Roster, lines: np.ndarray, slots: np.ndarray | int) -> None:
        """Give them room for so many more `slots` [lines, pools], as far as that takes nothing from anybody."""
        missing = roster.missing_blocks(lines, slots)
        self._sizing.provide(dict(zip(roster.pools, missing.sum(0).tolist(), strict=True)))
        available = np.array([pool.blocks.available for pool in roster.pools])
        _hand_out(roster, lines, np.diff(np.minimum(missing.cumsum(0), available), axis=0, prepend=0))

    def widen(self, roster: Roster, width: int) -> None:
        """Give each job that has started so many rows."""
        roster.width, jobs = width, list(roster.jobs.values())
        for job in jobs:
            self._add_rows(job, width)
        roster.note_rows(jobs)

    def relieve(self) -> bool:
        """After `supply` has failed, with no step in flight. Returns whether to try it again.

        If not, one job is left, and has all that there is. Only the device can tell whether that is too little.
        """
        before = len(self.running)
        self._replan([], resume=False)
        if len(self.running) < before or self._close_idle_prompts():
            return True
        if self.paused or len(self.running) > 1:
            self.preempt(next(reversed(self.paused or self.running)))
            return True
        if self._borrow():
            return True
        roster = self.rosters[next(iter(self.running)).request]
        self.offer(roster, roster.running, 0)
        return False

    def preempt(self, job: Job) -> None:
        """The youngest job that holds blocks gives them up. None of its steps may be in flight."""
        self._stop(job)
        if not job.request.holders:
            job.request.close_prompts()
        job.preempted = True
        job.request.stats.preemptions += 1
        self.waiting[job] = None
        self.waiting.move_to_end(job, last=False)

    def retire(self, job: Job) -> None:
        """A step in flight may still write to its rows and blocks, but does so before their next owner starts."""
        request, roster = job.request, self.rosters[job.request]
        self._stop(job)
        self.waiting.pop(job, None)
        if job.line:
            if not request.error:
                self._forecast.note_end(roster["counts"].item(job.line, LONGEST))
            roster.leave(job)
        self._free_rows.extend(job.rows)
        self._replan_in -= 8 * _REPLAN_STEPS / (len(self.running) + 1)  # or when an eighth of them have ended
        if request.prompts and not (request.holders or request.prompts[0].is_open):  # it has lent them
            request.close_prompts()
        del request.jobs[job]
        if not request.jobs:
            request.close_prompts()
            self._needs.forget(request)
            del self.rosters[request]

    def preempt_evicted(self) -> None:
        """No step may be in flight."""
        evicted, self.evicted = self.evicted, []
        for job in evicted:
            if job.tails:
                self.preempt(job)

    @property
    def on_trial(self) -> OpenRequest | None:
        """The oldest request, if its call is running alone to see whether it caused an exception."""
        oldest = next(iter(self.rosters), None) if self._suspects else None
        return oldest if oldest and next(iter(oldest.jobs)).serial <= self._suspects else None

    def start_over(self, one_by_one: bool) -> None:
        """After an exception in the middle of a pass: all jobs wait, and will be computed again.

        If it is not known which call caused it, they run `one_by_one` until it comes again.
        """
        self._suspects = self._serials * one_by_one
        self.forget_blocks(list(self.rosters))
        jobs = [job for request in self.rosters for job in request.jobs]
        for job in jobs:
            self.rosters[job.request].set_running(job, False)
            job.preempted = True
        self.running, self.paused, self.waiting = {}, OrderedDict(), OrderedDict.fromkeys(jobs)

    @staticmethod
    def forget_blocks(requests: Sequence[OpenRequest]) -> None:
        """Take their blocks, whatever state an exception has left them in."""
        jobs = [job for request in requests for job in request.jobs]
        lost: list[SequenceBlocks | TailBlocks] = [prompt for request in requests for prompt in request.prompts]
        lost += [tail for job in jobs for tail in job.tails]
        for cache in {runner.cache for request in requests for runner in request.runners}:
            cache.repair(lost)
        for job in jobs:
            job.tails, job.request.prompts, job.request.holders = [], [], 0

    def lend(self) -> bool:
        """Free the main model's blocks of the youngest request that has any, perhaps in the middle of a step.

        That step has made its forward pass, and needs no keys any more but a companion's.
        """
        if self._close_idle_prompts():
            return True
        holders = [job for job in (*self.running, *self.paused) if job.tails[0].is_open]
        for job in reversed(holders):
            if job.request is holders[-1].request:
                job.tails[0].close()
                job.request.prompts[0].close()
                self.evicted.append(job)
        return bool(holders)

    def _borrow(self) -> bool:
        return any(lender.lend() for lender in self.lenders)

    def _stop(self, job: Job) -> None:
        """It runs no more, and holds no tail blocks."""
        self.running.pop(job, None)
        self.paused.pop(job, None)
        self.rosters[job.request].set_running(job, False)
        job.request.holders -= bool(job.tails)
        for tail in job.tails:
            tail.close()
        job.tails = []

    def _close_idle_prompts(self) -> bool:
        """A request keeps its prompts for its next samples, which are then the first to wait."""
        request = next(iter(self.waiting)).request if self.waiting else None
        if idle := bool(request and request.prompts and not request.holders):
            request.close_prompts()  # type: ignore[union-attr]
        return idle

    def _next_in_line(self) -> list[Job]:
        """The waiting jobs for which the row table has room."""
        wave, rows = [], self.rows - len(self._free_rows)
        trial = self.on_trial
        for job in self.waiting:
            if trial and job.request.stats is not trial.stats:
                break
            if not job.rows:
                width = self.rosters[job.request].width
                if rows and rows + width > self._most_rows:
                    break
                rows += width
            wave.append(job)
        return wave

    def _replan(self, wave: Sequence[Job], resume: bool = True) -> list[Job]:
        """Let as many of the oldest jobs run as the forecast allows. Returns those of `wave` that are among them."""
        self._replan_in = _REPLAN_STEPS
        jobs = [*self.running, *self.paused, *wave]
        demands, places = defaultdict(list), defaultdict(list)
        counted = defaultdict[Pool, set[bytes]](set)
        for place, job in enumerate(jobs):
            first = not job.request.prompts and not (place and jobs[place - 1].request is job.request)
            prompts = self._needs.prompt_blocks(job.request, counted) if first else Counter[Pool]()
            for pool in self._short.intersection([*prompts, *self.rosters[job.request].pools]):
                demands[pool].append(self._needs.demand(job, pool, prompts[pool]))
                places[pool].append(place)
        count = len(jobs) if resume else len(self.running)
        for pool, own in demands.items():
            count = min(count, [*places[pool], len(jobs)][self._forecast.count_that_fit(pool, own)])
        count, holders = max(1, count), jobs[: len(jobs) - len(wave)]
        self.running, self.paused = dict.fromkeys(holders[:count]), OrderedDict.fromkeys(holders[count:])
        for job in holders:
            self.rosters[job.request].set_running(job, job in self.running)
        return jobs[len(holders) : count]

    def _open(self, job: Job, prefills: dict[Runner, Prefill], alone: bool) -> Pool | None:
        """Give it rows and blocks, and plan its prompts' passes. Returns a pool instead if that has too little room."""
        request, roster = job.request, self.rosters[job.request]
        tails = dict(zip(roster.pools, self._needs.tail_blocks(job, least=alone), strict=True))
        needed, new = Counter(tails), []
        if not request.prompts or (roster.slides and any(prompt.has_slid for prompt in request.prompts)):
            if not request.holders:
                request.close_prompts()
            for runner, prefix in zip(request.runners, self._needs.prefixes(request), strict=True):
                prompt = SequenceBlocks(runner.cache, prefix, self._reuse or request.is_span)
                new.append((runner, prompt, spans := prompt.match()))
                needed.update(dict(zip(runner.cache.pools, prompt.wanted(spans), strict=True)))
        if short := self._sizing.provide(needed):
            return short[0]
        if alone:
            for pool, wish in zip(roster.pools, self._needs.tail_blocks(job), strict=True):
                tails[pool] = min(wish, tails[pool] + pool.blocks.available - needed[pool])

        if new:
            request.close_prompts()  # its running samples go on with the new ones
            request.prompts = [prompt for _, prompt, _ in new]
        found = [prompt.open(spans) for _, prompt, spans in new]
        job.tails = [TailBlocks(runner.cache) for runner in request.runners]
        request.holders += 1
        for blocks, (pool, count) in zip(job.blocks(), tails.items(), strict=True):
            blocks.extend(pool.blocks.take() for _ in range(count))
        for place, (runner, prompt, _) in enumerate(new):
            prefill = prefills.get(runner) or prefills.setdefault(runner, self._prefill(runner))
            root = len(prompt.prefix.tokens) + 1 - request.earlier if request.earlier else 0
            continued = request.continues() if request.continues and runner is request.runner else None
            runner.admit(prompt, root)
            found[place] += prefill.add(prompt, request, root, continued)
        if new:
            computed = len(request.source) + len(request.prompt) - 1 - found[0]
            request.stats.prefill_tokens += computed
            if request.cached_tokens is None:
                request.cached_tokens = found[0]
            else:
                request.stats.recomputed_tokens += computed
        self._add_rows(job, roster.width)
        del self.waiting[job]
        self.running[job] = None
        return None

    def _add_rows(self, job: Job, width: int) -> None:
        while len(job.rows) < width:
            self.rows += not self._free_rows
            job.rows.append(self._free_rows.pop() if self._free_rows else self.rows)

    def _refuse(self, request: OpenRequest, pool: Pool) -> None:
        job = next(iter(request.jobs))
        request.close_prompts()
        tails = dict(zip(self.rosters[request].pools, self._needs.tail_blocks(job, least=True), strict=True))
        tokens = (self._needs.prompt_blocks(request, defaultdict(set))[pool] + tails.get(pool, 0)) * pool.block_size
        request.fail(self._sizing.shortage(f"the request needs {tokens} tokens of cache", pool, 0))


def _hand_out(roster: Roster, lines: np.ndarray, missing: np.ndarray) -> None:
    for pool, counts in enumerate(missing.T):
        if counts.any():
            roster.add_blocks(lines[counts > 0], pool, counts[counts > 0])


def _flush(prefills: dict[Runner, Prefill]) -> bool:
    flushed = [prefill.flush() for prefill in prefills.values()]
    return any(flushed)
