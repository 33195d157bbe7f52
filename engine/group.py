"""The requests of a call whose strategies are equal, and which therefore take their steps together."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from decodelab.engine import details
from decodelab.engine.forks import Record, Space, fork
from decodelab.engine.graphs import Tensors, padded_size, power_of_two, upload
from decodelab.engine.job import Job
from decodelab.engine.logits import Logits
from decodelab.engine.processors import Rules
from decodelab.engine.rows import Rows
from decodelab.engine.runner import pad_lines
from decodelab.engine.strategy import checked, identity
from decodelab.engine.tape import Tape
from decodelab.engine.workspace import Workspace, span_for


def group_key(job: Job) -> Hashable:
    """Equal for jobs that can share a step's tensors. A strategy with no hash is equal only to itself."""
    strategy = identity(job.strategy) or id(job.strategy)
    options = job.options
    shown = options.logprobs, options.logprobs_of, options.output_scores, options.output_logits
    return strategy, replace(job.bounds, nodes=None), max(1, len(options.stop_ids)), options.calls_python, shown


class Group:
    def __init__(self, workspace: Workspace, jobs: Sequence[Job], tape: Tape) -> None:
        self._workspace, self._example = workspace, jobs[0]
        self._strategy, self._bounds, self._key = jobs[0].strategy, jobs[0].bounds, group_key(jobs[0])
        self._static = jobs[0].capturable and workspace.model.backend.static
        self._span = span_for(jobs)

        # What the host tells each step, with a line for each job.
        self._line = {job: line for line, job in enumerate(jobs)}
        self._rules, self._most_groups = tape.columns(jobs)
        self._seeds = np.array([job.seed for job in jobs])
        self._nodes = np.zeros(len(jobs), np.int64)
        # And with a line for each row of the workspace, used at a running job's first row.
        capacity = workspace.size.rows + 1
        self._tail_blocks = np.zeros(
            (capacity, power_of_two(max(j.most_blocks - j.prompt_blocks for j in jobs))), np.int64
        )

        def on_device(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {name: torch.as_tensor(value).to(workspace.model.device) for name, value in state.items()}

        def tables(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {name: value.expand(capacity, *value.shape).clone() for name, value in state.items()}

        self._initial = on_device(self._strategy.row_state()), on_device(self._strategy.request_state())
        self._state = tables(self._initial[0]), tables(self._initial[1])
        if self._static:  # its graphs outlive the call, and hold these addresses
            self._state = workspace.strategy_state.setdefault(self._key, self._state)

    def start(self, jobs: Sequence[Job]) -> None:
        first = np.array([job.rows[0] for job in jobs])
        self._tail_blocks[first] = 0
        index = upload({"first": first}, self._workspace.model.device)["first"]
        self._workspace.finished.index_fill_(0, index, 0)
        for tables, initial in zip(self._state, self._initial, strict=True):
            for name, table in tables.items():
                table[index] = initial[name]

    def step(self, jobs: Sequence[Job], logits: Tensor, offsets: np.ndarray, counts: np.ndarray) -> Record:
        """Launch a step of `jobs`, whose rows are the `counts` lines of `logits` from `offsets` on."""
        for job in jobs:
            tail = job.lease.blocks[job.prompt_blocks :]
            if not self._tail_blocks[job.rows[0], len(tail) - 1]:
                self._tail_blocks[job.rows[0], : len(tail)] = tail
        lines, rows = [self._line[job] for job in jobs], np.array([job.rows for job in jobs])
        arrays = {
            "rows": rows,
            "logits": offsets[:, None] + np.minimum(np.arange(self._bounds.rows), counts[:, None] - 1),
            "blocks": self._tail_blocks[rows[:, 0]],
            "first_node": self._nodes[lines],
            "seed": self._seeds[lines],
            **{name: column[lines] for name, column in self._rules.items()},
        }
        if self._static:
            arrays = {name: pad_lines(array, padded_size(len(jobs))) for name, array in arrays.items()}
        visible = None if self._example.capturable else jobs
        record = self._workspace.graphs.run(
            type(self._strategy).__name__,
            (self._key, self._span, *self._most_groups.values()) if self._static else None,
            lambda plan: self._step(plan, logits, visible),
            arrays,
        )
        self._nodes[lines] += record.links.shape[1]
        return record

    def _step(self, plan: Tensors, logits: Tensor, jobs: Sequence[Job] | None) -> Record:
        workspace, (row_state, request_state) = self._workspace, self._state
        table, index, first = workspace.table.narrow(self._span), plan["rows"], plan["rows"][:, 0]
        backend, before = workspace.model.backend, table.read(index)
        callers = jobs if jobs and self._example.options.calls_python else ()
        scored = Logits.of(backend, logits, plan["logits"])
        rows = Rows(
            workspace.finished[first],
            plan["seed"],
            {name: values[index] for name, values in row_state.items()},
            {name: values[first] for name, values in request_state.items()},
            before,
            scored,
            Rules(
                backend, workspace.tape, {name: plan[name] for name in self._rules}, self._most_groups, before, callers
            ),
            self._bounds,
            jobs,
            scored.dense() if details.watches(self._example) else None,
        )
        branches = checked(self._strategy, self._strategy.step_batch(rows), rows)
        space = Space(plan["blocks"], workspace.blocks.block_size, workspace.pool.shape[2], plan["first_node"])
        forks = fork(rows, branches, self._bounds, space)

        table.write(index, forks.table)
        workspace.finished[first] = forks.finished
        for name, values in forks.row_state.items():
            row_state[name][index] = values
        for name, values in branches.request_state.items():
            request_state[name][first] = values
        shown = details.of_branches(self._example, rows, forks.branches), details.of_rows(self._example, rows)
        return forks.record._replace(details=shown[0], rows=shown[1])
