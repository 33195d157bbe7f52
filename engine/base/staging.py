"""Small host arrays on their way to the device: padded to a few sizes, and sent in one copy."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

Arrays = Mapping[str, np.ndarray]
Tensors = Mapping[str, Tensor]

# Up to 128 rows a matmul waits for its weights, and padding is nearly free. Beyond that, rows cost time.
_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 160)


def padded_size(n: int) -> int:
    """The next of a few sizes, so that a draining batch meets few shapes."""
    return next((size for size in _SIZES if size >= n), -(-n // 64) * 64)


def power_of_two(n: int) -> int:
    return 1 << max(0, n - 1).bit_length()


def pad_lines(array: np.ndarray, lines: int) -> np.ndarray:
    """`array` with zeros added, up to `lines` along its first axis."""
    padded = np.zeros((lines, *array.shape[1:]), np.int64)
    padded[: len(array)] = array
    return padded


def stacked(lines: Sequence[np.ndarray], width: int) -> np.ndarray:
    """[lines, width], padded with zeros."""
    table = np.zeros((len(lines), width), np.int64)
    for index, line in enumerate(lines):
        table[index, : len(line)] = line
    return table


def upload(arrays: Arrays, device: torch.device) -> Tensors:
    """Integer arrays as int64 tensors, in one copy that does not wait for the device."""
    return unpack(pack(arrays, device).to(device, non_blocking=True), arrays)


def _spans(arrays: Arrays) -> Iterator[tuple[str, np.ndarray, slice]]:
    start = 0
    for name, array in arrays.items():
        yield name, array, slice(start, start + array.size)
        start += array.size + array.size % 2  # Triton compiles again for a pointer that is not 16-byte aligned


def pack(arrays: Arrays, device: torch.device) -> Tensor:
    size = sum(array.size + 1 for array in arrays.values())
    packed = torch.empty(size, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    view = packed.numpy()
    for _, array, span in _spans(arrays):
        view[span] = array.ravel()
    return packed


def unpack(packed: Tensor, arrays: Arrays) -> Tensors:
    return {name: packed[span].view(array.shape) for name, array, span in _spans(arrays)}
