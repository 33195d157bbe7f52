"""The benchmark's workloads `reuse` and R3: how much sooner prompts that were seen before reach their first token."""

import dataclasses
import math
import random
import statistics
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from decodelab import Engine, Greedy, Result
from decodelab.experiments.bench.end_to_end import worst_error
from decodelab.experiments.hf.reference import Rescorer
from decodelab.experiments.measuring.report import Cells, outputs_cell
from decodelab.experiments.measuring.workloads import random_model
from decodelab.experiments.runs.timing import Timing, time_calls

_PROMPTS, _LENGTH, _NEW, _REPEATS, _RESCORED = 32, 2048, 8, 7, 4


@dataclass(frozen=True)
class ReuseRow:
    model: str
    description: str
    first_seconds: float
    second_seconds: float
    cached_tokens: int  # in the second pass
    right: bool

    def as_json(self) -> dict[str, object]:
        return dataclasses.asdict(self)

    def cells(self) -> Cells:
        return {
            "Prompts": f"{self.description} on {self.model}",
            "First pass, ms": f"{1e3 * self.first_seconds:.1f}",
            "Second pass, ms": f"{1e3 * self.second_seconds:.1f}",
            "Sooner": f"{self.first_seconds / self.second_seconds:.1f}x",
            "Outputs": outputs_cell(self.right),
        }


def run(label: str, device: torch.device) -> list[ReuseRow]:
    return [measure_reuse(label, random_model(label, device), _PROMPTS, _LENGTH)]


def measure_reuse(label: str, model: Any, count: int, length: int) -> ReuseRow:
    """Two passes over the same prompts, the first on an empty cache."""
    rng, engine = random.Random(0), Engine(model)
    prompts = [rng.choices(range(model.config.vocab_size), k=length) for _ in range(count)]
    call = partial(engine.generate, prompts, Greedy(), max_new_tokens=_NEW)
    first, second = time_calls(
        model.device, [call, call], _REPEATS, before_round=lambda: engine.clear_cache(keep_memory=True)
    )
    outputs = [(result.prompt_ids, result.outputs[0]) for result in second.result]
    return ReuseRow(
        model=label,
        description=f"{count} x {length}",
        first_seconds=_time_to_first_tokens(first),
        second_seconds=_time_to_first_tokens(second),
        cached_tokens=sum(result.stats.cached_tokens for result in second.result),
        right=worst_error(outputs, Rescorer(model), _RESCORED) <= 1,
    )


def _time_to_first_tokens(timing: Timing[list[Result]]) -> float:
    """From the call until the host has every prompt's first token: with the hashing and the weights' checksum."""

    def latest(results: list[Result]) -> float:
        return max(result.stats.time_to_first_token or math.inf for result in results)

    return statistics.median(map(latest, timing.results))
