"""Where a step leaves the device for the user's Python. A step that is captured has a graph on either side."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from decodelab.engine.base.graphs import between_graphs
from decodelab.engine.inputs.request_spec import RequestSpec
from decodelab.engine.processors import host_rows
from decodelab.engine.processors.callbacks import Callbacks
from decodelab.engine.results.result import Stats
from decodelab.kernels.row_table import RowTable


class Present(NamedTuple):
    """The jobs of a step, for a strategy's own Python."""

    specs: Sequence[RequestSpec]
    held: Sequence[int]  # how many rows each has
    stats: Stats  # of their call


class Current:
    """What belongs to a group's present step. Its graphs serve later steps and calls, and so find that here."""

    callbacks: Callbacks  # if the requests call Python
    present: Present  # if the strategy may

    def clear(self) -> None:
        """The step is over. An idle group must keep no request alive."""
        for name in ("callbacks", "present"):
            vars(self).pop(name, None)


@dataclass(frozen=True)
class Interludes:
    current: Current
    own: RowTable  # the rows that the host knows already; for any others it waits
    seen: Tensor | None  # [jobs, scored, vocab]: the latest processed scores, if a request asks for them
    job: int | None = None  # if the rows are those of a single job

    @property
    def guarded(self) -> list[bool]:
        guarded = self.current.callbacks.guarded
        return guarded if self.job is None else guarded[self.job : self.job + 1]

    def constrain(self, table: RowTable, scores: Tensor, lost: Tensor | None) -> None:
        if self.current.callbacks.kinds.constrain:
            self._call(Callbacks.constrain, table, scores, lost)

    def process(self, table: RowTable, scores: Tensor, lost: Tensor | None) -> None:
        if self.current.callbacks.kinds.process:
            self._call(Callbacks.process, table, scores, lost)

    def stop(self, table: RowTable, ended: Tensor, parent: Tensor, token: Tensor, ask: Tensor | None) -> None:
        if self.current.callbacks.kinds.stop:
            self._call(Callbacks.stop, table, ended, parent, token, ask, self.seen)

    def _call(self, method: Callable[..., None], table: RowTable, *tensors: Tensor | None) -> None:
        current, job, width = self.current, self.job, table.status.shape[1]
        unknown = None if table is self.own else host_rows.columns_of(table)

        def interlude(unknown: Tensor | None, *given: Tensor | None) -> bool:
            callbacks = current.callbacks if job is None else current.callbacks.of_job(job, width)
            if unknown is not None:
                callbacks = callbacks.at(host_rows.fetch(unknown)())
            method(callbacks, *given)
            return True

        between_graphs(interlude, unknown, table.tokens, *tensors)
