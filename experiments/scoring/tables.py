"""Scored runs as tables: a row for each run, for each setting, or for each paired difference."""

import itertools
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from decodelab.experiments.runs import identity
from decodelab.experiments.scoring import rescoring
from decodelab.experiments.scoring.bootstrap import Estimate
from decodelab.experiments.scoring.scores import Scored

Settings = dict[str, Any]

_SECTIONS = ("decoding", "model", "generation", "data", "engine", "metrics")  # the rest change no score
_WIDTHS = ("decoding.num_beams", "decoding.n", "decoding.num_draft_tokens", "decoding.base.n")
_ROUNDING = 1e-5  # equal outputs' float32 log-probabilities differ so much between batches, and a test would find it
_ALL_PAIRS = 4  # of more series than this, only the first is paired with the others


@dataclass(frozen=True, eq=False)
class Group:
    """Runs that differ only in their seeds."""

    settings: Settings
    runs: list[Scored]

    def estimate(self, name: str) -> Estimate:
        return Estimate.mean([run.estimate(name) for run in self.runs])

    def pairs_with(self, other: "Group") -> bool:
        return self.runs[0].saved["data"] == other.runs[0].saved["data"]


class Comparison:
    def __init__(self, runs: Sequence[Scored]) -> None:
        self.runs, self._settings = runs, _settings(runs)
        self.columns = list(self._settings[0])
        left_out = rescoring.incomparable(runs)
        self.rescoring = rescoring.request(runs, left_out) if left_out else None
        scores = {name: score for run in runs for name, score in run.saved["scores"].items() if name not in left_out}
        self.kinds = {name: score["kind"] for name, score in scores.items()}
        self.units = {name: s["unit"] for run in runs for name, s in run.saved["scores"].items() if s["unit"]}
        self.meanings = {name: score["meaning"] for name, score in scores.items()}
        # What the user chose comes before the counts that every run has.
        self.kinds = dict(sorted(self.kinds.items(), key=lambda pair: ("quality", "other", "cost").index(pair[1])))
        groups: dict[str, Group] = {}
        for run, settings in zip(runs, self._settings, strict=True):
            groups.setdefault(json.dumps(settings), Group(settings, [])).runs.append(run)
        self.groups = list(groups.values())
        self.axis = axis(self._settings)

    def run_rows(self) -> list[dict[str, Any]]:
        return [
            {
                "folder": str(run.folder),
                **settings,
                "seed": run.saved["config"]["seed"],
                **self._scores(settings, [run]),
            }
            for run, settings in zip(self.runs, self._settings, strict=True)
        ]

    def rows(self) -> list[dict[str, Any]]:
        return [{**g.settings, "seeds": len(g.runs), **self._scores(g.settings, g.runs)} for g in self.groups]

    def _scores(self, settings: Settings, runs: list[Scored]) -> dict[str, Any]:
        row = {"prompts": runs[0].saved["prompts"], "failed": max(run.saved["failed"] for run in runs)}
        for name in self.kinds:
            estimate = Group(settings, runs).estimate(name)
            row |= {name: estimate.value, **dict(zip((f"{name}_low", f"{name}_high"), estimate.interval, strict=True))}
            if len(runs) > 1:
                row[f"{name}_sd"] = float(np.std([run.estimate(name).value for run in runs], ddof=1))
        return row

    def pairs(self) -> Iterator[tuple[Group, Group]]:
        """(baseline, other). Series meet at equal places on the axis; then each is set against its own start."""
        by_series: dict[str, list[Group]] = {}
        for group in self.groups:
            by_series.setdefault(json.dumps({**group.settings, self.axis: None}), []).append(group)
        series = list(by_series.values())
        for first, second in itertools.combinations(series, 2):
            if len(series) <= _ALL_PAIRS or first is series[0]:
                places = {group.settings[self.axis]: group for group in first}
                yield from ((places.get(group.settings[self.axis], first[0]), group) for group in second)
        for start, *rest in series:
            yield from ((start, group) for group in rest)

    def differences(self, baseline: Group, other: Group) -> list[dict[str, Any]]:
        """A row for each metric that both have: `other` less `baseline`."""
        rows = []
        for name in self.kinds:
            change = other.estimate(name) - (base := baseline.estimate(name))
            if np.all(abs(change.replicates) < _ROUNDING * abs(base.value)):
                change = base - base
            if not np.isnan(change.value):
                low, high = change.interval
                rows.append({"metric": name, "difference": change.value, "low": low, "high": high, "p": change.p_value})
        return rows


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


def _settings(runs: Sequence[Scored]) -> list[Settings]:
    """For each run: its strategy, its width, and the config keys that differ among the runs, seeds aside."""
    configs = [dict(_flat({key: run.saved["config"].get(key) for key in _SECTIONS})) for run in runs]
    rows: list[Settings] = []
    for config in configs:
        width = next((config.pop(key) for key in _WIDTHS if key in config), 1)
        rows.append({"strategy": config["decoding._target_"].removeprefix("decodelab."), "width": width})
    seeds = [
        (run.saved["config"]["seed"], *(config.pop(key) for key in list(config) if key.endswith(".seed")))
        for run, config in zip(runs, configs, strict=True)
    ]
    keys = dict.fromkeys(key for config in configs for key in config if key != "decoding._target_")
    # An older run lacks the later keys, which is no difference while they are at their defaults.
    chosen = {key for run in runs for key, _ in _flat(identity.without_later_defaults(run.saved["config"]))}
    for key in (key for key in keys if key in chosen and _varies(key, configs)):
        for row, config in zip(rows, configs, strict=True):
            row[key] = config.get(key)
    # Runs with equal configs are still kept apart if their data differs, or if they have the same seed.
    data = [run.saved["data"][:8] for run in runs]
    if len({*zip(map(json.dumps, rows), data, strict=True)}) > len({*map(json.dumps, rows)}):
        rows = [{**row, "data": digest} for row, digest in zip(rows, data, strict=True)]
    seen: Counter[str] = Counter()
    repeats = []
    for key in map(json.dumps, zip(rows, seeds, strict=True)):
        seen[key] += 1
        repeats.append(seen[key])
    return [{**row, "repeat": n} for row, n in zip(rows, repeats, strict=True)] if max(repeats) > 1 else rows


def _varies(key: str, configs: Sequence[Settings]) -> bool:
    """That a run lacks a key is a difference only if a run with the same `_target_` has it."""
    owner = key.removesuffix("._target_").rpartition(".")[0] + "._target_"
    owners = [config.get(owner) for config in configs if key in config]
    comparable = [c for c in configs if key in c or (c.get(owner) in owners and not key.startswith("metrics."))]
    return any(config.get(key) != comparable[0].get(key) for config in comparable)


def _flat(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value
