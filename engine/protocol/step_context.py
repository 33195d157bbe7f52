"""The engine's side of a step: what stands behind the `Rows` that a strategy gets."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from decodelab.engine.inputs.bounds import Bounds
from decodelab.engine.inputs.request_spec import RequestSpec
from decodelab.engine.models.model import Model
from decodelab.engine.processors.pipeline import ProcessorPipeline
from decodelab.engine.results.output_text import OutputText, output_text_of
from decodelab.engine.state.logits import Logits
from decodelab.engine.state.lookahead import Lookahead
from decodelab.kernels.row_table import RowTable, Status


class RowCounts(NamedTuple):
    """What the host knows of a batch's requests before their step. Each is [requests], in int64."""

    live: np.ndarray
    parked: np.ndarray
    finished: np.ndarray
    seed: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class StepContext:
    """Of a batch of requests, whose tensors have a leading [requests] axis, or of a single one."""

    table: RowTable
    scored: Logits | None
    pipeline: ProcessorPipeline
    bounds: Bounds
    specs: Sequence[RequestSpec] | None  # None under a capturable strategy, whose graph serves any requests
    counts: RowCounts | None = None  # likewise
    seen: Tensor | None  # [scored, vocab]: the latest processed scores, if a request asks for them
    ahead: Lookahead
    model: Model
    sample: Tensor  # []: which of its request's independent samples this is; else 0
    lanes: int  # as many as the strategy has, even if the rows are one sample's
    first_lane: Tensor | int = 0  # the first row's, in `Rows.gumbel`
    first: int = 0  # as a parent, the first row's number
    place: int | None = None  # of a single request, in its batch

    # These two belong to the whole step, and every context made from this one shares them.
    # For each choice among a strategy's own scores: which requests made it, and whether they met NaN.
    unsound: list[tuple[int | slice, Tensor]] = field(default_factory=list)
    given: dict[int, dict[int, list[int]]] = field(default_factory=dict)  # by place, and then by branch

    def of_request(self, place: int, live: int, width: int) -> "StepContext":
        """With exactly its `width` rows, of which the first are `live`."""
        return replace(
            self,
            table=RowTable(*(column[place, :width] for column in self.table)),
            scored=self.logits.of_request(place, live),
            pipeline=self.pipeline.of_request(place, width),
            specs=self.specs and self.specs[place : place + 1],
            seen=None if self.seen is None else self.seen[place, :live],
            sample=self.sample[place],
            first_lane=self.first_lane if isinstance(self.first_lane, int) else self.first_lane[place],
            place=place,
        )

    @property
    def spec(self) -> RequestSpec:
        if self.specs is None or self.place is None:
            raise RuntimeError("this belongs to one request: read it in step, or from rows.unbind()")
        return self.specs[0]

    @property
    def output_text(self) -> OutputText:
        if (reader := output_text_of(self.spec)) is None:
            raise ValueError(f"{type(self.spec.strategy).__name__} reads text, which needs Engine(model, tokenizer)")
        return reader

    @cached_property
    def paths(self) -> list[list[int]]:
        """A single request's generated tokens, for each row."""
        lengths = self.table.length.tolist()
        tokens = self.table.tokens[:, 1 : 1 + max(lengths)].tolist()
        return [path[:length] for path, length in zip(tokens, lengths, strict=True)]

    @property
    def logits(self) -> Logits:
        if self.scored is None:
            raise RuntimeError("these rows have no logits: rows.extend was given no companion")
        return self.scored

    @property
    def hidden(self) -> Tensor:
        if not self.bounds.reads_hidden or self.logits.hidden is None:
            raise RuntimeError("hidden states need Bounds(reads_hidden=True), and a companion has none")
        return self.logits.hidden

    @property
    def shape(self) -> torch.Size:
        """[scored]."""
        return self.table.score.shape if self.scored is None else self.scored.index.shape

    @property
    def untouched(self) -> bool:
        """Whether no processor changes the logits and nobody watches them, so that they can be read where they lie."""
        return self.pipeline.idle and self.seen is None

    @property
    def settled(self) -> Tensor:
        """[width]: the live rows that are no guesses of the step before."""
        live = self.table.status == Status.LIVE
        return live & (self.table.source < 0) if self.bounds._guesses else live

    def penalised(self) -> Tensor:
        """[scored, vocab]: the logits as a new tensor, less any frequency and presence penalties."""
        logits = self.logits.dense()
        self.pipeline.penalise(logits.view(-1, *logits.shape[-2:]))
        return logits

    def noted(self, scores: Tensor) -> Tensor:
        if self.seen is not None:
            self.seen.copy_(scores)
        return scores

    def note_nan(self, peak: Tensor, settled: Tensor) -> None:
        """A choice among NaN would pass for a sound one, so it fails the request."""
        self.unsound.append((slice(None) if self.place is None else self.place, (peak.isnan() & settled).any(-1)))
