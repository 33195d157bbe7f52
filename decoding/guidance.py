"""Classifier-free guidance for language models (Sanchez et al., 2023)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from decodelab.decoding.contrast import Contrast, log_ratio
from decodelab.engine.base import checks
from decodelab.engine.inputs.request import Prompt, Request
from decodelab.engine.protocol.rows import Rows
from decodelab.engine.protocol.strategy import Companion


@dataclass(frozen=True)
class Guidance(Contrast):
    """A token scores log p + (`guidance_scale` - 1) * (log p - log q), where q is the model after a negative prompt.

    That prompt is the field `negative_prompt` of the request's record; else this argument; else, as in HF, the last
    token of the prompt.
    """

    guidance_scale: float = 1.5
    negative_prompt: Prompt | None = None

    splittable = True

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.finite("guidance_scale", self.guidance_scale)
        if not isinstance(self.negative_prompt, Sequence | None):
            raise TypeError(f"negative_prompt must be text, token ids or chat messages, not {self.negative_prompt!r}")
        if self.negative_prompt is not None and not self.negative_prompt:
            raise ValueError("negative_prompt is empty; None stands for the prompt's last token")
        if isinstance(self.negative_prompt, list):
            object.__setattr__(self, "negative_prompt", tuple(self.negative_prompt))

    def companions(self) -> Mapping[str, Companion]:
        return {"negative": Companion(prompt=self._negative)}

    def scores(self, rows: Rows) -> Tensor:
        positive, negative = rows.log_softmax(), rows.companion("negative").log_softmax()
        guided = positive + (self.guidance_scale - 1) * log_ratio(positive, negative)
        return rows.process(guided.masked_fill_(positive.isneginf(), -math.inf), inplace=True)

    def _negative(self, request: Request, prompt_ids: list[int]) -> Prompt:
        return request.record.get("negative_prompt") or self.negative_prompt or prompt_ids[-1:]
