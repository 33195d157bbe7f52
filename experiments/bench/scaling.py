"""The benchmark's workload `scaling`: time and memory at ten times each dimension of a search, and at a huge width."""

import dataclasses
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from decodelab import BeamHF
from decodelab.experiments.bench import end_to_end
from decodelab.experiments.bench.workloads import Task, prompts_for, random_model, random_stream, uniform
from decodelab.experiments.hf.reference import Rescorer
from decodelab.experiments.runs.timing import time_calls


class Search(NamedTuple):
    width: int
    requests: int
    prompt_length: int
    output_length: int


_BASE, _WIDE = Search(8, 8, 512, 32), Search(1024, 1, 2048, 32)
_FACTOR, _REPEATS = 10, 3


def measure(device: torch.device) -> list[dict[str, Any]]:
    return [{"model": "1B", **row} for row in grow(random_model("1B", device), _BASE, _WIDE)]


def grow(model: Any, base: Search, wide: Search) -> Iterator[dict[str, Any]]:
    rescore, stream = Rescorer(model), random_stream(model)

    def row(case: str, search: Search) -> dict[str, Any]:
        workload = uniform(f"beam {search.width}", BeamHF(search.width), *search[1:])
        task, named = Task(workload, model, prompts_for(workload, stream)), {"description": workload.description}
        try:
            timing, (results, _) = time_calls(model.device, partial(end_to_end.ours, task), _REPEATS, memory=True)
        except torch.OutOfMemoryError as error:
            return {"case": case, **named, "error": end_to_end.describe(error), "right": False}
        return {"case": case, **named, **dataclasses.asdict(timing), **end_to_end.verdict(task, results, rescore, 1)}

    yield (first := row("base", base))
    for name, value in base._asdict().items():
        grown = row(f"{_FACTOR} x {name.replace('_', ' ')}", base._replace(**{name: _FACTOR * value}))
        if "seconds" in first and "seconds" in grown:
            grown["time_ratio"] = grown["seconds"] / first["seconds"]
            grown["memory_ratio"] = grown["peak_gib"] / first["peak_gib"]
        yield grown
    yield row("wide", wide)


def cells(row: Mapping[str, Any]) -> dict[str, str]:
    def shown(key: str, form: str) -> str:
        return form.format(row[key]) if key in row else "-"

    return {
        f"Scaling on {row['model']}": f"{row['case']}: {row['description']}",
        "Ours, s": shown("seconds", "{:.3f}"),
        "Time, of the base's": shown("time_ratio", "{:.1f}x"),
        "Peak GiB": shown("peak_gib", "{:.2f}"),
        "Memory, of the base's": shown("memory_ratio", "{:.1f}x"),
        "Outputs": "right" if row["right"] else row["error"] or "WRONG",
    }
