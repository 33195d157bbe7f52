"""Which requests run, and the rows and blocks that each holds."""

import operator
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from decodelab.engine.kv.allocator import blocks_for
from decodelab.engine.kv.block_table import BlockTable, SequenceBlocks
from decodelab.engine.kv.pool import Pool
from decodelab.engine.runner.prefill import Prefill
from decodelab.engine.runner.runner import Runner
from decodelab.engine.scheduling.job import Job

# A job is admitted only if this share of what the running jobs may yet take stays available. With less, it would soon
# be preempted; with all of it, a short pool would stand half empty, since most requests end far below their bounds.
_HEADROOM = 0.25


class Scheduler:
    """Admits in order of arrival and preempts the youngest. The oldest job fits alone, so none starves."""

    def __init__(self, jobs: Iterable[Job], rows: int, prefills: Mapping[Runner, Prefill], reuse: bool) -> None:
        self.waiting = deque(jobs)
        self.running: dict[Job, None] = {}
        self.prefill_tokens = 0
        self._prefills, self._reuse = prefills, reuse
        self._free_rows = list(range(rows, 0, -1))  # row 0 is padding

    def admit(self) -> list[Job]:
        """The jobs that start or go on now, with their prompts computed."""
        admitted: list[Job] = []
        growth: Counter[Pool] | None = None
        while self.waiting and ((job := self.waiting[0]).rows or job.width <= len(self._free_rows)):
            if growth is None:
                growth = Counter()
                for other in self.running:
                    growth.update(_growth(other))
            # A planned pass holds more of a sliding pool than its prompts keep.
            if not self._open(job, growth) and not (self._flush() and self._open(job, growth)):
                break
            job.rows = job.rows or [self._free_rows.pop() for _ in range(job.width)]
            self.running[self.waiting.popleft()] = None
            growth.update(_growth(job))
            admitted.append(job)
        self._flush()
        return admitted

    def supply(self) -> bool:
        """Give each running job its tail blocks for the next step, oldest first. Returns whether all have them."""
        return all(table.supply(count) for job in self.running for table, count in _next_tails(job))

    def preempt(self) -> None:
        """No step may be in flight."""
        job, _ = self.running.popitem()
        _close(job)
        self.waiting.appendleft(job)

    def retire(self, job: Job) -> None:
        """A step in flight may still write to its rows and blocks, but does so before their next owner starts."""
        if job in self.running:
            del self.running[job]
        else:
            self.waiting.remove(job)
        _close(job)
        self._free_rows.extend(job.rows)

    def _open(self, job: Job, growth: Mapping[Pool, int]) -> bool:
        if not job.sequences:
            keyed = self._reuse or job.options.keep_cache
            for runner in job.runners:
                # A companion may lack the padding.
                source, prompt = (np.minimum(ids, runner.model.input_vocab - 1) for ids in job.input_of(runner))
                prefix = runner.prefix(source, prompt[:-1], keyed)
                job.sequences.append(SequenceBlocks(runner.cache, prefix, self._reuse))
            job.tails = [table for sequence in job.sequences for table in sequence.tails]
            job.tail_slots = job.tail_slots or [1] * len(job.tails)
        # Filling a sliding pool again takes more room than it had.
        tails = {one: job.tail_blocks(one.pool) if job.steps and one.pool.window else n for one, n in _next_tails(job)}
        matches = [sequence.match() for sequence in job.sequences]
        for sequence, spans in zip(job.sequences, matches, strict=True):
            room = []
            for table in sequence.block_tables:
                pool, tail = table.pool, tails.get(table, 0)
                headroom = int(_HEADROOM * (growth[pool] + job.tail_blocks(pool) - tail)) if self.running else 0
                room.append(pool.blocks.available - tail - headroom)
            # Counting the blocks that others hold already is slow, so first try without.
            if all(any(map(operator.gt, sequence.wanted(found), room)) for found in ([(0, 0)] * len(spans), spans)):
                return False

        found, *_ = [sequence.open(spans) for sequence, spans in zip(job.sequences, matches, strict=True)]
        for table, count in tails.items():
            table.supply(count)
        for runner, sequence in zip(job.runners, job.sequences, strict=True):
            self._prefills[runner].add(sequence)
        job.cached_tokens = job.cached_tokens if job.steps else found
        self.prefill_tokens += len(job.source) + len(job.prompt) - 1 - found
        return True

    def _flush(self) -> bool:
        flushed = [prefill.flush() for prefill in self._prefills.values()]
        return any(flushed)


def _next_tails(job: Job) -> Iterator[tuple[BlockTable, int]]:
    """The tail blocks for the steps in flight and the next one, whichever rows they fork."""
    own, each = len(job.runner.cache.tails), (job.in_flight + 1) * job.most_live
    for index, (table, used) in enumerate(zip(job.tails, job.tail_slots, strict=True)):
        # A companion catches up on the present rows as well.
        count = blocks_for(
            used + (each if index < own else 2 * (job.in_flight + 1) * job.bounds.rows), table.pool.block_size
        )
        yield table, count if count <= len(table.tail) else min(count, job.tail_blocks(table.pool))


def _growth(job: Job) -> dict[Pool, int]:
    return {table.pool: max(0, job.tail_blocks(table.pool) - len(table.tail)) for table in job.tails}


def _close(job: Job) -> None:
    for sequence in job.sequences:
        sequence.close()
    job.sequences, job.tails = [], []
