"""The decoding loop, which requests join and leave at any step: schedule, run, process."""

import itertools
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from functools import partial

import numpy as np

from decodelab.engine.base.graphs import Graphs
from decodelab.engine.core.call import Call, Outcome, Progress
from decodelab.engine.core.history import History
from decodelab.engine.core.read_back import Transfer
from decodelab.engine.core.turns import Turns
from decodelab.engine.kv import generated
from decodelab.engine.processors.params import ProcessorParams
from decodelab.engine.runner.prefill import Prefill
from decodelab.engine.runner.runner import Runner
from decodelab.engine.scheduling.job import Job, OpenRequest
from decodelab.engine.scheduling.pool_sizing import Sizing
from decodelab.engine.scheduling.recompute import recompute
from decodelab.engine.scheduling.roster import Roster
from decodelab.engine.scheduling.scheduler import MOST_ROWS, Scheduler
from decodelab.engine.step.buffers import LEAST_TOKEN_BUFFER, GraphBuffers
from decodelab.engine.step.forward import Part, Scored, forward
from decodelab.engine.step.given_tokens import skip_ahead
from decodelab.engine.step.group import Group, group_key

_IDLE_GROUPS = 16  # whose state and graphs are kept for later calls


class Loop:
    """Runs the requests of any calls on one runner, and leaves news for each call. Its user holds the engine's lock."""

    def __init__(self, runner: Runner, sizing: Sizing, reuse: bool, chunk_size: int) -> None:
        self.runner, self.buffers, self.turns = runner, GraphBuffers(runner.model), Turns()
        self.calls: dict[Call, int] = {}  # those with open requests, and how many
        self.stepping = False
        self.in_strategies = False  # whether the step has made its forward pass, and is running the strategies
        self._sizing, self._reuse, self._chunk_size = sizing, reuse, chunk_size
        self._prefill_graphs = Graphs(runner.model.device)  # these outlive the buffers' growth
        sizing.graphs.update([self.buffers.graphs, self._prefill_graphs])
        self._reset()

    def _reset(self) -> None:
        prefill = partial(Prefill, chunk_size=self._chunk_size, graphs=self._prefill_graphs)
        self.scheduler = Scheduler(self._sizing, self._reuse, MOST_ROWS[self.runner.model.device.type], prefill)
        self._open: dict[OpenRequest, tuple[Call, Outcome, Group]] = {}
        self._groups: dict[Hashable, Group] = {}  # that have open requests
        self._idle_groups: dict[Hashable, Group] = {}
        self._histories: dict[Roster, History] = {}
        self._in_flight: deque[list[Transfer]] = deque()
        self._params, self._repack_at = ProcessorParams(), 0
        self._watched: set[Call] = set()  # the calls whose own code may patch the model
        self._streams = 0

    @property
    def runners(self) -> list[Runner]:
        return list(dict.fromkeys([self.runner, *(one for group in self._groups.values() for one in group.runners)]))

    def submit(self, call: Call) -> None:
        self._repack()
        for request in call.requests.values():
            if request.error:
                call.news.append(Outcome(request))
                continue
            if (group := self._groups.get(key := group_key(request))) is None:
                group = self._idle_groups.pop(key, None) or Group(key, self.buffers, self.scheduler, request)
                self._groups[key], self._histories[group.roster] = group, History()
            group.requests[request] = self._params.line(request)
            if call not in self.calls:
                self._streams += call.streams
                self._watched.update([call] * call.runs_users_code)
            self._open[request], self.calls[call] = (call, Outcome(request), group), self.calls.get(call, 0) + 1
            self.scheduler.add(request, group.roster)

    def end(self, request: OpenRequest) -> None:
        """Between steps: end a request that has an error, if it is open here."""
        for job in list(request.jobs) if request in self._open else ():
            self._end(job)

    def cancel(self, call: Call, error: BaseException | None = None) -> None:
        """Between steps: give back all that `call` holds. Its caller will raise `error`."""
        call.error = call.error or error
        for request in call.requests.values():
            if request in self._open:
                request.fail("the call has ended")
                self.end(request)
        _wake(call)

    def abandon(self, error: BaseException) -> None:
        """After an exception that may have come at any point: fail every call, and trust nothing but the ranges."""
        calls, self.calls = self.calls, {}
        requests = [request for call in calls for request in call.requests.values()]
        self.scheduler.forget_blocks(requests)
        self._sizing.drop_graphs()
        self._reset()
        for call in calls:
            call.error = call.error or error
            _wake(call)

    def rows_of(self, request_id: str) -> tuple[OpenRequest, list[list[int]]] | None:
        """The oldest open request with that id, and the generated tokens of each row that it holds."""
        for request, (_, _, group) in self._open.items():
            if request.id == request_id:
                history = self._histories[group.roster]
                trees = [history.tree(job.line) for job in request.jobs]
                return request, [row for tree in trees if tree for row in tree.held()] or [[]]
        return None

    def drop_idle_groups(self) -> None:
        self._idle_groups.clear()
        self._sizing.drop_graphs()

    def advance(self, driver: Call) -> None:
        """One step, on the thread of the call `driver`. An exception goes to the call that caused it."""
        try:
            self.stepping, trial = True, self.scheduler.on_trial
            suspect = trial and self._open[trial][0]
            try:
                parts = self._schedule()
                scored = forward(self.runner, self.buffers, parts) if parts else None
            except BaseException as error:
                if list(self.calls) == [driver]:
                    raise
                culprit = suspect if isinstance(error, Exception) else driver
                self._read_back_to(0)
                self.scheduler.start_over(one_by_one=culprit is None)
                return self.cancel(culprit, error) if culprit else None
            if scored is not None:
                self._run(parts, scored)
                self._read_back_to(self._may_run_ahead(parts))
        except BaseException as error:
            self.abandon(error)
            raise
        finally:
            self.stepping = self.in_strategies = False

    def _schedule(self) -> list[Part]:
        """Decide which jobs take the step, and give them all that they need for it."""
        scheduler = self.scheduler
        if self._watched and sum(runner.model.catch_up() for runner in self.runners):
            self._sizing.drop_graphs()
        self.runner.cache.release_dropped()
        for pool in self.runner.cache.pools:
            pool.blocks.peak = pool.blocks.held
        if scheduler.evicted:
            self._read_back_to(0)
            scheduler.preempt_evicted()
        self._start(scheduler.admit())
        groups = list(self._groups.values())
        for group in groups:
            if not group.capturable and (jobs := [job for job in _running(group.roster) if job.given]):
                self._skip_ahead(group.roster, jobs)
        while not scheduler.supply(group.roster for group in groups):
            if self._in_flight:  # some jobs may turn out to have ended
                self._read_back_to(0)
            elif not scheduler.relieve():
                break
        parts = [Part(group.roster, lines) for group in groups for lines in _alike(group) if len(lines)]
        self._count(parts)
        return parts

    def _start(self, admitted: Sequence[Job]) -> None:
        if admitted:
            self.buffers.send(self._params)
        by_group: dict[Group, list[Job]] = {}
        for job in admitted:
            by_group.setdefault(self._open[job.request][2], []).append(job)
        for group, jobs in by_group.items():
            roster = group.roster
            self.buffers.fit_table(self.scheduler.rows, len(roster.pools))
            resumed = [job for job in jobs if roster.has_stepped(job)]
            if fresh := [job for job in jobs if not roster.has_stepped(job)]:
                group.start(fresh)
            self.scheduler.run(roster, jobs)
            if resumed:
                self.buffers.fit_table(span=roster.span(np.array([job.line for job in resumed])))
                recompute(roster, resumed, self.buffers.table, self._chunk_size)
        self._end_failed(itertools.chain(admitted, itertools.islice(self.scheduler.waiting, 1)))

    def _skip_ahead(self, roster: Roster, jobs: Sequence[Job]) -> None:
        for job, nodes in skip_ahead(roster, jobs, self.scheduler, self.buffers, self._chunk_size):
            flat = {name: values.reshape(-1, *values.shape[2:]) for name, values in nodes.items()}
            self._histories[roster].nodes.extend(job.line, flat)
            for links in nodes["links"] if self._streams else ():
                self._stream(job, links)
        self._end_failed(jobs)

    def _count(self, parts: Sequence[Part]) -> None:
        calls = {}
        for part in parts:
            for request, rows in zip(part.requests, part.request_counts.tolist(), strict=True):
                calls[id(request.stats)] = request.stats
                request.stats.rows += rows
        pools = self.runner.cache.pools
        for stats in calls.values():
            stats.steps += 1
            for pool in pools:
                window, peak = pool.shape.window, pool.blocks.peak * pool.block_size
                stats.peak_by_window[window] = max(peak, stats.peak_by_window.get(window, 0))
            for pool in pools[:1]:
                stats.cache_tokens = pool.blocks.size * pool.block_size
                stats.peak_cache_tokens = stats.peak_by_window[pool.shape.window]

    def _run(self, parts: Sequence[Part], scored: Scored) -> None:
        """Launch each group's step. An exception there ends the calls of that group, and no others."""
        groups = {group.roster: group for group in self._groups.values()}
        transfers, failed, first_row = [], dict[Call, BaseException](), 0
        for part in parts:
            roster, lines = part.roster, part.lines
            try:
                if not (failed and all(self._open[request][0] in failed for request in part.requests)):
                    self.in_strategies = True
                    record = groups[roster].step(part, scored, first_row)
                    transfers.append(Transfer(part, record))
                    roster["steps"][lines] += 1
                    roster["in_flight"][lines] += 1
                    roster["nodes"][lines] += record.nodes["links"].shape[1]
            except BaseException as error:
                failed |= {self._open[request][0]: error for request in part.requests}
            first_row += int(part.counts.sum())
        self.in_strategies = False
        self._in_flight.append(transfers)
        for call, cause in failed.items():
            self.cancel(call, cause)

    def _may_run_ahead(self, parts: Sequence[Part]) -> bool:
        """Whether to launch the next step before reading this one, so that the device never waits for the host.

        The price is that a finished job is computed once more. At its length limit that is as good as certain.
        """
        return (
            self.runner.model.backend.static
            and all(part.requests[0].capturable for part in parts)
            and any((part.roster["steps"][part.lines] < part.roster["limit"][part.lines]).any() for part in parts)
        )

    def _read_back_to(self, steps: int) -> None:
        """Until only so many are in flight."""
        while len(self._in_flight) > steps:
            for transfer in self._in_flight.popleft():
                roster = transfer.roster
                if roster not in self._histories:
                    continue
                if stepped := transfer.read(self._histories[roster], self._sizing.shortage):
                    for line, links in zip(stepped.lines.tolist(), stepped.links, strict=True) if self._streams else ():
                        self._stream(roster.jobs[line], links)
                    for job in stepped.ended:
                        self.end(job.request) if job.request.error else self._end(job)

    def _stream(self, job: Job, links: np.ndarray) -> None:
        call = self._open[job.request][0]
        if call.streams_steps_of(job.request) and not job.request.error:
            call.news.append(Progress(job.request, job.sample, links[:, :3]))
            _wake(call)

    def _end_failed(self, jobs: Iterable[Job]) -> None:
        for request in {job.request: None for job in jobs if job.request.error}:
            self.end(request)

    def _end(self, job: Job) -> None:
        request = job.request
        call, outcome, group = self._open[request]
        roster = group.roster
        if job.line and (tree := self._histories[roster].tree(job.line)):
            outcome.trees[job.sample] = tree
            outcome.rows += roster["scored"].item(job.line)
            self._histories[roster].drop(job.line)
            if not request.error:
                tree.conclude(request.bounds, job.sample)
                if self._may_remember(job):
                    first_slots = [blocks[0] * roster.block_size for blocks in job.tails[0].blocks]
                    generated.remember(request.prompts[0], job.tails[0], tree.paths(request.prompt[-1], first_slots))
                if request.options.keep_cache and len(request.jobs) == 1 and request.prompts:
                    outcome.kept = request.prompts.pop(0)
        self.scheduler.retire(job)
        if not request.jobs:
            self._close(request)
            if call.error is None:  # a request that the call's exception has ended has no result
                call.news.append(outcome)
            _wake(call)

    def _may_remember(self, job: Job) -> bool:
        """Whether its keys lie where its tree says, and are those of the weights that the prefix cache stands for."""
        if not (self._reuse and self.runner.model.hashable and job.tails) or job.preempted:
            return False
        tail, prompt = job.tails[0], job.request.prompts[0]
        return tail.is_open and tail.epoch == prompt.epoch == self.runner.cache.epoch

    def _close(self, request: OpenRequest) -> None:
        call, _, group = self._open.pop(request)
        del group.requests[request]
        if not group.requests:
            del self._groups[group.key], self._histories[group.roster]
            if group.captured:
                if len(self._idle_groups) == _IDLE_GROUPS:
                    self.drop_idle_groups()
                self._idle_groups[group.key] = group
        self.calls[call] -= 1
        if not self.calls[call]:
            del self.calls[call]
            self._streams -= call.streams
            self._watched.discard(call)
            call.stats.graphs = len(self.buffers.graphs) + len(self._prefill_graphs)
        if not self._open:
            self._in_flight.clear()

    def _repack(self) -> None:
        """The token buffer only grows, so from time to time it starts anew with what the open requests need."""
        if self._open and self._params.size < self._repack_at:
            return
        self._params = ProcessorParams()
        for group in self._groups.values():
            group.requests = {request: self._params.line(request) for request in group.requests}
            if group.roster.jobs:
                group.describe(list(group.roster.jobs.values()))
        self.buffers.send(self._params)
        self._repack_at = max(LEAST_TOKEN_BUFFER // 2, 2 * self._params.size)


def _running(roster: Roster) -> list[Job]:
    return [roster.jobs[line] for line in roster.running.tolist()]


def _alike(group: Group) -> list[np.ndarray]:
    """The lines of its running jobs: those that their strategy steps, and those that have given tokens left."""
    lines = group.roster.running
    if group.capturable:
        return [lines]
    appending = np.array([bool(job.given) for job in _running(group.roster)], bool)
    return [lines[~appending], lines[appending]]


def _wake(call: Call) -> None:
    if wake := call.wake:
        wake()
