"""What the host must know of some rows before it can show them to the caller's Python."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from decodelab.kernels.row_table import RowTable


class HostRows(NamedTuple):
    """Columns of a `RowTable`, each [jobs, width]."""

    status: np.ndarray
    length: np.ndarray
    branch: np.ndarray
    node: np.ndarray

    def at(self, index: object) -> "HostRows":
        return HostRows(*(column[index] for column in self))  # type: ignore[call-overload]


def columns_of(table: RowTable) -> Tensor:
    return torch.stack([getattr(table, name) for name in HostRows._fields])


def fetch(columns: Tensor) -> Callable[[], HostRows]:
    """Send `columns` [4, jobs, width] to the host. The result waits for them, and for no work launched after them."""
    sent = columns.to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream().record_event() if columns.is_cuda else None

    def wait() -> HostRows:
        if arrived is not None:
            arrived.synchronize()
        return HostRows(*sent.numpy())

    return wait
