"""Timing the benchmark's P, S and T workloads, each over its baseline in the same run."""

import importlib.util
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from decodelab import Result
from decodelab.experiments.bench import comparisons, programs
from decodelab.experiments.bench.comparisons import PACKAGES, Comparison, Setting
from decodelab.experiments.bench.end_to_end import Generated, OutputCheck, check_outputs, check_samples
from decodelab.experiments.hf.reference import Rescorer
from decodelab.experiments.measuring.report import Cells, number_cell, outputs_cell
from decodelab.experiments.measuring.workloads import grown, random_model
from decodelab.experiments.runs.timing import SetUp, Timing, time_calls, timed

_MODEL, _RESCORED = "Q1.5", 8

WORKLOADS = comparisons.WORKLOADS | programs.WORKLOADS
READ_TEXT = comparisons.READ_TEXT | programs.READ_TEXT
NAMES = list(dict.fromkeys([*(name.partition("-")[0] for name in WORKLOADS), *WORKLOADS]))
"""Such as "S", which stands for all the workloads that start with "S-"."""


@dataclass(frozen=True)
class OverheadRow:
    workload: str
    description: str
    ours: Timing[Generated]
    baseline_name: str
    baseline: Timing | None  # None if it is HF's, and HF is left out
    hf_seconds: float | None  # for the same work
    aside: tuple[str, float] | None  # its name and its seconds
    check: OutputCheck
    work: float = 1.0  # ours over the baseline's, by which the ratio of their times is divided

    @property
    def right(self) -> bool:
        return self.check.right

    @property
    def over_baseline(self) -> float | None:
        return self.ours.seconds / self.baseline.seconds / self.work if self.baseline else None

    def as_json(self) -> dict[str, object]:
        stats = self.ours.result.stats
        return {
            "workload": self.workload,
            "model": _MODEL,
            "description": self.description,
            "ours": self.ours.as_json(),
            "steps": stats.steps,
            "slow_paths": stats.slow_paths,
            "baseline": {"name": self.baseline_name, **self.baseline.as_json()} if self.baseline else None,
            "over_baseline": self.over_baseline,
            "work_over_baseline": self.work,
            "hf_seconds": self.hf_seconds,
            "aside": self.aside and {"name": self.aside[0], "seconds": self.aside[1]},
            **self.check._asdict(),
        }

    def cells(self) -> Cells:
        hf = self.hf_seconds
        return {
            f"Options and strategies on {_MODEL}": f"{self.workload}: {self.description}",
            "Ours, s": f"{self.ours.seconds:.3f}",
            "Baseline": self.baseline_name if self.baseline else "-",
            "Baseline, s": number_cell(self.baseline.seconds if self.baseline else None, "{:.3f}"),
            "Over the baseline": number_cell(self.over_baseline, "{:.2f}x"),
            "HF, s": "-" if hf is None else f"{hf:.3f} ({hf / self.ours.seconds:.2f}x)",
            "Timed apart": "{}: {:.3f} s".format(*self.aside) if self.aside else "-",
            "Outputs": outputs_cell(self.right, self.check.error),
        }


def among(names: Collection[str]) -> list[str]:
    """The workloads that `names` stand for."""
    return [name for name in WORKLOADS if name in names or name.partition("-")[0] in names]


def check_installed(chosen: Collection[str]) -> None:
    for name in chosen:
        if name in PACKAGES and importlib.util.find_spec(PACKAGES[name]) is None:
            raise ValueError(f"the workload {name} needs {PACKAGES[name]}: install it, or choose benchmark.workloads")


def run(
    device: torch.device, chosen: Collection[str], shorten: int, repeats: int, with_hf: bool, tokenizer: Any = None
) -> Iterator[OverheadRow]:
    """The `chosen` workloads, with every length divided by `shorten`. Those that read text grow the `tokenizer`."""
    model = random_model(_MODEL, device)
    tokenizer = None if tokenizer is None else grown(tokenizer, model.config.vocab_size)
    for name in among(chosen):
        setting = Setting(model, tokenizer if name in READ_TEXT else None, shorten)
        yield _measure(name, WORKLOADS[name](setting), repeats, with_hf)


def _measure(name: str, comparison: Comparison, repeats: int, with_hf: bool) -> OverheadRow:
    task, device = comparison.task, comparison.task.model.device
    sides: list[SetUp[Any]] = [comparison.ours]
    if with_hf or not comparison.baseline_is_hf:
        sides.append(comparison.baseline)
    with ExitStack() as stack:
        ours, *others = time_calls(device, [stack.enter_context(set_up()) for set_up in sides], repeats)
    results, aside = ours.result.results, comparison.aside
    return OverheadRow(
        workload=name,
        description=task.workload.description,
        ours=ours,
        baseline_name=comparison.baseline_name,
        baseline=others[0] if others else None,
        aside=aside and (aside.name, timed(device, partial(aside.work, results)).seconds),
        check=_check(comparison, results),
        hf_seconds=_hf_seconds(comparison) if with_hf else None,
        work=_rows(results) / _rows(others[0].result.results) if comparison.for_each_row else 1.0,
    )


def _rows(results: Sequence[Result]) -> int:
    return sum(result.stats.rows for result in results)


def _check(comparison: Comparison, results: Sequence[Result]) -> OutputCheck:
    task = comparison.task
    if comparison.rescorer:
        check = check_outputs(task, results, comparison.rescorer(), _RESCORED)
    elif comparison.all_rows_finish:
        check = check_samples(task, results, _RESCORED)
    else:
        check = check_outputs(task, results, Rescorer(task.model), _RESCORED)
    holds = all(comparison.holds(result, output) for result in results for output in result.outputs)
    return check._replace(right=check.right and holds)


def _hf_seconds(comparison: Comparison) -> float | None:
    """HF is slow, so it is timed once. Its warm-up is a whole call, since cuDNN plans attention for each new length."""
    if comparison.hf is None:
        return None
    with comparison.hf(comparison.task) as call:
        return time_calls(comparison.task.model.device, [call], repeats=1)[0].seconds
