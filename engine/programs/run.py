"""One request whose strategy is a program, from its start to its outcome."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields

from decodelab.engine.core.call import Outcome, Sight
from decodelab.engine.programs.rules import RuleBook
from decodelab.engine.programs.scope import Scope
from decodelab.engine.programs.spans import Spans
from decodelab.engine.programs.tracing import Traces
from decodelab.engine.programs.tree import Top, Tree
from decodelab.engine.protocol.search import PathOutput
from decodelab.engine.results.compute import Compute, meter_of, metered
from decodelab.engine.results.path import Path, Segment
from decodelab.engine.results.result import Output
from decodelab.engine.results.trace import Trace
from decodelab.engine.runner.runner import Runner
from decodelab.engine.scheduling.job import OpenRequest, Walk
from decodelab.engine.step.accounting import root_prices

News = Outcome | Sight | None
"""Of a span: its end, a step of a walk, or None if a walk cannot go on since another span needs its keys."""


@dataclass
class ProgramOutcome(Outcome):
    """What its spans have cost in all, and what it has returned."""

    made: list[PathOutput] = field(default_factory=list)
    traces: Traces | None = None
    longest_chain: int = 0  # steps of spans that each went on from the one before
    spent: Compute = field(default_factory=Compute)  # by its spans, after their prompts
    roots: dict[Runner, Compute] = field(default_factory=dict)  # each model reads the request's prompt once

    @property
    def steps(self) -> int:
        return self.longest_chain

    def compute(self, paid: int = 0) -> Compute:
        return sum(self.roots.values(), self.spent)

    def outputs(self) -> list[Output]:
        names = [one.name for one in fields(Output) if one.name not in ("id", "index")]
        return [  # `vars` leaves the deferred fields unread
            Output(id=f"{index}_{self.request.id}", index=index, **{name: vars(output)[name] for name in names})
            for index, output in enumerate(self.made)
        ]

    def trace(self) -> Trace | None:
        return self.traces.joined(self.request, [] if self.request.error else self.made) if self.traces else None


class Run:
    """`submit` gets each of its spans, and `withdraw` those that nobody waits for any more."""

    def __init__(
        self,
        request: OpenRequest,
        rule_book: RuleBook,
        spans: Spans,
        submit: Callable[["Run", OpenRequest], None],
        withdraw: Callable[[OpenRequest], None],
    ) -> None:
        request.salt = os.urandom(16)
        self.request, self.is_over = request, False
        self.outcome = ProgramOutcome(request, traces=Traces() if request.options.trace else None)
        self.open: dict[OpenRequest, asyncio.Future[News]] = {}
        self._walks: dict[object, tuple[OpenRequest, int]] = {}  # that may go on, each with the length that it shows
        self._spans = spans
        self._submit, self._withdraw = submit, withdraw
        with metered(meter_of(request)):  # the task keeps a copy of this context
            self.task = asyncio.create_task(self._main(rule_book), name=f"the request {request.id!r}")

    def deliver(self, outcome: Outcome) -> None:
        """One of its spans has ended."""
        span, request, total = outcome.request, self.request, self.outcome
        future = self.open.pop(span)
        self._walks.pop(span.walk, None)
        total.scored += outcome.rows
        total.spent += outcome.compute(paid=len(span.ids))
        if outcome.trees and not total.roots.keys() >= set(span.runners):
            total.roots |= root_prices(span)
        total.longest_chain = max(total.longest_chain, span.earlier_steps + outcome.steps)
        if request.first_token_at is None:
            request.first_token_at, request.cached_tokens = span.first_token_at, span.cached_tokens
        if future.done():
            return
        if span.error:
            request.fail(f"in a span after {span.earlier} tokens: {span.error}" if span.earlier else span.error)
            self.stop()
            future.cancel()
        else:
            future.set_result(outcome)

    def show(self, sight: Sight) -> None:
        if not (future := self.open[sight.request]).done():
            future.set_result(sight)

    def stop(self) -> None:
        """End it, and whatever it still waits for. A walk that nobody waits for ends by itself."""
        if not self.is_over:
            self.is_over = True
            self.task.cancel()
            for span, future in self.open.items():
                if future.cancel() or future.cancelled():
                    self._withdraw(span)

    async def _main(self, rule_book: RuleBook) -> None:
        request, root, traces = self.request, Path(Segment(), 0), self.outcome.traces
        main = request.strategy.as_program()
        assert main is not None
        services = self._compute, self._look, self._check_open
        self.outcome.made = await main(
            Tree(Scope.of(request), root, request.seed, rule_book, self._spans, traces, *services)
        )

    async def _look(self, scope: Scope, path: Path, top: int) -> tuple[Top, Walk]:
        """The `top` best tokens after `path`. If it has only added one to what a walk shows, that walk goes on."""
        walk = path.segment.keys
        span, shown = self._walks.get(walk, (None, 0))
        if span and shown + 1 == path.length and span.options.logprobs == top and not self.is_over:
            self._walks[walk] = span, path.length
            walk.next = path.ids(shown)[0]
            if isinstance(sight := await self._news_of(span), Sight):
                return sight.top, walk
        span = self._spans.walking(scope, path, top)
        assert span.walk
        self._walks[span.walk] = span, path.length
        await self._start(span)
        sight = await self._news_of(span)
        assert isinstance(sight, Sight)
        return sight.top, span.walk

    def _end_walk(self, walk: Walk) -> None:
        """Another span needs its keys. Whoever has asked it to go on must start a new one."""
        span, _ = self._walks.pop(walk)
        if walk.next is not None and not self.open[span].done():
            self.open[span].set_result(None)
        walk.next = None

    async def _compute(self, span: OpenRequest) -> Outcome:
        await self._start(span)
        outcome = await self._news_of(span)
        assert isinstance(outcome, Outcome)
        return outcome

    async def _start(self, span: OpenRequest) -> None:
        if self.is_over:
            await asyncio.sleep(0)  # a program that catches the error and tries again must not block the others
            self._check_open()
        if isinstance(span.continues, Walk) and span.continues in self._walks:
            self._end_walk(span.continues)
        self._submit(self, span)

    async def _news_of(self, span: OpenRequest) -> News:
        future = self.open[span] = asyncio.get_running_loop().create_future()
        try:
            return await future
        finally:
            if future.cancelled():
                self._withdraw(span)

    def _check_open(self) -> None:
        if self.is_over:
            raise RuntimeError(f"the program of the request {self.request.id!r} has ended, and its nodes with it")
