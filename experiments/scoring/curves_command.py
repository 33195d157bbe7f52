"""The experiment that draws accuracy against compute, from a run of samples and any other methods' runs."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from decodelab.engine.base import checks
from decodelab.experiments.config.errors import blaming_input
from decodelab.experiments.config.settings import Invocation
from decodelab.experiments.metrics import Match
from decodelab.experiments.runs.folder import SCORES
from decodelab.experiments.scoring import comparison, curves, tables, units
from decodelab.experiments.scoring.commands import named_runs
from decodelab.experiments.scoring.metric_config import build_metric
from decodelab.experiments.scoring.scores import ScoredRun, find_scored
from decodelab.experiments.scoring.tables import Comparison, Row

_TABLE, _PICTURE = "curves.csv", "curves.png"
_UNITS = {"accuracy": units.SHARE, "rows": "rows", "tokens_forwarded": "tokens", "flops": "FLOP"}


@dataclass(frozen=True)
class CurveSettings:
    score: str
    x: str
    others: Sequence[str] | str | None

    def __post_init__(self) -> None:
        checks.known("curves.x", [self.x], list(curves.COSTS))


def run(invocation: Invocation) -> bool:
    with blaming_input():
        runs, settings = named_runs(invocation, "curves"), invocation.section("curves", CurveSettings)
        if len(runs) > 1:
            raise ValueError(f"runs must name one run of samples, not {len(runs)}; give the rest as curves.others")
        (samples,) = runs
        scored = ScoredRun.read(samples.path) if (samples.path / SCORES).exists() else None
        if not (scored and isinstance(match := _match(scored), Match)):
            raise ValueError(f"{samples.path} must have been decoded with metrics=answers or metrics=math")
        others = _others(settings.others, scored)
        n = max(1, *(len(line["outputs"]) for line in samples.lines()))
        rows = curves.curves(samples.lines(), n, samples.metrics["model_size"], match.extract, str(settings.score))
    if curves.RULES[-1] not in {row["rule"] for row in rows}:
        print(f"note: there is no weighted vote, since curves.score={settings.score} is negative", file=sys.stderr)
    _write(invocation.folder, rows + others, settings.x)
    return True


def _match(run: ScoredRun) -> object:
    return (spec := run.config["metrics"].get("match")) and build_metric("match", spec)


def _others(named: Sequence[str] | str | None, samples: ScoredRun) -> list[Row]:
    """Each of their series is a further rule, whose accuracy is the metric `match`."""
    if not named:
        return []
    runs = find_scored(Path(str(path)).expanduser() for path in (named if isinstance(named, list) else [named]))
    for one in runs:
        if one.data != samples.data:
            raise ValueError(f"{one.folder} has other prompts or references than {samples.folder}")
        if one.config["metrics"].get("match") != samples.config["metrics"]["match"]:
            raise ValueError(f"{one.folder} has another metric match than {samples.folder}; score it again with that")
        if any(name not in one.scores or one.scores[name].definition == 1 for name in curves.COSTS):
            raise ValueError(f"{one.folder} has no record of its compute; decode it again")
    table = Comparison(runs)
    naming = [key for key in table.columns if key != table.axis]
    return [
        {"rule": tables.label({key: row[key] for key in naming}), "k": row[table.axis], **_figures(row)}
        for row in table.rows()
    ]


def _figures(row: Mapping[str, Any]) -> Row:
    names = {"accuracy": "match", **{name: name for name in curves.COSTS}}
    return {f"{ours}{end}": row[f"{theirs}{end}"] for ours, theirs in names.items() for end in ("", "_low", "_high")}


def _write(folder: Path, rows: Sequence[Row], x: str) -> None:
    from decodelab.experiments.scoring import plots

    folder.mkdir(parents=True, exist_ok=True)
    comparison.write_csv(folder / _TABLE, rows, list(rows[0]))
    series = [{**row, "strategy": row["rule"], "width": row["k"]} for row in rows]
    figure = plots.figure(series, ["strategy", "width"], [(x, "accuracy")], _UNITS)
    figure.set_figheight(figure.get_figheight() + 1)
    figure.savefig(folder / _PICTURE)
    for row in rows:
        accuracy = units.spell(row["accuracy"], row["accuracy_low"], row["accuracy_high"], units.SHARE)
        print(f"{row['rule']} at {row['k']:g}: {accuracy} for {units.spell(row[x], None, None, _UNITS[x])}")
    print(f"\nthe table and the plot: {folder / _TABLE} and {folder / _PICTURE}")
