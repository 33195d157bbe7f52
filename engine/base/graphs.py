"""Running a function of small host arrays on the device, from a CUDA graph where it can be captured."""

import functools
import logging
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from decodelab.engine.base.staging import Arrays, Tensors, pack, unpack, upload

logger = logging.getLogger("decodelab")

T = TypeVar("T")

_DEVICE_TYPES = {"cuda"}  # that have graphs; the tests add the CPU, with a stand-in for them
_WAIT = "called a synchronizing CUDA operation"  # torch's warning
_checking = threading.RLock()  # torch's check and the warning filters belong to the whole process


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
        self._waited: set[Hashable] = set()  # the keys whose first run made the host wait

    def __len__(self) -> int:
        return len(self._captured)

    def clear(self) -> None:
        """Something whose address they hold has moved."""
        if self._captured:
            torch.cuda.synchronize(self._device)
            self._captured.clear()

    def run(self, name: str, key: Hashable | None, function: Callable[[Tensors], T], arrays: Arrays) -> T:
        """`function` of `arrays`, which `key` and their shapes must determine. With no key, nothing is captured."""
        if key is None or self._device.type not in _DEVICE_TYPES or name in self._refused:
            return function(upload(arrays, self._device))
        key = key, *((label, array.shape) for label, array in arrays.items())
        packed = pack(arrays, self._device)
        if captured := self._captured.get(key):
            captured.inputs.copy_(packed, non_blocking=True)
            captured.graph.replay()
            return captured.output

        # The first run is a plain one, which also compiles the kernels. The capture after it executes nothing.
        inputs = packed.to(self._device, non_blocking=True)
        with _noting_waits() as waits:
            output = function(unpack(inputs, arrays))
        # A wait would break a capture beyond a clean end. The first may only have set something up.
        if waits and key in self._waited:
            self._refuse(name, f"{waits[0]} makes the host wait for the device")
        elif waits:
            self._waited.add(key)
        else:
            self._capture(name, key, inputs, lambda: function(unpack(inputs, arrays)))
        return output

    def _capture(self, name: str, key: Hashable, inputs: Tensor, function: Callable[[], object]) -> None:
        graph = torch.cuda.CUDAGraph()
        try:
            with self._capturing(graph):
                output = function()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self._refuse(name, str(error))
        else:
            self._captured[key] = _Captured(graph, inputs, output)

    def _refuse(self, name: str, cause: str) -> None:
        self._refused.add(name)
        logger.warning("%s runs without CUDA graphs, since it cannot be captured: %s", name, cause)

    @contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        """Unlike `torch.cuda.graph`, this neither waits for the device nor empties the allocator's cache."""
        pool = next((captured.graph.pool() for captured in self._captured.values()), None)
        with _capture_stream(self._device).entered(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            try:
                graph.capture_begin(pool, capture_error_mode="thread_local")
                yield
            finally:
                if torch.cuda.is_current_stream_capturing():
                    graph.capture_end()


@contextmanager
def _noting_waits() -> Iterator[list[str]]:
    """Yields the lines at which this thread has waited for the device.

    torch's check holds for all threads, so it is set to warn rather than raise, and the others' warnings are dropped.
    """
    waits, thread = list[str](), threading.get_ident()
    with _checking, warnings.catch_warnings():
        mode, show = torch.cuda.get_sync_debug_mode(), warnings.showwarning

        def note(message: Warning | str, category: type[Warning], filename: str, lineno: int, *rest: Any) -> None:
            if not str(message).startswith(_WAIT):
                show(message, category, filename, lineno, *rest)
            elif threading.get_ident() == thread:
                waits.append(f"line {lineno} of {filename}")

        warnings.showwarning = note  # type: ignore[assignment]
        warnings.filterwarnings("always", _WAIT)
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        try:
            torch.cuda.set_sync_debug_mode(mode or "warn")
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(mode)


class _CaptureStream:
    """The stream on which all graphs of a device are captured, and the home of its cuBLAS workspace.

    A graph holds the workspace's address, but anybody may free the workspace, as `torch.compile` does. It is therefore
    allocated in a memory pool that lasts as long as the process, from which nothing else is ever served.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream, self._operand = torch.cuda.Stream(device), torch.ones(16, 16, device=device)
        self._pool_owner: torch.cuda.CUDAGraph | None = None

    @contextmanager
    def entered(self) -> Iterator[None]:
        self._multiply()  # a capture could not make this thread's cuBLAS handle
        with torch.cuda.stream(self._stream):
            # This graph is never replayed. Capturing it directs the allocation of a missing workspace to the pool.
            graph = torch.cuda.CUDAGraph()
            pool = None if self._pool_owner is None else self._pool_owner.pool()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                self._multiply()
            finally:
                graph.capture_end()
            self._pool_owner = self._pool_owner or graph
            yield

    def _multiply(self) -> None:
        """Through cuBLAS and, with a bias, through cuBLASLt."""
        x = self._operand
        torch.nn.functional.linear(x @ x, x, x[0])


_capture_stream = functools.cache(_CaptureStream)
