"""The shrinking beam of vLLM up to release 0.1.4."""

import math
from dataclasses import dataclass

import torch

from decodelab.decoding.arguments import check_widths
from decodelab.engine.inputs.bounds import Bounds
from decodelab.engine.protocol.branches import Branches
from decodelab.engine.protocol.rows import Rows
from decodelab.engine.protocol.strategy import Strategy


@dataclass(frozen=True)
class BeamLegacy(Strategy):
    """With m beams alive, keep the best m of their extensions.

    A beam that ends is frozen and its place is not refilled, so the search narrows until none is alive. Results are
    ranked by total log-probability, with no length penalty.
    """

    num_beams: int = 4
    num_return_sequences: int = 1

    capturable = True

    def __post_init__(self) -> None:
        check_widths(self.num_beams, self.num_return_sequences)

    def bounds(self, max_new_tokens: int) -> Bounds:
        return Bounds(rows=self.num_beams, outputs=self.num_return_sequences, shrinks=True)

    def step_batch(self, rows: Rows) -> Branches:
        total, parent, token = rows.best(None, self.num_beams)
        alive = self.num_beams - rows.finished[:, None]
        total = total.masked_fill(torch.arange(self.num_beams, device=total.device) >= alive, -math.inf)
        return Branches(parent, token, total, finished=rows.ends(parent, token))
