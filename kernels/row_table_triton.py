"""Reading rows of the row table in one Triton launch, where torch takes one for each column."""

import triton
import triton.language as tl
from torch import Tensor

from decodelab.kernels.row_table import RowTable

_DEPTHS = 1024  # of a path, in one program


@triton.jit(do_not_specialize=["span", "pools", "full_span", "all_pools"])
def _read(
    index: tl.tensor,
    table: tl.tuple,
    out: tl.tuple,
    span: tl.tensor,
    pools: tl.tensor,
    full_span: tl.tensor,
    all_pools: tl.tensor,
    D: tl.constexpr,
) -> None:
    """`table` and `out` have the columns of a `RowTable`, of which the first two hold paths."""
    place, depth = tl.program_id(0).to(tl.int64), tl.program_id(1) * D + tl.arange(0, D)
    row, inside = tl.load(index + place), depth < span
    path = tl.load(table[0] + row * full_span + depth, inside)
    numbers = [tl.load(table[column] + row) for column in (2, 3, 4, 5, 6, 7)]
    for pool in range(pools):
        slots = tl.load(table[1] + (row * all_pools + pool) * full_span + depth, inside)
        tl.store(out[1] + (place * pools + pool) * span + depth, slots, inside)
    tl.store(out[0] + place * span + depth, path, inside)
    for column in tl.static_range(2, 8):
        tl.store(out[column] + place, numbers[column - 2], tl.program_id(1) == 0)


def read_rows(table: RowTable, rows: Tensor) -> RowTable:
    """See the torch version."""
    out = RowTable(*(column.new_empty((*rows.shape, *column.shape[1:])) for column in table))
    (_, pools, span), full_span = table.slots.shape, table.tokens.stride(0)
    sizes = span, pools, full_span, table.slots.stride(0) // full_span
    _read[rows.numel(), triton.cdiv(span, _DEPTHS)](rows.contiguous(), tuple(table), tuple(out), *sizes, D=_DEPTHS)
    return out
