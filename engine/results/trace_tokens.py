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
    """A node of a trace that adds a token to a path."""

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
    """Where two searches first differ."""

    position: int | None  # None if they hold the same paths
    tokens: set[Token]  # those at that position whose paths only one side holds
    outputs: int | None  # the position at which the first outputs part


def read(trace: "Trace") -> Tokens:
    """The tokens of a trace. A KEEP node is none: it passes its score and its end on to the token that it carries."""
    steps = trace.step.tolist()
    logprobs = [math.nan] * len(steps) if trace.logprob is None else trace.logprob.tolist()
    tokens: Tokens = {}
    carried = {PROMPT: PROMPT}  # for each node, the node of its path's last token
    guesses = set[int]()  # they hang on a branch of their own step
    continued = set[int]()  # a later step built on them, or a failure left them live
    nodes = zip(
        steps, trace.parent.tolist(), trace.token.tolist(), trace.score.tolist(), trace.fate.tolist(), strict=True
    )
    for node, (step, parent_node, id, score, fate) in enumerate(nodes):
        parent = carried[parent_node]
        own = parent if id == KEEP else node
        carried[node] = own
        if id != KEEP:
            before = tokens.get(parent)
            tokens[node] = Token(
                step=step,
                position=0 if before is None else before.position + 1,
                parent=parent,
                token=id,
                text=None if trace.text is None else trace.text[node],
                score=score,
                logprob=logprobs[node],
                total=(0.0 if before is None else before.total) + logprobs[node],
            )
        if parent_node != PROMPT and steps[parent_node] == step:
            guesses.add(node)
        elif id != KEEP or fate == "finished":
            continued.add(parent)
        if fate == "kept" and step == steps[-1]:
            continued.add(own)
        if own != PROMPT:
            tokens[own].score = score
            if fate == "finished":
                tokens[own].fate = "finished"

    _set_fates(tokens, guesses, continued)
    for index, path in reversed(list(enumerate(trace.paths))):
        for node in path.tolist():
            tokens[node].output = index
    return tokens


def _set_fates(tokens: Tokens, guesses: set[int], continued: set[int]) -> None:
    """Mark the tokens that were kept, and the guesses that were accepted or rejected."""
    continued = continued | {PROMPT}
    for node, token in reversed(tokens.items()):
        if node in continued:
            continued.add(token.parent)
    parents = {token.parent for token in tokens.values()}
    for node, token in tokens.items():
        token.accepted = node in guesses and node in continued
        unused_guess = node in guesses and not token.accepted
        # A draft that was left together with the token that it hangs on is pruned, like any other path.
        if unused_guess and (token.parent in continued or tokens[token.parent].fate == "rejected"):
            token.fate = "rejected"
        elif token.fate != "finished" and (node in continued or node in parents):
            token.fate = "kept"


def parting(first: Tokens, second: Tokens) -> Parting:
    """Where two searches first hold different paths, rejected guesses aside."""
    numbers: dict[tuple[int, int], int] = defaultdict(itertools.count().__next__)  # equal paths get equal numbers
    sides = []
    for tokens in first, second:
        paths = {PROMPT: PROMPT}
        for node, token in tokens.items():
            paths[node] = numbers[paths[token.parent], token.token]
        sides.append({token: paths[node] for node, token in tokens.items() if token.fate != "rejected"})
    ours, theirs = sides
    shared = set(ours.values()) & set(theirs.values())
    alone = [token for side in sides for token, path in side.items() if path not in shared]
    position = min((token.position for token in alone), default=None)

    our_output = [token.token for token in ours if token.output == 0]
    their_output = [token.token for token in theirs if token.output == 0]
    pairs = itertools.zip_longest(our_output, their_output)
    return Parting(
        position=position,
        tokens={token for token in alone if token.position == position},
        outputs=next((place for place, (one, other) in enumerate(pairs) if one != other), None),
    )


def texts(start: Cursor, parents: Sequence[int], ids: Sequence[int]) -> list[str]:
    """What each node adds to its path's text. A character of several tokens goes to the one that completes it.

    A token that the text skips is spelt out.
    """
    detokenizer = start.detokenizer
    found = []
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
