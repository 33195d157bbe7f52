"""How much a prompt's outputs repeat each other, or an output itself. Words are what spaces part, or the
characters of a script without spaces.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from decodelab.engine.base import checks
from decodelab.experiments.metrics.metric import Item, Metric
from decodelab.experiments.metrics.words import spaced


def _distinct_share(texts: Iterable[str], n: int) -> float | None:
    split = (spaced(text).split() for text in texts)
    ngrams = [tuple(words[at : at + n]) for words in split for at in range(len(words) - n + 1)]
    return len(set(ngrams)) / len(ngrams) if ngrams else None


@dataclass(frozen=True)
class Distinct(Metric):
    """The share of distinct n-grams among all of a prompt's outputs (Li et al. 2016)."""

    n: int = 2

    unit = "%"
    meaning = "distinct n-grams among a prompt's outputs"
    definition = 2

    def __post_init__(self) -> None:
        checks.integer("n", self.n, 1)

    def statistics(self, item: Item) -> float | None:
        return _distinct_share(item.texts, self.n)


@dataclass(frozen=True)
class Repetition(Metric):
    """The share of the first output's n-grams that repeat an earlier one: seq-rep-n (Welleck et al. 2020)."""

    n: int = 4

    kind = "other"
    unit = "%"
    meaning = "an output's n-grams that repeat an earlier one"
    definition = 2

    def __post_init__(self) -> None:
        checks.integer("n", self.n, 1)

    def statistics(self, item: Item) -> float:
        return 1 - (_distinct_share([item.text], self.n) or 1)


class SelfBleu(Metric):
    """The mean sentence BLEU of each output against the prompt's others (Zhu et al. 2018). Both the score and its
    cost, which is quadratic, grow with their number, so only the first `samples` count.
    """

    meaning = "how alike a prompt's outputs are, from 0 to 100"
    definition = 2

    def __init__(self, samples: int = 8) -> None:
        from sacrebleu.metrics import BLEU

        self._samples = checks.integer("samples", samples, 2)
        self._bleu = BLEU(effective_order=True)

    def statistics(self, item: Item) -> float | None:
        texts = [spaced(text) for text in item.texts[: self._samples]]
        if len(texts) < 2:
            return None
        return fmean(
            self._bleu.sentence_score(text, texts[:at] + texts[at + 1 :]).score for at, text in enumerate(texts)
        )
