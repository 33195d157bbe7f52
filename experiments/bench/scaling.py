"""The benchmark's workload `scaling`: time and memory at ten times each dimension of a search, and at a huge width."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from decodelab import BeamHF
from decodelab.experiments.bench.end_to_end import OutputCheck, check_outputs, describe_failure, set_up_engine
from decodelab.experiments.hf.reference import Rescorer
from decodelab.experiments.measuring.report import Cells, number_cell, outputs_cell
from decodelab.experiments.measuring.workloads import random_model, random_task, uniform
from decodelab.experiments.runs.timing import Timing, measure


class Search(NamedTuple):
    width: int
    requests: int
    prompt_length: int
    output_length: int


_BASE, _WIDE = Search(8, 8, 512, 32), Search(1024, 1, 2048, 32)
_FACTOR, _REPEATS = 10, 3


@dataclass(frozen=True)
class ScalingRow:
    model: str
    case: str
    description: str
    timing: Timing | None  # None if it ran out of memory
    check: OutputCheck
    base: Timing | None = None  # of the search that it was grown from

    @property
    def right(self) -> bool:
        return self.check.right

    @property
    def time_ratio(self) -> float | None:
        return self.timing.seconds / self.base.seconds if self.timing and self.base else None

    @property
    def memory_ratio(self) -> float | None:
        if self.timing and self.base and self.timing.peak_bytes is not None and self.base.peak_bytes:
            return self.timing.peak_bytes / self.base.peak_bytes
        return None

    def as_json(self) -> dict[str, object]:
        names = {"model": self.model, "case": self.case, "description": self.description}
        if not self.timing:
            return {**names, "error": self.check.error, "right": self.right}
        ratios = {"time_ratio": self.time_ratio, "memory_ratio": self.memory_ratio} if self.base else {}
        return {**names, **self.timing.as_json(), **self.check._asdict(), **ratios}

    def cells(self) -> Cells:
        return {
            f"Scaling on {self.model}": f"{self.case}: {self.description}",
            "Ours, s": number_cell(self.timing.seconds if self.timing else None, "{:.3f}"),
            "Time, of the base's": number_cell(self.time_ratio, "{:.1f}x"),
            "Peak GiB": number_cell(self.timing.peak_gib if self.timing else None, "{:.2f}"),
            "Memory, of the base's": number_cell(self.memory_ratio, "{:.1f}x"),
            "Outputs": outputs_cell(self.right, self.check.error),
        }


def run(device: torch.device) -> list[ScalingRow]:
    return list(measure_scaling("1B", random_model("1B", device), _BASE, _WIDE))


def measure_scaling(label: str, model: Any, base: Search, wide: Search) -> Iterator[ScalingRow]:
    rescore = Rescorer(model)

    def row(case: str, search: Search, grown_from: Timing | None = None) -> ScalingRow:
        name, strategy = f"beam {search.width}", BeamHF(search.width)
        workload = uniform(name, strategy, search.requests, search.prompt_length, search.output_length)
        task = random_task(workload, model)
        try:
            timing = measure(model.device, partial(set_up_engine, task), _REPEATS)
        except torch.OutOfMemoryError as error:
            failed = OutputCheck(describe_failure(error), error_over_tolerance=None, right=False)
            return ScalingRow(label, case, workload.description, None, failed)
        check = check_outputs(task, timing.result.results, rescore, 1)
        return ScalingRow(label, case, workload.description, timing, check, grown_from)

    first = row("base", base)
    yield first
    for dimension, size in base._asdict().items():
        grown = base._replace(**{dimension: _FACTOR * size})
        yield row(f"{_FACTOR} x {dimension.replace('_', ' ')}", grown, first.timing)
    yield row("wide", wide)
