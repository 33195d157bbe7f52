"""The requests of a call whose strategies are equal, and which therefore take their steps together."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from decodelab.engine.base.staging import Tensors, pad_lines, padded_size, power_of_two, stacked, upload
from decodelab.engine.processors.params import ProcessorParams
from decodelab.engine.processors.pipeline import ProcessorPipeline
from decodelab.engine.protocol.branches import checked
from decodelab.engine.protocol.rows import Rows
from decodelab.engine.protocol.step_context import StepContext
from decodelab.engine.protocol.strategy import identity
from decodelab.engine.scheduling.job import Job
from decodelab.engine.state.logits import Logits
from decodelab.engine.state.lookahead import CompanionStep, Lookahead
from decodelab.engine.step import details
from decodelab.engine.step.buffers import GraphBuffers, blocks_width, span_for
from decodelab.engine.step.forced_tokens import append_forced
from decodelab.engine.step.fork import StepOutput, TableIndex, fork
from decodelab.engine.step.forward import Scored
from decodelab.kernels.slots import Space


def group_key(job: Job) -> Hashable:
    """Equal for jobs that can share a step's tensors. A strategy with no hash is equal only to itself."""
    strategy = identity(job.strategy) or id(job.strategy)
    options = job.options
    shown = options.logprobs, options.logprobs_of, options.output_scores, options.output_logits
    bounds = tuple(value for name, value in vars(job.bounds).items() if name != "nodes")
    return strategy, bounds, max(1, len(options.stop_ids)), options.calls_python, shown, tuple(job.settings)


class Group:
    def __init__(self, buffers: GraphBuffers, jobs: Sequence[Job], params: ProcessorParams) -> None:
        self._buffers, self._example = buffers, jobs[0]
        self._strategy, self._bounds, self._key = jobs[0].strategy, jobs[0].bounds, group_key(jobs[0])
        self._static = jobs[0].capturable and buffers.model.backend.static
        self._captured = self._static and all(
            r.model.backend.static and r.model.stock for r in jobs[0].companions.values()
        )
        self._span, self._prompt_blocks = span_for(jobs), blocks_width(jobs)
        self._pools = [pool for runner in jobs[0].runners for pool in runner.cache.tails]
        self._tail_blocks = [power_of_two(max(job.tail_blocks(pool) for job in jobs)) for pool in self._pools]

        # What the host tells each step, with a line for each job.
        self._line = {job: line for line, job in enumerate(jobs)}
        self._columns, self._most_groups = params.columns(jobs)
        self._seeds = np.array([job.seed for job in jobs])
        self._nodes = np.zeros(len(jobs), np.int64)
        # A job's request state has a line from its start to its end. Line 0 is padding.
        self._state_lines = np.zeros(len(jobs), np.int64)
        self._free_state_lines = list(range(buffers.size.rows // jobs[0].width, 0, -1))

        def on_device(state: Mapping[str, Any]) -> dict[str, Tensor]:
            made = {name: value(buffers.model.vocab) if callable(value) else value for name, value in state.items()}
            return {name: torch.as_tensor(value).to(buffers.model.device) for name, value in made.items()}

        def tables(state: Mapping[str, Tensor], count: int) -> dict[str, Tensor]:
            return {name: value.expand(count + 1, *value.shape).clone() for name, value in state.items()}

        self._initial = on_device(self._strategy.row_state()), on_device(self._strategy.request_state())
        kept = buffers.strategy_state if self._captured else {}  # graphs outlive the call, and hold these addresses
        if self._key not in kept:
            kept[self._key] = (
                tables(self._initial[0], buffers.size.rows),
                tables(self._initial[1], self._free_state_lines[0]),
            )
        self._state = kept[self._key]

    def start(self, jobs: Sequence[Job]) -> None:
        """Make each prompt's last token its job's one live row."""
        state_lines = [self._free_state_lines.pop() for _ in jobs]
        self._state_lines[[self._line[job] for job in jobs]] = state_lines
        own, size = len(jobs[0].runner.cache.tails), jobs[0].runner.cache.block_size
        arrays = {
            "rows": np.concatenate([job.rows for job in jobs]),
            "first": np.array([job.rows[0] for job in jobs]),
            "token": np.array([job.prompt[-1] for job in jobs]),
            "slot": np.array([[table.tail[0] * size for table in job.tails[:own]] for job in jobs], np.int64),
            "state_line": np.array(state_lines),
        }
        plan = upload(arrays, self._buffers.model.device)
        self._buffers.table.start(plan["rows"], plan["first"], plan["token"], plan["slot"])
        self._buffers.finished.index_fill_(0, plan["first"], 0)
        for tables, initial, index in zip(self._state, self._initial, (plan["first"], plan["state_line"]), strict=True):
            for name, table in tables.items():
                table[index] = initial[name]

    def end(self, job: Job) -> None:
        if state_line := self._state_lines.item(self._line[job]):
            self._free_state_lines.append(state_line)

    def step(self, jobs: Sequence[Job], scored: Scored, offsets: np.ndarray, counts: np.ndarray) -> StepOutput:
        """Launch a step of `jobs`, whose rows are the `counts` lines of `scored` from `offsets` on.

        Either all of them have forced tokens left, or none.
        """
        lines = [self._line[job] for job in jobs]
        arrays = {
            "rows": np.array([job.rows for job in jobs]),
            "logits": offsets[:, None] + np.minimum(np.arange(self._bounds.rows), counts[:, None] - 1),
            "first_node": self._nodes[lines],
            "seed": self._seeds[lines],
            "sample": np.zeros(len(jobs), np.int64),
            "state_line": self._state_lines[lines],
            **{
                f"setting {name}": np.array([job.settings[name] for job in jobs]).view(np.int64)
                for name in self._example.settings
            },
            **{name: column[lines] for name, column in self._columns.items()},
        }
        for pool, width in enumerate(self._tail_blocks):
            arrays[f"tail {pool}"] = stacked([job.tails[pool].tail for job in jobs], width)
        for index, (label, runner) in enumerate(self._example.companions.items(), 1):
            plan = runner.plan([job.sequences[index] for job in jobs], self._prompt_blocks)
            if label in self._example.companion_ids:
                first = np.array([job.input_of(runner)[1][-1] for job in jobs])
                plan = {**plan, "first": first.clip(max=runner.model.vocab - 1)}
            arrays |= {f"{index}: {name}": array for name, array in plan.items()}
        if self._static:
            arrays = {name: pad_lines(array, padded_size(len(jobs))) for name, array in arrays.items()}
        visible = None if self._example.capturable else jobs
        record = self._buffers.graphs.run(
            type(self._strategy).__name__,
            (self._key, self._span, *self._most_groups.values()) if self._captured else None,
            lambda plan: self._step(plan, scored, visible),
            arrays,
        )
        self._nodes[lines] += record.links.shape[1]
        return record

    def _step(self, plan: Tensors, output: Scored, jobs: Sequence[Job] | None) -> StepOutput:
        buffers, (row_state, request_state), job = self._buffers, self._state, self._example
        table, index, first = buffers.table.narrow(len(self._pools), self._span), plan["rows"], plan["rows"][:, 0]
        model, before = buffers.model, table.read(index)
        spaces = [
            Space(plan[f"tail {place}"], pool.block_size, pool.entries.shape[2], pool.window)
            for place, pool in enumerate(self._pools)
        ]
        columns = {name: plan[name] for name in self._columns}
        callers = jobs if jobs and job.options.calls_python else ()
        scored = Logits(model.backend, output.logits, plan["logits"], output.hidden)
        context = StepContext(
            table=before,
            scored=scored,
            pipeline=ProcessorPipeline(
                model.backend, buffers.token_buffer, columns, self._most_groups, before, callers
            ),
            bounds=self._bounds,
            specs=jobs,
            seen=scored.dense() if details.watches(job) else None,
            ahead=Lookahead(
                before, self._companions(plan, spaces), self._bounds.rows, plan["max_new_tokens"], model.vocab
            ),
            model=model,
            sample=plan["sample"],
            lanes=self._bounds.rows,
        )
        rows = Rows(
            buffers.finished[first],
            plan["seed"],
            {name: values[index] for name, values in row_state.items()},
            {name: values.index_select(0, plan["state_line"]) for name, values in request_state.items()},
            model.vocab,
            {name: plan[f"setting {name}"].view(torch.float64) for name in job.settings},
            context,
        )
        step = append_forced if jobs and jobs[0].forced_tokens else self._strategy.step_batch
        branches = checked(self._strategy, step(rows), rows)
        for place, forced_tokens in context.forced_tokens.items():
            (jobs or ())[place].forced_tokens = forced_tokens
        table_index = TableIndex(table, buffers.finished, index, plan["first_node"])
        forks = fork(rows, branches, self._bounds, spaces, table_index)
        for name, values in forks.row_state.items():
            row_state[name][index] = values
        for name, values in branches.request_state.items():
            request_state[name][plan["state_line"]] = values
        late = {}
        if self._bounds.chain > 1 and job.options.logprobs is not None:
            late = details.of_tokens(
                job, rows, before.source, before.tokens.gather(2, before.length[..., None])[..., 0]
            )
        return forks.record._replace(
            details=details.of_tokens(job, rows, forks.branches.parent, forks.branches.token),
            late_details=late,
            rows=details.of_rows(job, rows),
        )

    def _companions(self, plan: Tensors, spaces: Sequence[Space]) -> dict[str, CompanionStep]:
        companions, first = {}, len(self._example.runner.cache.tails)
        for index, (name, runner) in enumerate(self._example.companions.items(), 1):
            pools, label = slice(first, first := first + len(runner.cache.tails)), f"{index}: "
            own = {key.removeprefix(label): value for key, value in plan.items() if key.startswith(label)}
            companions[name] = CompanionStep(runner, own, pools, spaces[pools])
        return companions
