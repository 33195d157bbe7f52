"""The modes that the engine's work runs in, whatever its caller's are."""

import gc
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType

import torch

_YOUNG_OBJECTS = 50_000  # more than the open spans of a full batch have
_thresholds: list[int] = []  # the caller's own, once for each open `fewer_collections`
_thresholds_lock = threading.RLock()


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
    with _thresholds_lock:
        _thresholds.append(own := _thresholds[0] if _thresholds else gc.get_threshold()[0])
        gc.set_threshold(own and max(own, _YOUNG_OBJECTS))
    try:
        yield
    finally:
        with _thresholds_lock:
            _thresholds.pop()
            if not _thresholds:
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
