"""A batch given to HF's `generate`, and the requests that stand for its rows."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from decodelab.engine.inputs.media import Media
from decodelab.engine.inputs.request import Request


@dataclass(frozen=True, eq=False, kw_only=True)
class Batch:
    """It has a row for each request of a call."""

    ids: np.ndarray  # [rows, length]: what the decoder starts from
    padding: np.ndarray
    sources: np.ndarray | None  # [rows, length]: what an encoder reads
    source_padding: np.ndarray | None
    copies: int  # consecutive rows that are samples of one prompt
    filler: int  # what follows a row that has ended
    tokenizer: Any  # in place of the engine's
    lockstep: bool  # whether its rows start, step and wait together, so that Python can see them as HF would show them
    hf_search: bool = True  # whether HF's settings have chosen the strategy
    media: Media | None = None  # with a row for each prompt
    memory: dict[type, Any] = field(default_factory=dict)  # what callbacks keep between steps

    @property
    def shown(self) -> np.ndarray:
        """`ids` as processors see them. Under HF, those of embeddings that come without any have the length 0."""
        stand_ins = self.media is not None and not self.media.has_ids and self.sources is None
        return self.ids[:, :0] if stand_ins else self.ids


class BatchRow(Request):
    """The decoder is given the row's ids without their padding, and an encoder its source.

    As in HF, processors and stop rules see the padding all the same, and many count from its padded end.
    """

    def __init__(self, batch: Batch, row: int) -> None:
        self.batch, self.ids, self.padding = batch, batch.shown[row].astype(np.int32), batch.padding[row]
        self.prompt_number, self.sample = divmod(row, batch.copies)
        prompt = self.decoder_prompt = batch.ids[row][~self.padding].tolist()
        if batch.sources is not None and batch.source_padding is not None:
            prompt = batch.sources[row][~batch.source_padding[row]].tolist()
        super().__init__(prompt)
