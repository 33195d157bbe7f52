"""Running a whole program, such as the command line, on rank 0 alone. The other ranks only serve its engines."""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import transformers

from decodelab.engine.parallel.calls import SharedCalls, Signature
from decodelab.engine.parallel.failures import RankFailed
from decodelab.engine.parallel.mirror import Member, Mirror, mirrored, the_mirror

T = TypeVar("T")

_ADDRESS = ("program",)


class _Maker(Member):
    def __init__(self, mirror: Mirror) -> None:
        self.join(mirror, _ADDRESS, torch.device("cpu"))
        self._made: object = None

    @mirrored
    def make(self, function: Callable[..., T], *arguments: object) -> T:
        self._made = None
        gc.collect()  # two models may not fit
        made = function(*arguments)
        if self.mirror.follows:
            self._made = made
        return made


def on_rank_0(program: Callable[[], T]) -> T | None:
    """Every rank calls this. The others return None when `program` has ended, and say nothing."""
    mirror, returned = the_mirror(), list[T]()
    maker = _Maker(mirror)
    if mirror.follows:
        transformers.logging.set_verbosity_error()
    try:
        SharedCalls(mirror, maker.device).run(Signature("a program"), lambda: returned.append(program()))
    except RankFailed:
        if not returned:  # else it has met that failure itself
            raise
    return returned[0] if returned else None


def on_every_rank(function: Callable[..., T], *arguments: object) -> T:
    """From within `on_rank_0`. The others keep what it returns until the next such call. An exception ends them all."""
    maker: Any = the_mirror().members[_ADDRESS]
    return maker.make(function, *arguments)
