"""A list of banned phrases: reading it from a file, and finding its phrases in a text."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

_Trie = dict[str, "_Trie"]
_WHOLE = ""  # a key of the node at which a phrase is complete


class PhraseList:
    """A trie of the phrases written backwards, so that the cost for each character does not grow with their number."""

    def __init__(self, phrases: Iterable[object]) -> None:
        self._trie: _Trie = {}
        for phrase in phrases:
            if not isinstance(phrase, str) or not phrase:
                raise ValueError(f"each of the phrases must be some text, not {phrase!r:.60}")
            trie = self._trie
            for letter in reversed(phrase.casefold()):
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
            for letter in reversed(text[start].casefold()):
                if letter not in trie:
                    return found
                trie = trie[letter]
            if _WHOLE in trie:
                found = start
        return found


def read_phrases(file: str | os.PathLike[str]) -> list[object]:
    """A .txt file has one on each line. A .json file has an array of phrases, or of pairs that begin with one."""
    path = Path(file)
    if path.suffix.lower() not in (".txt", ".json"):
        raise ValueError(f"the file of phrases must be a .txt or .json file, not {path}")
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() == ".txt":
            entries = [line.strip() for line in text.splitlines() if line.strip()]
        elif not isinstance(entries := json.loads(text), list):
            raise ValueError("it must hold an array")
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read phrases from {path}, as UTF-8: {error}") from error
    return [entry[0] if _is_weighted(entry) else entry for entry in entries]


def _is_weighted(entry: object) -> bool:
    return isinstance(entry, list) and len(entry) == 2 and isinstance(entry[1], int | float)
