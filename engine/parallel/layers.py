"""The layers that hold one rank's share of a weight.

In a paged pass all ranks run the whole model, and each keeps its own heads and its own part of an MLP. Anywhere else
only rank 0 runs the model, and such a layer fetches the others' work, so that it acts as the whole layer would.

A rank that works apart has only a smaller model. That is enough for the trials, which compare it with itself.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from decodelab.engine.fusion.projection import LinearShare
from decodelab.engine.parallel.mirror import Member, Mode, mirrored, mode


class Span(NamedTuple):
    """A rank's part of the axis along which a weight is split."""

    start: int
    length: int
    whole: int


class Split(Member):
    """What one layer computes, whichever copy of the model it is called in."""

    def __init__(self, module: Any, span: Span, is_whole: bool) -> None:
        """In a paged pass, a layer that `is_whole` takes and gives what the unsharded one would."""
        self._weight, self._bias = module.weight, getattr(module, "bias", None)
        self._span, self.is_whole = span, is_whole

    def apply(self, x: Tensor) -> Tensor:
        return self._as_whole(x) if self.is_whole or mode() is Mode.ALONE else self._on_share(x)

    def _as_whole(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _on_share(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _added_up(self, share: Tensor) -> Tensor:
        if mode() is not Mode.APART:
            self.mirror.ranks.add_up(share)
        return share


class ByOutputs(Split):
    @mirrored
    def _as_whole(self, x: Tensor) -> Tensor:
        share, ranks, size = self._on_share(x), self.mirror.ranks, self._span.whole
        if mode() is Mode.APART:  # the parts must differ, or a trial could not tell their order
            return torch.cat([share.roll(turn, -1) for turn in range(-(-size // self._span.length))], -1)[..., :size]
        return ranks.gather(share, size)

    def _on_share(self, x: Tensor) -> Tensor:
        return linear(x, self._weight, self._bias)


class ByInputs(Split):
    @mirrored
    def _as_whole(self, x: Tensor) -> Tensor:
        return self._on_share(x.narrow(-1, self._span.start, self._span.length))

    def _on_share(self, x: Tensor) -> Tensor:
        total = self._added_up(linear(x, self._weight))
        return total if self._bias is None else total.add_(self._bias)


class ByTokens(Split):
    """Of an embedding, which may do more than look its tokens up."""

    def __init__(self, module: Any, span: Span, is_whole: bool) -> None:
        super().__init__(module, span, is_whole)
        module.padding_idx = None  # it only stops a gradient, and may lie in another rank's share
        self._module = module

    @mirrored
    def _as_whole(self, x: Tensor) -> Tensor:
        start, length, _ = self._span
        found = self._module((x - start) % length)
        if mode() is Mode.APART:
            return found
        return self._added_up(found.masked_fill_(((x < start) | (x >= start + length))[..., None], 0))


class SplitLinear(LinearShare):
    split: Split

    @property
    def communicates(self) -> bool:
        return self.split.is_whole or isinstance(self.split, ByInputs)

    def forward(self, input: Tensor) -> Tensor:
        return self.split.apply(input)


class SplitEmbedding(nn.Embedding):
    split: Split

    def forward(self, input: Tensor) -> Tensor:
        return self.split.apply(input)
