"""The end of a multirun: one table, paired differences and plots, as files and on the terminal."""

import base64
import csv
import io
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from decodelab.experiments.config.errors import printable, say
from decodelab.experiments.runs import traces
from decodelab.experiments.runs.folder import SCORES, holds_run, read_run, replace_file
from decodelab.experiments.runs.formats import OutputLine
from decodelab.experiments.runs.html import render
from decodelab.experiments.scoring import tables, units
from decodelab.experiments.scoring.scores import ScoredRun, find_scored
from decodelab.experiments.scoring.tables import Comparison, Difference, Group, Pair, Row

_TABLE, _PAIRED, PAGE = "table.csv", "paired.csv", "comparison.html"
_BY_WIDTH, _BY_COST = "quality_by_width.png", "quality_by_cost.png"
_BESIDE_QUALITY = ("length", "logprob", "rows", "seconds")  # the terminal has no room for every metric
_PRINTED_PAIRS = 3
_DRAWN_PAIRS, _SEARCHED_PROMPTS = 3, 100


class _PairedTest(NamedTuple):
    """Of two settings, which go by their labels."""

    baseline: str
    other: str
    differences: dict[str, Difference]

    def rows(self) -> list[Row]:
        return [{"baseline": self.baseline, "other": self.other, **one._asdict()} for one in self.differences.values()]


class _Parting(NamedTuple):
    """A prompt on which two searches part."""

    line: OutputLine
    drawing: str


def report(folder: Path, jobs: Sequence[Path]) -> list[Path]:
    """Compares those of a sweep's jobs that have scores. Returns the files that it wrote."""
    scored = [job for job in jobs if any(job.rglob(SCORES))]
    if not scored:
        return []
    for job in (job for job in jobs if job not in scored):
        say(f"note: {job} has no scores, and is left out of the table")
    return write(folder, find_scored(scored))


def write(folder: Path, runs: Sequence[ScoredRun]) -> list[Path]:
    comparison = Comparison(runs)
    rows, names = comparison.rows(), _names(comparison)
    tests = [_paired_test(comparison, pair, names) for pair in comparison.pairs() if pair.is_testable]
    metrics = [name for name in comparison.kinds if not all(math.isnan(row[name]) for row in rows)]
    headline = [name for name in metrics if comparison.kinds[name] == "quality" or name in _BESIDE_QUALITY]
    notes = _notes(comparison)

    folder.mkdir(parents=True, exist_ok=True)
    for name in (_BY_WIDTH, _BY_COST):  # an earlier comparison's must not stand beside this table
        (folder / name).unlink(missing_ok=True)
    write_csv(folder / _TABLE, rows, list(dict.fromkeys(key for row in rows for key in row)))
    paired = [row for test in tests for row in test.rows()]
    write_csv(folder / _PAIRED, paired, ["baseline", "other", *Difference._fields])
    pictures = dict(_pictures(comparison, rows, metrics))
    for name, picture in pictures.items():
        (folder / name).write_bytes(picture)
    page = render(
        "comparison.html",
        metrics={"config": runs[0].config, **runs[0].made_with},
        comparison=comparison,
        names=names,
        columns=metrics,
        headline=headline,
        tests=tests,
        pictures={name: base64.b64encode(picture).decode() for name, picture in pictures.items()},
        partings=list(itertools.islice(_partings(comparison, names), _DRAWN_PAIRS)),
        notes=notes,
        parts=units.parts,
        spell_p=_spell_p,
    )
    replace_file(folder / PAGE, page)

    _print_table(comparison, names, headline)
    if len(tests) <= _PRINTED_PAIRS:
        for test in tests:
            _print_test(comparison, test, headline)
    asked = [comparison.rescoring] if comparison.rescoring else []
    print("", *map(printable, notes + asked), f"the whole table, plots and paired tests: {folder / PAGE}", sep="\n")
    return [folder / name for name in (_TABLE, _PAIRED, *pictures, PAGE)]


def _paired_test(comparison: Comparison, pair: Pair, names: Mapping[Group, str]) -> _PairedTest:
    differences = comparison.differences(pair.baseline, pair.other)
    return _PairedTest(names[pair.baseline], names[pair.other], {one.metric: one for one in differences})


def _print_table(comparison: Comparison, names: Mapping[Group, str], metrics: Sequence[str]) -> None:
    def figure(group: Group, metric: str) -> str:
        estimate = group.estimate(metric)
        return units.spell(estimate.value, *estimate.interval, comparison.units.get(metric, ""))

    lines = [["", "seeds", *metrics]]
    for group, name in names.items():
        lines.append([name, str(len(group.runs)), *(figure(group, metric) for metric in metrics)])
    _print_columns(lines)


def _print_test(comparison: Comparison, test: _PairedTest, metrics: Sequence[str]) -> None:
    lines = [["", "difference", "", f"({test.other}, less {test.baseline})"]]
    for metric, one in test.differences.items():
        if metric in metrics:
            figure = units.spell(one.difference, one.low, one.high, comparison.units.get(metric, ""), change=True)
            lines.append([metric, figure, _spell_p(one.p), ""])
    _print_columns(lines)


def _spell_p(p: float) -> str:
    """No test can show less than one in all of its resamples."""
    return "" if math.isnan(p) else "p<0.001" if p < 0.001 else f"p={p:.3f}"


def _names(comparison: Comparison) -> dict[Group, str]:
    widths = {group.settings["width"] for group in comparison.groups}
    keys = [key for key in comparison.columns if key != "width" or widths != {1}]
    keys.sort(key=lambda key: key == comparison.axis)  # the axis comes last
    return {group: tables.label({key: group.settings[key] for key in keys}) for group in comparison.groups}


def _notes(comparison: Comparison) -> list[str]:
    """What a reader must know before trusting the table."""
    notes = []
    for name in comparison.kinds:
        runs = [run for run in comparison.runs if name in run.scores]
        signatures = dict.fromkeys(run.scores[name].signature for run in runs)
        notes += [f"{name}: {signature}" for signature in signatures if signature]
        counts = [(run.scores[name].prompts, run.prompts) for run in runs]
        if partial := [(scored, total) for scored, total in counts if 0 < scored < total]:
            scored, total = min(partial)
            notes.append(
                f"{name} applies to only {scored} of a run's {total} prompts, "
                "so a difference in it may compare different prompts"
            )
    if failed := sum(run.failed for run in comparison.runs):
        notes.append(f"{failed} prompts failed, over all runs; against references they count as empty outputs")
    if not all(pair.is_testable for pair in comparison.pairs()):
        notes.append("runs with different prompts or references have no paired test")
    return notes


def _pictures(comparison: Comparison, rows: Sequence[Row], metrics: Sequence[str]) -> Iterator[tuple[str, bytes]]:
    if len(rows) < 2:
        return
    from decodelab.experiments.scoring import plots

    kinds = comparison.kinds
    quality = [name for name in metrics if kinds[name] == "quality"] or [name for name in metrics if name == "logprob"]
    rest = [name for name in metrics if name not in quality and len({str(row[name]) for row in rows}) > 1]
    costs = [name for name in metrics if kinds[name] == "cost"]
    # Rows and tokens forwarded say nearly what FLOPs do.
    costs = [name for name in costs if "flops" not in costs or name not in ("rows", "tokens_forwarded")]
    figures = {
        _BY_WIDTH: [(comparison.axis, name) for name in (*quality, *rest)],
        _BY_COST: [(cost, name) for cost in costs for name in quality],
    }
    for name, panels in figures.items():
        if panels:
            picture = io.BytesIO()
            plots.figure(rows, comparison.columns, panels, comparison.units).savefig(picture, format="png")
            yield name, picture.getvalue()


def _partings(comparison: Comparison, names: Mapping[Group, str]) -> Iterator[_Parting]:
    """For each pair of runs that kept traces, the first prompt on which their searches part."""
    for pair in comparison.pairs():
        baseline, other = pair.baseline.runs[0], pair.other.runs[0]
        if not (pair.is_testable and _has_traces(baseline) and _has_traces(other)):
            continue
        lines = zip(read_run(baseline.source).lines(), read_run(other.source).lines(), strict=True)
        for line, other_line in itertools.islice(lines, _SEARCHED_PROMPTS):
            if "trace" not in line or "trace" not in other_line:
                continue
            first, second = traces.restored(line["trace"]), traces.restored(other_line["trace"])
            if first.parting(second) is not None:
                labels = [names[pair.baseline], names[pair.other]]
                yield _Parting(line, first.beside(second, names=labels, length=traces.DRAWN).svg)
                break


def _has_traces(run: ScoredRun) -> bool:
    return bool(run.config.get("generation", {}).get("trace")) and holds_run(run.source)


def write_csv(path: Path, rows: Sequence[Row], columns: Sequence[str]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)  # some spreadsheets also split bare text at semicolons
    writer.writerow(columns)
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    replace_file(path, ["\ufeff", text.getvalue()])  # without the mark, Excel does not read it as UTF-8


def _cell(value: Any) -> Any:
    """A leading apostrophe keeps text that a spreadsheet would run as a formula, or turn into a number or a date."""
    if isinstance(value, float) and math.isnan(value):
        return None
    return f"'{value}" if isinstance(value, str) and re.match(r"[=+\-@\s\d]", value) else value


def _print_columns(lines: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print("", *("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines), sep="\n")
