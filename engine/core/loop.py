"""The decoding loop: admit, launch a step, read an earlier one back."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from decodelab.engine.base.constants import KEEP
from decodelab.engine.core.call import Call
from decodelab.engine.core.token_tree import StepRecord, TokenTree
from decodelab.engine.processors.params import ProcessorParams
from decodelab.engine.results.result import Result, Stats
from decodelab.engine.runner.prefill import Prefill
from decodelab.engine.scheduling.job import Job
from decodelab.engine.scheduling.recompute import recompute
from decodelab.engine.scheduling.scheduler import Scheduler
from decodelab.engine.state.row_table import Status
from decodelab.engine.step.buffers import GraphBuffers
from decodelab.engine.step.fork import Fault, StepOutput
from decodelab.engine.step.forward import Forward
from decodelab.engine.step.group import Group, group_key

_IDLE_STEPS = 100


class _Transfer:
    """A group's record on its way to the host."""

    def __init__(self, jobs: Sequence[Job], record: StepOutput) -> None:
        def send(tensor: Tensor) -> Tensor:
            return (tensor.float() if tensor.is_floating_point() else tensor).to("cpu", non_blocking=True)

        self.jobs = jobs
        self._record = record._replace(
            **{name: send(value) for name, value in record._asdict().items() if isinstance(value, Tensor)},
            extras={name: send(value) for name, value in record.extras.items()},
            notes={name: send(value) for name, value in record.notes.items() if any(j.options.trace for j in jobs)},
            details={name: send(value) for name, value in record.details.items()},
            late_details={name: send(value) for name, value in record.late_details.items()},
            rows={name: value[: len(jobs)].clone() for name, value in record.rows.items()},  # a graph reuses its own
        )
        self._arrived = torch.cuda.current_stream().record_event() if record.counts.is_cuda else None

    def wait(self) -> StepOutput:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._record


class Loop:
    """Runs the `jobs` of one call, and tells `call` of each one's steps and end.

    `keep` gets a finished job that wants its cache kept, while it still has its blocks.
    """

    def __init__(
        self,
        buffers: GraphBuffers,
        jobs: Sequence[Job],
        params: ProcessorParams,
        call: Call,
        *,
        reuse: bool,
        chunk_size: int,
        keep: Callable[[Job, Result], None],
    ) -> None:
        self._buffers, self._call, self._chunk_size, self._keep = buffers, call, chunk_size, keep
        self._in_flight: deque[list[_Transfer]] = deque()
        buffers.token_buffer[: len(params.array)].copy_(torch.from_numpy(params.array), non_blocking=True)
        self.runners = list(dict.fromkeys(runner for job in jobs for runner in job.runners))
        prefills = {runner: Prefill(runner, chunk_size, buffers.graphs) for runner in self.runners}
        self._scheduler = Scheduler(jobs, buffers.size.rows, prefills, reuse)
        self._forward = Forward(buffers, jobs)
        self._trees: dict[Job, TokenTree] = defaultdict(TokenTree)
        alike: dict[Hashable, list[Job]] = defaultdict(list)
        for job in jobs:
            alike[group_key(job)].append(job)
        self._group: dict[Job, Group] = {}
        for members in alike.values():
            self._group.update(dict.fromkeys(members, Group(buffers, members, params)))
        self.stats = Stats()
        for pool in self.runners[0].cache.pools:
            pool.blocks.peak = pool.blocks.held

    @property
    def done(self) -> bool:
        return not (self._scheduler.waiting or self._scheduler.running)

    @property
    def open_jobs(self) -> list[Job]:
        return [*self._scheduler.running, *self._scheduler.waiting]

    def advance(self) -> None:
        scheduler = self._scheduler
        while self._call.aborted:
            if (job := self._call.aborted.popleft()).id not in self._call.results:
                job.fail("the request was aborted")
                self._end(job)
        self.runners[0].cache.release_dropped()
        while not scheduler.supply():
            if self._in_flight:  # some jobs may turn out to have ended
                self._read_back_to(0)
            else:
                scheduler.preempt()
                self.stats.preemptions += 1
        self._admit()
        if scheduler.running:
            self._in_flight.append(self._launch())
            self._read_back_to(self._may_run_ahead())
        elif scheduler.waiting:
            job = scheduler.waiting[0]
            job.fail("open ranges and kept requests leave too little of the pool; close some, or raise cache_tokens")
            self._end(job)
        self._note_pools()

    def cancel(self) -> None:
        """Between steps: give back every block."""
        for job in list(self._scheduler.running):
            self._scheduler.retire(job)

    def rows_of(self, job: Job) -> list[list[int]]:
        """The generated tokens of each row that it holds."""
        return self._trees.get(job, TokenTree()).held()

    def _end(self, job: Job) -> None:
        result = self._call.finish(job, self._trees.pop(job, None))
        if job.options.keep_cache and not result.error:
            self._keep(job, result)
        self._scheduler.retire(job)
        self._group[job].end(job)
        self._call.deliver(result)

    def _note_pools(self) -> None:
        stats, pools = self.stats, self.runners[0].cache.pools
        stats.peak_by_window = {pool.shape.window: pool.blocks.peak * pool.block_size for pool in pools}
        for pool in pools[:1]:
            stats.cache_tokens = pool.blocks.size * pool.block_size
            stats.peak_cache_tokens = stats.peak_by_window[pool.shape.window]
        stats.prefill_tokens, stats.graphs = self._scheduler.prefill_tokens, len(self._buffers.graphs)

    def _may_run_ahead(self) -> bool:
        """Whether to launch the next step before reading this one, so that the device never waits for the host.

        The price is that a finished request is computed once more. At its length limit that is as good as certain.
        """
        running = self._scheduler.running
        return (
            self._buffers.model.backend.static
            and all(job.capturable for job in running)
            and any(job.steps < job.options.max_new_tokens for job in running)
        )

    def _by_group(self, jobs: Sequence[Job]) -> dict[Group, list[Job]]:
        groups: dict[Group, list[Job]] = defaultdict(list)
        for job in jobs:
            groups[self._group[job]].append(job)
        return groups

    def _admit(self) -> None:
        admitted = self._scheduler.admit()
        for group, jobs in self._by_group([job for job in admitted if not job.steps]).items():
            group.start(jobs)
        for job in (job for job in admitted if job.steps):
            recompute(job, self._buffers.table, self._chunk_size)

    def _launch(self) -> list[_Transfer]:
        choosing = [job for job in self._scheduler.running if not job.forced_tokens]
        forced = [job for job in self._scheduler.running if job.forced_tokens]
        groups = [*self._by_group(choosing).items(), *self._by_group(forced).items()]
        jobs = [job for _, members in groups for job in members]
        counts = np.array([job.most_live if job.in_flight else job.live for job in jobs])
        for job in jobs:
            job.steps += 1
            job.in_flight += 1
        scored = self._forward(jobs, counts)

        offsets, transfers, start = counts.cumsum() - counts, [], 0
        for group, members in groups:
            part = slice(start, start + len(members))
            transfers.append(_Transfer(members, group.step(members, scored, offsets[part], counts[part])))
            start = part.stop

        self.stats.steps += 1
        self.stats.rows += int(counts.sum())
        return transfers

    def _read_back_to(self, steps: int) -> None:
        """Until only so many are in flight."""
        while len(self._in_flight) > steps:
            for transfer in self._in_flight.popleft():
                self._read_back(transfer.jobs, transfer.wait())

    def _read_back(self, jobs: Sequence[Job], record: StepOutput) -> None:
        def kept(tensor: Tensor) -> np.ndarray:
            return tensor.numpy().copy()  # lets go of the pinned memory

        links, values = kept(record.links), kept(record.values)
        named = record.extras, record.notes, record.details, record.late_details
        extras, notes, details, late = ({name: kept(tensor) for name, tensor in part.items()} for part in named)
        attached = extras, notes, details, record.rows
        faulty, counts = record.faults.any(1).tolist(), record.counts.tolist()
        for i, job in enumerate(jobs):
            if job not in self._scheduler.running:
                continue
            tree = self._trees[job]
            own = [_line(part, i) for part in attached] if any(attached) else attached  # most steps attach nothing
            tree.steps.append(StepRecord(links[i], values[i], *own))
            if record.late_nodes is not None and record.late_logprobs is not None:
                tree.amend(record.late_nodes[i].numpy(), record.late_logprobs[i].numpy(), _line(late, i))
            job.in_flight -= 1
            job.scored += job.live
            job.live, job.finished, *rest = counts[i]
            job.tail_slots, shortest = rest[: len(job.tails)], rest[len(job.tails) :]
            if faulty[i]:
                fault = list(Fault)[record.faults[i].tolist().index(True)]
                reason = fault.value.format(strategy=type(job.strategy).__name__)
                job.fail(f"at step {job.steps - job.in_flight}, {reason}")
            elif job.steps > job.options.max_new_tokens:
                _watch_for_stall(job, links[i])
            self._call.advance(job, links[i])
            if job.error or not job.live:
                self._end(job)
            elif shortest and not job.options.keep_cache:
                for block_table in job.tails:
                    block_table.slide(block_table.length + shortest[0])


def _line(arrays: Mapping[str, Any], index: int) -> dict[str, Any]:
    return {name: array[index] for name, array in arrays.items()}


def _watch_for_stall(job: Job, links: np.ndarray) -> None:
    """A strategy that only carries its rows over would never end."""
    _, token, status = links.T
    moved = (token != KEEP) & (status != Status.DROPPED) | (status == Status.FINISHED)
    job.idle_steps = 0 if moved.any() else job.idle_steps + 1
    if job.idle_steps > _IDLE_STEPS + job.width:
        job.fail(f"{type(job.strategy).__name__} added no token and finished nothing in {job.idle_steps} steps")
