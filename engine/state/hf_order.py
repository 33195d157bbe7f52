"""The order in which HF would hold a request's rows."""

import torch
from torch import Tensor

from decodelab.kernels.row_table import Status


def hf_order(status: Tensor, branch: Tensor, count: int, lanes: bool) -> tuple[Tensor, Tensor]:
    """For each of the `count` rows that HF would hold, the row that stands for it and whether that is real.

    All are [requests, ...]. With `lanes`, place i is the row that branch i made, and at the start the prompt's row.
    A place that is not real gets row 0.
    """
    column = torch.arange(status.shape[1], device=status.device)
    row = column.where(status == Status.LIVE, -1)
    place = branch.clamp(0, count - 1) if lanes else column.expand_as(row)
    order = row.new_full((len(row), count), -1).scatter_reduce_(1, place, row, "amax")
    if lanes:
        order = order.where(branch[:, :1] >= 0, row[:, :1])
    return order.clamp(min=0), order >= 0
