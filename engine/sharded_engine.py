"""What `Engine` makes of a model that transformers has sharded. docs/larger-models.md says how to use it."""

import atexit
import sys
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

from decodelab.engine.core.engine_core import Prompts
from decodelab.engine.engine import Engine
from decodelab.engine.inputs.request import Prompt
from decodelab.engine.models import support
from decodelab.engine.parallel.calls import SharedCalls, Signature
from decodelab.engine.parallel.failures import Failures
from decodelab.engine.parallel.mirror import Mode, mode, the_mirror
from decodelab.engine.parallel.runner import ShardedRunners
from decodelab.engine.protocol.strategy import Strategy
from decodelab.engine.results.result import Event, Result, Stats
from decodelab.engine.runner.runner import Runner
from decodelab.engine.scheduling.pool_sizing import Sizing

T = TypeVar("T")


class ShardedEngine(Engine):
    """Every rank makes one, and the same calls on it. Rank 0 runs each, and the others serve it until it ends."""

    def __init__(self, model: Any, *arguments: Any, **settings: Any) -> None:
        self._sharded, self._mirror = support.unwrapped(model), the_mirror()
        self._calls = SharedCalls(self._mirror, self._sharded.device)
        if not self._calls.shares_next and mode() is Mode.ALONE:
            raise RuntimeError("a sharded engine cannot be made inside another's call, which only rank 0 runs")
        self._shared_streams: weakref.WeakSet[Generator] = weakref.WeakSet()
        super().__init__(model, *arguments, **settings)
        self._core.lock = self._mirror.lock  # a replay's order and its collectives must not be parted
        self._sizing.graphs.add(self._runners.graphs)
        atexit.register(_drop_graphs, self._sizing, self._mirror.ranks.failures)

    def _runner_maker(self, backend: str, block_size: int) -> Callable[[Any], Runner]:
        if backend != "paged":
            raise support.unshardable(f'it cannot run on backend="{backend}"')
        self._runners = ShardedRunners(self._sharded, block_size, self._mirror)
        del self._sharded
        return self._runners

    def generate(
        self,
        prompts: Prompts,
        strategy: Strategy | None = None,
        *,
        seed: int | None = None,
        on_result: Callable[[Result], object] | None = None,
        **options: object,
    ) -> list[Result]:
        work = partial(super().generate, prompts := _kept(prompts), strategy, seed=seed, on_result=on_result, **options)
        return self._shared(Signature.of("generate", prompts, strategy, options), work)

    async def agenerate(
        self,
        prompts: Prompts,
        strategy: Strategy | None = None,
        *,
        seed: int | None = None,
        on_result: Callable[[Result], object] | None = None,
        **options: object,
    ) -> list[Result]:
        call, prompts = super().agenerate, _kept(prompts)

        async def work() -> tuple[list[Result], Stats]:
            return await call(prompts, strategy, seed=seed, on_result=on_result, **options), self.stats

        # Tasks may take turns differently on each rank, so the seed must tell their calls apart too.
        outcome = await self._calls.run_async(Signature.of("agenerate", prompts, strategy, seed, options), work)
        return self._shown(*outcome)

    def stream(
        self, prompts: Prompts, strategy: Strategy | None = None, *, seed: int | None = None, **options: object
    ) -> Generator[Event, None, None]:
        start, own = partial(super().stream, prompts := _kept(prompts), strategy, seed=seed, **options), []
        if not (self._calls.shares_next or self._mirror.follows):
            return start()
        signature = Signature.of("stream", prompts, strategy, options)
        self._calls.run(signature, lambda: own.append(start()))

        def events() -> Generator[Event, None, None]:
            try:
                while event := self._shared(signature._replace(method="a stream"), lambda: next(own[0], None)):
                    yield event
            except GeneratorExit:
                if not sys.is_finalizing() and (self._calls.shares_next or own):
                    self._calls.run(Signature("a stream's close"), lambda: own[0].close())
                raise

        self._shared_streams.add(stream := events())
        return stream

    def score(
        self, prompts: Iterable[Prompt] | str, continuations: Iterable[Any] | str, **options: object
    ) -> list[Result]:
        prompts, continuations = _kept(prompts), _kept(continuations)
        work = partial(super().score, prompts, continuations, **options)
        return self._shared(Signature.of("score", prompts, continuations, options), work)

    def block_hashes(self, prompt: Prompt, **options: object) -> list[str]:
        work = partial(super().block_hashes, prompt, **options)
        return self._calls.run(Signature.of("block_hashes", prompt, options), work)

    def release(self, request_id: str) -> bool:
        return self._calls.run(Signature.of("release", request_id), partial(super().release, request_id))

    def clear_cache(self, *, keep_memory: bool = False) -> None:
        self._calls.run(Signature("clear_cache"), partial(super().clear_cache, keep_memory=keep_memory))

    def close(self) -> None:
        for stream in list(self._shared_streams):
            with suppress(ValueError):  # it is running
                stream.close()
        with self._core.lock.held():
            _drop_graphs(self._sizing, self._mirror.ranks.failures)
        super().close()
        self._runners.close()

    def _no_ranges(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("a sharded engine has no block ranges or imports, since each rank holds a part of every block")

    block_range = cached_range = import_blocks = _no_ranges

    def _shared(self, signature: Signature, work: Callable[[], T]) -> T:
        return self._shown(*self._calls.run(signature, lambda: (work(), self.stats)))

    def _shown(self, value: T, stats: Stats) -> T:
        if self._mirror.follows:
            self._show(stats)
        return value


def _drop_graphs(sizing: Sizing, failures: Failures) -> None:
    """NCCL cannot shut down while a graph holds its calls, so this is not left to the garbage collector.

    It waits for the device, which after a failure may never finish.
    """
    if not failures.has_failed:
        sizing.drop_graphs()


def _kept(given: Any) -> Any:
    """An iterator could be read only once."""
    return list(given) if isinstance(given, Iterator) else given
