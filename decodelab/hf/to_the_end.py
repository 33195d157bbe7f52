"""HF's greedy and sampling loop for a batch in lockstep, in which no row leaves before the last has finished."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from decodelab.decoding.sampling import Sampling
from decodelab.engine.inputs.bounds import Bounds
from decodelab.engine.protocol.branches import Branches
from decodelab.engine.protocol.rows import Rows
from decodelab.engine.protocol.strategy import Strategy


@dataclass(frozen=True)
class ToTheEnd(Strategy):
    """A finished row goes on with `pad`, or without one as if it had not finished. Python sees it all the same."""

    sampling: Sampling | None  # with n=1
    pad: int | None

    @property
    def capturable(self) -> bool:
        return self.sampling is None or self.sampling.capturable

    def split_settings(self) -> tuple[Self, Mapping[str, float]]:
        if self.sampling is None:
            return self, {}
        sampling, settings = self.sampling.split_settings()
        return replace(self, sampling=sampling), settings

    def bounds(self, max_new_tokens: int) -> Bounds:
        return Bounds(rows=1, lanes=True)

    def request_state(self) -> Mapping[str, Tensor]:
        return {"running": torch.ones(1, dtype=torch.bool)}

    def step_batch(self, rows: Rows) -> Branches:
        parent, running = torch.zeros_like(rows.length), rows.request_state["running"] & rows.live
        token, found = (
            rows.argmax() if self.sampling is None else self.sampling.choose(rows, parent, rows.seed[:, None])
        )
        if self.pad is not None:
            token = token.where(running, self.pad)
        score = rows.score.where(found | ~running, -math.inf)
        running = running & found & ~rows.ends(parent, token)
        return Branches(parent, token, score, (~running.any()).expand_as(running), request_state={"running": running})
