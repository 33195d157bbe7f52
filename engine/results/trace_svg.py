"""Searches as SVG: a column for each position, wrapped into bands like a score, with the first output on top.

No line crosses another, and each path reads straight along its row until it ends.
"""

import html
import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from decodelab.engine.results.trace_tokens import PROMPT, Parting, Token, Tokens, parting

# In pixels. A cell is one character of the monospace font.
_PAGE, _MARGIN, _ROW, _CHIP, _CELL, _PAD, _GUTTER = 960, 10, 20, 16, 7.25, 3, 10
_LONGEST_TOKEN, _LONGEST_NAME = 16, 80  # cells

_INK, _QUIET, _BLUE, _RED, _AMBER = "#1a1a1a", "#666", "#0b6aa8", "#b8431a", "#d98e00"
_SEARCHES_PART, _OUTPUTS_PART = "#ffe9b3", "#ecdff5"
_STYLES = {  # a chip's fill, its text, and its bar and the line that leads to it
    "first output": (_BLUE, "#fff", "#3d9ad6"),
    "other outputs": ("#d3e8f7", _INK, "#6fb0dc"),
    "accepted guess": ("#c4efd9", _INK, "#3dae7d"),
    "in no output": ("#efefef", "#444", "#aaa"),
    "rejected": ("#fdebe4", _RED, "#e9a088"),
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
        reach = {node: token.position for node, token in tokens.items()}
        for node, token in reversed(tokens.items()):
            reach[token.parent] = max(reach.get(token.parent, 0), reach[node])

        def preference(node: int) -> tuple[float, bool, int, float]:
            token = tokens[node]
            return math.inf if token.output is None else token.output, token.fate == "rejected", -reach[node], node

        everyone: dict[int, list[int]] = defaultdict(list)
        for node, token in tokens.items():
            everyone[token.parent].append(node)
        self.children: dict[int, list[int]] = defaultdict(list)
        self.columns = {-1: [PROMPT]}
        for position in range(min(length or len(tokens), 1 + reach.get(PROMPT, -1))):
            candidates = (child for node in self.columns[position - 1] for child in everyone[node])
            self.columns[position] = sorted(candidates, key=preference)[:width]
            for node in self.columns[position]:
                self.children[tokens[node].parent].append(node)

        # From the top down: a chain, then what branches off it, the latest first.
        self._chains, starts = [], [(-1, PROMPT)]
        while starts:
            position, node = starts.pop()
            chain = {position: node}
            while self.children[node]:
                position, (node, *others) = position + 1, self.children[node]
                chain[position] = node
                starts += [(position, other) for other in reversed(others)]
            self._chains.append(chain)

    def rows(self, band: range) -> dict[int, tuple[int, int]]:
        """The position and the row of each node in `band`. Of the first column, only those that go on."""
        places, free = dict[int, tuple[int, int]](), dict.fromkeys(band, 0)
        for chain in self._chains:
            inside = [position for position in band if position in chain]
            if inside and inside != [band.start]:
                row = max(free[position] for position in inside)
                places |= {chain[position]: (position, row) for position in inside}
                free |= dict.fromkeys(inside, row + 1)
        return places

    def label(self, node: int) -> str:
        if node == PROMPT:
            return "prompt"
        token = self.tokens[node]
        if not token.text:
            return str(token.token) if token.text is None else f"<{token.token}>"
        return _cut(token.text.replace(" ", "\N{MIDDLE DOT}"), _LONGEST_TOKEN)

    def end(self, node: int) -> str:
        token = self.tokens.get(node)
        if token is None or token.fate not in _ENDS:
            return "…" if token and token.fate == "kept" and not self.children[node] else ""
        return _ENDS[token.fate] + (f" {token.score:.3g}" if token.fate == "finished" else "")


def draw(searches: Sequence[Tokens], names: Sequence[str], width: int, length: int | None) -> Drawing:
    """One search, or two."""
    trees = [_Tree(tokens, width, length) for tokens in searches]
    parted = parting(*searches) if len(searches) == 2 else Parting(None, set(), None)
    widths: dict[int, float] = defaultdict(float)
    for tree in trees:
        for position, node in ((position, node) for position, nodes in tree.columns.items() for node in nodes):
            wanted = _width(tree.label(node)) + _width(tree.end(node)) + 2 * _PAD + _GUTTER
            widths[position] = max(widths[position], wanted, _width(str(position)) + _GUTTER)

    parts, y = list[str](), float(_MARGIN)
    for line in _heading(trees, names, parted):
        parts, y = [*parts, _placed(line, y)], y + _ROW
    for band in _bands(widths):
        left = {position: _MARGIN + sum(widths[p] for p in range(band.start, position)) for position in band}
        top = y = y + _ROW / 2
        body = [f'<path d="M{_MARGIN} {y:g}H{_PAGE - _MARGIN}" stroke="#ddd"/>']
        body += [_text(left[position] + _PAD, y, str(position), _QUIET, 'font-size="10"') for position in band[1:]]
        y += _ROW - 2
        for tree, name in zip(trees, names, strict=True):
            if (places := tree.rows(band)) and len(trees) > 1:
                body.append(_text(_MARGIN, y, _cut(name, _LONGEST_NAME), _INK, 'font-weight="bold"'))
                y += _ROW
            corners = {node: (left[position], y + row * _ROW) for node, (position, row) in places.items()}
            body += _panel(tree, corners, parted.tokens)
            y += _ROW * max((row + 1 for _, row in places.values()), default=0)
        marks = {parted.outputs: _OUTPUTS_PART, parted.position: _SEARCHES_PART}
        parts += [_box(left[p] - _GUTTER / 2, top, widths[p], y - top, marks[p]) for p in band[1:] if p in marks]
        parts += body

    height = math.ceil(y + _MARGIN)
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_PAGE}" height="{height}" viewBox="0 0 {_PAGE} {height}" '
        'font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="12">'
        f"{_box(0, 0, _PAGE, height, '#fff')}{''.join(parts)}</svg>"
    )
    return Drawing(svg.encode("ascii", "xmlcharrefreplace").decode())


def _bands(widths: Mapping[int, float]) -> Iterator[range]:
    """Each begins with the last column of the one before, or with the prompt."""
    start, last = -1, max(widths)
    while start < last:
        stop, used = start + 1, widths[start]
        while stop <= last and (used := used + widths[stop]) <= _PAGE - 2 * _MARGIN:
            stop += 1
        yield range(start, stop)
        start = stop - 1


def _panel(tree: _Tree, corners: Mapping[int, tuple[float, float]], marked: set[Token]) -> list[str]:
    lines, chips = defaultdict[str, str](str), []
    for node, (x, y) in corners.items():
        token, label = tree.tokens.get(node), tree.label(node)
        size, middle = _width(label) + 2 * _PAD, _CHIP / 2
        if token is None or token.parent not in corners:
            chips.append(_text(x + _PAD, y, label, _QUIET, 'font-style="italic"'))
            continue
        (from_x, from_y), style = corners[token.parent], _style(token)
        from_x += _width(tree.label(token.parent)) + 2 * _PAD
        if from_y == y:
            lines[style] += f"M{from_x:g} {y + middle:g}H{x:g}"
        else:
            lines[style] += f"M{x - 6:g} {from_y + middle:g}V{y + middle - 4:g}q0 4 4 4h2"

        fill, ink, bar = _STYLES[style]
        chip = _box(x, y, size, _CHIP, fill, _AMBER if token in marked else None) + _text(x + _PAD, y, label, ink)
        if not math.isnan(token.logprob):
            chip += _bar(x, y + _CHIP, size * math.exp(token.logprob), bar)
        if end := tree.end(node):
            chip += _text(x + size + 1, y, end, _RED if token.fate == "pruned" else _INK)
        chips.append(f"<g><title>{html.escape(_tooltip(node, token))}</title>{chip}</g>")
    return [
        f'<path d="{lines[style]}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
        for style, (_, _, colour) in reversed(_STYLES.items())
        if style in lines
    ] + chips


def _heading(trees: Sequence[_Tree], names: Sequence[str], parted: Parting) -> Iterator[list[tuple[str, str]]]:
    """Lines of (a sample's drawing, text)."""
    for tree, name in zip(trees, names, strict=True):
        fates, drawn = Counter(token.fate for token in tree.tokens.values()), sum(map(len, tree.columns.values())) - 1
        counts = ", ".join(
            f"{fates[fate]} {fate}" for fate in ("kept", "pruned", "finished", "rejected") if fates[fate]
        )
        rest = f"; {drawn} of them are drawn" if drawn < len(tree.tokens) else ""
        yield [("", f"{_cut(name, _LONGEST_NAME // 2)}: {len(tree.tokens)} tokens ({counts}){rest}")]

    everyone = [token for tree in trees for token in tree.tokens.values()]
    if len(trees) == 2:
        unit = "step" if all(token.step == token.position for token in everyone) else "position"
        yield [
            (_swatch(colour), f"the {what} part at {unit} {position}") if position is not None else ("", same)
            for what, position, colour, same in (
                ("searches", parted.position, _SEARCHES_PART, "the searches hold the same paths"),
                ("first outputs", parted.outputs, _OUTPUTS_PART, "the first outputs are equal"),
            )
            if position is None or what == "searches" or position != parted.position
        ] + [(_swatch("#fff", _AMBER), "held by only one")] * bool(parted.tokens)

    styles, fates = set(map(_style, everyone)), Counter(token.fate for token in everyone)
    key = [(_swatch(fill), style) for style, (fill, _, _) in _STYLES.items() if style in styles]
    key += [(_text(4, 0, _ENDS["pruned"], _RED), "pruned")] * bool(fates["pruned"])
    key += [(_text(4, 0, _ENDS["finished"], _INK), "finished")] * bool(fates["finished"])
    yield [*key, (_bar(0, _CHIP - 4, 12, _QUIET), "probability")]


def _placed(line: Sequence[tuple[str, str]], y: float) -> str:
    x, parts = float(_MARGIN), []
    for sample, text in line:
        indent = 16 * bool(sample)
        parts.append(f'<g transform="translate({x:g} {y:g})">{sample}{_text(indent, 0, text, _INK)}</g>')
        x += indent + _width(text) + 14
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
    """On one line, and without the control characters that XML forbids."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    if _width(text) <= cells * _CELL:
        return text
    return next(text[:size] for size in range(cells, -1, -1) if _width(text[:size]) < cells * _CELL) + "…"
