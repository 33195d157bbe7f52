"""Step-level beam search under a verifier (Snell et al., 2024)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from decodelab.decoding import scorers
from decodelab.decoding.beam import check_widths
from decodelab.decoding.sampling import Sampling
from decodelab.engine.base import checks
from decodelab.engine.base.constants import KEEP
from decodelab.engine.inputs.bounds import Bounds
from decodelab.engine.inputs.request import Request
from decodelab.engine.protocol.branches import Branches
from decodelab.engine.protocol.rows import Rows
from decodelab.engine.protocol.strategy import Strategy


@dataclass(frozen=True)
class StepBeam(Strategy):
    """In each round, sample `samples` lines for each beam, and keep the `num_beams` texts that `scorer` likes best.

    A line is complete once `delimiter` follows some text, at `max_line_tokens`, or at a stop rule. It is then parked
    until the round's last one is. Equal texts count once. A kept text that has ended is an output, with the scorer's
    score, and its place is not refilled.
    """

    scorer: scorers.Scorer = scorers.mean_logprob
    num_beams: int = 2
    samples: int = 4
    num_return_sequences: int = 1
    delimiter: str = field(default="\n", kw_only=True)
    max_line_tokens: int | None = field(default=None, kw_only=True)
    sampling: Sampling = field(default_factory=Sampling, kw_only=True)

    def __post_init__(self) -> None:
        scorers.check_callable("scorer", self.scorer)
        check_widths(self.num_beams, self.num_return_sequences)
        checks.integer("samples", self.samples, 1)
        if not isinstance(self.delimiter, str) or not self.delimiter:
            raise ValueError(f"delimiter must be some text, not {self.delimiter!r}")
        if self.max_line_tokens is not None:
            checks.integer("max_line_tokens", self.max_line_tokens, 1)
        if not (isinstance(self.sampling, Sampling) and self.sampling.n == 1):
            raise ValueError(f"sampling must be a Sampling with n=1, not {self.sampling!r}")

    def split_seed(self) -> tuple[Self, int | None]:
        sampling, seed = self.sampling.split_seed()
        return self if seed is None else replace(self, sampling=sampling), seed

    def bounds(self, max_new_tokens: int) -> Bounds:
        lines = self.num_beams * self.samples
        return Bounds(rows=lines, parked=lines, outputs=self.num_return_sequences, nodes=lines * max_new_tokens)

    def row_state(self) -> Mapping[str, Tensor]:
        """A line's number, which is added to the seed; its tokens; the characters before it; and the text's total."""
        return {
            "line": torch.tensor(0),
            "size": torch.tensor(0),
            "start": torch.tensor(0),
            "logprob": torch.tensor(0.0),
        }

    def prepare_request(self, request: Request, tokenizer: Any) -> list[int]:
        """How many lines each round has had."""
        scorers.check_tokenizer(self, tokenizer)
        return []

    def step_batch(self, rows: Rows) -> Branches:
        each = rows.unbind()
        lines = [self._extend(one) for one in each]
        done = [_distinct(one, own) for one, own in zip(each, lines, strict=True)]
        scores = scorers.score_together("scorer", self.scorer, [list(own.values()) for own in done])
        for i, one in enumerate(each):
            if done[i]:
                lines[i] = _best(lines[i], done[i], scores[i], self.num_beams - int(one.finished))
        return Branches.stack(lines, rows)

    def _extend(self, rows: Rows) -> Branches:
        """One more token for each live line."""
        starts = not rows.row_state["size"][0]  # then the rows are the beams, and share the round's lines
        count = (self.num_beams - int(rows.finished)) * self.samples if starts else rows.width
        place = torch.arange(count, device=rows.score.device)
        parent = place % rows.width
        live, state = rows.live[parent], {name: value[parent] for name, value in rows.row_state.items()}
        if starts:
            state["line"] = sum(rows.memory) + place
            rows.memory.append(count)

        token, found = torch.full_like(parent, KEEP), torch.ones_like(live)
        token[live], found[live] = self.sampling.choose(rows, parent[live], rows.seed + state["line"][live])
        state["size"] += live
        state["logprob"] += rows.logprob(parent, token).where(live, 0.0)

        spans = zip(parent.tolist(), token.tolist(), state["start"].tolist(), strict=True)
        complete = [new == KEEP or self.delimiter in rows.text(row, new)[start:].lstrip() for row, new, start in spans]
        parked = live.new_tensor(complete) | rows.ends(parent, token)
        if self.max_line_tokens:
            parked |= state["size"] == self.max_line_tokens
        score = rows.score[parent].where(found, -math.inf)
        return Branches(parent, token, score, torch.zeros_like(live), parked=parked, row_state=state)


def _distinct(rows: Rows, lines: Branches) -> dict[int, scorers.Candidate]:
    """Once a round's lines are all complete: the first branch with each text, in the order of their numbers."""
    order = lines.row_state["line"].argsort()
    order = order[lines.score[order] > -math.inf]
    if lines.parked is None or not lines.parked[order].all():
        return {}
    parent, token, logprob = lines.parent[order], lines.token[order], lines.row_state["logprob"][order]
    found = scorers.candidates(rows, parent, token, logprob, rows.ends(parent, token))
    first: dict[tuple[str, bool], tuple[int, scorers.Candidate]] = {}
    for branch, one in zip(order.tolist(), found, strict=True):
        first.setdefault((one.text, one.finished), (branch, one))
    return dict(first.values())


def _best(lines: Branches, done: dict[int, scorers.Candidate], scores: Tensor, count: int) -> Branches:
    """The `count` best of the branches in `done`, as beams and outputs."""
    scores, order = scores.sort(descending=True, stable=True)
    kept = torch.tensor(list(done))[order[:count]].tolist()
    state = {
        "size": torch.tensor([0] * len(kept)),
        "start": torch.tensor([len(done[branch].text) for branch in kept]),
        "logprob": lines.row_state["logprob"][kept],
    }
    finished = torch.tensor([done[branch].finished for branch in kept])
    return Branches(lines.parent[kept], lines.token[kept], scores[:count], finished, row_state=state)
