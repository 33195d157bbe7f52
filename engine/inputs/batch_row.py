"""A request that stands for one row of a batch given to HF's `generate`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from decodelab.engine.inputs.request import Request
from decodelab.engine.inputs.request_spec import RequestSpec


class BatchRow(Request):
    """The decoder is given `ids` without their `padding`, and an encoder the `source`.

    As in HF, processors and stop rules see the padding all the same, and many count from its padded end.
    """

    def __init__(self, ids: np.ndarray, padding: np.ndarray, source: Sequence[int] | None, **options: Any) -> None:
        self.ids, self.padding = ids.astype(np.int32), padding
        self.decoder_prompt: list[int] = ids[~padding].tolist()
        super().__init__(self.decoder_prompt if source is None else source, **options)


def shown_prompt(spec: RequestSpec) -> np.ndarray:
    """What processors and stop rules see ahead of the generated tokens."""
    return spec.request.ids if isinstance(spec.request, BatchRow) else spec.ids[len(spec.source) :]


def left_padding(request: Request) -> int:
    """How many of those tokens HF's repetition penalty skips."""
    return int(request.padding.argmin()) if isinstance(request, BatchRow) else 0
