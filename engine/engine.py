"""The engine's public face."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch

from decodelab.engine import checks
from decodelab.engine.intake import Intake, model_options
from decodelab.engine.job import Job
from decodelab.engine.loading import load_model, load_tokenizer
from decodelab.engine.loop import Loop
from decodelab.engine.model import PagedModel
from decodelab.engine.request import Prompt, Request, checked_options
from decodelab.engine.result import Result, Stats
from decodelab.engine.strategy import Strategy
from decodelab.engine.tree import Tree
from decodelab.engine.workspace import Size, Workspace, affordable_blocks, size_for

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
        self._workspace: Workspace | None = None
        self._lock, self._busy = threading.RLock(), False
        self.stats = Stats()
        if self._paged.device.type == "cuda" and not self._paged.backend.static:
            logger.warning("Triton is not installed, so the engine runs on torch alone, without CUDA graphs")
        elif self._paged.device.type == "cuda" and not self._paged.stock:
            logger.warning("%s has hooks or custom modules, so it runs without CUDA graphs", self._paged.name)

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
        prompts: Iterable[Prompt | Request] | str | Request,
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
        with self._exclusive():
            paged = self._current_model()
            defaults = {**model_options(self._model), **checked_options(options)}
            jobs = Intake(paged, self._tokenizer, self._block_size).jobs(prompts, strategy, seed, defaults)
            self.stats = Stats()
            results: dict[int, Result] = {}

            def finish(job: Job, tree: Tree | None) -> None:
                failed = Result(id=job.id, prompt_ids=job.prompt, error=job.error)
                results[job.index] = failed if tree is None else tree.result(job, self._decode)
                if on_result is not None:
                    on_result(results[job.index])

            most_blocks = self._refuse_oversized(paged, jobs)
            for job in jobs:
                if job.error:
                    finish(job, None)
            if runnable := [job for job in jobs if not job.error]:
                self._run(paged, runnable, most_blocks, finish)
            return [results[job.index] for job in jobs]

    def close(self) -> None:
        """Free the pool and the graphs, and let go of the model."""
        with self._exclusive():
            self._model = self._paged = self._workspace = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        with self._lock:
            if self._busy:
                raise RuntimeError("this engine is in the middle of a call; use a second Engine on the same model")
            try:
                self._busy = True
                yield
            finally:
                self._busy = False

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

    def _run(
        self, paged: PagedModel, jobs: Sequence[Job], most_blocks: int, finish: Callable[[Job, Tree], None]
    ) -> None:
        device = paged.device
        on_device = torch.cuda.device(device if device.type == "cuda" else -1)
        with torch.inference_mode(), torch.autocast(device.type, enabled=False), on_device:
            size = size_for(jobs, device, most_blocks)
            size = size._replace(blocks=self._blocks or size.blocks)
            if self._workspace is None or not self._workspace.serves(size):
                size = Size(*map(max, size, self._workspace.size)) if self._workspace else size
                self._workspace = None  # frees the old one first
                self._workspace = Workspace(paged, size, self._block_size)
            workspace = self._workspace
            self.stats.cache_tokens = workspace.size.blocks * self._block_size
            try:
                Loop(workspace, jobs, self.stats, finish).run()
            except BaseException:
                workspace.blocks.clear()
                raise
            self.stats.graphs = len(workspace.graphs)

    def _decode(self, ids: list[int]) -> str | None:
        return None if self._tokenizer is None else self._tokenizer.decode(ids, skip_special_tokens=True)
