"""The ban on repeated n-grams, in torch."""

import math

import torch
from torch import Tensor

from decodelab.kernels.history import History


def ban_ngrams(scores: Tensor, history: History, sizes: Tensor) -> None:
    """In `scores` [rows, vocab], ban each token that would repeat an n-gram. `sizes` [requests] is n, or 0 for off."""
    n, total = sizes[history.request] * (history.request >= 0), history.total
    starts = torch.arange(int(total.max()), device=scores.device)
    row, start = ((n[:, None] > 0) & (starts + n[:, None] <= total[:, None])).nonzero(as_tuple=True)
    for i in range(int(n.minimum(total).max()) - 1):
        same = (i >= n[row] - 1) | (history.at(row, start + i) == history.at(row, total[row] - n[row] + 1 + i))
        row, start = row[same], start[same]
    scores[row, history.at(row, start + n[row] - 1)] = -math.inf
