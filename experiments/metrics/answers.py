"""Questions with one right answer."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from decodelab.decoding.votes import Extract
from decodelab.engine.base import checks
from decodelab.experiments.metrics.extractors import last_number
from decodelab.experiments.metrics.maths import MathAnswer
from decodelab.experiments.metrics.metric import Item, Metric


class Graded(NamedTuple):
    """The answers of a prompt's outputs."""

    votes: list[int | None]  # equal answers have one number, which counts them in the order of their first appearance
    right: list[bool]


def graded(extract: Extract, texts: Sequence[str], references: Sequence[str]) -> Graded | None:
    """None if no reference has an answer."""
    if not (golds := [gold for gold in map(extract, references) if gold is not None]):
        return None
    answers, numbers = list(map(extract, texts)), dict[Hashable, int]()
    votes = [None if answer is None else numbers.setdefault(answer, len(numbers)) for answer in answers]
    return Graded(votes, [any(_accepts(gold, answer) for gold in golds) for answer in answers])


def _accepts(gold: Hashable, answer: Hashable | None) -> bool:
    return gold.accepts(answer) if isinstance(gold, MathAnswer) else gold == answer


@dataclass(frozen=True, kw_only=True)
class _Answers(Metric):
    extract: Extract = last_number
    k: int | None = None
    """None is all of a prompt's outputs. A prompt with fewer than k is left out."""

    needs_references = True
    unit = "%"

    def __post_init__(self) -> None:
        if not callable(self.extract):
            raise TypeError(f"extract must name a function by its _target_, not {self.extract!r}")
        self.extract("")  # a wrong argument, such as a broken regex, then shows before any decoding
        if self.k is not None:
            checks.integer("k", self.k, 1)
        if getattr(self.extract, "func", self.extract) is last_number:  # a config's function comes as a partial
            object.__setattr__(self, "definition", 2)

    def statistics(self, item: Item) -> float | None:
        if 0 < len(item.outputs) < (self.k or 0) or not (answers := graded(self.extract, item.texts, item.references)):
            return None
        return self._credit(answers, self.k or len(item.outputs)) if item.outputs else 0

    def _credit(self, answers: Graded, k: int) -> float:
        raise NotImplementedError


class Majority(_Answers):
    """Whether the commonest answer of the first k is right (Wang et al. 2023). A tie goes to the earliest."""

    meaning = "prompts whose commonest answer is right"

    def _credit(self, answers: Graded, k: int) -> float:
        votes = Counter(vote for vote in answers.votes[:k] if vote is not None)
        return bool(votes) and answers.right[answers.votes.index(votes.most_common(1)[0][0])]


class Match(Majority):
    """Whether the first output's answer is right."""

    meaning = "right answers"

    def __init__(self, extract: Extract = last_number) -> None:
        super().__init__(extract=extract, k=1)


class PassAtK(_Answers):
    """The chance that k outputs, drawn from the prompt's n, hold a right answer (Chen et al. 2021, equation 1)."""

    meaning = "the chance of a right answer among k outputs"

    def _credit(self, answers: Graded, k: int) -> float:
        return pass_at(k, answers.right)


def pass_at(k: int, right: Sequence[bool]) -> float:
    return 1 - math.comb(len(right) - sum(right), k) / math.comb(len(right), k)
