"""The end of a multirun: one table, paired differences and plots, as files and on the terminal."""

import base64
import csv
import io
import itertools
import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from decodelab.experiments.config.errors import printable
from decodelab.experiments.runs import traces
from decodelab.experiments.runs.folder import holds_run, read_run, replace_file
from decodelab.experiments.runs.html import render
from decodelab.experiments.scoring import tables, units
from decodelab.experiments.scoring.scores import SCORES, Scored, find_scored
from decodelab.experiments.scoring.tables import Comparison, Group

_TABLE, _PAIRED, PAGE = "table.csv", "paired.csv", "comparison.html"
_BY_WIDTH, _BY_COST = "quality_by_width.png", "quality_by_cost.png"
_BESIDE_QUALITY = ("length", "logprob", "rows", "seconds")  # the terminal has no room for every metric
_PRINTED_PAIRS = 3
_DRAWN_PAIRS, _SEARCHED_PROMPTS = 3, 100


def report(folder: Path, jobs: Sequence[Path]) -> list[Path]:
    """Compares those of a sweep's jobs that have scores. Returns the files that it wrote."""
    scored = [job for job in jobs if any(job.rglob(SCORES))]
    if not scored:
        return []
    for job in (job for job in jobs if job not in scored):
        print(f"note: {job} has no scores, and is left out of the table", file=sys.stderr)
    return write(folder, find_scored(scored))


def write(folder: Path, runs: Sequence[Scored]) -> list[Path]:
    comparison = Comparison(runs)
    rows, names = comparison.rows(), _names(comparison)
    pairs = [(names[a], names[b], comparison.differences(a, b)) for a, b in comparison.pairs() if a.pairs_with(b)]
    paired = [{"baseline": a, "other": b, **difference} for a, b, differences in pairs for difference in differences]
    metrics = [name for name in comparison.kinds if not all(math.isnan(row[name]) for row in rows)]
    headline = [name for name in metrics if comparison.kinds[name] == "quality" or name in _BESIDE_QUALITY]

    folder.mkdir(parents=True, exist_ok=True)
    for name in (_BY_WIDTH, _BY_COST):  # an earlier comparison's must not stand beside this table
        (folder / name).unlink(missing_ok=True)
    _write_csv(folder / _TABLE, rows, list(dict.fromkeys(key for row in rows for key in row)))
    _write_csv(folder / _PAIRED, paired, ["baseline", "other", "metric", "difference", "low", "high", "p"])
    pictures = dict(_pictures(comparison, rows, metrics))
    for name, picture in pictures.items():
        (folder / name).write_bytes(picture)
    page = render(
        "comparison.html",
        metrics=runs[0].saved,
        comparison=comparison,
        rows=list(zip(names.values(), rows, strict=True)),
        columns=metrics,
        headline=headline,
        pairs=[(a, b, {one["metric"]: one for one in differences}) for a, b, differences in pairs],
        pictures={name: base64.b64encode(picture).decode() for name, picture in pictures.items()},
        searches=list(itertools.islice(_searches(comparison, names), _DRAWN_PAIRS)),
        notes=(notes := _notes(comparison)),
        parts=units.parts,
        spell_p=_spell_p,
    )
    replace_file(folder / PAGE, page)

    def spell(metric: str, value: float, low: float, high: float, change: bool = False) -> str:
        return units.spell(value, low, high, comparison.units.get(metric, ""), change)

    _print_columns(
        [["", "seeds", *headline]]
        + [
            [name, str(row["seeds"]), *(spell(m, row[m], row[f"{m}_low"], row[f"{m}_high"]) for m in headline)]
            for name, row in zip(names.values(), rows, strict=True)
        ]
    )
    for a, b, differences in pairs if len(pairs) <= _PRINTED_PAIRS else ():
        _print_columns(
            [["", "difference", "", f"({b}, less {a})"]]
            + [
                [
                    d["metric"],
                    spell(d["metric"], d["difference"], d["low"], d["high"], change=True),
                    _spell_p(d["p"]),
                    "",
                ]
                for d in differences
                if d["metric"] in headline
            ]
        )
    asked = [comparison.rescoring] if comparison.rescoring else []
    print("", *map(printable, notes + asked), f"the whole table, plots and paired tests: {folder / PAGE}", sep="\n")
    return [folder / name for name in (_TABLE, _PAIRED, *pictures, PAGE)]


def _spell_p(p: float) -> str:
    """No test can show less than one in all of its resamples."""
    return "" if math.isnan(p) else "p<0.001" if p < 0.001 else f"p={p:.3f}"


def _names(comparison: Comparison) -> dict[Group, str]:
    widths = {group.settings["width"] for group in comparison.groups}
    keys = sorted((key for key in comparison.columns if key != "width" or widths != {1}), key=comparison.axis.__eq__)
    return {group: tables.label({key: group.settings[key] for key in keys}) for group in comparison.groups}


def _notes(comparison: Comparison) -> list[str]:
    """What a reader must know before trusting the table."""
    notes = []
    for name in comparison.kinds:
        scores = [(run.saved["scores"].get(name), run.saved["prompts"]) for run in comparison.runs]
        notes += [
            f"{name}: {text}" for text in dict.fromkeys(s["signature"] for s, _ in scores if s and s["signature"])
        ]
        if partial := [(s["prompts"], total) for s, total in scores if s and 0 < s["prompts"] < total]:
            note = "{} applies to only {} of a run's {} prompts, so a difference in it may compare different prompts"
            notes.append(note.format(name, *min(partial)))
    if failed := sum(run.saved["failed"] for run in comparison.runs):
        notes.append(f"{failed} prompts failed, over all runs; against references they count as empty outputs")
    if not all(a.pairs_with(b) for a, b in comparison.pairs()):
        notes.append("runs with different prompts or references have no paired test")
    return notes


def _pictures(
    comparison: Comparison, rows: Sequence[Mapping[str, Any]], metrics: Sequence[str]
) -> Iterator[tuple[str, bytes]]:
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
            plots.figure(rows, comparison.columns, panels, comparison.units).savefig(
                picture := io.BytesIO(), format="png"
            )
            yield name, picture.getvalue()


def _searches(comparison: Comparison, names: Mapping[Group, str]) -> Iterator[tuple[Mapping[str, Any], str]]:
    """For each pair of runs that kept traces: the first prompt on which their searches part, and its drawing."""
    for pair in (pair for pair in comparison.pairs() if pair[0].pairs_with(pair[1])):
        runs = [group.runs[0] for group in pair]
        folders = [run.folder / run.saved["run"] for run in runs]
        traced = all(run.saved["config"].get("generation", {}).get("trace") for run in runs)
        if not traced or not all(map(holds_run, folders)):
            continue
        for lines in itertools.islice(zip(*(read_run(f).lines() for f in folders), strict=True), _SEARCHED_PROMPTS):
            if all("trace" in line for line in lines):
                first, second = (traces.restored(line["trace"]) for line in lines)
                if first.parting(second) is not None:
                    yield lines[0], first.beside(second, names=[names[g] for g in pair], length=traces.DRAWN).svg
                    break


def _write_csv(path: Path, rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)  # some spreadsheets also split bare text at semicolons
    writer.writerows([columns, *([_cell(row.get(column)) for column in columns] for row in rows)])
    replace_file(path, ["\ufeff", text.getvalue()])  # without the mark, Excel does not read it as UTF-8


def _cell(value: Any) -> Any:
    """A leading apostrophe keeps text that a spreadsheet would run as a formula, or turn into a number or a date."""
    if isinstance(value, float) and math.isnan(value):
        return None
    return f"'{value}" if isinstance(value, str) and re.match(r"[=+\-@\s\d]", value) else value


def _print_columns(lines: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print("", *("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines), sep="\n")
