"""The steps that the engine takes for a strategy, to append the tokens that it gave in `Branches.then`."""

import math

import torch

from decodelab.engine.base.constants import KEEP
from decodelab.engine.protocol.branches import Branches
from decodelab.engine.protocol.rows import Rows, context_of


def append_forced(rows: Rows) -> Branches:
    """One more token for each row that has any left. The others wait, and all keep their scores and branches."""
    for name in context_of(rows).ahead.companions:
        rows.companion(name)  # it may miss no token
    return Branches.stack([_step(one) for one in rows.unbind()], rows)


def _step(rows: Rows) -> Branches:
    forced_tokens, branch = context_of(rows).spec.forced_tokens, rows.branch.tolist()
    parent, token = [0] * (max(branch) + 1), [KEEP] * (max(branch) + 1)
    then = [forced_tokens.get(place, [])[1:] for place in range(len(token))]
    for row, place in enumerate(branch):
        parent[place], token[place] = row, forced_tokens.get(place, [KEEP])[0]
    parents, tokens = torch.tensor([parent, token], device=rows.score.device)
    score = torch.full_like(parents, -math.inf, dtype=torch.float32).scatter_(0, rows.branch, rows.score)
    finished = rows.ends(parents, tokens) & (tokens != KEEP)
    return Branches(parents, tokens, score, finished, parked=rows.parked[parents], then=then)
