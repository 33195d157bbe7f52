"""The benchmark's workload `startup`: a new process's first call, and what a second ragged batch compiles.

Run as a program, this is that new process: it reads a pickled job, and prints its row.
"""

import dataclasses
import importlib.util
import json
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from decodelab import Engine
from decodelab.experiments.bench.end_to_end import check_outputs, engine_call, set_up_engine
from decodelab.experiments.hf.reference import Rescorer
from decodelab.experiments.measuring.report import Cells, number_cell, outputs_cell
from decodelab.experiments.measuring.workloads import WORKLOADS, Workload, ragged, random_model, random_task
from decodelab.experiments.runs.timing import time_calls, timed


@dataclass(frozen=True)
class SecondBatch:
    seconds: float
    graphs: int  # in all
    compiled: list[str]  # the kernels' names


@dataclass(frozen=True, kw_only=True)
class StartupRow:
    """A process that died has no figures."""

    model: str
    workload: str
    first_seconds: float | None = None
    graphs: int | None = None
    kernels: int | None = None
    warm_seconds: float | None = None
    second_batch: SecondBatch | None = None
    error: str | None
    error_over_tolerance: float | None = None
    right: bool

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "StartupRow":
        second = SecondBatch(**stored["second_batch"]) if "second_batch" in stored else None
        return dataclasses.replace(cls(**stored), second_batch=second)

    def as_json(self) -> dict[str, object]:
        if self.first_seconds is None:
            return {"model": self.model, "workload": self.workload, "error": self.error, "right": self.right}
        stored = dataclasses.asdict(self)
        if not self.second_batch:
            del stored["second_batch"]
        return stored

    def cells(self) -> Cells:
        first, warm, second = self.first_seconds, self.warm_seconds, self.second_batch
        return {
            "A new process": f"{self.workload} on {self.model}",
            "First call, s": number_cell(first, "{:.2f}"),
            "Warm call, s": number_cell(warm, "{:.2f}"),
            "More, s": number_cell(None if first is None or warm is None else first - warm, "{:.2f}"),
            "Kernels loaded": number_cell(self.kernels),
            "Graphs": number_cell(self.graphs),
            "Other lengths: kernels compiled": number_cell(len(second.compiled) if second else None),
            "Other lengths: graphs in all": number_cell(second.graphs if second else None),
            "Outputs": outputs_cell(self.right, self.error),
        }


@dataclass(frozen=True)
class StartupCase:
    name: str
    workload: Workload
    other_lengths: Workload | None = None  # for a second batch


def run(device: torch.device) -> list[StartupRow]:
    other_lengths = dataclasses.replace(WORKLOADS["G7"], requests=ragged(8))
    cases = [StartupCase("G2", WORKLOADS["G2"]), StartupCase("G7", WORKLOADS["G7"], other_lengths)]
    return list(in_new_processes("1B", partial(random_model, "1B", device), cases))


def in_new_processes(label: str, make_model: Callable[[], Any], cases: Sequence[StartupCase]) -> Iterator[StartupRow]:
    """The processes do their imports while this one warms the disk caches. Then they have the device in turn."""
    command, path = [sys.executable, "-m", __name__], {"PYTHONPATH": os.pathsep.join(sys.path)}
    with ExitStack() as stack:
        children = []
        for _ in cases:
            child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | path)
            children.append(stack.enter_context(child))
            stack.callback(child.kill)
        model = make_model()
        for case in cases:
            with set_up_engine(random_task(case.workload, model)) as call:
                call()
        del model, call
        torch.cuda.empty_cache()
        for child, case in zip(children, cases, strict=True):
            printed, _ = child.communicate(pickle.dumps((label, make_model, case)))
            if child.returncode:
                error = f"its process ended with status {child.returncode}"
                yield StartupRow(model=label, workload=case.name, error=error, right=False)
            else:
                yield StartupRow.from_json(json.loads(printed.splitlines()[-1]))


def measure_startup(label: str, model: Any, case: StartupCase) -> StartupRow:
    """The first call, with the making of its engine; warm ones; and then one on other lengths."""
    task, device, second_batch = random_task(case.workload, model), model.device, None
    with _compiled() as kernels:
        making = timed(device, partial(Engine, model))
        call = engine_call(making.result, task)
        first = latest = timed(device, call)
        graphs, loaded = first.result.stats.graphs, len(kernels)
        (warm,) = time_calls(device, [call], 2, warm_up=False)
        if case.other_lengths:
            kernels.clear()
            task = random_task(case.other_lengths, model)
            latest = timed(device, engine_call(making.result, task))
            second_batch = SecondBatch(latest.seconds, latest.result.stats.graphs, list(kernels))
    return StartupRow(
        model=label,
        workload=case.name,
        first_seconds=making.seconds + first.seconds,
        graphs=graphs,
        kernels=loaded,
        warm_seconds=min(warm.warm_seconds),
        second_batch=second_batch,
        **check_outputs(task, latest.result.results, Rescorer(model), 1)._asdict(),
    )


@contextmanager
def _compiled() -> Iterator[list[str]]:
    """The names of the kernels that Triton compiles meanwhile, or loads from its disk cache."""
    names: list[str] = []
    if importlib.util.find_spec("triton") is None:
        yield names
        return
    from triton import knobs

    before = knobs.runtime.jit_post_compile_hook
    knobs.runtime.jit_post_compile_hook = lambda *, fn, **_: names.append(fn.name)
    try:
        yield names
    finally:
        knobs.runtime.jit_post_compile_hook = before


def _main() -> None:
    label, make_model, case = pickle.load(sys.stdin.buffer)
    print(json.dumps(measure_startup(label, make_model(), case).as_json()))


if __name__ == "__main__":
    _main()
