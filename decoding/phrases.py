"""The phrases that an output must hold: from an argument or a record, to token ids."""

import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from decodelab.decoding.arguments import check_pattern
from decodelab.engine.base import checks
from decodelab.engine.base.errors import no_tokenizer

Phrase = str | Sequence[int]
"""Text or token ids."""


def spelt(phrase: Phrase, tokenizer: Any) -> Sequence[int]:
    """Text is spelt as it would be after another word, which tokenizers mark in different ways."""
    if not isinstance(phrase, str):
        return phrase
    if tokenizer is None:
        raise no_tokenizer(f"the text {phrase!r}")
    word, both = (tokenizer.encode(text, add_special_tokens=False) for text in ("a", f"a {phrase}"))
    tokens = both[len(word) :]
    if not tokens or tokenizer.unk_token_id in tokens:
        raise ValueError(f"the tokenizer cannot spell the constraint {phrase!r}")
    return tokens


def check_field(field: object, pattern: str | None) -> None:
    if not isinstance(field, str):
        raise TypeError(f"field must be the name of a record's field, not {field!r}")
    if pattern is not None:
        check_pattern(pattern)


def phrases_in(record: Mapping[str, Any], field: str, pattern: str | None) -> tuple[Phrase, ...]:
    """The field holds a list of phrases, or text: one phrase or, with a `pattern`, one for each match."""
    if field not in record:
        raise ValueError(f"the record has no field {field!r}; it has {list(record)}")
    value = record[field]
    if pattern is not None:
        if not isinstance(value, str) or not (matches := re.findall(pattern, value)):
            raise ValueError(f"the pattern {pattern!r} finds no phrase in the field {field!r}, which is {value!r}")
        value = matches
    try:
        return checked_phrases(f"the field {field!r}", [value] if isinstance(value, str) else value)
    except TypeError as error:  # a fault in one record fails only its request
        raise ValueError(str(error)) from error


def checked_phrases(name: str, phrases: object) -> tuple[Phrase, ...]:
    def one(phrase: object) -> Phrase:
        if isinstance(phrase, str) and phrase.strip():
            return phrase.strip()
        if isinstance(phrase, list | tuple) and phrase:
            return tuple(checks.integer(f"each token id in {name}", token, 0, sys.maxunicode) for token in phrase)
        raise ValueError(f"each phrase in {name} must be text or a list of token ids, and not empty; got {phrase!r}")

    if not isinstance(phrases, list | tuple):
        raise TypeError(f"{name} must be a list of phrases, not {phrases!r}")
    return tuple(map(one, phrases))
