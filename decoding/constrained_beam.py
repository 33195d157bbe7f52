"""Lexically constrained beam search, by dynamic beam allocation (Post and Vilar 2018; Hu et al. 2019)."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from decodelab.decoding.beam_hf import BeamHF
from decodelab.decoding.phrases import Phrase, check_field, checked_phrases, phrases_in, spelt
from decodelab.engine.base import checks
from decodelab.engine.inputs.request import Request
from decodelab.engine.protocol.rows import Rows
from decodelab.engine.protocol.strategy import Settings

_NOTHING, _OUTSIDE = -1, -2  # in place of a token: past the end of a phrase, and past either end of a row
_LEAST_SIZE = 8  # of both axes of a request's phrases


@dataclasses.dataclass(frozen=True)
class ConstrainedBeam(BeamHF):
    """`BeamHF`, whose outputs must hold every phrase of `constraints`, or of the `field` of the request's record.

    Candidates that lack equally many of the phrases' tokens form a bank, and the banks take turns to fill the beam, so
    its width does not grow with the constraints. A candidate may end only when it lacks nothing.
    """

    _: dataclasses.KW_ONLY
    constraints: Sequence[Phrase] | None = None
    field: str | None = None
    pattern: str | None = None
    sampling: None = dataclasses.field(default=None, init=False, repr=False)

    splittable = True

    def __post_init__(self) -> None:
        checks.integer("num_beams", self.num_beams, 2)
        super().__post_init__()
        if (self.constraints is None) == (self.field is None) or (self.pattern is not None and self.field is None):
            raise ValueError("give either constraints, or a field and perhaps its pattern; set the others to None")
        if self.field is None:
            object.__setattr__(self, "constraints", checked_phrases("constraints", self.constraints))
        else:
            check_field(self.field, self.pattern)

    @property
    def capturable(self) -> bool:
        return self._suits_a_graph

    def prepare_request(self, request: Request, tokenizer: Any) -> Settings:
        """Its phrases [phrases, tokens], padded to a few shapes so that requests step together."""
        phrases = self.constraints if self.field is None else phrases_in(request.record, self.field, self.pattern)
        distinct = list(dict.fromkeys(tuple(spelt(phrase, tokenizer)) for phrase in phrases or ()))
        shape = len(distinct), max(map(len, distinct), default=0)
        table = np.full([2 ** math.ceil(math.log2(max(_LEAST_SIZE, size))) for size in shape], _NOTHING)
        for line, phrase in zip(table, distinct, strict=False):
            line[: len(phrase)] = phrase
        return Settings(phrases=table)

    def _candidates(self, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        """Totals, parents and tokens [requests, count], in the order in which they get a place."""
        count = (1 + rows.stop_token_ids.shape[-1]) * self.num_beams
        phrases = rows.settings["phrases"].long()
        progress = _Progress.of(rows, phrases)
        logprobs = rows.process(rows.log_softmax(), inplace=True)
        _ban_stops(logprobs, rows.stop_token_ids, progress.unmet.any(2))

        # The candidates: each row's tokens that advance a phrase, each row's best token, and the best of all.
        advancing = progress.next_tokens()  # [requests, rows, phrases]
        row = torch.arange(rows.width, device=phrases.device).expand_as(rows.score)
        _, best_parent, best_token = rows.best(logprobs, count)
        parent = torch.cat([row[..., None].expand_as(advancing).flatten(1), row, best_parent], 1)
        token = torch.cat([advancing.flatten(1), logprobs.argmax(2), best_token], 1)
        real = rows.live.gather(1, parent) & (token >= 0) & (token < rows.vocab)
        token = token * real
        pair = parent * rows.vocab + token
        real &= _earlier_equals(pair.where(real, -1)) == 0

        bank = progress.lacking_after(parent, token)
        too_soon = rows.ends(parent, token, ask=real) & (bank > 0)
        total = (rows.score.gather(1, parent) + logprobs.flatten(1).gather(1, pair)).where(real & ~too_soon, -math.inf)

        # Each bank's best, from the most complete bank down; then each one's second best; and so on.
        total, ranked = total.sort(descending=True, stable=True)
        bank, banks = bank.gather(1, ranked), phrases[0].numel() + 1
        turn = _earlier_equals(bank).masked_fill(total.isneginf(), total.shape[1])
        placed = (turn * banks + bank).argsort(stable=True)[:, :count]
        order = ranked.gather(1, placed)
        return total.gather(1, placed), parent.gather(1, order), token.gather(1, order)


class _Progress(NamedTuple):
    """How far each row is with each of its request's `phrases` [requests, phrases, tokens]."""

    phrases: Tensor
    unmet: Tensor  # [requests, rows, phrases]
    begun: Tensor  # [requests, rows, phrases, tokens]: at n, whether the phrase's first n tokens end the row

    @classmethod
    def of(cls, rows: Rows, phrases: Tensor) -> "_Progress":
        longest, length, wanted = phrases.shape[2], rows.length[..., None], phrases[:, None, :, None]
        generated = torch.arange(rows.tokens.shape[2], device=phrases.device) < length
        # Window i has the tokens from i - longest on.
        windows = pad(rows.tokens.where(generated, _OUTSIDE), (longest, longest), value=_OUTSIDE).unfold(2, longest, 1)
        met = ((windows[:, :, None] == wanted) | (wanted == _NOTHING)).all(4).any(3)

        n = torch.arange(longest, device=phrases.device)
        endings = windows.take_along_dim((length + longest - n)[..., None], 2)  # window n starts with the last n tokens
        begun = ((endings[:, :, None] == wanted) | (n >= n[:, None])).all(4)
        return cls(phrases, ~met, begun)

    def next_tokens(self) -> Tensor:
        """[requests, rows, phrases]: the token that advances each unmet phrase; else `_NOTHING`."""
        done = (self.begun * torch.arange(self.begun.shape[3], device=self.begun.device)).amax(3, keepdim=True)
        return self.phrases[:, None].take_along_dim(done, 3)[..., 0].where(self.unmet, _NOTHING)

    def lacking_after(self, parent: Tensor, token: Tensor) -> Tensor:
        """[requests, n]: the tokens of the unmet phrases, less those of the one that is furthest under way."""
        request = torch.arange(len(parent), device=parent.device)[:, None]
        goes_on = self.begun[request, parent] & (self.phrases[:, None] == token[..., None, None])
        done = (goes_on * torch.arange(1, goes_on.shape[3] + 1, device=parent.device)).amax(3)
        size = (self.phrases != _NOTHING).sum(2)[:, None]
        unmet = self.unmet[request, parent] & (done < size)
        return (size * unmet).sum(2) - (done * unmet).amax(2)


def _ban_stops(logprobs: Tensor, stops: Tensor, where: Tensor) -> None:
    """In place on `logprobs` [requests, rows, vocab]: ban `stops` [requests, ids] in the rows `where`."""
    ids = stops.clamp(0, logprobs.shape[2] - 1)
    ceiling = torch.where(where[..., None] & (ids == stops)[:, None], -math.inf, math.inf).to(logprobs.dtype)
    logprobs.scatter_reduce_(2, ids[:, None].expand_as(ceiling), ceiling, "amin")


def _earlier_equals(keys: Tensor) -> Tensor:
    """[requests, n]: how many of a request's `keys` before each one equal it."""
    ordered, order = keys.sort(stable=True)
    counts = torch.arange(keys.shape[1], device=keys.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(order).scatter_(1, order, counts)
