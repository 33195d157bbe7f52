"""The metrics that a config names by `_target_`. Those in `__all__` are public; see docs/reference/metrics.md."""

from decodelab.experiments.metrics.answers import Majority, Match, PassAtK
from decodelab.experiments.metrics.cost import Acceptance, Flops, RowsComputed, Seconds, TokensForwarded, TokensPerPass
from decodelab.experiments.metrics.diversity import Distinct, Repetition, SelfBleu
from decodelab.experiments.metrics.extractors import last_number, normalised, pattern
from decodelab.experiments.metrics.maths import math_answer
from decodelab.experiments.metrics.metric import Item, Metric
from decodelab.experiments.metrics.outputs import CutOff, Empty, Length, LogProb
from decodelab.experiments.metrics.overlap import Bleu, ChrF, Rouge, Wer
from decodelab.experiments.metrics.searches import Coverage, NBestChrF, SearchErrors

__all__ = [
    "Acceptance",
    "Bleu",
    "ChrF",
    "Coverage",
    "CutOff",
    "Distinct",
    "Empty",
    "Flops",
    "Item",
    "Length",
    "LogProb",
    "Majority",
    "Match",
    "Metric",
    "NBestChrF",
    "PassAtK",
    "Repetition",
    "Rouge",
    "RowsComputed",
    "SearchErrors",
    "Seconds",
    "SelfBleu",
    "TokensForwarded",
    "TokensPerPass",
    "Wer",
    "last_number",
    "math_answer",
    "normalised",
    "pattern",
]
