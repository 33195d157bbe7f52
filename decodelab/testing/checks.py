"""The checks of `check_strategy`, and what each tells the author."""

import copy
import gc
import inspect
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from decodelab.decoding.greedy import Greedy
from decodelab.engine.core.resolve_options import Resolver
from decodelab.engine.inputs.options import Options
from decodelab.engine.inputs.request import Request
from decodelab.engine.protocol.strategy import Strategy
from decodelab.engine.results.result import Output, Result
from decodelab.testing.harness import Failed, Harness

_TOLERANCE = 1e-3  # of scores and extras
_NUDGES = 2  # that a difference must outlast
_PROCESS = "Choose from the scores that rows.process returns, and give the score -inf to a branch that they ban"
_ENDS = "Finish the branches that rows.ends marks"
_FOR_PROGRAMS = (
    "Take random numbers from node.random, keep state in local variables, and let nothing depend on which span ends "
    "first"
)


class Skipped(Exception):
    """A check cannot be made. Its text says why."""


class Checks:
    """The checks, in their order. Each says what held, or raises `Failed` or `Skipped`."""

    def __init__(self, strategy: Strategy, requests: list[Request], model: Any, tokenizer: Any) -> None:
        self.name = type(strategy).__name__
        self._harness = Harness(strategy, requests, model, tokenizer)
        self._resolve = Resolver(model, tokenizer)
        self._kept: list[int] = []  # the bytes of the strategy's tensors after each run
        self._harness.engine.stream(requests, Greedy(), seed=0).close()  # a wrong argument is no fault of the strategy

    def runs(self) -> str:
        for result in self._harness.batched:
            if result.error:
                raise Failed(f"failed the request {result.id!r}: {result.error}")
        self._kept.append(_tensor_bytes(self._harness.strategy))
        return "it finishes every request" + ("" if self._harness.strategy.as_program() else ", within its Bounds")

    def repeats(self) -> str:
        harness = self._harness
        harness.engine.clear_cache(keep_memory=True)  # so that even the rounding is the same
        again = harness.run(harness.requests)
        self._kept.append(_tensor_bytes(harness.strategy))
        if difference := _difference(harness.batched, again, "at first", "then"):
            advice = self._advice(
                "Take random numbers from rows.draw, rows.uniform or rows.gumbel, and keep state in request_state or "
                "rows.memory, never on self"
            )
            raise Failed(f"does not repeat itself under the same seed: {difference}. {advice}")
        return "the same seed gives the same results"

    def batching(self) -> str:
        if len(self._harness.requests) < 2:
            raise Skipped("it takes at least two prompts")
        advice = "Keep no state on self, and in step_batch let nothing cross the [requests] axis"
        return "a request gives the same alone and in a batch" + self._compare(Harness.alone, "alone", advice)

    def cache(self) -> str:
        advice = "Use the logits and hidden states of live rows only: the others are arbitrary"
        note = self._compare(Harness.cache_free, "without a cache", advice)
        return f"it gives the same with and without a cache{note}"

    def preemption(self) -> str:
        advice = "Requests in a batch are not all at the same step, and do not keep their places in it"
        note = self._compare(Harness.preempted, "when preempted", advice)
        if not (count := self._harness.engine.stats.preemptions):
            raise Skipped("the requests ended before any could be preempted")
        noun = "preemptions" if count > 1 else "preemption"
        return f"it gives the same through {count} {noun}{note}"

    def bans(self) -> str:
        """Ban what it chose before: a token, and a pair of tokens. And for one request, everything."""
        requests = []
        for request, ranked in self._choices():
            token = ranked[0][-1]
            other_pairs = [pair for pair in ranked if len(pair) == 2 and token not in pair]
            words = (*request.options.get("bad_words_ids", ()), (token,), *other_pairs[:1])
            requests.append(_varied(request, bad_words_ids=words))
        results = self._run_restricted(requests, "with some tokens banned")
        for request, result in zip(requests, results, strict=True):
            _check_bans(result, self._options(request).bad_words_ids)

        for output in self._without_any_token():
            if not all(output.given):
                raise Failed(f"wrote {output.token_ids}, although every token was banned. {_PROCESS}")
        if not any(result.outputs for result in results):
            raise Skipped("no output was left to look at, with some of its tokens banned")
        return "it writes no banned token or phrase"

    def limits(self) -> str:
        """Make a token that it wrote before an EOS, and then a stopping criterion's. And allow just one token."""
        harness = self._harness
        chosen = [(request, ranked[0][-1]) for request, ranked in self._choices(inner=True)]
        early = [_varied(request, eos_token_id=(token,), ignore_eos=False) for request, token in chosen]
        stopped = [_varied(request, stopping_criteria=(partial(_ends_with, token),)) for request, token in chosen]
        short = _varied(harness.requests[0], max_new_tokens=1, min_new_tokens=0)
        for request, result in zip(harness.requests, harness.batched, strict=True):
            _check_ends(result, self._options(request).stop_ids, "an EOS")
        for (_, token), result in zip(chosen, self._run_restricted(early, "with another EOS"), strict=True):
            _check_ends(result, [token], "an EOS")
        for (_, token), result in zip(chosen, self._run_restricted(stopped, "with a stopping criterion"), strict=True):
            _check_ends(result, [token], "where a stopping criterion ends it")
        self._run_restricted([short], "with max_new_tokens=1")  # the engine fails a request that passes its length
        return "its outputs end at an EOS, a stop rule or max_new_tokens"

    def memory(self) -> str:
        if held := sum(pool.blocks.held for pool in self._harness.pools):
            raise Failed(f"left {held} blocks of the cache held after its requests had ended")
        if len(self._kept) < 2:
            raise Skipped("it must run twice first")
        if (growth := self._kept[1] - self._kept[0]) > 0:
            raise Failed(
                f"keeps tensors after its requests have ended: {growth:,} more bytes with each call. Keep them in "
                "row_state, request_state or rows.memory, which end with the request"
            )
        return "it leaves no block of the cache held, and piles up no tensors"

    def _without_any_token(self) -> list[Output]:
        """A program may well take for granted that some token can follow, and raise if none does."""
        try:
            (result,) = self._harness.run([_varied(self._harness.requests[0], logits_processor=(_ban_all,))])
        except Failed:
            if self._harness.strategy.as_program():
                return []
            raise
        return result.outputs

    def _options(self, request: Request) -> Options:
        return self._resolve(request.options)

    def _compare(self, way: Callable[[Harness], list[Result]], label: str, advice: str) -> str:
        """Check that running in this `way` gives the batch's results. Returns a note for the report, or "".

        A near tie that rounding flips goes away if the model is nudged. A fault stays.
        """
        if not (difference := _difference(self._harness.batched, way(self._harness), "in the batch", label)):
            return ""
        for harness in map(self._harness.nudged, range(_NUDGES)):
            if not _difference(harness.batched, way(harness), "", ""):
                return ", apart from rounding at a near tie"
        raise Failed(f"gives another result {label}: {difference}. {self._advice(advice)}")

    def _advice(self, for_steps: str) -> str:
        return _FOR_PROGRAMS if self._harness.strategy.as_program() else for_steps

    def _choices(self, inner: bool = False) -> Iterator[tuple[Request, list[tuple[int, ...]]]]:
        """Each request with the tokens that it wrote, as (the token before, the token); a first token stands alone.

        With `inner`, an output's last token is left out. The likeliest come first, since a token that the strategy
        forces is seldom among those.
        """
        for request, result in zip(self._harness.requests, self._harness.batched, strict=True):
            stop_ids = self._options(request).stop_ids
            scored = []
            for output in result.outputs:
                logprobs = output.token_logprobs[:-1] if inner else output.token_logprobs
                for place, logprob in enumerate(logprobs):
                    if output.token_ids[place] not in stop_ids and not output.given[place]:
                        pair = tuple(output.token_ids[max(0, place - 1) : place + 1])
                        scored.append((-logprob, pair))
            if scored:
                yield request, [pair for _, pair in sorted(scored)]

    def _run_restricted(self, requests: Sequence[Request], how: str) -> list[Result]:
        """Run requests under a ban or a limit, where a sound strategy may refuse a request, or be left with nothing."""
        results = self._harness.run(requests)
        for result in results:
            if result.error and result.stats.steps and "finished nothing" not in result.error:
                raise Failed(f"failed a request {how}: {result.error}")
        return results


def _varied(request: Request, **options: object) -> Request:
    varied = copy.copy(request)
    varied.options = {**request.options, **options}
    return varied


def _check_bans(result: Result, words: Sequence[tuple[int, ...]]) -> None:
    for output in result.outputs:
        ids = output.token_ids
        for word in words:
            chosen = (stop for stop in range(len(word), len(ids) + 1) if not output.given[stop - 1])
            if any(tuple(ids[stop - len(word) : stop]) == word for stop in chosen):
                raise Failed(f"wrote {ids}, although {list(word)} was banned. {_PROCESS}")


def _check_ends(result: Result, stops: Sequence[int], meaning: str) -> None:
    for output in result.outputs:
        ids = output.token_ids
        for token in ids[:-1]:
            if token in stops:
                raise Failed(f"wrote {ids}, and so went on past the token {token}, which is {meaning}. {_ENDS}")


def _ban_all(ids: Tensor, scores: Tensor) -> Tensor:
    return torch.full_like(scores, -math.inf)


def _ends_with(token: int, ids: Tensor, scores: None) -> Tensor:
    return ids[:, -1] == token


def _difference(first: Sequence[Result], second: Sequence[Result], here: str, there: str) -> str | None:
    """The first difference between two runs in words, or None. `here` and `there` say how each was run."""
    for one, other in zip(first, second, strict=True):
        subject = f"the request {one.id!r}"
        if bool(one.error) != bool(other.error):
            return f"{subject} fails only {here if one.error else there} ({one.error or other.error})"
        if len(one.outputs) != len(other.outputs):
            return f"{subject} has {len(one.outputs)} outputs {here}, and {len(other.outputs)} {there}"
        for ours, theirs in zip(one.outputs, other.outputs, strict=True):
            for name, a, b in _fields(ours, theirs):
                if a != b and (name == "tokens" or not _close(a, b)):
                    return f"output {ours.index} of {subject} has the {name} {a} {here}, and {b} {there}"
    return None


def _fields(one: Output, other: Output) -> Iterator[tuple[str, Any, Any]]:
    yield "tokens", one.token_ids, other.token_ids
    yield "score", one.score, other.score
    # An extra that only a neighbour gave shows as zeros.
    for name, value in one.extras.items():
        if name in other.extras:
            yield f"extra {name!r}", value, other.extras[name]


def _close(a: Any, b: Any) -> bool:
    try:
        return np.shape(a) == np.shape(b) and np.allclose(a, b, rtol=_TOLERANCE, atol=_TOLERANCE, equal_nan=True)
    except (TypeError, ValueError):  # no numbers
        return False


def _tensor_bytes(strategy: Strategy) -> int:
    """The size of the tensors that a strategy can reach.

    It reaches them through its attributes, its class's, and the global containers that its code names.
    """
    total = 0
    seen: set[int] = set()
    waiting: list[Any] = [strategy]
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        kind = type(value)
        if issubclass(kind, Tensor):
            total += value.numel() * value.element_size()
        elif inspect.isfunction(value):
            named = [value.__globals__.get(name) for name in value.__code__.co_names]
            waiting += [one for one in named if type(one) in (list, dict, set, deque)]
            waiting += [*(value.__closure__ or ()), *(value.__defaults__ or ())]
        elif issubclass(kind, type):
            if issubclass(value, Strategy):
                waiting += [*vars(value).values(), *value.__bases__]
        elif not (inspect.ismodule(value) or inspect.isframe(value)):
            waiting += gc.get_referents(value)
    return total
