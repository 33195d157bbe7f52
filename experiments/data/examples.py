"""The user's data as examples: a prompt, its references and its own options. docs/data.md gives the rules."""

import itertools
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from decodelab.engine.base import checks
from decodelab.engine.inputs.options import checked_options, merged
from decodelab.engine.text import chat
from decodelab.experiments.config.settings import DataSettings, listed
from decodelab.experiments.data import readers
from decodelab.experiments.data.fields import (
    CANDIDATES,
    COLUMN_OPTIONS,
    FOR_AUDIO,
    TOOLS,
    NoSuchField,
    Records,
    Template,
    obvious_field,
    plain,
    steps,
    value_of,
)
from decodelab.experiments.data.line_aligned import text_records
from decodelab.experiments.data.media import paths_in

MAX_PROMPTS = 1_000_000

Messages = list[dict[str, Any]]
Text = str | Messages
"""The user's text, or chat messages."""

_REFERENCES = ("references", "reference")


@dataclass(frozen=True, slots=True)
class Example:
    id: str
    prompt: Text
    """As the user wrote it."""
    text: Text
    """After the template, and behind the few-shot messages."""
    references: list[str]
    record: dict[str, Any]
    options: dict[str, Any]
    error: str | None
    """What is wrong with its options."""
    images: tuple[Path, ...] = ()
    audio: Path | None = None

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.audio,) if self.audio else self.images

    @property
    def has_media(self) -> bool:
        """In `files`, or in the parts of its messages."""
        return bool(self.files) or (not isinstance(self.text, str) and chat.has_media(self.text))

    def model_input(self, chat: bool) -> Text:
        """With `chat`, plain text becomes a user's message."""
        return _as_messages(self.text) if chat and (self.text or self.images) else self.text


def read_examples(data: DataSettings) -> list[Example]:
    reader = _Reader(data)
    source, records = reader.open()
    too_many = MAX_PROMPTS + 1
    found = list(itertools.islice(records, min(data.limit or too_many, too_many)))
    if not found:
        raise ValueError(f"{source} holds no prompts")
    if len(found) > MAX_PROMPTS:
        raise ValueError(f"{source} holds more than {MAX_PROMPTS:,} prompts; split it, or set data.limit")
    examples = []
    for index, (place, record) in enumerate(found):
        try:
            examples.append(reader.example(index, place, record))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{source}, {place}: {error}") from error
    reader.look_for_unmet(records)  # past the limit
    for field, key in reader.unmet.items():
        raise ValueError(f"{key}: no field is named {field!r} in {source}, which has {list(examples[0].record)}")
    return examples


class _Reader:
    def __init__(self, data: DataSettings) -> None:
        self._data = data
        self._field = None if data.field is None else str(data.field)
        self._media_key = "data.image" if data.audio is None else "data.audio"
        self._media = _names(data.image if data.audio is None else data.audio)  # the fields that name files
        self._folder = Path() if data.path is None else Path(str(data.path)).expanduser().parent
        self._template = None if data.template is None else Template(data.template, may_be_constant=bool(self._media))
        self._shots = [] if data.messages is None else _read_messages(data.messages)
        self._references = _names(data.references)
        columns = data.options if isinstance(data.options, Mapping) else {name: name for name in _names(data.options)}
        checks.known("option in data.options", columns, COLUMN_OPTIONS)
        self._columns = {option: str(column) for option, column in columns.items()}
        self._first_field: str | None = None  # of the first record's prompt
        self.unmet = dict.fromkeys(self._references, "data.references")
        """Named fields that any record may lack, but that none has had so far, each with the key that names it."""
        self.unmet |= dict.fromkeys(self._columns.values(), "data.options")
        self.unmet |= dict.fromkeys(self._media, self._media_key)

    def open(self) -> tuple[str, Records]:
        """The source's name, and its records."""
        data = self._data
        if isinstance(data.dataset, Mapping):
            return "data.dataset", readers.generated_records(data.dataset)
        if data.dataset is not None:
            return str(data.dataset), readers.dataset_records(str(data.dataset), data.subset, data.split)
        path = readers.existing("data.path", files(__package__) / "prompts.txt" if data.path is None else data.path)
        kind = readers.format_of(path, data.format)
        readers.check_size(path, kind, limited=data.limit is not None)
        if kind != "text":
            return str(path), readers.read_records(path, kind, self._header_names())
        if self._field is not None or self._media:
            key = self._media_key if self._media else "data.field"
            raise ValueError(
                f"{key} is for records, and {path} is read as text, with a prompt a line; "
                "if it has records, set data.format"
            )
        parallel = [readers.existing("data.references", name) for name in self._references]
        for name in self._references:
            self.unmet.pop(name, None)
        self._references = []
        return str(path), text_records(path, parallel, data.format is not None, MAX_PROMPTS)

    def example(self, index: int, place: str, given: Any) -> Example:
        record = _as_record(given)
        field = self._field or self._obvious_field(record)
        if index == 0:
            self._first_field = field
        elif field and self._first_field and field != self._first_field:
            raise ValueError(
                f"the prompt is in {field!r} here, and was in {self._first_field!r}; name one with data.field="
            )
        prompt, text = self._texts(record, field)
        if self._shots and text:
            text = [*self._shots, *_as_messages(text)]

        references = self._references_of(record, field)
        try:
            options, error = self._options(record), None
        except (TypeError, ValueError) as wrong:
            options, error = {}, f"{place}: {wrong}"
        cells = [self._optional(record, name) for name in self._media]
        paths = paths_in(cells, self._media_key, self._folder)
        if self._data.audio is None:
            return Example(str(index), prompt, text, references, record, options, error, images=paths)
        if len(paths) > 1:
            raise ValueError(f"data.audio takes one file for each prompt, and this record names {len(paths)}")
        return Example(str(index), prompt, text, references, record, options, error, audio=paths[0] if paths else None)

    def look_for_unmet(self, records: Records) -> None:
        """Reads only as far as it must."""
        while self.unmet and (found := next(records, None)):
            _, given = found
            for field in list(self.unmet):
                self._optional(_as_record(given), field)

    def _obvious_field(self, record: dict[str, Any]) -> str | None:
        """Beside audio, a field such as `text` is its transcript."""
        field = obvious_field({name: None for name in record if plain(name) not in map(plain, self._media)})
        return field if self._data.audio is None or field == "prompt" else None

    def _references_of(self, record: dict[str, Any], prompt_field: str | None) -> list[str]:
        named = self._references or (_REFERENCES if self._data.references != [] else ())
        values = [self._optional(record, name) for name in named]
        if prompt_field and plain(prompt_field) == "turns" and len(listed(value_of(record, prompt_field))) > 1:
            values = [value[:1] if isinstance(value, list) else value for value in values]  # one for each turn
        return _flat(values)

    def _header_names(self) -> list[str]:
        otherwise = self._template.fields if self._template else ["prompt"]
        named = self._media or ([self._field] if self._field else otherwise)
        names = [name for field in named for name in (field, *steps(field)[:1])]
        return [*names, *CANDIDATES] if not self._field and "prompt" in map(plain, names) else names

    def _texts(self, record: dict[str, Any], field: str | None) -> tuple[Text, Text]:
        """The user's text, and the same in the template."""

        def own() -> Text:
            if field is None:
                raise ValueError(
                    f"cannot tell which of the fields {list(record)} is the prompt; name it with data.field="
                )
            value = value_of(record, field)
            return _text(value[0] if plain(field) == "turns" and value and isinstance(value, list) else value)

        if self._template is None:
            return (prompt := own() if field or self._data.audio is None else ""), prompt
        if not self._template.fields:
            return (text := self._template.fill({})), text
        values = {name: own() if plain(name) == "prompt" else value_of(record, name) for name in self._template.fields}
        if any(value and _is_chat(value) for value in values.values()):
            raise ValueError("data.template takes text, and this record gives it chat messages")
        text = self._template.fill(values)
        if self._field or (field and {"prompt", field} & set(map(plain, values))):
            prompt = own()
        else:
            first, *more = values.values()
            prompt = first if isinstance(first, str) and not more else text
        is_blank = all(value in (None, "", []) for value in values.values())
        return prompt, "" if is_blank else text

    def _optional(self, record: dict[str, Any], field: str) -> Any:
        try:
            value = value_of(record, field)
        except NoSuchField:
            return None
        self.unmet.pop(field, None)
        return value

    def _options(self, record: dict[str, Any]) -> dict[str, Any]:
        columns = self._columns
        if self._data.options is None:
            columns = {plain(name): name for name in record if plain(name) in COLUMN_OPTIONS}
            if self._data.audio is None:
                columns = {option: name for option, name in columns.items() if option not in FOR_AUDIO}
            if self._template and TOOLS in map(plain, self._template.fields):  # the prompt spells them out itself
                columns.pop(TOOLS, None)
        cells = {option: self._optional(record, column) for option, column in columns.items()}
        given = {option: _typed(option, cell) for option, cell in cells.items() if cell not in (None, "", " ")}
        tools = given.pop(TOOLS, None)
        options = checked_options(given) if given else {}
        if tools in (None, []):
            return options
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            raise TypeError(f"tools must be a list of JSON schemas, not {tools!r:.60}")
        return merged(options, {"chat_template_kwargs": {TOOLS: tools}})


def _names(value: object) -> list[str]:
    return list(map(str, listed(value)))


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and (not value or chat.is_chat(value))


def _as_messages(text: Text) -> Messages:
    return [{"role": "user", "content": text}] if isinstance(text, str) else text


def _as_record(given: Any) -> dict[str, Any]:
    if isinstance(given, list) and not _is_chat(given):
        return {str(index): value for index, value in enumerate(given)}
    return given if isinstance(given, dict) else {"prompt": given}


def _text(value: Any) -> Text:
    """A missing prompt becomes an empty one, which fails by itself and keeps its place."""
    if value is None or isinstance(value, str):
        return value or ""
    if _is_chat(value):
        if value:
            chat.checked_messages(value)
        return value
    shown = json.dumps(value, default=str)
    raise ValueError(f"the prompt must be text, or chat messages with a role and content, not {shown:.60}")


def _flat(value: Any) -> list[str]:
    """The references in a value. A blank one is none."""
    if isinstance(value, list):
        return [text for part in value for text in _flat(part)]
    if value is None or value != value:  # NaN, from Parquet
        return []
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    return [text] if text.strip() else []


def _typed(option: str, cell: Any) -> Any:
    """A table's cells are text, and a column of whole numbers with gaps is saved as 8.0."""
    if isinstance(cell, str) and option in ("bad_words", "stop_strings"):
        if not (cell.strip().startswith("[") and cell.strip().endswith("]")):
            return [cell] if option == "stop_strings" else [w.strip() for w in re.split("[,;|\n]", cell) if w.strip()]
        with suppress(ValueError, RecursionError):
            return json.loads(cell, parse_int=str, parse_float=str)
        try:
            return yaml.load(cell, yaml.BaseLoader)  # Python's lists and unquoted ones, with every entry as text
        except (yaml.YAMLError, RecursionError) as error:
            raise ValueError(f'{option} must be a list such as ["one", "two"], not {cell!r:.60}') from error
    if isinstance(cell, str):
        try:
            cell = json.loads(cell if option in (TOOLS, "chat_template_kwargs") else cell.lower())
        except (ValueError, RecursionError):
            return cell.strip().lower()  # the option's own check says what is allowed
    if isinstance(cell, dict):  # Parquet gives each row the keys of all
        return {key: value for key, value in cell.items() if value is not None}
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell


def _read_messages(name: str) -> Messages:
    path = readers.existing("data.messages", name)
    kind = readers.format_of(path)
    records = [] if kind == "text" else list(itertools.islice(readers.read_records(path, kind, ["role"]), 10_001))
    if not 0 < len(records) <= 10_000:
        raise ValueError(f"data.messages: {path} must be a JSON, JSON Lines or CSV file of 1 to 10,000 messages")
    messages = []
    for place, record in records:
        message = {plain(key): value for key, value in record.items()} if isinstance(record, dict) else record
        try:
            chat.checked_messages([message])
        except ValueError as error:
            raise ValueError(f"{path}, {place}: a message needs a role and content ({error})") from error
        messages.append(message)
    return messages
