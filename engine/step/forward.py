"""A step's forward pass: the live rows of all running jobs, whatever their strategies."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from decodelab.engine.base.staging import Tensors, pad_lines, padded_size, power_of_two
from decodelab.engine.runner.runner import Batch, tiles_for
from decodelab.engine.scheduling.job import Job
from decodelab.engine.state.row_table import Status
from decodelab.engine.step.buffers import GraphBuffers, blocks_width, span_for


class Scored(NamedTuple):
    logits: Tensor  # [rows, vocab]
    hidden: Tensor | None  # [rows, layers + 1, hidden]


class Forward:
    def __init__(self, buffers: GraphBuffers, jobs: Sequence[Job]) -> None:
        self._buffers, self._runner = buffers, jobs[0].runner
        self._span, self._width = span_for(jobs), blocks_width(jobs)  # fixed for the call, as graphs need
        self._guesses = any(job.bounds._guesses for job in jobs)

    def __call__(self, jobs: Sequence[Job], counts: np.ndarray) -> Scored:
        """Of each job's first `counts` rows, in order, and perhaps of some padding."""
        buffers, runner, model = self._buffers, self._runner, self._runner.model
        static, tile_size = model.backend.static, runner.tile_size(int(counts.max()))
        rows = np.array([row for job, count in zip(jobs, counts.tolist(), strict=True) for row in job.rows[:count]])
        by_row = {"rows": rows, "request": np.repeat(np.arange(len(jobs)), counts)}
        by_tile = {
            "tiles": tiles_for(counts, tile_size),
            **runner.plan([job.sequences[0] for job in jobs], self._width),
        }
        if static:
            by_row = {name: pad_lines(array, padded_size(len(rows))) for name, array in by_row.items()}
            by_tile = {name: pad_lines(array, power_of_two(len(by_tile["tiles"]))) for name, array in by_tile.items()}

        hidden = buffers.hidden if any(job.bounds.reads_hidden for job in jobs) else None
        guesses = self._guesses and any(job.bounds._guesses for job in jobs)

        def forward(plan: Tensors) -> Tensor:
            # Only the device knows which of these rows are still live.
            table, rows = buffers.table.narrow(len(runner.cache.tails), self._span), plan["rows"]
            paths = table.tokens[rows], table.slots[rows], table.length[rows], table.status[rows] == Status.LIVE
            states = None if hidden is None else hidden[: len(rows)]
            out = buffers.logits[: len(rows)] if static else None
            logits = runner.score(plan, Batch(*paths, plan["request"], plan["tiles"], tile_size, states, out, guesses))
            return logits if out is None or out.data_ptr() == logits.data_ptr() else out.copy_(logits)

        key = (tile_size, self._span, hidden is None, guesses) if static and model.stock else None
        logits = buffers.graphs.run(model.name, key, forward, by_row | by_tile)
        return Scored(buffers.logits if static else logits, hidden)
