"""Running a function of small host arrays on the device, from a CUDA graph where it can be captured."""

import functools
import logging
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from decodelab.engine.base.staging import Arrays, Tensors, pack, unpack, upload

logger = logging.getLogger("decodelab")

T = TypeVar("T")

_DEVICE_TYPES = {"cuda"}  # that have graphs; the tests add the CPU, with a stand-in for them
_WAIT = "called a synchronizing CUDA operation"  # torch's warning
_UNFIT = "a hook returns values of other types or shapes than it was given, or changes its module's settings"
_checking = threading.RLock()  # torch's check and the warning filters belong to the whole process


Interlude = functools.partial[bool]
"""Python that runs between two graphs, with its arguments. Returns whether the second may go on."""

_Interrupt = Callable[[Interlude], object]


class _Thread(threading.local):
    interrupt: _Interrupt | None = None  # while a function has its first run, or is captured


_thread = _Thread()


def between_graphs(interlude: Callable[..., bool], *values: Any) -> None:
    """Call `interlude` with `values` at this point of a function, also when that is replayed. A capture does not.

    Its tensors belong among `values`. Every graph would keep memory of its own for one that `interlude` holds itself.
    If the graph cannot go on, the function runs again from its start, so what it has done so far must be repeatable.
    """
    (_thread.interrupt or _run_plainly)(functools.partial(interlude, *values))


def _run_plainly(interlude: Interlude) -> bool:
    with _interrupting(None):
        return interlude()


@contextmanager
def _interrupting(interrupt: _Interrupt | None) -> Iterator[None]:
    outer, _thread.interrupt = _thread.interrupt, interrupt
    try:
        yield
    finally:
        _thread.interrupt = outer


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    rest: list[tuple[Interlude, torch.cuda.CUDAGraph]]  # what follows the first graph
    inputs: Tensor
    output: Any

    def replay(self) -> bool:
        """Returns whether each interlude let it go on."""
        self.graph.replay()
        for interlude, graph in self.rest:
            if not interlude():
                return False
            graph.replay()
        return True


class Graphs:
    """The graphs of one engine. They share their scratch memory, so an output holds only until the next `run`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._captured: dict[tuple[Any, ...], _Captured] = {}
        self._graphs: list[torch.cuda.CUDAGraph] = []  # all that keep the scratch memory alive
        self.refused: dict[str, str] = {}  # why each function that runs without graphs does so, by its name
        self._waited: set[Hashable] = set()  # the keys whose first run made the host wait

    def __len__(self) -> int:
        return len(self._captured)

    def clear(self) -> None:
        """Something whose address they hold has moved."""
        if self._graphs:
            torch.cuda.synchronize(self._device)
            self._captured.clear()
            self._graphs.clear()

    def forget(self, is_obsolete: Callable[[Any], bool]) -> None:
        """Drop the graphs that were run under such a key, and so all that their interludes hold."""
        gone = [self._captured.pop(key) for key in list(self._captured) if is_obsolete(key[0])]
        if graphs := {graph for one in gone for graph in (one.graph, *(later for _, later in one.rest))}:
            torch.cuda.synchronize(self._device)
            self._graphs = [graph for graph in self._graphs if graph not in graphs]

    def run(self, name: str, key: Hashable | None, function: Callable[[Tensors], T], arrays: Arrays) -> T:
        """`function` of `arrays`, which `key` and their shapes must determine. With no key, nothing is captured."""
        if key is None or self._device.type not in _DEVICE_TYPES or name in self.refused:
            return function(upload(arrays, self._device))
        key = key, *((label, array.shape) for label, array in arrays.items())
        packed = pack(arrays, self._device)
        if captured := self._captured.get(key):
            captured.inputs.copy_(packed, non_blocking=True)
            if captured.replay():
                return captured.output
            self._refuse(name, _UNFIT)
            return function(upload(arrays, self._device))

        # The first run is a plain one, which also compiles the kernels. The capture after it executes nothing.
        inputs = packed.to(self._device, non_blocking=True)
        output, waits, fits = _watched(lambda: function(unpack(inputs, arrays)))
        # A wait would break a capture beyond a clean end. The first may only have set something up.
        if not fits:
            self._refuse(name, _UNFIT)
        elif waits and key in self._waited:
            self._refuse(name, f"{waits[0]} makes the host wait for the device")
        elif waits:
            self._waited.add(key)
        else:
            self._capture(name, key, inputs, lambda: function(unpack(inputs, arrays)))
        return output

    def capture(self, name: str, key: Hashable, function: Callable[[], object]) -> None:
        """For a caller that is told when to capture and when to `replay`. Such a function has had its plain run."""
        self._capture(name, (key,), torch.empty(0), function)

    def replay(self, key: Hashable) -> bool:
        """Returns whether there was such a graph, and it ran to its end."""
        return (key,) in self._captured and self._captured[key,].replay()

    def _capture(self, name: str, key: tuple[Any, ...], inputs: Tensor, function: Callable[[], object]) -> None:
        graphs, interludes, capture = [torch.cuda.CUDAGraph()], list[Interlude](), ExitStack()

        def interrupt(interlude: Interlude) -> None:
            """The graphs share their memory and are replayed in this order, so the next may read what this one left."""
            capture.close()
            self._graphs.append(graphs[-1])
            values = tree_map_only(Tensor, self._unowned, interlude.args)
            interludes.append(functools.partial(interlude.func, *values, **interlude.keywords))
            graphs.append(torch.cuda.CUDAGraph())
            capture.enter_context(self._capturing(graphs[-1]))

        try:
            with capture, _interrupting(interrupt):
                capture.enter_context(self._capturing(graphs[0]))
                output = function()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self._refuse(name, str(error))
        else:
            self._graphs.append(graphs[-1])
            self._captured[key] = _Captured(graphs[0], list(zip(interludes, graphs[1:], strict=True)), inputs, output)

    def _unowned(self, tensor: Tensor) -> Tensor:
        """`tensor` as a graph knows it: by an address, which leaves its memory to the scratch that all graphs share."""
        if tensor.device.type != self._device.type:
            return tensor
        own = tensor.untyped_storage()
        storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), tensor.device, own.nbytes())
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def _refuse(self, name: str, cause: str) -> None:
        self.refused[name] = cause
        logger.warning("%s runs without CUDA graphs, since it cannot be captured: %s", name, cause)

    @contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        """Unlike `torch.cuda.graph`, this neither waits for the device nor empties the allocator's cache."""
        pool = self._graphs[0].pool() if self._graphs else None
        with _capture_stream(self._device).entered(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            try:
                graph.capture_begin(pool, capture_error_mode="thread_local")
                yield
            finally:
                if torch.cuda.is_current_stream_capturing():
                    graph.capture_end()


def _watched(function: Callable[[], T]) -> tuple[T, list[str], bool]:
    """Its output, the lines at which it has waited for the device, and whether graphs could follow its interludes.

    An interlude runs unwatched and without the lock, since it may wait for the device or for another thread.
    """
    noting, waits, fits = ExitStack(), list[list[str]](), list[bool]()

    def interrupt(interlude: Interlude) -> None:
        noting.close()
        fits.append(_run_plainly(interlude))
        waits.append(noting.enter_context(_noting_waits()))

    with noting, _interrupting(interrupt):
        waits.append(noting.enter_context(_noting_waits()))
        output = function()
    return output, [line for lines in waits for line in lines], all(fits)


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
