"""The rows of all running requests, as the device holds them."""

import math
from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Status(IntEnum):
    """What became of a branch. A request's rows are sorted by it."""

    LIVE = 0
    PARKED = 1
    FINISHED = 2
    DROPPED = 3


class RowTable(NamedTuple):
    """One entry for each row: [capacity] for the whole engine, or [requests, width] for one step.

    A path starts with the prompt's last token, so a request's first step is a step like any other. Past its end,
    `tokens` and `slots` are zero, and so are the slots behind a sliding pool's window. The pools are the model's and
    then its companions'. Row 0 of the engine's table is never live, and pads every batch.
    """

    tokens: Tensor  # [..., span]
    slots: Tensor  # [..., pools, span]: where the path's keys are; a parked row's last token may have none yet
    length: Tensor  # generated tokens: the index of the path's last entry
    status: Tensor
    score: Tensor  # -inf unless live or parked
    node: Tensor  # the path's end in the request's tree; -1 is the prompt
    branch: Tensor  # which branch of the step before it was; -1 for the prompt
    source: Tensor  # the row whose logits, in this same pass, give its last token a log-probability; else -1

    @classmethod
    def empty(cls, capacity: int, pools: int, span: int, device: torch.device) -> "RowTable":
        def filled(value: float, *shape: int) -> Tensor:
            dtype = torch.int64 if isinstance(value, int) else torch.float32
            return torch.full((capacity, *shape), value, dtype=dtype, device=device)

        dropped = int(Status.DROPPED)
        return cls(
            filled(0, span),
            filled(0, pools, span),
            filled(0),
            filled(dropped),
            filled(-math.inf),
            filled(-1),
            filled(-1),
            filled(-1),
        )

    def narrow(self, pools: int, span: int) -> "RowTable":
        """A view with fewer pools and shorter paths."""
        return self._replace(tokens=self.tokens[..., :span], slots=self.slots[..., :pools, :span])

    def write(self, rows: Tensor, values: "RowTable") -> None:
        for column, value in zip(self, values, strict=True):
            column[rows] = value

    def clear(self, rows: Tensor) -> None:
        self.write(rows, RowTable.empty(1, self.slots.shape[1], self.slots.shape[2], rows.device))

    def start(self, rows: Tensor, first: Tensor, token: Tensor, slot: Tensor) -> None:
        """Clear `rows`, then make each of `first` a live row that holds one token, with `slot` [first, pools]."""
        self.clear(rows)
        self.tokens[first, 0] = token
        self.slots[first, : slot.shape[1], 0] = slot
        self.status.index_fill_(0, first, Status.LIVE)
        self.score.index_fill_(0, first, 0.0)


def read_rows(table: RowTable, rows: Tensor) -> RowTable:
    """A copy of those `rows` [...] of the engine's table."""
    return RowTable(*(column[rows] for column in table))


def take(values: Tensor, index: Tensor) -> Tensor:
    """`values` [requests, n, ...] at `index` [requests, m], as [requests, m, ...]."""
    rest = values.shape[2:]
    return values.gather(1, index.view(*index.shape, *[1] * len(rest)).expand(*index.shape, *rest))


class Lineage:
    """What branches descend from. `parent` [requests, branches] names one of `width` rows or, past those, another
    branch, in chains of at most `chain`.
    """

    def __init__(self, parent: Tensor, width: int, chain: int) -> None:
        self._width, self._path = width, None
        if chain > 1:
            node = torch.arange(width + parent.shape[1], device=parent.device).expand(len(parent), -1)
            above = torch.cat([node[:, :width], parent.clamp(0, node.shape[1] - 1)], 1)  # a row is its own parent
            path = [node[:, width:]]
            for _ in range(chain):
                path.append(above.gather(1, path[-1]))
            parent, self._path = path.pop(), torch.stack(path, 2)
        self._row = parent.clamp(0, width - 1)

    def inherit(self, values: Tensor) -> Tensor:
        """The rows' `values` [requests, width, ...], for each branch."""
        return take(values, self._row)

    def inherit_all(self, named: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: self.inherit(values) for name, values in named.items()}

    def along(self, values: Tensor) -> Tensor:
        """[requests, branches, chain, ...]: the branches' own `values` for each one and those above it, then zeros."""
        if self._path is None:
            return values[:, :, None]
        padded = pad(values, (0, 0) * (values.ndim - 2) + (self._width, 0))
        return take(padded, self._path.flatten(1)).unflatten(1, self._path.shape[1:])
