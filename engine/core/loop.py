"""The decoding loop, which requests join and leave at any step: schedule, run, process."""

import itertools
from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from decodelab.engine.base.graphs import Graphs
from decodelab.engine.core.call import Call, Outcome, Progress
from decodelab.engine.core.groups import Groups
from decodelab.engine.core.turns import Turns
from decodelab.engine.core.walks import Walks
from decodelab.engine.kv import generated
from decodelab.engine.records.read_back import Transfer
from decodelab.engine.runner.prefill import Prefill
from decodelab.engine.runner.runner import Runner
from decodelab.engine.scheduling.job import Job, OpenRequest
from decodelab.engine.scheduling.lockstep import LockstepScheduler
from decodelab.engine.scheduling.pool_sizing import Sizing
from decodelab.engine.scheduling.recompute import recompute
from decodelab.engine.scheduling.roster import Roster
from decodelab.engine.scheduling.scheduler import MOST_ROWS, Scheduler
from decodelab.engine.step import accounting
from decodelab.engine.step.buffers import GraphBuffers
from decodelab.engine.step.forward import Scored, forward
from decodelab.engine.step.given_tokens import skip_ahead
from decodelab.engine.step.group import Group
from decodelab.engine.step.shares import Share, shares_of


class Loop:
    """Runs the requests of any calls on one runner, and leaves news for each call. Its user holds the engine's lock."""

    def __init__(self, runner: Runner, sizing: Sizing, reuse: bool, chunk_size: int) -> None:
        self.runner, self.buffers, self.turns = runner, GraphBuffers(runner.model), Turns()
        self.calls: dict[Call, None] = {}  # those with open requests
        self.stepping = False
        self.in_strategies = False  # whether the step has made its forward pass, and is running the strategies
        self._sizing, self._reuse, self._chunk_size = sizing, reuse, chunk_size
        self._prefill_graphs = Graphs(runner.model.device)  # these outlive the buffers' growth
        sizing.graphs.update([self.buffers.graphs, self._prefill_graphs])
        self._reset()

    def _reset(self) -> None:
        prefill = partial(Prefill, chunk_size=self._chunk_size, graphs=self._prefill_graphs)
        most_rows = MOST_ROWS[self.runner.model.device.type]
        self.scheduler: Scheduler = LockstepScheduler(self._sizing, self._reuse, most_rows, prefill)
        self._open: dict[OpenRequest, tuple[Call, Outcome, Group]] = {}
        self._groups = Groups(self.buffers, self._sizing.drop_graphs)
        self._in_flight: deque[list[tuple[Group, Transfer]]] = deque()
        self._watched: set[Call] = set()  # the calls whose own code may patch the model
        self._streams, self._walks = 0, Walks()

    @property
    def runners(self) -> list[Runner]:
        return list(dict.fromkeys([self.runner, *(one for group in self._groups for one in group.runners)]))

    def submit(self, call: Call, requests: Iterable[OpenRequest]) -> None:
        """`requests` are the call's own, or spans of its programs."""
        self._groups.repack(afresh=not call.span_kinds)
        if call not in self.calls:
            call.earlier_hook_seconds = accounting.hook_seconds(call.stepped)
        for request in requests:
            if request.error:
                _report(call, Outcome(request))
                continue
            group = self._groups.join(request, self.scheduler)
            if call not in self.calls:
                self._streams += call.streams
                self._watched.update([call] * call.runs_users_code)
            self._open[request], self.calls[call], call.open[request] = (call, Outcome(request), group), None, None
            self.scheduler.add(request, group.roster)

    def end(self, request: OpenRequest) -> None:
        """Between steps: end a request that has an error, if it is open here."""
        for job in list(request.jobs) if request in self._open else ():
            self._end(job)

    def cancel(self, call: Call, error: BaseException | None = None) -> None:
        """Between steps: give back all that `call` holds. Its caller will raise `error`."""
        call.error = call.error or error
        for request in list(call.open):
            if request in self._open:
                request.fail("the call has ended")
                self.end(request)
        self._groups.forget_call(call.stats)
        call.notify()

    def abandon(self, error: BaseException) -> None:
        """After an exception that may have come at any point: fail every call, and trust nothing but the ranges."""
        calls, self.calls = self.calls, {}
        requests = [request for call in calls for request in call.open]
        self.scheduler.forget_blocks(requests)
        self._sizing.drop_graphs()
        self._reset()
        for call in calls:
            call.error = call.error or error
            call.notify()

    def rows_of(self, request_id: str) -> tuple[OpenRequest, list[list[int]]] | None:
        """The oldest open request with that id, and the generated tokens of each row that it holds."""
        for request, (_, _, group) in self._open.items():
            if request.id == request_id and not request.is_span:
                history = self._groups.histories[group]
                trees = [history.tree(job.line) for job in request.jobs]
                return request, [row for tree in trees if tree for row in tree.held()] or [[]]
        return None

    def drop_idle_groups(self) -> None:
        self._groups.drop_idle()

    def advance(self, driver: Call) -> None:
        """One step, on the thread of the call `driver`. An exception goes to the call that caused it."""
        try:
            self.stepping, trial = True, self.scheduler.on_trial
            suspect = trial and self._open[trial][0]
            try:
                shares = self._schedule()
                scored = forward(self.runner, self.buffers, [share.part for share in shares]) if shares else None
            except BaseException as error:
                if list(self.calls) == [driver]:
                    raise
                culprit = suspect if isinstance(error, Exception) else driver
                self._read_back_to(0)
                self.scheduler.start_over(one_by_one=culprit is None)
                return self.cancel(culprit, error) if culprit else None
            if scored is not None:
                if self._in_flight and any(share.rows or share.part.roster.bounds.calls_host for share in shares):
                    # Callbacks need the step before. The host reads it, and runs them, beside this forward pass.
                    self._read_back_to(0)
                    shares = list(filter(None, map(Share.remaining, shares)))
                ahead = self._run(shares, scored)
                self._read_back_to(ahead)
        except BaseException as error:
            self.abandon(error)
            raise
        finally:
            self.stepping = self.in_strategies = False

    def _schedule(self) -> list[Share]:
        """Decide which jobs take the step, and give them all that they need for it."""
        scheduler = self.scheduler
        watched = self._watched or self.runner.model.may_have_new_hooks
        if watched and sum(runner.model.catch_up() for runner in self.runners):
            self._sizing.drop_graphs()
        self.runner.cache.release_dropped()
        for pool in self.runner.cache.pools:
            pool.blocks.peak = pool.blocks.held
        for job in self._walks.decide(self.buffers.table):
            self._end(job)
        if scheduler.evicted:
            self._read_back_to(0)
            scheduler.preempt_evicted()
        self._start(scheduler.admit())
        groups = list(self._groups)
        for group in groups:
            if not group.capturable and (jobs := [job for job in _running(group.roster) if job.given]):
                self._skip_ahead(group, jobs)
        while not scheduler.supply(group.roster for group in groups):
            if self._in_flight:  # some jobs may turn out to have ended
                self._read_back_to(0)
            elif not scheduler.relieve():
                self._end_failed(list(scheduler.running))
                break
        shares = shares_of(groups)
        accounting.count_step([share.part for share in shares], self.runner.cache)
        return shares

    def _start(self, admitted: Sequence[Job]) -> None:
        if admitted:
            self._groups.send_params()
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
                recompute(roster, resumed, self.buffers.table, self.buffers.embeddings(roster), self._chunk_size)
        refused = itertools.takewhile(lambda job: job.request.error, self.scheduler.waiting)
        self._end_failed(itertools.chain(admitted, refused))

    def _skip_ahead(self, group: Group, jobs: Sequence[Job]) -> None:
        for job, nodes in skip_ahead(group.roster, jobs, self.scheduler, self.buffers, self._chunk_size):
            flat = {
                name: values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])
                for name, values in nodes.items()
            }
            self._groups.histories[group].nodes.extend(job.line, flat)
            for links in nodes["links"] if group.calls_python or self._streams else ():
                group.paths.follow([job.line], links[None])
                if self._streams:
                    self._stream(job, links)
        self._end_failed(jobs)

    def _run(self, shares: Sequence[Share], scored: Scored) -> bool:
        """Launch each group's step. An exception there ends the calls of that group, and no others.

        Returns whether to launch the next forward pass before reading this step, so that the device never waits for
        the host. The price is that a finished job is computed once more. At its limit that is as good as certain.
        """
        transfers, failed = [], dict[Call, BaseException]()
        for group, part, first_rows, rows in shares:
            roster, lines = part.roster, part.lines
            try:
                if not (failed and all(self._open[request][0] in failed for request in part.requests)):
                    self.in_strategies = True
                    with accounting.charged_to(part):
                        record, checks = group.step(part, scored, first_rows, rows() if rows else None)
                    transfers.append((group, Transfer(part, record, checks)))
                    roster["steps"][lines] += 1
                    roster["in_flight"][lines] += 1
                    roster["nodes"][lines] += record.nodes["links"].shape[1]
            except BaseException as error:
                failed |= {self._open[request][0]: error for request in part.requests}
        self.in_strategies = False
        self._in_flight.append(transfers)
        parts = [share.part for share in shares]
        ahead = (
            self.runner.model.backend.static
            and all(self._may_run_ahead(part.requests[0]) for part in parts)
            and any((part.roster["steps"][part.lines] < part.roster["limit"][part.lines]).any() for part in parts)
        )
        for call, cause in failed.items():
            self.cancel(call, cause)
        return ahead

    def _may_run_ahead(self, request: OpenRequest) -> bool:
        """A stream's reader gets each step before callbacks or hooks get the next.

        The hooks of a batch in lockstep must not see a step too many, and a walk's next token is not known yet.
        """
        if request.walk:
            return False
        if not request.stepper.capturable or (self.runner.model.sees_shapes and (self._streams or request.lockstep)):
            return False
        return not (request.runs_users_code and self._open[request][0].streams)

    def _read_back_to(self, steps: int) -> None:
        """Until only so many are in flight."""
        while len(self._in_flight) > steps:
            for group, transfer in self._in_flight.popleft():
                roster, history = group.roster, self._groups.histories.get(group)
                if history and (stepped := transfer.read(history, self._sizing.shortage)):
                    lines, links = stepped.lines.tolist(), stepped.nodes["links"]
                    if group.calls_python:
                        group.paths.follow(lines, links)
                    for line, own in zip(lines, links, strict=True) if self._streams else ():
                        self._stream(roster.jobs[line], own)
                    for sight in self._walks.show(roster, stepped) if roster.jobs[lines[0]].request.walk else ():
                        (call := self._open[sight.request][0]).inbox.append(sight)
                        call.notify()
                    for job in stepped.ended:
                        if job.request.error:
                            self.end(job.request)
                        else:
                            self._end(job)

    def _stream(self, job: Job, links: np.ndarray) -> None:
        call = self._open[job.request][0]
        if call.streams_steps_of(job.request) and not job.request.error:
            call.news.append(Progress(job.request, job.sample, links[:, :3]))
            call.notify()

    def _end_failed(self, jobs: Iterable[Job]) -> None:
        for request in {job.request: None for job in jobs if job.request.error}:
            self.end(request)

    def _end(self, job: Job) -> None:
        request = job.request
        call, outcome, group = self._open[request]
        roster, history = group.roster, self._groups.histories[group]
        if job.line and (tree := history.tree(job.line)):
            outcome.trees[job.sample] = tree
            outcome.scored += roster["scored"].item(job.line)
            history.drop(job.line)
            if not request.error:
                if request.walk:
                    tree.end_walk(request.walk.tokens)
                tree.conclude(request.bounds, job.sample)
                if self._may_remember(job):
                    paths = tree.paths(request.prompt[-1], job.tails[0].first_slots())
                    if handles := generated.remember(request.prompts[0], job.tails[0], paths, request.is_span):
                        outcome.handles[job.sample] = handles
                        if request.walk:
                            request.walk.handle = handles[0]
                if request.options.keep_cache and len(request.jobs) == 1 and request.prompts:
                    outcome.kept = request.prompts.pop(0)
        if group.calls_python:
            group.paths.end(job.line)
        self.scheduler.retire(job)
        if not request.jobs:
            self._close(request)
            if call.error is None:  # a request that the call's exception has ended has no result
                _report(call, outcome)
            call.notify()

    def _may_remember(self, job: Job) -> bool:
        """Whether its keys lie where its tree says, and are those of the weights that the prefix cache stands for."""
        if not job.tails or job.preempted or job.request.fed_embeddings:
            return False
        request, tail, prompt = job.request, job.tails[0], job.request.prompts[0]
        salted = request.salt is not None and prompt.prefix.fingerprint == request.salt
        shared = salted or (self._reuse and self.runner.model.hashable)
        return shared and tail.is_open and tail.epoch == prompt.epoch == self.runner.cache.epoch

    def _close(self, request: OpenRequest) -> None:
        call, _, group = self._open.pop(request)
        self._groups.leave(request, group)
        del call.open[request]
        if not call.open:
            del self.calls[call]
            self._streams -= call.streams
            self._watched.discard(call)
            graphs = self.buffers.graphs, self._prefill_graphs
            accounting.close(call.stats, call.stepped, graphs, call.earlier_hook_seconds)
        if not self._open:
            self._in_flight.clear()


def _running(roster: Roster) -> list[Job]:
    return [roster.jobs[line] for line in roster.running.tolist()]


def _report(call: Call, outcome: Outcome) -> None:
    (call.inbox if outcome.request.is_span else call.news).append(outcome)
