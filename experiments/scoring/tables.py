"""Scored runs as tables: a row for each run, for each setting, or for each paired difference."""

import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from decodelab.experiments.runs import identity
from decodelab.experiments.runs.formats import flattened
from decodelab.experiments.scoring import rescoring
from decodelab.experiments.scoring.bootstrap import Estimate
from decodelab.experiments.scoring.scores import ScoredRun

Settings = dict[str, Any]
"""Config values under their dotted keys, which differ from one comparison to the next."""
Row = dict[str, Any]
"""A table's cells under their columns, as pandas and the CSV files take them."""

_SECTIONS = ("decoding", "model", "generation", "data", "engine", "metrics", "harness")  # the rest change no score
_WIDTHS = ("decoding.num_beams", "decoding.n", "decoding.num_draft_tokens", "decoding.base.n")
_ROUNDING = 1e-5  # equal outputs' float32 log-probabilities differ so much between batches, and a test would find it
_KINDS = ("quality", "other", "cost")  # what the user chose comes before the counts that every run has
_ALL_PAIRS = 4  # of more series than this, only the first is paired with the others


@dataclass(frozen=True, eq=False)
class Group:
    """Runs that differ only in their seeds."""

    settings: Settings
    runs: list[ScoredRun]

    def estimate(self, name: str) -> Estimate:
        return Estimate.mean([run.estimate(name) for run in self.runs])

    def pairs_with(self, other: "Group") -> bool:
        return self.runs[0].data == other.runs[0].data


class Pair(NamedTuple):
    baseline: Group
    other: Group

    @property
    def is_testable(self) -> bool:
        return self.baseline.pairs_with(self.other)


class Difference(NamedTuple):
    """In one metric: the other less the baseline. The fields are columns of paired.csv."""

    metric: str
    difference: float
    low: float
    high: float
    p: float


class Comparison:
    def __init__(self, runs: Sequence[ScoredRun]) -> None:
        left_out = rescoring.incomparable(runs)
        self.runs, self._settings = runs, _settings(runs, left_out)
        self.columns = list(self._settings[0])
        self.rescoring = rescoring.request(runs, left_out) if left_out else None
        every_score = [(name, score) for run in runs for name, score in run.scores.items()]
        scores = {name: score for name, score in every_score if name not in left_out}
        by_kind = sorted(scores, key=lambda name: _KINDS.index(scores[name].kind))
        self.kinds = {name: scores[name].kind for name in by_kind}
        self.units = {name: score.unit for name, score in every_score if score.unit}
        self.meanings = {name: score.meaning for name, score in scores.items()}
        groups: dict[str, Group] = {}
        for run, settings in zip(runs, self._settings, strict=True):
            groups.setdefault(json.dumps(settings), Group(settings, [])).runs.append(run)
        self.groups = list(groups.values())
        self.axis = axis(self._settings)

    def run_rows(self) -> list[Row]:
        return [
            {
                "folder": str(run.folder),
                **settings,
                "seed": run.config["seed"],
                **self._scores(Group(settings, [run])),
            }
            for run, settings in zip(self.runs, self._settings, strict=True)
        ]

    def rows(self) -> list[Row]:
        return [{**group.settings, "seeds": len(group.runs), **self._scores(group)} for group in self.groups]

    def _scores(self, group: Group) -> Row:
        row: Row = {"prompts": group.runs[0].prompts, "failed": max(run.failed for run in group.runs)}
        for name in self.kinds:
            estimate = group.estimate(name)
            low, high = estimate.interval
            row |= {name: estimate.value, f"{name}_low": low, f"{name}_high": high}
            if len(group.runs) > 1:
                row[f"{name}_sd"] = float(np.std([run.estimate(name).value for run in group.runs], ddof=1))
        return row

    def pairs(self) -> Iterator[Pair]:
        """Series meet at equal places on the axis; then each is set against its own start."""
        by_series: dict[str, list[Group]] = {}
        for group in self.groups:
            by_series.setdefault(json.dumps({**group.settings, self.axis: None}), []).append(group)
        series = list(by_series.values())
        for first, second in itertools.combinations(series, 2):
            if len(series) <= _ALL_PAIRS or first is series[0]:
                places = {group.settings[self.axis]: group for group in first}
                yield from (Pair(places.get(group.settings[self.axis], first[0]), group) for group in second)
        for start, *rest in series:
            yield from (Pair(start, group) for group in rest)

    def differences(self, baseline: Group, other: Group) -> list[Difference]:
        """One for each metric that both have."""
        found = []
        for name in self.kinds:
            base = baseline.estimate(name)
            change = other.estimate(name) - base
            if np.all(abs(change.replicates) < _ROUNDING * abs(base.value)):
                change = base - base
            if not np.isnan(change.value):
                low, high = change.interval
                found.append(Difference(name, change.value, low, high, change.p_value))
        return found


def axis(rows: Sequence[Settings]) -> str:
    """The setting along which rows form curves: the width, unless that is fixed and another number is swept."""
    numbers = [key for key in rows[0] if all(type(row[key]) in (int, float) for row in rows) and key != "repeat"]
    return next((key for key in numbers if len({row[key] for row in rows}) > 1), "width")


def label(settings: Mapping[str, Any]) -> str:
    """As in `BeamHF length_penalty=0`, on one line. A key is cut to its last part where that is unambiguous."""
    ends = {key: key.removesuffix("._target_").rpartition(".")[2] for key in settings}
    uses = Counter(ends.values())
    words = []
    for key, value in settings.items():
        if value is not None and value == value:  # pandas has NaN for None, and makes floats of the integers beside it
            text = f"{value:.12g}" if isinstance(value, float) else str(value)
            words.append(text if key == "strategy" else f"{ends[key] if uses[ends[key]] == 1 else key}={text}")
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in " ".join(words))


def _settings(runs: Sequence[ScoredRun], left_out: Sequence[str]) -> list[Settings]:
    """For each run: its strategy, its width, and the config keys that differ among the runs, seeds aside."""
    configs = [_cells(run.config) for run in runs]
    rows: list[Settings] = []
    seeds = []
    for run, config in zip(runs, configs, strict=True):
        width = next((config.pop(key) for key in _WIDTHS if key in config), 1)
        rows.append({"strategy": config["decoding._target_"].removeprefix("decodelab."), "width": width})
        inner_seeds = [config.pop(key) for key in list(config) if key.endswith(".seed")]
        seeds.append([run.config["seed"], *inner_seeds])

    keys = dict.fromkeys(key for config in configs for key in config if key != "decoding._target_")
    # An older run lacks the later keys, which is no difference while they are at their defaults.
    chosen = {key for run in runs for key in flattened(identity.without_later_defaults(run.config))}
    unscored = tuple(f"metrics.{name}." for name in left_out)
    for key in keys:
        if key in chosen and not key.startswith(unscored) and _varies(key, configs):
            _add_column(rows, key, [config.get(key) for config in configs])

    # Runs with equal configs are still kept apart if their data differs, or if they have the same seed.
    data = [run.data[:8] for run in runs]
    spelt = [json.dumps(row) for row in rows]
    if len(set(zip(spelt, data, strict=True))) > len(set(spelt)):
        _add_column(rows, "data", data)
    repeats = _occurrences(json.dumps([row, seed]) for row, seed in zip(rows, seeds, strict=True))
    if max(repeats) > 1:
        _add_column(rows, "repeat", repeats)
    return rows


def _add_column(rows: Sequence[Settings], key: str, values: Sequence[object]) -> None:
    for row, value in zip(rows, values, strict=True):
        row[key] = value


def _occurrences(values: Iterable[str]) -> list[int]:
    """For each value, how often it has come up to there."""
    seen: Counter[str] = Counter()
    counts = []
    for value in values:
        seen[value] += 1
        counts.append(seen[value])
    return counts


def _varies(key: str, configs: Sequence[Settings]) -> bool:
    """That a run lacks a key is a difference only if a run with the same `_target_` has it."""
    owner = key.removesuffix("._target_").rpartition(".")[0] + "._target_"
    owners = [config.get(owner) for config in configs if key in config]
    could_have = [] if key.startswith("metrics.") else owners
    comparable = [config for config in configs if key in config or config.get(owner) in could_have]
    return any(config.get(key) != comparable[0].get(key) for config in comparable)


def _cells(config: Mapping[str, Any]) -> Settings:
    """The values of the sections that can change a score. A list becomes its JSON."""
    flat = flattened({key: config.get(key) for key in _SECTIONS})
    lists = {key: json.dumps(value, ensure_ascii=False) for key, value in flat.items() if isinstance(value, list)}
    return flat | lists
