"""Saved runs as pandas tables and matplotlib plots. The names in `__all__` are public; see docs/comparisons.md."""

import json
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from decodelab import Trace
from decodelab.engine.base import checks
from decodelab.experiments.runs import traces
from decodelab.experiments.runs.folder import PROMPT_SCORES, SCORES, read_run
from decodelab.experiments.runs.formats import OutputLine
from decodelab.experiments.scoring.scores import ScoredRun, find_scored
from decodelab.experiments.scoring.tables import Comparison, Difference, Group

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["load_outputs", "load_runs", "load_table", "load_trace", "paired_test", "plot"]

Folder = str | os.PathLike[str]

_OUTPUT_COLUMNS = "index", "text", "finish_reason", "score", "output_logprob", "token_ids", "given", "fed_embeddings"


def load_runs(*folders: Folder) -> pd.DataFrame:
    """A row for each run in these runs' or sweeps' folders: its folder, settings, seed and scores."""
    return pd.DataFrame(_compare(find_scored(folders)).run_rows())


def load_table(*folders: Folder) -> pd.DataFrame:
    """A multirun's table: a row for each setting, with means over its seeds."""
    comparison = _compare(find_scored(folders))
    table = pd.DataFrame(comparison.rows())
    table.attrs["units"] = comparison.units  # for `plot`; pandas hands them on to a selection of rows
    return table


def _compare(runs: list[ScoredRun]) -> Comparison:
    comparison = Comparison(runs)
    if comparison.rescoring:
        warnings.warn(comparison.rescoring, stacklevel=3)
    return comparison


def load_outputs(folder: Folder) -> pd.DataFrame:
    """A row for each output of one run, with its prompt's scores. A prompt that failed has one row, with its error."""
    folder, scores = Path(folder).expanduser(), {}
    source = folder
    if (folder / SCORES).exists():
        source = ScoredRun.read(folder).source.resolve()
        with (folder / PROMPT_SCORES).open(encoding="utf-8") as file:
            scores = {line["id"]: line for line in map(json.loads, file)}
    lines = read_run(source).lines()
    return pd.DataFrame(row | scores.get(line["id"], {}) for line in lines for row in _output_rows(line))


def _output_rows(line: OutputLine) -> Iterator[dict[str, Any]]:
    prompt = {"id": line["id"], "prompt": line["prompt"], "references": line["references"], "error": line["error"]}
    if not line["outputs"]:
        yield prompt | dict.fromkeys(_OUTPUT_COLUMNS)
    for index, output in enumerate(line["outputs"]):
        yield prompt | {
            "index": index,
            "text": output["text"],
            "finish_reason": output["finish_reason"],
            "score": output["score"],
            "output_logprob": output["logprob"],
            "token_ids": output["token_ids"],
            "given": output.get("given") or [False] * len(output["token_ids"]),
            "fed_embeddings": output.get("fed_embeddings", False),
            **{f"extras.{name}": value for name, value in output.get("extras", {}).items()},
        }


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
    sides = {"baseline": _find(baseline), "other": _find(other)}
    first, second = (_only_group(name, runs) for name, runs in sides.items())
    if not first.pairs_with(second):
        raise ValueError("the runs have different prompts or references, so they cannot be paired")
    differences = _compare(sides["baseline"] + sides["other"]).differences(first, second)
    return pd.DataFrame(differences, columns=Difference._fields).set_index("metric")


def _find(folders: Folder | Iterable[Folder]) -> list[ScoredRun]:
    return find_scored([folders] if isinstance(folders, str | os.PathLike) else folders)


def _only_group(name: str, runs: list[ScoredRun]) -> Group:
    groups = Comparison(runs).groups
    if len(groups) > 1:
        raise ValueError(f"{name} holds {len(groups)} settings; name the folders of one, from load_runs")
    return groups[0]


def plot(table: pd.DataFrame, x: str, y: str, ax: "Axes | None" = None) -> "Axes":
    """Two columns of `load_table`'s result, or of some of its rows, with a curve for each series and error bars."""
    from matplotlib import pyplot

    from decodelab.experiments.scoring import plots

    columns = list(table.columns)
    if "seeds" not in columns or table.empty:
        raise ValueError("table must be rows of load_table's result, with their settings and the column seeds")
    checks.known("column", [x, y], columns)
    rows: Any = table.to_dict("records")
    for name in x, y:
        if any(isinstance(row[name], str) for row in rows):
            raise TypeError(f"the column {name} holds text; it names the curves, and cannot be an axis")
    ax = ax or pyplot.subplots(layout="constrained")[1]
    settings = columns[: columns.index("seeds")]
    curves = plots.draw(ax, rows, settings, x, y, table.attrs.get("units", {}))
    plots.legend(ax, curves)
    return ax
