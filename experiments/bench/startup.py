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
from functools import partial
from typing import Any

import torch

from decodelab import Engine
from decodelab.experiments.bench import end_to_end
from decodelab.experiments.bench.workloads import (
    WORKLOADS,
    Task,
    Workload,
    prompts_for,
    ragged,
    random_model,
    random_stream,
)
from decodelab.experiments.hf.reference import Rescorer
from decodelab.experiments.runs.timing import timed


def measure(device: torch.device) -> list[dict[str, Any]]:
    others = dataclasses.replace(WORKLOADS["G7"], items=ragged(8))
    cases = {"G2": [WORKLOADS["G2"]], "G7": [WORKLOADS["G7"], others]}
    return [{"model": "1B", **row} for row in in_new_processes(partial(random_model, "1B", device), cases)]


def in_new_processes(
    make_model: Callable[[], Any], cases: Mapping[str, Sequence[Workload]]
) -> Iterator[dict[str, Any]]:
    """The processes do their imports while this one warms the disk caches. Then they have the device in turn."""
    command, path = [sys.executable, "-m", __name__], {"PYTHONPATH": os.pathsep.join(sys.path)}
    with ExitStack() as stack:
        children = []
        for _ in cases:
            child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | path)
            children.append(stack.enter_context(child))
            stack.callback(child.kill)
        model = make_model()
        for workloads in cases.values():
            with end_to_end.ours(_task(workloads[0], model)) as call:
                call()
        del model, call
        torch.cuda.empty_cache()
        for child, (name, workloads) in zip(children, cases.items(), strict=True):
            printed, _ = child.communicate(pickle.dumps((make_model, workloads)))
            failed = {"error": f"its process ended with status {child.returncode}", "right": False}
            yield {"workload": name, **(failed if child.returncode else json.loads(printed.splitlines()[-1]))}


def calls(model: Any, workload: Workload, others: Workload | None = None) -> dict[str, Any]:
    """The first call, with the making of its engine; warm ones; and then one on `others`, of other lengths."""
    task, device = _task(workload, model), model.device
    with _compiled() as kernels:
        making, engine = timed(device, partial(Engine, model))
        call = end_to_end.caller(engine, task)
        first, (results, stats) = timed(device, call)
        row: dict[str, Any] = {"first_seconds": making + first, "graphs": stats.graphs, "kernels": len(kernels)}
        row["warm_seconds"] = min(timed(device, call)[0] for _ in range(2))
        if others:
            kernels.clear()
            task = _task(others, model)
            seconds, (results, stats) = timed(device, end_to_end.caller(engine, task))
            row["second_batch"] = {"seconds": seconds, "graphs": stats.graphs, "compiled": list(kernels)}
    return row | end_to_end.verdict(task, results, Rescorer(model), 1)


def _task(workload: Workload, model: Any) -> Task:
    return Task(workload, model, prompts_for(workload, random_stream(model)))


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


def cells(row: Mapping[str, Any]) -> dict[str, str]:
    ran, second = "first_seconds" in row, row.get("second_batch")
    return {
        "A new process": f"{row['workload']} on {row['model']}",
        "First call, s": f"{row['first_seconds']:.2f}" if ran else "-",
        "Warm call, s": f"{row['warm_seconds']:.2f}" if ran else "-",
        "More, s": f"{row['first_seconds'] - row['warm_seconds']:.2f}" if ran else "-",
        "Kernels loaded": str(row.get("kernels", "-")),
        "Graphs": str(row.get("graphs", "-")),
        "Other lengths: kernels compiled": str(len(second["compiled"])) if second else "-",
        "Other lengths: graphs in all": str(second["graphs"]) if second else "-",
        "Outputs": "right" if row["right"] else row["error"] or "WRONG",
    }


if __name__ == "__main__":
    make, job = pickle.load(sys.stdin.buffer)
    print(json.dumps(calls(make(), *job)))
