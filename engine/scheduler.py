"""Which requests run, and the rows and blocks that each holds."""

from collections import deque
from collections.abc import Iterable

from decodelab.engine.blocks import BlockPool, blocks_for
from decodelab.engine.job import Job


class Scheduler:
    """Admits in order of arrival, so that a large request is never starved by small ones behind it."""

    def __init__(self, jobs: Iterable[Job], pool: BlockPool, rows: int) -> None:
        self.waiting = deque(jobs)
        self.running: dict[Job, None] = {}
        self._pool = pool
        self._free_rows = list(range(rows, 0, -1))  # row 0 is padding

    def admit(self) -> list[Job]:
        admitted = []
        while self.waiting and self.waiting[0].width <= len(self._free_rows):
            lease = self._pool.lease(self.waiting[0].most_blocks)
            if lease is None:
                break
            job = self.waiting.popleft()
            job.lease, job.rows = lease, [self._free_rows.pop() for _ in range(job.width)]
            self.provide(job)
            self.running[job] = None
            admitted.append(job)
        return admitted

    def provide(self, job: Job) -> None:
        """Give `job` tail slots for the steps in flight and the next one, whichever rows they fork."""
        slots = job.tail_slots + (job.in_flight + 1) * job.most_live
        self._pool.fill(job.lease, job.prompt_blocks + blocks_for(slots, job.block_size))

    def trim(self, job: Job) -> None:
        """Let waiting requests have what `job`'s finished branches can no longer need."""
        self._pool.lower(job.lease, job.most_blocks)

    def retire(self, job: Job) -> None:
        """A step in flight may still write to its rows and blocks, but does so before their next owner starts."""
        if job not in self.running:
            self.waiting.remove(job)
            return
        del self.running[job]
        self._pool.release(job.lease)
        self._free_rows.extend(job.rows)
