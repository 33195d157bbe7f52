"""A request's rules on the device: its logit processors and its stop rules."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from decodelab.engine.job import Job

_NONE = -1


class Rules(NamedTuple):
    """The options of the requests in a step, each [...] like `Rows.finished`. None: no request uses it."""

    max_new_tokens: Tensor
    eos: Tensor  # [..., ids], padded with -1
    min_new_tokens: Tensor | None = None
    forced_first: Tensor | None = None  # a token, or -1
    forced_last: Tensor | None = None

    def of_request(self, request: int) -> "Rules":
        return self._replace(**{name: value[request] for name, value in self._asdict().items() if value is not None})

    def process(self, scores: Tensor, length: Tensor, inplace: bool) -> Tensor:
        """Apply the processors, in HF's order, to `scores` [..., rows, vocab] of rows with `length` [..., rows]."""
        if self.min_new_tokens is not None:
            eos = self.eos[..., None, :].expand(*length.shape, -1)
            banned = (length < self.min_new_tokens[..., None])[..., None] & (eos != _NONE)
            scores = scores if inplace else scores.clone()
            scores.scatter_add_(-1, eos.clamp(min=0), torch.where(banned, -math.inf, 0.0).to(scores.dtype))
        if self.forced_first is not None:
            scores = _force(scores, torch.where(length == 0, self.forced_first[..., None], _NONE))
        if self.forced_last is not None:
            last = length + 1 == self.max_new_tokens[..., None]
            scores = _force(scores, torch.where(last, self.forced_last[..., None], _NONE))
        return scores

    def ends(self, token: Tensor, length: Tensor) -> Tensor:
        """Whether a path of `length` [..., n] that ends in `token` [..., n] meets a stop rule."""
        eos = (token[..., None] == self.eos[..., None, :]).any(-1) & (token != _NONE)
        return eos | (length >= self.max_new_tokens[..., None])


def _force(scores: Tensor, token: Tensor) -> Tensor:
    only = torch.where(torch.arange(scores.shape[-1], device=scores.device) == token[..., None], 0.0, -math.inf)
    return torch.where(token[..., None] == _NONE, scores, only.to(scores.dtype))


def tabulate(jobs: Sequence[Job]) -> dict[str, np.ndarray]:
    """The fields of `Rules` that any of `jobs` uses, with a line for each job."""
    options = [job.options for job in jobs]
    ids = max(1, *(len(one.eos) for one in options))
    columns: dict[str, list] = {
        "max_new_tokens": [one.max_new_tokens for one in options],
        "eos": [one.eos + (_NONE,) * (ids - len(one.eos)) for one in options],
    }
    optional = {
        "min_new_tokens": [one.min_new_tokens if one.min_new_tokens and one.eos else None for one in options],
        # HF forces a BOS only where the whole sequence so far is one token.
        "forced_first": [job.options.forced_bos_token_id if len(job.prompt) == 1 else None for job in jobs],
        "forced_last": [one.forced_eos_token_id for one in options],
    }
    for name, values in optional.items():
        if any(value is not None for value in values):
            columns[name] = [_NONE if value is None else value for value in values]
    return {name: np.array(values) for name, values in columns.items()}
