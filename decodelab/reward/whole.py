"""A classifier run by its own forward method, on padded batches of whole sequences."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

_BATCH_TOKENS = {"cuda": 16384, "cpu": 2048}  # with padding


class WholeClassifier:
    def __init__(self, model: Any, sample: list[int]) -> None:
        """`sample` is a short sequence that the model takes, on which to find out how it behaves."""
        self._model = model
        with _evaluating(model):
            alone = self._forward([sample])
            self.by_token, self.labels = alone.ndim == 3, alone.shape[-1]
            # Some models pool at the last place or mix in their padding, and without a pad token HF takes no batch.
            self._pads = (self.by_token or self.pad_token is not None) and agree(
                self._last([sample, [sample[0], *sample]])[:1], self._last([sample])
            )

    @property
    def pad_token(self) -> int | None:
        return getattr(self._model.config.get_text_config(), "pad_token_id", None)

    def __call__(self, sequences: Sequence[list[int]]) -> Tensor:
        """The logits [sequences, labels]."""
        found: dict[int, Tensor] = {}
        with _evaluating(self._model):
            for batch in self._batches(sequences):
                found.update(zip(batch, self._last([sequences[place] for place in batch]), strict=True))
        return torch.stack([found[place] for place in range(len(sequences))])

    def _batches(self, sequences: Sequence[list[int]]) -> Iterator[list[int]]:
        """The places of sequences of similar length."""
        longest_first, start = sorted(range(len(sequences)), key=lambda place: -len(sequences[place])), 0
        while start < len(sequences):
            fitting = _BATCH_TOKENS[self._model.device.type] // len(sequences[longest_first[start]])
            yield longest_first[start : (start := start + (max(1, fitting) if self._pads else 1))]

    def _last(self, sequences: Sequence[list[int]]) -> Tensor:
        logits = self._forward(sequences)
        return logits[range(len(sequences)), [len(ids) - 1 for ids in sequences]] if self.by_token else logits

    def _forward(self, sequences: Sequence[list[int]]) -> Tensor:
        each = [torch.tensor(ids) for ids in sequences]
        ids = pad_sequence(each, batch_first=True, padding_value=self.pad_token or 0).to(self._model.device)
        mask = pad_sequence(list(map(torch.ones_like, each)), batch_first=True).to(self._model.device)
        return self._model(input_ids=ids, attention_mask=mask, return_dict=True).logits


def agree(ours: Tensor, theirs: Tensor) -> bool:
    """Whether two models' logits differ by no more than rounding explains."""
    tolerance = max(1e-3, 16 * torch.finfo(theirs.dtype).eps)
    return ours.shape == theirs.shape and torch.allclose(ours.float(), theirs.float(), tolerance, tolerance)


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
