"""A mixture of experts for the rows of a step, in torch: choosing each row's experts, and running them."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from decodelab.kernels.gate import Activation, gated

MOST_ROWS = 128  # of `run_experts`. More are better sorted by expert, for a library's grouped matmul


class Experts(NamedTuple):
    """Gated MLPs without biases. The tensors are contiguous."""

    gate_up: Tensor  # [experts, 2 * inner, hidden], the gate's outputs first
    down: Tensor  # [experts, hidden, inner]
    activation: Activation


def route(logits: Tensor, choices: int, normalise: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The weights, in `dtype`, and the indices [rows, choices] of the likeliest experts by `logits` [rows, experts].

    The weights are probabilities. With `normalise`, each row's are scaled to a sum of one.
    """
    weights, chosen = logits.softmax(-1, dtype=torch.float32).topk(choices)
    return (weights / weights.sum(-1, keepdim=True) if normalise else weights).to(dtype), chosen


def run_experts(x: Tensor, chosen: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    """For each row of `x` [rows, hidden], the sum of its `chosen` experts' results, with `weights` [rows, choices].

    Each chosen expert is read once, and no other is read.
    """
    ids, order = chosen.flatten().sort(stable=True)
    used, counts = (part.tolist() for part in ids.unique_consecutive(return_counts=True))
    results = []
    for expert, rows in zip(used, x[order // chosen.shape[1]].split(counts), strict=True):
        gate, up = linear(rows, experts.gate_up[expert]).chunk(2, -1)
        results.append(linear(gated(gate, up, experts.activation), experts.down[expert]))
    by_choice = torch.cat(results)[order.argsort()].unflatten(0, chosen.shape)
    return (by_choice * weights[:, :, None]).sum(1).to(x.dtype)
