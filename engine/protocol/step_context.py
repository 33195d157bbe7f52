"""The engine's side of a step: what stands behind the `Rows` that a strategy gets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from decodelab.engine.base.graphs import between_graphs
from decodelab.engine.inputs.bounds import Bounds
from decodelab.engine.inputs.request_spec import RequestSpec
from decodelab.engine.models.model import Model
from decodelab.engine.processors.interludes import Current
from decodelab.engine.processors.pipeline import ProcessorPipeline
from decodelab.engine.protocol.host_request import HostBatch, HostRequest
from decodelab.engine.results.user_time import users_time
from decodelab.engine.runner.input_embeddings import InputEmbeddings
from decodelab.engine.state.logits import Logits, unbound
from decodelab.engine.state.lookahead import Lookahead
from decodelab.kernels.row_table import RowTable, Status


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
    current: Current
    counts: RowCounts | None = None  # None under a capturable strategy, whose graph serves any requests
    seen: Tensor | None  # [scored, vocab]: the latest processed scores, if a request asks for them
    ahead: Lookahead
    model: Model
    embeddings: InputEmbeddings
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
        if self.counts is None:
            raise RuntimeError("a capturable strategy cannot take its rows apart, since its graph serves any requests")
        if self.first:
            raise RuntimeError("the rows that extend gives cannot be taken apart")
        parts = _Parts(self, self.specs, self.counts.live.tolist(), self.counts.held.tolist())
        return [_OfRequest(parts, place) for place in range(len(parts.live))]

    def on_host(self, function: Callable[..., object], tensors: Sequence[Tensor], result: Tensor) -> None:
        """As in `Rows.on_host`. It writes to `result`."""
        if self.counts is None and not self.bounds.calls_host:
            raise RuntimeError("under a capturable strategy, rows.on_host needs Bounds(calls_host=True)")
        if self.first:
            raise RuntimeError(
                "the rows that extend gives have no on_host; pass their tensors to that of the first rows"
            )
        current, model = self.current, self.model  # a graph keeps the interlude, which must hold none of its tensors

        def interlude(tokens: Tensor, length: Tensor, result: Tensor, *tensors: Tensor) -> bool:
            specs, held, stats = current.present
            batch = HostBatch(model, specs, held, tokens, length)
            try:
                with users_time(stats):
                    _ask(function, batch.requests(), tensors, result)
            finally:
                batch.expire()
            return True

        between_graphs(interlude, self.table.tokens, self.table.length, result, *tensors)

    def sent(self, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A strategy's `values` on the device. An upload does not wait, unless a graph would keep its host address."""
        return _sent(values, self.model.device, dtype, waits=self.counts is None)

    @property
    def specs(self) -> Sequence[RequestSpec]:
        """Of the whole batch. A capturable strategy must not depend on them."""
        return self.current.present.specs

    @property
    def host(self) -> HostRequest:
        raise RuntimeError("this belongs to one request: read it in step, from rows.unbind() or in rows.on_host")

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
    def idle(self) -> bool:
        """Whether no processor changes the logits."""
        return self.pipeline.idle

    @property
    def untouched(self) -> bool:
        """Whether it is `idle` and nobody watches the logits, so that they can be read where they lie."""
        return self.idle and self.seen is None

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

    def ends(self, parent: Tensor, token: Tensor, ask: Tensor | None = None) -> Tensor:
        """As in `ProcessorPipeline.ends`."""
        return self.pipeline.ends(parent, token, ask)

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
    specs: Sequence[RequestSpec]
    live: list[int]
    held: list[int]

    @cached_property
    def tables(self) -> list[RowTable]:
        return list(map(RowTable._make, zip(*(unbound(column, self.held) for column in self.batch.table), strict=True)))

    @cached_property
    def logits(self) -> list[Logits]:
        return self.batch.logits.unbind(self.live)

    @cached_property
    def hosts(self) -> list[HostRequest]:
        batch = self.batch
        return HostBatch(batch.model, self.specs, self.held, batch.table.tokens, batch.table.length).requests()

    @cached_property
    def shared(self) -> dict[str, object]:
        """The fields that a single request has in common with its batch."""
        return {name: value for name, value in vars(self.batch).items() if name not in vars(_OfRequest)}


class _OfRequest(StepContext):
    """A single request's. It has its batch's fields, except for those below, which cost nothing until they are read."""

    _parts: _Parts
    place: int

    def __init__(self, parts: _Parts, place: int) -> None:
        vars(self).update(parts.shared, place=place, _parts=parts)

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

    # Most steps need no more of the pipeline and the logits than these, for which the batch's will do.

    @property
    def shape(self) -> torch.Size:
        return torch.Size([self._parts.live[self.place]])

    @property
    def idle(self) -> bool:
        return self._parts.batch.idle

    def ends(self, parent: Tensor, token: Tensor, ask: Tensor | None = None) -> Tensor:
        whole = self._parts.batch.pipeline
        return super().ends(parent, token, ask) if whole.interludes else whole.ends(parent, token, first=self.place)

    @property
    def host(self) -> HostRequest:
        return self._parts.hosts[self.place]

    def on_host(self, function: Callable[..., object], tensors: Sequence[Tensor], result: Tensor) -> None:
        _ask(function, [self.host], [one[None] for one in tensors], result[None])


def _ask(
    function: Callable[..., object], requests: list[HostRequest], tensors: Sequence[Tensor], result: Tensor
) -> None:
    """`function` gets no padding, and copies that it may keep, since the tensors of a graph last only for its step."""
    result = result[: len(requests)]
    found = function(requests, *(one[: len(requests)].clone() for one in tensors))
    if not isinstance(found, Tensor):
        raise TypeError(f"the function of rows.on_host must return a tensor, not {type(found).__name__}")
    if found.shape != result.shape:
        raise ValueError(
            f"the function of rows.on_host must return the shape {list(result.shape)}, not {list(found.shape)}"
        )
    if not torch.can_cast(found.dtype, result.dtype):
        raise TypeError(f"the function of rows.on_host must return {result.dtype}, not {found.dtype}")
    result.copy_(_sent(found.detach(), result.device, result.dtype, waits=False))


def _sent(values: Tensor, device: torch.device, dtype: torch.dtype | None, waits: bool) -> Tensor:
    if values.device == device:
        return values if dtype in (None, values.dtype) else values.to(dtype)
    waits = waits or not values.is_cpu or values.is_pinned()  # its owner may write to it next
    return values.to(device, dtype, non_blocking=not waits)
