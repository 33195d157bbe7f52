"""The repetition, frequency and presence penalties, in torch."""

import torch
from torch import Tensor

from decodelab.kernels.history import History


def penalise(scores: Tensor, history: History, penalties: Tensor, with_prompt: bool) -> None:
    """Change `scores` [rows, vocab] once for each distinct token that a row has generated, or `with_prompt` has seen.

    `penalties` [requests, 3] are r, f and p: a negative score is multiplied by r and any other divided by it, and
    then f * count + p is taken off. A request with (1, 0, 0) needs no prompt in the token buffer.
    """
    rows = torch.arange(len(scores), device=scores.device)[:, None]
    total = history.total
    first = torch.zeros_like(total) if with_prompt else total - history.length
    tokens = history.at(rows, first[:, None] + torch.arange(int((total - first).max()), device=scores.device))
    active = (history.request >= 0) & (penalties != penalties.new_tensor([1, 0, 0])).any(1)[history.request]
    seen = (tokens >= 0) & active[:, None]
    places, count = (rows * scores.shape[1] + tokens)[seen].unique(return_counts=True)
    row, token = places // scores.shape[1], places % scores.shape[1]
    r, f, p = penalties[history.request[row]].float().unbind(1)
    x = scores[row, token].float()
    scores[row, token] = (torch.where(x < 0, x * r, x / r) - f * count - p).to(scores.dtype)
