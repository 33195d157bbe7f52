"""Contrastive search (Su et al., 2022)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from decodelab.decoding.contexts import Context, Contexts
from decodelab.decoding.splitting import Splittable
from decodelab.engine.base import checks
from decodelab.engine.base.constants import KEEP
from decodelab.engine.inputs.bounds import Bounds
from decodelab.engine.inputs.request import Request
from decodelab.engine.protocol.branches import Branches
from decodelab.engine.protocol.host_request import HostRequest
from decodelab.engine.protocol.rows import Rows
from decodelab.engine.protocol.strategy import takes_batches


@dataclass(frozen=True)
class ContrastiveSearch(Splittable):
    """Of the `top_k` likeliest tokens, take the one with the best (1 - a) * probability - a * degeneration penalty.

    Here a is `penalty_alpha`, and the penalty is the largest cosine between the token's last hidden state and an
    earlier token's. That state takes a pass of the model, so the rows are the candidates: a step picks one of them, and
    makes the next ones from its logits. The score is the output's log-probability.
    """

    top_k: int = 4
    penalty_alpha: float = 0.6

    splittable = True

    def __post_init__(self) -> None:
        checks.integer("top_k", self.top_k, 1)
        checks.within("penalty_alpha", self.penalty_alpha, 0, 1)

    @property
    def capturable(self) -> bool:
        return self._suits_a_graph

    def bounds(self, max_new_tokens: int) -> Bounds:
        return Bounds(rows=self.top_k, nodes=max_new_tokens + self.top_k, reads_hidden=True, calls_host=True)

    def row_state(self) -> Mapping[str, Tensor]:
        return {"probability": torch.tensor(1.0)}

    def prepare_request(self, request: Request, tokenizer: Any) -> Context:
        return Context()

    @takes_batches
    def step(self, rows: Rows) -> Branches:
        hidden = normalize(rows.hidden(-1), dim=-1)
        confidence = (1 - self.penalty_alpha) * rows.row_state["probability"]
        chosen = rows.on_host(self._choose, hidden, confidence, rows.live, like=rows.length[..., :1])  # [..., 1]
        ends = rows.ends(chosen, torch.full_like(chosen, KEEP))

        scores = rows.process(rows.logits, inplace=True)
        best, token = (_of_row(values, chosen) for values in rows.top(scores, min(self.top_k, rows.vocab)))
        probability = _of_row(scores, chosen).softmax(-1).gather(-1, token)
        parent, total = chosen.expand_as(token), rows.score.gather(-1, chosen)
        score = (total + rows.logprob(parent, token)).masked_fill(best.isneginf(), -math.inf)

        # A chosen row that ends is the output, and its only branch.
        first = torch.arange(token.shape[-1], device=token.device) == 0
        score = torch.where(ends, total.where(first, -math.inf), score)
        token = token.masked_fill(ends, KEEP)
        return Branches(parent, token, score, ends.expand_as(token), row_state={"probability": probability})

    def _choose(self, requests: list[HostRequest], hidden: Tensor, confidence: Tensor, live: Tensor) -> Tensor:
        """The best row, whose state joins the context. That grows, and so cannot lie in a graph.

        At the start, the one row is the prompt's last token.
        """
        for request in requests:
            if (context := request.memory).states is None:
                context.states = normalize(request.prompt_hidden(-1), dim=-1)
                context.size = len(context.states)
        contexts = Contexts.of([request.memory for request in requests])

        value = confidence - self.penalty_alpha * contexts.largest_cosine(hidden)
        chosen = value.where(live, -math.inf).argmax(-1, keepdim=True)
        contexts.append(_of_row(hidden, chosen))
        return chosen


def _of_row(values: Tensor, row: Tensor) -> Tensor:
    """`values` [..., rows, n] at `row` [..., 1], as [..., n]."""
    return values.gather(-2, row[..., None].expand(*row.shape, values.shape[-1]))[..., 0, :]
