"""The benchmark's models and requests, and the least time in which a device could do them."""

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from decodelab import BeamHF, Greedy

SIZES = {
    "1B": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "tie_word_embeddings": False},
}


class Item(NamedTuple):
    """One request. No EOS can end it, so both sides make the same number of tokens."""

    strategy: Greedy | BeamHF
    prompt_length: int
    new_tokens: int


@dataclass(frozen=True)
class Workload:
    description: str
    items: Sequence[Item]
    sizes: tuple[str, ...] = ()  # the random models that it runs on; none: the configured model, on text
    hf_batch: int | None = None  # HF's best batch size, if it should not get all the requests of a kind at once
    hf_compiles: bool = False  # also try HF's static cache, with which it compiles all but beam search
    hf_repeats: int | None = None  # fewer timings of a very slow peer


def _uniform(width: int, prompts: int, length: int, new: int, **more: Any) -> Workload:
    name, strategy = ("greedy", Greedy()) if width == 1 else (f"beam {width}", BeamHF(width))
    return Workload(f"{name}, {prompts} x {length}, {new} new", [Item(strategy, length, new)] * prompts, **more)


def _ragged() -> list[Item]:
    """256 requests take turns at beam 4, beam 4, sampling and greedy. The sampling ones are drawn, and left out."""
    rng = random.Random(7)

    def log_uniform(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    turns: list[Greedy | BeamHF | None] = [BeamHF(4), BeamHF(4), None, Greedy()]
    drawn = [(strategy, log_uniform(16, 1024), log_uniform(16, 256)) for strategy in turns * 64]
    return [Item(strategy, length, new) for strategy, length, new in drawn if strategy is not None]


WORKLOADS = {
    "G1": _uniform(4, 1, 512, 64, sizes=("1B", "8B")),
    "G2": _uniform(4, 32, 512, 128, sizes=("1B", "8B")),
    "G3": _uniform(32, 4, 2048, 64, sizes=("1B", "8B")),
    "G6": _uniform(1, 1, 512, 64, sizes=("1B", "8B"), hf_compiles=True),
    "G7": Workload("128 beam 4 and 64 greedy, ragged", _ragged(), ("1B",), hf_batch=64, hf_repeats=1),
    "C1": _uniform(4, 8, 128, 32),
    "C2": _uniform(8, 2, 512, 32),
    "C3": _uniform(1, 1, 128, 32),
}


def random_model(size: str, device: torch.device) -> Any:
    """Llama's shapes in bfloat16, with random weights and no EOS."""
    shape = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
    config = LlamaConfig(**shape, **SIZES[size], bos_token_id=None, eos_token_id=None)
    torch.cuda.empty_cache()  # or the weights would pin the large blocks that an earlier workload left
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def prompts_for(workload: Workload, stream: Sequence[int]) -> list[list[int]]:
    """Consecutive pieces of `stream`, which starts again when it runs out."""
    tokens = itertools.cycle(stream)
    return [list(itertools.islice(tokens, item.prompt_length)) for item in workload.items]


def floor_seconds(workload: Workload, model: Any, bandwidth: float, flops: float) -> float:
    """Prefill at the matmul rate; then each step reads the weights and its cache once, or does its matmuls if slower.

    A search's beams are taken to share all their generated tokens, so no exact method can be faster.
    """
    config, head = model.config, model.get_output_embeddings().weight.numel()
    tables = {id(m.weight) for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    tables.add(id(model.get_output_embeddings().weight))
    body = sum(parameter.numel() for parameter in model.parameters() if id(parameter) not in tables)
    heads = config.num_attention_heads
    per_head = 2 * config.num_hidden_layers * (getattr(config, "head_dim", None) or config.hidden_size // heads)
    cache_entry = per_head * getattr(config, "num_key_value_heads", heads)

    lengths = [item.prompt_length for item in workload.items]
    seconds = sum(2 * body * length + per_head * heads * length**2 for length in lengths) / flops
    for step in range(1, max(item.new_tokens for item in workload.items)):
        running = [item for item in workload.items if item.new_tokens > step]
        values = body + head + cache_entry * sum(item.prompt_length + step for item in running)
        rows = sum(item.strategy.bounds(item.new_tokens).rows for item in running)
        seconds += max(values * model.dtype.itemsize / bandwidth, 2 * (body + head) * rows / flops)
    return seconds
