"""What the loop writes into its calls' `Stats`, and the price of a request."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from decodelab.engine.base.graphs import Graphs
from decodelab.engine.kv.pool import KVCache
from decodelab.engine.results.compute import Compute, meter_of, shared_among
from decodelab.engine.results.model_size import ModelSize, Positions
from decodelab.engine.results.result import Stats
from decodelab.engine.runner.runner import Runner
from decodelab.engine.scheduling.job import OpenRequest
from decodelab.engine.state.lookahead import CAUGHT_UP, SCORED
from decodelab.engine.step.forward import Part
from decodelab.engine.step.group import graph_name

_CALLBACKS = ("logits_processor", "prefix_allowed_tokens_fn", "stopping_criteria")


class Work(NamedTuple):
    """What a job's models computed in its steps. A token is given by how many were generated up to it."""

    rows: Positions  # after the first, which a request's jobs share
    ahead: np.ndarray | None  # [nodes, companions, 2], as `Lookahead.work` gives it


def price(request: OpenRequest, jobs: Sequence[Work], paid: int = 0) -> Compute:
    """What the request's own models needed for its prompt and its `jobs`.

    The first `paid` tokens of its prompt cost nothing, but the last one is the first step's row and always counts. If
    they are all paid for, so is a companion's own prompt.
    """
    if not jobs:
        return Compute()
    size, rows = request.runner.model.size, [job.rows for job in jobs]
    total = price_of(size, len(request.source), len(request.prompt), rows, paid)
    for place, (name, runner) in enumerate(request.companions.items()):
        ahead = np.concatenate([job.ahead[:, place] for job in jobs if job.ahead is not None])
        scored, caught_up = ahead[:, SCORED], ahead[:, CAUGHT_UP]
        size, (source, prompt) = runner.model.size, map(len, request.input_of(runner))
        own_paid = source + prompt if paid >= len(request.ids) else 0 if name in request.companion_ids else paid
        total += price_of(size, source, prompt, [scored[scored > 0]], own_paid, first_row=bool((scored == 0).any()))
        total += size.causal(caught_up[caught_up > 0], 0, source, prompt - 1)
    return total


def root_prices(span: OpenRequest) -> dict[Runner, Compute]:
    """For each model of a program's span, what precedes the first row at the program's root."""
    found = {}
    for runner in span.runners:
        size, (source, prompt) = runner.model.size, map(len, span.input_of(runner))
        found[runner] = size.encoded(source) + size.causal(range(prompt - span.earlier - 1), 0, source)
    return found


def price_of(
    size: ModelSize, source: int, prompt: int, rows: Iterable[Positions], paid: int = 0, first_row: bool = True
) -> Compute:
    """One model's part: a `source` and a `prompt` of so many tokens, and each job's `rows` as in `Work`."""
    total = size.causal(range(min(max(paid - source, 0), prompt - 1), prompt), int(first_row), source)
    for own in rows:
        total += size.causal(own, len(own), source, prompt - 1)
    return total + size.encoded(source) if paid < source else total


def charged_to(part: Part) -> AbstractContextManager[None]:
    """Around a step. What the user's code asks of other models there is for these requests, whoever takes the step."""
    if part.requests[0].calls_python or part.requests[0].runs_users_code:
        return shared_among([meter_of(request) for request in part.requests])
    return nullcontext()


def count_step(parts: Sequence[Part], cache: KVCache) -> None:
    calls, pools = {}, cache.key_pools
    for part in parts:
        for request, rows in zip(part.requests, part.request_counts.tolist(), strict=True):
            calls[id(request.stats)] = request.stats
            request.stats.rows += rows
    for stats in calls.values():
        stats.steps += 1
        for pool in pools:
            window, peak = pool.shape.window, pool.blocks.peak * pool.block_size
            stats.peak_by_window[window] = max(peak, stats.peak_by_window.get(window, 0))
        if cache.states:
            stats.peak_states = max(stats.peak_states, cache.states.blocks.peak)
        for pool in pools[:1]:
            stats.cache_tokens = pool.blocks.size * pool.block_size
            stats.peak_cache_tokens = stats.peak_by_window[pool.shape.window]


def hook_seconds(requests: Iterable[OpenRequest]) -> float:
    """What the hooks of their models have ever taken."""
    return sum(runner.model.user_seconds for runner in {one for request in requests for one in request.runners})


def close(stats: Stats, requests: Collection[OpenRequest], graphs: Sequence[Graphs], earlier: float) -> None:
    """The last of a call's `requests` has ended, beside those `graphs`. `earlier` was their `hook_seconds`."""
    stats.graphs, stats.slow_paths = sum(map(len, graphs)), _slow_paths(requests, graphs)
    stats.user_seconds += hook_seconds(requests) - earlier


def _slow_paths(requests: Iterable[OpenRequest], graphs: Sequence[Graphs]) -> list[str]:
    kinds = {(id(request.options), id(request.stepper)): request for request in requests}.values()
    names = {name for request in kinds for name in (request.runner.model.name, graph_name(request))}
    causes = [cause for request in kinds for cause in _causes(request)]
    causes += [
        f"{name} cannot be captured: {why}" for one in graphs for name, why in one.refused.items() if name in names
    ]
    return list(dict.fromkeys(causes))


def _causes(request: OpenRequest) -> Iterator[str]:
    if not request.stepper.capturable:
        yield f"{type(request.strategy).__name__} is not capturable, so its steps run without a graph"
    elif not request.capturable:
        yield f"{type(request.strategy).__name__} makes guesses, so with callbacks its steps run without a graph"
    elif request.bounds.calls_host:
        yield f"{type(request.strategy).__name__} calls Python in every step"
    for name in _CALLBACKS:
        if getattr(request.options, name):
            yield f"{name} calls Python in every step"
    if request.stops_on_host:
        yield "stop_strings are matched on the host, since they or the tokenizer have no automaton"
    for runner in request.runners:
        yield from runner.model.slow_paths
