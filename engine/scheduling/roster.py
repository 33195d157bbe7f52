"""The progress of the jobs that step together, in columns, so that a step costs the host little for each job."""

import itertools
from collections.abc import Sequence

import numpy as np

from decodelab.engine.base.lines import Lines
from decodelab.engine.kv.pool import Pool
from decodelab.engine.protocol.strategy import batches
from decodelab.engine.scheduling.job import Job, OpenRequest
from decodelab.kernels.sizes import power_of_two

# The columns of "counts", which are those of `Forked.counts` as of the latest step that was read back. A job's
# longest row is the longest that it ever had.
LIVE, FINISHED, SHORTEST, LONGEST, IN_USE = 0, 1, 2, 3, slice(4, None)

_LEAST_SPAN = 128  # shorter paths would save no time, and would take more graphs
_NUMBERS = np.zeros((0, 0), np.int64)


class Roster:
    """A line for each job that has started. Line 0 is padding.

    Besides "counts", the table has each job's "serial", which is 0 in a free line; that of its "request"; its "sample"
    and "seed"; its "rows", and how many are "parked"; its "steps" launched, those still "in_flight" and the rows
    "scored" in the others; its count of "nodes"; the length of its "prompt"; its "limit"; and for each pool the blocks
    that it has "owned", the "most" that it may own, and their numbers.
    """

    def __init__(self, request: OpenRequest, room_for_reuse: float) -> None:
        """`request` is any of the group's. It may fill so many blocks of a pool for the sake of later requests."""
        self.bounds = request.bounds
        # Each job's rows in the row table. A strategy that never sees that width gets its parked rows as it needs them.
        self.width = self.bounds.rows + self.bounds.parked * batches(request.stepper)
        self.pools: list[Pool] = [pool for runner in request.runners for pool in runner.cache.tails]
        self.own_pools = len(request.runner.cache.tails)
        self._block_sizes = np.array([pool.block_size for pool in self.pools], np.int64)
        self._companion = np.arange(len(self.pools)) >= self.own_pools
        held = self.bounds.rows + self.bounds.parked
        self.windows = [
            pool.kept_window(held, 0 if companion else room_for_reuse)
            for pool, companion in zip(self.pools, self._companion, strict=True)
        ]
        self.slides = any(pool.slides for pool in self.pools)
        # A fork frees the states that it leaves behind before it hands out new ones, which bounds their number.
        self._most_slots: np.ndarray | None = None
        if any(runner.cache.states for runner in request.runners):
            per_row = np.array([pool.slots_per_path for pool in self.pools], np.int64)
            self._most_slots = per_row * held + self.bounds.rows * self._companion
        self.table, self.jobs = Lines(), dict[int, Job]()
        self._free: list[int] = []
        self._running: set[int] = set()
        self._in_order: np.ndarray | None = None

    def __getitem__(self, name: str) -> np.ndarray:
        return self.table.columns[name]

    @property
    def running(self) -> np.ndarray:
        """The lines of the running jobs, oldest first. A request's samples therefore stand together."""
        if self._in_order is None:
            lines = np.fromiter(self._running, np.int64, len(self._running))
            self._in_order = lines[self["serial"][lines].argsort()] if len(lines) else lines
        return self._in_order

    def enter(self, jobs: Sequence[Job]) -> np.ndarray:
        """Give `jobs` lines, as they are before their first step."""
        for job in jobs:
            job.line = job.line or (self._free.pop() if self._free else len(self.jobs) + 1)
            self.jobs[job.line] = job
        lines, zeros = np.array([job.line for job in jobs]), np.zeros(len(jobs), np.int64)
        self.table.fit(len(self.jobs) + len(self._free) + 1)
        limit = np.array([job.request.options.max_new_tokens for job in jobs])
        nodes = np.array([2**62 if (most := job.request.bounds.nodes) is None else min(most, 2**62) for job in jobs])
        on_paths = 1 + np.minimum((self.bounds.rows + self.bounds.parked) * limit, nodes)
        # A companion scores the next nodes while the present ones are still held.
        slots = on_paths[:, None] + self.bounds.rows * self._companion
        for name, values in {
            "serial": np.array([job.serial for job in jobs]),
            "request": np.array([job.serial - job.sample for job in jobs]),
            "sample": np.array([job.sample for job in jobs]),
            "seed": np.array([job.request.seed + job.sample for job in jobs]),
            **dict.fromkeys(("parked", "steps", "in_flight", "scored", "nodes"), zeros),
            "counts": zeros[:, None] + [1, 0, 0, 0, *[1] * len(self.pools)],
            "prompt": np.array([len(job.request.ids) for job in jobs]),
            "limit": limit,
            "most": -(-slots // self._block_sizes),
            "owned": np.zeros(slots.shape, np.int64),
        }.items():
            self.table.put(name, lines, values)
        self.note_rows(jobs)
        return lines

    def leave(self, job: Job) -> None:
        self.set_running(job, False)
        self["serial"][job.line] = 0
        self._free.append(self.jobs.pop(job.line).line)
        job.line = 0

    def set_running(self, job: Job, running: bool) -> None:
        (self._running.add if running else self._running.discard)(job.line)
        self._in_order = None

    def has_stepped(self, job: Job) -> bool:
        return bool(job.line and self["steps"][job.line])

    def rows(self, lines: np.ndarray) -> np.ndarray:
        """[lines, width]: theirs in the row table."""
        return self["rows"][lines, : self.width]

    def note_rows(self, jobs: Sequence[Job]) -> None:
        column = self.table.widened("rows", self.width, _NUMBERS)
        column[[job.line for job in jobs], : self.width] = [job.rows for job in jobs]

    def note_blocks(self, jobs: Sequence[Job]) -> None:
        """These jobs have new tails."""
        lines, held = [job.line for job in jobs], [list(job.blocks()) for job in jobs]
        for pool, each in enumerate(zip(*held, strict=True)):
            self["owned"][lines, pool] = counts = list(map(len, each))
            column = self._blocks(pool, max(counts))
            column[lines] = 0
            column[np.repeat(lines, counts), [place for count in counts for place in range(count)]] = [
                block for blocks in each for block in blocks
            ]

    def add_blocks(self, lines: np.ndarray, pool: int, counts: np.ndarray) -> None:
        """Give each of `lines` so many more blocks, which the pool has."""
        owned, take = self["owned"][lines, pool], self.pools[pool].blocks.take
        ends = counts.cumsum()
        new = [take() for _ in range(ends[-1])]
        places = np.arange(len(new)) + (owned + counts - ends).repeat(counts)
        self._blocks(pool, int(places.max()) + 1)[lines.repeat(counts), places] = new
        for line, (start, stop) in zip(lines.tolist(), itertools.pairwise([0, *ends.tolist()]), strict=True):
            [*self.jobs[line].blocks()][pool].extend(new[start:stop])
        self["owned"][lines, pool] = owned + counts

    def blocks(self, lines: np.ndarray, pool: int, span: int) -> np.ndarray:
        """[lines, width]: their tail blocks. The width seldom changes within a `span`, so steps share their graphs."""
        span = min(span, self.pools[pool].slots_per_path)
        likely = min(128, (self.width * span + 4 * self.bounds.rows) // self.pools[pool].block_size + 1)
        width = power_of_two(max(likely, int(self["owned"][lines, pool].max())))
        return self._blocks(pool, width)[lines, :width]

    def most_live(self, lines: np.ndarray) -> np.ndarray:
        """The most rows that any later step can score."""
        return self.bounds.rows - self["counts"][lines, FINISHED] * self.bounds.shrinks

    def missing_blocks(self, lines: np.ndarray, more_slots: np.ndarray | int = 0) -> np.ndarray:
        """[lines, pools]: what they lack for the steps in flight and the next one, whichever rows those fork."""
        each = self.most_live(lines)[:, None]
        if self.own_pools < len(self.pools):  # a companion catches up on the present rows as well
            each = np.where(self._companion, 2 * self.bounds.rows, each)
        slots = self["counts"][lines, IN_USE] + (self["in_flight"][lines, None] + 1) * each
        if self._most_slots is not None:
            slots = np.minimum(slots, self._most_slots)
        blocks = -(-(slots + more_slots) // self._block_sizes)
        return np.maximum(0, np.minimum(blocks, self["most"][lines]) - self["owned"][lines])

    def span(self, lines: np.ndarray, more: int = 0) -> int:
        """Room for their paths after the next step and `more` tokens, rounded up so that steps share their graphs."""
        longest = self["counts"][lines, LONGEST] + (self["in_flight"][lines] + 1) * self.bounds.chain + more
        limit = int(self["limit"][lines].max())
        return power_of_two(min(max(16, limit), max(_LEAST_SPAN, int(longest.max())))) + 1

    def _blocks(self, pool: int, width: int) -> np.ndarray:
        return self.table.widened(f"blocks {pool}", width, _NUMBERS)
