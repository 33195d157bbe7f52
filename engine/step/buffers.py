"""The tables on the device that a loop's graphs read and write."""

import torch
from torch import Tensor

from decodelab.engine.base.graphs import Graphs
from decodelab.engine.base.staging import padded_size
from decodelab.engine.models.model import Model
from decodelab.engine.processors.params import ProcessorParams
from decodelab.engine.scheduling.embedding_store import EmbeddingStore
from decodelab.engine.scheduling.roster import Roster
from decodelab.kernels.row_table import RowTable
from decodelab.kernels.sizes import power_of_two

LEAST_TOKEN_BUFFER = 2**16
# On a GPU the table starts with room for long paths, within 64 MiB, or a long run would drop its graphs many times.
_SPARE_SPAN, _SPARE_ENTRIES = 2**13, 2**22


class GraphBuffers:
    """Each grows with its use, and keeps what it holds. Graphs have their addresses, so growing drops the graphs."""

    def __init__(self, model: Model) -> None:
        self.model, self.graphs = model, Graphs(model.device)
        self.table = RowTable.empty(1, 0, 1, model.device)
        self.finished = torch.zeros_like(self.table.length)  # of each job, at its first row
        self.token_buffer = torch.zeros(LEAST_TOKEN_BUFFER, dtype=torch.int32, device=model.device)
        self._logits = torch.empty((0, model.vocab), dtype=model.dtype, device=model.device)
        self._hidden: Tensor | None = None
        self._embeddings: EmbeddingStore | None = None
        self._span = 1  # the longest that was asked for

    def fit_table(self, rows: int = 0, pools: int = 0, span: int = 0) -> None:
        """`rows` does not count row 0."""
        old, (capacity, old_pools, room) = self.table, self.table.slots.shape
        used, self._span = self._span, max(self._span, span)
        if rows < capacity and pools <= old_pools and span <= room:
            return
        self.graphs.clear()
        grown = max(capacity, power_of_two(rows) + 1)
        spare = min(_SPARE_SPAN, _SPARE_ENTRIES // (grown - 1)) + 1 if self.model.device.type == "cuda" else 0
        table = RowTable.empty(grown, max(pools, old_pools), max(self._span, spare), self.model.device)
        for column, values in zip(table.narrow(old_pools, used), old.narrow(old_pools, used), strict=True):
            column[:capacity] = values
        self.table, self.finished = table, lengthened(self.finished, grown)
        if self._embeddings:
            self._embeddings.fit(table)

    def embeddings(self, roster: Roster) -> EmbeddingStore | None:
        """Where the embeddings of its rows lie. None as long as its strategy has given none."""
        return self._embeddings if self._embeddings and self._embeddings.serves(roster) else None

    def keep_embeddings(self, roster: Roster, size: int) -> EmbeddingStore:
        """Its strategy has given its first."""
        self._embeddings = self._embeddings or EmbeddingStore(size, self.model.dtype, self.table, self.graphs)
        self._embeddings.serve(roster)
        return self._embeddings

    def send(self, params: ProcessorParams) -> None:
        """Bring the token buffer up to date."""
        if not len(new := params.take_new()):
            return
        if params.size > len(self.token_buffer):
            self.graphs.clear()
            self.token_buffer = lengthened(self.token_buffer, power_of_two(params.size))
        self.token_buffer[params.size - len(new) : params.size].copy_(torch.from_numpy(new), non_blocking=True)

    def logits(self, rows: int) -> Tensor:
        """Where a forward graph leaves the logits of so many `rows` for the step graphs."""
        if rows > len(self._logits):
            self.graphs.clear()
            self._logits = self._logits.new_empty((_roomy(rows), self.model.vocab))
        return self._logits

    def hidden(self, rows: int) -> Tensor:
        """Like `logits`, for the strategies that read hidden states."""
        if self._hidden is None or rows > len(self._hidden):
            self.graphs.clear()
            self._hidden = self.model.empty_hidden(_roomy(rows))
        return self._hidden


def lengthened(table: Tensor, lines: int) -> Tensor:
    """`table` with zeros added, up to so many `lines`."""
    return torch.cat([table, table.new_zeros((lines - len(table), *table.shape[1:]))])


def _roomy(rows: int) -> int:
    return power_of_two(rows) if rows <= 1024 else padded_size(rows + rows // 8)
