"""The engine's public face."""

import logging
import os
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial, update_wrapper
from typing import Any, Self, cast

import torch

from decodelab.engine.base import checks
from decodelab.engine.base.errors import UnknownRequest
from decodelab.engine.core import scoring
from decodelab.engine.core.call import Call
from decodelab.engine.core.companions import Companions
from decodelab.engine.core.engine_core import EngineCore, Prompts
from decodelab.engine.core.input_processor import InputProcessor
from decodelab.engine.core.media_prompts import MediaPrompts
from decodelab.engine.inputs.options import ENCODING_OPTIONS, Options, checked_options
from decodelab.engine.inputs.prompts import check_used, encode
from decodelab.engine.inputs.request import Prompt
from decodelab.engine.kv.block_table import SequenceBlocks
from decodelab.engine.kv.ranges import BlockRange
from decodelab.engine.models.loading import has_tokenizer, load_adapter, load_model, load_tokenizer
from decodelab.engine.models.support import is_sharded, unshardable
from decodelab.engine.programs.driver import waiting, waiting_async
from decodelab.engine.protocol.strategy import Strategy
from decodelab.engine.results.compute import current_meter
from decodelab.engine.results.result import Event, Result, Stats
from decodelab.engine.runner.range_builder import KeptRequest
from decodelab.engine.runner.reference import CacheFreeRunner, ReferenceRunner
from decodelab.engine.runner.runner import PagedRunner, Runner
from decodelab.engine.scheduling.job import OpenRequest
from decodelab.engine.scheduling.pool_sizing import Sizing, free_bytes

logger = logging.getLogger("decodelab")

_RUNNERS = {"paged": PagedRunner, "reference": ReferenceRunner, "cache_free": CacheFreeRunner}


class Engine:
    """Decodes batches of requests, each with its own strategy, on one model and one paged cache.

    The model keeps its behaviour, and may be trained or changed between calls. `cache_tokens` fixes the size of each
    pool; by default a pool grows with its use, as far as memory allows. With `reuse`, prompts
    share the blocks of their common prefixes, within a call and across calls. `chunk_size` is the most prompt tokens in
    one pass. `backend="reference"` runs any causal model with its own attention and transformers' cache, and
    `"cache_free"` with a plain pass over each row. `trust_remote_code` lets a draft or another companion that is given
    by name run the Python code that comes with it. For images or audio, `tokenizer` may be the model's processor.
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
        block_size = checks.integer("block_size", block_size, 1)
        paged = checks.choice("backend", backend, _RUNNERS) == "paged"
        blocks = None
        if cache_tokens is not None:
            blocks = checks.integer("cache_tokens", cache_tokens, block_size) // block_size
        chunk_size = None if chunk_size is None else checks.integer("chunk_size", chunk_size, 1)
        if not paged and (blocks or chunk_size):
            raise ValueError(f'backend="{backend}" has no pools, so it has no use for cache_tokens or chunk_size')
        processor, tokenizer = (tokenizer, tokenizer.tokenizer) if _is_processor(tokenizer) else (None, tokenizer)
        if tokenizer is not None and not hasattr(tokenizer, "decode"):
            raise TypeError(f"tokenizer must be a transformers tokenizer or None, not {tokenizer!r}")
        self._tokenizer, self._reuse = tokenizer, checks.boolean("reuse", reuse)
        make_runner = self._runner_maker(backend, block_size)
        trusted = checks.boolean("trust_remote_code", trust_remote_code)
        companions = partial(Companions, tokenizer, make_runner, paged, trusted)
        inputs = InputProcessor(tokenizer, MediaPrompts(tokenizer, processor, trusted))
        self._sizing = Sizing(blocks)
        self._core = EngineCore(model, make_runner, companions, inputs, self._sizing, self._reuse, chunk_size)
        runner = self._core.runner
        assert runner is not None
        each = sum(pool.block_bytes for pool in runner.cache.key_pools)
        if blocks and not each:
            raise ValueError(f"{runner.model.name} has no keys, so it has no use for cache_tokens")
        if blocks and blocks > (most := free_bytes(runner.model.device) // each):
            raise ValueError(f"cache_tokens={cache_tokens} does not fit: the free memory holds {most * block_size}")
        self._kept: dict[str, KeptRequest] = {}
        self._streams: weakref.WeakSet[Generator] = weakref.WeakSet()
        self._own_stats, self._latest_stats = ContextVar[Stats]("stats"), Stats()
        if paged and runner.model.device.type == "cuda" and not runner.model.backend.static:
            sparse = any(shape.index_dim for shape in runner.model.shapes)
            cause = "Sparse attention has no Triton kernel" if sparse else "Triton is not installed"
            logger.warning("%s, so the engine runs on torch alone, without CUDA graphs", cause)

    def __new__(cls, model: Any = None, *_: Any, **__: Any) -> Self:
        """A model that transformers has sharded gets a subclass."""
        if cls is Engine and isinstance(model, torch.nn.Module) and is_sharded(model):
            from decodelab.engine.sharded_engine import ShardedEngine  # a single process has no use for all that

            return cast(Self, object.__new__(ShardedEngine))
        return object.__new__(cls)

    update_wrapper(__new__, __init__, assigned=())  # so that `help` shows the arguments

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
        quantization_config: Any = None,
        tensor_parallel: int = 1,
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
        `quantization_config` is "nf4", "int8" or one of transformers', for a checkpoint that is not yet quantised.
        `tensor_parallel` splits the model over so many ranks of torchrun, each of which makes this call.
        """
        paged = checks.choice("backend", backend, _RUNNERS) == "paged"
        loading = {"trust_remote_code": trust_remote_code, "quantization_config": quantization_config}
        if adapter is not None and tensor_parallel != 1:
            raise unshardable("it has an adapter; merge that into the weights first")
        model = load_model(name_or_folder, dtype, device, revision, paged, tensor_parallel=tensor_parallel, **loading)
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
        return self._core.model

    @property
    def tokenizer(self) -> Any:
        return self._tokenizer

    @property
    def stats(self) -> Stats:
        """Of the latest call that this thread or task made or, if it has made none, of anybody's."""
        return self._own_stats.get(self._latest_stats)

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
        call = self._core.prepare(prompts, strategy, seed, options, pauses=_checked_callback(on_result))
        with self._running(call), waiting(self._core, call) as wait:
            while not call.done:
                wait()
                self._collect(call, on_result)
        return [call.results[id] for id in call.requests]

    async def agenerate(
        self,
        prompts: Prompts,
        strategy: Strategy | None = None,
        *,
        seed: int | None = None,
        on_result: Callable[[Result], object] | None = None,
        **options: object,
    ) -> list[Result]:
        """As `generate`, but other tasks run between the steps, and their calls share the forward passes."""
        _checked_callback(on_result)
        call = self._core.prepare(prompts, strategy, seed, options, pauses=True)
        with self._running(call):
            async with waiting_async(self._core, call) as wait:
                while not call.done:
                    await wait()
                    self._collect(call, on_result)
        return [call.results[id] for id in call.requests]

    def stream(
        self, prompts: Prompts, strategy: Strategy | None = None, *, seed: int | None = None, **options: object
    ) -> Generator[Event, None, None]:
        """As `generate`, but yields what is new in each output as it comes. A search's outputs come at its end.

        Its requests hold their cache until they end, or the stream is closed or dropped.
        """
        call = self._core.prepare(prompts, strategy, seed, options, streams=True)

        def events() -> Generator[Event, None, None]:
            with self._running(call), waiting(self._core, call) as wait:
                while not call.done:
                    while call.events:
                        yield call.events.popleft()
                    wait()
                    self._collect(call, None)
            yield from call.events

        with self._core.lock.held():
            self._streams.add(stream := events())
        return stream

    def abort(self, request_id: str) -> bool:
        """End every open request with that id with an error, from any thread. Returns whether there was one."""
        return self._core.abort(request_id)

    def score(
        self, prompts: Iterable[Prompt] | str, continuations: Iterable[Any] | str, **options: object
    ) -> list[Result]:
        """The model's log-probabilities of given continuations: for each prompt one, or a list of them.

        Each becomes an output of that prompt's result, in order. Equal prompts are computed once. `options` are those
        for prompts and text.
        """
        with self._core.lock.held():
            model = self._core.current_runner().model
        return scoring.score(model, self._tokenizer, prompts, continuations, options, partial(self.generate, seed=0))

    def block_range(self, request_id: str, row: int = 0) -> BlockRange:
        """The blocks of a request's prompt and of one of its rows, pinned until the range is closed.

        The request is running, or has finished with `keep_cache=True`; then its rows are its outputs.
        """
        with self._core.range_builder() as builder:
            running = filter(None, (loop.rows_of(request_id) for loop in self._core.loops))
            each = (_kept_request(request, rows, None) for request, rows in running)
            if (found := next(each, None) or self._kept.get(request_id)) is None:
                raise UnknownRequest(f"the request {request_id!r} is not running, and was not kept by keep_cache=True")
            return builder.of_request(found, checks.integer("row", row, 0, len(found.rows) - 1))

    def cached_range(self, last_hash: str, count: int | None = None) -> BlockRange:
        """The `count` blocks of the prefix cache that end with the block `last_hash`, oldest first; by default all."""
        with self._core.range_builder() as builder:
            return builder.of_hash(last_hash, count if count is None else checks.integer("count", count, 1))

    def block_hashes(self, prompt: Prompt, **options: object) -> list[str]:
        """The hashes of the blocks that a request for `prompt` puts into the prefix cache.

        `options` are those that say how a prompt becomes tokens.
        """
        encoding = checked_options(options, ENCODING_OPTIONS)
        check_used(encoding, [prompt])
        with self._core.range_builder() as builder:
            ids = encode(self._tokenizer, prompt, Options(**encoding))
            return builder.hashes(ids, []) if builder.runner.model.has_encoder else builder.hashes([], ids)

    def import_blocks(self, path: str | os.PathLike[str]) -> int:
        """Add a file that `BlockRange.export` wrote to the prefix cache. Returns how many of its blocks were new."""
        if not self._reuse:
            raise ValueError("an engine with reuse=False would never use imported blocks")
        with self._core.range_builder(imports=True) as builder:
            return builder.load(path)

    def release(self, request_id: str) -> bool:
        """Let go of a request that `keep_cache=True` has kept. Returns whether there was one."""
        with self._core.lock.held():
            if (kept := self._kept.pop(request_id, None)) and kept.sequence:
                kept.sequence.close()
            return kept is not None

    def clear_cache(self, *, keep_memory: bool = False) -> None:
        """Empty the prefix cache, let go of all kept requests, and give the pools' memory back.

        Open ranges and running requests keep their blocks. With `keep_memory`, the pools and the CUDA graphs stay, so
        that the next call need not make them again.
        """
        with self._core.lock.held():
            for request_id in list(self._kept):
                self.release(request_id)
            self._core.clear_cache(checks.boolean("keep_memory", keep_memory))

    def close(self) -> None:
        """Free the pool and the graphs, and let go of the model."""
        with self._core.lock.held():
            for stream in list(self._streams):
                with suppress(ValueError):  # a thread is inside it, and may read it to its end
                    stream.close()
            self._core.settle()
            self._kept.clear()
            self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _runner_maker(self, backend: str, block_size: int) -> Callable[[Any], Runner]:
        return partial(_RUNNERS[backend], block_size=block_size)

    @contextmanager
    def _running(self, call: Call) -> Iterator[None]:
        self._show(call.stats)
        meter = current_meter()  # a stream may be closed from anywhere
        try:
            with self._core.running(call):
                yield
        finally:
            if meter:
                meter.charge(*(call.results[id].stats.compute for id in call.requests if id in call.results))

    def _collect(self, call: Call, on_result: Callable[[Result], object] | None) -> None:
        for outcome, result in call.collect():
            request = outcome.request
            if request.options.keep_cache and not result.error:
                rows = [output.token_ids for output in result.outputs]
                with self._core.lock.held():
                    self.release(request.id)
                    self._kept[request.id] = _kept_request(request, rows, outcome.kept)
                    outcome.kept = None
            elif outcome.kept:
                outcome.kept.cache.dropped.append(outcome.kept)
            if on_result is not None:
                self._show(call.stats)
                on_result(result)
        self._show(call.stats)  # in place of those of any call that its own code has made

    def _show(self, stats: Stats) -> None:
        self._own_stats.set(stats)
        if current_meter() is None:  # a scorer's call is part of the call that it serves
            self._latest_stats = stats


def _kept_request(request: OpenRequest, rows: list[list[int]], sequence: SequenceBlocks | None) -> KeptRequest:
    features = request.features_of(request.runner)
    return KeptRequest(request.source, request.prompt, rows, sequence, request.fed_embeddings, features)


def _is_processor(given: object) -> bool:
    """Its class is not imported, since text has no use for all that comes with it."""
    return any(kind.__name__ == "ProcessorMixin" for kind in type(given).__mro__)


def _checked_callback(on_result: object) -> bool:
    """Whether there is one."""
    if on_result is not None and not callable(on_result):
        raise TypeError(f"on_result must be a function, not {on_result!r}")
    return on_result is not None
