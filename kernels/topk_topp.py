"""Where top-k, top-p and min-p cut a row of scores, in torch. This version sorts; the Triton one does not."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

LEAST_TEMPERATURE = 1e-30  # keeps the scores from overflowing; far above it, the largest already wins


class Warp(NamedTuple):
    """HF's warpers, which act in this order. Any of the first four may be a tensor with a number for each request.

    The rows that a kernel gets then belong to those requests in turn, equally many to each.
    """

    temperature: float | Tensor = 1.0
    top_k: int | Tensor = 0  # 0 is off
    top_p: float | Tensor = 1.0
    min_p: float | Tensor = 0.0
    keep: int = 1  # tokens that stay whatever the rules say

    @property
    def cuts(self) -> dict[str, float | Tensor]:
        """The cuts that some request may use, by name."""
        used = {
            "top_k": isinstance(self.top_k, Tensor) or self.top_k > 0,
            "top_p": isinstance(self.top_p, Tensor) or self.top_p < 1,
            "min_p": isinstance(self.min_p, Tensor) or self.min_p > 0,
        }
        return {name: getattr(self, name) for name in used if used[name]}

    @property
    def divisor(self) -> Any:
        """The temperature, as a number or a tensor, but at least `LEAST_TEMPERATURE`."""
        if isinstance(self.temperature, Tensor):
            return self.temperature.double().clamp(min=LEAST_TEMPERATURE)
        return max(self.temperature, LEAST_TEMPERATURE)

    def check(self, requests: torch.Size, device: torch.device) -> None:
        for name, value in zip(self._fields, self, strict=True):
            if isinstance(value, Tensor) and (value.shape != requests or value.device != device):
                raise ValueError(f"Warp.{name} must be a number, or a tensor of the shape {list(requests)} on {device}")

    def tempered(self, scores: Tensor) -> Tensor:
        """`scores` [requests, rows, vocab] or [rows, vocab] over the temperature, as a new tensor."""
        divisor = self.divisor
        if isinstance(divisor, Tensor):  # a CPU can look at no cost, and a GPU would have to wait
            divisor, safe = divisor[..., None, None], divisor.is_cpu and bool((divisor >= 1).all())
        else:
            safe = divisor >= 1
        divide, by = division(divisor)
        if safe:
            return divide(scores, by)
        # A row that would overflow is lowered by its peak, which keeps its softmax.
        peak = scores.amax(-1, keepdim=True).nan_to_num(0, 0, 0)
        lowered = scores - peak * divide(peak, by).isposinf()
        return divide(lowered, by, out=lowered)


def division(divisor: float | Tensor) -> tuple[Callable[..., Tensor], float | Tensor]:
    """An operation and its second operand that divide scores by `divisor`, which is a number or in float64.

    A tensor rounds just as a number does, for which a GPU multiplies by the reciprocal.
    """
    if not isinstance(divisor, Tensor):
        return torch.div, divisor
    return (torch.div, divisor.float()) if divisor.is_cpu else (torch.mul, divisor.reciprocal().float())


def request_of(rows: Tensor, *numbers: float | Tensor) -> Tensor:
    """[n]: the request of each of `rows` [n]. All have the same unless one of the `numbers` is a tensor."""
    return torch.arange(len(rows), device=rows.device) // rows_per_request(rows, *numbers)


def rows_per_request(rows: Tensor, *numbers: float | Tensor) -> int:
    requests = next((number.numel() for number in numbers if isinstance(number, Tensor)), 1)
    return max(1, len(rows) // requests)


def column(number: float | Tensor, request: Tensor) -> Tensor:
    """[n, 1], in float64: the `number` of each `request` [n]."""
    if isinstance(number, Tensor):
        return number.double().reshape(-1, 1)[request]
    return torch.full((len(request), 1), float(number), dtype=torch.float64, device=request.device)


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
    # Samples share their first row, and unused places repeat one. Requests that share a row may cut it differently.
    distinct, again = (request_of(rows, *warp) * len(scores) + rows).unique(return_inverse=True)
    request, rows = distinct // len(scores), distinct % len(scores)
    x, vocab = scores[rows].float(), scores.shape[1]
    cuts = {name: column(number, request) for name, number in warp.cuts.items()}
    peak = x.amax(1)
    floor, last = torch.full_like(peak, -math.inf), torch.full_like(rows, vocab)
    if (top_k := cuts.get("top_k")) is not None and len(x):
        k = top_k.clamp(min=max(1, warp.keep)).clamp(max=vocab).where(top_k > 0, 1).long()
        floor = x.topk(int(k.max())).values.gather(1, k - 1)[:, 0].where(top_k[:, 0] > 0, floor)
    if (top_p := cuts.get("top_p")) is not None:
        ranked, (divide, by) = _descending(x), division(column(warp.divisor, request))
        mass = (divide(ranked - peak[:, None], by).double().exp() * (ranked >= floor[:, None])).cumsum(1)
        place = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True).clamp(max=vocab - 1)
        score, token = _at_rank(x, ranked, place)
        used = top_p[:, 0] < 1
        floor, last = score.where(used, floor), token.where(used, last)
    if (min_p := cuts.get("min_p")) is not None:
        gap = (column(warp.divisor, request) * min_p.log()).float()
        least = (peak + gap[:, 0]).where(min_p[:, 0] > 0, -math.inf)
        floor, last = floor.maximum(least), last.masked_fill(least > floor, vocab)
    if warp.keep > 1 and cuts:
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
