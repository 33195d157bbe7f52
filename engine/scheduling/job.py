"""A request as the scheduler sees it: its models, its rows and blocks, and its progress."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from decodelab.engine.inputs.request_spec import RequestSpec
from decodelab.engine.kv.allocator import blocks_for
from decodelab.engine.kv.block_table import BlockTable, SequenceBlocks
from decodelab.engine.kv.pool import Pool
from decodelab.engine.runner.runner import Runner

RECOMPUTE_DEPTH = 16  # tokens of each row in one pass, when a sliding pool is filled again after a preemption


@dataclass(eq=False, kw_only=True)
class Job(RequestSpec):
    runner: Runner
    companions: Mapping[str, Runner]
    companion_ids: dict[str, list[int]] = field(default_factory=dict)  # of those with a prompt of their own

    # Given on admission. A preempted job gives up its blocks, and keeps its rows.
    rows: list[int] = field(default_factory=list)
    sequences: list[SequenceBlocks] = field(default_factory=list)  # one for each of `runners`
    tails: list[BlockTable] = field(default_factory=list)  # those with tail blocks, as the row table orders them

    steps: int = 0  # launched
    in_flight: int = 0  # launched, and not yet read back

    # As of the latest step read back.
    live: int = 1
    finished: int = 0
    tail_slots: list[int] = field(default_factory=list)  # in use, for each of `tails`
    idle_steps: int = 0
    scored: int = 0  # rows, in all steps
    cached_tokens: int = 0

    @property
    def runners(self) -> list[Runner]:
        return [self.runner, *self.companions.values()]

    @cached_property
    def capturable(self) -> bool:
        return self.strategy.capturable and not self.options.calls_python

    @property
    def width(self) -> int:
        return self.bounds.rows + self.bounds.parked

    @property
    def most_live(self) -> int:
        """The most rows that any later step can score."""
        return self.bounds.rows - self.finished * self.bounds.shrinks

    def input_of(self, runner: Runner) -> tuple[np.ndarray, np.ndarray]:
        """What its encoder reads, and what its decoder starts from."""
        source, prompt = self.ids[: len(self.source)], self.ids[len(self.source) :]
        for name, own in self.companion_ids.items():
            if self.companions[name] is runner:
                ids = np.array(own, np.int32)
                return (ids, prompt) if self.source else (source, ids)
        return source, prompt

    def pools(self) -> Iterator[Pool]:
        return (pool for runner in self.runners for pool in runner.cache.pools)

    def tail_blocks(self, pool: Pool) -> int:
        """The most that it can need from here on."""
        if pool.is_source:
            return 0
        new = self.options.max_new_tokens
        each = min(new, pool.window + RECOMPUTE_DEPTH) if pool.window else new
        nodes = (self.most_live + self.bounds.parked) * each
        if self.bounds.nodes is not None:
            nodes = min(nodes, self.bounds.nodes)
        # A companion scores the next nodes while the present ones are still held.
        return blocks_for(1 + nodes + self.bounds.rows * (pool not in self.runner.cache.pools), pool.block_size)

    def prompt_blocks(self, pool: Pool) -> int:
        """The prompt's last token is not here: it starts the tail."""
        source, prompt = self.input_of(next(runner for runner in self.runners if pool in runner.cache.pools))
        return pool.prompt_blocks(len(source) if pool.is_source else len(prompt) - 1)

    def most_blocks(self, pool: Pool) -> int:
        return self.prompt_blocks(pool) + self.tail_blocks(pool)
