"""The benchmark's workload `round`: what a round of speculation costs, beside the plain steps that it is made of.

The weights are random, so this says nothing about acceptance, or about any speed-up.
"""

import dataclasses
import itertools
import random
import statistics
import time
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from decodelab import Engine, Event, Greedy, Output, Sampling, Speculative, Strategy
from decodelab.experiments.bench.report import Cells, outputs_cell
from decodelab.experiments.bench.workloads import random_model
from decodelab.experiments.hf.reference import Rescorer
from decodelab.experiments.runs.timing import time_calls

_DEPTH, _LENGTH, _SKIPPED, _TIMED, _REPEATS = 4, 512, 4, 20, 3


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


def run(device: torch.device) -> list[RoundRow]:
    return measure_rounds(random_model("8B", device), random_model("1B", device), _LENGTH, (1, 32))


def measure_rounds(target: Any, draft: Any, length: int, batches: Sequence[int]) -> list[RoundRow]:
    target_engine, draft_engine = Engine(target), Engine(draft)
    rng, rescore, rows = random.Random(0), Rescorer(target), []
    bases: list[Greedy | Sampling] = [Greedy(), Sampling()]
    for base, batch in itertools.product(bases, batches):
        prompts = [rng.choices(range(target.config.vocab_size), k=length) for _ in range(batch)]
        speculative = _time_step(target_engine, prompts, Speculative(draft, _DEPTH, base))
        output = speculative.output
        row = RoundRow(
            base=type(base).__name__,
            batch=batch,
            round_seconds=speculative.seconds,
            draft_step_seconds=_time_step(draft_engine, prompts, base).seconds,
            target_step_seconds=_time_step(target_engine, prompts, base).seconds,
            right=rescore(prompts[0], output.token_ids).excess(output.token_logprobs) <= 1,
        )
        rows.append(row)
    return rows


class _StepTiming(NamedTuple):
    seconds: float
    output: Output  # the first request's


def _time_step(engine: Engine, prompts: Sequence[list[int]], strategy: Strategy) -> _StepTiming:
    """Seconds a step, by the first request's events. The warm-up runs to the end, and gives the output."""
    limit = (_SKIPPED + _TIMED + 1) * (_DEPTH + 1)  # no request can end before the last step that is timed

    def first_requests_events() -> Generator[Event, None, None]:
        with closing(engine.stream(prompts, strategy, max_new_tokens=limit, ignore_eos=True, seed=0)) as events:
            yield from (event for event in events if event.request_id == "0")

    def seconds_a_step() -> float:
        with closing(first_requests_events()) as events:
            times = [time.perf_counter() for _ in itertools.islice(events, _SKIPPED + _TIMED + 1)]
        return (times[_SKIPPED + _TIMED] - times[_SKIPPED]) / _TIMED

    (output,) = [event.result.outputs[0] for event in first_requests_events() if event.result]
    (timing,) = time_calls(engine.model.device, [seconds_a_step], _REPEATS, warm_up=False)
    return _StepTiming(statistics.median(timing.results), output)
