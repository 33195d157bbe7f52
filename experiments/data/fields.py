"""Finding values in a record: by a field's name, and through a template."""

import json
import re
import string
from collections.abc import Iterator, Mapping
from typing import Any

from decodelab.engine.inputs.options import OPTION_NAMES

Records = Iterator[tuple[str, Any]]
"""The user's records, each with its place, such as "line 7"."""

CANDIDATES = ("question", "text", "instruction", "input", "query", "source", "messages", "turns")

# The starts of the options that are code, or ask for more than the outputs.
_NOT_FROM_DATA = ("logits_processor", "stopping_criteria", "prefix_", "trace", "output_", "logprobs", "keep_cache")
FOR_AUDIO = ("language", "task")  # data sets of text have such fields too, with other meanings
TOOLS = "tools"  # an argument of the chat template, which data sets of tool calls have as a field
COLUMN_OPTIONS = (*(name for name in OPTION_NAMES if not name.startswith(_NOT_FROM_DATA)), TOOLS)


class NoSuchField(ValueError):
    pass


def plain(name: str) -> str:
    """Letter case does not matter in a name, nor whether spaces or underscores part its words."""
    return "_".join(name.split()).casefold()


def obvious_field(record: Mapping[str, Any]) -> str | None:
    names = {plain(name) for name in record}
    candidates = ["prompt"] if "prompt" in names else [name for name in CANDIDATES if name in names]
    return candidates[0] if len(candidates) == 1 else None


def steps(field: str) -> list[str]:
    """`translation.en` and `turns[0]` reach into a value."""
    return re.findall(r"[^.\[\]]+", field)


def value_of(record: Any, field: str) -> Any:
    if isinstance(record, Mapping):
        matches = [field] if field in record else [name for name in record if plain(name) == plain(field)]
        if len(matches) > 1:
            raise ValueError(f"several fields are named {field!r} in {list(record)}")
        if matches:
            return record[matches[0]]
    elif isinstance(record, list) and field.isdecimal() and int(field) < len(record):
        return record[int(field)]
    if len(parts := steps(field)) > 1:
        return value_of(value_of(record, parts[0]), ".".join(parts[1:]))
    raise NoSuchField(
        f"no field is named {field!r} in {list(record) if isinstance(record, Mapping) else record!r:.200}"
    )


class Template:
    """Text with `{field}` for a record's values, and `{{` for a brace. What is filled in is never read again."""

    def __init__(self, text: str, may_be_constant: bool = False) -> None:
        braces = "write a brace that is no field as {{ or }}"
        try:
            parsed = list(string.Formatter().parse(text))
        except ValueError as error:
            raise ValueError(f"data.template: {error}; {braces}") from error
        if any(field == "" or spec or conversion for _, field, spec, conversion in parsed):
            raise ValueError(f"data.template: braces hold a field's name alone, as in {{prompt}}; {braces}")
        self._pieces = [(literal, field) for literal, field, _, _ in parsed]
        self.fields = list(dict.fromkeys(field for _, field in self._pieces if field))
        if not self.fields and not may_be_constant:
            raise ValueError("data.template names no field, so every prompt would be the same; add {prompt}")

    def fill(self, values: Mapping[str, Any]) -> str:
        return "".join(literal + (_shown(values[field]) if field else "") for literal, field in self._pieces)


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_shown, value))
    return "" if value is None else json.dumps(value, default=str) if isinstance(value, dict) else str(value)
