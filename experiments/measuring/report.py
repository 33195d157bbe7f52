"""The benchmark's rows as tables, as a plot and as a page. Workloads are read as stored, since saved runs are too."""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from decodelab.experiments.config.errors import printable
from decodelab.experiments.measuring.peers import PEERS
from decodelab.experiments.runs.folder import RunFolder

PLOT = "benchmark.png"

Cells = Mapping[str, str]
"""A line of a table, by the headings of its columns."""


class StoredTiming(TypedDict, total=False):
    """What the report reads of one side. A peer that did not run has only `missing`."""

    seconds: float
    cold_seconds: float
    peak_gib: float
    total_gib: float
    bleu: float
    missing: str


class StoredRow(TypedDict):
    """What the report reads of an entry of `workloads` in `metrics.json`. Older releases stored fewer fields."""

    workload: str
    model: str
    description: str
    ours: StoredTiming
    hf: dict[str, StoredTiming]
    hf_setting: str | None
    floor_seconds: float | None
    right: bool
    quantised: NotRequired[bool]
    strategy: NotRequired[str | None]
    peers: NotRequired[dict[str, StoredTiming]]
    cache_tokens: NotRequired[dict[str, int]]
    bandwidth_share: NotRequired[float | None]
    error: NotRequired[str | None]


_STYLES = {
    "ours": ("#0072b2", "o"),
    "hf": ("#d55e00", "s"),
    "hf_static": ("#e69f00", "D"),
    "hf_paged": ("#cc79a7", "v"),
    "ctranslate2": ("#009e73", "^"),
    "floor": ("#555555", "|"),
}


def publish(
    folder: RunFolder, metrics: Mapping[str, Any], tables: Sequence[Sequence[Cells]], picture: bytes | None = None
) -> None:
    """Finish the folder, and print the tables."""
    folder.finish(metrics, "benchmark.html", tables=tables, picture=picture and base64.b64encode(picture).decode())
    for lines in tables:
        print_markdown(lines)
    print(f"on {metrics['hardware']['device']}; results in {folder.path}")


def print_markdown(lines: Sequence[Cells]) -> None:
    headings = list(lines[0])
    for cells in (headings, ["---"] * len(headings), *(line.values() for line in lines)):
        print(printable(f"| {' | '.join(cells)} |"))
    print()


def outputs_cell(right: bool, error: str | None = None) -> str:
    return "right" if right else error or "WRONG"


def number_cell(value: float | None, form: str = "{}") -> str:
    return "-" if value is None else form.format(value)


def table(rows: Sequence[StoredRow]) -> list[Cells]:
    """Without the columns that no row fills."""
    lines = [_cells(row) for row in rows]
    filled = {heading for line in lines for heading, cell in line.items() if cell}
    return [{heading: cell or "-" for heading, cell in line.items() if heading in filled} for line in lines]


def _peers(row: StoredRow) -> Mapping[str, StoredTiming]:
    """A row without the field `peers` is from a release that timed HF's `generate` alone."""
    if "peers" in row:
        return row["peers"]
    older = {"hf" if setting == "default" else "hf_static": timing for setting, timing in row["hf"].items()}
    return older or {"hf": {"missing": "out of memory"}}


def _cells(row: StoredRow) -> dict[str, str | None]:
    ours, peers = row["ours"], _peers(row)
    hf = row["hf"].get(row["hf_setting"] or "", StoredTiming())

    def time(timing: StoredTiming) -> str:
        if "missing" in timing:
            return timing["missing"]
        notes = [] if timing is ours else [f"{timing['seconds'] / ours['seconds']:.2f}x"]
        notes += [f"BLEU {timing['bleu']:.1f}"] if "bleu" in timing else []
        return f"{timing['seconds']:.3f}" + (f" ({', '.join(notes)})" if notes else "")

    cache, share = row.get("cache_tokens", {}), row.get("bandwidth_share")
    totals = " / ".join(number_cell(side.get("total_gib"), "{:.2f}") for side in (ours, hf))
    return {
        "Workload": f"{row['workload']}: {row['description']}",
        "Our strategy": row.get("strategy"),
        "Model": row["model"],
        "Ours, s": time(ours),
        **{f"{peer.label}, s": time(peers[name]) if name in peers else None for name, peer in PEERS.items()},
        "Floor, s": None if row["floor_seconds"] is None else f"{row['floor_seconds']:.3f}",
        "Of the copy bandwidth": None if share is None else f"{share:.0%}",
        "First call, s (ours / HF)": " / ".join(number_cell(side.get("cold_seconds"), "{:.1f}") for side in (ours, hf)),
        "Peak GiB (ours / HF)": " / ".join(number_cell(side.get("peak_gib"), "{:.2f}") for side in (ours, hf)),
        "With the weights, GiB (ours / HF)": totals if row.get("quantised") and ours.get("total_gib") else None,
        "Cache, of HF's": f"{cache['ours'] / cache['hf']:.1%}" if cache.get("hf") else None,
        "Outputs": outputs_cell(row["right"], row.get("error")),
    }


def save_plot(folder: Path, by_device: Mapping[str, Sequence[StoredRow]]) -> bytes:
    picture = plot(by_device)
    (folder / PLOT).write_bytes(picture)
    return picture


def plot(by_device: Mapping[str, Sequence[StoredRow]]) -> bytes:
    """A PNG with a panel for each device, and in it a line for each workload, from its floor to its slowest peer."""
    from matplotlib import ticker
    from matplotlib.figure import Figure

    from decodelab.experiments.scoring.plots import legend

    heights = [len(rows) + 2 for rows in by_device.values()]
    figure = Figure(figsize=(8, 0.5 + 0.3 * sum(heights) + 0.3 * len(heights)), layout="constrained", dpi=150)
    panels = figure.subplots(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    marks = {}
    for axes, (device, rows) in zip(panels, by_device.items(), strict=True):
        for y, row in enumerate(rows):
            times = {name: timing.get("seconds") for name, timing in _peers(row).items()}
            times |= {"floor": row["floor_seconds"], "ours": row["ours"]["seconds"]}
            known = {name: seconds for name, seconds in times.items() if seconds and name in _STYLES}
            axes.hlines(y, min(known.values()), max(known.values()), color="#bbbbbb", linewidth=1)
            for name, seconds in known.items():
                colour, marker = _STYLES[name]
                size = {"markersize": 11, "markeredgewidth": 1.5} if name == "floor" else {"markersize": 6}
                (marks[name],) = axes.plot(seconds, y, color=colour, marker=marker, linestyle="", **size)
        axes.set_yticks(range(len(rows)), list(map(_label, rows)), parse_math=False)
        axes.set(xscale="log", ylim=(len(rows) - 0.4, -0.6), xlabel="Seconds")
        axes.set_title(device, loc="left", fontsize="medium", parse_math=False)
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
        axes.xaxis.set_minor_formatter(ticker.NullFormatter())
        axes.grid(axis="x", alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    labels = {"ours": "decodelab", **{name: peer.label for name, peer in PEERS.items()}, "floor": "Floor"}
    shown = {label: marks[name] for name, label in labels.items() if name in marks}
    legend(figure, shown, loc="outside lower center", ncols=len(shown))
    figure.savefig(picture := io.BytesIO(), format="png")
    return picture.getvalue()


def _label(row: StoredRow) -> str:
    model = row["model"].rpartition("/")[2]
    strategy = (row.get("strategy") or "").partition("(")[0]
    label = ", ".join(filter(None, [row["workload"], model[:30], strategy[:30]]))
    return label if row["right"] else f"{label} (WRONG)"
