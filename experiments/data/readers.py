"""From the user's file to records. docs/data.md gives the rules."""

import itertools
import json
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from decodelab.experiments.config.errors import needs_extra
from decodelab.experiments.config.settings import build
from decodelab.experiments.data import text_files
from decodelab.experiments.data.csv_table import table_records
from decodelab.experiments.data.fields import Records, obvious_field, plain

MAX_JSON = 200_000_000  # bytes and characters of a JSON file, which is parsed whole

FORMATS = ("text", "jsonl", "json", "csv", "tsv", "parquet")
_SUFFIXES = {f".{name}": name for name in FORMATS} | {".ndjson": "jsonl", ".pq": "parquet"}
_UNREAD = (".xlsx", ".xls", ".ods", ".docx", ".pdf", ".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".arrow")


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
    if not limited and path.stat().st_size > text_files.MAX_SIZE:
        raise ValueError(f"{path} is larger than {text_files.MAX_SIZE:,} bytes; split it, or set data.limit")


def _too_large_json(path: Path) -> str:
    return f"{path} is larger than {MAX_JSON:,} bytes, the limit for JSON; save it as JSON Lines, named .jsonl"


def read_records(path: Path, kind: str, columns: Collection[str]) -> Records:
    """A table's header is the row that names one of `columns`."""
    if kind in ("csv", "tsv"):
        return table_records(path, "\t" if kind == "tsv" else ",", set(map(plain, columns)))
    return {"jsonl": _json_lines, "json": _json, "parquet": _parquet}[kind](path)


def dataset_records(name: str, subset: str | None, split: str | None) -> Records:
    try:
        import datasets
    except ImportError as error:
        raise ValueError(needs_extra("data.dataset", "datasets")) from error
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


def generated_records(target: Mapping[str, Any]) -> Records:
    records = build("data.dataset", target)
    if not isinstance(records, Iterable) or isinstance(records, str | Mapping):
        cause = "lacks an argument" if isinstance(records, partial) else f"must return records, not {records!r:.60}"
        raise ValueError(f"data.dataset ({target['_target_']}) {cause}")
    return _numbered("record", records)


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
    for number, line in enumerate(text_files.lines(path), 1):
        if line.strip() == "[":
            raise ValueError(f"{path}, line {number}: not JSON Lines, but the start of an array; set data.format=json")
        if line.strip():
            yield f"line {number}", _parsed(line.rstrip("\n"), path, number)


def _json(path: Path) -> Records:
    """A record, or an array of them: alone or as an object's only array. `datasets` gives JSON Lines this suffix."""
    first = list(itertools.islice(filter(str.strip, text_files.lines(path, longest=MAX_JSON)), 2))
    with suppress(ValueError, RecursionError):
        if len(first) == 2 and isinstance(json.loads(first[0]), dict):
            return _json_lines(path)
    pieces, size = [], 0
    for piece in text_files.lines(path, longest=MAX_JSON) if first else ["[]"]:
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
