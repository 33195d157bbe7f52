"""Processors that hold an output to a JSON schema or a regular expression, through llguidance."""

import copy
import functools
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from decodelab.engine.base.staging import upload
from decodelab.engine.processors.processor import Processor
from decodelab.engine.text.vocabulary import version_of
from decodelab.kernels import backend

# With free whitespace, a weak model can write it for ever. A schema's "x-guidance" key overrides these.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Copies of a matcher share its lexer, and a lock on it. So only matchers of different families work in parallel.
_FAMILIES = min(16, os.cpu_count() or 1)


class _Reader(NamedTuple):
    """A matcher, which only ever reads on, and the tokens that it has been given."""

    matcher: Any
    tokens: list[int]
    family: int


class _Place:
    """A row's state: the first `length` tokens of a reader.

    Copying a matcher takes time in proportion to what it has read. So the first row to go on from a place takes its
    reader along, and only one that comes later, as after a fork, pays for a copy.
    """

    __slots__ = ("length", "reader")

    def __init__(self, reader: _Reader) -> None:
        self.reader, self.length = reader, len(reader.tokens)


class _Grammar(Processor):
    """A row's state is a `_Place`, or None once its tokens have left the grammar."""

    # Of the copy that `for_tokenizer` makes:
    _stops: tuple[int, ...]
    _tokens: Any  # llguidance's view of the tokenizer
    _firsts: list[Any]  # for each family so far, a matcher that has read nothing
    _turns: Iterator[int]  # whose turn it is to give the next reader

    def __init__(self, what: str, grammar: str, tokenizer: Any) -> None:
        if reason := _llguidance().LLMatcher.validate_grammar(grammar):
            raise ValueError(f"cannot use {what}: {_one_line(reason)}")
        self._what, self._grammar, self._tokenizer = what, grammar, tokenizer

    def for_tokenizer(self, tokenizer: Any, stop_token_ids: tuple[int, ...]) -> Self:
        name, tokenizer = type(self).__name__, tokenizer if self._tokenizer is None else self._tokenizer
        if not getattr(tokenizer, "is_fast", False):
            raise ValueError(f"{name} needs a tokenizer of the tokenizers library: give it one as tokenizer=")
        if not stop_token_ids:
            raise ValueError(f"{name} needs an EOS to end a complete output: set eos_token_id, and not ignore_eos")
        ready = copy.copy(self)
        ready._stops = stop_token_ids
        eos = stop_token_ids[0] if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        ready._tokens = _tokens(tokenizer, version_of(tokenizer), eos)
        ready._firsts, ready._turns = [ready._compiled()], itertools.cycle(range(_FAMILIES))
        return ready

    def start(self, prompt_ids: list[int]) -> Any:
        return _Place(self._new_reader())

    def advance(self, state: Any, token: int) -> Any:
        return self.advance_all([state], [token])[0]

    def advance_all(self, states: list[Any], tokens: list[int]) -> list[Any]:
        size, taken, readers = self._tokens.vocab_size, set(), {}
        for row, (place, token) in enumerate(zip(states, tokens, strict=True)):
            if place and token < size:
                readers[row] = self._copy_at(place) if place in taken else self._reader_at(place)
                taken.add(place)
        rows = sorted(readers, key=lambda row: readers[row].family)
        pairs = [(readers[row].matcher, tokens[row]) for row in rows]
        places: list[_Place | None] = [None] * len(states)
        for row, fits in zip(rows, _executor(os.getpid()).consume_token_par(pairs) if pairs else (), strict=True):
            readers[row].tokens.append(tokens[row])
            if fits:
                places[row] = _Place(readers[row])
        return places

    def __call__(self, states: list[Any], scores: Tensor) -> Tensor:
        # Each thread takes a run of the matchers, and so keeps to one family.
        readers = {place: self._reader_at(place) for place in states if place}
        places = sorted(readers, key=lambda place: readers[place].family)
        masks = self._masks([readers[place].matcher for place in places], pinned=scores.is_cuda)
        line_of = {None: 0} | dict(zip(places, itertools.count(1)))
        lines = upload({"lines": np.array([line_of[state] for state in states])}, scores.device)["lines"]
        backend.choose(scores.device).keep_allowed(scores, masks.to(scores.device, non_blocking=True), lines)
        return scores

    def _masks(self, matchers: list[Any], pinned: bool) -> Tensor:
        """[1 + matchers, words]: a bit for each token that may follow. The first line allows none."""
        words = -(-self._tokens.vocab_size // 32)
        masks = torch.empty((1 + len(matchers), words), dtype=torch.int32, device="cpu", pin_memory=pinned)
        masks[0] = 0
        if matchers:
            pairs = [(matcher, line) for line, matcher in enumerate(matchers, 1)]
            _llguidance().numpy.fill_next_token_bitmask_par(_executor(os.getpid()), pairs, masks.numpy())
        if (missing := max(self._stops) // 32 + 1 - words) > 0:  # the model may have more tokens than the tokenizer
            masks = torch.nn.functional.pad(masks, (0, missing))

        bits, eos = masks.numpy().view(np.uint32)[1:], self._tokens.eos_token
        for failed in [matcher for matcher in matchers if matcher.is_error()]:
            self._sound(failed)
        complete = np.array([matcher.is_accepting() for matcher in matchers], np.uint32)
        for token in {eos, *self._stops}:  # the tokenizer's EOS may not be the request's
            word, bit = token // 32, np.uint32(1 << token % 32)
            bits[:, word] = bits[:, word] & ~bit | bit * complete * (token in self._stops)
        return masks

    def _reader_at(self, place: _Place) -> _Reader:
        """One that has read just its tokens."""
        if len(place.reader.tokens) > place.length:
            place.reader = self._copy_at(place)
        return place.reader

    def _copy_at(self, place: _Place) -> _Reader:
        if not place.length:
            return self._new_reader()
        matcher, tokens, family = place.reader
        matcher = matcher.deep_copy()
        if len(tokens) > place.length and not matcher.rollback(len(tokens) - place.length):  # it has failed since
            matcher = self._firsts[family].deep_copy()
            matcher.consume_tokens(tokens[: place.length])
        return _Reader(matcher, tokens[: place.length], family)

    def _new_reader(self) -> _Reader:
        if (family := next(self._turns)) == len(self._firsts):
            self._firsts.append(self._compiled())
        return _Reader(self._firsts[family].deep_copy(), [], family)

    def _compiled(self) -> Any:
        return self._sound(_llguidance().LLMatcher(self._tokens, self._grammar, log_level=0))

    def _sound(self, matcher: Any) -> Any:
        """llguidance raises nothing: a matcher that has met a limit looks like one at a dead end."""
        if (reason := matcher.get_error()) and not reason.startswith("NoExtension"):
            raise ValueError(f"llguidance gave up on {self._what}: {_one_line(reason)}")
        return matcher


class JsonSchema(_Grammar):
    """Allows only JSON that fits `schema`, and an EOS only when it is complete.

    `schema` is a mapping, its JSON text, or the path of a file with that text. A `tokenizer` is needed only where the
    call has none.
    """

    def __init__(self, schema: Mapping[str, Any] | str | os.PathLike[str], *, tokenizer: Any = None) -> None:
        if not isinstance(schema, Mapping | str | os.PathLike):
            raise TypeError(f"schema must be a mapping, its JSON text or a file's path, not {schema!r:.60}")
        try:
            if isinstance(schema, Mapping):
                schema = json.dumps(dict(schema), allow_nan=False)
            elif not (isinstance(schema, str) and schema.lstrip().startswith("{")):
                schema = Path(schema).read_text(encoding="utf-8-sig")
            grammar = _llguidance().LLMatcher.grammar_from_json_schema(schema, defaults=_JSON_STYLE)
        except OSError as error:
            raise ValueError(f"schema is neither a JSON object nor a file that can be read: {error}") from error
        except (TypeError, ValueError) as error:
            raise ValueError(f"cannot use the JSON schema, which is not valid JSON: {error}") from error
        super().__init__("the JSON schema", grammar, tokenizer)


class Regex(_Grammar):
    """Allows only text that `pattern` matches as a whole, and an EOS only when it is complete."""

    def __init__(self, pattern: str, *, tokenizer: Any = None) -> None:
        if not isinstance(pattern, str):
            raise TypeError(f"pattern must be a string, not {pattern!r:.60}")
        super().__init__("the regular expression", _llguidance().LLMatcher.grammar_from_regex(pattern), tokenizer)


def _llguidance() -> Any:
    try:
        import llguidance.hf
        import llguidance.numpy
    except ImportError as error:
        raise ImportError("JsonSchema and Regex need llguidance: install decodelab with the extra [grammar]") from error
    return llguidance


@functools.cache
def _executor(process: int) -> Any:
    """Its threads do not survive a fork, so each process has its own."""
    return _llguidance().LLExecutor()


@functools.lru_cache(4)
def _tokens(tokenizer: Any, version: object, eos: int) -> Any:
    """Making one reads the whole vocabulary."""
    try:
        return _llguidance().hf.from_tokenizer(tokenizer, eos_token=eos)
    except ValueError as error:
        raise ValueError(f"llguidance cannot read this tokenizer: {_one_line(str(error))}") from error


def _one_line(reason: str) -> str:
    """Without the parser's state, and the drawings that point into the grammar."""
    return " ".join(re.sub(r"(?m)^ .*", "", reason.partition("<state>")[0]).split())[:400]
