"""The benchmark's rows as a table and as a plot."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

from decodelab.experiments.bench.peers import PEERS

Row = Mapping[str, Any]

_STYLES = {
    "ours": ("#0072b2", "o"),
    "hf": ("#d55e00", "s"),
    "hf_static": ("#e69f00", "D"),
    "hf_paged": ("#cc79a7", "v"),
    "ctranslate2": ("#009e73", "^"),
    "floor": ("#555555", "|"),
}


def _peers(row: Row) -> Mapping[str, Row]:
    """A row without the field `peers` is from a release that timed HF's `generate` alone."""
    older = {"hf" if name == "default" else "hf_static": timing for name, timing in row["hf"].items()}
    return row.get("peers", older or {"hf": {"missing": "out of memory"}})


def table(rows: Sequence[Row]) -> list[dict[str, str]]:
    """Without the columns that no row fills."""
    lines = [_cells(row) for row in rows]
    return [{name: cell or "-" for name, cell in line.items() if any(one[name] for one in lines)} for line in lines]


def _cells(row: Row) -> dict[str, str | None]:
    ours, peers, hf = row["ours"], _peers(row), row["hf"].get(row["hf_setting"])

    def time(timing: Row) -> str:
        if "missing" in timing:
            return timing["missing"]
        notes = [] if timing is ours else [f"{timing['seconds'] / ours['seconds']:.2f}x"]
        notes += [f"BLEU {timing['bleu']:.1f}"] if "bleu" in timing else []
        return f"{timing['seconds']:.3f}" + (f" ({', '.join(notes)})" if notes else "")

    def pair(key: str, digits: int) -> str:
        return " / ".join(f"{timing[key]:.{digits}f}" if timing else "-" for timing in (ours, hf))

    cache, share = row.get("cache_tokens", {}), row.get("bandwidth_share")
    return {
        "Workload": f"{row['workload']}: {row['description']}",
        "Our strategy": row.get("strategy"),
        "Model": row["model"],
        "Ours, s": time(ours),
        **{f"{peer.label}, s": time(peers[name]) if name in peers else None for name, peer in PEERS.items()},
        "Floor, s": None if row["floor_seconds"] is None else f"{row['floor_seconds']:.3f}",
        "Of the copy bandwidth": None if share is None else f"{share:.0%}",
        "First call, s (ours / HF)": pair("cold_seconds", 1),
        "Peak GiB (ours / HF)": pair("peak_gib", 2),
        "Cache, of HF's": f"{cache['ours'] / cache['hf']:.1%}" if cache.get("hf") else None,
        "Outputs": "right" if row["right"] else row.get("error") or "WRONG",
    }


def plot(by_device: Mapping[str, Sequence[Row]]) -> bytes:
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


def _label(row: Row) -> str:
    parts = [row["workload"], row["model"].rpartition("/")[2][:30], (row.get("strategy") or "").partition("(")[0][:30]]
    return ", ".join(filter(None, parts)) + ("" if row["right"] else " (WRONG)")
