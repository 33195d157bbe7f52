"""Time, memory and the device's own limits."""

import gc
import statistics
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

T = TypeVar("T")


def timed(device: torch.device, work: Callable[[], T]) -> tuple[float, T]:
    """Wall seconds, until the device has finished too."""

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = now()
    result = work()
    return now() - start, result


@dataclass(frozen=True)
class Timing:
    seconds: float  # the median of `warm_seconds`
    warm_seconds: list[float]
    cold_seconds: float
    peak_gib: float | None  # of tensors, beyond the weights
    reserved_gib: float | None  # what a GPU's allocator took for them


def time_calls(
    device: torch.device, set_up: Callable[[], AbstractContextManager[Callable[[], T]]], repeats: int, memory: bool
) -> tuple[Timing, T]:
    """A cold call and `repeats` warm ones of what `set_up` gives, and the last one's result. Set-up is not timed."""
    gpu, peak, reserved = GpuMemory(device) if device.type == "cuda" else None, None, None
    with set_up() as work:
        cold, _ = timed(device, work)
        warm, results = zip(*(timed(device, work) for _ in range(repeats)), strict=True)
    if memory and gpu:
        peak, reserved = gpu.allocated / 2**30, gpu.reserved / 2**30
    elif memory:
        with set_up() as work, CpuMemory() as cpu:  # counting is slow, so it has a run of its own
            work()
        peak = cpu.allocated / 2**30
    return Timing(statistics.median(warm), list(warm), cold, peak, reserved), results[-1]


class GpuMemory:
    """The peak, from its creation on, beyond what was in use then."""

    def __init__(self, device: torch.device) -> None:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        self._device = device
        self._allocated, self._reserved = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)

    @property
    def allocated(self) -> int:
        return torch.cuda.max_memory_allocated(self._device) - self._allocated

    @property
    def reserved(self) -> int:
        """With the allocator's free lists and the graphs' scratch memory."""
        return torch.cuda.max_memory_reserved(self._device) - self._reserved


class CpuMemory(TorchDispatchMode):
    """The peak size of the tensors made inside it. A process's size would mostly show what malloc has kept."""

    def __init__(self) -> None:
        super().__init__()
        self.allocated = self._now = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [x for x in (*args, *(kwargs or {}).values()) if isinstance(x, Tensor) and not x.is_mkldnn]
        given = {x.untyped_storage().data_ptr() for x in tensors}
        for made in result if isinstance(result, tuple | list) else [result]:
            if isinstance(made, Tensor) and made.is_mkldnn:  # a packed copy of a weight, which has no storage
                self._add(made, made.numel() * made.itemsize)
            elif isinstance(made, torch.ScriptObject):  # one in 16 bits
                self._count(2 * tensors[0].numel())
            elif isinstance(made, Tensor) and (storage := made.untyped_storage()).data_ptr() not in given:
                self._add(storage, storage.nbytes())
        return result

    def _add(self, owner: object, size: int) -> None:
        self._count(size)
        weakref.finalize(owner, self._count, -size)

    def _count(self, size: int) -> None:
        self._now += size
        self.allocated = max(self.allocated, self._now)


def device_limits(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """Bytes a second in a large copy, counting reads and writes, and FLOPs a second in a large matmul."""
    side, size = (8192, 2**30) if device.type == "cuda" else (1024, 2**26)
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    source = torch.randn(size, device=device, dtype=dtype)
    target = torch.empty_like(source)

    def fastest(work: Callable[[], object]) -> float:
        return min(timed(device, work)[0] for _ in range(8))

    return 2 * source.nbytes / fastest(lambda: target.copy_(source)), 2 * side**3 / fastest(lambda: matrix @ matrix)
