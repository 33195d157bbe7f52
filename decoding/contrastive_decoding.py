"""Contrastive decoding (Li et al., 2023), a token at a time."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from decodelab.decoding.contrast import Contrast, plausible_contrast
from decodelab.engine.base import checks
from decodelab.engine.inputs.request import Request
from decodelab.engine.protocol.rows import Rows
from decodelab.engine.protocol.strategy import Companion


@dataclass(frozen=True)
class ContrastiveDecoding(Contrast):
    """A token scores log p_expert - log p_amateur, if the expert finds it `alpha` times as likely as its best or more.

    The expert is the engine's model, and `amateur` a weaker one or its name. Unless `amateur_reads_prompt`, it gets
    only the prompt's last token.
    """

    amateur: Any
    alpha: float = 0.1
    amateur_temperature: float = 1.0
    amateur_reads_prompt: bool = True

    splittable = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.amateur, nn.Module | str | os.PathLike):
            raise TypeError(f"amateur must be a model, or its name or folder, not {self.amateur!r}")
        checks.within("alpha", self.alpha, 0, 1)
        checks.positive("amateur_temperature", self.amateur_temperature)
        checks.boolean("amateur_reads_prompt", self.amateur_reads_prompt)

    def companions(self) -> Mapping[str, Companion]:
        return {"amateur": Companion(self.amateur, None if self.amateur_reads_prompt else _last_token)}

    def scores(self, rows: Rows) -> Tensor:
        amateur = (rows.companion("amateur").logits / self.amateur_temperature).log_softmax(-1)
        return plausible_contrast(rows, rows.log_softmax(), amateur, self.alpha)


def _last_token(request: Request, prompt_ids: list[int]) -> list[int]:
    return prompt_ids[-1:]
