"""DoLa: decoding by contrasting layers (Chuang et al., 2024)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

from decodelab.decoding.contrast import Contrast, plausible_contrast
from decodelab.engine.base import checks
from decodelab.engine.inputs.bounds import Bounds
from decodelab.engine.protocol.rows import Rows


@dataclass(frozen=True)
class DoLa(Contrast):
    """A token scores log p_mature - log p_premature, if the model finds it `alpha` times as likely as its best or more.

    An early layer's distribution is the output embeddings applied to its hidden state. At each step, the premature
    one is that among `layers` which diverges most from the model's. "low" and "high" are every second layer of that
    half of the model, and layer 0 is the embeddings.
    """

    layers: Literal["low", "high"] | Sequence[int] = "high"
    alpha: float = 0.1

    splittable = True

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.within("alpha", self.alpha, 0, 1)
        if self.layers not in ("low", "high"):
            if isinstance(self.layers, str) or not isinstance(self.layers, Sequence) or not self.layers:
                raise ValueError(f'layers must be "low", "high" or a list of layers, not {self.layers!r}')
            object.__setattr__(self, "layers", tuple(checks.integer("each of layers", n, 0) for n in self.layers))

    def bounds(self, max_new_tokens: int) -> Bounds:
        return replace(super().bounds(max_new_tokens), reads_hidden=True)

    def scores(self, rows: Rows) -> Tensor:
        mature = rows.log_softmax()
        hidden, *others = map(rows.hidden, self._candidates(rows.layers))  # each [requests, scored, hidden]
        if others:
            farthest = rows.divergence(mature, rows.head(hidden))[..., None]
            for early in others:  # one at a time, since each one's logits are as large as the model's
                divergence = rows.divergence(mature, rows.head(early))[..., None]
                hidden, farthest = early.where(divergence > farthest, hidden), divergence.maximum(farthest)
        premature = rows.head(hidden).log_softmax(-1)
        return plausible_contrast(rows, mature, premature, self.alpha)

    def _candidates(self, count: int) -> Sequence[int]:
        if isinstance(self.layers, str):
            return range(0, max(1, count // 2), 2) if self.layers == "low" else range(count // 2, count, 2)
        if max(self.layers) >= count:
            raise ValueError(f"layers must be below {count}, the model's last, not {list(self.layers)}")
        return self.layers
