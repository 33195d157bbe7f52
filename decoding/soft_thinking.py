"""Soft Thinking: reasoning in a continuous space of concepts (Zhang et al., 2025)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.special import entr

from decodelab.decoding.arguments import check_base
from decodelab.decoding.sampling import Sampling
from decodelab.decoding.wrapper import Wrapper
from decodelab.engine.base import checks
from decodelab.engine.inputs.request import Request
from decodelab.engine.protocol.branches import Branches
from decodelab.engine.protocol.rows import Rows
from decodelab.engine.protocol.strategy import Settings


@dataclass(frozen=True)
class SoftThinking(Wrapper):
    """While it thinks, the model is fed a concept: the mean embedding of the `num_tokens` best under `base`'s rules.

    The output records the best of them. Once it has `end_of_thinking`, a text or token ids, `base` samples the answer.
    That end is forced when the entropy has been below `entropy_threshold` for `patience` positions in a row, which is
    the paper's Cold Stop. An output's score is the log-probability of its recorded tokens.
    """

    num_tokens: int = 10
    entropy_threshold: float = 0.01
    patience: int = 256
    end_of_thinking: str | int | Sequence[int] = "</think>"
    base: Sampling = field(default=Sampling(temperature=0.6, top_k=30, top_p=0.95, min_p=0.001), kw_only=True)

    splittable = True

    def __post_init__(self) -> None:
        checks.integer("num_tokens", self.num_tokens, 1)
        checks.within("entropy_threshold", self.entropy_threshold, 0, math.inf)
        checks.integer("patience", self.patience, 1)
        if not isinstance(self.base, Sampling):
            raise TypeError(f"base must be a Sampling(...), not {self.base!r}")
        check_base(self.base, honoured=("choose", "tempered", "warped"))
        if not isinstance(end := self.end_of_thinking, str):
            ids = end if isinstance(end, Sequence) else [end]
            object.__setattr__(self, "end_of_thinking", tuple(checks.integer("end_of_thinking", id, 0) for id in ids))
        if not self.end_of_thinking:
            raise ValueError("end_of_thinking is empty")

    def prepare_request(self, request: Request, tokenizer: Any) -> Settings:
        end: Any = self.end_of_thinking
        if isinstance(end, str):
            if tokenizer is None:
                raise ValueError("end_of_thinking as text needs a tokenizer; give its token id instead")
            end = tokenizer.encode(end, add_special_tokens=False)
        if not end or end[0] in end[1:-1]:  # a count of its tokens so far would miss it
            raise ValueError(f"end_of_thinking needs a token, and must not begin again within itself: {list(end)}")
        return Settings(end=end)

    def row_state(self) -> Mapping[str, Tensor]:
        """The positions of low entropy in a row, and how many tokens of the end have been recorded."""
        return {"calm": torch.tensor(0), "closing": torch.tensor(0)}

    def step_batch(self, rows: Rows) -> Branches:
        if isinstance(self.end_of_thinking, tuple):
            checks.integer("end_of_thinking", max(self.end_of_thinking), 0, rows.vocab - 1)
        parent, running = rows.lanes()  # [requests, n]
        calm, closing = (rows.row_state[name].gather(1, parent) for name in ("calm", "closing"))
        end = rows.settings["end"].long()  # [requests, tokens]
        thinking = closing < end.shape[1]
        scores = rows.process(rows.logits, inplace=True)

        top = rows.top(self.base.warped(rows, scores), self.num_tokens)
        logits, tokens = (part.take_along_dim(parent[..., None], 1) for part in top)  # [requests, n, num_tokens]
        concept = (logits.softmax(-1)[..., None] * rows.embed(tokens)).sum(2)

        entropy = entr(self.base.tempered(rows, scores).softmax(-1)).sum(-1).gather(1, parent)
        calm = (calm + 1) * ((entropy < self.entropy_threshold) | (calm >= self.patience))
        closer = end.gather(1, closing.clamp(max=end.shape[1] - 1))
        banned = scores.flatten(1).gather(1, parent * rows.vocab + closer.clamp(max=rows.vocab - 1)).isneginf()
        cold_stop = (calm >= self.patience) & ~banned
        thought = closer.where(cold_stop, tokens[..., 0])
        closing = closing.where(~thinking, (closing + 1).where(thought == closer, thought == end[:, :1]))

        seed = rows.seed[:, None] + torch.arange(self.base.n, device=parent.device)
        answer, found = self.base.choose(rows, parent, seed, scores)
        token = thought.where(thinking, answer)
        score = (rows.score.gather(1, parent) + rows.logprob(parent, token)).where(running & found, -math.inf)
        return Branches(
            parent,
            token,
            score,
            finished=rows.ends(parent, token),
            embedding=concept,
            embedded=(closing < end.shape[1]) & ~cold_stop,
            row_state={"calm": calm, "closing": closing},
        )
