"""The requests that a program's calls become. Each has the program's prompt and a path as its prompt."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from decodelab.engine.base import checks
from decodelab.engine.core.input_processor import Steppers, checked_type, complete, packed
from decodelab.engine.core.scoring import Follow
from decodelab.engine.inputs.bounds import Bounds
from decodelab.engine.inputs.options import Options
from decodelab.engine.processors import hf_classes
from decodelab.engine.processors.stop_strings import StopAutomaton
from decodelab.engine.programs.rules import changed
from decodelab.engine.programs.scope import Scope
from decodelab.engine.protocol.branches import Branches
from decodelab.engine.protocol.rows import Rows
from decodelab.engine.protocol.strategy import Strategy, identity, selects
from decodelab.engine.results.compute import Meter, meter_of
from decodelab.engine.results.path import Path
from decodelab.engine.runner.runner import Runner
from decodelab.engine.scheduling.job import OpenRequest, Walk

_MOST_KEPT = 1024
_MOST_SHOWN = 2**14  # tokens in all the steps of a walk, whose tree keeps them
_NO_RULES = Options(max_new_tokens=1)
_ONE_ROW = Bounds(rows=1, lanes=True)


@dataclass(frozen=True)
class Look(Strategy):
    """Appends placeholders up to its limit. Its request's options show the distribution before each."""

    capturable = True

    def bounds(self, max_new_tokens: int) -> Bounds:
        return _ONE_ROW

    def step_batch(self, rows: Rows) -> Branches:
        zeros = torch.zeros_like(rows.length)
        return Branches(zeros, zeros, rows.score, rows.length + 1 >= rows.max_new_tokens[:, None])


_LOOK, _FOLLOW = Look(), Follow(1)


class _Known(NamedTuple):
    """A strategy that has been checked."""

    given: Strategy  # it is kept for the sake of its id
    steppers: Steppers
    companions: Mapping[str, Runner]


class Spans:
    """Makes those of one call."""

    def __init__(self, companions_of: Callable[[Strategy, Runner], Mapping[str, Runner]]) -> None:
        self._companions_of = companions_of
        self._known: dict[Hashable, _Known] = {}

    def generating(self, scope: Scope, path: Path, strategy: Strategy, seed: int) -> OpenRequest:
        """The span `scope`, which begins after `path`. `strategy` has no seed of its own."""
        request, known = scope.request, self._checked(strategy, scope.request.runner)
        strategy, _, settings = known.steppers.checked(known.given)
        span = _span(request, path, strategy, scope.options())
        span.seed, span.settings, span.companions = seed, settings, known.companions
        span.stop_strings, span.stops_on_host = request.stop_strings, request.stops_on_host
        span.span_rules, span.states, span.shows_text = scope.span_rules(), scope.states(path), selects(strategy)
        for _, matcher, earlier in span.span_rules:
            if matcher is not None and not isinstance(matcher, StopAutomaton):
                span.stops_on_host += (partial(_after, len(span.prompt) - span.unseen - earlier, matcher),)
        if scope.limit == request.options.max_new_tokens:
            span.error_at_limit = request.error_at_limit
        complete(span, known.steppers, [])
        if span.options.logits_processor:
            hf_classes.check([span])
        return span

    @staticmethod
    def following(request: OpenRequest, path: Path, ids: list[int], logprobs: int | None) -> OpenRequest:
        own = changed(_NO_RULES, max_new_tokens=len(ids), logprobs=logprobs, trace=request.options.trace)
        span = _span(request, path, _FOLLOW, own)
        span.bounds, span.prepared = _FOLLOW.bounds(len(ids)), [ids]
        return span

    @staticmethod
    def looking(request: OpenRequest, path: Path) -> OpenRequest:
        return _span(request, path, _LOOK, changed(_NO_RULES, output_logits=True))

    @staticmethod
    def walking(scope: Scope, path: Path, top: int) -> OpenRequest:
        steps = max(1, min(scope.limit - path.length, _MOST_SHOWN // top))
        span = _span(scope.request, path, _LOOK, changed(_NO_RULES, max_new_tokens=steps, logprobs=top))
        span.walk = Walk()
        return span

    def _checked(self, strategy: Strategy, runner: Runner) -> _Known:
        if (key := identity(strategy) or id(strategy)) not in self._known:
            if len(self._known) == _MOST_KEPT:
                self._known.clear()
            steppers = Steppers()
            companions = self._companions_of(steppers.checked(strategy)[0], runner)
            self._known[key] = _Known(strategy, steppers, companions)
        return self._known[key]


def without_seed(strategy: object, key: int) -> tuple[Strategy, int]:
    """A span's strategy, and its seed: the strategy's own, or else its call's `key`."""
    unseeded, seed = checked_type(strategy).split_seed()
    return unseeded, key if seed is None else checks.seed(seed)


def _span(request: OpenRequest, path: Path, strategy: Strategy, options: Options) -> OpenRequest:
    if path.segment.fed_embeddings:
        raise ValueError(
            "this node's span was fed embeddings in place of its tokens, so nothing can go on from its ids; "
            "return it, or extend the node before that span with them"
        )
    ids = path.ids()
    return OpenRequest(
        index=request.index,
        id=request.id,
        request=request.request,
        strategy=strategy,
        samples=1,
        stepper=strategy,
        bounds=_ONE_ROW,
        options=options,
        seed=0,
        settings={},
        tokenizer=request.tokenizer,
        prompt=request.prompt + ids,
        source=request.source,
        media=request.media,
        media_row=request.media_row,
        ids=np.concatenate([request.ids, packed(ids)]),
        detokenizer=request.detokenizer,
        memory={Meter: meter_of(request)},
        is_span=True,
        earlier=len(ids),
        shows_text=False,
        runner=request.runner,
        companions={},
        stats=request.stats,
        salt=request.salt,
        continues=path.segment.keys,
        earlier_steps=path.segment.steps,
    )


def _after(hidden: int, matcher: Callable, ids: Tensor, scores: Any) -> Tensor:
    """A matcher of strings that sees nothing of the first so many tokens."""
    return matcher(ids[:, hidden:], scores)
