"""The logits of one step's rows, read where the model left them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from decodelab.kernels.backend import Backend


@dataclass(frozen=True)
class Logits:
    backend: Backend
    packed: Tensor  # [rows of the forward pass, vocab], in the model's dtype
    index: Tensor  # [..., rows]: each row's line in `packed`
    hidden: Tensor | None = None  # [rows of the forward pass, layers + 1, hidden], if a strategy reads them

    @cached_property
    def normaliser(self) -> Tensor:
        """[..., rows]."""
        return self.backend.logsumexp(self.packed, self.index)

    @classmethod
    def of_scores(cls, backend: Backend, scores: Tensor) -> "Logits":
        """`scores` [..., rows, vocab], which have a line for each row."""
        packed = scores.flatten(0, -2)
        return cls(backend, packed, torch.arange(len(packed), device=packed.device).view(scores.shape[:-1]))

    def unbind(self, live: Sequence[int]) -> list["Logits"]:
        """For each request, those of its `live` rows."""
        each = []
        for index, normaliser in zip(unbound(self.index, live), unbound(self.normaliser, live), strict=True):
            each.append(Logits(self.backend, self.packed, index, self.hidden))
            vars(each[-1])["normaliser"] = normaliser
        return each

    def dense(self) -> Tensor:
        return self.backend.shifted(self.packed, self.index, torch.zeros_like(self.index, dtype=torch.float32))

    def log_softmax(self) -> Tensor:
        return self.backend.shifted(self.packed, self.index, self.normaliser)

    def max(self) -> tuple[Tensor, Tensor]:
        """The largest logit [..., rows], and its token."""
        if self.index.numel() <= len(self.packed):
            return self.dense().max(-1)
        best, token = self.packed.max(-1)  # a request's unused places repeat a line
        return best[self.index], token[self.index]

    def logprob(self, row: Tensor, token: Tensor) -> Tensor:
        """Of `token` [..., n] after `row` [..., n]. Indices are clamped, since a device assert ends the process."""
        row = row.clamp(0, self.index.shape[-1] - 1)
        logit = self.packed[self.index.gather(-1, row), token.clamp(0, self.packed.shape[1] - 1)]
        return logit - self.normaliser.gather(-1, row)


def unbound(values: Tensor, rows: Sequence[int] | None = None) -> Sequence[Tensor]:
    """Each request's view of `values` [requests, width, ...], cut to its number of `rows`, from one operation."""
    if rows is None or min(rows) == (width := values.shape[1]):
        return values.unbind()
    return values.flatten(0, 1).split_with_sizes([size for own in rows for size in (own, width - own)])[::2]
