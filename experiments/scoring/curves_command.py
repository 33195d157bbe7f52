"""The experiment that draws accuracy against compute, from a run of samples and any other methods' runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from decodelab.engine.base import checks
from decodelab.experiments.config.errors import blaming_input, say
from decodelab.experiments.config.settings import Invocation, listed
from decodelab.experiments.metrics import Match
from decodelab.experiments.scoring import comparison, curves, tables, units
from decodelab.experiments.scoring.commands import named_runs
from decodelab.experiments.scoring.metric_config import build_metric
from decodelab.experiments.scoring.scores import ScoredRun, find_scored
from decodelab.experiments.scoring.tables import Comparison, Row

_TABLE, _PICTURES = "curves.csv", ("curves.png", "curves.pdf")
_UNITS = {"rows": "rows", "tokens_forwarded": "tokens", "flops": "FLOP"}
_LABELS = {"rows": "Rows per prompt", "tokens_forwarded": "Tokens forwarded per prompt", "flops": "FLOPs per prompt"}


@dataclass(frozen=True)
class CurveSettings:
    score: str
    x: str
    others: Sequence[str] | str | None

    def __post_init__(self) -> None:
        checks.known("curves.x", [self.x], list(curves.COSTS))


def run(invocation: Invocation) -> bool:
    with blaming_input():
        runs, settings = named_runs(invocation, "curves", "metrics"), invocation.section("curves", CurveSettings)
        if len(runs) > 1:
            raise ValueError(f"runs must name one run of samples, not {len(runs)}; give the rest as curves.others")
        (samples,) = runs
        config = invocation.config if invocation.sets("metrics") else samples.metrics["config"]
        spec = config.get("metrics", {}).get("match")
        if not isinstance(match := spec and build_metric("match", spec), Match):
            raise ValueError(f"add metrics=answers or metrics=math, to say how the answers of {samples.path} are found")
        others = _others(settings.others, samples.path, spec)
        n = max(1, *(len(line["outputs"]) for line in samples.lines()))
        rows = curves.curves(samples.lines(), n, samples.metrics["model_size"], match.extract, str(settings.score))
    if (search := _innermost(samples.metrics["config"]["decoding"])) != "Sampling":
        say(f"note: the curves hold for independent samples, and these come from {search}")
    if curves.RULES[-1] not in {row["rule"] for row in rows}:
        say(f"note: there is no weighted vote, since curves.score={settings.score} is negative")
    _write(invocation.folder, rows, others, settings.x)
    return True


def _innermost(decoding: Mapping[str, Any]) -> str:
    """The name of the strategy that made the outputs, which others may have ranked."""
    base = decoding.get("base")
    return _innermost(base) if isinstance(base, Mapping) else decoding["_target_"].rpartition(".")[2]


def _others(named: Sequence[str] | str | None, samples: Path, match: object) -> list[Row]:
    """Each of their series is a further rule, whose accuracy is the metric `match`."""
    if not named:
        return []
    runs = find_scored(map(str, listed(named)))
    data = ScoredRun.read(samples).data
    for one in runs:
        if one.data != data:
            raise ValueError(f"{one.folder} has other prompts or references than {samples}")
        if one.config["metrics"].get("match") != match:
            raise ValueError(f"{one.folder} has another metric match than the curves; score it again with theirs")
        if any(name not in one.scores or one.scores[name].definition == 1 for name in curves.COSTS):
            raise ValueError(f"{one.folder} has no record of its compute; decode it again")
    table = Comparison(runs)
    by_strategy: dict[str, list[Row]] = {}
    for row in table.rows():
        by_strategy.setdefault(row["strategy"], []).append(row)
    return [point for rows in by_strategy.values() for point in _points(rows, table.columns)]


def _points(rows: Sequence[Row], settings: Sequence[str]) -> Iterator[Row]:
    """Of one strategy, whose curves run along a setting of its own."""
    along = tables.axis([{key: row[key] for key in settings} for row in rows])
    widths = {row["width"] for row in rows}
    is_swept = len({row[along] for row in rows}) > 1
    naming = [key for key in settings if not (key == along and is_swept) and not (key == "width" and widths == {1})]
    for row in rows:
        rule = tables.label({key: row[key] for key in naming})
        yield {"rule": rule, "setting": along.rpartition(".")[2], "k": row[along], **_figures(row)}


def _figures(row: Mapping[str, Any]) -> Row:
    names = {"accuracy": "match", **{name: name for name in curves.COSTS}}
    return {f"{ours}{end}": row[f"{theirs}{end}"] for ours, theirs in names.items() for end in ("", "_low", "_high")}


def _write(folder: Path, sampled: Sequence[Row], others: Sequence[Row], x: str) -> None:
    from decodelab.experiments.scoring import plots

    rows = [*sampled, *others]
    folder.mkdir(parents=True, exist_ok=True)
    comparison.write_csv(folder / _TABLE, rows, list(rows[0]))
    figure = plots.scaling(sampled, others, x, _LABELS[x])
    for name in _PICTURES:
        plots.save(figure, folder / name)
    for row in rows:
        accuracy = units.spell(row["accuracy"], row["accuracy_low"], row["accuracy_high"], units.SHARE)
        cost = units.spell(row[x], None, None, _UNITS[x])
        print(f"{row['rule']} at {row['setting']}={row['k']:g}: {accuracy} for {cost}")
    print(f"\nthe table and the plot: {folder / _TABLE}, {' and '.join(str(folder / name) for name in _PICTURES)}")
