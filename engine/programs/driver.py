"""The programs of one call: they run while the engine waits, and the engine steps while they all wait."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial

from decodelab.engine.base.errors import SearchFailed
from decodelab.engine.base.modes import fewer_collections
from decodelab.engine.core.call import Call, Sight
from decodelab.engine.core.engine_core import EngineCore
from decodelab.engine.core.turns import waker
from decodelab.engine.programs.event_loop import PrivateLoop, cancel
from decodelab.engine.programs.rules import RuleBook
from decodelab.engine.programs.run import Run
from decodelab.engine.programs.spans import Spans
from decodelab.engine.results.user_time import users_time
from decodelab.engine.scheduling.job import OpenRequest
from decodelab.engine.scheduling.scheduler import MOST_ROWS

# Asyncio does not tell when all tasks wait. A result takes about two turns of the event loop to pass each `gather`, so
# after this many turns without a new span they do. One that comes later joins a later step, with the same result.
_QUIET_TURNS = 12
_MOST_TURNS = 256  # between two steps


@contextmanager
def waiting(core: EngineCore, call: Call) -> Iterator[Callable[[], None]]:
    """Gives a function that returns once `call` has news."""
    if not call.programs:
        yield partial(core.wait, call)
        return
    loop, driver = PrivateLoop(), Driver(core, call)
    try:
        yield lambda: loop.run(driver.wait())
    finally:
        driver.stop()
        loop.close()


@asynccontextmanager
async def waiting_async(core: EngineCore, call: Call) -> AsyncIterator[Callable[[], Awaitable[None]]]:
    """The same on the caller's event loop."""
    if not call.programs:
        yield partial(core.wait_async, call)
        return
    driver = Driver(core, call)
    try:
        yield driver.wait
    finally:
        await cancel(driver.stop())


class Driver:
    """A program's first spans wait until the loop has room. Otherwise thousands of programs would advance in turn,
    each would find its keys evicted, and none would end before the last.
    """

    def __init__(self, core: EngineCore, call: Call) -> None:
        self._core, self._call, self._started = core, call, False
        self._runs: dict[OpenRequest, Run] = {}  # those that have no outcome yet
        self._tasks: set[asyncio.Task[None]] = set()  # that have not ended
        self._owners: dict[OpenRequest, Run] = {}  # of the spans that have yet to come back
        self._due: list[OpenRequest] = []
        self._held_back: dict[Run, list[OpenRequest]] = {}
        self._under_way: set[Run] = set()
        self._withdrawn: list[OpenRequest] = []
        self._rows = 0  # of the spans that are due or in the loop

    async def wait(self) -> None:
        """Until the call has a result, an event or an error."""
        with fewer_collections():
            await self._drive()

    async def _drive(self) -> None:
        call, woken = self._call, asyncio.Event()
        if not self._started:
            self._start()
        while True:
            if call.inbox:
                self._deliver()
                with users_time(call.stats):
                    await self._let_run()
                self._submit()
            if call.news or call.error:
                return
            if call.open:
                await self._core.wait_async(call)
                continue
            woken.clear()
            call.wake = waker(woken)
            if not call.has_news:
                await woken.wait()
            call.wake = None

    def stop(self) -> list[asyncio.Task[None]]:
        """The call is over, and will give back its spans itself. Returns the tasks that are still ending."""
        for run in self._runs.values():
            run.stop()
        return list(self._tasks)

    def _start(self) -> None:
        self._started, call = True, self._call
        rule_book = RuleBook(call.model, call.programs[0].tokenizer)
        spans = Spans(partial(self._core.companions_of, call.model))
        for request in call.programs:
            run = self._runs[request] = Run(request, rule_book, spans, self._add, self._withdraw)
            self._tasks.add(run.task)
            run.task.add_done_callback(partial(self._ended, run))
        self._stir()

    def _stir(self) -> None:
        if not self._call.inbox:
            self._call.inbox.append(None)
            self._call.notify()

    def _add(self, run: Run, span: OpenRequest) -> None:
        self._owners[span] = run
        if run in self._under_way:
            self._make_due([span])
        else:
            self._held_back.setdefault(run, []).append(span)
        self._stir()

    def _make_due(self, spans: list[OpenRequest]) -> None:
        self._due += spans
        self._rows += sum(map(_rows_of, spans))

    def _withdraw(self, span: OpenRequest) -> None:
        span.fail("it was cancelled")
        self._withdrawn.append(span)
        self._stir()

    def _ended(self, run: Run, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if run.is_over:
            return
        if isinstance(error, SearchFailed):
            run.request.fail(f"{type(run.request.strategy).__name__} gave up: {error}")
        elif error:
            error.add_note(
                f"It was raised by {type(run.request.strategy).__name__} for the request {run.request.id!r}."
            )
            self._call.error = self._call.error or error
            self._stir()
            return
        elif task.cancelled():
            run.request.fail("its program was cancelled")
        self._end(run)

    def _end(self, run: Run) -> None:
        """Its outcome waits for its spans, so that it has all that they have cost."""
        run.stop()
        self._make_due(self._held_back.pop(run, []))
        self._under_way.discard(run)
        if not run.open and run.request in self._runs:
            del self._runs[run.request]
            self._call.news.append(run.outcome)
        self._stir()

    def _deliver(self) -> None:
        inbox = self._call.inbox
        while inbox:
            if outcome := inbox[0]:
                if isinstance(outcome, Sight):
                    self._owners[outcome.request].show(outcome)
                elif run := self._owners.pop(outcome.request, None):
                    self._rows -= _rows_of(outcome.request)
                    run.deliver(outcome)
                    if run.is_over:
                        self._end(run)
                elif aborted := self._runs.get(outcome.request):
                    self._end(aborted)
            inbox.popleft()

    async def _let_run(self) -> None:
        quiet = 0
        for _ in range(_MOST_TURNS):
            await asyncio.sleep(0)
            quiet = 0 if self._call.inbox else quiet + 1
            self._deliver()
            if quiet == _QUIET_TURNS or not self._tasks or self._call.error:
                return

    def _submit(self) -> None:
        core, call = self._core, self._call
        if call.error:
            return
        if self._withdrawn:
            withdrawn, self._withdrawn = self._withdrawn, []
            core.end_spans(withdrawn)
        if self._held_back and not (self._rows and core.is_crowded(call)):
            while self._held_back and self._rows < MOST_ROWS[call.programs[0].runner.model.device.type]:
                self._under_way.add(run := next(iter(self._held_back)))
                self._make_due(self._held_back.pop(run))
        if self._due:
            due, self._due = self._due, []
            for span in due:
                call.span_kinds.setdefault(_kind(span), span)
            core.submit_spans(call, due)


def _rows_of(span: OpenRequest) -> int:
    return span.samples * span.bounds.rows


def _kind(span: OpenRequest) -> object:
    """What decides a span's slow paths."""
    options = span.options
    callbacks = options.logits_processor, options.prefix_allowed_tokens_fn, options.stopping_criteria
    return type(span.strategy), span.capturable, *map(bool, (*callbacks, span.stops_on_host)), *span.runners
