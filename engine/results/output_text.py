"""An output's text, and why it ended."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from decodelab.engine.inputs.request_spec import RequestSpec
from decodelab.engine.text.detokenizer import Cursor, Detokenizer

FinishReason = Literal["eos", "stop", "length"]

_STRETCH = 16  # tokens


@dataclass
class _Stretch:
    """Some tokens of a path, decoded once for all the paths that go through them."""

    cursor: Cursor  # at its end
    text: str
    after: dict[tuple[int, ...], "_Stretch"] = field(default_factory=dict)


class OutputText:
    """Reads the outputs of a request that has a tokenizer.

    Stop strings are looked for where HF's matcher sees them: in the prompt's end and the output together, with special
    tokens spelt out. A span's texts begin with its program's path, so that a scorer reads the whole answer.
    """

    def __init__(self, spec: RequestSpec, detokenizer: Detokenizer) -> None:
        self._detokenizer, self.stops = detokenizer, spec.options.stop_strings
        prompt = spec.root
        self._earlier = spec.prompt[len(prompt) :]
        prompt = prompt[spec.unseen :]
        self.start = detokenizer.after([] if spec.source or detokenizer.outputs_stand_alone else prompt)
        self._root = _Stretch(self.start, "")
        if self.stops:
            self.spelt_start = detokenizer.spelt.after(prompt)
            self.prompt_end = detokenizer.spelt.ending(prompt, max(map(len, self.stops)))

    def growing(self, ids: Sequence[int]) -> str:
        """The whole text of a path that will be asked for again, with more tokens."""
        stretch, ids = self._root, [*self._earlier, *ids]
        texts = []
        whole = len(ids) - len(ids) % _STRETCH
        for start in range(0, whole, _STRETCH):
            tokens = tuple(ids[start : start + _STRETCH])
            if tokens not in stretch.after:
                cursor, text = stretch.cursor.advance(tokens)
                stretch.after[tokens] = _Stretch(cursor, text)
            stretch = stretch.after[tokens]
            texts.append(stretch.text)
        return "".join(texts) + stretch.cursor.rest(ids[whole:])

    def final(self, ids: list[int]) -> tuple[str, bool]:
        """The text, cut before a stop string, and whether there was one."""
        ids = self._earlier + ids
        if not self.stops:
            return self.start.rest(ids), False
        spelt = self.spelt_start.rest(ids)
        if (start := self.first_stop(self.prompt_end, spelt)) is None:
            same = self.start[1:] == self.spelt_start[1:] and not self._detokenizer.skips_any(ids)
            return spelt if same else self.start.rest(ids), False
        # From the last skipped token on, the text ends as the spelt one does.
        for place in reversed([place for place, token in enumerate(ids) if self._detokenizer.skips(token)]):
            if len(self.spelt_start.rest(ids[: place + 1])) <= start:
                break
            ids = ids[:place]
        text = self.start.rest(ids)
        excess = max(0, len(self.spelt_start.rest(ids)) - start)
        return text[: max(0, len(text) - excess)], True

    def first_stop(self, before: str, new: str) -> int | None:
        """Where the first stop string that ends in `new` begins; below 0 if that is in `before`."""
        whole = before + new
        starts = [whole.find(stop, max(0, len(before) - len(stop) + 1)) for stop in self.stops]
        return min((start - len(before) for start in starts if start >= 0), default=None)


class TextStream:
    """One output's text, in pieces that no later token can change or cut off."""

    def __init__(self, reader: OutputText) -> None:
        self._output_text, self._cursor = reader, reader.start
        self.sent = 0  # characters
        self._held, self._stopped = "", False
        if reader.stops:
            self._spelt, self._recent = reader.spelt_start, reader.prompt_end

    def piece(self, ids: Sequence[int]) -> str:
        """The text that can be sent after the further tokens `ids`."""
        if self._stopped:
            return ""
        self._cursor, new = self._cursor.advance(ids)
        text = self._held + new
        free = max(0, len(text) - self._held_back(ids)) if self._output_text.stops else len(text)
        self._held = text[free:]
        self.sent += free
        return text[:free]

    def _held_back(self, ids: Sequence[int]) -> int:
        """How many of the last characters a stop string may take. With skipped tokens among them, it takes fewer."""
        stops = self._output_text.stops
        self._spelt, new = self._spelt.advance(ids)
        stop_start = self._output_text.first_stop(self._recent, new)
        self._stopped = stop_start is not None
        self._recent = (self._recent + new)[-max(map(len, stops)) :]
        from_stop = 0 if stop_start is None else len(new) - stop_start
        return max(_begun_stop(self._recent, stops), from_stop)


def _begun_stop(text: str, stops: Sequence[str]) -> int:
    """The length of the longest end of `text` that a stop string begins with."""
    for size in range(len(text), 0, -1):
        if any(stop.startswith(text[-size:]) for stop in stops):
            return size
    return 0


def output_text_of(spec: RequestSpec) -> OutputText | None:
    """None without a tokenizer."""
    if spec.detokenizer is not None and OutputText not in spec.memory:
        spec.memory[OutputText] = OutputText(spec, spec.detokenizer)
    return spec.memory.get(OutputText)


def finished(spec: RequestSpec, ids: list[int]) -> tuple[str | None, FinishReason]:
    """An output's text and its finish reason."""
    options, reader = spec.options, output_text_of(spec) if spec.shows_text else None
    text, stopped = reader.final(ids) if reader else (None, False)
    if ids and ids[-1] in options.eos:
        return text, "eos"
    stopped = stopped or len(ids) < options.max_new_tokens or ids[-1] in options.stop_token_ids
    return text, "stop" if stopped else "length"
