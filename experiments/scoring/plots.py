"""Plots of a comparison's rows, with their intervals as error bars. Importing this loads matplotlib."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib import font_manager, rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from decodelab.experiments.scoring import tables
from decodelab.experiments.scoring.units import PREFIXED, SHARE

Rows = Sequence[tables.Row]

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")  # after Okabe and Ito
_MARKERS = "os^Dv"
_LEGEND_LINES = 20
_LABEL_LETTERS = 90


def draw(axes: Axes, rows: Rows, settings: Sequence[str], x: str, y: str, units: Mapping[str, str]) -> dict[str, Any]:
    """A curve for each series: the rows that differ only along one setting, which is `x` if that is one.
    Returns the curves by their labels.
    """
    along = x if x in settings else tables.axis([{key: row[key] for key in settings} for row in rows])
    series = _series(rows, [key for key in settings if key != along])
    places = sorted({row[x] for row in rows if _known(row[x])})
    spans_octaves = bool(places) and places[0] > 0 and places[-1] >= 8 * places[0]
    logarithmic = spans_octaves and (x == "width" or x not in settings)
    curves = {}
    for index, (name, members) in enumerate(series.items()):
        points = sorted((row for row in members if _known(row[x]) and _known(row[y])), key=lambda row: row[along])
        # At one setting the series stand side by side, or their bars would hide each other.
        nudge = (index - (len(series) - 1) / 2) * 0.05 / len(series) if x in settings and places else 0
        if logarithmic:
            xs = [row[x] * (places[-1] / places[0]) ** nudge for row in points]
        else:
            xs = [row[x] + nudge * ((places[-1] - places[0]) or 1) for row in points]
        ys, colour = [row[y] for row in points], _COLOURS[index % len(_COLOURS)]
        (curve,) = axes.plot(
            xs, ys, color=colour, marker=_MARKERS[index % len(_MARKERS)], markersize=4.5, linewidth=1.3
        )
        axes.vlines(xs, *_ends(points, y), color=colour, linewidth=1, alpha=0.6)
        axes.hlines(ys, *_ends(points, x), color=colour, linewidth=1, alpha=0.6)
        if points:
            curves[name] = curve

    _scale_x(axes, places, logarithmic, is_setting=x in settings)
    if max((abs(row[y]) for row in rows if _known(row[y])), default=0) >= 1e4:
        axes.yaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    _name(axes.xaxis, x, units.get(x, ""))
    _name(axes.yaxis, y, units.get(y, ""))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return curves


def _series(rows: Rows, settings: Sequence[str]) -> dict[str, list[tables.Row]]:
    """The rows under their labels, which name the strategy and those of these settings that vary."""
    naming = [key for key in settings if key == "strategy" or len({str(row[key]) for row in rows}) > 1]
    series: dict[str, list[tables.Row]] = {}
    for row in rows:
        series.setdefault(tables.label({key: row[key] for key in naming}), []).append(row)
    return series


def _scale_x(axes: Axes, places: Sequence[float], logarithmic: bool, is_setting: bool) -> None:
    """`places` are the values on the axis, in order."""
    if logarithmic:
        axes.set_xscale("log")
        axes.xaxis.set_minor_formatter(ticker.NullFormatter())
        if places[-1] < 100 * places[0]:
            axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    if logarithmic or (places and places[-1] >= 1e4):
        axes.xaxis.set_major_formatter(
            ticker.EngFormatter(sep="") if places[0] >= 1 else ticker.FormatStrFormatter("%g")
        )
    if is_setting and len(places) <= 10:
        axes.set_xticks(places, [f"{place:g}" for place in places])
        axes.set_xticks([], minor=True)


def _name(axis: Axis, name: str, unit: str) -> None:
    if unit == SHARE:
        axis.set_major_formatter(ticker.FuncFormatter(lambda share, _: f"{round(100 * share, 8):zg}%"))
    elif unit in PREFIXED:
        axis.set_major_formatter(ticker.EngFormatter(sep=""))
    axis.set_label_text(_drawable(name if unit in ("", SHARE, name) else f"{name} ({unit})"), parse_math=False)


def legend(place: Axes | Figure, curves: Mapping[str, Any], **style: Any) -> None:
    """Labels hold the user's text, in which matplotlib would read `$` as maths and a leading `_` as "hide this"."""
    shown = list(curves)[:_LEGEND_LINES]
    if not shown:
        return
    title = f"the first {len(shown)} of {len(curves)}" if len(shown) < len(curves) else None
    handles, blanks = [curves[name] for name in shown], [" "] * len(shown)
    box = place.legend(handles, blanks, title=title, frameon=False, fontsize="small", **style)
    for text, name in zip(box.get_texts(), shown, strict=True):
        text.set(text=_drawable(name), parse_math=False)


def figure(rows: Rows, settings: Sequence[str], panels: Sequence[tuple[str, str]], units: Mapping[str, str]) -> Figure:
    """A panel for each (x, y), above one legend. It is made without pyplot, so no display is needed."""
    across = min(len(panels), 3 if len(panels) != 4 else 2)
    down = math.ceil(len(panels) / across)
    whole = Figure(layout="constrained", dpi=150)
    curves: dict[str, Any] = {}
    for index, (x, y) in enumerate(panels):
        curves |= draw(whole.add_subplot(down, across, index + 1), rows, settings, x, y, units)
    width = max(3.8 * across, 7)
    columns = max(1, min(len(curves), int(width * 13 / (6 + max(map(len, curves), default=0)))))
    legend(whole, curves, loc="outside lower center", ncols=columns)
    whole.set_size_inches(width, 3 * down + 0.3 + 0.2 * math.ceil(min(len(curves), _LEGEND_LINES) / columns))
    return whole


def scaling(sampled: Rows, others: Rows, x: str, x_label: str) -> Figure:
    """Accuracy against the cost `x`, with a curve for each `rule`.

    Those of the `sampled` rows share their costs, at which bars would hide each other, so their intervals are bands.
    """
    whole = Figure(layout="constrained", dpi=200)
    axes, curves = whole.add_subplot(), {}
    for index, rule in enumerate(dict.fromkeys(row["rule"] for row in (*sampled, *others))):
        points = sorted((row for row in (*sampled, *others) if row["rule"] == rule), key=lambda row: row["k"])
        xs, ys, colour = (
            [row[x] for row in points],
            [row["accuracy"] for row in points],
            _COLOURS[index % len(_COLOURS)],
        )
        style: dict[str, Any] = {"color": colour, "marker": _MARKERS[index % len(_MARKERS)], "markersize": 4.5}
        if points[0] in sampled:
            (curves[rule],) = axes.plot(xs, ys, linewidth=1.6, **style)
            axes.fill_between(xs, *_ends(points, "accuracy"), color=colour, alpha=0.1, linewidth=0)
            continue
        is_swept = len(points) > 1
        name = f"{rule} (by {points[0]['setting']})" if is_swept else rule
        (curves[name],) = axes.plot(xs, ys, linewidth=1.3, linestyle="--", markerfacecolor="white", zorder=3, **style)
        axes.vlines(xs, *_ends(points, "accuracy"), color=colour, linewidth=0.9, alpha=0.7)
        for row, place in zip(points, zip(xs, ys, strict=True), strict=True) if is_swept else ():
            axes.annotate(f"{row['k']:g}", place, (4, 4), textcoords="offset points", color=colour, fontsize="small")

    places = sorted(row[x] for row in (*sampled, *others) if _known(row[x]))
    _scale_x(axes, places, logarithmic=True, is_setting=False)
    _mark_samples(axes, {row["k"]: row[x] for row in sampled if _known(row[x])})
    _name(axes.xaxis, x_label, "")
    _name(axes.yaxis, "Accuracy", SHARE)
    axes.grid(alpha=0.25)
    columns = 2 if max(map(len, curves)) <= _LABEL_LETTERS // 2 else 1
    legend(whole, curves, loc="outside lower center", ncols=columns, handlelength=3)
    whole.set_size_inches(6, 3.9 + 0.2 * math.ceil(min(len(curves), _LEGEND_LINES) / columns))
    return whole


def _mark_samples(axes: Axes, costs: Mapping[int, float]) -> None:
    """Along the top. A long prompt puts the smallest k close together, and then some are left out."""
    left, right = axes.get_xlim()
    marks: list[int] = []
    for k, cost in costs.items():
        if not marks or cost / costs[marks[-1]] > (right / left) ** 0.04:
            marks.append(k)
    top = axes.secondary_xaxis("top")
    top.set_xticks([costs[k] for k in marks], list(map(str, marks)))
    top.set_xticks([], minor=True)
    top.set_xlabel("Samples k")


def save(whole: Figure, path: Path) -> None:
    with rc_context({"pdf.fonttype": 42}):  # publishers refuse the default, Type 3
        whole.savefig(path)


def _known(value: Any) -> bool:
    return value is not None and not math.isnan(value)


def _ends(points: Rows, name: str) -> tuple[list[float], list[float]]:
    return [row.get(f"{name}_low", math.nan) for row in points], [row.get(f"{name}_high", math.nan) for row in points]


def _drawable(text: str) -> str:
    """A letter that the font lacks becomes its escape, since empty boxes would make different labels look alike.
    A long label loses its middle.
    """
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    text = "".join(c if font.get_char_index(ord(c)) else ascii(c)[1:-1] for c in text)
    half = _LABEL_LETTERS // 2
    return text if len(text) <= _LABEL_LETTERS else f"{text[:half]}…{text[-half:]}"
