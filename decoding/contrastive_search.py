"""Contrastive search (Su et al., 2022)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from decodelab.engine.base import checks
from decodelab.engine.base.constants import KEEP
from decodelab.engine.inputs.bounds import Bounds
from decodelab.engine.inputs.request import Request
from decodelab.engine.protocol.branches import Branches
from decodelab.engine.protocol.rows import Rows
from decodelab.engine.protocol.strategy import Strategy


@dataclass(frozen=True)
class ContrastiveSearch(Strategy):
    """Of the `top_k` likeliest tokens, take the one with the best (1 - a) * probability - a * degeneration penalty.

    Here a is `penalty_alpha`, and the penalty is the largest cosine between the token's last hidden state and an
    earlier token's. That state takes a pass of the model, so the rows are the candidates: a step picks one of them, and
    makes the next ones from its logits. The score is the output's log-probability.
    """

    top_k: int = 4
    penalty_alpha: float = 0.6

    def __post_init__(self) -> None:
        checks.integer("top_k", self.top_k, 1)
        checks.within("penalty_alpha", self.penalty_alpha, 0, 1)

    def bounds(self, max_new_tokens: int) -> Bounds:
        return Bounds(rows=self.top_k, nodes=max_new_tokens + self.top_k, reads_hidden=True)

    def row_state(self) -> Mapping[str, Tensor]:
        return {"probability": torch.tensor(1.0)}

    def prepare_request(self, request: Request, tokenizer: Any) -> list[Tensor]:
        """The context's hidden states, of length 1, in pieces [tokens, hidden]."""
        return []

    def step(self, rows: Rows) -> Branches:
        hidden, context = normalize(rows.hidden(-1), dim=-1), rows.memory
        if context:
            penalty = (hidden @ torch.cat(context).T).amax(1)
            value = (1 - self.penalty_alpha) * rows.row_state["probability"] - self.penalty_alpha * penalty
            chosen = value.argmax()[None]
        else:  # the one row is the prompt's last token
            context.append(normalize(rows.prompt_hidden(-1), dim=-1))
            chosen = torch.zeros_like(rows.length)
        context.append(hidden[chosen])

        keep = torch.full_like(chosen, KEEP)
        if ends := rows.ends(chosen, keep):
            return Branches(chosen, keep, rows.score[chosen], finished=ends)

        scores = rows.process(rows.logits, inplace=True)[chosen][0]
        best, token = scores.topk(min(self.top_k, rows.vocab))
        parent = chosen.expand_as(token)
        score = (rows.score[parent] + rows.logprob(parent, token)).masked_fill(best.isneginf(), -math.inf)
        probability = (best - scores.logsumexp(0)).exp()
        return Branches(parent, token, score, ends.expand_as(token), row_state={"probability": probability})
