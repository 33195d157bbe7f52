"""Processors that hold an output to a JSON schema or a regular expression, through llguidance."""

import copy
import functools
import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from decodelab.engine.processors.processor import Processor

# With free whitespace, a weak model can write it for ever. A schema's "x-guidance" key overrides these.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class _Grammar(Processor):
    """A row's state is a matcher that has read its tokens, or None once they have left the grammar."""

    # Of the copy that `for_tokenizer` makes:
    _stops: list[int]
    _tokens: Any  # llguidance's view of the tokenizer
    _first: Any  # a matcher that has read nothing

    def __init__(self, what: str, grammar: str) -> None:
        if reason := _llguidance().LLMatcher.validate_grammar(grammar):
            raise ValueError(f"cannot use {what}: {_one_line(reason)}")
        self._what, self._grammar = what, grammar

    def for_tokenizer(self, tokenizer: Any, stop_token_ids: tuple[int, ...]) -> Self:
        name = type(self).__name__
        if not getattr(tokenizer, "is_fast", False):
            raise ValueError(f"{name} needs a tokenizer of the tokenizers library: Engine(model, tokenizer)")
        if not stop_token_ids:
            raise ValueError(f"{name} needs an EOS to end a complete output: set eos_token_id, and not ignore_eos")
        ready = copy.copy(self)
        ready._stops = list(stop_token_ids)
        eos = stop_token_ids[0] if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        ready._tokens = _tokens(tokenizer, len(tokenizer), eos)
        ready._first = ready._sound(_llguidance().LLMatcher(ready._tokens, self._grammar, log_level=0))
        return ready

    def start(self, prompt_ids: list[int]) -> Any:
        return self._first.deep_copy()

    def advance(self, state: Any, token: int) -> Any:
        if state is None or token >= self._tokens.vocab_size:
            return None
        matcher = state.deep_copy()
        return matcher if matcher.try_consume_tokens([token]) else None

    def __call__(self, states: list[Any], scores: Tensor) -> Tensor:
        allowed = np.zeros(scores.shape, bool)  # the model may have more tokens than the tokenizer, or fewer
        size = min(scores.shape[1], self._tokens.vocab_size)
        eos = self._tokens.eos_token
        for row, matcher in zip(allowed, states, strict=True):
            if matcher is not None:
                bitmask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
                row[:size] = np.unpackbits(bitmask, bitorder="little")[:size]
                if eos < size:
                    row[eos] = False  # it may not be the request's
                row[self._stops] = self._sound(matcher).is_accepting()
        return scores.masked_fill(torch.from_numpy(~allowed).to(scores.device), -math.inf)

    def _sound(self, matcher: Any) -> Any:
        """llguidance raises nothing: a matcher that has met a limit looks like one at a dead end."""
        if (reason := matcher.get_error()) and not reason.startswith("NoExtension"):
            raise ValueError(f"llguidance gave up on {self._what}: {_one_line(reason)}")
        return matcher


class JsonSchema(_Grammar):
    """Allows only JSON that fits `schema`, and an EOS only when it is complete.

    `schema` is a mapping, its JSON text, or the path of a file with that text.
    """

    def __init__(self, schema: Mapping[str, Any] | str | os.PathLike[str]) -> None:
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
        super().__init__("the JSON schema", grammar)


class Regex(_Grammar):
    """Allows only text that `pattern` matches as a whole, and an EOS only when it is complete."""

    def __init__(self, pattern: str) -> None:
        if not isinstance(pattern, str):
            raise TypeError(f"pattern must be a string, not {pattern!r:.60}")
        super().__init__("the regular expression", _llguidance().LLMatcher.grammar_from_regex(pattern))


def _llguidance() -> Any:
    try:
        import llguidance.hf
    except ImportError as error:
        raise ImportError("JsonSchema and Regex need llguidance: install decodelab with the extra [grammar]") from error
    return llguidance


@functools.lru_cache(4)
def _tokens(tokenizer: Any, size: int, eos: int) -> Any:
    """Making one reads all `size` tokens of the vocabulary."""
    try:
        return _llguidance().hf.from_tokenizer(tokenizer, eos_token=eos)
    except ValueError as error:
        raise ValueError(f"llguidance cannot read this tokenizer: {_one_line(str(error))}") from error


def _one_line(reason: str) -> str:
    """Without the parser's state, and the drawings that point into the grammar."""
    return " ".join(re.sub(r"(?m)^ .*", "", reason.partition("<state>")[0]).split())[:400]
