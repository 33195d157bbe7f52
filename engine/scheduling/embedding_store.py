"""The embeddings that strategies gave in place of tokens' own, for as long as any row's path has those tokens.

Keys and values cannot stand in for them, since a preempted job gives its blocks up, and a window leaves them behind.
"""

import weakref

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from decodelab.engine.base.constants import KEEP
from decodelab.engine.base.graphs import Graphs
from decodelab.engine.base.staging import upload
from decodelab.engine.protocol.branches import Branches
from decodelab.engine.scheduling.roster import Roster
from decodelab.kernels.fork import Forked
from decodelab.kernels.row_table import Lineage, RowTable, Status, take

# Growing drops the graphs, and collecting waits for the device. So there is room for so many steps, within these bytes.
_SPARE_STEPS, _SPARE_BYTES = 128, 2**26


class EmbeddingStore:
    """Each embedding lies in a line of `vectors`, and `paths` has each token's line, or 0 if it has none.

    A fork copies `paths`, and never a vector. Steps take lines from a list on the device. The host knows only how many
    they may have taken, and before the list could run out it collects those that no row reaches any more.
    """

    def __init__(self, size: int, dtype: torch.dtype, table: RowTable, graphs: Graphs) -> None:
        self._table, self._graphs = table, graphs
        self._rosters = weakref.WeakSet[Roster]()  # those whose rows have paths; the others' are arbitrary
        self.vectors = table.tokens.new_zeros((1, size), dtype=dtype)  # line 0 is scratch
        self.paths = torch.zeros_like(table.tokens)  # [capacity, span], as the row table's tokens
        self._free, self._taken = table.tokens.new_zeros(1), table.tokens.new_zeros(())
        self._left = 0  # free lines, at least

    def serves(self, roster: Roster) -> bool:
        return roster in self._rosters

    def serve(self, roster: Roster) -> None:
        """Its strategy has given its first embedding."""
        self.clear(upload({"rows": _rows_of(roster)}, self.paths.device)["rows"])
        self._rosters.add(roster)

    def clear(self, rows: Tensor) -> None:
        self.paths.index_fill_(0, rows, 0)

    def fit(self, table: RowTable) -> None:
        """The row table has been replaced, and the graphs dropped."""
        (rows, span), (old_rows, old_span) = table.tokens.shape, self.paths.shape
        self._table, self.paths = table, pad(self.paths, (0, span - old_span, 0, rows - old_rows))

    def reserve(self, count: int) -> None:
        """The next step may make so many rows. No graph may hold this."""
        if self._left < count:
            self._collect(count)
        self._left -= count

    def follow(self, rows: Tensor, old: RowTable, branches: Branches, forked: Forked, chain: int) -> Tensor:
        """Fork the paths of `rows` [requests, width], which were `old`, and store the embeddings of `branches`.

        Returns whether each request got any.
        """
        span, order, lineage = old.tokens.shape[2], forked.order, Lineage(branches.parent, rows.shape[1], chain)
        paths, held = lineage.inherit(self.paths[:, :span][rows]), forked.links[..., 2] <= Status.PARKED
        new = torch.zeros_like(rows, dtype=torch.bool)
        if branches.embedding is not None:
            grows = branches.token != KEEP
            new = take(held & grows if branches.embedded is None else held & grows & branches.embedded, order)
            lines = self._take(new)
            self.vectors[lines] = take(branches.embedding, order).to(self.vectors.dtype)
            # Paths are zero past their end. Unlike a sum, the maximum is a line even in a faulty chain.
            end = (lineage.inherit(old.length) + lineage.along(grows).sum(2)).clamp(max=span - 1)
            added = torch.zeros_like(end).scatter_(1, order, lines)
            paths.scatter_reduce_(2, lineage.along(end), lineage.along(added), "amax")
        self.paths[:, :span][rows] = take(paths * held[..., None], order)
        return new.any(1)

    def _take(self, wanted: Tensor) -> Tensor:
        """A free line for each of `wanted`, and 0 for the others."""
        place = self._taken + wanted.flatten().cumsum(0)
        self._taken.copy_(place[-1])
        return self._free[(place - 1).clamp(0, len(self._free) - 1)].view_as(wanted) * wanted

    def _collect(self, count: int) -> None:
        """List the lines that no row reaches, and add more if they would not last long at `count` for each step."""
        rows = upload({"rows": np.concatenate([*map(_rows_of, self._rosters)])}, self.paths.device)["rows"]
        held = self.paths[rows] * (self._table.status[rows] <= Status.PARKED)[:, None]
        reached = torch.zeros_like(self._free, dtype=torch.bool).index_fill_(0, held.flatten(), True)
        reached[:1] = True
        used = int(reached.sum())
        spare = max(used // 2, 2 * count, min(_SPARE_STEPS * count, _SPARE_BYTES // self.vectors[0].nbytes))
        if len(reached) - used < spare // 2:
            self._graphs.clear()
            added = used + spare - len(reached)
            self.vectors, self._free = pad(self.vectors, (0, 0, 0, added)), pad(self._free, (0, added))
            reached = pad(reached, (0, added))
        self._free.copy_(reached.to(torch.uint8).argsort(stable=True))
        self._taken.zero_()
        self._left = len(reached) - used


def _rows_of(roster: Roster) -> np.ndarray:
    """Those of all its jobs that have started, also if they are preempted."""
    return roster.rows(np.fromiter(roster.jobs, np.int64)).ravel()
