"""Saved runs as pandas tables and matplotlib plots. The names in `__all__` are public; see docs/comparisons.md."""

import json
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from decodelab import Trace
from decodelab.engine.base import checks
from decodelab.experiments.runs import traces
from decodelab.experiments.runs.folder import read_run
from decodelab.experiments.scoring.scores import PROMPT_SCORES, SCORES, Scored, find_scored
from decodelab.experiments.scoring.tables import Comparison

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["load_outputs", "load_runs", "load_table", "load_trace", "paired_test", "plot"]

Folder = str | os.PathLike[str]


def load_runs(*folders: Folder) -> pd.DataFrame:
    """A row for each run in these runs' or sweeps' folders: its folder, settings, seed and scores."""
    return pd.DataFrame(_compare(find_scored(folders)).run_rows())


def load_table(*folders: Folder) -> pd.DataFrame:
    """A multirun's table: a row for each setting, with means over its seeds."""
    comparison = _compare(find_scored(folders))
    table = pd.DataFrame(comparison.rows())
    table.attrs["units"] = comparison.units  # for `plot`; pandas hands them on to a selection of rows
    return table


def _compare(runs: list[Scored]) -> Comparison:
    comparison = Comparison(runs)
    if comparison.rescoring:
        warnings.warn(comparison.rescoring, stacklevel=3)
    return comparison


def load_outputs(folder: Folder) -> pd.DataFrame:
    """A row for each output of one run, with its prompt's scores. A prompt that failed has one row, with its error."""
    folder, scores = Path(folder), {}
    source = folder
    if (folder / SCORES).exists():
        source = (folder / Scored.read(folder).saved["run"]).resolve()
        with (folder / PROMPT_SCORES).open(encoding="utf-8") as file:
            scores = {line["id"]: line for line in map(json.loads, file)}
    fields = ("index", "text", "finish_reason", "score", "logprob")
    return pd.DataFrame(
        {
            **{key: line[key] for key in ("id", "prompt", "references", "error")},
            **{f"output_{key}" if key == "logprob" else key: output.get(key) for key in fields},
            **scores.get(line["id"], {}),
        }
        for line in read_run(source).lines()
        for output in [{**output, "index": index} for index, output in enumerate(line["outputs"])] or [{}]
    )


def load_trace(folder: Folder, id: int | str = 0) -> Trace:
    """The search for one prompt of a run with `generation.trace=true`."""
    line = next((line for line in read_run(folder).lines() if line["id"] == str(id)), None)
    if line is None:
        raise ValueError(f"the run in {folder} has no prompt {id}")
    if "trace" not in line:
        raise ValueError(f"prompt {id} of {folder} has no trace: {line['error'] or 'run with generation.trace=true'}")
    return traces.restored(line["trace"])


def paired_test(baseline: Folder | Iterable[Folder], other: Folder | Iterable[Folder]) -> pd.DataFrame:
    """For each metric: `other` less `baseline`, its interval, and p. Each is a run, or several seeds of one setting."""
    sides = [find_scored([side] if isinstance(side, str | os.PathLike) else side) for side in (baseline, other)]
    groups = []
    for name, runs in zip(("baseline", "other"), sides, strict=True):
        if len(settings := Comparison(runs).groups) > 1:
            raise ValueError(f"{name} holds {len(settings)} settings; name the folders of one, from load_runs")
        groups += settings
    if not groups[0].pairs_with(groups[1]):
        raise ValueError("the runs have different prompts or references, so they cannot be paired")
    differences = _compare(sides[0] + sides[1]).differences(*groups)
    return pd.DataFrame(differences, columns=["metric", "difference", "low", "high", "p"]).set_index("metric")


def plot(table: pd.DataFrame, x: str, y: str, ax: "Axes | None" = None) -> "Axes":
    """Two columns of `load_table`'s result, or of some of its rows, with a curve for each series and error bars."""
    from matplotlib import pyplot

    from decodelab.experiments.scoring import plots

    columns = list(table.columns)
    if "seeds" not in columns or table.empty:
        raise ValueError("table must be rows of load_table's result, with their settings and the column seeds")
    checks.known("column", [x, y], columns)
    rows: Any = table.to_dict("records")
    for name in (name for name in (x, y) if any(isinstance(row[name], str) for row in rows)):
        raise TypeError(f"the column {name} holds text; it names the curves, and cannot be an axis")
    ax = ax or pyplot.subplots(layout="constrained")[1]
    plots.legend(ax, plots.draw(ax, rows, columns[: columns.index("seeds")], x, y, table.attrs.get("units", {})))
    return ax
