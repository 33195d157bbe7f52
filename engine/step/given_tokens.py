"""Appending the tokens that a strategy gave in `Branches.then`.

The engine takes steps in the strategy's place, a token at a time. Steps in which no row can end are skipped: their
tokens are computed as a prompt's are, and the job's tree gets the nodes that those steps would have made.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from decodelab.engine.base.constants import KEEP
from decodelab.engine.base.staging import upload
from decodelab.engine.inputs.options import Options
from decodelab.engine.processors.stop_strings import first_stop_string
from decodelab.engine.protocol.branches import Branches
from decodelab.engine.protocol.rows import Rows, context_of
from decodelab.engine.runner import paths
from decodelab.engine.runner.paths import Stretch
from decodelab.engine.runner.runner import PagedRunner
from decodelab.engine.scheduling.job import Job
from decodelab.engine.scheduling.recompute import free_slots, slots_in_use
from decodelab.engine.scheduling.roster import IN_USE, LIVE, LONGEST, Roster
from decodelab.engine.scheduling.scheduler import Scheduler
from decodelab.engine.state.logits import Logits
from decodelab.engine.state.lookahead import SCORED
from decodelab.engine.step import details
from decodelab.engine.step.buffers import GraphBuffers
from decodelab.kernels.fork import Fault
from decodelab.kernels.row_table import Status

_LEAST_SKIP = 3  # fewer steps cost less than a pass of their own
_LEAST_SLIDE = 64  # steps that are skipped at once under a small window, whose slots then come free for the next ones
_LOGITS_BYTES = 3 * 2**29  # in one pass; a much shorter one would wait for the host's launches


def append_given(rows: Rows, jobs: Sequence[Job]) -> Branches:
    """One more token for each row that has any left. The others wait, and all keep their scores and branches."""
    context = context_of(rows)
    for name in context.ahead.companions:
        rows.companion(name)  # it may miss no token
    branch = rows.branch.where(rows.live | rows.parked, -1).cpu().numpy()
    holder, row = (branch >= 0).nonzero()
    parents, tokens = np.full((2, len(jobs), branch.max() + 1), [[[-1]], [[KEEP]]])
    parents[holder, branch[holder, row]] = row
    for line, job in zip(tokens, jobs, strict=True):
        line[list(job.given)] = [left[0] for left in job.given.values()]

    parent, token = upload({"parents": parents, "tokens": tokens}, rows.score.device).values()
    held, parent = parent >= 0, parent.clamp(min=0)
    finished = rows.ends(parent, token, ask=held) & (token != KEEP)
    for place, (job, ended) in enumerate(zip(jobs, finished.tolist(), strict=True)):
        context.given[place] = {own: left[1:] for own, left in job.given.items() if len(left) > 1 and not ended[own]}
    score = rows.score.gather(1, parent).where(held, -math.inf)
    return Branches(parent, token, score, finished, parked=rows.parked.gather(1, parent))


class Skipped(NamedTuple):
    job: Job
    nodes: dict[str, np.ndarray]  # each [steps, branches, ...]: as in `StepOutput`, and each one's "step"


class _HostRows(NamedTuple):
    """A `RowTable` on the host."""

    tokens: np.ndarray
    slots: np.ndarray
    length: np.ndarray
    status: np.ndarray
    score: np.ndarray
    node: np.ndarray
    branch: np.ndarray
    lines: np.ndarray  # as `EmbeddingStore.paths`


class _Skip(NamedTuple):
    job: Job
    rows: _HostRows  # those that it holds, which are changed in place
    given: np.ndarray  # [rows, steps]: their tokens, and then KEEP
    slots: np.ndarray  # [rows, steps, pools]: those that the tokens get in the model's own pools
    stretches: list[list[Stretch]]  # for each runner


def skip_ahead(
    roster: Roster, jobs: Sequence[Job], scheduler: Scheduler, buffers: GraphBuffers, chunk_size: int
) -> list[Skipped]:
    """Skip as many steps of `jobs` as their stop rules and the pools allow. None of their steps is in flight."""
    wishes = {job: steps for job in jobs if (steps := _most_steps(roster, job)) >= _LEAST_SKIP}
    if not wishes:
        return []
    lines = np.array([job.line for job in wishes])
    runs = [[min(len(tokens), steps) for tokens in job.given.values()] for job, steps in wishes.items()]
    scheduler.offer(roster, lines, np.array([[pool.slots_for_runs(own) for pool in roster.pools] for own in runs]))
    span = roster.span(lines, more=max(wishes.values()))
    buffers.fit_table(span=span)
    table, device = buffers.table.narrow(len(roster.pools), span), buffers.model.device
    index = torch.from_numpy(roster.rows(lines)).to(device)
    store = buffers.embeddings(roster)
    columns = [getattr(table, name)[index].cpu().numpy() for name in _HostRows._fields[:-1]]
    fed = store.paths[:, :span][index].cpu().numpy() if store else np.broadcast_to(0, columns[0].shape)
    host = _HostRows._make([*columns, fed])

    skips = []
    for place, (job, steps) in enumerate(wishes.items()):
        held = int((host.status[place] <= Status.PARKED).sum())
        rows = _HostRows(*(column[place, :held] for column in host))
        if skip := _planned(roster, job, rows, steps):
            skips.append(skip)
    if not skips:
        return []
    runners, options = skips[0].job.request.runners, skips[0].job.request.options
    for number, runner in enumerate(runners):
        assert isinstance(runner, PagedRunner)
        stretches = [stretch for skip in skips for stretch in skip.stretches[number]]
        if number:
            paths.compute(runner, stretches, chunk_size)
        else:
            scores = _scores(runner, stretches, store.vectors if store else None, options, chunk_size)

    skipped, first = [], 0
    for skip in skips:
        own = slice(first, first := first + int((skip.given != KEEP).sum()))
        skipped.append(_taken(roster, skip, {name: values[own] for name, values in scores.items()}))
    for name in ("tokens", "slots", "length", "node"):
        getattr(table, name)[index] = torch.from_numpy(getattr(host, name)).to(device)
    roster["counts"][lines, IN_USE] = slots_in_use(host.slots)
    return skipped


def _most_steps(roster: Roster, job: Job) -> int:
    """By what the host knows already. A step of the usual kind appends the last token."""
    request, options = job.request, job.request.options
    sees_steps = options.stopping_criteria or options.output_scores or options.output_logits
    # The first step scores the rows on which others hang, and lets the companions catch up.
    too_early = not job.appending and (request.bounds.chain > 1 or request.companions)
    if sees_steps or too_early or not roster.pools:
        return 0
    steps = min(options.max_new_tokens, max(map(len, job.given.values()))) - 1
    windows = (window for pool, window in zip(roster.pools, roster.windows, strict=True) if pool.slides)
    return min([steps, *(max(window, _LEAST_SLIDE) for window in windows if window)])


def _planned(roster: Roster, job: Job, rows: _HostRows, steps: int) -> _Skip | None:
    """Append to `rows` the tokens of as many of `steps` as can be skipped, and give them slots."""
    request, given = job.request, np.full((len(rows.length), steps), KEEP)
    ends = list(zip(rows.length.tolist(), rows.branch.tolist(), strict=True))
    for row, (length, branch) in enumerate(ends):
        if len(tokens := np.array(job.given.get(branch, [])[:steps])):
            given[row, : len(tokens)] = tokens
            calm = min(
                np.append(np.isin(tokens, request.options.stop_ids), True).argmax(),
                request.options.max_new_tokens - length - 1,
                first_stop_string(request, rows.tokens[row, 1 : length + 1], tokens),
            )
            steps = int(calm) if calm < len(tokens) else steps

    pools, free = list[slice](), list[np.ndarray]()
    for tail in job.tails:
        pools.append(slice(len(free), len(free) + len(tail.blocks)))
        free += free_slots(tail, rows.slots[:, pools[-1]])
    added = (given != KEEP).cumsum(1)  # [rows, steps]: each one's tokens up to that step
    for pool, spare in zip(roster.pools, free, strict=True):
        needed = np.minimum(added, pool.slots_per_path).sum(0)
        steps = min(steps, int(needed.searchsorted(len(spare), "right")))
    if steps < _LEAST_SKIP:
        return None

    counts = added[:, steps - 1]
    skip = _Skip(job, rows, given[:, :steps], np.zeros((len(given), steps, len(free)), np.int64), [[] for _ in pools])
    for row, ((start, _), count) in enumerate(zip(ends, counts.tolist(), strict=True)):
        new, stop = np.zeros((len(free), count), np.int64), start + count
        for index, pool in enumerate(roster.pools):
            taken = min(count, pool.slots_per_path)
            new[index, count - taken :], free[index] = free[index][:taken], free[index][taken:]
        rows.tokens[row, start + 1 : stop + 1], rows.length[row] = given[row, :count], stop
        for number, (runner, own) in enumerate(zip(request.runners, pools, strict=True)):
            tokens = request.paths_for(runner, rows.tokens[row])
            if number:  # a companion has no slot yet for a row's last token
                rows.slots[row, own, start:stop] = new[own]
            else:
                rows.slots[row, own, start + 1 : stop + 1], skip.slots[row, :count, own] = new[own], new[own].T
            stretch = Stretch(request.prompts[number], tokens, rows.slots[row, own], start, stop, rows.lines[row])
            skip.stretches[number].append(stretch)
    return skip


def _scores(
    runner: PagedRunner, stretches: Sequence[Stretch], vectors: torch.Tensor | None, options: Options, chunk_size: int
) -> dict[str, np.ndarray]:
    """For each token that follows one of `stretches`: its log-probability, that row's normaliser, and any details."""
    model, following = runner.model, np.concatenate([one.tokens[one.start + 1 : one.stop + 1] for one in stretches])
    tokens = torch.from_numpy(following).to(model.device)

    def passes() -> Iterator[dict[str, torch.Tensor]]:
        start, most = 0, max(1, _LOGITS_BYTES // (model.vocab * model.dtype.itemsize))
        for logits in paths.logits_of(runner, stretches, min(chunk_size, most), vectors):
            token, line = tokens[start : (start := start + len(logits))], torch.arange(len(logits), device=model.device)
            normaliser = model.backend.logsumexp(logits, line)
            found = {"raw_logprob": logits[line, token] - normaliser, "normaliser": normaliser}
            if options.logprobs is not None:
                scored = Logits(model.backend, logits, line[None])
                described = details.described(scored, line[None], token[None], options.logprobs)
                found |= {name: values[0] for name, values in described.items()}
            yield found

    each = list(passes())
    return {name: torch.cat([found[name] for found in each]).cpu().numpy() for name in each[0]}


def _taken(roster: Roster, skip: _Skip, scores: dict[str, np.ndarray]) -> Skipped:
    """Count the steps as taken, and make their nodes. `scores` has the given tokens', row after row."""
    job, rows, line, grows = skip.job, skip.rows, skip.job.line, skip.given != KEEP
    steps, branches, step = grows.shape[1], int(rows.branch.max()) + 1, roster["steps"].item(skip.job.line)

    def by_branch(values: np.ndarray, fill: object = 0) -> np.ndarray:
        """[rows, steps, ...] as [steps, branches, ...]."""
        placed = np.full((branches, *values.shape[1:]), fill, values.dtype)
        placed[rows.branch] = values
        return placed.swapaxes(0, 1)

    def of_tokens(values: np.ndarray) -> np.ndarray:
        placed = np.zeros((*grows.shape, *values.shape[1:]), values.dtype)
        placed[grows] = values
        return placed

    if (unsound := of_tokens(~np.isfinite(scores.pop("normaliser"))).any(0)).any():
        job.request.fail(f"at step {step + 1 + unsound.argmax()}, {Fault.LOGITS.value}")
    node = roster["nodes"][line] + rows.branch[:, None] + branches * np.arange(steps)
    parent, status = np.column_stack([rows.node, node[:, :-1]]), rows.status[:, None].repeat(steps, 1)
    links = np.dstack([parent, skip.given, status, skip.slots])
    values = np.dstack([rows.score[:, None].repeat(steps, 1), of_tokens(scores.pop("raw_logprob"))])
    nodes = {
        "links": by_branch(links, [-1, KEEP, Status.DROPPED, *[0] * len(roster.pools)]),
        "values": by_branch(values, -math.inf),
        "step": (step + np.arange(steps))[:, None].repeat(branches, 1),
        **{name: by_branch(of_tokens(field)) for name, field in scores.items()},
    }
    if companions := len(job.request.companions):  # each has scored every live row, at the length that it had then
        work = np.full((*grows.shape, companions, 2), -1)
        length = rows.length[:, None] - grows[:, ::-1].cumsum(1)[:, ::-1]
        work[..., SCORED] = np.where(status == Status.LIVE, length, -1)[..., None]
        nodes["ahead"] = by_branch(work, -1)

    rows.node[:] = node[:, -1]
    for pool, window in enumerate(roster.windows):
        if window:
            rows.slots[:, pool] *= np.arange(rows.slots.shape[2]) > rows.length[:, None] - window
    roster["steps"][line] += steps
    roster["nodes"][line] += steps * branches
    roster["scored"][line] += (scored := steps * roster["counts"].item(line, LIVE))
    roster["counts"][line, LONGEST] = max(roster["counts"][line, LONGEST], rows.length.max())
    job.request.stats.rows += scored
    job.given, job.idle_steps = {place: tokens[steps:] for place, tokens in job.given.items() if tokens[steps:]}, 0
    return Skipped(job, nodes)
