"""Logging finished runs to Weights & Biases. The folder comes first, so a failed upload loses nothing."""

import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from decodelab.experiments.config.errors import UsageError
from decodelab.experiments.runs.folder import read_metrics

_MODES = ("disabled", "offline", "online")
_FILES = ("report.html", "metrics.json", "outputs.jsonl", "scores.json", "scores.jsonl")
_PROVENANCE = ("versions", "commit", "hardware")
_TABLE_ROWS = 2000
_PLOTTED: Sequence[str] = ("tokens", "logprob")
_NOT_IN_TABLE = ("outputs", "record", "trace", "token_ids", "token_logprobs", "details", "differences")
# The job is over when it is logged, so the client's probes would measure nothing; and some call outside hosts.
_CLIENT = {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True, "console": "off"}


@dataclass(frozen=True)
class Tracker:
    """The config's `wandb` section. All that can be refused is refused here, before the job starts."""

    mode: str
    project: str
    entity: str | None
    group: str | None
    tags: Sequence[str]

    def __post_init__(self) -> None:
        if self.mode not in _MODES:
            raise ValueError(f"wandb.mode must be one of {', '.join(_MODES)}, not {self.mode!r}")
        if self.mode == "disabled":
            if "WANDB_SWEEP_PARAM_PATH" in os.environ:
                raise ValueError(
                    "a W&B agent runs this job and would get no result: add wandb.mode=online to its command"
                )
            return
        if not isinstance(self.tags, list | tuple):
            raise TypeError(f"wandb.tags must be a list, as in 'wandb.tags=[one,two]', not {self.tags!r}")
        wandb = _client()
        try:
            wandb.Settings(**self._names())
            if self.mode == "online" and not wandb.login(prompt=False):
                raise ValueError("wandb.mode=online needs an account: run `wandb login`, or use wandb.mode=offline")
        except wandb.Error as error:
            raise ValueError(f"wandb: {error}") from error

    def publish(self, folder: Path, sweep: Path | None, ok: bool) -> None:
        """One W&B run for the job that wrote `folder`. `sweep` is the folder of its multirun."""
        if self.mode == "disabled":
            return
        wandb, metrics = _client(), read_metrics(folder / "metrics.json")
        # Dotted keys are the command line's, and so a sweep file's too.
        config = _flat({**metrics["config"], **{key: metrics[key] for key in _PROVENANCE}}, ".")
        name = f"{sweep.name}-{folder.name}" if sweep else folder.name
        with self._run(folder, sweep, name, metrics["experiment"], config, ok) as run:
            with (folder / "outputs.jsonl").open(encoding="utf-8") as file:
                rows = list(itertools.islice(_rows(map(json.loads, file)), _TABLE_ROWS))
            logged = {**_numbers(metrics), "outputs": _table(rows)}
            for column in _PLOTTED:
                if values := [{column: row[column]} for row in rows if column in row]:
                    logged[f"plots/{column}"] = wandb.plot.histogram(_table(values), column, title=f"Outputs' {column}")
            run.log(logged)
            _attach(run, [folder / name for name in _FILES if (folder / name).exists()])

    def publish_sweep(self, sweep: Path, files: Sequence[Path]) -> None:
        """One more run in the multirun's group, with the tables and plots that compare its jobs."""
        if self.mode == "disabled" or not files:
            return
        import pandas

        with self._run(sweep, sweep, f"{sweep.name}-comparison", "comparison", {}, ok=True) as run:
            logged = {f"plots/{path.stem}": _client().Image(str(path)) for path in files if path.suffix == ".png"}
            for path in (path for path in files if path.suffix == ".csv"):
                frame = pandas.read_csv(path, keep_default_na=False, na_values=[""])
                logged[path.stem] = _client().Table(dataframe=frame, allow_mixed_types=True)
            run.log(logged)
            _attach(run, files)

    def _names(self) -> dict[str, Any]:
        """Hydra reads a name such as 2024 as a number."""
        names = {"project": self.project, "entity": self.entity, "run_group": self.group}
        return {"run_tags": tuple(map(str, self.tags))} | {k: str(v) for k, v in names.items() if v is not None}

    @contextmanager
    def _run(
        self, folder: Path, sweep: Path | None, name: str, kind: str, config: dict[str, Any], ok: bool
    ) -> Iterator[Any]:
        wandb, names = _client(), self._names()
        if agent_sweep := os.environ.get("WANDB_SWEEP_ID"):  # the agent says where its runs go, and W&B names them
            names = {"run_group": agent_sweep} | {k: v for k, v in names.items() if k not in ("project", "entity")}
        else:
            names["run_name"] = name
        if sweep:
            names.setdefault("run_group", f"{sweep.name}-{hashlib.sha256(bytes(sweep.resolve())).hexdigest()[:6]}")
        try:
            settings = wandb.Settings(mode=self.mode, quiet=True, **names, **_CLIENT)
            run = wandb.init(dir=folder, job_type=kind, config=config, settings=settings, reinit="create_new")
            status = 1
            try:
                yield run
                status = int(not ok)
            finally:
                run.finish(status)
        except (wandb.Error, OSError) as error:
            raise UsageError(f"logging to W&B failed; the results are in {folder}: {error}") from error


def _client() -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # it would reach the network even in offline mode
    try:
        # Without the client, `import wandb` would find the folder that `wandb agent` or a run leaves behind.
        import wandb.sdk
    except ImportError as error:
        raise ValueError("wandb.mode needs the W&B client: run pip install '.[wandb]' in the clone") from error
    return wandb


def _flat(values: Mapping[str, Any], separator: str) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}{separator}{name}": item for name, item in _flat(value, separator).items()}
        else:
            flat[key] = value
    return flat


def _numbers(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Each score stands under its bare name, which is how a sweep file names its goal."""
    rest = {
        key: value for key, value in metrics.items() if key not in ("config", "scores", "format_version", *_PROVENANCE)
    }
    numbers = {key: value for key, value in _flat(rest, "/").items() if isinstance(value, int | float)}
    for name, score in (metrics.get("scores") or {}).items():
        logged = {key: value for key, value in score.items() if value is not None and key not in ("unit", "meaning")}
        numbers |= {name if key == "value" else f"{name}_{key}": value for key, value in logged.items()}
    return numbers


def _rows(lines: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    """A row for each output, or for the line if it has none: a failed prompt, a parity case, a workload."""
    for line in lines:
        for output in line.get("outputs") or [{}]:
            tokens = {"tokens": len(output["token_ids"])} if output else {}
            cells = {**line, **{key: value for key, value in output.items() if key != "id"}, **tokens}
            yield _flat({key: value for key, value in cells.items() if key not in _NOT_IN_TABLE}, "/")


def _table(rows: Sequence[Mapping[str, Any]]) -> Any:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    data = [[_cell(row.get(name)) for name in columns] for row in rows]
    return _client().Table(columns=columns, data=data, allow_mixed_types=True)


def _cell(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value


def _attach(run: Any, files: Sequence[Path]) -> None:
    artifact = _client().Artifact(f"report-{run.id}", type="report")
    for path in files:
        artifact.add_file(str(path))
    run.log_artifact(artifact)
