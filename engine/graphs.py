"""Running a function of small host arrays on the device, from a CUDA graph where it can be captured."""

import functools
import logging
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

logger = logging.getLogger("decodelab")

Arrays = Mapping[str, np.ndarray]
Tensors = Mapping[str, Tensor]
T = TypeVar("T")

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
    return _unpack(_pack(arrays, device).to(device, non_blocking=True), arrays)


def _spans(arrays: Arrays) -> Iterator[tuple[str, np.ndarray, slice]]:
    start = 0
    for name, array in arrays.items():
        yield name, array, slice(start, start + array.size)
        start += array.size + array.size % 2  # Triton compiles again for a pointer that is not 16-byte aligned


def _pack(arrays: Arrays, device: torch.device) -> Tensor:
    size = sum(array.size + 1 for array in arrays.values())
    packed = torch.empty(size, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    view = packed.numpy()
    for _, array, span in _spans(arrays):
        view[span] = array.ravel()
    return packed


def _unpack(packed: Tensor, arrays: Arrays) -> Tensors:
    return {name: packed[span].view(array.shape) for name, array, span in _spans(arrays)}


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    output: Any


class Graphs:
    """The graphs of one engine. They share their scratch memory, so an output holds only until the next `run`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._captured: dict[Hashable, _Captured] = {}
        self._refused: set[str] = set()

    def __len__(self) -> int:
        return len(self._captured)

    def clear(self) -> None:
        """Something whose address they hold has moved."""
        if self._captured:
            torch.cuda.synchronize(self._device)
            self._captured.clear()

    def run(self, name: str, key: Hashable | None, function: Callable[[Tensors], T], arrays: Arrays) -> T:
        """`function` of `arrays`, which `key` and their shapes must determine. With no key, nothing is captured."""
        if key is None or self._device.type != "cuda" or name in self._refused:
            return function(upload(arrays, self._device))
        key = key, *((label, array.shape) for label, array in arrays.items())
        packed = _pack(arrays, self._device)
        if captured := self._captured.get(key):
            captured.inputs.copy_(packed, non_blocking=True)
            captured.graph.replay()
            return captured.output

        # The first run is a plain one, which also compiles the kernels. The capture after it executes nothing.
        inputs = packed.to(self._device, non_blocking=True)
        output = function(_unpack(inputs, arrays))
        graph = torch.cuda.CUDAGraph()
        try:
            with self._capturing(graph):
                kept = function(_unpack(inputs, arrays))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self._refused.add(name)
            logger.warning("%s runs without CUDA graphs, since it cannot be captured: %s", name, error)
        else:
            self._captured[key] = _Captured(graph, inputs, kept)
        return output

    @contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        """Unlike `torch.cuda.graph`, this neither waits for the device nor empties the allocator's cache."""
        pool = next((captured.graph.pool() for captured in self._captured.values()), None)
        mode = torch.cuda.get_sync_debug_mode()
        with torch.cuda.stream(_capture_stream(self._device)), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode|The CUDA Graph is empty")
            try:
                # A sync must fail in torch: one that reached CUDA would break the capture beyond a clean end.
                torch.cuda.set_sync_debug_mode("error")
                graph.capture_begin(pool, capture_error_mode="thread_local")
                yield
            finally:
                torch.cuda.set_sync_debug_mode(mode)
                if torch.cuda.is_current_stream_capturing():
                    graph.capture_end()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process, with its cuBLAS workspace made here, so that it does not pin a graph's memory for good."""
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        x = torch.ones(16, 16, device=device)
        torch.nn.functional.linear(x @ x, x, x[0])
    return stream
