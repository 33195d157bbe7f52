"""`experiment=benchmark`: the engine and its peers on the same weights and prompts. See docs/performance.md."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol, cast

import torch

from decodelab import Strategy
from decodelab.engine.base import checks
from decodelab.engine.models.loading import load_model, load_tokenizer, resolve_device
from decodelab.experiments.bench import (
    harness,
    long_outputs,
    overheads,
    prefix_cache,
    processors,
    scaling,
    startup,
    step_times,
)
from decodelab.experiments.bench.end_to_end import measure_workload, workload_row
from decodelab.experiments.config.errors import blaming_input, printable, say
from decodelab.experiments.config.settings import DataSettings, Invocation, ModelSettings, build_strategy, listed
from decodelab.experiments.data.examples import Example, read_examples
from decodelab.experiments.measuring import report
from decodelab.experiments.measuring.peers import PEERS
from decodelab.experiments.measuring.report import Cells, StoredRow
from decodelab.experiments.measuring.workloads import (
    HYBRID,
    SIZES,
    WORKLOADS,
    Task,
    check_growable,
    prompts_for,
    random_model,
    random_stream,
)
from decodelab.experiments.runs import environment
from decodelab.experiments.runs.folder import FolderTaken, RunFolder, holds_run, read_metrics, read_run
from decodelab.experiments.runs.identity import without_later_defaults
from decodelab.experiments.runs.timing import device_limits


class SpecialRow(Protocol):
    """A result of one of the workloads that have a table of their own."""

    @property
    def right(self) -> bool: ...

    def as_json(self) -> dict[str, object]: ...

    def cells(self) -> Cells: ...


_SPECIAL: dict[str, Callable[[torch.device], Iterable[SpecialRow]]] = {
    "processors": processors.run,
    "reuse": partial(prefix_cache.run, "1B"),
    "R3": partial(prefix_cache.run, HYBRID),
    "round": step_times.run_rounds,
    "scaling": scaling.run,
    "startup": startup.run,
}
_SHORTENABLE = [*long_outputs.WORKLOADS, *overheads.NAMES, *harness.WORKLOADS]
_OWN_TABLES = [*_SPECIAL, *step_times.FAMILIES, *_SHORTENABLE]
_TABLE_KEYS = [*_SPECIAL, "families", "long_outputs", "overheads", "harness"]
_RANDOM_MODELS = {size for workload in WORKLOADS.values() for size in workload.sizes}
_MOST_SHORTENED = 128  # leaves P0 one new token


@dataclass(frozen=True)
class BenchmarkSettings:
    workloads: Sequence[str] | str | None
    sizes: Sequence[str] | str
    repeats: int
    shorten: int
    peers: Sequence[str] | str | None
    strategy: Mapping[str, Any] | None
    saved: Sequence[str] | str | None

    def __post_init__(self) -> None:
        checks.known("workload", _names(self.workloads), [*WORKLOADS, *_OWN_TABLES])
        checks.known("size", _names(self.sizes), SIZES)
        checks.known("peer", _names(self.peers), PEERS)
        checks.integer("benchmark.repeats", self.repeats, 1)
        checks.integer("benchmark.shorten", self.shorten, 1, _MOST_SHORTENED)
        if self.shorten > 1 and not (self.workloads and set(_names(self.workloads)) <= set(_SHORTENABLE)):
            raise ValueError(f"benchmark.shorten needs benchmark.workloads from among {', '.join(_SHORTENABLE)}")
        special = [name for name in _names(self.workloads) if name in _OWN_TABLES]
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
        """The workloads to run that have tables of their own."""
        names = [name for name in _names(self.workloads) if name in _OWN_TABLES]
        if names and device.type != "cuda" and self.shorten == 1:
            raise ValueError(f"the workload {names[0]} needs a GPU")
        by_default = not self.workloads and not self.own_strategy
        return _OWN_TABLES if by_default and device.type == "cuda" else names

    def plan(self, device: torch.device) -> dict[str | None, list[str]]:
        """The workloads for each random or named model, and under None those for the configured one."""
        on_gpu = device.type == "cuda"
        names = _names(self.workloads) or [name for name, load in WORKLOADS.items() if bool(load.sizes) == on_gpu]
        plan: dict[str | None, list[str]] = {}
        for name in (name for name in names if name not in _OWN_TABLES):
            workload = WORKLOADS[name]
            sizes = [size for size in workload.sizes if size in _names(self.sizes) or size not in SIZES]
            if workload.sizes and not on_gpu:
                raise ValueError(f"the workload {name} needs a GPU")
            if workload.sizes and not sizes and self.workloads:
                raise ValueError(f"the workload {name} runs only on {', '.join(workload.sizes)}")
            for label in sizes if workload.sizes else [workload.model]:
                plan.setdefault(label, []).append(name)
        return plan


def _names(value: object) -> list[str]:
    return list(map(str, listed(value)))


def run(invocation: Invocation) -> bool:
    """Returns whether every workload's outputs were right."""
    with blaming_input():
        settings, model = invocation.section("benchmark", BenchmarkSettings), invocation.section("model", ModelSettings)
        if settings.saved is not None:
            return _redraw(invocation, [Path(name).expanduser() for name in _names(settings.saved)])
        device = resolve_device(model.device)
        plan, special = settings.plan(device), settings.special(device)
        keys_read = ["benchmark", "model.device"]
        if plan.keys() - _RANDOM_MODELS:  # a real model, on text
            keys_read += ["data", "model.dtype"]
        if None in plan:
            keys_read.append("model")
        if for_harness := bool(harness.WORKLOADS.keys() & special):
            keys_read.append("data")
        if reads_text := for_harness or bool(overheads.READ_TEXT.intersection(overheads.among(special))):
            keys_read += ["model.name", "model.revision", "model.trust_remote_code"]
        invocation.reads_only(keys_read)
        overheads.check_installed(overheads.among(special))
        tokenizer, examples = None, []
        if for_harness:
            harness.check_installed()
            examples = _text_examples(invocation)
        if reads_text:
            tokenizer = load_tokenizer(str(model.name), model.revision, trust_remote_code=model.trust_remote_code)
            check_growable(tokenizer)
        config = {key: invocation.config[key] for key in ("experiment", "benchmark", "model", "data")}
        folder = RunFolder(invocation.folder, without_later_defaults(config))
        folder.start()

    def keep(row: Mapping[str, object], cells: Cells) -> None:
        folder.add(row)
        say(" | ".join(cells.values()))

    special_rows: dict[str, list[SpecialRow]] = {name: [] for name in _TABLE_KEYS}
    for name, measured in _special_tables(settings, special, device, tokenizer, examples):
        for found in measured:
            special_rows[name].append(found)
            keep(found.as_json(), found.cells())
    workloads: list[StoredRow] = []
    for label, names in plan.items():
        for row in _measure_model(invocation, settings, label, names, device):
            workloads.append(row)
            keep(row, report.table([row])[0])

    folder.write_outputs(workloads)
    metrics: dict[str, Any] = {"experiment": "benchmark", "config": config, **environment.describe(device)}
    metrics["workloads"] = workloads
    tables = [report.table(workloads)]
    for name, rows in special_rows.items():
        metrics[name] = [row.as_json() for row in rows]
        tables.append([row.cells() for row in rows])
    folder.write_metrics(metrics)  # before anything is drawn
    picture = report.save_plot(folder.path, {metrics["hardware"]["device"]: workloads}) if workloads else None
    report.publish(folder, metrics, [table for table in tables if table], picture)
    special_right = all(row.right for rows in special_rows.values() for row in rows)
    return special_right and all(row["right"] for row in workloads)


def _special_tables(
    settings: BenchmarkSettings, names: Sequence[str], device: torch.device, tokenizer: Any, examples: Sequence[Example]
) -> Iterator[tuple[str, Iterable[SpecialRow]]]:
    """Each table's key in `metrics.json`, and its rows."""
    for name in names:
        if name in _SPECIAL:
            yield name, _SPECIAL[name](device)
    if chosen := step_times.FAMILIES.keys() & names:
        yield "families", step_times.run_families(device, chosen, settings.repeats)
    if chosen := long_outputs.WORKLOADS.keys() & names:
        yield "long_outputs", long_outputs.run(device, chosen, settings.shorten)
    with_hf = settings.peers is None or "hf" in _names(settings.peers)
    if overheads.among(names):
        yield "overheads", overheads.run(device, names, settings.shorten, settings.repeats, with_hf, tokenizer)
    if chosen := harness.WORKLOADS.keys() & names:
        yield "harness", harness.run(device, chosen, settings.shorten, settings.repeats, with_hf, tokenizer, examples)


def _text_examples(invocation: Invocation) -> list[Example]:
    (data := invocation.section("data", DataSettings)).refuse_media("benchmark")
    return read_examples(data)


def _redraw(invocation: Invocation, paths: Sequence[Path]) -> bool:
    """One plot of saved runs. A workload that several have on one device is taken, whole, from the last."""
    invocation.reads_only(["benchmark.saved"])
    if invocation.config["wandb"]["mode"] != "disabled":
        raise ValueError("benchmark.saved logs nothing to W&B; leave wandb.mode out")
    if holds_run(invocation.folder):
        raise FolderTaken(f"{invocation.folder} holds a run, whose plot stays as it is; choose another output_dir")
    latest: dict[str, dict[tuple[str, str, str], StoredRow]] = {}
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
    report.save_plot(invocation.folder, by_device)
    for device, rows in by_device.items():
        print(printable(f"on {device}:"))
        report.print_markdown(report.table(rows))
    print(f"the plot is {invocation.folder / report.PLOT}")
    return True


def _measure_model(
    invocation: Invocation, settings: BenchmarkSettings, label: str | None, names: Sequence[str], device: torch.device
) -> Iterator[StoredRow]:
    tokenizer: Any = None
    if label and label in _RANDOM_MODELS:
        model = random_model(label, device)
        stream = random_stream(model)
    else:
        with blaming_input():
            given = invocation.section("model", ModelSettings)
            examples = _text_examples(invocation)
            label, revision = (label, None) if label else (str(given.name), given.revision)
            loading = {"trust_remote_code": given.trust_remote_code, "quantization_config": given.quantization()}
            model = load_model(label, given.dtype, device, revision, **loading)
            if (tokenizer := load_tokenizer(label, revision, trust_remote_code=given.trust_remote_code)) is None:
                raise ValueError(f"model.name: the folder {label} holds no tokenizer")
        stream = tokenizer("\n".join(str(one.text) for one in examples)[:100_000], verbose=False)["input_ids"]
    limits = device_limits(device, model.dtype)
    peers = None if settings.peers is None else list(dict.fromkeys(_names(settings.peers)))
    for name in names:
        workload = WORKLOADS[name]
        if workload.template:
            lines = list(itertools.islice(itertools.cycle(examples), len(workload.requests)))
            prompts = tokenizer([workload.template.format(line.text) for line in lines], verbose=False)["input_ids"]
            task = Task(workload, model, prompts, tokenizer, [line.references for line in lines])
        else:
            task = Task(workload, model, prompts_for(workload, stream), tokenizer)
        measurement = measure_workload(task, settings.repeats, peers, settings.own_strategy)
        yield cast(StoredRow, workload_row(name, label, measurement, limits))
