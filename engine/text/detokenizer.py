"""What tokens add to the text before them.

A token has no text of its own: it may lose its space at the start of a text, or hold only part of a character. So
tokens are decoded after a few of those before them, and what those said is taken off.
"""

import codecs
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

BROKEN = "\ufffd"  # stands for bytes that are no character, or not yet
CHARACTER = 4  # tokens, at most
_WINDOW = 16  # tokens that a cursor gathers before it drops the older ones
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


def added(before: str, after: str) -> str:
    """`after` from where it leaves `before`. That is before the end only if a broken character has been completed."""
    shared = len(before)
    while not after.startswith(before[:shared]):
        shared -= 1
    return after[shared:]


class Detokenizer:
    """It remembers what it learns of the tokenizer, and so serves one call."""

    def __init__(self, tokenizer: Any, skip_special_tokens: bool) -> None:
        self.tokenizer, self._skips = tokenizer, skip_special_tokens
        self._pieces: dict[int, str | None] = {}
        self._ends: dict[tuple[int, ...], str] = {}  # prompts often end alike

    @cached_property
    def spelt(self) -> "Detokenizer":
        """One that spells special tokens out."""
        return Detokenizer(self.tokenizer, False) if self._skips else self

    @cached_property
    def outputs_stand_alone(self) -> bool:
        """Whether outputs are decoded apart from their prompts, as `toy_model`'s tokenizer asks."""
        return getattr(self.tokenizer, "init_kwargs", {}).get("outputs_stand_alone", False)

    def decode(self, ids: Sequence[int]) -> str:
        # Cleaning up spaces would rewrite the prompt, and text that has already been streamed.
        return self.tokenizer.decode(list(ids), skip_special_tokens=self._skips, clean_up_tokenization_spaces=False)

    def skips(self, token: int) -> bool:
        return token in self._skipped

    def skips_any(self, ids: Sequence[int]) -> bool:
        return not self._skipped.isdisjoint(ids)

    def shows(self, token: int) -> bool:
        """A model may have more tokens than its tokenizer."""
        return token not in self._skipped and self._piece(token) is not None

    def is_open(self, token: int) -> bool:
        """Whether the next token can change its text.

        Byte tokens are decoded as a run, and a later one can spoil them all. A final "@@" joins a word's parts.
        """
        return self._byte(token) is not None or (self._piece(token) or "").endswith("@@")

    def after(self, prompt: Sequence[int]) -> "Cursor":
        """At the end of `prompt`, of which only the last tokens are read."""
        window: tuple[int, ...] = ()
        last_bytes: list[int] = []  # the byte tokens that end the prompt, the last one first
        said = ""
        for token in filter(self.shows, reversed(prompt)):
            if not window and self._byte(token) is not None:
                last_bytes.append(token)
                continue
            window = (token, *window)
            said = self._ends.get(window) or self.decode(window)
            self._ends[window] = said
            if said and (said[0] != BROKEN or len(window) >= CHARACTER):
                break
        if last_bytes:  # their whole characters are left out, or the output's bytes could spoil them
            run = last_bytes[::-1]
            window += tuple(self._unfinished(run) if window else run)
            said = self.decode(window)
        return Cursor(self, window, said)

    def ending(self, ids: Sequence[int], characters: int) -> str:
        """The end of the text of `ids`: at least so many whole characters, if it has them."""
        start = max(0, len(ids) - CHARACTER * (characters + 1))
        while start and 0x80 <= (self._byte(ids[start]) or 0) < 0xC0:  # inside a character
            start -= 1
        return self.decode(ids[start:]).removesuffix(BROKEN)

    def _unfinished(self, run: list[int]) -> list[int]:
        """The last byte tokens of `run`, if they only begin a character."""
        reader = codecs.getincrementaldecoder("utf-8")("ignore")
        reader.decode(bytes(self._byte(token) or 0 for token in run[-CHARACTER:]))
        return run[len(run) - len(reader.getstate()[0]) :]

    @cached_property
    def _skipped(self) -> frozenset[int]:
        if not self._skips:
            return frozenset()
        if not self.tokenizer.is_fast:
            return frozenset(self.tokenizer.all_special_ids)
        return frozenset(id for id, token in self.tokenizer.added_tokens_decoder.items() if token.special)

    def _piece(self, token: int) -> str | None:
        if token not in self._pieces:
            self._pieces[token] = self.tokenizer.convert_ids_to_tokens(token)
        return self._pieces[token]

    def _byte(self, token: int) -> int | None:
        found = _BYTE.fullmatch(self._piece(token) or "")
        return int(found[1], 16) if found else None


class Cursor(NamedTuple):
    """A place in a text, from which any number of paths may go on."""

    detokenizer: Detokenizer
    window: tuple[int, ...]  # the latest tokens
    said: str  # as much of their text as has been handed out

    def rest(self, ids: Sequence[int] = ()) -> str:
        """All the text from here on, if it ends with `ids`."""
        return added(self.said, self.detokenizer.decode((*self.window, *ids)))

    def advance(self, ids: Sequence[int]) -> tuple["Cursor", str]:
        """The place after `ids`, and the text from here on that no later token can change."""
        detokenizer, window, said = self
        shown = tuple(filter(detokenizer.shows, ids))
        closed, new = len(shown), ""
        while closed and detokenizer.is_open(shown[closed - 1]):
            closed -= 1
        if closed:
            window += shown[:closed]
            settled = detokenizer.decode(window).removesuffix(BROKEN)
            if new := added(said, settled):
                said = settled
            if new and len(window) > _WINDOW and (end := detokenizer.decode(window[-CHARACTER:])):
                window, said = window[-CHARACTER:], end.removesuffix(BROKEN)
        return Cursor(detokenizer, window + shown[closed:], said), new
