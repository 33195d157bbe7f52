"""Searches as SVG: a column for each position, wrapped into bands like a score, with the first output on top.

No line crosses another, and each path reads straight along its row until it ends.
"""

import html
import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from decodelab.engine.results.trace_tokens import PROMPT, Parting, Token, Tokens, parting

# In pixels.
_PAGE = 960  # the picture's width
_MARGIN = 10
_ROW = 20  # a row's height
_CHIP = 16  # the height of a chip, the box around a token
_CELL = 7.25  # one character of the monospace font
_PAD = 3  # between a chip's edge and its text
_GUTTER = 10  # between columns

# In cells.
_LONGEST_TOKEN = 16
_LONGEST_NAME = 80


class _Style(NamedTuple):
    """The colours of a chip."""

    fill: str
    text: str
    line: str  # of its probability bar, and of the line that leads to it


class _LegendItem(NamedTuple):
    """A piece of a line above the picture."""

    text: str
    sample: str = ""  # SVG, drawn before the text


class _Place(NamedTuple):
    """Where a node stands in a band."""

    position: int
    row: int


_INK = "#1a1a1a"
_QUIET = "#666"
_BLUE = "#0b6aa8"
_RED = "#b8431a"
_AMBER = "#d98e00"
_SEARCHES_PART = "#ffe9b3"
_OUTPUTS_PART = "#ecdff5"
_STYLES = {
    "first output": _Style(fill=_BLUE, text="#fff", line="#3d9ad6"),
    "other outputs": _Style(fill="#d3e8f7", text=_INK, line="#6fb0dc"),
    "accepted guess": _Style(fill="#c4efd9", text=_INK, line="#3dae7d"),
    "in no output": _Style(fill="#efefef", text="#444", line="#aaa"),
    "rejected": _Style(fill="#fdebe4", text=_RED, line="#e9a088"),
}
_ENDS = {"pruned": "\N{MULTIPLICATION SIGN}", "finished": "\N{BLACK SQUARE}"}


@dataclass(frozen=True)
class Drawing:
    """A picture that a notebook shows."""

    svg: str = field(repr=False)
    """A whole SVG document in ASCII, which can also stand inside an HTML page."""

    def _repr_svg_(self) -> str:
        return self.svg


class _Tree:
    """The tokens of one search that are drawn, cut into chains that each take a row."""

    def __init__(self, tokens: Tokens, width: int, length: int | None) -> None:
        self.tokens = tokens
        self.columns = _columns(tokens, width, length)
        self.children: dict[int, list[int]] = defaultdict(list)
        for position, column in self.columns.items():
            if position >= 0:
                for node in column:
                    self.children[tokens[node].parent].append(node)
        self._chains = self._cut_into_chains()

    def _cut_into_chains(self) -> list[dict[int, int]]:
        """Each chain's node at each position. From the top down: a chain, then what branches off it, latest first."""
        chains = []
        starts = [(-1, PROMPT)]
        while starts:
            position, node = starts.pop()
            chain = {position: node}
            while self.children[node]:
                position += 1
                node, *others = self.children[node]
                chain[position] = node
                starts += [(position, other) for other in reversed(others)]
            chains.append(chain)
        return chains

    def places(self, band: range) -> dict[int, _Place]:
        """Where each node in `band` stands. Of the first column, only the nodes that go on get a place."""
        places: dict[int, _Place] = {}
        first_free_row = dict.fromkeys(band, 0)
        for chain in self._chains:
            inside = [position for position in band if position in chain]
            if inside and inside != [band.start]:
                row = max(first_free_row[position] for position in inside)
                for position in inside:
                    places[chain[position]] = _Place(position, row)
                    first_free_row[position] = row + 1
        return places

    def label(self, node: int) -> str:
        if node == PROMPT:
            return "prompt"
        token = self.tokens[node]
        if not token.text:
            return str(token.token) if token.text is None else f"<{token.token}>"
        return _cut(token.text.replace(" ", "\N{MIDDLE DOT}"), _LONGEST_TOKEN)

    def end(self, node: int) -> str:
        """The mark after a node's chip, if its path ends there or is not drawn further."""
        token = self.tokens.get(node)
        if token is None:
            return ""
        if token.fate == "finished":
            return f"{_ENDS['finished']} {token.score:.3g}"
        if token.fate == "pruned":
            return _ENDS["pruned"]
        return "…" if token.fate == "kept" and not self.children[node] else ""


def _columns(tokens: Tokens, width: int, length: int | None) -> dict[int, list[int]]:
    """The nodes to draw at each position, at most `width` of them. The prompt stands at position -1."""
    reach = {node: token.position for node, token in tokens.items()}  # the last position of any path through it
    for node, token in reversed(tokens.items()):
        reach[token.parent] = max(reach.get(token.parent, 0), reach[node])

    def preference(node: int) -> tuple[float, bool, int, float]:
        token = tokens[node]
        output = math.inf if token.output is None else token.output
        return output, token.fate == "rejected", -reach[node], node

    children: dict[int, list[int]] = defaultdict(list)
    for node, token in tokens.items():
        children[token.parent].append(node)
    columns = {-1: [PROMPT]}
    longest = 1 + reach.get(PROMPT, -1)
    for position in range(min(length or len(tokens), longest)):
        candidates = (child for node in columns[position - 1] for child in children[node])
        columns[position] = sorted(candidates, key=preference)[:width]
    return columns


def draw(searches: Sequence[Tokens], names: Sequence[str], width: int, length: int | None) -> Drawing:
    """The picture of one search, or of two along the same positions."""
    trees = [_Tree(tokens, width, length) for tokens in searches]
    parted = parting(*searches) if len(searches) == 2 else Parting(position=None, tokens=set(), outputs=None)
    widths = _column_widths(trees)
    highlights = {parted.outputs: _OUTPUTS_PART, parted.position: _SEARCHES_PART}

    parts = []
    y = float(_MARGIN)
    for line in _heading(trees, names, parted):
        parts.append(_legend_line(line, y))
        y += _ROW
    for band in _bands(widths):
        left = {position: _MARGIN + sum(widths[p] for p in range(band.start, position)) for position in band}
        top = y + _ROW / 2
        body = [f'<path d="M{_MARGIN} {top:g}H{_PAGE - _MARGIN}" stroke="#ddd"/>']
        body += [_text(left[position] + _PAD, top, str(position), _QUIET, 'font-size="10"') for position in band[1:]]
        y = top + _ROW - 2
        for tree, name in zip(trees, names, strict=True):
            places = tree.places(band)
            if places and len(trees) > 1:
                body.append(_text(_MARGIN, y, _cut(name, _LONGEST_NAME), _INK, 'font-weight="bold"'))
                y += _ROW
            corners = {node: (left[place.position], y + place.row * _ROW) for node, place in places.items()}
            body += _panel(tree, corners, parted.tokens)
            y += _ROW * max((place.row + 1 for place in places.values()), default=0)
        for position in band[1:]:
            if position in highlights:
                x = left[position] - _GUTTER / 2
                parts.append(_box(x, top, width=widths[position], height=y - top, fill=highlights[position]))
        parts += body

    height = math.ceil(y + _MARGIN)
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_PAGE}" height="{height}" viewBox="0 0 {_PAGE} {height}" '
        'font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="12">'
        f"{_box(0, 0, _PAGE, height, '#fff')}{''.join(parts)}</svg>"
    )
    return Drawing(svg.encode("ascii", "xmlcharrefreplace").decode())


def _column_widths(trees: Sequence[_Tree]) -> dict[int, float]:
    """For each position, the pixels that its widest chip or its number needs."""
    widths: dict[int, float] = defaultdict(float)
    for tree in trees:
        for position, column in tree.columns.items():
            number = _width(str(position)) + _GUTTER
            for node in column:
                chip = _width(tree.label(node)) + _width(tree.end(node)) + 2 * _PAD + _GUTTER
                widths[position] = max(widths[position], chip, number)
    return widths


def _bands(widths: Mapping[int, float]) -> Iterator[range]:
    """Runs of positions that fit the page. Each begins with the last column of the one before, or with the prompt."""
    start = -1
    last = max(widths)
    while start < last:
        stop = start + 1
        used = widths[start]
        while stop <= last and used + widths[stop] <= _PAGE - 2 * _MARGIN:
            used += widths[stop]
            stop += 1
        yield range(start, stop)
        start = stop - 1


def _panel(tree: _Tree, corners: Mapping[int, tuple[float, float]], marked: set[Token]) -> list[str]:
    """One search's part of a band: the lines, and then a chip at each of the top left `corners`."""
    lines = defaultdict[str, str](str)  # path data, by style
    chips = []
    middle = _CHIP / 2
    for node, (x, y) in corners.items():
        token = tree.tokens.get(node)
        label = tree.label(node)
        if token is None or token.parent not in corners:  # the band's first column
            chips.append(_text(x + _PAD, y, label, _QUIET, 'font-style="italic"'))
            continue
        style = _style(token)
        from_x, from_y = corners[token.parent]
        from_x += _width(tree.label(token.parent)) + 2 * _PAD
        if from_y == y:
            lines[style] += f"M{from_x:g} {y + middle:g}H{x:g}"
        else:
            lines[style] += f"M{x - 6:g} {from_y + middle:g}V{y + middle - 4:g}q0 4 4 4h2"

        colours = _STYLES[style]
        size = _width(label) + 2 * _PAD
        chip = _box(x, y, width=size, height=_CHIP, fill=colours.fill, outline=_AMBER if token in marked else None)
        chip += _text(x + _PAD, y, label, colours.text)
        if not math.isnan(token.logprob):
            chip += _bar(x, y + _CHIP, size * math.exp(token.logprob), colours.line)
        if end := tree.end(node):
            chip += _text(x + size + 1, y, end, _RED if token.fate == "pruned" else _INK)
        chips.append(f"<g><title>{html.escape(_tooltip(node, token))}</title>{chip}</g>")
    paths = [
        f'<path d="{lines[style]}" fill="none" stroke="{colours.line}" stroke-width="1.5"/>'
        for style, colours in reversed(_STYLES.items())
        if style in lines
    ]
    return paths + chips


def _heading(trees: Sequence[_Tree], names: Sequence[str], parted: Parting) -> Iterator[list[_LegendItem]]:
    """The lines above the picture: a summary of each search, where two searches part, and the key."""
    for tree, name in zip(trees, names, strict=True):
        yield [_LegendItem(_summary(tree, name))]
    tokens = [token for tree in trees for token in tree.tokens.values()]
    if len(trees) == 2:
        unit = "step" if all(token.step == token.position for token in tokens) else "position"
        yield list(_comparison(parted, unit))
    yield list(_key(tokens))


def _summary(tree: _Tree, name: str) -> str:
    fates = Counter(token.fate for token in tree.tokens.values())
    counts = ", ".join(f"{fates[fate]} {fate}" for fate in ("kept", "pruned", "finished", "rejected") if fates[fate])
    drawn = sum(map(len, tree.columns.values())) - 1  # the prompt is no token
    rest = f"; {drawn} of them are drawn" if drawn < len(tree.tokens) else ""
    return f"{_cut(name, _LONGEST_NAME // 2)}: {len(tree.tokens)} tokens ({counts}){rest}"


def _comparison(parted: Parting, unit: str) -> Iterator[_LegendItem]:
    if parted.position is None:
        yield _LegendItem("the searches hold the same paths")
    else:
        yield _LegendItem(f"the searches part at {unit} {parted.position}", _swatch(_SEARCHES_PART))
    if parted.outputs is None:
        yield _LegendItem("the first outputs are equal")
    elif parted.outputs != parted.position:
        yield _LegendItem(f"the first outputs part at {unit} {parted.outputs}", _swatch(_OUTPUTS_PART))
    if parted.tokens:
        yield _LegendItem("held by only one", _swatch("#fff", outline=_AMBER))


def _key(tokens: Sequence[Token]) -> Iterator[_LegendItem]:
    """The colours and marks that `tokens` use."""
    styles = set(map(_style, tokens))
    for style, colours in _STYLES.items():
        if style in styles:
            yield _LegendItem(style, _swatch(colours.fill))
    fates = {token.fate for token in tokens}
    if "pruned" in fates:
        yield _LegendItem("pruned", _text(4, 0, _ENDS["pruned"], _RED))
    if "finished" in fates:
        yield _LegendItem("finished", _text(4, 0, _ENDS["finished"], _INK))
    yield _LegendItem("probability", _bar(0, _CHIP - 4, 12, _QUIET))


def _legend_line(items: Sequence[_LegendItem], y: float) -> str:
    parts = []
    x = float(_MARGIN)
    for item in items:
        indent = 16 if item.sample else 0
        parts.append(f'<g transform="translate({x:g} {y:g})">{item.sample}{_text(indent, 0, item.text, _INK)}</g>')
        x += indent + _width(item.text) + 14
    return "".join(parts)


def _style(token: Token) -> str:
    if token.accepted:
        return "accepted guess"
    if token.output is None:
        return "rejected" if token.fate == "rejected" else "in no output"
    return "other outputs" if token.output else "first output"


def _tooltip(node: int, token: Token) -> str:
    text = "" if token.text is None else f" {token.text!r}"
    numbers = f"score {token.score:.4g}, logprob {token.logprob:.4g}, total {token.total:.4g}"
    return f"node {node}, step {token.step}: token {token.token}{text}, {token.fate}\n{numbers}"


def _swatch(fill: str, outline: str | None = None) -> str:
    return _box(0, 2, 12, 12, fill, outline)


def _box(x: float, y: float, width: float, height: float, fill: str, outline: str | None = None) -> str:
    stroke = f' stroke="{outline}" stroke-width="2"' if outline else ""
    return f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" rx="2" fill="{fill}"{stroke}/>'


def _bar(x: float, y: float, length: float, colour: str) -> str:
    return f'<path d="M{x:g} {y:g}h{length:.1f}" stroke="{colour}" stroke-width="2"/>'


def _text(x: float, top: float, text: str, colour: str, style: str = "") -> str:
    return f'<text x="{x:g}" y="{top + 12:g}" fill="{colour}" {style}>{html.escape(text)}</text>'


def _width(text: str) -> float:
    return _CELL * sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def _cut(text: str, cells: int) -> str:
    """`text` cut to so many `cells`, on one line, and without the control characters that XML forbids."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    if _width(text) <= cells * _CELL:
        return text
    return next(text[:size] for size in range(cells, -1, -1) if _width(text[:size]) < cells * _CELL) + "…"
