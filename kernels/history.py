"""The tokens behind each row of logits, as the sparse processors read them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class History(NamedTuple):
    """Rows find their prompt, word lists and parameters through `request`, so siblings share one copy of each."""

    token_buffer: Tensor  # [size], int32: prompts and word lists, end to end
    prompt: Tensor  # [requests, 2]: its start in the token buffer, and its length
    request: Tensor  # [rows]; -1 for a row to leave alone
    generated: Tensor  # [rows, span]
    length: Tensor  # [rows]: how much of `generated` counts

    def at(self, row: Tensor, index: Tensor) -> Tensor:
        """The token at `index` of the prompt and output of `row`, or -1 outside them. The two broadcast."""
        start, size = self.prompt[self.request[row]].unbind(-1)
        given = self.token_buffer[(start + index).clamp(0, len(self.token_buffer) - 1)]
        made = self.generated[row, (index - size).clamp(0, self.generated.shape[1] - 1)]
        return torch.where(index < size, given, made).masked_fill((index < 0) | (index >= size + self.length[row]), -1)

    @property
    def total(self) -> Tensor:
        """[rows]: the length of prompt and output."""
        return self.prompt[self.request, 1] + self.length


def pack_words(words: Sequence[tuple[Sequence[int], float]]) -> tuple[np.ndarray, int]:
    """(tokens, bias) pairs as a piece of the buffer, and the number of their groups. A ban is a bias of -inf.

    The piece holds the groups' bounds [groups + 1], a record for each word (start, length, the bias's bits), and the
    tokens; positions count from its own start. Finite biases of one last token form a group, which one lane adds up,
    so that no result depends on the order of atomic additions. Bans need no order, and each stands alone.
    """
    banning = all(bias == -np.inf for _, bias in words)
    words = words if banning else sorted(words, key=lambda word: word[0][-1])
    firsts = [i for i, (tokens, _) in enumerate(words) if banning or i == 0 or tokens[-1] != words[i - 1][0][-1]]
    bounds = len(firsts) + 1 + 3 * np.array([*firsts, len(words)])
    lengths = np.array([len(tokens) for tokens, _ in words], np.int64)
    bits = np.array([bias for _, bias in words], np.float32).view(np.int32)
    records = np.stack([bounds[-1] + lengths.cumsum() - lengths, lengths, bits], 1)
    flat = np.array([token for tokens, _ in words for token in tokens], np.int64)
    return np.concatenate([bounds, records.ravel(), flat]).astype(np.int32), len(firsts)
