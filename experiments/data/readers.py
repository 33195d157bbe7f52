"""From the user's file to records. docs/data.md gives the rules."""

import codecs
import csv
import gzip
import io
import itertools
import json
import sys
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from decodelab.experiments.data.fields import CANDIDATES, obvious_field, plain

MAX_LINE = 2_000_000  # characters, also of a cell
MAX_LINES = 10_000_000
MAX_SIZE = 1_000_000_000  # bytes of a file, and characters read from one
MAX_JSON = 200_000_000  # the same for JSON, which is parsed whole

Records = Iterator[tuple[str, Any]]
"""Each with its place, such as "line 7"."""

FORMATS = ("text", "jsonl", "json", "csv", "tsv", "parquet")
_SUFFIXES = {f".{name}": name for name in FORMATS} | {".ndjson": "jsonl", ".pq": "parquet"}
_UNREAD = (".xlsx", ".xls", ".ods", ".docx", ".pdf", ".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".arrow")
_PEEKED = 4 * MAX_LINE  # bytes, so that the first line's end is among them
_TOP = 30  # rows among which a header is looked for
_NO_DELIMITER = "\x1f"  # for one column, in which a spreadsheet quotes only the delimiter of its own locale


def existing(key: str, name: object) -> Path:
    path = Path(str(name)).expanduser()
    if not path.exists() or path.is_dir():
        raise FileNotFoundError(f"{key}: {path} is a folder" if path.is_dir() else f"{key}: no such file: {path}")
    return path


def format_of(path: Path, stated: str | None = None) -> str:
    if stated not in (None, *FORMATS):
        raise ValueError(f"data.format must be one of {', '.join(FORMATS)}, not {stated!r}")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if stated is None and suffix in _UNREAD:
        raise ValueError(f"{path}: {suffix} files are not supported; save it as CSV in UTF-8, JSON Lines or text")
    return stated or _SUFFIXES.get(suffix, "text")


def check_size(path: Path, kind: str, limited: bool) -> None:
    """Refuse at once what reading would refuse only at its end."""
    if kind == "json" and path.stat().st_size > MAX_JSON:
        raise ValueError(_too_large_json(path))
    if not limited and path.stat().st_size > MAX_SIZE:
        raise ValueError(f"{path} is larger than {MAX_SIZE:,} bytes; split it, or set data.limit")


def _too_large_json(path: Path) -> str:
    return f"{path} is larger than {MAX_JSON:,} bytes, the limit for JSON; save it as JSON Lines, named .jsonl"


def read_records(path: Path, kind: str, columns: Collection[str]) -> Records:
    """A table's header is the row that names one of `columns`."""
    if kind in ("csv", "tsv"):
        return _table(path, "\t" if kind == "tsv" else ",", set(map(plain, columns)))
    return {"jsonl": _json_lines, "json": _json, "parquet": _parquet}[kind](path)


def dataset_records(name: str, subset: str | None, split: str | None) -> Records:
    try:
        import datasets
    except ImportError as error:
        raise ValueError("data.dataset needs the extra `datasets`: run pip install '.[datasets]' in a clone") from error
    try:
        saved = any(Path(name, mark).exists() for mark in ("dataset_dict.json", "state.json"))  # by save_to_disk
        if saved and subset is not None:
            raise ValueError("a saved data set has no subsets, so data.subset has no use")
        found = datasets.load_from_disk(name) if saved else datasets.load_dataset(name, subset, streaming=True)
        splits = dict(found) if isinstance(found, dict) else {None: found}
        if split not in splits and (split is not None or len(splits) > 1):
            raise ValueError(f"data.split must be one of {', '.join(map(str, splits))}")
        yield from _numbered("row", splits[split] if split in splits else next(iter(splits.values())))
    except Exception as error:  # the library has error classes of its own, and passes on those of others
        raise ValueError(f"data.dataset={name}: {error}") from error


def lines(path: Path, table: bool = False) -> Iterator[str]:
    """Every line, with a line feed for its line end."""
    return _pieces(path, MAX_LINE, table)


def _ends_lines_with_cr(start: bytes, table: bool) -> bool:
    """Otherwise a carriage return by itself is a character of its line, as a form feed or U+2028 always is.

    A table's header tells, since a quoted cell may hold line feeds whatever ends the rows.
    """
    first_line, line_feed, _ = start.removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")
    return b"\r" in first_line.rstrip(b"\r") and (table or not line_feed)


def _pieces(path: Path, longest: int, table: bool = False) -> Iterator[str]:
    not_utf8, read = f"{path} is not UTF-8 text; save it as UTF-8", 0
    opener: Callable[..., Any] = gzip.open if path.suffix.lower() == ".gz" else io.FileIO
    try:
        with io.BufferedReader(opener(path), _PEEKED) as raw:
            file = io.TextIOWrapper(raw, "utf-8-sig", newline=None if _ends_lines_with_cr(raw.peek(), table) else "\n")
            for number, line in enumerate(iter(lambda: file.readline(longest + 3), ""), 1):
                text, line_feed, _ = line.partition("\n")
                if "\0" in line:
                    raise ValueError(not_utf8)
                if len(text := text.rstrip("\r")) > longest:
                    raise ValueError(f"{path}, line {number}: longer than {longest:,} characters")
                if (read := read + len(line)) > MAX_SIZE or number > MAX_LINES:
                    raise ValueError(f"{path} holds more than {MAX_SIZE:,} characters or {MAX_LINES:,} lines; split it")
                yield text + line_feed
    except UnicodeDecodeError as error:
        raise ValueError(not_utf8) from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file: {error}") from error


def _numbered(unit: str, records: Any) -> Records:
    return ((f"{unit} {number}", record) for number, record in enumerate(records, 1))


def _parsed(text: str, path: Path, line: int) -> Any:
    """`text` starts on that line."""
    try:
        return json.loads(text, parse_constant=lambda _: None)  # pandas writes a missing value as NaN
    except json.JSONDecodeError as error:
        cause = f"not JSON ({error.msg} at column {error.colno})"
        raise ValueError(f"{path}, line {line + error.lineno - 1}: {cause}") from error
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}, line {line}: {error}") from error


def _json_lines(path: Path) -> Records:
    for number, line in enumerate(lines(path), 1):
        if line.strip() == "[":
            raise ValueError(f"{path}, line {number}: not JSON Lines, but the start of an array; set data.format=json")
        if line.strip():
            yield f"line {number}", _parsed(line.rstrip("\n"), path, number)


def _json(path: Path) -> Records:
    """A record, or an array of them: alone or as an object's only array. `datasets` gives JSON Lines this suffix."""
    first = list(itertools.islice(filter(str.strip, _pieces(path, MAX_JSON)), 2))
    with suppress(ValueError, RecursionError):
        if len(first) == 2 and isinstance(json.loads(first[0]), dict):
            return _json_lines(path)
    pieces, size = [], 0
    for piece in _pieces(path, MAX_JSON) if first else ["[]"]:
        if (size := size + len(piece)) > MAX_JSON:
            raise ValueError(_too_large_json(path))
        pieces.append(piece)
    whole = _parsed("".join(pieces), path, 1)
    if isinstance(whole, dict) and not _is_record(whole):
        arrays = [name for name, value in whole.items() if isinstance(value, list)]
        if len(arrays) != 1:
            raise ValueError(f"{path} must hold one array of records, and holds an object with the keys {list(whole)}")
        whole = whole[arrays[0]]
    return _numbered("record", whole if isinstance(whole, list) else [whole])


def _is_record(whole: dict[str, Any]) -> bool:
    """Whether it has a prompt of its own: a text, or chat messages."""
    if (field := obvious_field(whole)) is None:
        return False
    return field == "messages" or any(plain(name) == field and isinstance(whole[name], str) for name in whole)


def _parquet(path: Path) -> Records:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield from _numbered("row", (row for batch in file.iter_batches(1024) for row in batch.to_pylist()))
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from error


def _rows(path: Path, delimiter: str, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    masked = (line.replace("\r", "\0") for line in lines(path, table=True))  # csv would end a row there
    reader, start = csv.reader(masked, delimiter=delimiter, **dialect), 1
    try:
        for row in reader:
            if any(map(str.strip, cells := [cell.replace("\0", "\r") for cell in row])):
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise _Unbalanced(
            f'{path}, line {start}: a quoted cell does not end properly ({error}); inside one, write " as ""'
        ) from error


class _Unbalanced(ValueError):
    pass


def _table(path: Path, usual: str, columns: set[str]) -> Records:
    """Every cell stays text."""
    _, first, delimiter, header = _header(path, usual, columns)
    dialect: dict[str, Any] = {"strict": True}
    if len(header) > 1 and all(name.startswith(" ") for name in header[1:]):  # typed as `a, b`
        dialect["skipinitialspace"] = True
    if (delimiter == "\t" or (usual == "\t" and len(header) == 1)) and not _is_quoted(path, delimiter, len(header)):
        dialect["quoting"] = csv.QUOTE_NONE
    names, repeated = list[str](), [cell.strip('" ') for cell in header]
    for number, row in _rows(path, delimiter, **dialect):
        if number == first:
            names = [name.strip() or f"column {index}" for index, name in enumerate(row, 1)]
            if twice := [name for index, name in enumerate(names) if name in names[:index]]:
                raise ValueError(f"{path}, line {number}: two columns are named {twice[0]!r}")
        elif number < first:
            print(f"note: {path}, line {number} is above the header, and left out: {row!r:.80}", file=sys.stderr)
        elif len(row) == 1 or [cell.strip('\ufeff" ') for cell in row] != repeated:  # as in two files joined
            if any(map(str.strip, row[len(names) :])):
                raise ValueError(
                    f"{path}, line {number}: {len(row)} cells under a header of {len(names)}; "
                    f"put quotes around a cell that holds {delimiter!r}"
                )
            yield f"line {number}", dict(itertools.zip_longest(names, row[: len(names)], fillvalue=""))


def _is_quoted(path: Path, delimiter: str, width: int) -> bool:
    """Spreadsheets quote the cells of a TSV file. Corpora do not, and a quotation may run on over their rows."""
    try:
        spans = [
            number
            for number, row in _rows(path, delimiter, strict=True)
            if any("\n" in cell and "\t" in cell for cell in row)
            and {line.count("\t") + 1 for line in "\t".join(row).split("\n")} == {width}
        ]
    except _Unbalanced:
        return False
    if spans:
        raise ValueError(
            f"{path}, line {spans[0]}: a quote opens here and closes on a later line, which may be one cell or "
            "several rows; save the file as CSV or JSON Lines"
        )
    return True


class _Header(NamedTuple):
    fitting: int  # of the rows below it, those with as many cells
    line: int
    delimiter: str
    cells: list[str]


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _header(path: Path, usual: str, columns: set[str]) -> _Header:
    """Of the first rows that name a wanted column, under any delimiter, the one that best fits the rows below."""
    found, firsts = [], []
    for delimiter in dict.fromkeys([usual, ",", ";", "\t"]):
        top = list[tuple[int, list[str]]]()
        with suppress(_Unbalanced):
            top.extend(itertools.islice(_rows(path, delimiter), _TOP))
        firsts += top[:1]
        widest = 0
        for index, (line, row) in enumerate(top):
            named = {plain(cell).strip('"') for cell in row} & columns
            # What stands above a header is a title, and narrower. A row of data may hold a word such as "text" too.
            if named and (_filled(row) > widest or widest == 1 or (_filled(row) == widest and "prompt" in named)):
                fitting = sum(len(row) in (1, len(below)) for _, below in top[index + 1 :])
                found.append(_Header(fitting, line, delimiter if len(row) > 1 else _NO_DELIMITER, row))
            widest = max(widest, _filled(row))
    if not firsts:
        raise ValueError(f"{path} holds no prompts")
    if not found:
        line, row = max(firsts, key=lambda first: len(first[1]))
        wanted = "the prompt" if columns.issuperset(CANDIDATES) else " or ".join(map(repr, sorted(columns)))
        raise ValueError(
            f"{path}, line {line}: found no column for {wanted} in {row!r:.200}; "
            "name it with data.field=, or add a header row"
        )
    best = max(found, key=lambda one: (one.fitting, -one.line))
    wider = [one.line for one in found if one.line > best.line and _filled(one.cells) > _filled(best.cells) == 1]
    if wider:
        raise ValueError(f"{path}: line {best.line} or line {min(wider)} could be the header; delete any title")
    return best
