"""Logging runs to Weights & Biases. The folder comes first, so a failed upload stops no job and loses nothing."""

import hashlib
import itertools
import json
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from decodelab.experiments.config.errors import UsageError, needs_extra
from decodelab.experiments.runs.folder import METRICS, OUTPUTS, PROMPT_SCORES, REPORT, SCORES, read_metrics
from decodelab.experiments.runs.formats import Provenance, flattened

_MODES = ("disabled", "offline", "online")
_FILES = (REPORT, METRICS, OUTPUTS, SCORES, PROMPT_SCORES)
_PROVENANCE = tuple(Provenance.__annotations__)
_TABLE_ROWS = 2000
_PLOTTED: Sequence[str] = ("tokens", "logprob")
_NOT_IN_TABLE = ("outputs", "record", "trace", "token_ids", "token_logprobs", "details", "differences")
_PROGRESS_EVERY = 10.0  # seconds
# Some of the client's probes call outside hosts.
_CLIENT = {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True, "console": "off"}


class NotLogged(UsageError):
    """The job's folder is whole; only W&B does not have it."""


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

    def job(self, folder: Path, sweep: Path | None, config: Mapping[str, Any]) -> "JobLog":
        """The W&B run of the job that writes `folder`. `sweep` is the folder of its multirun."""
        name, kind = f"{sweep.name}-{folder.name}" if sweep else folder.name, config["experiment"]["name"]
        return JobLog(
            folder, None if self.mode == "disabled" else partial(self._start, folder, sweep, name, kind), config
        )

    def publish_sweep(self, sweep: Path, files: Sequence[Path]) -> None:
        """One more run in the multirun's group, with the tables and plots that compare its jobs."""
        if self.mode == "disabled" or not files:
            return
        import pandas

        start = partial(self._start, sweep, sweep, f"{sweep.name}-comparison", "comparison")
        with JobLog(sweep, start, {}) as log, log.concluding(ok=True) as run:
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

    def _start(self, folder: Path, sweep: Path | None, name: str, kind: str, config: dict[str, Any]) -> Any:
        wandb, names = _client(), self._names()
        if agent_sweep := os.environ.get("WANDB_SWEEP_ID"):  # the agent says where its runs go, and W&B names them
            names = {"run_group": agent_sweep} | {k: v for k, v in names.items() if k not in ("project", "entity")}
        else:
            names["run_name"] = name
        if sweep:
            names.setdefault("run_group", f"{sweep.name}-{hashlib.sha256(bytes(sweep.resolve())).hexdigest()[:6]}")
        settings = wandb.Settings(mode=self.mode, quiet=True, **names, **_CLIENT)
        return wandb.init(dir=folder, job_type=kind, config=config, settings=settings, reinit="create_new")


class JobLog:
    """Its W&B run starts with the first thing that is logged, so a job that is refused leaves none.

    The run ends with the `with` block, as failed unless it has been concluded.
    """

    def __init__(self, folder: Path, start: Callable[[dict[str, Any]], Any] | None, config: Mapping[str, Any]) -> None:
        self._folder, self._start, self._config = folder, start, config
        self._run: Any = None
        self._due, self._status = 0.0, 1
        self._unsent: Mapping[str, float] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self._run is not None:
            with suppress(NotLogged) if failure else nullcontext(), self._blamed():  # the job's own error comes first
                self._send_progress()
                self._run.finish(self._status)

    def progress(self, row: Mapping[str, float]) -> None:
        if self._start is None:
            return
        self._unsent = row
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _PROGRESS_EVERY
            try:
                self._run = self._run or self._start(flattened(self._config))
                self._send_progress()
            except (_client().Error, OSError):
                self._due = math.inf  # `publish` will try again, and say why it fails

    def publish(self, ok: bool) -> None:
        """The job's folder is whole."""
        if self._start is None:
            return
        wandb, folder = _client(), self._folder
        metrics = read_metrics(folder / METRICS)
        self._config = {**metrics["config"], **{key: metrics[key] for key in _PROVENANCE}}
        with self.concluding(ok) as run:
            with (folder / OUTPUTS).open(encoding="utf-8") as file:
                rows = list(itertools.islice(_rows(map(json.loads, file)), _TABLE_ROWS))
            logged = {**_numbers(metrics), "outputs": _table(rows)}
            for column in _PLOTTED:
                if values := [{column: row[column]} for row in rows if column in row]:
                    logged[f"plots/{column}"] = wandb.plot.histogram(_table(values), column, title=f"Outputs' {column}")
            run.log(logged)
            _attach(run, [folder / name for name in _FILES if (folder / name).exists()])

    def end_shard(self, ok: bool) -> None:
        """Its results are logged with the merged run."""
        self._status = int(not ok)

    @contextmanager
    def concluding(self, ok: bool) -> Iterator[Any]:
        """Gives the run, for the last things to log."""
        assert self._start is not None
        config = flattened(self._config)  # dotted keys are the command line's, and so a sweep file's too
        with self._blamed():
            if self._run is None:
                self._run = self._start(config)
            else:
                self._send_progress()
                self._run.config.update(config, allow_val_change=True)
            yield self._run
        self._status = int(not ok)

    def _send_progress(self) -> None:
        if row := self._unsent:
            self._unsent = {}
            self._run.log({f"progress/{name}": value for name, value in row.items()})

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except (_client().Error, OSError) as error:
            raise NotLogged(f"logging to W&B failed; the results are in {self._folder}: {error}") from error


def _client() -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # it would reach the network even in offline mode
    try:
        # Without the client, `import wandb` would find the folder that `wandb agent` or a run leaves behind.
        import wandb.sdk
    except ImportError as error:
        raise ValueError(needs_extra("wandb.mode", "wandb")) from error
    return wandb


def _numbers(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Each score stands under its bare name, which is how a sweep file names its goal."""
    rest = {
        key: value for key, value in metrics.items() if key not in ("config", "scores", "format_version", *_PROVENANCE)
    }
    numbers = {key: value for key, value in flattened(rest, "/").items() if isinstance(value, int | float)}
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
            yield flattened({key: value for key, value in cells.items() if key not in _NOT_IN_TABLE}, "/")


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
