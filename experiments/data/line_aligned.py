"""Text files with a prompt on each line, and the files of references that run parallel to them."""

import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from decodelab.experiments.config.errors import say
from decodelab.experiments.data.fields import Records
from decodelab.experiments.data.text_files import lines


def text_records(path: Path, references: Sequence[Path], stated: bool, most: int) -> Records:
    """Parallel files are read whole, as only their ends show whether they match; `most` bounds their prompts."""
    if not references:
        texts = ((number, text) for number, text in enumerate(_texts(path), 1) if text)
        for index, (number, text) in enumerate(texts):
            if index == 0 and not stated and text.lstrip().startswith("{") and _is_json(text):
                raise ValueError(f"{path} starts with a JSON record; name it .jsonl, or set data.format")
            yield f"line {number}", {"prompt": text}
        return
    sources, *others = (_whole(file, most) for file in (path, *references))
    columns = [_aligned(path, sources, file, texts) for file, texts in zip(references, others, strict=True)]
    for number, (text, *own) in enumerate(itertools.zip_longest(sources, *columns, fillvalue=""), 1):
        if text or any(own):
            yield f"line {number}", {"prompt": text, "references": own}


def _texts(path: Path) -> Iterator[str]:
    noted = False
    for number, line in enumerate(lines(path), 1):
        if "\r" in line and not noted:
            say(f"note: {path}, line {number} holds a carriage return, which does not end it")
            noted = True
        yield line.removesuffix("\n") if line.strip() else ""


def _is_json(text: str) -> bool:
    with suppress(ValueError, RecursionError):
        json.loads(text)
        return True
    return False


def _whole(path: Path, most: int) -> list[str]:
    texts = list(itertools.islice(_texts(path), 2 * most + 1))  # every other line may be blank
    if len(texts) > 2 * most:
        raise ValueError(f"{path} holds more than {most:,} prompts; split it")
    return texts


def _filled(texts: Sequence[str]) -> list[int]:
    return [index for index, text in enumerate(texts) if text]


def _aligned(path: Path, sources: list[str], other: Path, references: list[str]) -> list[str]:
    """The reference of each source line. A blank line is an empty segment or mere spacing, and only one may fit."""
    ours, theirs = _filled(sources), _filled(references)
    if ours == theirs:
        return references
    our_lines, their_lines = max(ours, default=-1) + 1, max(theirs, default=-1) + 1
    # A blank line at the end may be an editor's, and would hide a line that is missing above it.
    by_order = len(ours) == len(theirs)
    by_line = our_lines == their_lines or (by_order and len(sources) == len(references))
    if by_line and not by_order:
        return references
    if by_order and not by_line:
        filled = filter(None, references)
        return [next(filled) if text else "" for text in sources]
    first = min(set(ours) ^ set(theirs))
    if by_line:
        blank, has_text = (other, path) if first in ours else (path, other)
        raise ValueError(
            f"{blank}, line {first + 1}: blank, while {has_text} "
            "has its blank lines elsewhere, so references could shift; delete the blank lines, or fill them"
        )
    raise ValueError(
        f"{path} has {our_lines:,} lines and {other} has {their_lines:,}, and they must match line for line; "
        f"only one of them has text on line {first + 1}"
    )
