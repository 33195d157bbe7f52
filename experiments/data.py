"""Reading the user's prompts: a text file with one on each line, or JSON Lines."""

import itertools
import json
from collections.abc import Iterator
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

from decodelab.experiments.settings import DataSettings

MAX_LINE = 2_000_000  # characters
MAX_PROMPTS = 1_000_000

Text = str | list[dict[str, str]]
"""The user's text, or chat messages."""

_RECORDS = (".jsonl", ".ndjson")
_OTHER_FORMATS = (".csv", ".tsv", ".json", ".parquet", ".xlsx", ".xls", ".gz", ".zip")
_CANDIDATES = ("question", "text", "instruction", "input", "query", "source", "messages")


def read_prompts(data: DataSettings) -> list[Text]:
    path = Path(str(files(__package__) / "prompts.txt" if data.path is None else data.path)).expanduser()
    suffix = path.suffix.lower()
    if not path.exists() or path.is_dir():
        raise FileNotFoundError(
            f"data.path: {path} is a folder" if path.is_dir() else f"data.path: no such file: {path}"
        )
    if suffix in _OTHER_FORMATS:
        raise ValueError(f"{path}: {suffix} files are not supported; use .jsonl, or a text file with a prompt a line")
    if data.field is not None and suffix not in _RECORDS:
        raise ValueError(f"data.field is for .jsonl files, and {path} is read as text, with a prompt a line")

    found = _records(path, data.field) if suffix in _RECORDS else _texts(path)
    prompts: list[Text] = list(itertools.islice(found, min(data.limit or MAX_PROMPTS + 1, MAX_PROMPTS + 1)))
    if not prompts:
        raise ValueError(f"{path} holds no prompts")
    if len(prompts) > MAX_PROMPTS:
        raise ValueError(f"{path} holds more than {MAX_PROMPTS:,} prompts; split it, or set data.limit")
    return prompts


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    not_utf8 = f"{path} is not UTF-8 text; save it as UTF-8"
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                line = line.removesuffix("\n")
                if "\0" in line:
                    raise ValueError(not_utf8)
                if len(line) > MAX_LINE:
                    raise ValueError(f"{path}, line {number}: longer than {MAX_LINE:,} characters")
                if line.strip():
                    yield number, line
    except UnicodeDecodeError as error:
        raise ValueError(not_utf8) from error


def _texts(path: Path) -> Iterator[Text]:
    for index, (_, line) in enumerate(_lines(path)):
        if index == 0 and line.lstrip().startswith("{"):
            with suppress(json.JSONDecodeError, RecursionError):
                json.loads(line)
                raise ValueError(f"{path} starts with a JSON record; name it .jsonl to have it read as JSON Lines")
        yield line


def _records(path: Path, named: str | None) -> Iterator[Text]:
    first = None
    for number, line in _lines(path):
        try:
            record = json.loads(line)
            if isinstance(record, dict):
                field = _obvious_field(record) if named is None else str(named)
                if (first := first or field) != field:
                    raise ValueError(
                        f"the prompt is in {field!r} here, and was in {first!r}; name one with data.field="
                    )
                record = _value(record, field)
            yield _text(record)
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {number}: not JSON ({error.msg} at column {error.colno})") from error
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {number}: {error}") from error


def _plain(name: str) -> str:
    return name.strip().casefold()


def _obvious_field(record: dict[str, Any]) -> str:
    names = {_plain(name) for name in record}
    candidates = ["prompt"] if "prompt" in names else [name for name in _CANDIDATES if name in names]
    if len(candidates) != 1:
        raise ValueError(f"cannot tell which of the fields {list(record)} is the prompt; name it with data.field=")
    return candidates[0]


def _value(record: dict[str, Any], field: str) -> Any:
    matches = [field] if field in record else [name for name in record if _plain(name) == _plain(field)]
    if len(matches) != 1:
        raise ValueError(f"{'several fields are' if matches else 'no field is'} named {field!r} in {list(record)}")
    return record[matches[0]]


def _text(value: Any) -> Text:
    """A missing prompt becomes an empty one, which fails by itself and keeps its place."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list) and all(
        isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))
        for message in value
    ):
        return value
    raise ValueError(f"the prompt must be text, or chat messages with a role and content, not {json.dumps(value):.60}")
