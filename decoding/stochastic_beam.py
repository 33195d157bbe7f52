"""Stochastic beam search (Kool et al. 2019): whole sequences, sampled without replacement by the Gumbel top-k trick."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from decodelab.decoding.arguments import check_sampling
from decodelab.decoding.sampling import Sampling
from decodelab.decoding.splitting import split_seed_of
from decodelab.engine.base import checks
from decodelab.engine.inputs.bounds import Bounds
from decodelab.engine.protocol.branches import Branches
from decodelab.engine.protocol.rows import Rows
from decodelab.engine.protocol.strategy import Strategy


@dataclass(frozen=True)
class StochasticBeam(Strategy):
    """`num_beams` distinct sequences from the distribution that `sampling` draws from, in the order drawn.

    Each sequence has a key, its log-probability φ plus Gumbel noise, and the largest keys are such a sample. A prefix's
    key is the largest among its sequences, so a beam over keys finds them exactly. An output's score is its key, and
    its extra `phi` is φ.
    """

    num_beams: int = 4
    sampling: Sampling = field(default=Sampling(), kw_only=True)

    def __post_init__(self) -> None:
        checks.integer("num_beams", self.num_beams, 1)
        check_sampling(self.sampling)

    @property
    def capturable(self) -> bool:
        return self.sampling.capturable

    def split_seed(self) -> tuple[Self, int | None]:
        return split_seed_of(self, "sampling")

    def bounds(self, max_new_tokens: int) -> Bounds:
        return Bounds(rows=self.num_beams, outputs=self.num_beams)

    def row_state(self) -> Mapping[str, Tensor]:
        return {"phi": torch.tensor(0.0)}

    def request_state(self) -> Mapping[str, Tensor]:
        return {"ended": torch.full((self.num_beams,), -math.inf)}  # the best keys of finished sequences

    def step_batch(self, rows: Rows) -> Branches:
        k, each = self.num_beams, min(self.num_beams, rows.vocab)
        scores = self.sampling.warped(rows, rows.process(rows.logits, inplace=True))
        phi = rows.row_state["phi"][..., None] + scores.log_softmax(-1)  # [requests, k, vocab]
        phi.masked_fill_(scores.isneginf() | ~rows.live[..., None], -math.inf)

        # The shift keeps the order of siblings, so only a row's best need it. The prompt has no key to agree with.
        free, token = (phi + rows.gumbel()).topk(each)  # [requests, k, each]
        key = _with_maximum(free, rows.score[..., None]).where(rows.length[..., None] > 0, free)
        key, pick = key.masked_fill(free.isneginf(), -math.inf).flatten(1).topk(k)
        parent, token = pick // each, token.flatten(1).gather(1, pick)

        # A finished sequence holds its place in the beam until k larger keys are known.
        ended = rows.request_state["ended"]
        key = key.masked_fill(key < torch.cat([ended, key], 1).topk(k).values[:, -1:], -math.inf)
        finished = rows.ends(parent, token)
        ended = torch.cat([ended, key.where(finished, -math.inf)], 1).topk(k).values
        kept = {"phi": phi.flatten(1).gather(1, parent * rows.vocab + token)}
        return Branches(parent, token, key, finished, row_state=kept, request_state={"ended": ended}, extras=kept)


def _with_maximum(keys: Tensor, maximum: Tensor) -> Tensor:
    """Independent Gumbels G [..., n], whose largest is Z, conditioned on having the `maximum` T [..., 1] instead.

    That is -log(exp(-T) - exp(-Z) + exp(-G)), here without leaving log space.
    """
    return -torch.logaddexp(-maximum, (-(keys - keys.amax(-1, keepdim=True)).expm1()).log() - keys)
