"""A run's stored scores: finding and reading them. docs/reference/run-folders.md describes the two files."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from decodelab.experiments import metrics
from decodelab.experiments.metrics import Metric
from decodelab.experiments.runs.folder import EARLIER, SCORES, by_number, holds_run, read_versioned
from decodelab.experiments.runs.formats import Provenance, ScoreEntry
from decodelab.experiments.scoring import units
from decodelab.experiments.scoring.bootstrap import Estimate

FORMAT_VERSION = 2


@dataclass(frozen=True, kw_only=True)
class Score:
    """One metric over a whole run. The fields are those of its entry in scores.json."""

    value: float | None
    low: float | None
    high: float | None
    prompts: int
    """Those that the metric applies to."""
    signature: str | None
    kind: str
    unit: str
    meaning: str
    definition: int = 1  # format 1 stored none
    replicates: list[float | None]

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "Score":
        return cls(**{field.name: stored[field.name] for field in fields(cls) if field.name in stored})

    def entry(self) -> ScoreEntry:
        """What metrics.json keeps of it."""
        return ScoreEntry(
            value=self.value,
            low=self.low,
            high=self.high,
            prompts=self.prompts,
            signature=self.signature,
            unit=self.unit,
            meaning=self.meaning,
        )


@dataclass(frozen=True, kw_only=True)
class ScoredRun:
    """A folder's scores.json."""

    folder: Path
    format_version: int
    source: Path
    """The folder with the outputs. It is another one if the run was scored again."""
    config: dict[str, Any]
    """The run's, with the metrics that scored it."""
    fingerprint: str | None
    made_with: Provenance
    scored_by: str
    data: str
    """A hash of the prompts and references. Two runs can be paired if it is equal."""
    prompts: int
    failed: int
    scores: dict[str, Score]

    @classmethod
    def read(cls, folder: Path) -> "ScoredRun":
        saved = read_versioned(folder / SCORES, FORMAT_VERSION)
        version = saved["format_version"]
        return cls(
            folder=folder,
            format_version=version,
            source=folder / saved["run"],
            config=saved["config"],
            fingerprint=saved["fingerprint"],
            made_with=Provenance(versions=saved["versions"], commit=saved["commit"], hardware=saved["hardware"]),
            scored_by="0.1.0" if version == 1 else saved["scored_by"],
            data=saved["data"],
            prompts=saved["prompts"],
            failed=saved["failed"],
            scores={name: Score.of(entry) for name, entry in with_units(saved).items()},
        )

    def estimate(self, name: str) -> Estimate:
        score = self.scores.get(name)
        if score is None or score.value is None:
            return Estimate()
        if not score.replicates:
            return Estimate(score.value)
        return Estimate(score.value, np.array(score.replicates, dtype=float))


def with_units(saved: Mapping[str, Any]) -> dict[str, ScoreEntry]:
    """The scores of a scores.json or a metrics.json. Release 0.1.0 stored no units, so its classes are asked."""
    scores = {}
    for name, entry in saved.get("scores", {}).items():
        if "unit" not in entry:
            shipped = shipped_class(saved["config"]["metrics"][name])
            entry = {"unit": shipped.unit, "meaning": shipped.meaning, **entry}
        scores[name] = entry
    return scores


def shipped_class(config: Mapping[str, Any]) -> type[Metric]:
    """The class that a metric's config names, or `Metric` for a user's own, whose code is never imported for this."""
    found = getattr(metrics, config["_target_"].removeprefix(f"{metrics.__name__}."), None)
    return found if isinstance(found, type) and issubclass(found, Metric) else Metric


def find_scored(paths: Iterable[str | os.PathLike[str]]) -> list[ScoredRun]:
    """Each path is a scored run's folder, or a sweep's."""
    found: dict[Path, ScoredRun] = {}
    for path in (Path(one).expanduser() for one in paths):
        if not path.is_dir():
            raise FileNotFoundError(f"{path} is not a folder")
        folders = list(_scored_folders(path))
        if not folders:
            raise ValueError(f"{path} holds no scores; if it holds a run, experiment=score runs={path} makes them")
        found |= {folder.resolve(): ScoredRun.read(folder) for folder in folders}
    if not found:
        raise ValueError("name the folder of at least one run or sweep")
    return list(found.values())


def _scored_folders(path: Path) -> Iterator[Path]:
    if (path / SCORES).exists():
        yield path
        return
    for inner in sorted(filter(Path.is_dir, path.iterdir()), key=by_number):
        if not (inner.name == EARLIER and holds_run(path)):
            yield from _scored_folders(inner)


def facts(scores: Mapping[str, ScoreEntry]) -> dict[str, str]:
    """A line for each score that `Scorer.save` returned."""
    most = max((score["prompts"] for score in scores.values()), default=0)
    return {name: _fact(score, most) for name, score in scores.items()}


def _fact(score: ScoreEntry, most_prompts: int) -> str:
    if not score["prompts"]:
        return "applies to no prompt"
    figure = units.spell(score["value"], score["low"], score["high"], score["unit"])
    return (
        figure if score["prompts"] == most_prompts else f"{figure} on {score['prompts']:,} of {most_prompts:,} prompts"
    )
