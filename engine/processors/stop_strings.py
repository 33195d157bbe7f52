"""Stop strings as an automaton over tokens, which finds them just where HF's `StopStringCriteria` does."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import StopStringCriteria

from decodelab.engine.inputs.request_spec import RequestSpec
from decodelab.engine.text.detokenizer import CHARACTER, Detokenizer
from decodelab.engine.text.vocabulary import version_of

_MOST_ENTRIES = 2**24  # in a table; strings that would need more are matched on the host


@dataclass(frozen=True, eq=False)
class StopAutomaton:
    """Laid out as kernels/ends.py says. Tokens that act alike in every state share a class."""

    classes: np.ndarray  # [vocab]
    table: np.ndarray  # [states * classes]
    reach: int  # how many tokens it reads: one for each symbol of the longest string

    def __call__(self, ids: Tensor, scores: object = None) -> Tensor:
        """As a stopping criterion, on the host."""
        verdicts = list(map(self.is_completed_by, ids[:, -self.reach :].tolist()))
        return torch.tensor(verdicts, dtype=torch.bool, device="cpu")

    def is_completed_by(self, ids: Sequence[int]) -> bool:
        """Whether a string ends inside the last of `ids`."""
        entry, vocab = 0, len(self.classes)
        for token in ids[-self.reach :]:
            entry = self.table.item((entry >> 1) + (self.classes.item(token) if 0 <= token < vocab else 0))
        return bool(entry & 1)


def stop_matcher(tokenizer: Any, strings: tuple[str, ...]) -> Callable:
    """A `StopAutomaton`; or a criterion for the host, if the tokenizer's tokens cannot be read one by one."""
    return _matcher(tokenizer, version_of(tokenizer), strings)


def first_completed(matcher: Callable, strings: Sequence[str], ids: Sequence[int], start: int) -> int:
    """The first place from `start` on at which a token of `ids` completes one of `strings`; or else their end."""
    reach = CHARACTER * (max(map(len, strings)) + 3)  # no matcher looks further back
    for place in range(start, len(ids)):
        window = ids[max(0, place + 1 - reach) : place + 1]
        if isinstance(matcher, StopAutomaton):
            if matcher.is_completed_by(window):
                return place
        elif matcher(torch.tensor([window], device="cpu"), None):
            return place
    return len(ids)


def first_stop_string(spec: RequestSpec, path: np.ndarray, given: np.ndarray) -> int:
    """How many of the `given` tokens can follow the generated ones, `path`, before one completes a stop string."""
    prompt, count = spec.shown_prompt, len(given)
    for options, matcher, earlier in (spec.options, spec.stop_strings, len(prompt)), *spec.span_rules:
        if matcher is not None:
            ids = np.concatenate([prompt[len(prompt) - earlier :], path, given]).tolist()
            start = len(ids) - len(given)
            count = min(count, first_completed(matcher, options.stop_strings, ids, start) - start)
    return count


@functools.lru_cache(16)
def _matcher(tokenizer: Any, version: object, strings: tuple[str, ...]) -> Callable:
    try:
        pieces, ids, in_bytes = _pieces(tokenizer, version)
        automaton = _automaton(pieces, ids, [string.encode() for string in strings] if in_bytes else strings)
        return automaton or StopStringCriteria(tokenizer, list(strings))
    except Exception as error:  # a tokenizer without an unknown token raises a bare one
        detokenizer = Detokenizer(tokenizer, skip_special_tokens=False)

        def spells(text: str) -> bool:
            return text in detokenizer.decode(tokenizer.encode(text, add_special_tokens=False))

        if isinstance(error, ValueError) and spells("abcdef") and not any(map(spells, strings)):
            raise ValueError(f"this tokenizer cannot match the stop_strings {list(strings)} ({error})") from error
        return functools.partial(_completed, detokenizer, strings)


@functools.lru_cache(4)
def _pieces(tokenizer: Any, version: object) -> tuple[Sequence[Any], Sequence[int], bool]:
    """What HF takes each token to add to a text, the tokens' ids, and whether that is in bytes or in characters.

    HF reads a token after the probe "abcdef", and raises if the tokenizer cannot spell that.
    """
    mode = getattr(StopStringCriteria, "_get_stop_string_matching_mode", lambda _: None)(tokenizer)
    in_bytes = {"stop_string_matching_mode": mode} if mode else {}
    pieces, ids = StopStringCriteria.clean_tokenizer_vocab(tokenizer, **in_bytes)
    return pieces, ids, bool(mode)


def _automaton(pieces: Sequence[Any], ids: Sequence[int], strings: Sequence[Any]) -> StopAutomaton | None:
    """None if it would be too large. `pieces` and `strings` are all bytes, or all text."""
    joined = strings[0][:0].join(strings)
    alphabet = {symbol: column for column, symbol in enumerate(dict.fromkeys(joined), 1)}
    if len(joined) * len(alphabet) > _MOST_ENTRIES:
        return None
    moves, final = _over_symbols(strings, alphabet)
    classes, examples = _classes(pieces, joined, alphabet, moves.tolist(), final.tolist())
    if len(moves) * len(examples) > _MOST_ENTRIES:
        return None

    table = np.zeros((len(moves), len(examples)), np.int32)
    for kind, example in enumerate(examples):
        state, ended = np.arange(len(moves)), np.zeros(len(moves), bool)
        for column in example:
            state = moves[state, column]
            ended |= final[state]
        table[:, kind] = 2 * len(examples) * state + ended
    if not (table & 1).any():
        raise ValueError("none of its tokens can end one")
    by_id = np.zeros(max(ids) + 1, np.int32)
    by_id[list(ids)] = classes
    return StopAutomaton(by_id, table.ravel(), max(map(len, strings)))


def _over_symbols(strings: Sequence[Any], alphabet: dict[Any, int]) -> tuple[np.ndarray, np.ndarray]:
    """Aho and Corasick's automaton: its moves [states, columns], and whether a string ends in each state.

    Column 0 is for every symbol that is in no string.
    """
    children, ends = [dict[int, int]()], []
    for string in strings:
        state = 0
        for symbol in string:
            state = children[state].setdefault(alphabet[symbol], len(children))
            if state == len(children):
                children.append({})
        ends.append(state)

    moves, final = np.zeros((len(children), len(alphabet) + 1), np.int32), np.zeros(len(children), bool)
    final[ends] = True
    waiting = deque([(0, 0)])  # a state, and that of its longest proper suffix
    while waiting:
        state, suffix = waiting.popleft()
        moves[state], final[state] = moves[suffix], final[state] | final[suffix]
        for column, child in children[state].items():
            waiting.append((child, moves.item(state, column)))
            moves[state, column] = child
    return moves, final


def _classes(
    pieces: Sequence[Any], joined: Any, alphabet: dict[Any, int], moves: list[list[int]], final: list[bool]
) -> tuple[list[int], list[list[int]]]:
    """Each piece's class, and for each class the columns of one of its pieces.

    What came before a piece matters only for as much of its start as occurs in a string. So that start, and what the
    piece does from the first state, determine what it does from any.
    """
    kinds, examples, classes = {(joined[:0], False, 0, False): 0}, [[0]], []
    for piece in pieces:
        columns = [alphabet.get(symbol, 0) for symbol in piece]
        state, ended, inside = 0, False, 0
        for column in columns:
            state = moves[state][column]
            ended |= final[state]
        while inside < len(piece) and piece[: inside + 1] in joined:
            inside += 1
        classes.append(kinds.setdefault((piece[:inside], inside == len(piece), state, ended), len(kinds)))
        if len(examples) < len(kinds):
            examples.append(columns)
    return classes, examples


def _completed(detokenizer: Detokenizer, strings: tuple[str, ...], ids: Tensor, scores: object) -> Tensor:
    """HF's rule, by decoding: whether one of `strings` ends inside each row's last token."""
    longest, found = max(map(len, strings)), []
    for row in ids[:, -CHARACTER * (longest + 3) :].tolist():
        before, new = detokenizer.ending(row[:-1], longest), detokenizer.after(row[:-1]).rest(row[-1:])
        found.append(any(stop in before[max(0, len(before) - len(stop) + 1) :] + new for stop in strings))
    return torch.tensor(found, dtype=torch.bool, device="cpu")
