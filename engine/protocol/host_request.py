"""What a strategy's Python can know of one request in a step: its memory, and its rows' paths and texts."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import Tensor

from decodelab.engine.base import checks
from decodelab.engine.base.constants import KEEP
from decodelab.engine.base.errors import no_tokenizer
from decodelab.engine.inputs.request import Request
from decodelab.engine.inputs.request_spec import RequestSpec
from decodelab.engine.models.model import Model
from decodelab.engine.results.compute import Meter, meter_of
from decodelab.engine.results.output_text import OutputText, output_text_of
from decodelab.engine.state.prompt_states import prompt_states
from decodelab.engine.text.spelling import continuation


class HostBatch:
    """What the requests of a step fetch or compute together, when the first of them needs it."""

    def __init__(
        self, model: Model, specs: Sequence[RequestSpec], held: Sequence[int], tokens: Tensor, length: Tensor
    ) -> None:
        """Each request has `held` rows. `tokens` and `length` are as in their `RowTable`, which may be padded."""
        self.model, self.specs, self._held = model, specs, held
        self._table: tuple[Tensor, Tensor] | None = tokens, length

    def requests(self) -> list["HostRequest"]:
        return [HostRequest(self, place) for place in range(len(self.specs))]

    def expire(self) -> None:
        """The memory of the row table is about to serve something else."""
        self._table = None

    @cached_property
    def paths(self) -> tuple[np.ndarray, list[list[int]]]:
        """The generated tokens [requests, width, longest], and the lengths of the rows that are held."""
        if self._table is None:
            raise RuntimeError("the rows of a request can be read only until the function of rows.on_host returns")
        tokens, length = self._table
        lengths = [own[:held] for own, held in zip(length.tolist(), self._held, strict=False)]
        return tokens[: len(lengths), :, 1 : 1 + max(map(max, lengths))].cpu().numpy(), lengths


class HostRequest:
    """One request, as the function of `Rows.on_host` gets it. A single request's `Rows` has the same members."""

    def __init__(self, batch: HostBatch, place: int) -> None:
        self._batch, self._place, self._spec = batch, place, batch.specs[place]

    @property
    def request(self) -> Request:
        """The request as the caller gave it."""
        return self._spec.request

    @property
    def prompt_ids(self) -> list[int]:
        return self._spec.prompt_ids

    @property
    def memory(self) -> Any:
        """What the strategy's `prepare_request` returned for the request."""
        return self._spec.prepared

    def path(self, row: int, token: int = KEEP) -> list[int]:
        """A row's generated tokens; with one more `token` unless that is KEEP."""
        tokens, lengths = self._batch.paths
        own, token = lengths[self._place], int(token)
        row = range(len(own))[row]  # as an index into the rows that it holds
        ids = tokens[self._place, row, : own[row]].tolist()
        if token >= 0:
            ids.append(token)
        return ids

    def text(self, row: int, token: int = KEEP, *, finished: bool = False) -> str:
        """What `path(row, token)` adds to the prompt's text.

        With `finished` it is the text of an output that ends here, which is cut before a stop string.
        """
        return self.text_of(self.path(row, token), finished)

    @property
    def text_of(self) -> Callable[[list[int], bool], str]:
        """Gives the `text` of a path, finished or not. Unlike the rows, it may outlive the step."""
        return partial(_text_of, self._output_text)

    def spell(self, row: int, text: str) -> list[int]:
        """The tokens that add just `text` to a row, as for `Branches.then`."""
        return continuation(self._output_text.start.detokenizer, self._spec.prompt + self.path(row), text)

    def prompt_hidden(self, layer: int) -> Tensor:
        """[tokens, hidden]: as `Rows.hidden`, for the prompt up to its last token, which is the first row."""
        batch = self._batch
        if not self._spec.bounds.reads_hidden:
            raise RuntimeError("hidden states need Bounds(reads_hidden=True)")
        layer = layer_number(layer, batch.model.empty_hidden(0).shape[1] - 1)
        key = "hidden", layer
        if key not in self._spec.memory:
            lacking = [spec for spec in dict.fromkeys(batch.specs) if key not in spec.memory]
            for spec, states in prompt_states(batch.model, lacking, layer):
                spec.memory[key] = states
        return self._spec.memory[key]

    @property
    def _output_text(self) -> OutputText:
        if (reader := output_text_of(self._spec)) is None:
            raise no_tokenizer(f"the text that {type(self._spec.strategy).__name__} reads")
        return reader


def meter_for(request: HostRequest) -> Meter:
    return meter_of(request._spec)


def layer_number(layer: int, layers: int) -> int:
    """From 0 to `layers`. A negative `layer` counts from the end."""
    return checks.integer("the layer", layer, -layers - 1, layers) % (layers + 1)


def _text_of(reader: OutputText, ids: list[int], finished: bool) -> str:
    return reader.final(ids)[0] if finished and reader.stops else reader.growing(ids)
