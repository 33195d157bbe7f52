"""Running a function of small host arrays on the device, from a CUDA graph where it can be captured."""

import functools
import logging
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from decodelab.engine.base.staging import Arrays, Tensors, pack, unpack, upload

logger = logging.getLogger("decodelab")

T = TypeVar("T")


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
        packed = pack(arrays, self._device)
        if captured := self._captured.get(key):
            captured.inputs.copy_(packed, non_blocking=True)
            captured.graph.replay()
            return captured.output

        # The first run is a plain one, which also compiles the kernels. The capture after it executes nothing.
        inputs = packed.to(self._device, non_blocking=True)
        output = function(unpack(inputs, arrays))
        graph = torch.cuda.CUDAGraph()
        try:
            with self._capturing(graph):
                kept = function(unpack(inputs, arrays))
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
