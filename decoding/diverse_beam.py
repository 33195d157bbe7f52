"""Diverse beam search with the Hamming penalty (Vijayakumar et al. 2016)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from decodelab.engine.base import checks
from decodelab.engine.inputs.bounds import Bounds
from decodelab.engine.protocol.branches import Branches
from decodelab.engine.protocol.rows import Rows
from decodelab.engine.protocol.strategy import Strategy

_EVERY_GROUP = -1


@dataclass(frozen=True)
class DiverseBeam(Strategy):
    """The beams form groups, which take each step in turn. A token costs a group `diversity_penalty` for every beam of
    an earlier group that has just taken it. The penalty steers that one choice, and stays out of the totals.

    A beam that ends keeps its place in its group, so each group gives its share of the `num_beams` outputs. They are
    ranked by total log-probability, and have their `group` as an extra.
    """

    num_beams: int = 4
    num_beam_groups: int = 2
    diversity_penalty: float = 1.0

    capturable = True

    def __post_init__(self) -> None:
        if checks.integer("num_beams", self.num_beams, 1) % checks.integer("num_beam_groups", self.num_beam_groups, 1):
            raise ValueError(f"num_beam_groups ({self.num_beam_groups}) must divide num_beams ({self.num_beams})")
        checks.within("diversity_penalty", self.diversity_penalty, 0, 1e30)

    def bounds(self, max_new_tokens: int) -> Bounds:
        return Bounds(rows=self.num_beams, outputs=self.num_beams, shrinks=True)

    def row_state(self) -> Mapping[str, Tensor]:
        return {"group": torch.tensor(_EVERY_GROUP)}

    def request_state(self) -> Mapping[str, Tensor]:
        return {"ended": torch.zeros(self.num_beam_groups, dtype=torch.int64)}

    def step_batch(self, rows: Rows) -> Branches:
        size = self.num_beams // self.num_beam_groups
        # A group's choices and the tokens penalised before it are at most num_beams, so a row's best so many will do.
        each = min(self.num_beams, rows.vocab)
        logprob, token = rows.top(None, each)  # [requests, beams, each]
        total = (rows.score[..., None] + logprob).flatten(1)
        token = token.flatten(1)
        owner = rows.row_state["group"].repeat_interleave(each, 1)
        place = torch.arange(self.num_beams, device=total.device)
        ended = rows.request_state["ended"]

        taken = torch.zeros_like(total)  # how many beams of earlier groups took each candidate's token
        picks, totals = [], []
        for group in range(self.num_beam_groups):
            own = (owner == group) | (owner == _EVERY_GROUP)
            value, pick = (total - self.diversity_penalty * taken).where(own, -math.inf).topk(size)
            kept = (place[:size] < size - ended[:, group, None]) & ~value.isneginf()  # [requests, size]
            same_token = token[..., None] == token.gather(1, pick)[:, None]  # [requests, candidates, size]
            taken += (same_token & kept[:, None]).sum(2)
            picks.append(pick)
            totals.append(total.gather(1, pick).where(kept, -math.inf))

        pick = torch.cat(picks, 1)
        total = torch.cat(totals, 1)
        parent = pick // each
        token = token.gather(1, pick)
        groups = {"group": (place // size).expand_as(pick)}
        finished = rows.ends(parent, token) & ~total.isneginf()
        ended = ended + finished.unflatten(1, (-1, size)).sum(2)
        return Branches(parent, token, total, finished, row_state=groups, request_state={"ended": ended}, extras=groups)
