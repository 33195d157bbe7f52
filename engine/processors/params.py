"""The requests' options as numbers for the device: a line of columns for each, and one buffer for what is ragged."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence

import numpy as np

from decodelab.engine.inputs.options import Word
from decodelab.engine.inputs.request_spec import RequestSpec, SpanRules
from decodelab.engine.processors.stop_strings import StopAutomaton
from decodelab.kernels.history import pack_words
from decodelab.kernels.sizes import power_of_two

NONE = -1
WORD_LISTS = ("sequence_bias", "bad_words", "min_new_tokens", "suppress_tokens", "begin_suppress_tokens")
_ALWAYS = 2**40


def _bits(*numbers: float) -> list[int]:
    """Floats travel among integers, as their bits."""
    return np.array(numbers, np.float64).view(np.int64).tolist()


# What a column holds for a request that does not use it. A column that no request of a group uses is left out.
# A span's own rules have further columns of a kind, such as "counts/1".
_IDLE: dict[str, object] = {
    **dict.fromkeys(WORD_LISTS, [0] * 5),
    "counts": _bits(1, 0, 0),
    "counted": [0, 0],
    "repetition": _bits(1, 0, 0),
    "ngram": 0,
    "forced_first": [NONE],
    "stop_strings": [0] * 5,
    "earlier": 0,
}
_WITHOUT_HISTORY = {"stop_strings", "earlier"}


Line = dict[str, object]
"""One request's entries in the columns that it uses."""


class ProcessorParams:
    """Holds each distinct word list and automaton once, and the prompts that a processor reads."""

    def __init__(self) -> None:
        self.size = 1  # of the buffer
        self._pieces = [np.zeros(1, np.int32)]  # its end, which the device has yet to get
        self._lists: dict[Hashable, tuple[int, int]] = {}
        self._automata: dict[StopAutomaton, int] = {}

    def take_new(self) -> np.ndarray:
        """The end of the buffer: all that has been added since the last time."""
        pieces, self._pieces = self._pieces, []
        return np.concatenate(pieces) if pieces else np.zeros(0, np.int32)

    def line(self, spec: RequestSpec) -> Line:
        options, prompt = spec.options, spec.shown_prompt
        size = len(prompt)
        line: Line = {}
        scopes = {"": SpanRules(options, spec.stop_strings, spec.earlier)}
        scopes |= {f"/{depth}": rules for depth, rules in enumerate(spec.span_rules, 1)}
        for mark, (own, _, earlier) in scopes.items():
            if own.frequency_penalty or own.presence_penalty:
                line[f"counts{mark}"] = _bits(1, own.frequency_penalty, own.presence_penalty)
            if own.bad_words_ids:
                earliest = size - earlier if own.bad_words_scope == "output" else 0
                line[f"bad_words{mark}"] = [*self._list(own.bad_words_ids, banned=True), 0, _ALWAYS, earliest]
        if options.repetition_penalty != 1:
            line["repetition"] = _bits(options.repetition_penalty, 0, 0)
        if options.no_repeat_ngram_size:
            line["ngram"] = options.no_repeat_ngram_size
        if options.sequence_bias:
            line["sequence_bias"] = [*self._list(options.sequence_bias), 0, _ALWAYS, 0]
        start, skipped = self._add(prompt) if line or spec.calls_python else 0, spec.left_padding
        line["prompt"], line["unpadded"] = [start, size], [start + skipped, size - skipped]
        for mark, (_, matcher, earlier) in scopes.items():
            if earlier and f"counts{mark}" in line:
                line[f"counted{mark}"] = [start + size - earlier, earlier]
            if isinstance(matcher, StopAutomaton):
                end = prompt[size - min(matcher.reach, earlier if mark else size) :]
                rule = self._automaton(matcher), len(matcher.classes), matcher.reach, self._add(end), len(end)
                line[f"stop_strings{mark}"] = rule
        if spec.is_span:
            line["earlier"] = spec.earlier
        if spec.bounds.reads_prompt:
            line["text"] = [self._add(spec.ids[spec.stand_ins :]), len(spec.ids) - spec.stand_ins]

        # HF forces a BOS only where the whole sequence so far is one token, and then suppresses the token after it.
        forces_bos = options.forced_bos_token_id is not None and size == 1
        if forces_bos:
            line["forced_first"] = [options.forced_bos_token_id]
        for name, tokens, since, until in (
            ("min_new_tokens", options.eos, 0, options.min_new_tokens),
            ("suppress_tokens", options.suppress_tokens, 0, _ALWAYS),
            ("begin_suppress_tokens", options.begin_suppress_tokens, int(forces_bos), forces_bos + 1),
        ):
            if tokens and until:
                line[name] = [*self._list(tuple((token,) for token in tokens), banned=True), since, until, 0]
        if options.forced_eos_token_id:
            line["forced_last"] = options.forced_eos_token_id
        line["stops"], line["max_new_tokens"] = options.stop_ids or (NONE,), options.max_new_tokens
        return line

    def _list(self, words: tuple, banned: bool = False) -> tuple[int, int]:
        """The start and the number of groups of `words`: (word, bias) pairs, or plain words that are `banned`."""
        if (place := self._lists.get(words)) is None:
            pairs: Sequence[tuple[Word, float]] = [(word, -math.inf) for word in words] if banned else words
            piece, groups = pack_words(pairs)
            place = self._lists[words] = self._add(piece), groups
        return place

    def _automaton(self, automaton: StopAutomaton) -> int:
        if automaton not in self._automata:
            self._automata[automaton] = self._add(automaton.classes)
            self._add(automaton.table)
        return self._automata[automaton]

    def _add(self, piece: np.ndarray) -> int:
        self._pieces.append(piece)
        self.size += len(piece)
        return self.size - len(piece)


def kind_of(column: str) -> str:
    return column.partition("/")[0]


def columns(lines: Sequence[Line], present: Collection[str]) -> dict[str, np.ndarray]:
    """The columns [lines, ...] that any of `lines` uses, or that are `present` in their group already.

    The requests of a group have equally many stop ids and forced EOS ids, and all or none of them read their prompt.
    """
    used = sorted(name for name in {*present}.union(*lines) if kind_of(name) in _IDLE)
    arrays = {}
    for name in used:
        idle = _IDLE[kind_of(name)]
        arrays[name] = np.array([line.get(name, idle) for line in lines])
    names: list[str] = [name for name in ("stops", "max_new_tokens", "forced_last", "text") if name in lines[0]]
    reads_history = {*map(kind_of, used)} - _WITHOUT_HISTORY or "forced_last" in names
    names += ["unpadded"] * ("repetition" in used) + ["prompt"] * bool(reads_history)
    return arrays | {name: np.array([line[name] for line in lines]) for name in names}


def extents(arrays: Mapping[str, np.ndarray]) -> dict[str, int]:
    """The most groups of each word list, and the longest "text"; rounded up so that steps share their graphs."""
    least = {**dict.fromkeys(WORD_LISTS, 256), "text": 64}
    return {
        name: power_of_two(max(least[kind_of(name)], int(values[:, 1].max())))
        for name, values in arrays.items()
        if kind_of(name) in least
    }
