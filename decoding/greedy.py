"""Greedy decoding."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from decodelab.engine.inputs.bounds import Bounds
from decodelab.engine.protocol.branches import Branches
from decodelab.engine.protocol.rows import Rows
from decodelab.engine.protocol.strategy import Strategy


@dataclass(frozen=True)
class Greedy(Strategy):
    """The likeliest token at every step. The score is the output's log-probability."""

    capturable = True

    def bounds(self, max_new_tokens: int) -> Bounds:
        return Bounds(rows=1, lanes=True)

    def step_batch(self, rows: Rows) -> Branches:
        return self.follow(rows)

    def follow(self, rows: Rows, scores: Tensor | None = None) -> Branches:
        """A step by `scores` [requests, 1, vocab], which stand for the processed logits."""
        parent = torch.zeros_like(rows.length)  # [requests, 1]
        token, found = self.choose(rows, parent, rows.seed[:, None], scores)
        score = (rows.score + rows.logprob(parent, token)).where(found, -math.inf)
        return Branches(parent, token, score, finished=rows.ends(parent, token))

    def choose(self, rows: Rows, parent: Tensor, seed: Tensor, scores: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """A token after each `parent`, and whether there was any. The `seed` is there as in `Sampling.choose`."""
        token, found = rows.argmax(scores)
        return token.gather(-1, parent), found.gather(-1, parent)
