"""The engine's side of a step: what stands behind the `Rows` that a strategy gets."""

from collections.abc import Sequence
from dataclasses import dataclass, field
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
from decodelab.engine.state.logits import Logits, unbound
from decodelab.engine.state.lookahead import Lookahead
from decodelab.engine.state.prompt_states import prompt_states
from decodelab.kernels.row_table import RowTable, Status

_ONE_REQUEST = "this belongs to one request: read it in step, or from rows.unbind()"


class RowCounts(NamedTuple):
    """What the host knows of a batch's requests before their step. Each is [requests], in int64."""

    live: np.ndarray
    parked: np.ndarray
    finished: np.ndarray
    seed: np.ndarray

    @property
    def held(self) -> np.ndarray:
        return self.live + self.parked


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

    def unbind(self) -> list["StepContext"]:
        """Each request's, with exactly its rows."""
        if self.counts is None or self.specs is None:
            raise RuntimeError("a capturable strategy cannot take its rows apart, since its graph serves any requests")
        if self.first:
            raise RuntimeError("the rows that extend gives cannot be taken apart")
        parts = _Parts(self, self.counts.live.tolist(), self.counts.held.tolist())
        return [_OfRequest(parts, place, spec) for place, spec in enumerate(self.specs)]

    def sent(self, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A strategy's `values` on the device. An upload does not wait, unless a graph would keep its host address."""
        device = self.model.device
        if values.device == device:
            return values if dtype in (None, values.dtype) else values.to(dtype)
        waits = self.counts is None or not values.is_cpu or values.is_pinned()  # its owner may write to it next
        return values.to(device, dtype, non_blocking=not waits)

    @property
    def spec(self) -> RequestSpec:
        raise RuntimeError(_ONE_REQUEST)

    @property
    def output_text(self) -> OutputText:
        if (reader := output_text_of(self.spec)) is None:
            raise ValueError(f"{type(self.spec.strategy).__name__} reads text, which needs Engine(model, tokenizer)")
        return reader

    def path(self, row: int) -> list[int]:
        """The generated tokens of a single request's row."""
        raise RuntimeError(_ONE_REQUEST)

    def prompt_hidden(self, layer: int) -> Tensor:
        """A single request's."""
        raise RuntimeError(_ONE_REQUEST)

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

    def log_softmax(self) -> Tensor:
        return self.penalised().log_softmax(-1) if self.pipeline.counts else self.logits.log_softmax()

    def noted(self, scores: Tensor) -> Tensor:
        if self.seen is not None:
            self.seen.copy_(scores)
        return scores

    def note_nan(self, peak: Tensor, settled: Tensor) -> None:
        """A choice among NaN would pass for a sound one, so it fails the request."""
        self.unsound.append((slice(None) if self.place is None else self.place, (peak.isnan() & settled).any(-1)))


@dataclass(frozen=True, eq=False)
class _Parts:
    """A batch taken apart, one operation for each tensor, when the first of its requests needs that part."""

    batch: StepContext
    live: list[int]
    held: list[int]

    @cached_property
    def tables(self) -> list[RowTable]:
        return list(map(RowTable._make, zip(*(unbound(column, self.held) for column in self.batch.table), strict=True)))

    @cached_property
    def logits(self) -> list[Logits]:
        return self.batch.logits.unbind(self.live)

    @cached_property
    def paths(self) -> tuple[np.ndarray, list[list[int]]]:
        """On the host: the generated tokens [requests, width, longest], and the lengths of the rows that are held."""
        table = self.batch.table
        lengths = [own[:held] for own, held in zip(table.length.tolist(), self.held, strict=True)]
        return table.tokens[..., 1 : 1 + max(map(max, lengths))].cpu().numpy(), lengths


class _OfRequest(StepContext):
    """A single request's. It has its batch's fields, except for those below, which cost nothing until they are read."""

    _parts: _Parts
    _spec: RequestSpec
    place: int

    def __init__(self, parts: _Parts, place: int, spec: RequestSpec) -> None:
        shared = {name: value for name, value in vars(parts.batch).items() if name not in vars(_OfRequest)}
        vars(self).update(shared, place=place, specs=[spec], _parts=parts, _spec=spec)

    @cached_property
    def table(self) -> RowTable:
        return self._parts.tables[self.place]

    @cached_property
    def scored(self) -> Logits:
        return self._parts.logits[self.place]

    @cached_property
    def pipeline(self) -> ProcessorPipeline:
        return self._parts.batch.pipeline.of_request(self.place, self._parts.held[self.place])

    @cached_property
    def seen(self) -> Tensor | None:
        seen = self._parts.batch.seen
        return None if seen is None else seen[self.place, : self._parts.live[self.place]]

    @cached_property
    def sample(self) -> Tensor:
        return self._parts.batch.sample[self.place]

    @cached_property
    def first_lane(self) -> Tensor | int:
        first = self._parts.batch.first_lane
        return first if isinstance(first, int) else first[self.place]

    @property
    def spec(self) -> RequestSpec:
        return self._spec

    def path(self, row: int) -> list[int]:
        tokens, lengths = self._parts.paths
        row = range(len(lengths[self.place]))[row]  # as an index into the rows that it holds
        return tokens[self.place, row, : lengths[self.place][row]].tolist()

    def prompt_hidden(self, layer: int) -> Tensor:
        """Those of the other requests in its batch are computed with it."""
        key = "hidden", layer
        if key not in self._spec.memory:
            lacking = [spec for spec in dict.fromkeys(self._parts.batch.specs or ()) if key not in spec.memory]
            for spec, states in prompt_states(self.model, lacking, layer):
                spec.memory[key] = states
        return self._spec.memory[key]
