"""The checksum of any number of tensors in one Triton launch. See the torch version for the method."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from decodelab.kernels.checksum import SHIFT, WORDS, factors, words

_COLUMNS, _SHARES = 2048, 64


@triton.jit(do_not_specialize=["count"])
def _add_lines(lines: tl.tensor, count: tl.tensor, total: tl.tensor, SHIFT: tl.constexpr, N: tl.constexpr) -> None:
    """`lines` [count, 3] has each one's address, length and factor."""
    column = tl.program_id(0) * N + tl.arange(0, N)
    part = tl.zeros([N], tl.int32)
    for line in range(tl.program_id(1), count, tl.num_programs(1)):
        start = tl.load(lines + 3 * line).to(tl.pointer_type(tl.int32))
        x = tl.load(start + column, column < tl.load(lines + 3 * line + 1), 0)
        part += (x ^ (x >> SHIFT)) * tl.load(lines + 3 * line + 2).to(tl.int32)
    tl.atomic_add(total + column, part)


def checksum(tensors: Sequence[Tensor]) -> Tensor:
    """See the torch version."""
    whole = [t if t.is_contiguous() and not (t.nbytes % 4 or t.data_ptr() % 4) else words(t) for t in tensors]
    lines = _lines(tuple((tensor.data_ptr(), tensor.nbytes // 4) for tensor in whole))
    lines = lines.to(tensors[0].device, non_blocking=True)
    total = torch.zeros(WORDS, dtype=torch.int32, device=lines.device)
    _add_lines[WORDS // _COLUMNS, min(_SHARES, len(lines))](lines, len(lines), total, SHIFT=SHIFT, N=_COLUMNS)
    return total


@functools.lru_cache(8)
def _lines(places: tuple[tuple[int, int], ...]) -> Tensor:
    """Kept on the host, so that a closed engine leaves nothing on the device."""
    address, size = np.array(places).T
    counts = -(-size // WORDS)
    owner = np.repeat(np.arange(len(places)), counts)
    start = (np.arange(len(owner)) - (counts.cumsum() - counts)[owner]) * WORDS
    lines = np.stack([address[owner] + 4 * start, size[owner] - start, factors(len(owner)).numpy()], 1)
    return torch.from_numpy(lines)
