"""Questions with one right answer."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from decodelab.engine.base import checks
from decodelab.experiments.metrics.extractors import last_number
from decodelab.experiments.metrics.metric import Item, Metric


@dataclass(frozen=True, kw_only=True)
class _Answers(Metric):
    extract: Callable[[str], Hashable | None] = last_number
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
        right = {self.extract(reference) for reference in item.references} - {None}
        if not right or 0 < len(item.outputs) < (self.k or 0):
            return None
        answers = [self.extract(text) for text in item.texts]
        return self._credit(answers, right, self.k or len(answers)) if answers else 0

    @abstractmethod
    def _credit(self, answers: Sequence[Hashable | None], right: set[Hashable | None], k: int) -> float: ...


class Majority(_Answers):
    """Whether the commonest answer of the first k is right (Wang et al. 2023). A tie goes to the earliest."""

    meaning = "prompts whose commonest answer is right"

    def _credit(self, answers: Sequence[Hashable | None], right: set[Hashable | None], k: int) -> float:
        votes = Counter(answer for answer in answers[:k] if answer is not None)
        return bool(votes) and votes.most_common(1)[0][0] in right


class Match(Majority):
    """Whether the first output's answer is right."""

    meaning = "right answers"

    def __init__(self, extract: Callable[[str], Hashable | None] = last_number) -> None:
        super().__init__(extract=extract, k=1)


class PassAtK(_Answers):
    """The chance that k outputs, drawn from the prompt's n, hold a right answer (Chen et al. 2021, equation 1)."""

    meaning = "the chance of a right answer among k outputs"

    def _credit(self, answers: Sequence[Hashable | None], right: set[Hashable | None], k: int) -> float:
        wrong = sum(answer not in right for answer in answers)
        return 1 - math.comb(wrong, k) / math.comb(len(answers), k)
