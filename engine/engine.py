"""The engine's public face."""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any, Self

import torch

from decodelab.engine import checks, scoring
from decodelab.engine.call import Call
from decodelab.engine.intake import Intake
from decodelab.engine.job import Job
from decodelab.engine.loading import load_model, load_tokenizer
from decodelab.engine.loop import Loop
from decodelab.engine.model import PagedModel
from decodelab.engine.prompts import encode, listed
from decodelab.engine.request import Prompt, Request
from decodelab.engine.result import Event, Result, Stats
from decodelab.engine.strategy import Strategy
from decodelab.engine.tape import Tape
from decodelab.engine.workspace import Size, Workspace, affordable_blocks, size_for

Prompts = Iterable[Prompt | Request] | str | Request

logger = logging.getLogger("decodelab")


class Engine:
    """Decodes batches of requests, each with its own strategy, on one model and one paged cache.

    The model keeps its behaviour, and may be trained or changed between calls. `cache_tokens` fixes the size of the
    pool; by default each call gets room for all that it can run at once, as far as memory allows.
    """

    def __init__(self, model: Any, tokenizer: Any = None, cache_tokens: int | None = None, block_size: int = 16):
        self._block_size = checks.integer("block_size", block_size, 1)
        self._blocks = None
        if cache_tokens is not None:
            self._blocks = checks.integer("cache_tokens", cache_tokens, self._block_size) // self._block_size
        if tokenizer is not None and not hasattr(tokenizer, "decode"):
            raise TypeError(f"tokenizer must be a transformers tokenizer or None, not {tokenizer!r}")
        self._model, self._tokenizer = model, tokenizer
        self._paged: PagedModel | None = PagedModel(model)
        if self._blocks and self._blocks > (most := affordable_blocks(self._paged, self._block_size, share=1.0)):
            raise ValueError(
                f"cache_tokens={cache_tokens} does not fit: the free memory holds {most * self._block_size}"
            )
        self._workspace: Workspace | None = None
        self._intake = Intake(tokenizer, self._block_size)
        self._lock = threading.Lock()
        self._owner: int | None = None  # the thread whose call holds the lock
        self._streaming = False  # whether that call is a stream, which may never be taken up again
        self._calls: weakref.WeakSet[Call] = weakref.WeakSet()
        self._streams: weakref.WeakSet[Generator] = weakref.WeakSet()
        self.stats = Stats()
        if self._paged.device.type == "cuda" and not self._paged.backend.static:
            logger.warning("Triton is not installed, so the engine runs on torch alone, without CUDA graphs")

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        *,
        dtype: str | torch.dtype = "float32",
        device: str | torch.device | None = None,
        revision: str | None = None,
        tokenizer: Any = None,
        cache_tokens: int | None = None,
        block_size: int = 16,
    ) -> Self:
        """Load a model, on the GPU if there is one. `tokenizer` is a tokenizer or its name; by default the model's."""
        model = load_model(name_or_folder, dtype, device, revision)
        if tokenizer is None:
            tokenizer = load_tokenizer(name_or_folder, revision)
        elif isinstance(tokenizer, str | os.PathLike):
            tokenizer = load_tokenizer(tokenizer, None)
        return cls(model, tokenizer, cache_tokens, block_size)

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

        `strategy` and `options` (docs/python.md) hold for every request that does not bring its own.
        """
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

    def score(self, prompts: Iterable[Prompt] | str, continuations: Iterable[Any] | str) -> list[Result]:
        """The model's log-probabilities of given continuations: for each prompt one, or a list of them.

        Each becomes an output of that prompt's result, in order. Equal prompts are computed once.
        """
        with self._exclusive():
            paged = self._current_model()
        ids = [encode(self._tokenizer, prompt) for prompt in listed("prompts", prompts)]
        given = [
            [encode(self._tokenizer, one, whole=False) for one in scoring.several(own)]
            for own in listed("continuations", continuations)
        ]
        if len(ids) != len(given):
            raise ValueError(f"continuations needs an entry for each of the {len(ids)} prompts, and has {len(given)}")
        for tokens in (tokens for own in given for tokens in own if tokens):
            for token in (min(tokens), max(tokens)):
                checks.integer("each id in continuations", token, 0, paged.vocab - 1)
        return scoring.score(ids, given, paged.context, lambda requests: self.generate(requests, seed=0))

    def close(self) -> None:
        """Free the pool and the graphs, and let go of the model."""
        for stream in list(self._streams):
            with suppress(ValueError):  # another thread is inside it, which is refused below
                stream.close()
        with self._exclusive():
            self._model = self._paged = self._workspace = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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

    def _prepare(
        self,
        prompts: Prompts,
        strategy: Strategy | None,
        seed: int | None,
        options: Mapping[str, object],
        streams: bool,
        on_result: Callable[[Result], object] | None,
    ) -> Call:
        with self._exclusive():
            jobs = self._intake.jobs(self._model, self._current_model(), prompts, strategy, seed, options)
        self._calls.add(call := Call(jobs, self._tokenizer, streams, on_result))
        return call

    def _steps(self, call: Call) -> Generator[None, None, None]:
        """Run `call`, with a pause before each step. No torch mode of the engine's is left on during a pause."""
        with self._exclusive(call.streams):
            try:
                # A stream may start long after it was made.
                paged = self._paged if self._paged and not call.streams else self._current_model()
                self.stats = Stats()
                most_blocks = self._refuse_oversized(paged, list(call.jobs.values()))
                for job in call.jobs.values():
                    if job.error:
                        call.finish(job, None)
                if jobs := [job for job in call.jobs.values() if not job.error]:
                    tape = Tape(jobs)
                    with _running_on(paged.device):
                        workspace = self._workspace_for(
                            paged, size_for(jobs, paged.device, most_blocks, len(tape.array))
                        )
                        loop = Loop(workspace, jobs, tape, call, self.stats)
                    self.stats.cache_tokens = workspace.size.blocks * self._block_size
                    while not loop.done:
                        yield
                        with _running_on(paged.device):
                            loop.advance()
                        self.stats.graphs = len(workspace.graphs)
            except BaseException:
                if self._workspace is not None:
                    self._workspace.blocks.clear()
                raise
            finally:
                self._calls.discard(call)

    def _current_model(self) -> PagedModel:
        if self._paged is None:
            raise RuntimeError("this engine is closed")
        if not self._paged.follows(self._model):
            self._workspace = None
            self._paged = PagedModel(self._model)
        return self._paged

    def _refuse_oversized(self, paged: PagedModel, jobs: Sequence[Job]) -> int:
        """Fail the jobs that could not run even alone. Returns the most blocks that the pool may have."""
        most, remedy = self._blocks, "raise cache_tokens"
        if most is None:
            held = self._workspace.size.blocks if self._workspace else 0
            most, remedy = held + affordable_blocks(paged, self._block_size), "free some memory"
        for job in jobs:
            if not job.error and job.most_blocks > most:
                job.error = (
                    f"the request may need {job.most_blocks * self._block_size} tokens of cache, and the whole pool "
                    f"holds {most * self._block_size}; {remedy}, or shorten the prompt, the width or max_new_tokens"
                )
        return most

    def _workspace_for(self, paged: PagedModel, size: Size) -> Workspace:
        size = size._replace(blocks=self._blocks or size.blocks)
        if self._workspace is None or not self._workspace.serves(size):
            size = Size(*map(max, size, self._workspace.size)) if self._workspace else size
            self._workspace = None  # frees the old one first
            self._workspace = Workspace(paged, size, self._block_size)
        return self._workspace


@contextmanager
def _running_on(device: torch.device) -> Iterator[None]:
    on_device = torch.cuda.device(device if device.type == "cuda" else -1)
    with torch.inference_mode(), torch.autocast(device.type, enabled=False), on_device:
        yield
