"""What the loop writes into its calls' `Stats`."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from decodelab.engine.base.graphs import Graphs
from decodelab.engine.kv.pool import Pool
from decodelab.engine.results.result import Stats
from decodelab.engine.scheduling.job import OpenRequest
from decodelab.engine.step.forward import Part
from decodelab.engine.step.group import graph_name

_CALLBACKS = ("logits_processor", "prefix_allowed_tokens_fn", "stopping_criteria")


def count_step(parts: Sequence[Part], pools: Sequence[Pool]) -> None:
    calls = {}
    for part in parts:
        for request, rows in zip(part.requests, part.request_counts.tolist(), strict=True):
            calls[id(request.stats)] = request.stats
            request.stats.rows += rows
    for stats in calls.values():
        stats.steps += 1
        for pool in pools:
            window, peak = pool.shape.window, pool.blocks.peak * pool.block_size
            stats.peak_by_window[window] = max(peak, stats.peak_by_window.get(window, 0))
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
