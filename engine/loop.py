"""The decoding loop: admit, launch a step, read an earlier one back."""

from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from decodelab.engine.call import Call
from decodelab.engine.forks import Fault, Record
from decodelab.engine.group import Group, group_key
from decodelab.engine.job import Job
from decodelab.engine.result import Stats
from decodelab.engine.runner import Runner
from decodelab.engine.scheduler import Scheduler
from decodelab.engine.strategy import KEEP
from decodelab.engine.table import Fate
from decodelab.engine.tape import Tape
from decodelab.engine.tree import Step, Tree
from decodelab.engine.workspace import Workspace

_IDLE_STEPS = 100


class _Transfer:
    """A group's record on its way to the host."""

    def __init__(self, jobs: Sequence[Job], record: Record) -> None:
        def send(tensor: Tensor) -> Tensor:
            return (tensor.float() if tensor.is_floating_point() else tensor).to("cpu", non_blocking=True)

        self.jobs = jobs
        self._record = record._replace(
            **{name: send(value) for name, value in record._asdict().items() if isinstance(value, Tensor)},
            extras={name: send(value) for name, value in record.extras.items()},
            details={name: send(value) for name, value in record.details.items()},
            rows={name: value[: len(jobs)].clone() for name, value in record.rows.items()},  # a graph reuses its own
        )
        self._arrived = torch.cuda.current_stream().record_event() if record.counts.is_cuda else None

    def wait(self) -> Record:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._record


class Loop:
    """Runs the `jobs` of one call, and tells `call` of each one's steps and end."""

    def __init__(self, workspace: Workspace, jobs: Sequence[Job], tape: Tape, call: Call, stats: Stats) -> None:
        self._workspace, self._call, self._stats = workspace, call, stats
        self._in_flight: deque[list[_Transfer]] = deque()
        workspace.tape[: len(tape.array)].copy_(torch.from_numpy(tape.array), non_blocking=True)
        self._scheduler = Scheduler(jobs, workspace.blocks, workspace.size.rows)
        self._runner = Runner(workspace, jobs)
        self._trees: dict[Job, Tree] = defaultdict(Tree)
        alike: dict[Hashable, list[Job]] = defaultdict(list)
        for job in jobs:
            alike[group_key(job)].append(job)
        self._group: dict[Job, Group] = {}
        for members in alike.values():
            self._group.update(dict.fromkeys(members, Group(workspace, members, tape)))

    @property
    def done(self) -> bool:
        return not (self._scheduler.waiting or self._scheduler.running)

    def advance(self) -> None:
        while self._call.aborted:
            if (job := self._call.aborted.popleft()).id not in self._call.results:
                job.error = "the request was aborted"
                self._end(job)
        if self.done:
            return
        self._admit()
        self._in_flight.append(self._launch())
        while len(self._in_flight) > self._may_run_ahead():
            for transfer in self._in_flight.popleft():
                self._read_back(transfer.jobs, transfer.wait())

    def _end(self, job: Job) -> None:
        self._scheduler.retire(job)
        self._call.finish(job, self._trees.pop(job, None))

    def _may_run_ahead(self) -> bool:
        """Whether to launch the next step before reading this one, so that the device never waits for the host.

        The price is that a finished request is computed once more. At its length limit that is as good as certain.
        """
        running = self._scheduler.running
        return (
            self._workspace.model.backend.static
            and all(job.capturable for job in running)
            and any(job.steps < job.options.max_new_tokens for job in running)
        )

    def _by_group(self, jobs: Sequence[Job]) -> dict[Group, list[Job]]:
        groups: dict[Group, list[Job]] = defaultdict(list)
        for job in jobs:
            groups[self._group[job]].append(job)
        return groups

    def _admit(self) -> None:
        if admitted := self._scheduler.admit():
            self._runner.start(admitted)
            for group, jobs in self._by_group(admitted).items():
                group.start(jobs)
            self._stats.prefill_tokens += sum(len(job.prompt) - 1 for job in admitted)

    def _launch(self) -> list[_Transfer]:
        groups = self._by_group(list(self._scheduler.running))
        jobs = [job for members in groups.values() for job in members]
        counts = np.array([job.most_live if job.in_flight else job.live for job in jobs])
        for job in jobs:
            self._scheduler.provide(job)
            job.steps += 1
            job.in_flight += 1
        logits = self._runner.score(jobs, counts)

        offsets, transfers, start = counts.cumsum() - counts, [], 0
        for group, members in groups.items():
            part = slice(start, start + len(members))
            transfers.append(_Transfer(members, group.step(members, logits, offsets[part], counts[part])))
            start = part.stop

        stats, blocks = self._stats, self._workspace.blocks
        stats.steps += 1
        stats.rows += int(counts.sum())
        stats.peak_cache_tokens = max(stats.peak_cache_tokens, blocks.held * blocks.block_size)
        return transfers

    def _read_back(self, jobs: Sequence[Job], record: Record) -> None:
        def kept(tensor: Tensor) -> np.ndarray:
            return tensor.numpy().copy()  # lets go of the pinned memory

        links, values = kept(record.links), kept(record.values)
        extras, details = ({name: kept(t) for name, t in part.items()} for part in (record.extras, record.details))
        faulty, counts = record.faults.any(1).tolist(), record.counts.tolist()
        for i, job in enumerate(jobs):
            if job not in self._scheduler.running:
                continue
            tree = self._trees[job]
            tree.steps.append(Step(links[i], values[i], _line(extras, i), _line(details, i), _line(record.rows, i)))
            if record.late_nodes is not None and record.late_logprobs is not None:
                tree.amend(record.late_nodes[i].numpy(), record.late_logprobs[i].numpy())
            job.in_flight -= 1
            job.live, job.finished, job.tail_slots = counts[i]
            if faulty[i]:
                fault = list(Fault)[record.faults[i].tolist().index(True)]
                reason = fault.value.format(strategy=type(job.strategy).__name__)
                job.error = f"at step {job.steps - job.in_flight}, {reason}"
            elif job.steps > job.options.max_new_tokens:
                _watch_for_stall(job, links[i])
            self._call.advance(job, links[i])
            if job.error or not job.live:
                self._end(job)
            elif job.bounds.shrinks:
                self._scheduler.trim(job)


def _line(arrays: Mapping[str, Any], index: int) -> dict[str, Any]:
    return {name: array[index] for name, array in arrays.items()}


def _watch_for_stall(job: Job, links: np.ndarray) -> None:
    """A strategy that only carries its rows over would never end."""
    _, token, fate = links.T
    moved = (token != KEEP) & (fate != Fate.DROPPED) | (fate == Fate.FINISHED)
    job.idle_steps = 0 if moved.any() else job.idle_steps + 1
    if job.idle_steps > _IDLE_STEPS + job.width:
        job.error = f"{type(job.strategy).__name__} added no token and finished nothing in {job.idle_steps} steps"
