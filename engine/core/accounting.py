"""What the loop writes into its calls' `Stats`."""

from collections.abc import Iterable, Iterator, Sequence

from decodelab.engine.kv.pool import Pool
from decodelab.engine.results.result import Stats
from decodelab.engine.scheduling.job import OpenRequest
from decodelab.engine.step.forward import Part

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


def note_slow_paths(stats: Stats, requests: Iterable[OpenRequest]) -> None:
    """For the `requests` of one call."""
    kinds = {(id(request.options), id(request.stepper)): request for request in requests}
    causes = [cause for request in kinds.values() for cause in _causes(request)]
    stats.slow_paths = list(dict.fromkeys([*stats.slow_paths, *causes]))


def _causes(request: OpenRequest) -> Iterator[str]:
    if not request.stepper.capturable:
        yield f"{type(request.strategy).__name__} is not capturable, so its steps run without a graph"
    for name in _CALLBACKS:
        if getattr(request.options, name):
            yield f"{name} calls Python in every step"
    if request.stops_on_host:
        yield "stop_strings are matched on the host, since they or the tokenizer have no automaton"
    for runner in request.runners:
        yield from getattr(runner.model, "slow_paths", ())
