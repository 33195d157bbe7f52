"""What the strategies that contrast two distributions have in common."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from decodelab.decoding.arguments import check_base
from decodelab.decoding.greedy import Greedy
from decodelab.decoding.sampling import Sampling
from decodelab.decoding.wrapper import Wrapper
from decodelab.engine.protocol.branches import Branches
from decodelab.engine.protocol.rows import Rows

_IMPOSSIBLE = -1e30  # stands for log 0 below a ratio, where infinity would make NaN
_HONOURED = "follow", "choose", "warped", "bounds", "row_state", "request_state", "prepare_request"  # of the base


@dataclass(frozen=True)
class Contrast(Wrapper):
    """`base` chooses by `scores` in place of the processed logits. An output's score is its log-probability."""

    base: Greedy | Sampling = field(default_factory=Greedy, kw_only=True)

    splittable = True

    def __post_init__(self) -> None:
        check_base(self.base, _HONOURED)

    def step_batch(self, rows: Rows) -> Branches:
        return self.base.follow(rows, self.scores(rows))

    def scores(self, rows: Rows) -> Tensor:
        """[requests, scored, vocab], after the request's processors."""
        raise NotImplementedError


def log_ratio(strong: Tensor, weak: Tensor) -> Tensor:
    """Of two tensors of log-probabilities."""
    return strong - weak.clamp(min=_IMPOSSIBLE)


def plausible_contrast(rows: Rows, strong: Tensor, weak: Tensor, alpha: float) -> Tensor:
    """The processed log-ratio, for the tokens that `strong` finds at least `alpha` times as likely as its best.

    That is its best among the tokens that the processors allow, so that a ban on a sure token leaves others.
    """
    scores = rows.process(log_ratio(strong, weak), inplace=True)
    best = strong.masked_fill(scores.isneginf(), -math.inf).amax(-1, keepdim=True)
    scores.masked_fill_((strong - best).exp() < alpha, -math.inf)
    return rows.show(scores)
