"""Ranking a program's nodes by their own scores, or by a vote on their answers."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from decodelab.decoding.node import Node
from decodelab.engine.results.result import Output

Extract = Callable[[str], Hashable | None]
"""From a text to its answer, or None if it has none."""


class Scored(NamedTuple):
    node: Node
    score: float


def best_first(scored: Sequence[Scored]) -> list[Scored]:
    """Ties keep their order."""
    return sorted(scored, key=lambda one: -one.score)


def ranked(scored: Sequence[Scored], extract: Extract | None, name: str) -> list[Output]:
    """Outputs, best first, with their own scores as the extra `name`.

    With `extract`, those are the weights of a vote, and an output scores its answer's share of all the weight.
    """
    scored = best_first(scored)
    scores = [one.score for one in scored]
    if extract is not None:
        if min(scores, default=0) < 0:
            raise ValueError(
                f"a vote cannot be weighted by the {name} {min(scores):g}: use a scorer whose numbers are at least 0, "
                "or extract=None to rank by score"
            )
        scores = _shares([extract(one.node.text or "") for one in scored], scores)
    outputs = [one.node.output(score, **{name: one.score}) for one, score in zip(scored, scores, strict=True)]
    return sorted(outputs, key=lambda output: -output.score)


def _shares(answers: list[Hashable | None], weights: list[float]) -> list[float]:
    votes, total = defaultdict[Hashable, float](float), math.fsum(weights) or 1.0
    for answer, weight in zip(answers, weights, strict=True):
        votes[answer] += weight
    return [0.0 if answer is None else votes[answer] / total for answer in answers]
