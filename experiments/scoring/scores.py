"""Scoring one run, a line at a time. docs/comparisons.md describes the two files."""

import functools
import hashlib
import inspect
import json
import math
import os
import pickle
import re
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from hydra.utils import get_object

import decodelab
from decodelab.engine.base import checks
from decodelab.experiments import metrics
from decodelab.experiments.config.errors import UsageError
from decodelab.experiments.metrics import Item, Metric, Seconds
from decodelab.experiments.runs.folder import EARLIER, holds_run, replace_file
from decodelab.experiments.scoring import bootstrap, units
from decodelab.experiments.scoring.bootstrap import Estimate

FORMAT_VERSION = 2
SCORES, PROMPT_SCORES = "scores.json", "scores.jsonl"
_DESCRIPTION = ("unit", "meaning", "definition")
_FIELDS = ("id", "prompt", "outputs", "references", "record")

# A metric's name becomes a column, beside these and its own NAME_low, NAME_high and NAME_sd.
_RESERVED = re.compile(
    r"id|prompt|references|error|index|text|score|output_logprob|finish_reason|folder|strategy|width|seeds?|prompts|failed|repeat"
    r"|data|.*_(low|high|sd)"
)


class Scorer:
    """The metrics of a config's `metrics` section, in which null turns one off. It scores one run."""

    def __init__(self, section: object) -> None:
        if not isinstance(section, Mapping):
            raise TypeError(f"metrics is a group of keys, as in metrics=translation, not {section!r}")
        self._section = {name: spec for name, spec in section.items() if spec is not None}
        self._tallies = [_Tally(name, _metric(name, spec)) for name, spec in self._section.items()]

    @property
    def timed(self) -> bool:
        return any(isinstance(tally.metric, Seconds) for tally in self._tallies)

    def check(self, references: Sequence[Sequence[str]]) -> None:
        """Refuses, before any work, a run with these references for each prompt that could not be scored."""
        if not any(references) and (names := [tally.name for tally in self._tallies if tally.metric.needs_references]):
            raise ValueError(f"there are no references for {', '.join(names)}; name them with data.references")
        self._prepare(lambda: references)

    def save(
        self, folder: Path, run: Mapping[str, Any], lines: Iterable[Mapping[str, Any]], source: Path | None = None
    ) -> dict[str, dict[str, Any]]:
        """Writes the scores into `folder`, and returns them without their replicates. `run` is the run's
        metrics.json, and `source` its folder, if that is another.
        """
        failed: list[bool] = []
        data = hashlib.sha256()  # two runs can be paired if this is equal

        def scored() -> Iterator[str]:
            for line in self._prepared(lines, folder):
                failed.append(not line["outputs"])
                data.update(json.dumps([line["prompt"], line["references"]]).encode())
                item = Item(**line, run=run)
                yield json.dumps({"id": item.id, **{tally.name: tally.add(item) for tally in self._tallies}}) + "\n"

        replace_file(folder / PROMPT_SCORES, scored())
        scores = {tally.name: tally.entry(replicates) for tally, replicates in self._resample(len(failed))}
        saved = {
            "format_version": FORMAT_VERSION,
            "run": os.path.relpath((source or folder).resolve(), folder.resolve()),
            "config": {**run["config"], "metrics": self._section},
            **{key: run.get(key) for key in ("fingerprint", "versions", "commit", "hardware")},
            "scored_by": decodelab.__version__,
            "data": data.hexdigest(),
            "prompts": len(failed),
            "failed": sum(failed),
            "scores": scores,
        }
        replace_file(folder / SCORES, [json.dumps(saved), "\n"])
        brief = ("value", "low", "high", "prompts", "signature", "unit", "meaning")
        return {name: {key: score[key] for key in brief} for name, score in scores.items()}

    def _prepared(self, lines: Iterable[Mapping[str, Any]], folder: Path) -> Iterator[dict[str, Any]]:
        """The lines, once the metrics have seen all references. They wait on disk, as a run may not fit in memory."""
        with tempfile.TemporaryFile(dir=folder) as file:
            count = 0
            for line in lines:
                pickle.dump({key: line[key] for key in _FIELDS} | {"stats": line["stats"] or {}}, file)
                count += 1

            def again() -> Iterator[dict[str, Any]]:
                file.seek(0)
                yield from (pickle.load(file) for _ in range(count))

            self._prepare(lambda: (line["references"] for line in again()))
            yield from again()

    def _prepare(self, references: Callable[[], Iterable[Sequence[str]]]) -> None:
        for tally in self._tallies:
            try:
                tally.metric.prepare(text for texts in references() for text in texts)
            except ValueError as error:
                raise UsageError(f"metrics.{tally.name}: {_keyed(error, tally.name)}") from error

    def _resample(self, prompts: int) -> Iterable[tuple["_Tally", list[float]]]:
        replicates: dict[_Tally, list[float]] = {tally: [] for tally in self._tallies}
        varying = [tally for tally in self._tallies if tally.has_interval]
        for draws in bootstrap.resamples(prompts) if varying else ():
            for tally in varying:
                replicates[tally] += tally.values(draws)
        return replicates.items()


class _Tally:
    """One metric's statistics, packed as machine numbers."""

    def __init__(self, name: str, metric: Metric) -> None:
        self.name, self.metric = name, metric
        self._seen = 0
        self._positions, self._numbers = array("q"), array("d")

    @property
    def has_interval(self) -> bool:
        return len(self._positions) >= bootstrap.FEWEST_PROMPTS and not isinstance(self.metric, Seconds)

    def add(self, item: Item) -> float | None:
        """Returns the prompt's own score."""
        self._seen += 1
        if not (item.references if self.metric.needs_references else item.outputs):
            return None
        with self._blamed(f"on prompt {item.id}"):
            if (given := self.metric.statistics(item)) is None:
                return None
            numbers = _numbers(given)
            if len(numbers) * len(self._positions) != len(self._numbers):
                raise ValueError(f"it gave {len(numbers)} numbers, and another count for the prompts before")
            self._positions.append(self._seen - 1)
            self._numbers.extend(numbers)
            return _or_none(self._value(numbers, 1))

    def values(self, draws: np.ndarray) -> list[float]:
        """The score of each resample in `draws` [resamples, prompts]."""
        if len(self._positions) < self._seen:
            draws = draws[:, np.frombuffer(self._positions, np.int64)]
        totals = draws @ np.frombuffer(self._numbers).reshape(len(self._positions), -1)
        with self._blamed("on the totals"):
            return [self._value(row, int(n)) for row, n in zip(totals.tolist(), draws.sum(1), strict=True)]

    def entry(self, replicates: Sequence[float]) -> dict[str, Any]:
        value = self.values(np.ones((1, self._seen)))[0] if self._positions else math.nan
        low, high = Estimate(value, np.array(replicates)).interval
        return {
            "value": _or_none(value),
            "low": _or_none(low),
            "high": _or_none(high),
            "prompts": len(self._positions),
            "signature": self.metric.signature() if self._positions else None,
            **{key: getattr(self.metric, key) for key in ("kind", *_DESCRIPTION)},
            "replicates": [_or_none(replicate) for replicate in replicates],
        }

    def _value(self, totals: Sequence[float], prompts: int) -> float:
        try:
            return float(self.metric.value(totals, prompts)) if prompts else math.nan
        except ZeroDivisionError:  # a ratio that these prompts do not define
            return math.nan

    @contextmanager
    def _blamed(self, where: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise UsageError(
                f"metrics.{self.name} failed {where}: {error!r}. The outputs are saved, and need no decoding again"
            ) from error


class _Mean(Metric):
    """A user's plain function of an item."""

    def __init__(self, function: Callable[[Item], float | None]) -> None:
        self._function = function
        described = getattr(function, "func", function)  # a config's function comes as a partial
        vars(self).update({key: getattr(described, key) for key in _DESCRIPTION if hasattr(described, key)})

    def statistics(self, item: Item) -> float | None:
        if (value := self._function(item)) is not None and np.ndim(value):
            raise TypeError(f"it must return one number or None, not {value!r}")
        return value


def _metric(name: str, spec: object) -> Metric:
    if not str(name).isidentifier() or _RESERVED.fullmatch(name):
        raise ValueError(f"metrics.{name}: choose another name; this one cannot be a column of the tables")
    if not isinstance(spec, Mapping) or "_target_" not in spec:
        raise ValueError(f"metrics.{name} needs a _target_, as in +metrics.{name}._target_=my_module.my_function")
    try:
        made = _build(spec)
    except Exception as error:  # whatever a user's module or constructor raises
        cause = error.__cause__ if isinstance(error, ImportError) and error.__cause__ else error
        raise ValueError(f"metrics.{name} ({spec['_target_']}): {_keyed(cause, name)}") from error
    if not isinstance(made, Metric) and not callable(made):
        raise TypeError(f"metrics.{name}._target_ must name a function or a Metric, not {spec['_target_']}")
    metric = made if isinstance(made, Metric) else _Mean(made)
    checks.integer(f"the definition of metrics.{name}", metric.definition, 1)
    if not isinstance(metric.unit, str) or not isinstance(metric.meaning, str):
        raise TypeError(f"the unit and the meaning of metrics.{name} must be text")
    return metric


def _keyed(error: BaseException, name: str) -> str:
    """A metric does not know its name in the config, and writes KEY for it."""
    return str(error).replace("set KEY.", f"set metrics.{name}.")


def _build(spec: Any) -> Any:
    """Like Hydra's `instantiate`, but a function is not called: it keeps its arguments, and awaits its first."""
    if not isinstance(spec, Mapping) or "_target_" not in spec:
        return spec
    target = get_object(spec["_target_"])
    arguments = {key: _build(value) for key, value in spec.items() if key not in ("_target_", "_partial_")}
    if isinstance(target, type):
        return target(**arguments)
    inspect.signature(target).bind(None, **arguments)
    return functools.partial(target, **arguments)


def _numbers(given: Any) -> list[float]:
    several = given if isinstance(given, tuple) or np.ndim(given) else [given]
    if isinstance(given, str) or not all(map(math.isfinite, several)):
        raise ValueError(f"it must give finite numbers, or None to leave the prompt out, not {given!r}")
    return [float(number) for number in several]


def _or_none(number: float) -> float | None:
    """JSON has no NaN."""
    return number if math.isfinite(number) else None


@dataclass(frozen=True)
class Scored:
    """A folder's scores.json."""

    folder: Path
    saved: Mapping[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "Scored":
        path = folder / SCORES
        try:
            saved = json.loads(path.read_text(encoding="utf-8"))
            version = saved["format_version"]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} was not written by decodelab") from error
        if version not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"{path} has format {version}, and this decodelab reads up to {FORMAT_VERSION}; upgrade it"
            )
        return cls(folder, _from_format_1(saved) if version == 1 else saved)

    def estimate(self, name: str) -> Estimate:
        score = self.saved["scores"].get(name)
        if score is None or score["value"] is None:
            return Estimate()
        if not score["replicates"]:
            return Estimate(score["value"])
        return Estimate(score["value"], np.array(score["replicates"], dtype=float))


def _from_format_1(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Release 0.1.0 wrote it, with every metric's first definition."""
    scores = {name: {**score, "definition": 1} for name, score in with_units(saved).items()}
    return {**saved, "scored_by": "0.1.0", "scores": scores}


def with_units(saved: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The scores of a scores.json or a metrics.json. Release 0.1.0 stored no units, so its classes are asked."""
    scores = {}
    for name, score in saved.get("scores", {}).items():
        target = "" if "unit" in score else saved["config"]["metrics"][name]["_target_"]
        shipped = getattr(metrics, target.removeprefix(f"{metrics.__name__}."), Metric)
        scores[name] = {"unit": shipped.unit, "meaning": shipped.meaning, **score}
    return scores


def find_scored(paths: Iterable[str | os.PathLike[str]]) -> list[Scored]:
    """Each path is a scored run's folder, or a sweep's."""
    found: dict[Path, Scored] = {}
    for path in map(Path, paths):
        if not path.is_dir():
            raise FileNotFoundError(f"{path} is not a folder")
        folders = list(_scored_folders(path))
        if not folders:
            raise ValueError(f"{path} holds no scores; if it holds a run, experiment=score runs={path} makes them")
        found |= {folder.resolve(): Scored.read(folder) for folder in folders}
    if not found:
        raise ValueError("name the folder of at least one run or sweep")
    return list(found.values())


def _scored_folders(path: Path) -> Iterator[Path]:
    if (path / SCORES).exists():
        yield path
        return
    for inner in sorted(filter(Path.is_dir, path.iterdir()), key=lambda one: (len(one.name), one.name)):  # 2 before 10
        if not (inner.name == EARLIER and holds_run(path)):
            yield from _scored_folders(inner)


def facts(scores: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """A line for each score that `Scorer.save` returned."""
    most = max((score["prompts"] for score in scores.values()), default=0)
    return {
        name: units.spell(score["value"], score["low"], score["high"], score["unit"])
        + (f" on {score['prompts']:,} of {most:,} prompts" if score["prompts"] < most else "")
        if score["prompts"]
        else "applies to no prompt"
        for name, score in scores.items()
    }
