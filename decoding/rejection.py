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
    parent, tokens = torch.arange(nodes.width, device=scores.device).expand(len(scores), -1), list[Tensor]()
    for sibling in range(count):
        if tokens:
            scores = scores.scatter(2, tokens[-1].clamp(min=0)[..., None], -torch.inf)
        token, found = nodes.draw(parent, scores, seed=seed, lane=lane + sibling, purpose=_DRAFT)
        tokens.append(token.where(found, NO_TOKEN))
    return torch.stack(tokens, 2)


def accepts(uniform: Tensor, p: Tensor, q: Tensor) -> Tensor:
    """With the probability min(1, p / q)."""
    return uniform * q < p


class Verification(NamedTuple):
    """A draft before the model. A node's children are tried in turn, each against what those before it left of p.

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
        """[requests, nodes]: the first child that is accepted, or NO_TOKEN. Only so many first nodes have several."""
        (requests, nodes, siblings), inner = self.children.shape, self.scores.shape[1]
        place = self.children.clamp(min=0)
        p = self.p[self._request[..., None], self.row[..., None], place]
        q = pad(self.scores.softmax(2).gather(2, place[:, :inner]), (0, 0, 0, nodes - inner))
        if siblings > 1:
            remains = self._remains(torch.arange(branching, device=place.device).expand(requests, -1))
            for sibling, (rest, scores) in zip(range(1, siblings), remains, strict=False):
                at = slice(None), slice(branching), slice(sibling, sibling + 1)
                p[at], q[at] = rest.gather(2, place[at]), scores.softmax(2).gather(2, place[at])

        kept = torch.full_like(self.row, NO_TOKEN)
        for sibling, token in enumerate(self.children.unbind(2)):
            uniform = self.rows.uniform(self.row, seed=self.seed, lane=self.lane + sibling, purpose=_ACCEPT)
            kept = token.where((kept == NO_TOKEN) & accepts(uniform, p[..., sibling], q[..., sibling]), kept)
        return kept

    def replacement(self, node: Tensor) -> Tensor:
        """For each `node` [requests, n]: a draw from what remains of p once all its children are rejected."""
        ((rest, _),) = deque(self._remains(node), maxlen=1)
        row, seed, lane = (values.gather(1, node) for values in (self.row, self.seed, self.lane))
        chosen = self.rows.extend(row, torch.full_like(row, KEEP), row >= 0)
        place = torch.arange(row.shape[1], device=row.device).expand_as(row)
        token, found = chosen.draw(place, rest.log_(), seed=seed, lane=lane, purpose=_RESIDUAL)
        return token.where(found, NO_TOKEN)

    def _remains(self, node: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """p and the draft's scores [requests, n, vocab] at `node` [requests, n], after each child's rejection."""
        p, scores = _lines(self.p, self.row.gather(1, node)), _lines(self.scores, node)
        for token in self.children[self._request, node].split(1, 2):
            rest = (p - scores.softmax(2)).clamp_(min=0)
            mass = rest.sum(2, keepdim=True)
            # With no mass, p is q but for rounding. A q of NaN rejects its child outright. Either way p stays.
            p = rest.div_(mass).where((token != NO_TOKEN) & (mass > 0), p)
            yield p, scores.scatter_(2, token.clamp(min=0), -torch.inf)

    @property
    def _request(self) -> Tensor:
        return torch.arange(len(self.row), device=self.row.device)[:, None]


def _lines(values: Tensor, index: Tensor) -> Tensor:
    """A copy of `values` [requests, lines, vocab] at `index` [requests, n], which is clamped to the last line."""
    requests, lines, vocab = values.shape
    first = torch.arange(0, requests * lines, lines, device=index.device)[:, None]
    return (
        values.flatten(0, 1).index_select(0, (first + index.clamp(max=lines - 1)).flatten()).view(requests, -1, vocab)
    )
