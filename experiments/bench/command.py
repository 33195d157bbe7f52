"""`experiment=benchmark`: the engine and its peers on the same weights and prompts. See docs/performance.md."""

import base64
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from decodelab import Strategy
from decodelab.engine.base import checks
from decodelab.engine.models.loading import load_model, load_tokenizer, resolve_device
from decodelab.experiments.bench import prefix_cache as reuse_bench
from decodelab.experiments.bench import processors as processor_bench
from decodelab.experiments.bench import report as benchmark_report
from decodelab.experiments.bench import scaling as scaling_bench
from decodelab.experiments.bench import speculation_round as round_bench
from decodelab.experiments.bench import startup as startup_bench
from decodelab.experiments.bench.end_to_end import race
from decodelab.experiments.bench.peers import PEERS
from decodelab.experiments.bench.workloads import (
    SIZES,
    WORKLOADS,
    Task,
    bytes_read,
    floor_seconds,
    prompts_for,
    random_model,
    random_stream,
)
from decodelab.experiments.config.errors import blaming_input, printable
from decodelab.experiments.config.settings import DataSettings, Invocation, ModelSettings, build_strategy
from decodelab.experiments.data.examples import read_examples
from decodelab.experiments.runs import environment
from decodelab.experiments.runs.folder import FolderTaken, RunFolder, holds_run, read_metrics, read_run
from decodelab.experiments.runs.identity import without_later_defaults
from decodelab.experiments.runs.timing import device_limits

# Workloads for a GPU that each have a table of their own.
_SPECIAL = {
    "processors": processor_bench,
    "reuse": reuse_bench,
    "round": round_bench,
    "scaling": scaling_bench,
    "startup": startup_bench,
}
_PLOT = "benchmark.png"

Tables = Sequence[Sequence[Mapping[str, str]]]


@dataclass(frozen=True)
class BenchmarkSettings:
    workloads: Sequence[str] | str | None
    sizes: Sequence[str] | str
    repeats: int
    peers: Sequence[str] | str | None
    strategy: Mapping[str, Any] | None
    saved: Sequence[str] | str | None

    def __post_init__(self) -> None:
        checks.known("workload", _names(self.workloads), [*WORKLOADS, *_SPECIAL])
        checks.known("size", _names(self.sizes), SIZES)
        checks.known("peer", _names(self.peers), PEERS)
        checks.integer("benchmark.repeats", self.repeats, 1)
        special = [name for name in _names(self.workloads) if name in _SPECIAL]
        if self.own_strategy and special:
            raise ValueError(f"the workload {special[0]} has no use for benchmark.strategy")

    @cached_property
    def own_strategy(self) -> Strategy | None:
        if self.strategy in (None, {"_target_": None}):
            return None
        if not isinstance(self.strategy, Mapping) or not self.strategy.get("_target_"):
            raise TypeError("benchmark.strategy needs a _target_, as in benchmark.strategy._target_=module.Name")
        try:
            return build_strategy(self.strategy)
        except (TypeError, ValueError) as error:
            raise ValueError(f"benchmark.strategy, which takes the keys of decoding: {error}") from error

    def special(self, device: torch.device) -> list[str]:
        names = [name for name in _names(self.workloads) if name in _SPECIAL]
        if names and device.type != "cuda":
            raise ValueError(f"the workload {names[0]} needs a GPU")
        return list(_SPECIAL) if not (self.workloads or self.own_strategy) and device.type == "cuda" else names

    def plan(self, device: torch.device) -> dict[str | None, list[str]]:
        """The workloads for each random or named model, and under None those for the configured one."""
        on_gpu = device.type == "cuda"
        names = _names(self.workloads) or [name for name, load in WORKLOADS.items() if bool(load.sizes) == on_gpu]
        plan: dict[str | None, list[str]] = {}
        for name in (name for name in names if name not in _SPECIAL):
            sizes = [size for size in _names(self.sizes) if size in WORKLOADS[name].sizes]
            if WORKLOADS[name].sizes and not on_gpu:
                raise ValueError(f"the workload {name} needs a GPU")
            if WORKLOADS[name].sizes and not sizes and self.workloads:
                raise ValueError(f"the workload {name} runs only on {', '.join(WORKLOADS[name].sizes)}")
            for size in sizes if WORKLOADS[name].sizes else [WORKLOADS[name].model]:
                plan.setdefault(size, []).append(name)
        return plan


def _names(value: object) -> list[str]:
    return [str(name) for name in value] if isinstance(value, list | tuple) else [] if value is None else [str(value)]


def run(invocation: Invocation) -> bool:
    """Returns whether every workload's outputs were right."""
    with blaming_input():
        settings, model = invocation.section("benchmark", BenchmarkSettings), invocation.section("model", ModelSettings)
        if settings.saved is not None:
            return _redraw(invocation, [Path(name).expanduser() for name in _names(settings.saved)])
        device = resolve_device(model.device)
        plan, special = settings.plan(device), settings.special(device)
        on_text = ["data", "model.dtype"] * bool(plan.keys() - SIZES.keys()) + ["model"] * (None in plan)
        invocation.reads_only(["benchmark", "model.device", *on_text])
        config = {key: invocation.config[key] for key in ("experiment", "benchmark", "model", "data")}
        folder = RunFolder(invocation.folder, without_later_defaults(config))
        folder.start()

    found: dict[str, list] = {name: [] for name in ("workloads", *_SPECIAL)}

    def keep(name: str, row: dict[str, Any]) -> None:
        found[name].append(row)
        folder.add(row)
        print(printable(" | ".join(_tables({name: [row]})[0][0].values())), file=sys.stderr, flush=True)

    for name in special:
        for row in _SPECIAL[name].measure(device):
            keep(name, row)
    for size, names in plan.items():
        for row in _measure_model(invocation, settings, size, names, device):
            keep("workloads", row)
    folder.write_outputs(found["workloads"])
    metrics: dict[str, Any] = {"experiment": "benchmark", "config": config, **environment.describe(device), **found}
    folder.write_metrics(metrics)  # before anything is drawn
    picture = _draw(folder.path, {metrics["hardware"]["device"]: found["workloads"]}) if found["workloads"] else None
    publish(folder, metrics, _tables(found), picture)
    return all(row["right"] for rows in found.values() for row in rows)


def publish(folder: RunFolder, metrics: Mapping[str, Any], tables: Tables, picture: bytes | None = None) -> None:
    """Finish the folder, and print the tables as Markdown."""
    folder.finish(metrics, "benchmark.html", tables=tables, picture=picture and base64.b64encode(picture).decode())
    _print(tables)
    print(f"on {metrics['hardware']['device']}; results in {folder.path}")


def _tables(found: Mapping[str, Any]) -> Tables:
    special = (list(map(module.cells, found.get(name, []))) for name, module in _SPECIAL.items())
    return [table for table in (benchmark_report.table(found.get("workloads", [])), *special) if table]


def _print(tables: Tables) -> None:
    for table in tables:
        for cells in (table[0], ["---"] * len(table[0]), *(line.values() for line in table)):
            print(printable(f"| {' | '.join(cells)} |"))
        print()


def _draw(folder: Path, by_device: Mapping[str, Sequence[Mapping[str, Any]]]) -> bytes:
    (folder / _PLOT).write_bytes(picture := benchmark_report.plot(by_device))
    return picture


def _redraw(invocation: Invocation, paths: Sequence[Path]) -> bool:
    """One plot of saved runs. A workload that several have on one device is taken, whole, from the last."""
    invocation.reads_only(["benchmark.saved"])
    if invocation.config["wandb"]["mode"] != "disabled":
        raise ValueError("benchmark.saved logs nothing to W&B; leave wandb.mode out")
    if holds_run(invocation.folder):
        raise FolderTaken(f"{invocation.folder} holds a run, whose plot stays as it is; choose another output_dir")
    latest: dict[str, dict[tuple, Any]] = {}
    for path in paths:
        metrics: Mapping[str, Any] = read_metrics(path) if path.is_file() else read_run(path).metrics
        if metrics.get("experiment") != "benchmark":
            raise ValueError(f"benchmark.saved: {path} is not a run of experiment=benchmark")
        for row in metrics["workloads"]:
            key = row["model"], row["workload"], row.get("strategy") or ""
            latest.setdefault(metrics["hardware"]["device"], {})[key] = row
    if not latest:
        raise ValueError("benchmark.saved names no run with a workload that has peers, such as G1 or C1")
    by_device = {device: [rows[key] for key in sorted(rows)] for device, rows in latest.items()}
    _draw(invocation.folder, by_device)
    for device, rows in by_device.items():
        print(printable(f"on {device}:"))
        _print([benchmark_report.table(rows)])
    print(f"the plot is {invocation.folder / _PLOT}")
    return True


def _measure_model(
    invocation: Invocation, settings: BenchmarkSettings, label: str | None, names: Sequence[str], device: torch.device
) -> Iterator[dict[str, Any]]:
    tokenizer: Any = None
    if label in SIZES:
        model = random_model(label, device)
        stream = random_stream(model)
    else:
        with blaming_input():
            given = invocation.section("model", ModelSettings)
            examples = read_examples(invocation.section("data", DataSettings))
            label, revision = (label, None) if label else (str(given.name), given.revision)
            model = load_model(label, given.dtype, device, revision, trust_remote_code=given.trust_remote_code)
            if (tokenizer := load_tokenizer(label, revision, trust_remote_code=given.trust_remote_code)) is None:
                raise ValueError(f"model.name: the folder {label} holds no tokenizer")
        stream = tokenizer("\n".join(str(one.text) for one in examples)[:100_000], verbose=False)["input_ids"]
    bandwidth, flops = device_limits(device, model.dtype)
    peers = None if settings.peers is None else list(dict.fromkeys(_names(settings.peers)))
    for name in names:
        workload = WORKLOADS[name]
        if workload.template:
            lines = list(itertools.islice(itertools.cycle(examples), len(workload.items)))
            prompts = tokenizer([workload.template.format(line.text) for line in lines], verbose=False)["input_ids"]
            task = Task(workload, model, prompts, tokenizer, [line.references for line in lines])
        else:
            task = Task(workload, model, prompts_for(workload, stream), tokenizer)
        row = race(task, settings.repeats, peers, settings.own_strategy)
        causal = not model.config.is_encoder_decoder
        # With more rows than one, the matmuls and the prefill count too, and the floor says more.
        one_row = causal and sum(item.strategy.bounds(item.new_tokens).rows for item in workload.items) == 1
        yield {
            "workload": name,
            "model": label,
            "dtype": str(model.dtype).removeprefix("torch."),
            "description": workload.description,
            **row,
            "floor_seconds": floor_seconds(workload, model, bandwidth, flops) if causal else None,
            "bandwidth_share": bytes_read(workload, model) / row["ours"]["seconds"] / bandwidth if one_row else None,
            "bytes_per_second": bandwidth,
            "flops_per_second": flops,
        }
