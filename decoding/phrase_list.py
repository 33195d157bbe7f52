"""A list of banned phrases: reading it from a file, and finding its phrases in a text."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

_Trie = dict[str, "_Trie"]
_WHOLE = ""  # a key of the node at which a phrase is complete
_PLAIN = str.maketrans("\u2018\u2019\u201c\u201d\u00a0\u202f", "''\"\"  ")  # curly quotes and no-break spaces


class PhraseList:
    """A trie of the phrases written backwards, so that the cost for each character does not grow with their number."""

    def __init__(self, phrases: Iterable[object]) -> None:
        self._trie: _Trie = {}
        for phrase in phrases:
            if not isinstance(phrase, str) or not phrase:
                raise ValueError(f"each of the phrases must be some text, not {phrase!r:.60}")
            trie = self._trie
            for letter in reversed(_folded(phrase)):
                trie = trie.setdefault(letter, {})
            trie[_WHOLE] = {}

    def first_in(self, text: str, clean: int = 0) -> int | None:
        """Where the phrase that ends first begins, in any letter case. Of several, the longest counts.

        None ends within the first `clean` characters.
        """
        starts = (self._ending_at(text, last) for last in range(clean, len(text)))
        return next((start for start in starts if start is not None), None)

    def _ending_at(self, text: str, last: int) -> int | None:
        trie, found = self._trie, None
        for start in range(last, -1, -1):
            for letter in reversed(_folded(text[start])):
                if letter not in trie:
                    return found
                trie = trie[letter]
            if _WHOLE in trie:
                found = start
        return found


def _folded(text: str) -> str:
    return text.casefold().translate(_PLAIN)


def read_phrases(file: str | os.PathLike[str]) -> list[str]:
    """A .txt file has one on each line. A .json file has an array of phrases, or of pairs of a phrase and a number."""
    path = Path(file).expanduser()
    try:
        if (suffix := path.suffix.lower()) not in (".txt", ".json"):
            raise ValueError("it must be a .txt or .json file")
        if "\0" in (text := path.read_text(encoding="utf-8-sig")):  # UTF-16 without a byte-order mark
            raise UnicodeError
        phrases = _in_json(text) if suffix == ".json" else [line.strip() for line in text.splitlines()]
        if not any(phrases):
            raise ValueError("it holds no phrase")
    except (OSError, ValueError) as error:
        cause = "it is not UTF-8 text; save it as UTF-8" if isinstance(error, UnicodeError) else error
        raise ValueError(f"cannot read phrases from {path}: {cause}") from error
    return list(filter(None, phrases))


def _in_json(text: str) -> list[str]:
    try:
        entries = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error})") from error
    if not isinstance(entries, list):
        raise ValueError("it must hold an array")
    phrases = []
    for number, entry in enumerate(entries, 1):
        match entry:
            case str(phrase) | [str(phrase), int() | float()] if phrase:
                phrases.append(phrase)
            case _:
                raise ValueError(f"entry {number} must be a phrase or [phrase, number], not {json.dumps(entry):.60}")
    return phrases
