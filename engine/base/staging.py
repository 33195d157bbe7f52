"""Small host arrays on their way to the device: padded to a few sizes, and sent in one copy."""

from collections.abc import Mapping, Sequence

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


def padded(arrays: Arrays, lines: int) -> dict[str, np.ndarray]:
    """Each of `arrays` with zeros added, up to `lines` along its first axis."""
    result = dict(arrays)
    for name, array in arrays.items():
        if len(array) < lines:
            result[name] = np.zeros((lines, *array.shape[1:]), np.int64)
            result[name][: len(array)] = array
    return result


def stacked(lines: Sequence[np.ndarray], width: int) -> np.ndarray:
    """[lines, width], padded with zeros."""
    table = np.zeros((len(lines), width), np.int64)
    for index, line in enumerate(lines):
        table[index, : len(line)] = line
    return table


def upload(arrays: Arrays, device: torch.device) -> Tensors:
    """Integer arrays as int64 tensors, in one copy that does not wait for the device."""
    return unpack(pack(arrays, device).to(device, non_blocking=True), arrays)


def _sizes(arrays: Arrays) -> list[int]:
    """Each is even, since Triton compiles again for a pointer that is not 16-byte aligned."""
    return [array.size + array.size % 2 for array in arrays.values()]


def pack(arrays: Arrays, device: torch.device) -> Tensor:
    sizes, start = _sizes(arrays), 0
    packed = torch.empty(sum(sizes), dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    view = packed.numpy()
    for array, size in zip(arrays.values(), sizes, strict=True):
        view[start : start + array.size] = array.ravel()
        start += size
    return packed


def unpack(packed: Tensor, arrays: Arrays) -> Tensors:
    parts = zip(arrays.items(), packed.split_with_sizes(_sizes(arrays)), strict=True)
    return {name: (part[:-1] if array.size % 2 else part).view(array.shape) for (name, array), part in parts}
