"""Exact search for the likeliest output, to count a beam's search errors as Stahlberg and Byrne (2019) do."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from decodelab.engine.base import checks
from decodelab.engine.base.constants import KEEP
from decodelab.engine.inputs.bounds import Bounds
from decodelab.engine.protocol.branches import Branches
from decodelab.engine.protocol.rows import Rows
from decodelab.engine.protocol.strategy import Strategy


@dataclass(frozen=True)
class BestFirst(Strategy):
    """Expand the likeliest open prefixes, `rows_per_step` at a time, and park the rest. A total only falls as tokens
    are added, so a prefix that does not beat the best complete output is closed; with none open, that output is best.

    A step's first row goes on greedily for as long as it stays open, so there is an output when `max_nodes` rows have
    been scored. Its extras are `proved`, and `bound`, a total that no output exceeds.
    """

    max_nodes: int = 512
    rows_per_step: int = 8

    def __post_init__(self) -> None:
        checks.integer("max_nodes", self.max_nodes, 1)
        checks.integer("rows_per_step", self.rows_per_step, 1)

    def bounds(self, max_new_tokens: int) -> Bounds:
        if self.max_nodes < max_new_tokens:
            raise ValueError(f"max_nodes ({self.max_nodes}) must be at least max_new_tokens ({max_new_tokens})")
        return Bounds(rows=self._width(max_new_tokens), parked=self.max_nodes, nodes=self.max_nodes)

    def request_state(self) -> Mapping[str, Tensor]:
        return {"nodes": torch.tensor(0)}

    def step(self, rows: Rows) -> Branches:
        total, parent, token = self._frontier(rows)
        complete = rows.ends(parent, token)
        found, best = total.where(complete, -math.inf).max(0, keepdim=True)
        (queue,) = (total > found).nonzero(as_tuple=True)
        nodes = rows.request_state["nodes"] + rows.live.sum()
        left = self.max_nodes - int(nodes)

        if not len(queue) or not left:
            bound = total.amax(0, keepdim=True)
            extras = {"proved": bound <= found, "bound": bound}
            return Branches(parent[best], token[best], found, complete[best], extras=extras)

        # The greedy child leads. The budget ends before the last of max_nodes is taken up, so that bounds the dropped.
        queue = queue[total[queue].where(queue > 0, math.inf).argsort(descending=True, stable=True)]
        width = min(self._width(int(rows.max_new_tokens)), left, len(queue))
        kept = torch.cat([queue[: self.max_nodes], best[found > -math.inf]])
        parked = torch.arange(len(kept), device=kept.device) >= width
        state = {"nodes": nodes}
        return Branches(
            parent[kept], token[kept], total[kept], torch.zeros_like(parked), parked=parked, request_state=state
        )

    def _frontier(self, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        """Totals, parents and tokens: the first row's best child, the best other children, and the parked rows."""
        logprobs = rows.process(rows.log_softmax(), inplace=True).clamp(max=0)  # a bonus must not raise a total
        gain, child = logprobs[0].max(0, keepdim=True)
        logprobs[0, child] = -math.inf
        greedy = rows.score[:1] + gain, torch.zeros_like(child), child
        (row,) = rows.parked.nonzero(as_tuple=True)
        parked = rows.score[row], row, torch.full_like(row, KEEP)
        total, parent, token = map(torch.cat, zip(greedy, rows.best(logprobs, self.max_nodes), parked, strict=True))
        return total, parent, token

    def _width(self, max_new_tokens: int) -> int:
        """No more than leaves the first greedy path the steps to end."""
        return min(self.rows_per_step, self.max_nodes // max_new_tokens)
