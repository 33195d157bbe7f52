"""The jobs whose strategies are equal, and which therefore take their steps together."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from decodelab.engine.base.staging import Tensors, padded, padded_size, upload
from decodelab.engine.inputs.options import Options
from decodelab.engine.processors import host_rows, params
from decodelab.engine.processors.callbacks import Callbacks, NanCheck
from decodelab.engine.processors.host_rows import HostRows
from decodelab.engine.processors.interludes import Current, Interludes, Present
from decodelab.engine.processors.pipeline import ProcessorPipeline
from decodelab.engine.processors.states import Paths
from decodelab.engine.processors.views import ByRequest, Jobs, WholeBatch
from decodelab.engine.protocol.branches import Branches, checked
from decodelab.engine.protocol.rows import Rows, context_of, with_context
from decodelab.engine.protocol.step_context import RowCounts, StepContext
from decodelab.engine.protocol.strategy import identity
from decodelab.engine.results.user_time import users_time
from decodelab.engine.scheduling.embedding_store import EmbeddingStore
from decodelab.engine.scheduling.job import Job, OpenRequest
from decodelab.engine.scheduling.roster import FINISHED, LIVE
from decodelab.engine.scheduling.scheduler import Scheduler
from decodelab.engine.state.logits import Logits
from decodelab.engine.state.lookahead import CompanionStep, Lookahead
from decodelab.engine.step import details
from decodelab.engine.step.buffers import GraphBuffers, lengthened
from decodelab.engine.step.fork import StepOutput, fork
from decodelab.engine.step.forward import Part, Scored
from decodelab.engine.step.given_tokens import append_given
from decodelab.kernels.fork import Target
from decodelab.kernels.row_table import RowTable
from decodelab.kernels.sizes import power_of_two
from decodelab.kernels.slots import Space

_SHOWN = "logprobs", "logprobs_of", "output_scores", "output_logits"  # the options that a step reads itself


def group_key(request: OpenRequest) -> Hashable:
    """Equal for requests that can share a step's tensors. A strategy with no hash is equal only to itself."""
    options = request.options
    return (
        identity(request.stepper) or id(request.stepper),
        tuple(value for name, value in vars(request.bounds).items() if name != "nodes"),
        (request.samples > 1, tuple(request.companions.values())),
        tuple((name, getattr(value, "shape", ())) for name, value in request.settings.items()),
        (max(1, len(options.stop_ids)), len(options.forced_eos_token_id or ()), request.calls_python),
        tuple(getattr(options, name) for name in _SHOWN),
    )


def graph_name(request: OpenRequest) -> str:
    """Under which its steps are captured, or found not to be capturable."""
    return type(request.stepper).__name__ + " with callbacks" * request.calls_python


class Group:
    def __init__(self, key: Hashable, buffers: GraphBuffers, scheduler: Scheduler, request: OpenRequest) -> None:
        """`request` is its first one, and `key` the `group_key` of all of them."""
        self.roster, self.capturable = scheduler.roster_for(request), request.capturable
        self.options = Options(**{name: getattr(request.options, name) for name in _SHOWN})
        self.runners, self.requests = request.runners, dict[OpenRequest, params.Line]()  # the open ones
        self._buffers, self._strategy, self._bounds = buffers, request.stepper, request.bounds
        self.key, self._scheduler = key, scheduler
        self._companions, self._own_prompts = request.companions, set(request.companion_ids)
        self._settings, self._name, self._mark = list(request.settings), graph_name(request), object()
        self._static = request.capturable and buffers.model.backend.static
        self.captured = self._static and all(r.model.capturable for r in self.runners[1:])
        self._columns: list[str] = []  # of the roster, for the processors
        self._extents: dict[str, int] = {}
        self.calls_python, self.paths, self._current = request.calls_python, Paths(), Current()

        def on_device(state: Mapping[str, Any]) -> dict[str, Tensor]:
            made = {name: value(buffers.model.vocab) if callable(value) else value for name, value in state.items()}
            return {name: torch.as_tensor(value).to(buffers.model.device) for name, value in made.items()}

        # Row state has a line for each row of the row table, and request state one for each line of the roster.
        self._initial = on_device(self._strategy.row_state()), on_device(self._strategy.request_state())
        self._state = [{name: value[None].clone() for name, value in state.items()} for state in self._initial]

    def start(self, jobs: Sequence[Job]) -> None:
        """Make each prompt's last token its job's one live row. The row table has room for their rows."""
        roster, buffers = self.roster, self._buffers
        if not roster.jobs:
            self._columns, self._extents = [], {}
        lines = roster.enter(jobs)
        for name in self._settings:
            values = np.array([job.request.settings[name] for job in jobs])
            roster.table.put(f"setting {name}", lines, values.view(np.int64))
        self.describe(jobs)
        for job in jobs if self.calls_python else ():
            self.paths.start(job.line, job.request)

        rows = roster.rows(lines)
        arrays = {
            "rows": rows.ravel(),
            "first": rows[:, 0],
            "token": np.array([job.request.prompt[-1] for job in jobs]),
            "slot": np.array([job.tails[0].first_slots() for job in jobs], np.int64),
            "line": lines,
        }
        plan = upload(arrays, buffers.model.device)
        buffers.table.start(plan["rows"], plan["first"], plan["token"], plan["slot"])
        buffers.finished.index_fill_(0, plan["first"], 0)
        if store := buffers.embeddings(roster):
            store.clear(plan["rows"])
        self._fit_state()
        for tables, initial, index in zip(self._state, self._initial, (plan["first"], plan["line"]), strict=True):
            for name, table in tables.items():
                table[index] = initial[name]

    def describe(self, jobs: Sequence[Job]) -> None:
        """Write the processors' columns for `jobs`; and for all the others too, if they bring a new one."""
        arrays = params.columns([self.requests[job.request] for job in jobs], self._columns)
        if arrays.keys() != set(self._columns) and len(jobs) < len(self.roster.jobs):
            self._columns = list(arrays)
            return self.describe(list(self.roster.jobs.values()))
        self._columns, lines = list(arrays), np.array([job.line for job in jobs])
        for name, values in arrays.items():
            self.roster.table.put(f"column {name}", lines, values)
        self._extents = {name: max(most, self._extents.get(name, 0)) for name, most in params.extents(arrays).items()}

    def fetch_rows(self, part: Part) -> Callable[[], HostRows]:
        """Send the host what the callbacks of the next step will need to know."""
        rows = upload({"rows": self.roster.rows(part.lines)}, self._buffers.model.device)["rows"]
        return host_rows.fetch(host_rows.columns_of(self._buffers.table)[:, rows])

    def step(
        self, part: Part, scored: Scored, first_rows: np.ndarray, known: HostRows | None
    ) -> tuple[StepOutput, list[NanCheck]]:
        """Launch a step of `part`, each of whose jobs has its rows in `scored` from its place in `first_rows` on.

        Either all its jobs have given tokens left, or none. If they call Python, their rows must be `known`.
        """
        roster, lines, counts = self.roster, part.lines, part.counts[:, None]
        named = ("nodes", "seed", "sample", *(f"setting {name}" for name in self._settings))
        arrays = {name: roster[name][lines] for name in (*named, *(f"column {name}" for name in self._columns))}
        arrays["line"], arrays["rows"] = lines, roster.rows(lines)
        arrays["logits"] = first_rows[:, None] + np.minimum(np.arange(self._bounds.rows), counts - 1)
        for pool in range(len(roster.pools)):
            arrays[f"tail {pool}"] = roster.blocks(lines, pool, part.span)
        for index, (label, runner) in enumerate(self._companions.items(), 1):
            width = max(request.prompt_width for request in part.requests)
            plan = runner.plan([request.prompts[index] for request in part.requests], width)
            if label in self._own_prompts:
                first = np.array([request.input_of(runner)[1][-1] for request in part.requests])
                plan = {**plan, "first": first.clip(max=runner.model.vocab - 1)}
            arrays |= {f"{index}: {name}": array[part.begins.cumsum() - 1] for name, array in plan.items()}
        if self._static:
            arrays = padded(arrays, padded_size(len(lines)))
        jobs = None if self.capturable else [roster.jobs[line] for line in lines.tolist()]
        key = (self._mark, part.span, *self._extents.values())
        if store := self._buffers.embeddings(roster):
            store.reserve(len(lines) * roster.width)

        def run(key: Hashable) -> StepOutput:
            function = partial(self._step, span=part.span, output=scored, jobs=jobs)
            return self._buffers.graphs.run(self._name, key if self.captured else None, function, arrays)

        try:
            if jobs or self._bounds.calls_host:
                self._current.present = self._present(part)
            if known is None:
                return run(key), []
            callbacks = self._current.callbacks = self._callbacks(part, known)
            return run((*key, callbacks.kinds)), callbacks.checks
        finally:
            self._current.clear()

    def forget_graphs(self) -> None:
        self._buffers.graphs.forget(lambda key: key[0] is self._mark)

    def _present(self, part: Part) -> Present:
        """None of its steps is in flight."""
        roster, lines = self.roster, part.lines
        held = roster["counts"][lines, LIVE] + roster["parked"][lines]
        return Present([roster.jobs[line].request for line in lines.tolist()], held.tolist(), part.requests[0].stats)

    def _callbacks(self, part: Part, known: HostRows) -> Callbacks:
        model, first = self._buffers.model, part.requests[0]
        prompts = np.array([self.requests[request]["prompt"] for request in part.requests])
        return Callbacks(
            jobs=Jobs(part.requests, prompts, part.begins.cumsum() - 1, part.lines, known),
            by_request=ByRequest(self._buffers.token_buffer),
            whole_batch=WholeBatch.of(first.lockstep, model.device) if first.lockstep else None,
            paths=self.paths,
            backend=model.backend,
            stats=first.stats,
        )

    def _step(self, plan: Tensors, span: int, output: Scored, jobs: Sequence[Job] | None) -> StepOutput:
        buffers, roster, (row_state, request_state) = self._buffers, self.roster, self._state
        model, index = buffers.model, plan["rows"]
        before = model.backend.read_rows(buffers.table.narrow(len(roster.pools), span), index)
        spaces = [
            Space(plan[f"tail {place}"], pool.block_size, pool.slots, window)
            for place, (pool, window) in enumerate(zip(roster.pools, roster.windows, strict=True))
        ]
        columns = {name: plan[f"column {name}"] for name in self._columns}
        scored = Logits(model.backend, output.logits, plan["logits"], output.hidden)
        seen = scored.dense() if details.watches(self.options) else None
        interludes = Interludes(self._current, before, seen) if self.calls_python else None
        context = StepContext(
            table=before,
            scored=scored,
            pipeline=ProcessorPipeline(model.backend, buffers.token_buffer, columns, self._extents, before, interludes),
            bounds=self._bounds,
            current=self._current,
            counts=None if jobs is None or self._strategy.capturable else self._row_counts(jobs),
            seen=seen,
            ahead=Lookahead(
                before, self._lookahead(plan, spaces), self._bounds, columns["max_new_tokens"], model.vocab
            ),
            model=model,
            embeddings=self.runners[0].embeddings,
            sample=plan["sample"],
            lanes=self._bounds.rows,
        )
        rows = Rows(
            buffers.finished[index[:, 0]],
            plan["seed"],
            {name: values[index] for name, values in row_state.items()},
            {name: values.index_select(0, plan["line"]) for name, values in request_state.items()},
            model.vocab,
            {name: plan[f"setting {name}"].view(torch.float64) for name in self._settings},
            context,
        )
        appending = bool(jobs and jobs[0].given)
        timed = jobs and not (appending or self._strategy.capturable)
        with users_time(self._current.present.stats) if timed else nullcontext():
            chosen = append_given(rows, jobs or ()) if appending else self._strategy.step_batch(rows)
        branches = checked(self._strategy, chosen, rows)
        for place, job in enumerate(jobs or ()):
            job.given, job.appending = context.given.get(place, {}), appending
        parked = min(self._bounds.parked, power_of_two(branches.parent.shape[1]))
        if jobs and self._bounds.rows + parked > rows.width:
            rows, branches, index = self._widened(rows, branches, jobs, self._bounds.rows + parked)
        target = Target(buffers.table.narrow(len(roster.pools), span), buffers.finished, index, plan["nodes"])
        store = buffers.embeddings(roster)
        if store is None and branches.embedding is not None:
            store = self._keep_embeddings(index.numel())
        new_state, record = fork(rows, branches, spaces, target, store, self.options)
        for name, values in new_state.items():
            row_state[name][index] = values
        for name, values in branches.request_state.items():
            request_state[name][plan["line"]] = values
        return record

    def _keep_embeddings(self, rows: int) -> EmbeddingStore:
        """In the middle of a step of so many `rows`. No capture meets this, since a plain run comes before each."""
        self.forget_graphs()
        store = self._buffers.keep_embeddings(self.roster, self.runners[0].embeddings.size)
        store.reserve(rows)
        return store

    def _row_counts(self, jobs: Sequence[Job]) -> RowCounts:
        """None of their steps is in flight."""
        roster, lines = self.roster, np.array([job.line for job in jobs])
        counts = roster["counts"][lines]
        return RowCounts(counts[:, LIVE], roster["parked"][lines], counts[:, FINISHED], roster["seed"][lines])

    def _widened(
        self, rows: Rows, branches: Branches, jobs: Sequence[Job], width: int
    ) -> tuple[Rows, Branches, Tensor]:
        """Give the group's jobs more rows, in the middle of a step. Returns its values and its rows at that width."""
        roster, buffers, old, device = self.roster, self._buffers, context_of(rows).table, rows.score.device
        self._scheduler.widen(roster, width)
        buffers.fit_table(self._scheduler.rows)
        self._fit_state()
        added = torch.from_numpy(roster.rows(np.array(list(roster.jobs)))[:, rows.width :]).to(device)
        buffers.table.clear(added.flatten())
        index = torch.from_numpy(roster.rows(np.array([job.line for job in jobs]))).to(device)
        if store := buffers.embeddings(roster):
            store.clear(added.flatten())
            store.reserve(index.numel())
        empty = buffers.model.backend.read_rows(buffers.table.narrow(*old.slots.shape[2:]), index[:, rows.width :])
        table = RowTable(*(torch.cat(parts, 1) for parts in zip(old, empty, strict=True)))
        state = {name: values[index] for name, values in self._state[0].items()}
        for name, values in rows.row_state.items():  # the strategy may have edited them in place
            state[name][:, : rows.width] = values
        parent = branches.parent.where(branches.parent < rows.width, branches.parent + width - rows.width)
        wide = with_context(replace(rows, row_state=state), replace(context_of(rows), table=table))
        return wide, replace(branches, parent=parent), index

    def _fit_state(self) -> None:
        for tables, size in zip(self._state, (len(self._buffers.finished), self.roster.table.capacity), strict=True):
            for name, table in tables.items():
                if len(table) < size:
                    self.forget_graphs()
                    tables[name] = lengthened(table, size)

    def _lookahead(self, plan: Tensors, spaces: Sequence[Space]) -> dict[str, CompanionStep]:
        companions, first = {}, self.roster.own_pools
        for index, (name, runner) in enumerate(self._companions.items(), 1):
            pools, label = slice(first, first := first + len(runner.cache.tails)), f"{index}: "
            own = {key.removeprefix(label): value for key, value in plan.items() if key.startswith(label)}
            companions[name] = CompanionStep(runner, own, pools, spaces[pools])
        return companions
