"""Speculative sampling: proposals from a draft's distribution q, kept or replaced so that the result has p.

Leviathan et al. (2023) and Chen et al. (2023), with siblings drawn without replacement as in Sequoia (Chen et al.,
2024). Each use of randomness has a purpose of its own; one shared stream would bias the result.
"""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from decodelab.decoding.drafters import NO_TOKEN
from decodelab.engine.base.constants import KEEP
from decodelab.engine.protocol.rows import Rows

_DRAFT, _ACCEPT, _RESIDUAL = 1, 2, 3


def propose(nodes: Rows, scores: Tensor, count: int, seed: Tensor, lane: Tensor) -> Tensor:
    """[requests, nodes, count]: different tokens, drawn one after another from the softmax of `scores`."""
    parent = torch.arange(nodes.width, device=scores.device).expand(len(scores), -1)
    tokens: list[Tensor] = []
    for sibling in range(count):
        if tokens:
            scores = scores.scatter(2, tokens[-1].clamp(min=0)[..., None], -torch.inf)
        token, found = nodes.draw(parent, scores, seed=seed, lane=lane + sibling, purpose=_DRAFT)
        tokens.append(token.where(found, NO_TOKEN))
    return torch.stack(tokens, 2)


def accepts(uniform: Tensor, p: Tensor, q: Tensor) -> Tensor:
    """Whether a proposal is accepted, which happens with the probability min(1, p / q)."""
    return uniform * q < p


class Verification(NamedTuple):
    """Rejection sampling over a draft's tree, against the model's distribution p.

    A node's children are tried in turn, each against the residual: what those before it left of p.
    The draft is kept as scores: a later child's probability may underflow until the earlier ones are taken out.
    """

    rows: Rows
    p: Tensor  # [requests, rows, vocab]
    scores: Tensor  # [requests, nodes above the leaves, vocab]: what their children were drawn from
    children: Tensor  # [requests, nodes, siblings]
    row: Tensor  # [requests, nodes], as are the seed and the lane
    seed: Tensor
    lane: Tensor

    def kept(self, branching: int) -> Tensor:
        """[requests, nodes]: the first child that is accepted, or NO_TOKEN.

        Only the first `branching` nodes have more than one child.
        """
        requests, nodes, siblings = self.children.shape
        inner = self.scores.shape[1]  # the nodes above the leaves
        child = self.children.clamp(min=0)
        p = self.p[self._request[..., None], self.row[..., None], child]
        q = pad(self.scores.softmax(2).gather(2, child[:, :inner]), (0, 0, 0, nodes - inner))
        if siblings > 1:
            forks = torch.arange(branching, device=child.device).expand(requests, -1)
            for sibling, (residual, scores) in zip(range(1, siblings), self._residuals(forks), strict=False):
                at = slice(None), slice(branching), slice(sibling, sibling + 1)
                sibling_p = residual.gather(2, child[at])
                sibling_q = scores.softmax(2).gather(2, child[at])
                p[at] = sibling_p
                q[at] = sibling_q

        kept = torch.full_like(self.row, NO_TOKEN)
        for sibling, token in enumerate(self.children.unbind(2)):
            uniform = self.rows.uniform(self.row, seed=self.seed, lane=self.lane + sibling, purpose=_ACCEPT)
            kept = token.where((kept == NO_TOKEN) & accepts(uniform, p[..., sibling], q[..., sibling]), kept)
        return kept

    def replacement(self, node: Tensor) -> Tensor:
        """For each `node` [requests, n]: a draw from what remains of p once all its children are rejected."""
        residual, _ = deque(self._residuals(node), maxlen=1).pop()  # only the last is held
        row, seed, lane = (values.gather(1, node) for values in (self.row, self.seed, self.lane))
        chosen = self.rows.extend(row, torch.full_like(row, KEEP), row >= 0)
        place = torch.arange(row.shape[1], device=row.device).expand_as(row)
        token, found = chosen.draw(place, residual.log_(), seed=seed, lane=lane, purpose=_RESIDUAL)
        return token.where(found, NO_TOKEN)

    def _residuals(self, node: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """p and the draft's scores [requests, n, vocab] at `node` [requests, n], after each child's rejection."""
        p = _select_rows(self.p, self.row.gather(1, node))
        scores = _select_rows(self.scores, node)
        for token in self.children[self._request, node].split(1, 2):
            residual = (p - scores.softmax(2)).clamp_(min=0)
            mass = residual.sum(2, keepdim=True)
            # With no mass, p is q but for rounding. A q of NaN rejects its child outright. Either way p stays.
            p = residual.div_(mass).where((token != NO_TOKEN) & (mass > 0), p)
            yield p, scores.scatter_(2, token.clamp(min=0), -torch.inf)

    @property
    def _request(self) -> Tensor:
        """[requests, 1]: each request's index."""
        return torch.arange(len(self.row), device=self.row.device)[:, None]


def _select_rows(values: Tensor, index: Tensor) -> Tensor:
    """A copy of `values` [requests, rows, vocab] at `index` [requests, n], which is clamped to the last row."""
    requests, rows, vocab = values.shape
    first_row = torch.arange(0, requests * rows, rows, device=index.device)[:, None]
    flat_values = values.flatten(0, 1)
    flat_index = (first_row + index.clamp(max=rows - 1)).flatten()
    return flat_values.index_select(0, flat_index).view(requests, -1, vocab)
