"""What a program can do with its request's tree of tokens: the engine's side of `Node`."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from decodelab.engine.base import checks
from decodelab.engine.base.errors import no_tokenizer
from decodelab.engine.core.call import Outcome, selected
from decodelab.engine.inputs.prompts import as_ids, check_text
from decodelab.engine.inputs.request import Request
from decodelab.engine.kv.generated import Handle
from decodelab.engine.programs.rules import RuleBook
from decodelab.engine.programs.scope import Scope
from decodelab.engine.programs.spans import Spans, without_seed
from decodelab.engine.programs.tracing import Traces
from decodelab.engine.protocol.search import PathOutput, Place
from decodelab.engine.protocol.strategy import selects
from decodelab.engine.results.deferred import deferred, replaced
from decodelab.engine.results.output_text import output_text_of
from decodelab.engine.results.path import Path
from decodelab.engine.results.result import Output, TokenDetails
from decodelab.engine.scheduling.job import OpenRequest
from decodelab.engine.text.detokenizer import Cursor
from decodelab.engine.text.spelling import continuation

Top = list[tuple[int, float]]
_TOP, _KEYS = "top", "keys"  # in a path's memory, once it has been looked at


@dataclass(frozen=True)
class Tree:
    """A `Search`, within the `scope` of a request, or of a span whose strategy is a program."""

    scope: Scope
    root: Path
    seed: int
    rule_book: RuleBook
    spans: Spans
    traces: Traces | None
    compute: Callable[[OpenRequest], Awaitable[Outcome]]
    look: Callable[[Scope, Path, int], Awaitable[tuple[Top, Handle]]]
    check_open: Callable[[], None]  # raises once the program has ended
    inside: tuple[int, ...] = ()  # the keys of the calls that have this program as their strategy

    @property
    def request(self) -> Request:
        return self.scope.request.request

    @property
    def limit(self) -> int:
        return self.scope.limit

    def text(self, place: Place) -> str | None:
        if (reader := output_text_of(self.scope.request)) is None:
            return None
        if place.finish_reason:  # nothing will be read on from here
            return reader.final(place.path.ids())[0]
        cursor, settled = place.path.fold(Cursor, 0, lambda: (reader.start, ""), _read_on)
        return settled + cursor.rest()

    def output(self, place: Place, score: float, extras: dict[str, Any]) -> PathOutput:
        path, start, top = place.path, self.root.length, self.scope.rules.combined.logprobs
        logprobs = path.logprobs(start)
        return PathOutput(
            id=f"0_{self.scope.request.id}",
            index=0,
            token_ids=path.ids(start),
            text=self.text(place),
            score=score,
            logprob=math.fsum(logprobs),
            token_logprobs=logprobs,
            finish_reason=place.finish_reason or "stop",
            extras=extras,
            details=None if top is None else _details(path, start, top),
            given=path.given(start),
            fed_embeddings=path.segment.fed_embeddings,
            path=path,
        )

    async def generate(self, place: Place, key: int, strategy: object, options: Mapping[str, object]) -> list[Place]:
        path, (strategy, seed) = place.path, without_seed(strategy, key)
        scope = self.scope.inner(path.length, *self.rule_book.inside(self.scope.rules, options))
        if place.finish_reason:
            await self._pause()
            return []
        if main := strategy.as_program():
            strategy.prepare_request(self.request, scope.request.tokenizer)
            if seed == key:  # the nodes that this call returns take their keys from that, so those within it must not
                seed += 1
            made = await main(replace(self, scope=scope, root=path, seed=seed, inside=(*self.inside, key)))
            outputs: list[Output] = [replaced(one, id=f"{i}_{scope.request.id}", index=i) for i, one in enumerate(made)]
            paths = [one.path for one in made]
        else:
            span = self.spans.generating(scope, path, strategy, seed)
            outputs, paths = self._continued(path, key, await self.compute(span), given=False)
        if outputs and selects(strategy):
            outputs, kept = selected(strategy, scope.request, outputs)
            paths = [paths[place] for place in kept]
        before = scope.request.prompt + path.ids()
        return list(map(partial(self._reached, scope, before), outputs, paths))

    async def extend(self, place: Place, key: int, given: str | Sequence[int]) -> Place:
        path, request = place.path, self.scope.request
        before = request.prompt + path.ids()
        ids = self._tokens(before, given)
        if place.finish_reason or not ids:
            await self._pause()
            return Place(path, place.finish_reason)
        count, reason = self.scope.ending(before + ids, len(before))
        ids = ids[: count - len(before)]
        if reason == "length" and request.error_at_limit:
            request.fail(request.error_at_limit)

        logprob = dict(path.memory.get(_TOP, ())).get(ids[0]) if len(ids) == 1 else None
        if logprob is not None and self.scope.rules.combined.logprobs is None and not (self.traces or request.error):
            await self._pause()
            return Place(path.then_given(ids[0], logprob, path.memory[_KEYS]), reason)
        span = self.spans.following(request, path, ids, self.scope.rules.combined.logprobs)
        _, (longer,) = self._continued(path, key, await self.compute(span), given=True)
        return Place(longer, reason)

    async def next_logprobs(self, place: Place, top: int | None) -> Tensor | Top:
        path, request = place.path, self.scope.request
        if top is None:
            outcome = await self.compute(self.spans.looking(request, path))
            return outcome.trees[0].rows("logits")[0][0].log_softmax(-1)
        top = checks.integer("top", top, 1, request.runner.model.vocab)
        path.memory[_TOP], path.memory[_KEYS] = await self.look(self.scope, path, top)
        return list(path.memory[_TOP])

    async def _pause(self) -> None:
        """A call that needs no work still lets others run, or a program that repeats it could not be aborted."""
        await asyncio.sleep(0)
        self.check_open()

    def _continued(self, path: Path, key: int, outcome: Outcome, given: bool) -> tuple[list[Output], list[Path]]:
        """The outputs of a span after `path`, and their paths."""
        span, outputs, paths = outcome.request, [], []
        for sample, tree in sorted(outcome.trees.items()):
            own = tree.outputs(span)
            handles = outcome.handles.get(sample, [None] * len(own))
            nodes = self.traces and self.traces.add(path, (*self.inside, key, sample), tree.trace(span), given)
            for place, output in enumerate(own):
                details = None if span.options.logprobs is None else partial(getattr, output, "details")
                fields = {"details": details, "keys": handles[place], "nodes": nodes and nodes[place], "given": given}
                fields["fed_embeddings"] = output.fed_embeddings
                longer = path.then(output.token_ids, tree.steps, logprobs=output.token_logprobs, **fields)
                paths.append(longer if output.token_ids else path)
            outputs += own
        return outputs, paths

    def _reached(self, span: Scope, before: list[int], output: Output, path: Path) -> Place:
        if path.length == span.start:
            return Place(path, score=output.score, extras=output.extras)
        ids = before + path.ids(span.start)
        _, reason = self.scope.ending(ids, len(ids) - 1)
        return Place(path, reason, span.span_end(ids, reason), output.score, output.extras)

    def _tokens(self, before: list[int], given: object) -> list[int]:
        request = self.scope.request
        if (ids := as_ids(given)) is None:
            if not isinstance(given, str):
                raise TypeError(f"extend takes a string or a list of token ids, not {given!r:.80}")
            if request.detokenizer is None:
                raise no_tokenizer("extend with text")
            check_text(request.tokenizer, given, "the text to extend with")
            ids = continuation(request.detokenizer, before, given) if given else []
        for token in (min(ids, default=0), max(ids, default=0)):
            checks.integer("each id to extend with", token, 0, request.runner.model.vocab - 1)
        return ids


def _read_on(state: tuple[Cursor, str], ids: list[int]) -> tuple[Cursor, str]:
    cursor, new = state[0].advance(ids)
    return cursor, state[1] + new


def _details(path: Path, start: int, top: int) -> list[TokenDetails]:
    """Deferred. They must not hold the path, or a result would keep its keys wanted and its engine's cache alive."""
    parts = [(segment.details, first, stop) for segment, first, stop in path.parts(start) if segment.details]

    def joined() -> list[TokenDetails]:
        each = (one for details, first, stop in parts for one in (details() or [])[first:stop])
        return [replace(one, top=one.top[:top]) for one in each]  # a span may have asked for more than its request

    return deferred(joined)
