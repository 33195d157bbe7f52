"""Rows of scores on their way to and from the caller's Python, in torch."""

import math

import torch
from torch import Tensor

CERTAIN = 1e4
"""Stands for +inf, from which nothing could be drawn. Some processors force a token with it, and drafts overflow."""


def move_rows(source: Tensor, lines: Tensor, target: Tensor, places: Tensor) -> Tensor:
    """Copy the `lines` [n] of `source` to the `places` [n] of `target`, both [..., vocab], with CERTAIN for +inf.

    The line -1 holds zeros, and the place -1 is nowhere. Returns whether each row that was written holds NaN.
    """
    rows = source.index_select(0, lines.clamp(min=0)).nan_to_num_(math.nan, CERTAIN, -math.inf)
    rows[lines < 0] = 0
    (written,) = (places >= 0).nonzero(as_tuple=True)
    target.index_copy_(0, places[written], (rows if len(written) == len(rows) else rows[written]).to(target.dtype))
    return rows.amax(1).isnan() & (places >= 0)


def keep_allowed(scores: Tensor, masks: Tensor, lines: Tensor) -> None:
    """In each row of `scores` [rows, vocab], ban the tokens that lack their bit in its line of `masks` [n, words].

    Token t has the bit t % 32 of the word t // 32, in int32. Tokens past the last word are banned.
    """
    shifts = torch.arange(8, dtype=torch.uint8, device=masks.device)
    banned = ((masks[lines].view(torch.uint8)[..., None] >> shifts) & 1).flatten(1)[:, : scores.shape[1]] == 0
    scores[:, : banned.shape[1]].masked_fill_(banned, -math.inf)
    scores[:, banned.shape[1] :] = -math.inf
