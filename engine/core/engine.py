"""The engine's public face."""

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Self

import torch

from decodelab.engine.base import checks
from decodelab.engine.base.errors import UnknownRequest
from decodelab.engine.core import scoring
from decodelab.engine.core.call import Call
from decodelab.engine.core.companions import Companions
from decodelab.engine.core.input_processor import InputProcessor
from decodelab.engine.core.loop import Loop
from decodelab.engine.inputs.options import ENCODING_OPTIONS, Options, checked_options
from decodelab.engine.inputs.prompts import check_used, encode
from decodelab.engine.inputs.request import Prompt, Request
from decodelab.engine.kv.pool import Pool
from decodelab.engine.kv.ranges import BlockRange
from decodelab.engine.models import support, wrappers
from decodelab.engine.models.loading import has_tokenizer, load_adapter, load_model, load_tokenizer
from decodelab.engine.processors.params import ProcessorParams
from decodelab.engine.protocol.strategy import Strategy
from decodelab.engine.results.result import Event, Result, Stats
from decodelab.engine.runner.prefill import CHUNK_SIZE
from decodelab.engine.runner.range_builder import KeptRequest, RangeBuilder
from decodelab.engine.runner.runner import RUNNERS, PagedRunner, Runner
from decodelab.engine.scheduling.job import Job
from decodelab.engine.scheduling.pool_sizing import Sizing, free_bytes
from decodelab.engine.step.buffers import BufferSize, GraphBuffers, size_for

Prompts = Iterable[Prompt | Request] | str | Request

logger = logging.getLogger("decodelab")


class Engine:
    """Decodes batches of requests, each with its own strategy, on one model and one paged cache.

    The model keeps its behaviour, and may be trained or changed between calls. `cache_tokens` fixes the size of each
    pool; by default a call gets room for all that it can run at once, as far as memory allows. With `reuse`, prompts
    share the blocks of their common prefixes, within a call and across calls. `chunk_size` is the most prompt tokens in
    one pass. `backend="reference"` runs any causal model, slowly and without a cache. `trust_remote_code` lets a draft
    or another companion that is given by name run the Python code that comes with it.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        cache_tokens: int | None = None,
        block_size: int = 16,
        *,
        reuse: bool = True,
        chunk_size: int | None = None,
        backend: str = "paged",
        trust_remote_code: bool = False,
    ) -> None:
        block_size, paged = (
            checks.integer("block_size", block_size, 1),
            checks.choice("backend", backend, RUNNERS) == "paged",
        )
        blocks = (
            None if cache_tokens is None else checks.integer("cache_tokens", cache_tokens, block_size) // block_size
        )
        self._chunk_size = None if chunk_size is None else checks.integer("chunk_size", chunk_size, 1)
        if not paged and (blocks or chunk_size):
            raise ValueError('backend="reference" has no cache, so it has no use for cache_tokens or chunk_size')
        if tokenizer is not None and not hasattr(tokenizer, "decode"):
            raise TypeError(f"tokenizer must be a transformers tokenizer or None, not {tokenizer!r}")
        self._model, self._tokenizer, self._reuse = model, tokenizer, checks.boolean("reuse", reuse)
        self._make_runner: Callable[[Any], Runner] = partial(RUNNERS[backend], block_size=block_size)
        runner = self._make_runner(support.unwrapped(model))
        each = sum(pool.block_bytes for pool in runner.cache.pools)
        if blocks and blocks > (most := free_bytes(runner.model.device) // each):
            raise ValueError(f"cache_tokens={cache_tokens} does not fit: the free memory holds {most * block_size}")
        self._runner: Runner | None = runner
        self._buffers: GraphBuffers | None = None
        self._loop: Loop | None = None  # of the call in progress
        self._sizing, self._kept = Sizing(blocks, reuse), dict[str, KeptRequest]()
        trust_remote_code = checks.boolean("trust_remote_code", trust_remote_code)
        self._companions = Companions(tokenizer, self._make_runner, paged, trust_remote_code)
        self._input_processor = InputProcessor(tokenizer, self._companions)
        self._lock = threading.Lock()
        self._owner: int | None = None  # the thread whose call holds the lock
        self._streaming = False  # whether that call is a stream, which may never be taken up again
        self._stepping: int | None = None  # the thread that is calling out
        self._inner: Engine | None = None  # serves those calls
        self._settings: dict[str, Any] = {
            "cache_tokens": cache_tokens,
            "block_size": block_size,
            "reuse": reuse,
            "backend": backend,
            "trust_remote_code": trust_remote_code,
        }
        self._calls: weakref.WeakSet[Call] = weakref.WeakSet()
        self._streams: weakref.WeakSet[Generator] = weakref.WeakSet()
        self.stats = Stats()
        if paged and runner.model.device.type == "cuda" and not runner.model.backend.static:
            sparse = any(shape.index_dim for shape in runner.model.shapes)
            cause = "Sparse attention has no Triton kernel" if sparse else "Triton is not installed"
            logger.warning("%s, so the engine runs on torch alone, without CUDA graphs", cause)

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        *,
        dtype: str | torch.dtype = "float32",
        device: str | torch.device | None = None,
        revision: str | None = None,
        tokenizer: Any = None,
        adapter: str | os.PathLike[str] | None = None,
        trust_remote_code: bool = False,
        cache_tokens: int | None = None,
        block_size: int = 16,
        reuse: bool = True,
        chunk_size: int | None = None,
        backend: str = "paged",
    ) -> Self:
        """Load a model, on the GPU if there is one. `dtype="auto"` is the checkpoint's own there, and else float32.

        `adapter` names a LoRA checkpoint. `tokenizer` is a tokenizer or its name; by default the one saved with the
        adapter, or else the model's. Only with `trust_remote_code` does Python code that comes with them run.
        """
        paged = checks.choice("backend", backend, RUNNERS) == "paged"
        model = load_model(name_or_folder, dtype, device, revision, paged, trust_remote_code=trust_remote_code)
        if adapter is not None:
            model = load_adapter(model, adapter)
            if tokenizer is None and has_tokenizer(adapter):
                tokenizer = adapter
        if tokenizer is None:
            tokenizer = load_tokenizer(name_or_folder, revision, trust_remote_code=trust_remote_code)
        elif isinstance(tokenizer, str | os.PathLike):
            tokenizer = load_tokenizer(tokenizer, None, trust_remote_code=trust_remote_code)
        return cls(
            model,
            tokenizer,
            cache_tokens,
            block_size,
            reuse=reuse,
            chunk_size=chunk_size,
            backend=backend,
            trust_remote_code=trust_remote_code,
        )

    @property
    def model(self) -> Any:
        return self._model

    @property
    def tokenizer(self) -> Any:
        return self._tokenizer

    def generate(
        self,
        prompts: Prompts,
        strategy: Strategy | None = None,
        *,
        seed: int | None = None,
        on_result: Callable[[Result], object] | None = None,
        **options: object,
    ) -> list[Result]:
        """A result for each prompt, in their order. `on_result` gets each one as soon as it is done.

        `strategy` and `options` (docs/reference/options.md) hold for every request that brings none of its own.
        """
        if inner := self._nested():
            return inner.generate(prompts, strategy, seed=seed, on_result=on_result, **options)
        if on_result is not None and not callable(on_result):
            raise TypeError(f"on_result must be a function, not {on_result!r}")
        call = self._prepare(prompts, strategy, seed, options, False, on_result)
        with closing(self._steps(call)) as steps:
            for _ in steps:
                pass
        return [call.results[id] for id in call.jobs]

    def stream(
        self, prompts: Prompts, strategy: Strategy | None = None, *, seed: int | None = None, **options: object
    ) -> Generator[Event, None, None]:
        """As `generate`, but yields what is new in each output as it comes. A search's outputs come at its end.

        The engine is busy until the stream is used up, closed or dropped.
        """
        if inner := self._nested():
            return inner.stream(prompts, strategy, seed=seed, **options)
        call = self._prepare(prompts, strategy, seed, options, True, None)

        def events() -> Generator[Event, None, None]:
            with closing(self._steps(call)) as steps:
                for _ in steps:
                    while call.events:
                        yield call.events.popleft()
            yield from call.events  # the engine is free by now

        self._streams.add(stream := events())
        return stream

    def abort(self, request_id: str) -> bool:
        """End a request with an error, from any thread or between events. Returns whether it was still open."""
        calls = [call for call in list(self._calls) if request_id in call.jobs and request_id not in call.results]
        for call in calls:
            call.aborted.append(call.jobs[request_id])
        return bool(calls)

    def score(
        self, prompts: Iterable[Prompt] | str, continuations: Iterable[Any] | str, **options: object
    ) -> list[Result]:
        """The model's log-probabilities of given continuations: for each prompt one, or a list of them.

        Each becomes an output of that prompt's result, in order. Equal prompts are computed once. `options` are those
        for prompts and text.
        """
        if inner := self._nested():
            return inner.score(prompts, continuations, **options)
        with self._exclusive():
            model = self._current_runner().model
        return scoring.score(model, self._tokenizer, prompts, continuations, options, partial(self.generate, seed=0))

    def block_range(self, request_id: str, row: int = 0) -> BlockRange:
        """The blocks of a request's prompt and of one of its rows, pinned until the range is closed.

        The request is running, or has finished with `keep_cache=True`; then its rows are its outputs.
        """
        if self._inner is not None and request_id in self._inner._kept and request_id not in self._kept:
            return self._inner.block_range(request_id, row)
        with self._range_builder() as builder:
            job = next((job for job in self._loop.open_jobs if job.id == request_id), None) if self._loop else None
            found = KeptRequest(job.source, job.prompt, self._loop.rows_of(job), None) if job and self._loop else None
            if (found := found or self._kept.get(request_id)) is None:
                raise UnknownRequest(f"the request {request_id!r} is not running, and was not kept by keep_cache=True")
            return builder.of_request(found, checks.integer("row", row, 0, len(found.rows) - 1))

    def cached_range(self, last_hash: str, count: int | None = None) -> BlockRange:
        """The `count` blocks of the prefix cache that end with the block `last_hash`, oldest first; by default all."""
        with self._range_builder() as builder:
            return builder.of_hash(last_hash, count if count is None else checks.integer("count", count, 1))

    def block_hashes(self, prompt: Prompt, **options: object) -> list[str]:
        """The hashes of the blocks that a request for `prompt` puts into the prefix cache.

        `options` are those that say how a prompt becomes tokens.
        """
        encoding = checked_options(options, ENCODING_OPTIONS)
        check_used(encoding, [prompt])
        with self._range_builder() as builder:
            ids = encode(self._tokenizer, prompt, Options(**encoding))
            return builder.hashes(ids, []) if builder.runner.model.has_encoder else builder.hashes([], ids)

    def import_blocks(self, path: str | os.PathLike[str]) -> int:
        """Add a file that `BlockRange.export` wrote to the prefix cache. Returns how many of its blocks were new."""
        if not self._reuse:
            raise ValueError("an engine with reuse=False would never use imported blocks")
        with self._range_builder() as builder:
            return builder.load(path)

    def release(self, request_id: str) -> bool:
        """Let go of a request that `keep_cache=True` has kept. Returns whether there was one."""
        with self._between_steps():
            return self._release(request_id) or (self._inner is not None and self._inner.release(request_id))

    def clear_cache(self) -> None:
        """Empty the prefix cache, and let go of all kept requests. Open ranges stay valid."""
        with self._between_steps():
            for request_id in list(self._kept):
                self._release(request_id)
            for runner in filter(None, [self._runner, *self._companions.runners]):
                runner.cache.release_dropped()
                runner.cache.reset_prefix_cache()
            if self._inner is not None:
                self._inner.clear_cache()

    def close(self) -> None:
        """Free the pool and the graphs, and let go of the model."""
        for stream in list(self._streams):
            with suppress(ValueError):  # another thread is inside it, which is refused below
                stream.close()
        with self._exclusive():
            self._model = self._runner = self._buffers = self._inner = None
            self._kept.clear()
            self._companions.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _calling_out(self) -> Iterator[None]:
        """The user's code may run meanwhile, and may call us."""
        self._stepping = threading.get_ident()
        try:
            yield
        finally:
            self._stepping = None

    def _nested(self) -> "Engine | None":
        """Within a step, the engine that takes a call in this one's place: the same weights, and its own cache."""
        if self._stepping != threading.get_ident():
            return None
        self._inner = self._inner or Engine(self._model, self._tokenizer, chunk_size=self._chunk_size, **self._settings)
        return self._inner

    @contextmanager
    def _exclusive(self, streams: bool = False) -> Iterator[None]:
        if self._streaming or self._owner == threading.get_ident():
            raise RuntimeError(
                "this engine is in the middle of a call or a stream; close the stream, or use a second Engine"
            )
        with self._lock:
            try:
                self._owner, self._streaming = threading.get_ident(), streams
                yield
            finally:
                self._owner, self._streaming = None, False

    def _between_steps(self) -> AbstractContextManager[None]:
        """The thread whose stream has paused, or whose `on_result` runs, has the engine already."""
        return nullcontext() if self._owner == threading.get_ident() else self._exclusive()

    @contextmanager
    def _range_builder(self) -> Iterator[RangeBuilder]:
        with self._between_steps():
            runner = self._loop.runners[0] if self._loop else self._current_runner()
            if not isinstance(runner, PagedRunner):
                raise ValueError('backend="reference" has no cache')
            # Within a call, the blocks are those of the weights at its start.
            runner.cache.release_dropped() if self._loop else runner.begin()

            def make_room(blocks: Mapping[Pool, int]) -> None:
                if self._sizing.for_range(blocks, self._loop.open_jobs if self._loop else []):
                    self._drop_graphs()

            with _running_on(runner.model.device):
                yield RangeBuilder(runner, make_room, self._chunk_size or CHUNK_SIZE[runner.model.device.type])

    def _keep(self, job: Job, result: Result) -> None:
        self._release(job.id)
        sequence = job.sequences.pop(0)
        for block_table in sequence.tails:
            block_table.drop_tail()
        self._kept[job.id] = KeptRequest(
            job.source, job.prompt, [output.token_ids for output in result.outputs], sequence
        )

    def _release(self, request_id: str) -> bool:
        if (kept := self._kept.pop(request_id, None)) and kept.sequence:
            kept.sequence.close()
        return kept is not None

    def _prepare(
        self,
        prompts: Prompts,
        strategy: Strategy | None,
        seed: int | None,
        options: Mapping[str, object],
        streams: bool,
        on_result: Callable[[Result], object] | None,
    ) -> Call:
        start = time.perf_counter()
        with self._exclusive(), self._calling_out():
            self._companions.begin()
            runner = self._current_runner()
            jobs = self._input_processor.jobs(wrappers.inner(self._model), runner, prompts, strategy, seed, options)
        self._calls.add(call := Call(jobs, streams, on_result, start))
        return call

    def _steps(self, call: Call) -> Generator[None, None, None]:
        """Run `call`, with a pause before each step. No torch mode of the engine's is left on during a pause."""
        with self._exclusive(call.streams):
            try:
                self.stats = Stats()
                with self._calling_out():
                    loop = self._start(call)
                if loop:
                    self._loop, self.stats = loop, loop.stats
                    runs_users_code = call.pauses or not all(job.capturable for job in call.jobs.values())
                    while not loop.done:
                        yield
                        with _running_on(loop.runners[0].model.device), self._calling_out():
                            if runs_users_code and sum(runner.model.catch_up() for runner in loop.runners):
                                self._drop_graphs()
                            loop.advance()
            except GeneratorExit:
                if self._loop is not None:
                    self._loop.cancel()
                raise
            except BaseException:
                for runner in self._loop.runners if self._loop else ():
                    runner.cache.repair(sequence for job in call.jobs.values() for sequence in job.sequences)
                raise
            finally:
                for runner in self._loop.runners if self._loop and call.pauses else ():
                    runner.check_again()
                self._loop = None
                self._calls.discard(call)

    def _start(self, call: Call) -> Loop | None:
        runner = self._runner
        if call.streams or runner is None:  # a stream may start long after it was made
            runner = self._current_runner()
            self._companions.begin()
            for job in call.jobs.values():
                job.runner = runner
                job.companions = self._companions.of(job.strategy, wrappers.inner(self._model), runner)
        keyed = self._reuse and any(job.source or len(job.ids) > runner.cache.block_size for job in call.jobs.values())
        with _running_on(runner.model.device):
            for one in (runner, *self._companions.runners):
                one.begin(keyed and one is runner)
        self._sizing.refuse_oversized(list(call.jobs.values()), runner.model.device)
        for job in call.jobs.values():
            if job.error:
                call.deliver(call.finish(job, None))
        if not (jobs := [job for job in call.jobs.values() if not job.error]):
            return None
        params, chunk_size = ProcessorParams(jobs), self._chunk_size or CHUNK_SIZE[runner.model.device.type]
        with _running_on(runner.model.device):
            size = size_for(jobs, len(params.array))
            buffers = self._buffers_for(runner, size)
            if self._sizing.for_call(jobs, buffers.size.rows, chunk_size) | self._companions.take_changed():
                self._drop_graphs()
            return Loop(buffers, jobs, params, call, reuse=self._reuse, chunk_size=chunk_size, keep=self._keep)

    def _current_runner(self) -> Runner:
        if self._runner is None:
            raise RuntimeError("this engine is closed")
        if not self._runner.model.follows(model := support.unwrapped(self._model)):
            self._buffers = None
            self._kept = {id: kept._replace(sequence=None) for id, kept in self._kept.items()}
            self._runner = self._make_runner(model)
        return self._runner

    def _buffers_for(self, runner: Runner, size: BufferSize) -> GraphBuffers:
        if self._buffers is None or not self._buffers.serves(size):
            size = BufferSize(*map(max, size, self._buffers.size)) if self._buffers else size
            self._buffers = None  # frees the old one first
            self._buffers = GraphBuffers(runner.model, size)
        return self._buffers

    def _drop_graphs(self) -> None:
        if self._buffers is not None:
            self._buffers.graphs.clear()


@contextmanager
def _running_on(device: torch.device) -> Iterator[None]:
    on_device = torch.cuda.device(device if device.type == "cuda" else -1)
    with torch.inference_mode(), torch.autocast(device.type, enabled=False), on_device:
        yield
