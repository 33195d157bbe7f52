"""Time, memory and the device's own limits.

`time_calls` is the one loop that times us against a peer. `measure` runs it on one side alone, and counts its memory.
"""

import dataclasses
import gc
import statistics
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from tqdm import tqdm

T = TypeVar("T")

SetUp = Callable[[], AbstractContextManager[Callable[[], T]]]
"""Entering what it returns prepares a side, which is not timed, and gives the call to time."""


class TimedCall(NamedTuple, Generic[T]):
    seconds: float
    result: T


def timed(device: torch.device, call: Callable[[], T]) -> TimedCall[T]:
    """Wall seconds, until the device has finished too."""

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = now()
    result = call()
    return TimedCall(now() - start, result)


def timed_by_events(device: torch.device, call: Callable[[], T]) -> TimedCall[T]:
    """Seconds by a GPU's own clock, for work so short that the host's wait for it would show."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize(device)
    start.record()
    result = call()
    end.record()
    end.synchronize()
    return TimedCall(start.elapsed_time(end) / 1e3, result)


@dataclass(frozen=True)
class Timing(Generic[T]):
    warm_seconds: list[float]
    results: list[T]  # of the warm calls
    cold_seconds: float | None = None
    peak_bytes: int | None = None  # of tensors, beyond the weights
    reserved_bytes: int | None = None  # what a GPU's allocator took for them
    total_bytes: int | None = None  # and what it took in all, with the weights

    @property
    def seconds(self) -> float:
        return statistics.median(self.warm_seconds)

    @property
    def result(self) -> T:
        return self.results[-1]

    @property
    def peak_gib(self) -> float | None:
        return _gib(self.peak_bytes)

    def as_json(self) -> dict[str, object]:
        return {
            "seconds": self.seconds,
            "warm_seconds": self.warm_seconds,
            "cold_seconds": self.cold_seconds,
            "peak_gib": self.peak_gib,
            "reserved_gib": _gib(self.reserved_bytes),
            "total_gib": _gib(self.total_bytes),
        }


def _gib(size: int | None) -> float | None:
    return None if size is None else size / 2**30


def time_calls(
    device: torch.device,
    calls: Sequence[Callable[[], T]],
    repeats: int,
    *,
    warm_up: bool = True,
    before_round: Callable[[], object] | None = None,
    stopwatch: Callable[[torch.device, Callable[[], T]], TimedCall[T]] = timed,
    progress: str | None = None,
) -> list[Timing[T]]:
    """A timing for each call, from `repeats` rounds in which they take turns, so that a drift hits all alike.

    With `warm_up`, a cold round comes first. `before_round` is not timed, and `progress` names a progress bar.
    """
    cold: list[float | None] = [None] * len(calls)
    warm: list[list[TimedCall[T]]] = [[] for _ in calls]
    rounds = range(warm_up + repeats)
    for number in tqdm(rounds, desc=progress, unit="round") if progress else rounds:
        if before_round:
            before_round()
        for index, call in enumerate(calls):
            if warm_up and number == 0:
                cold[index] = stopwatch(device, call).seconds
            else:
                warm[index].append(stopwatch(device, call))
    return [
        Timing([one.seconds for one in own], [one.result for one in own], cold_seconds)
        for own, cold_seconds in zip(warm, cold, strict=True)
    ]


def measure(
    device: torch.device, set_up: SetUp[T], repeats: int, *, memory: bool = True, time_cold: bool = True
) -> Timing[T]:
    """One side's cold call, `repeats` warm ones and peak memory. No other side may run meanwhile.

    Counting a CPU's memory is slow, so no timed call does it. It takes a new set-up and one more call, or, without
    `time_cold`, the cold call.
    """
    gpu = GpuMemory(device) if device.type == "cuda" else None
    cpu = CpuMemory() if memory and not gpu else None
    with set_up() as call:
        if not time_cold:
            with cpu or nullcontext():
                call()
        (timing,) = time_calls(device, [call], repeats, warm_up=time_cold)
    if cpu and time_cold:
        with set_up() as call, cpu:
            call()
    if memory and gpu:
        return dataclasses.replace(timing, peak_bytes=gpu.allocated, reserved_bytes=gpu.reserved, total_bytes=gpu.total)
    return dataclasses.replace(timing, peak_bytes=cpu.allocated) if cpu else timing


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
        return self.total - self._reserved

    @property
    def total(self) -> int:
        """As `reserved`, with what was in use from the start."""
        return torch.cuda.max_memory_reserved(self._device)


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


class DeviceLimits(NamedTuple):
    bytes_per_second: float  # in a large copy, counting reads and writes
    flops_per_second: float  # in a large matmul


def device_limits(device: torch.device, dtype: torch.dtype) -> DeviceLimits:
    side, size = (8192, 2**30) if device.type == "cuda" else (1024, 2**26)
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    source = torch.randn(size, device=device, dtype=dtype)
    target = torch.empty_like(source)

    def fastest(call: Callable[[], object]) -> float:
        return min(timed(device, call).seconds for _ in range(8))

    return DeviceLimits(
        bytes_per_second=2 * source.nbytes / fastest(lambda: target.copy_(source)),
        flops_per_second=2 * side**3 / fastest(lambda: matrix @ matrix),
    )
