"""What an engine keeps between calls, and how the calls of many threads and tasks share it."""

import sys
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from decodelab.engine.base.modes import interrupts_deferred, running_on
from decodelab.engine.core.call import Call, Outcome
from decodelab.engine.core.companions import Companions
from decodelab.engine.core.input_processor import InputProcessor
from decodelab.engine.core.loop import Loop
from decodelab.engine.core.turns import FairLock
from decodelab.engine.inputs import prompts
from decodelab.engine.inputs.request import Prompt, Request
from decodelab.engine.kv.pool import Pool
from decodelab.engine.models import support, wrappers
from decodelab.engine.protocol.strategy import Strategy
from decodelab.engine.results.result import Stats
from decodelab.engine.runner.prefill import CHUNK_SIZE
from decodelab.engine.runner.range_builder import RangeBuilder
from decodelab.engine.runner.runner import PagedRunner, Runner
from decodelab.engine.scheduling.job import OpenRequest
from decodelab.engine.scheduling.pool_sizing import Sizing

Prompts = Iterable[Prompt | Request] | str | Request

_IMPORTED_BYTES = 2**32  # of idle blocks, for which a pool grows at most


class EngineCore:
    """The runner, its loops and their lock.

    All calls share one loop, with three exceptions. A call from inside a step, such as a scorer's, gets a second loop
    on the same cache. A model that has changed gets a new runner, while the open calls go on with the old one. And a
    hooked model's call through the drop-in shares its runner with no other.
    """

    def __init__(
        self,
        model: Any,
        make_runner: Callable[[Any], Runner],
        make_companions: Callable[[], Companions],
        inputs: InputProcessor,
        sizing: Sizing,
        reuse: bool,
        chunk_size: int | None,
    ) -> None:
        self.model, self.lock = model, FairLock()
        # By the depth of the call. A step may still need its companions' keys, so those cannot be lent to its scorer.
        self._companions: dict[int, Companions] = defaultdict(make_companions)
        self.runner: Runner | None = make_runner(support.unwrapped(model))
        self.loops: list[Loop] = []
        self._stream: torch.cuda.Stream | None = None  # that was used last
        self._make_runner, self._inputs, self._sizing, self._reuse = make_runner, inputs, sizing, reuse
        self._chunk_size = chunk_size or CHUNK_SIZE[self.runner.model.device.type]
        self._calls = weakref.WeakKeyDictionary[Call, Loop | None]()  # that have yet to end; None before they start
        # Any thread may add to these at any time.
        self._aborted, self._left = deque[OpenRequest](), deque[Call]()

    @property
    def companions(self) -> Companions:
        """With the lock: those for a call that is made now."""
        return self._companions[sum(loop.stepping for loop in self.loops)]

    def current_runner(self) -> Runner:
        """With the lock."""
        if self.runner is None:
            raise RuntimeError("this engine is closed")
        if not self.runner.model.follows(model := support.unwrapped(self.model)):
            self.loops = [loop for loop in self.loops if loop.calls or loop.stepping]
            self.runner = self._make_runner(model)
        return self.runner

    def prepare(
        self,
        given: Prompts,
        strategy: Strategy | None,
        seed: int | None,
        options: Mapping[str, object],
        *,
        streams: bool = False,
        pauses: bool = False,
    ) -> Call:
        start, stats = time.perf_counter(), Stats()
        listed = prompts.listed("prompts", given, (str, Request))
        with self.lock.held():
            self.companions.begin()
            runner = self.current_runner()
            model = wrappers.inner(self.model)
            requests = self._inputs.requests(model, runner, self.companions, listed, strategy, seed, options, stats)
            self._calls[call := Call(model, requests, stats, streams, pauses or streams, start)] = None
        return call

    @contextmanager
    def running(self, call: Call) -> Iterator[None]:
        """Submit `call`. Whatever it still holds at the end is given back."""
        try:
            with self.lock.held():
                self._submit(call)
            yield
        except GeneratorExit:  # the garbage collector may be closing a stream, at any point of any thread
            self._left.append(call)
            if not sys.is_finalizing():
                self.lock.if_free(self.settle)
            raise
        except BaseException:
            self._leave(call)
            raise
        self._leave(call)

    def wait(self, call: Call) -> None:
        """Until `call` has news."""
        if loop := self._calls[call]:
            loop.turns.wait(call, partial(self._step, loop, call), may_sleep=not self.lock.is_mine)

    async def wait_async(self, call: Call) -> None:
        if loop := self._calls[call]:
            await loop.turns.wait_async(call, partial(self._step, loop, call))

    def abort(self, request_id: str) -> bool:
        calls = [call for ref in self._calls.keyrefs() if (call := ref()) and call not in self._left]
        found = [call for call in calls if request_id in call.requests and request_id not in call.results]
        for call in found:
            (request := call.requests[request_id]).fail("the request was aborted")
            if request in call.programs:
                call.inbox.append(Outcome(request))
                call.notify()
            else:
                self._aborted.append(request)
        return bool(found)

    def companions_of(self, model: Any, strategy: Strategy, runner: Runner) -> dict[str, Runner]:
        """For a span, in the middle of its call."""
        if not strategy.companions():
            return {}
        with self.lock.held():
            companions = self.companions.of(strategy, model, runner)
            with self._working_on(runner):
                for one in companions.values():
                    one.begin()
        return companions

    def submit_spans(self, call: Call, spans: Sequence[OpenRequest]) -> None:
        with self.lock.held():
            self.settle()
            with self._working_on(spans[0].runner):
                self._enter(call, spans[0].runner, spans)

    def end_spans(self, spans: Sequence[OpenRequest]) -> None:
        """They have an error. Each that was open comes to its call's inbox."""
        self._aborted.extend(spans)
        with self.lock.held():
            self.settle()

    def is_crowded(self, call: Call) -> bool:
        """Whether any job of its loop waits for room."""
        loop = self._calls[call]
        return bool(loop and (loop.scheduler.waiting or loop.scheduler.paused))

    def settle(self) -> None:
        """With the lock: end what has been aborted or left, unless a step is in progress."""
        if not (self._aborted or self._left):
            return
        with self._protected(None):
            for _ in range(len(self._aborted)):
                request = self._aborted.popleft()
                for loop in self.loops:
                    if not loop.stepping:
                        loop.end(request)
                if request.jobs:  # its loop is in the middle of a step
                    self._aborted.append(request)
            for _ in range(len(self._left)):
                call = self._left.popleft()
                if (own := self._calls.get(call)) and own.stepping and call in own.calls:
                    self._left.append(call)
                elif call in self._calls:
                    self._finish(call, self._calls.pop(call))

    @contextmanager
    def range_builder(self, imports: bool = False) -> Iterator[RangeBuilder]:
        """A pool grows for `imports` rather than evict, since what it would evict may just have been imported."""
        with self.lock.held():
            self.settle()
            # Within a call, the blocks are those of the weights at its start.
            busy = next((loop.runner for loop in reversed(self.loops) if loop.calls), None)
            if not isinstance(runner := busy or self.current_runner(), PagedRunner):
                raise ValueError('only backend="paged" has a cache of blocks')
            if busy:
                runner.cache.release_dropped()
            else:
                runner.begin()

            def make_room(blocks: Mapping[Pool, int]) -> None:
                idle = {pool: min(pool.blocks.idle, _IMPORTED_BYTES // pool.block_bytes) for pool in blocks}
                self._sizing.provide({pool: count + idle[pool] * imports for pool, count in blocks.items()})

            with self._working_on(runner):
                yield RangeBuilder(runner, make_room, self._chunk_size)

    def clear_cache(self, keep_memory: bool) -> None:
        """With the lock."""
        self.settle()
        runners = {*filter(None, [self.runner]), *(loop.runner for loop in self.loops)}
        runners.update(runner for companions in self._companions.values() for runner in companions.runners)
        for runner in runners:
            runner.cache.release_dropped()
            runner.cache.reset_prefix_cache()
        if not keep_memory and not any(loop.stepping for loop in self.loops):
            self.loops = [loop for loop in self.loops if loop.calls]
            self._sizing.shrink(pool for runner in runners for pool in runner.cache.pools)

    def close(self) -> None:
        """With the lock. Other threads' calls run to their ends."""
        self.model = self.runner = None
        self.loops = [loop for loop in self.loops if loop.calls]
        self._companions.clear()

    def _submit(self, call: Call) -> None:
        self.settle()
        if any(loop.stepping and not loop.in_strategies for loop in self.loops):
            raise RuntimeError("a model's hook cannot call the engine that is running it; use a second Engine")
        requests = list(call.requests.values())
        if call.streams or self.runner is None:  # a stream may start long after it was made
            runner = self.current_runner()
            self.companions.begin()
            for request in requests:
                request.runner = runner
                request.companions = self.companions.of(request.strategy, wrappers.inner(self.model), runner)
        if not requests:
            return
        runner = requests[0].runner
        if self._needs_own_runner(call, runner):
            runner = self._make_runner(support.unwrapped(self.model))
            for request in requests:
                request.runner = runner
        size = runner.cache.block_size
        keyed = any(one.source or len(one.ids) + one.options.max_new_tokens > size for one in requests)
        with self._working_on(runner):
            for one in {one: None for request in requests for one in request.runners}:
                one.begin(self._reuse and keyed and one is runner)
            programs = set(call.programs)
            self._enter(call, runner, [request for request in requests if request not in programs])

    def _enter(self, call: Call, runner: Runner, requests: Sequence[OpenRequest]) -> None:
        with self._protected(call):
            if self.companions.take_changed():
                for one in self.loops:
                    one.drop_idle_groups()
            loop = self._calls[call] = (call.open and self._calls[call]) or self._loop_for(runner)
            try:
                loop.submit(call, requests)
            except BaseException as error:
                if set(loop.calls) <= {call}:
                    loop.abandon(error)
                raise

    def _needs_own_runner(self, call: Call, runner: Runner) -> bool:
        """The hooks of a batch in lockstep must see no other call's rows, and no pass that computes its own again."""
        others = [other for loop in self.loops if loop.runner is runner for other in loop.calls]
        others += [other for other, loop in self._calls.items() if other.programs and loop and loop.runner is runner]
        if not (others and runner.model.sees_shapes):
            return False
        return any(request.lockstep for one in (call, *others) for request in one.requests.values())

    def _loop_for(self, runner: Runner) -> Loop:
        loop = next((loop for loop in self.loops if loop.runner is runner and not loop.stepping), None)
        if loop is None:
            self.loops.append(loop := Loop(runner, self._sizing, self._reuse, self._chunk_size))
        return loop

    def _step(self, loop: Loop, call: Call) -> None:
        with self.lock.held():
            self.settle()
            if call.has_news:
                return
            if loop.stepping:
                raise RuntimeError("a step cannot wait for a stream that the same steps serve")
            others = [other for other in self.loops if other is not loop and other.runner is loop.runner]
            loop.scheduler.lenders = [other.scheduler for other in others]
            with self._working_on(loop.runner), self._protected(call):
                loop.advance(call)
            loop.scheduler.lenders = []
            self.settle()

    def _leave(self, call: Call) -> None:
        self._left.append(call)
        with self.lock.held():
            self.settle()

    def _finish(self, call: Call, loop: Loop | None) -> None:
        if loop is None:
            return
        loop.turns.forget(call)
        loop.cancel(call)
        for outcome in call.news:
            if isinstance(outcome, Outcome) and outcome.kept:
                outcome.kept.close()
        if call.runs_users_code:  # which may have changed the weights
            with self._working_on(loop.runner):
                for runner in {one for request in (*call.programs, *call.stepped) for one in request.runners}:
                    runner.check_again()
        self.loops = [one for one in self.loops if one.calls or one.stepping or one.runner is self.runner]

    def _working_on(self, runner: Runner) -> AbstractContextManager[None]:
        """Callers may have CUDA streams of their own, and the work of the one before may still be in flight."""
        if (device := runner.model.device).type == "cuda":
            last, self._stream = self._stream, torch.cuda.current_stream(device)
            if last is not None and last != self._stream:
                self._stream.wait_stream(last)
        return running_on(device)

    def _protected(self, own: Call | None) -> AbstractContextManager[None]:
        """A Ctrl-C must not come in the middle of work that other calls depend on."""
        shared = any(len(loop.calls) > (own in loop.calls) for loop in self.loops)
        return interrupts_deferred() if shared else nullcontext()
