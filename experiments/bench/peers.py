"""What the benchmark times beside the engine. Entering a peer sets it up, which is not timed."""

import dataclasses
import importlib.util
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from decodelab import BeamHF
from decodelab.engine.core.resolve_options import Resolver
from decodelab.engine.inputs.options import Options, checked_options
from decodelab.experiments.bench.workloads import Task
from decodelab.experiments.hf.reference import HF, Hypothesis, hf_arguments, sampler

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
    return dataclasses.replace(options, max_new_tokens=new_tokens, min_new_tokens=task.least(new_tokens))


@contextmanager
def hf(task: Task, **more: Any) -> Iterator[Work]:
    """Each kind of request sorted by prompt length, in batches that each run to their longest limit."""
    items, batches = task.workload.items, []
    for strategy in dict.fromkeys(item.strategy for item in items):
        kind = sorted(
            (i for i in range(len(items)) if items[i].strategy == strategy), key=lambda i: len(task.prompts[i])
        )
        size = task.workload.hf_batch or len(kind)
        for batch in (kind[i : i + size] for i in range(0, len(kind), size)):
            batches.append((batch, HF(task.model, strategy, _options(task, max(items[i].new_tokens for i in batch)))))

    def work() -> list[list[int]]:
        found: dict[int, list[Hypothesis]] = {}
        for batch, peer in batches:
            found.update(zip(batch, peer.generate([task.prompts[i] for i in batch], **more), strict=True))
        return [list(found[i][0].tokens[: item.new_tokens]) for i, item in enumerate(items)]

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
    strategy, length, new = workload.items[0]
    if any(isinstance(item.strategy, BeamHF) for item in workload.items):
        raise Unable("no beam search")
    if len(set(workload.items)) > 1 or workload.options or workload.template or model.config.is_encoder_decoder:
        raise Unable("only equal requests of a fixed length")
    each = getattr(strategy, "n", 1)
    rows = len(task.prompts) * each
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
    strategy, _, new = workload.items[0]
    threads = torch.get_num_threads()
    if model.device.type != "cpu" or model.dtype != torch.float32 or tokenizer is None:
        raise Unable("only in float32 on a CPU")
    if len(set(workload.items)) > 1 or workload.options or sampler(strategy):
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
        "max_batch_size": min(workload.hf_batch or len(task.prompts), -(-len(task.prompts) // workers)),
        "end_token": list(_options(task, new).eos),
        "return_end_token": True,
    }
    prompts = [tokenizer.convert_ids_to_tokens(prompt) for prompt in task.prompts]

    def work() -> list[list[int]]:
        if model.config.is_encoder_decoder:
            lengths = {"max_input_length": 0, "min_decoding_length": task.least(new), "max_decoding_length": new}
            results = peer.translate_batch(prompts, **lengths, **settings)
            return [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]
        lengths = {"min_length": task.least(new), "max_length": new}
        results = peer.generate_batch(prompts, include_prompt_in_result=False, **lengths, **settings)
        return [result.sequences_ids[0] for result in results]

    yield work


class Peer(NamedTuple):
    label: str
    settings: dict[str, Callable[[Task], AbstractContextManager[Work]]]  # each is timed, and the fastest counts
    memory: bool  # whether its tensors are torch's, and sized by the work


PEERS = {
    "hf": Peer("HF", {"default": hf}, True),
    "hf_static": Peer("HF, static cache", {"static cache": hf_static}, True),
    "hf_paged": Peer("HF, paged", {"default": hf_paged}, False),
    "ctranslate2": Peer(
        "CTranslate2",
        {
            "one worker": lambda task: ctranslate2(task, False),
            "a worker a thread": lambda task: ctranslate2(task, True),
        },
        False,
    ),
}
