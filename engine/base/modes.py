"""The modes that the engine's work runs in, whatever its caller's are."""

import gc
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType

import torch

_YOUNG_OBJECTS = 50_000  # more than the open spans of a full batch have


class _Collector:
    """What all open `fewer_collections` share. The first raises the threshold, and the last restores it."""

    lock = threading.RLock()
    users = 0
    callers_threshold = 0


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    plain = torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()
    with torch.inference_mode(), plain, on_device:
        yield


@contextmanager
def fewer_collections() -> Iterator[None]:
    """Lets more objects be young, while programs run.

    A span's objects would otherwise live just long enough to count as old, and every thousand spans the garbage
    collector would walk all of torch and transformers, which takes as long as fifty steps.
    """
    with _Collector.lock:
        if not _Collector.users:
            _Collector.callers_threshold = gc.get_threshold()[0]
        _Collector.users += 1
        own = _Collector.callers_threshold
        gc.set_threshold(own and max(own, _YOUNG_OBJECTS))  # 0 turns collections off
    try:
        yield
    finally:
        with _Collector.lock:
            _Collector.users -= 1
            if not _Collector.users:
                gc.set_threshold(own)


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """A Ctrl-C takes effect at the end. A second one takes effect at once, in case the end never comes."""
    handler = signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
    if not callable(handler):
        yield
        return
    caught: list[FrameType | None] = []

    def defer(number: int, frame: FrameType | None) -> None:
        caught.append(frame)
        if len(caught) > 1:
            handler(number, frame)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(signal.SIGINT, caught[0])
