"""CSV and TSV files as people save them: finding the header, the delimiter and the quoting."""

import csv
import itertools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from decodelab.experiments.config.errors import say
from decodelab.experiments.data import text_files
from decodelab.experiments.data.fields import CANDIDATES, Records, plain

_TOP = 30  # rows among which a header is looked for
_NO_DELIMITER = "\x1f"  # for one column, in which a spreadsheet quotes only the delimiter of its own locale


class _Row(NamedTuple):
    line: int  # on which it starts
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


class _Header(NamedTuple):
    row: _Row
    delimiter: str
    fitting: int  # of the rows below it, those with as many cells


class _Unbalanced(ValueError):
    pass


def table_records(path: Path, usual_delimiter: str, columns: set[str]) -> Records:
    """The header is the row that names one of `columns`. Every cell stays text."""
    header = _find_header(path, usual_delimiter, columns)
    names: list[str] = []
    for row in _rows(path, header.delimiter, **_dialect(path, header, usual_delimiter)):
        if row.line < header.row.line:
            say(f"note: {path}, line {row.line} is above the header, and left out: {row.cells!r:.80}")
        elif row.line == header.row.line:
            names = _column_names(path, row)
        elif not _repeats_header(row, header):
            if any(map(str.strip, row.cells[len(names) :])):
                raise ValueError(
                    f"{path}, line {row.line}: {len(row.cells)} cells under a header of {len(names)}; "
                    f"put quotes around a cell that holds {header.delimiter!r}"
                )
            yield f"line {row.line}", dict(itertools.zip_longest(names, row.cells[: len(names)], fillvalue=""))


def _rows(path: Path, delimiter: str, **dialect: Any) -> Iterator[_Row]:
    """Those that are not blank."""
    csv.field_size_limit(max(csv.field_size_limit(), text_files.MAX_LINE))
    masked = (line.replace("\r", "\0") for line in text_files.lines(path, table=True))  # csv would end a row there
    reader, start = csv.reader(masked, delimiter=delimiter, **dialect), 1
    try:
        for masked_cells in reader:
            cells = [cell.replace("\0", "\r") for cell in masked_cells]
            if any(map(str.strip, cells)):
                yield _Row(start, cells)
            start = reader.line_num + 1
    except csv.Error as error:
        raise _Unbalanced(
            f'{path}, line {start}: a quoted cell does not end properly ({error}); inside one, write " as ""'
        ) from error


def _column_names(path: Path, row: _Row) -> list[str]:
    names = [name.strip() or f"column {index}" for index, name in enumerate(row.cells, 1)]
    if twice := [name for index, name in enumerate(names) if name in names[:index]]:
        raise ValueError(f"{path}, line {row.line}: two columns are named {twice[0]!r}")
    return names


def _repeats_header(row: _Row, header: _Header) -> bool:
    """As in two files that were joined."""
    pairs = zip(row.cells, header.row.cells, strict=True)
    same_width = len(row.cells) == len(header.row.cells) > 1
    return same_width and all(cell.strip('\ufeff" ') == name.strip('" ') for cell, name in pairs)


def _dialect(path: Path, header: _Header, usual_delimiter: str) -> dict[str, Any]:
    """Arguments for `csv.reader`."""
    names = header.row.cells
    typed_with_spaces = len(names) > 1 and all(name.startswith(" ") for name in names[1:])  # as `a, b`
    is_tsv = header.delimiter == "\t" or (usual_delimiter == "\t" and len(names) == 1)
    unquoted = is_tsv and not _is_quoted(path, header.delimiter, len(names))
    quoting = csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL
    return {"strict": True, "skipinitialspace": typed_with_spaces, "quoting": quoting}


def _is_quoted(path: Path, delimiter: str, width: int) -> bool:
    """Spreadsheets quote the cells of a TSV file. Corpora do not, and a quotation may run on over their rows."""
    try:
        ambiguous = [row.line for row in _rows(path, delimiter, strict=True) if _may_be_several_rows(row, width)]
    except _Unbalanced:
        return False
    if ambiguous:
        raise ValueError(
            f"{path}, line {ambiguous[0]}: a quote opens here and closes on a later line, which may be one cell or "
            "several rows; save the file as CSV or JSON Lines"
        )
    return True


def _may_be_several_rows(row: _Row, width: int) -> bool:
    if not any("\n" in cell and "\t" in cell for cell in row.cells):
        return False
    return all(line.count("\t") + 1 == width for line in "\t".join(row.cells).split("\n"))


def _find_header(path: Path, usual_delimiter: str, columns: set[str]) -> _Header:
    """Of the first rows that name a wanted column, under any delimiter, the one that best fits the rows below."""
    candidates: list[_Header] = []
    first_rows: list[_Row] = []
    for delimiter in dict.fromkeys([usual_delimiter, ",", ";", "\t"]):
        top: list[_Row] = []
        with suppress(_Unbalanced):
            top.extend(itertools.islice(_rows(path, delimiter), _TOP))
        first_rows += top[:1]
        candidates += _possible_headers(top, delimiter, columns)
    if not first_rows:
        raise ValueError(f"{path} holds no prompts")
    if not candidates:
        first = max(first_rows, key=lambda row: len(row.cells))
        wanted = "the prompt" if columns.issuperset(CANDIDATES) else " or ".join(map(repr, sorted(columns)))
        raise ValueError(
            f"{path}, line {first.line}: found no column for {wanted} in {first.cells!r:.200}; "
            "name it with data.field=, or add a header row"
        )
    best = max(candidates, key=lambda header: (header.fitting, -header.row.line))
    wider_below = [one.row.line for one in candidates if one.row.line > best.row.line and one.row.filled > 1]
    if best.row.filled == 1 and wider_below:
        raise ValueError(
            f"{path}: line {best.row.line} or line {min(wider_below)} could be the header; delete any title"
        )
    return best


def _possible_headers(top: list[_Row], delimiter: str, columns: set[str]) -> Iterator[_Header]:
    widest_above = 0
    for index, row in enumerate(top):
        named = {plain(cell).strip('"') for cell in row.cells} & columns
        # What stands above a header is a title, and narrower. A row of data may hold a word such as "text" too.
        only_titles_above = row.filled > widest_above or widest_above == 1
        if named and (only_titles_above or (row.filled == widest_above and "prompt" in named)):
            fitting = sum(len(row.cells) in (1, len(below.cells)) for below in top[index + 1 :])
            yield _Header(row, delimiter if len(row.cells) > 1 else _NO_DELIMITER, fitting)
        widest_above = max(widest_above, row.filled)
