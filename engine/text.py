"""An output's text, and why it ended."""

import re
from typing import Any, Literal

from decodelab.engine.job import Job

FinishReason = Literal["eos", "stop", "length"]

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class Reader:
    """Reads the outputs of one job.

    Stop strings are looked for where HF's matcher sees them: in the prompt's end and the output together, with special
    tokens spelt out.
    """

    def __init__(self, tokenizer: Any, job: Job) -> None:
        self._tokenizer, self._options, self._stops = tokenizer, job.options, job.options.stop_strings
        if self._stops:
            self._longest = max(map(len, self._stops))
            self._context = job.prompt[-4 * self._longest :]  # a character takes at most four tokens
            self._offset = len(self._decode(self._context, special=True))
            special = [re.escape(str(token)) for token in tokenizer.added_tokens_decoder.values() if token.special]
            self._special = re.compile("|".join(special) or "(?!)")

    def finish(self, ids: list[int]) -> tuple[str | None, FinishReason]:
        """The text, cut before a stop string, and the finish reason."""
        text, stopped = None if self._tokenizer is None else self._decode(ids), False
        if self._stops and text is not None:
            whole = self._decode(self._context + ids, special=True)
            starts = [whole.find(stop, max(0, self._offset - len(stop) + 1)) for stop in self._stops]
            if stopped := max(starts) >= 0:
                text = self._before(text, whole, min(start for start in starts if start >= 0))
        if ids and ids[-1] in self._options.eos:
            return text, "eos"
        stopped = stopped or len(ids) < self._options.max_new_tokens or ids[-1] in self._options.stop_token_ids
        return text, "stop" if stopped else "length"

    def settled(self, ids: list[int]) -> str:
        """As much of an unfinished output's text as no later token can change or cut off."""
        # A run of byte tokens is decoded as one, and a later byte can spoil it all.
        while ids and _BYTE_TOKEN.fullmatch(self._tokenizer.convert_ids_to_tokens(ids[-1]) or ""):
            ids = ids[:-1]
        text = self._decode(ids).rstrip("\ufffd")  # perhaps the first bytes of a character
        if self._stops:
            whole = self._decode(self._context + ids, special=True).rstrip("\ufffd")
            for start in range(max(0, len(whole) - self._longest), len(whole)):
                if any(stop.startswith(whole[start:]) for stop in self._stops):
                    return self._before(text, whole, start)
        return text

    def _before(self, text: str, whole: str, start: int) -> str:
        """`text` without what stands in `whole` from `start` on. They end alike, but for the special tokens."""
        spelt = sum(max(0, found.end() - max(start, found.start())) for found in self._special.finditer(whole))
        return text[: max(0, len(text) - (len(whole) - start - spelt))]

    def _decode(self, ids: list[int], special: bool = False) -> str:
        return decoded(self._tokenizer, ids, special or not self._options.skip_special_tokens)


def decoded(tokenizer: Any, ids: list[int], special: bool = False) -> str:
    # Cleaning up spaces would rewrite text that has already been streamed.
    return tokenizer.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)
