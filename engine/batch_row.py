"""A request that stands for one row of a batch given to HF's `generate`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from decodelab.engine.job import Job
from decodelab.engine.request import Request


class BatchRow(Request):
    """The decoder is given `ids` without their `padding`, and an encoder the `source`.

    As in HF, processors and stop rules see the padding all the same, and many count from its padded end.
    """

    def __init__(self, ids: np.ndarray, padding: np.ndarray, source: Sequence[int] | None, **options: Any) -> None:
        self.ids, self.padding = ids.astype(np.int32), padding
        self.decoder_prompt: list[int] = ids[~padding].tolist()
        super().__init__(self.decoder_prompt if source is None else source, **options)


def shown_prompt(job: Job) -> np.ndarray:
    """What processors and stop rules see ahead of the generated tokens."""
    return job.request.ids if isinstance(job.request, BatchRow) else job.ids[len(job.source) :]


def left_padding(request: Request) -> int:
    """How many of those tokens HF's repetition penalty skips."""
    return int(request.padding.argmin()) if isinstance(request, BatchRow) else 0
