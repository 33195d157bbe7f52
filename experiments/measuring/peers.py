"""What the benchmark times beside the engine. Entering a peer sets it up, which is not timed."""

import dataclasses
import importlib.util
import math
import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from decodelab import BeamHF
from decodelab.engine.core.resolve_options import Resolver
from decodelab.engine.inputs.options import Options, checked_options
from decodelab.experiments.hf.reference import HF, HFStrategy, Hypothesis, hf_arguments, sampler
from decodelab.experiments.measuring.workloads import Task

Work = Callable[[], list[list[int]]]
"""One call. Returns the tokens of each prompt's first output."""

_PAGE, _PASS = 256, 8192  # tokens in a page of HF's cache, and in one of its passes: its defaults
_converted = weakref.WeakKeyDictionary[Any, tempfile.TemporaryDirectory[str]]()  # by model


class Unable(Exception):
    """The peer does not do this workload."""


class NotInstalled(Exception):
    pass


def _options(task: Task, new_tokens: int) -> Options:
    options = Resolver(task.model, None)(checked_options(task.workload.options))
    return dataclasses.replace(options, max_new_tokens=new_tokens, min_new_tokens=task.min_new_tokens(new_tokens))


def _batches(task: Task) -> Iterator[list[int]]:
    """The indices of each batch's requests: those of one strategy, sorted by prompt length."""
    by_strategy = defaultdict[HFStrategy, list[int]](list)
    for index, request in enumerate(task.workload.requests):
        by_strategy[request.strategy].append(index)
    for indices in by_strategy.values():
        indices.sort(key=lambda index: len(task.prompts[index]))
        size = task.workload.hf_batch or len(indices)
        for start in range(0, len(indices), size):
            yield indices[start : start + size]


@contextmanager
def hf(task: Task, **more: Any) -> Iterator[Work]:
    """In batches that each run to their longest limit."""
    requests, batches = task.workload.requests, []
    for batch in _batches(task):
        longest = max(requests[index].new_tokens for index in batch)
        batches.append((batch, HF(task.model, requests[batch[0]].strategy, _options(task, longest))))

    def work() -> list[list[int]]:
        best: dict[int, Hypothesis] = {}
        for batch, peer in batches:
            outputs = peer.generate([task.prompts[index] for index in batch], **more)
            best |= {index: own[0] for index, own in zip(batch, outputs, strict=True)}
        return [list(best[index].tokens[: request.new_tokens]) for index, request in enumerate(requests)]

    yield work


@contextmanager
def hf_static(task: Task) -> Iterator[Work]:
    """With a static cache, `generate` compiles the model on a GPU."""
    if not task.workload.hf_compiles:
        raise Unable("not compiled for this workload")
    try:
        with hf(task, cache_implementation="static") as work:
            yield work
    finally:  # or the next workload would find other shapes in the cache, and be compiled for dynamic ones
        torch.compiler.reset()
        vars(task.model).pop("_compiled_call", None)


@contextmanager
def hf_paged(task: Task) -> Iterator[Work]:
    """What `generate_batch` does, with its manager kept between calls and its prefix cache emptied.

    It would ignore beams and `min_new_tokens`, so it is refused the first and runs without an EOS.
    """
    workload, model = task.workload, task.model
    first = workload.requests[0]
    strategy, length, new = first.strategy, first.prompt_length, first.new_tokens
    if any(isinstance(request.strategy, BeamHF) for request in workload.requests):
        raise Unable("no beam search")
    if not workload.is_uniform or workload.options or workload.template or model.config.is_encoder_decoder:
        raise Unable("only equal requests of a fixed length")
    rows = len(task.prompts) * getattr(strategy, "n", 1)
    # Left alone, it takes most of the free memory. Half as much again as the rows need keeps it from holding any back.
    sizes = transformers.ContinuousBatchingConfig(
        num_blocks=3 * rows * ((length + new) // _PAGE + 1) // 2 + 2,
        max_batch_tokens=min(_PASS, len(task.prompts) * length + rows),
        max_requests_per_batch=rows,
    )
    config = transformers.GenerationConfig(**hf_arguments(strategy, Options(max_new_tokens=new)) | {"eos_token_id": -1})

    def work() -> list[list[int]]:
        with manager.pause():
            manager.batch_processor.cache.evict_cached_blocks()
        ids, found = manager.add_requests(list(task.prompts), new), dict[str, list[int]]()
        while len(found) < rows:
            if result := manager.get_result(timeout=1):
                if result.error or len(result.generated_tokens) != new:
                    raise RuntimeError(result.error or f"it made {len(result.generated_tokens)} of {new} tokens")
                found[result.request_id] = result.generated_tokens
            elif not manager.is_running():
                raise RuntimeError("its thread has ended")
        return [found[id] for id in ids]

    with model.continuous_batching_context_manager(config, continuous_batching_config=sizes) as manager:
        yield work


@contextmanager
def ctranslate2(task: Task, side_by_side: bool) -> Iterator[Work]:
    """In float32 on torch's number of threads, which share each batch or, `side_by_side`, take a batch each."""
    workload, model, tokenizer = task.workload, task.model, task.tokenizer
    first = workload.requests[0]
    strategy, new = first.strategy, first.new_tokens
    threads = torch.get_num_threads()
    if model.device.type != "cpu" or model.dtype != torch.float32 or tokenizer is None:
        raise Unable("only in float32 on a CPU")
    if not workload.is_uniform or workload.options or sampler(strategy):
        raise Unable("only equal searches")
    if side_by_side and min(threads, len(task.prompts)) == 1:
        raise Unable("nothing to run side by side")
    if importlib.util.find_spec("ctranslate2") is None:
        raise NotInstalled("not installed: it comes with the extra `benchmark`")
    os.environ.setdefault("CT2_CPU_ALLOCATOR_CACHE_MB", "4096")  # by default it spends much of a search in page faults
    import ctranslate2 as library

    if model not in _converted:
        folder = tempfile.TemporaryDirectory()
        for part in (model, tokenizer):
            part.save_pretrained(Path(folder.name, "hf"))
        converter = library.converters.TransformersConverter(str(Path(folder.name, "hf")))
        converter.convert(str(Path(folder.name, "converted")), quantization="float32")
        _converted[model] = folder

    workers = min(threads, len(task.prompts)) if side_by_side else 1
    kind = library.Translator if model.config.is_encoder_decoder else library.Generator
    path = str(Path(_converted[model].name, "converted"))
    peer = kind(path, compute_type="float32", inter_threads=workers, intra_threads=threads // workers)
    torch.set_num_threads(threads)  # it shares torch's OpenMP, and has just set that to its own number
    settings = {
        "beam_size": getattr(strategy, "num_beams", 1),
        "max_batch_size": min(workload.hf_batch or len(task.prompts), math.ceil(len(task.prompts) / workers)),
        "end_token": list(_options(task, new).eos),
        "return_end_token": True,
    }
    prompts = [tokenizer.convert_ids_to_tokens(prompt) for prompt in task.prompts]

    def work() -> list[list[int]]:
        if model.config.is_encoder_decoder:
            lengths = {
                "max_input_length": 0,
                "min_decoding_length": task.min_new_tokens(new),
                "max_decoding_length": new,
            }
            results = peer.translate_batch(prompts, **lengths, **settings)
            return [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]
        lengths = {"min_length": task.min_new_tokens(new), "max_length": new}
        results = peer.generate_batch(prompts, include_prompt_in_result=False, **lengths, **settings)
        return [result.sequences_ids[0] for result in results]

    yield work


class Guided:
    """llguidance by itself, on all cores, for a regular expression or a JSON schema."""

    def __init__(self, tokenizer: Any, grammar: str | Mapping[str, Any]) -> None:
        import llguidance.hf
        import llguidance.numpy

        kind = llguidance.LLMatcher
        if isinstance(grammar, str):
            text = kind.grammar_from_regex(grammar)
        else:
            style: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}  # as ours
            text = kind.grammar_from_json_schema(dict(grammar), defaults=style)
        self._library, self._tokens = llguidance.numpy, llguidance.hf.from_tokenizer(tokenizer)
        cores = os.cpu_count() or 1
        # Copies of a matcher share a lock on its lexer, so each core needs one that was compiled for it.
        self._firsts = [kind(self._tokens, text, log_level=0) for _ in range(cores)]
        self._executor = llguidance.LLExecutor(cores)

    def allows(self, tokens: list[int]) -> bool:
        """Whether they begin a text of the grammar, and have an EOS only after a whole one."""
        matcher, ended = self._firsts[0].deep_copy(), tokens[-1] == self._tokens.eos_token
        return matcher.consume_tokens(tokens[: len(tokens) - ended]) and (not ended or matcher.is_accepting())

    def replay(self, outputs: Sequence[list[int]]) -> None:
        """Compute the masks that decoding `outputs` together needs."""
        matchers = self._matchers(len(outputs))
        masks = self._library.allocate_token_bitmask(len(outputs), self._tokens.vocab_size)
        for step in range(max(map(len, outputs))):
            running = [(matcher, ids[step]) for matcher, ids in zip(matchers, outputs, strict=True) if step < len(ids)]
            self._fill([matcher for matcher, _ in running], masks)
            self._library.consume_token_par(self._executor, running)

    def processor(self, prompt_length: int) -> Callable[[Tensor, Tensor], Tensor]:
        """For HF's sampling, in which a row keeps its place."""
        matchers: list[Any] = []

        def process(input_ids: Tensor, scores: Tensor) -> Tensor:
            if input_ids.shape[1] == prompt_length:
                matchers[:] = self._matchers(len(scores))
            else:
                pairs = zip(matchers, input_ids[:, -1].tolist(), strict=True)
                if running := [(matcher, token) for matcher, token in pairs if not matcher.is_stopped()]:
                    self._library.consume_token_par(self._executor, running)
            masks = self._library.allocate_token_bitmask(*scores.shape)
            self._fill(matchers, masks)
            words = torch.from_numpy(masks).to(scores.device)[..., None]
            allowed = (words >> torch.arange(32, dtype=torch.int32, device=scores.device) & 1).flatten(1)
            return scores.masked_fill(allowed[:, : scores.shape[1]] == 0, -math.inf)

        return process

    def _matchers(self, count: int) -> list[Any]:
        """Each thread takes a run of the rows, so neighbours are copies of the same one."""
        return [self._firsts[row * len(self._firsts) // count].deep_copy() for row in range(count)]

    def _fill(self, matchers: Sequence[Any], masks: np.ndarray) -> None:
        self._library.fill_next_token_bitmask_par(
            self._executor, [(one, row) for row, one in enumerate(matchers)], masks
        )


class Peer(NamedTuple):
    label: str
    settings: dict[str, Callable[[Task], AbstractContextManager[Work]]]  # each is timed, and the fastest counts
    memory: bool  # whether its tensors are torch's, and sized by the work


PEERS = {
    "hf": Peer("HF", {"default": hf}, memory=True),
    "hf_static": Peer("HF, static cache", {"static cache": hf_static}, memory=True),
    "hf_paged": Peer("HF, paged", {"default": hf_paged}, memory=False),
    "ctranslate2": Peer(
        "CTranslate2",
        {
            "one worker": partial(ctranslate2, side_by_side=False),
            "a worker a thread": partial(ctranslate2, side_by_side=True),
        },
        memory=False,
    ),
}
