"""The modes that the engine's work runs in, whatever its caller's are."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType

import torch


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    plain = torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()
    with torch.inference_mode(), plain, on_device:
        yield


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
