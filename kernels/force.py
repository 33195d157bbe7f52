"""Forced tokens, in torch."""

import math

from torch import Tensor


def force(scores: Tensor, tokens: Tensor) -> None:
    """In each row of `scores` [rows, vocab] whose entry in `tokens` is not -1, score that 0 and ban all others."""
    (rows,) = (tokens >= 0).nonzero(as_tuple=True)
    scores[rows] = -math.inf
    scores[rows, tokens[rows]] = 0.0
