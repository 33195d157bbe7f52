"""A trace's nodes read as tokens: what each says, what became of it, and where two searches part."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from decodelab.engine.base.constants import KEEP
from decodelab.engine.text.detokenizer import BROKEN, Cursor, added

if TYPE_CHECKING:
    from decodelab.engine.results.trace import Trace

PROMPT = -1  # as a parent


@dataclass(eq=False, slots=True)
class Token:
    step: int
    position: int
    parent: int
    token: int
    text: str | None
    score: float  # the last that the strategy gave it
    logprob: float
    total: float
    fate: Literal["kept", "pruned", "finished", "rejected"] = "pruned"
    accepted: bool = False  # whether it was a guess that the search went on from
    output: int | None = None  # the first that holds it


Tokens = dict[int, Token]
"""By their nodes' numbers, so that parents come before their children."""


class Parting(NamedTuple):
    position: int | None
    tokens: set[Token]  # those at that position whose paths only one side holds
    outputs: int | None  # the position at which the first outputs part


def read(trace: "Trace") -> Tokens:
    """A KEEP node is no token: it passes its score and its end on to the token that it carries."""
    tokens: dict[int, Token] = {}
    carried, steps = {PROMPT: PROMPT}, trace.step.tolist()
    logprobs = [math.nan] * len(steps) if trace.logprob is None else trace.logprob.tolist()
    guesses = set[int]()  # they hang on a branch of their own step
    continued = set[int]()  # a later step built on them, or a failure left them live
    nodes = zip(steps, *(part.tolist() for part in (trace.parent, trace.token, trace.score, trace.fate)), strict=True)
    for node, (step, above, id, score, fate) in enumerate(nodes):
        parent = carried[above]
        carried[node] = own = parent if id == KEEP else node
        if id != KEEP:
            position, total = (tokens[parent].position + 1, tokens[parent].total) if parent in tokens else (0, 0.0)
            text, logprob = None if trace.text is None else trace.text[node], logprobs[node]
            tokens[node] = Token(step, position, parent, id, text, score, logprob, total + logprob)
        if above != PROMPT and steps[above] == step:
            guesses.add(node)
        elif id != KEEP or fate == "finished":
            continued.add(parent)
        if fate == "kept" and step == steps[-1]:
            continued.add(own)
        if own != PROMPT:
            tokens[own].score = score
            if fate == "finished":
                tokens[own].fate = "finished"

    continued.add(PROMPT)
    for node, token in reversed(tokens.items()):
        if node in continued:
            continued.add(token.parent)
    parents = {token.parent for token in tokens.values()}
    for node, token in tokens.items():
        token.accepted = node in guesses and node in continued
        # A draft that was left together with the token that it hangs on is pruned, like any other path.
        if (
            node in guesses
            and not token.accepted
            and (token.parent in continued or tokens[token.parent].fate == "rejected")
        ):
            token.fate = "rejected"
        elif token.fate != "finished" and (node in continued or node in parents):
            token.fate = "kept"
    for index, path in reversed(list(enumerate(trace.paths))):
        for node in path.tolist():
            tokens[node].output = index
    return tokens


def parting(first: Tokens, second: Tokens) -> Parting:
    numbers: dict[tuple[int, int], int] = defaultdict(itertools.count().__next__)  # equal paths get equal numbers
    sides = []
    for tokens in first, second:
        paths = {PROMPT: PROMPT}
        for node, token in tokens.items():
            paths[node] = numbers[paths[token.parent], token.token]
        sides.append({token: paths[node] for node, token in tokens.items() if token.fate != "rejected"})
    both = set(sides[0].values()) & set(sides[1].values())
    alone = [token for side in sides for token, path in side.items() if path not in both]
    position = min((token.position for token in alone), default=None)
    outputs = itertools.zip_longest(*([token.token for token in side if token.output == 0] for side in sides))
    return Parting(
        position,
        {token for token in alone if token.position == position},
        next((place for place, (one, other) in enumerate(outputs) if one != other), None),
    )


def texts(start: Cursor, parents: Sequence[int], ids: Sequence[int]) -> list[str]:
    """What each node adds to its path's text. A character of several tokens goes to the one that completes it.

    A token that the text skips is spelt out.
    """
    detokenizer, found = start.detokenizer, []
    places = {PROMPT: (start, "")}  # each cursor, and what it holds back although nodes have shown it
    for node, (parent, id) in enumerate(zip(parents, ids, strict=True)):
        cursor, shown = places[parent]
        if id == KEEP or not detokenizer.shows(id):
            text = "" if id == KEEP else detokenizer.spelt.decode([id])
        else:
            cursor, settled = cursor.advance([id])
            if settled or not detokenizer.is_open(id):
                text, shown = added(shown, settled), ""
            elif (held := cursor.rest()).endswith(BROKEN):
                text = ""
            else:
                text, shown = added(shown, held), held
        places[node] = cursor, shown
        found.append(text)
    return found
