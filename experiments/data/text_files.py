"""The lines of a UTF-8 file, which may be gzipped, within limits on its size."""

import codecs
import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

MAX_LINE = 2_000_000  # characters, also of a cell
MAX_LINES = 10_000_000
MAX_SIZE = 1_000_000_000  # bytes of a file, and characters read from one

_PEEKED = 4 * MAX_LINE  # bytes, so that the first line's end is among them


def lines(path: Path, table: bool = False, longest: int | None = None) -> Iterator[str]:
    """Every line, with a line feed for its line end. `longest` takes the place of `MAX_LINE`."""
    longest = longest or MAX_LINE
    not_utf8, read = f"{path} is not UTF-8 text; save it as UTF-8", 0
    opener: Callable[..., Any] = gzip.open if path.suffix.lower() == ".gz" else io.FileIO
    try:
        with io.BufferedReader(opener(path), _PEEKED) as raw:
            newline = None if _ends_lines_with_cr(raw.peek(), table) else "\n"
            file = io.TextIOWrapper(raw, "utf-8-sig", newline=newline)
            for number, line in enumerate(iter(lambda: file.readline(longest + 3), ""), 1):
                text, line_feed, _ = line.partition("\n")
                text = text.rstrip("\r")
                read += len(line)
                if "\0" in line:
                    raise ValueError(not_utf8)
                if len(text) > longest:
                    raise ValueError(f"{path}, line {number}: longer than {longest:,} characters")
                if read > MAX_SIZE or number > MAX_LINES:
                    raise ValueError(f"{path} holds more than {MAX_SIZE:,} characters or {MAX_LINES:,} lines; split it")
                yield text + line_feed
    except UnicodeDecodeError as error:
        raise ValueError(not_utf8) from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file: {error}") from error


def _ends_lines_with_cr(start: bytes, table: bool) -> bool:
    """Otherwise a carriage return by itself is a character of its line, as a form feed or U+2028 always is.

    A table's header tells, since a quoted cell may hold line feeds whatever ends the rows.
    """
    first_line, line_feed, _ = start.removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")
    return b"\r" in first_line.rstrip(b"\r") and (table or not line_feed)
