"""The benchmark's workload `reuse`: how much sooner prompts that the cache has seen reach their first token."""

import math
import random
import statistics
from collections.abc import Mapping
from typing import Any

import torch

from decodelab import Engine, Greedy
from decodelab.experiments.bench.workloads import random_model
from decodelab.experiments.hf.reference import Rescorer

_PROMPTS, _LENGTH, _NEW, _REPEATS, _RESCORED = 32, 2048, 8, 7, 4


def measure(device: torch.device) -> list[dict[str, Any]]:
    return [{"model": "1B", **passes(random_model("1B", device), _PROMPTS, _LENGTH)}]


def passes(model: Any, count: int, length: int) -> dict[str, Any]:
    """From the call until the host has every prompt's first token: with the hashing and the weights' checksum."""
    rng, engine = random.Random(0), Engine(model)
    prompts = [rng.choices(range(model.config.vocab_size), k=length) for _ in range(count)]
    seconds: tuple[list[float], list[float]] = [], []
    for _ in range(1 + _REPEATS):
        engine.clear_cache()
        for times in seconds:
            results = engine.generate(prompts, Greedy(), max_new_tokens=_NEW)
            times.append(max(result.stats.time_to_first_token or math.inf for result in results))
    first, second = (statistics.median(times[1:]) for times in seconds)
    rescore, outputs = Rescorer(model), [(r.prompt_ids, r.outputs[0]) for r in results[:_RESCORED]]
    return {
        "description": f"{count} x {length}",
        "first_seconds": first,
        "second_seconds": second,
        "cached_tokens": sum(result.stats.cached_tokens for result in results),
        "right": all(rescore(prompt, one.token_ids).excess(one.token_logprobs) <= 1 for prompt, one in outputs),
    }


def cells(row: Mapping[str, Any]) -> dict[str, str]:
    return {
        "Prompts": f"{row['description']} on {row['model']}",
        "First pass, ms": f"{1e3 * row['first_seconds']:.1f}",
        "Second pass, ms": f"{1e3 * row['second_seconds']:.1f}",
        "Sooner": f"{row['first_seconds'] / row['second_seconds']:.1f}x",
        "Outputs": "right" if row["right"] else "WRONG",
    }
