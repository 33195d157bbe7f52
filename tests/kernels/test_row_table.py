import pytest
import torch

from decodelab.kernels.row_table import RowTable
from tests.models import DEVICE


@pytest.mark.parametrize(("pools", "span"), [(0, 5), (2, 17), (3, 1030)])
def test_rows_are_read_from_a_narrowed_table(kernels, pools, span):
    torch.manual_seed(0)
    table = RowTable(*(column.random_(-5, 99) for column in RowTable.empty(7, 3, 1030, DEVICE))).narrow(pools, span)
    rows = torch.tensor([[6, 0, 3], [3, 1, 2]], device=DEVICE)[:, :2]
    for read, column in zip(kernels.read_rows(table, rows), table, strict=True):
        assert read.dtype == column.dtype
        assert torch.equal(read, column[rows])
