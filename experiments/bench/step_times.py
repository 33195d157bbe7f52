"""The benchmark's workloads that time single steps.

F1 to F3 put a step of a model family beside the time to read its weights. `round` puts a round of speculation beside
the plain steps that it is made of. The weights are random, so that says nothing of acceptance or any speed-up.
"""

import dataclasses
import itertools
import random
import statistics
import time
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from decodelab import Engine, Event, Greedy, Output, Sampling, Speculative, Strategy
from decodelab.engine.results.model_size import ModelSize
from decodelab.experiments.hf.reference import Rescorer
from decodelab.experiments.measuring.report import Cells, outputs_cell
from decodelab.experiments.measuring.workloads import PROMPT_LENGTH, random_model, random_stream
from decodelab.experiments.runs.timing import device_limits, time_calls

FAMILIES = {"F1": "Gemma 3 4B", "F2": "Phi-3 mini", "F3": "Qwen3-30B-A3B, 12 layers"}
_FAMILY_STEPS = 64
_DEPTH, _LENGTH, _ROUNDS = 4, 512, 25
_SKIPPED, _REPEATS = 4, 3


@dataclass(frozen=True)
class FamilyRow:
    workload: str
    model: str
    step_seconds: float
    read_seconds: float  # of the weights that multiply one token, at the device's copy rate
    slow_paths: list[str]
    right: bool

    @property
    def over_read(self) -> float:
        return self.step_seconds / self.read_seconds

    def as_json(self) -> dict[str, object]:
        return dataclasses.asdict(self) | {"over_read": self.over_read}

    def cells(self) -> Cells:
        return {
            "A greedy step": f"{self.workload}: {self.model}",
            "Step, ms": f"{1e3 * self.step_seconds:.2f}",
            "Reading its weights, ms": f"{1e3 * self.read_seconds:.2f}",
            "Over that": f"{self.over_read:.2f}x",
            "Left slow": "; ".join(self.slow_paths) or "nothing",
            "Outputs": outputs_cell(self.right),
        }


def run_families(device: torch.device, chosen: Collection[str], repeats: int) -> Iterator[FamilyRow]:
    for name, label in FAMILIES.items():
        if name in chosen:
            yield _measure_family(name, random_model(label, device), repeats)


def _measure_family(name: str, model: Any, repeats: int) -> FamilyRow:
    prompt, size = random_stream(model)[:PROMPT_LENGTH], ModelSize.of(model)
    weight_bytes = (size.body + size.head) // 2 * model.dtype.itemsize  # each weight is two FLOPs
    with Engine(model) as engine:
        seconds, output, slow_paths = _time_step(engine, [prompt], Greedy(), _FAMILY_STEPS, _FAMILY_STEPS, repeats)
    return FamilyRow(
        workload=name,
        model=FAMILIES[name],
        step_seconds=seconds,
        read_seconds=weight_bytes / device_limits(model.device, model.dtype).bytes_per_second,
        slow_paths=slow_paths,
        right=Rescorer(model)(prompt, output.token_ids).excess(output.token_logprobs) <= 1,
    )


@dataclass(frozen=True)
class RoundRow:
    base: str  # the strategy whose outputs the speculation keeps
    batch: int
    round_seconds: float
    draft_step_seconds: float
    target_step_seconds: float
    right: bool

    def as_json(self) -> dict[str, object]:
        return dataclasses.asdict(self)

    def cells(self) -> Cells:
        parts = _DEPTH * self.draft_step_seconds + self.target_step_seconds
        return {
            "Round of 1B for 8B": f"{self.base}, batch {self.batch}",
            "Round, ms": f"{1e3 * self.round_seconds:.2f}",
            "1B step, ms": f"{1e3 * self.draft_step_seconds:.2f}",
            "8B step, ms": f"{1e3 * self.target_step_seconds:.2f}",
            f"Over {_DEPTH} 1B steps and an 8B step": f"{self.round_seconds / parts:.2f}x",
            "Outputs": outputs_cell(self.right),
        }


def run_rounds(device: torch.device) -> list[RoundRow]:
    return measure_rounds(random_model("8B", device), random_model("1B", device), _LENGTH, (1, 32))


def measure_rounds(target: Any, draft: Any, length: int, batches: Sequence[int]) -> list[RoundRow]:
    target_engine, draft_engine = Engine(target), Engine(draft)
    rng, rescore, rows = random.Random(0), Rescorer(target), []
    bases: list[Greedy | Sampling] = [Greedy(), Sampling()]
    # No request can end before the last round that is timed.
    time_step = partial(_time_step, steps=_ROUNDS, limit=_ROUNDS * (_DEPTH + 1), repeats=_REPEATS)
    for base, batch in itertools.product(bases, batches):
        prompts = [rng.choices(range(target.config.vocab_size), k=length) for _ in range(batch)]
        speculative = time_step(target_engine, prompts, Speculative(draft, _DEPTH, base))
        output = speculative.output
        row = RoundRow(
            base=type(base).__name__,
            batch=batch,
            round_seconds=speculative.seconds,
            draft_step_seconds=time_step(draft_engine, prompts, base).seconds,
            target_step_seconds=time_step(target_engine, prompts, base).seconds,
            right=rescore(prompts[0], output.token_ids).excess(output.token_logprobs) <= 1,
        )
        rows.append(row)
    return rows


class _StepTiming(NamedTuple):
    seconds: float
    output: Output  # the first request's
    slow_paths: list[str]


def _time_step(
    engine: Engine, prompts: Sequence[list[int]], strategy: Strategy, steps: int, limit: int, repeats: int
) -> _StepTiming:
    """Seconds a step, by the first request's events in so many `steps`, but for the first few.

    The warm-up runs to the `limit` of new tokens, and gives the output.
    """

    def first_requests_events() -> Generator[Event, None, None]:
        with closing(engine.stream(prompts, strategy, max_new_tokens=limit, ignore_eos=True, seed=0)) as events:
            yield from (event for event in events if event.request_id == "0")

    def seconds_a_step() -> float:
        with closing(first_requests_events()) as events:
            times = [time.perf_counter() for _ in itertools.islice(events, steps)]
        return (times[steps - 1] - times[_SKIPPED]) / (steps - 1 - _SKIPPED)

    (output,) = [event.result.outputs[0] for event in first_requests_events() if event.result]
    slow_paths = engine.stats.slow_paths
    (timing,) = time_calls(engine.model.device, [seconds_a_step], repeats, warm_up=False)
    return _StepTiming(statistics.median(timing.results), output, slow_paths)
