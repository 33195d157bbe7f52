"""The benchmark's workload `round`: what a round of speculation costs, beside the plain steps that it is made of.

The weights are random, so this says nothing about acceptance, or about any speed-up.
"""

import random
import statistics
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import torch

from decodelab import Engine, Greedy, Sampling, Speculative, Strategy
from decodelab.experiments.bench.workloads import random_model
from decodelab.experiments.hf.reference import Rescorer

_DEPTH, _LENGTH, _SKIPPED, _TIMED, _REPEATS = 4, 512, 4, 20, 3


def measure(device: torch.device) -> list[dict[str, Any]]:
    return rounds(random_model("8B", device), random_model("1B", device), _LENGTH, (1, 32))


def rounds(target: Any, draft: Any, length: int, batches: Sequence[int]) -> list[dict[str, Any]]:
    rng, large, small, rescore, rows = random.Random(0), Engine(target), Engine(draft), Rescorer(target), []
    for base in (Greedy(), Sampling()):
        for batch in batches:
            prompts = [rng.choices(range(target.config.vocab_size), k=length) for _ in range(batch)]
            seconds, tokens, logprobs = _step(large, prompts, Speculative(draft, _DEPTH, base))
            rows.append(
                {
                    "base": type(base).__name__,
                    "batch": batch,
                    "round_seconds": seconds,
                    "draft_step_seconds": _step(small, prompts, base)[0],
                    "target_step_seconds": _step(large, prompts, base)[0],
                    "right": rescore(prompts[0], tokens).excess(logprobs) <= 1,
                }
            )
    return rows


def _step(engine: Engine, prompts: Sequence[list[int]], strategy: Strategy) -> tuple[float, list[int], list[float]]:
    """Seconds a step, by the first request's events, and that request's tokens and log-probabilities.

    The limit is so high that no request can end before the last step that is timed.
    """
    limit, seconds = (_SKIPPED + _TIMED + 1) * (_DEPTH + 1), []
    for repeat in range(1 + _REPEATS):
        times = []
        with closing(engine.stream(prompts, strategy, max_new_tokens=limit, ignore_eos=True, seed=0)) as events:
            for event in (event for event in events if event.request_id == "0"):
                times.append(time.perf_counter())
                if event.result:
                    (output,) = event.result.outputs
                elif repeat and len(times) > _SKIPPED + _TIMED:
                    break
        seconds.append((times[_SKIPPED + _TIMED] - times[_SKIPPED]) / _TIMED)
    return statistics.median(seconds[1:]), output.token_ids, output.token_logprobs


def cells(row: Mapping[str, Any]) -> dict[str, str]:
    parts = _DEPTH * row["draft_step_seconds"] + row["target_step_seconds"]
    return {
        "Round of 1B for 8B": f"{row['base']}, batch {row['batch']}",
        "Round, ms": f"{1e3 * row['round_seconds']:.2f}",
        "1B step, ms": f"{1e3 * row['draft_step_seconds']:.2f}",
        "8B step, ms": f"{1e3 * row['target_step_seconds']:.2f}",
        f"Over {_DEPTH} 1B steps and an 8B step": f"{row['round_seconds'] / parts:.2f}x",
        "Outputs": "right" if row["right"] else "WRONG",
    }
