"""Reading a step back from the device: the jobs' progress, their nodes and their faults."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from decodelab.engine.base.constants import KEEP
from decodelab.engine.kv.pool import Pool
from decodelab.engine.processors.callbacks import NanCheck
from decodelab.engine.records.history import History
from decodelab.engine.scheduling.job import Job
from decodelab.engine.scheduling.roster import LIVE, LONGEST, SHORTEST, Roster
from decodelab.engine.step.fork import StepOutput
from decodelab.engine.step.forward import Part
from decodelab.kernels.fork import Fault
from decodelab.kernels.row_table import Status

_IDLE_STEPS = 100


class Stepped(NamedTuple):
    """The jobs of a step that are still open."""

    lines: np.ndarray
    nodes: Mapping[str, np.ndarray]  # each [jobs, branches, ...], as in `StepOutput`
    ended: list[Job]


class Transfer:
    """A step's record on its way to the host."""

    def __init__(self, part: Part, record: StepOutput, checks: Sequence[NanCheck]) -> None:
        def send(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {
                name: (one.float() if one.is_floating_point() else one).to("cpu", non_blocking=True, copy=True)
                for name, one in tensors.items()
            }

        self.roster, self._lines, self._requests = part.roster, part.lines, part.requests
        self._serials = part.roster["serial"][part.lines]
        self._head = send({"counts": record.counts, "faults": record.faults})
        self._head |= {} if record.embedded is None else send({"embedded": record.embedded})
        self._nodes, self._late, self._extras = send(record.nodes), send(record.late), send(record.extras)
        self._notes = send(record.notes) if record.notes and any(one.options.trace for one in part.requests) else {}
        self._rows = {name: rows[: len(part.lines)].clone() for name, rows in record.rows.items()}  # a graph's own
        self._checks = [(check.flags.to("cpu", non_blocking=True), check.blame) for check in checks]
        self._arrived = torch.cuda.current_stream().record_event() if record.counts.is_cuda else None

    def read(self, history: History, shortage: Callable[[str, Pool, int], str]) -> Stepped | None:
        """Wait for it, and note it in the roster and in `history`. `shortage` words the error for a full pool."""
        roster = self.roster
        (places,) = (roster["serial"][self._lines] == self._serials).nonzero()  # the others have ended meanwhile
        if not len(places):
            return None
        if self._arrived is not None:
            self._arrived.synchronize()
        lines = self._lines[places]
        head, nodes, late, extras, notes = (
            {name: tensor.numpy()[places] for name, tensor in sent.items()}
            for sent in (self._head, self._nodes, self._late, self._extras, self._notes)
        )
        counts, before, links = head["counts"], roster["counts"][lines], nodes["links"]
        counts[:, LONGEST] = np.maximum(counts[:, LONGEST], before[:, LONGEST])
        roster["counts"][lines] = counts
        if roster.bounds.parked:
            roster["parked"][lines] = (links[..., 2] == Status.PARKED).sum(1)
        roster["scored"][lines] += before[:, LIVE]
        step = roster["steps"][lines] - roster["in_flight"][lines]  # its number, from 0
        roster["in_flight"][lines] -= 1

        history.nodes.append(lines, {**nodes, "step": step[:, None]})
        if late:
            history.late.append(lines, late)
        if extras or notes or self._rows:
            finishes = (links[..., 2] == Status.FINISHED).any(1)
            for index in np.flatnonzero(finishes | bool(notes or self._rows)).tolist():
                own_extras = {name: values[index].copy() for name, values in extras.items()}
                own_notes = {name: values[index].copy() for name, values in notes.items()}
                rows = {name: values[places[index]] for name, values in self._rows.items()}
                history.attach(lines.item(index), step.item(index), own_extras, own_notes, rows)
        for line in lines[head["embedded"]].tolist() if "embedded" in head else ():
            roster.jobs[line].request.fed_embeddings = True
        if not step.all():
            now = time.perf_counter()
            for request in self._requests:
                request.first_token_at = request.first_token_at or now

        for flags, blame in self._checks:
            blame(flags.numpy())
        if head["faults"].any():
            for index in np.flatnonzero(head["faults"].any(1)).tolist():
                job, fault = roster.jobs[lines.item(index)], list(Fault)[head["faults"][index].argmax()]
                job.request.fail(f"at step {step[index] + 1}, {_reason(roster, job, fault, shortage)}")
        for index in (step >= roster["limit"][lines]).nonzero()[0].tolist():
            _watch_for_stall(roster.jobs[lines.item(index)], links[index], roster.bounds.rows + roster.bounds.parked)
        if any(request.error_at_limit for request in self._requests):
            for index in (counts[:, LONGEST] >= roster["limit"][lines]).nonzero()[0].tolist():
                _watch_for_context(roster.jobs[lines.item(index)], links[index])
        if roster.slides:
            _slide(roster, lines, counts[:, SHORTEST])
        ended = [roster.jobs[line] for line in lines[counts[:, LIVE] == 0].tolist()]
        return Stepped(lines, nodes, ended + [next(iter(r.jobs)) for r in self._requests if r.error and r.jobs])


def _reason(roster: Roster, job: Job, fault: Fault, shortage: Callable[[str, Pool, int], str]) -> str:
    """Slots run out under `Bounds.nodes`, or in a pool that has no more for the only job that it runs."""
    if fault is Fault.NODES:
        for pool, blocks, most in zip(roster.pools, job.blocks(), roster["most"][job.line].tolist(), strict=False):
            if len(blocks) < most and not pool.blocks.available:
                tables = [table for prompt in job.request.prompts for table in prompt.tables if table.pool is pool]
                return shortage("the request needs more tokens of cache", pool, len(blocks + tables[0].blocks()))
    return fault.value.format(strategy=type(job.request.strategy).__name__)


def _watch_for_context(job: Job, links: np.ndarray) -> None:
    """A row has reached its limit. That cuts nothing off if it has ended on a stop id just there."""
    request, (_, token, status) = job.request, links.T[:3]
    if request.error_at_limit and not np.isin(token[status == Status.FINISHED], request.options.stop_ids).all():
        request.fail(request.error_at_limit)


def _watch_for_stall(job: Job, links: np.ndarray, width: int) -> None:
    """A strategy that only carries its rows over would never end."""
    _, token, status = links.T[:3]
    moved = (token != KEEP) & (status != Status.DROPPED) | (status == Status.FINISHED)
    job.idle_steps = 0 if moved.any() else job.idle_steps + 1
    if job.idle_steps > _IDLE_STEPS + width:
        name = type(job.request.strategy).__name__
        job.request.fail(f"{name} added no token and finished nothing in {job.idle_steps} steps")


def _slide(roster: Roster, lines: np.ndarray, shortest: np.ndarray) -> None:
    """Let go of the prompt blocks that have left the window of every row, in all of a request's jobs."""
    _, firsts, counts = np.unique(roster["request"][lines], return_index=True, return_counts=True)
    lengths = np.minimum.reduceat(shortest, firsts).tolist()
    for line, count, length in zip(lines[firsts].tolist(), counts.tolist(), lengths, strict=True):
        request = roster.jobs[line].request
        if count == len(request.jobs) and length < 2**31 and not request.options.keep_cache:
            for table in (table for prompt in request.prompts if prompt.is_open for table in prompt.tails):
                if (kept := roster.windows[roster.pools.index(table.pool)]) and table.pool.window:
                    table.slide(table.length + length - (kept - table.pool.window))
