"""The logits of one step's rows, read where the model left them."""

from dataclasses import dataclass, replace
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

    def of_request(self, request: int, rows: int) -> "Logits":
        one = replace(self, index=self.index[request, :rows])
        vars(one)["normaliser"] = self.normaliser[request, :rows]
        return one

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
