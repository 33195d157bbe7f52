"""Where top-k, top-p and min-p cut a row of scores, in torch. This version sorts; the Triton one does not."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Warp(NamedTuple):
    """HF's warpers, which act in this order."""

    temperature: float = 1.0
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    keep: int = 1  # tokens that stay whatever the rules say

    @property
    def cuts(self) -> bool:
        return self.top_k > 0 or self.top_p < 1 or self.min_p > 0

    @property
    def divisor(self) -> float:
        """The temperature, kept from overflowing the scores. Far above this bound, the largest already wins."""
        return max(self.temperature, 1e-30)


class Cut(NamedTuple):
    """Each [n]. A token stays if it scores above `floor`, or exactly that and its id is at most `last`."""

    peak: Tensor
    floor: Tensor
    last: Tensor

    def keeps(self, scores: Tensor) -> Tensor:
        ids, floor = torch.arange(scores.shape[1], device=scores.device), self.floor[:, None]
        return (scores > floor) | ((scores == floor) & (ids <= self.last[:, None]))


def find_cut(scores: Tensor, rows: Tensor, warp: Warp) -> Cut:
    """The cuts of `scores` [any, vocab] at `rows` [n]. Top-k keeps its ties; top-p's go to the lowest ids."""
    rows, again = rows.unique(return_inverse=True)  # samples share their first row, and unused places repeat one
    x, vocab = scores[rows].float(), scores.shape[1]
    peak = x.amax(1)
    floor, last = torch.full_like(peak, -math.inf), torch.full_like(rows, vocab)
    if warp.top_k:
        floor = x.topk(min(vocab, max(warp.top_k, warp.keep))).values[:, -1]
    if warp.top_p < 1:
        ranked = _descending(x)
        mass = (((ranked - peak[:, None]) / warp.divisor).double().exp() * (ranked >= floor[:, None])).cumsum(1)
        place = (mass < warp.top_p * mass[:, -1:]).sum(1, keepdim=True).clamp(max=vocab - 1)
        floor, last = _at_rank(x, ranked, place)
    if warp.min_p:
        least = peak + warp.divisor * math.log(warp.min_p)
        floor, last = floor.maximum(least), last.masked_fill(least > floor, vocab)
    if warp.keep > 1 and warp.cuts:
        safe, enough = _at_rank(x, _descending(x), torch.full_like(rows, min(vocab, warp.keep) - 1)[:, None])
        last = torch.where(safe < floor, enough, torch.where(safe == floor, last.maximum(enough), last))
        floor = floor.minimum(safe)
    return Cut(peak[again], floor[again], last[again])


def _descending(x: Tensor) -> Tensor:
    """On a CPU by numpy, whose sort is vectorised and carries no indices."""
    return (torch.from_numpy(np.sort(x.detach().numpy())) if x.is_cpu else x.sort().values).flip(1)


def _at_rank(x: Tensor, ranked: Tensor, rank: Tensor) -> tuple[Tensor, Tensor]:
    """The score and the id [n] that a stable sort of `x`, into `ranked`, puts at `rank` [n, 1]."""
    score = ranked.gather(1, rank)
    tie = rank - (x > score).sum(1, keepdim=True)
    return score[:, 0], torch.searchsorted((x == score).cumsum(1), tie + 1)[:, 0]
