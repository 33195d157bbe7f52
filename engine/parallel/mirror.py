"""Calls that rank 0 makes and the other ranks, its followers, repeat on their own objects.

A follower decides nothing, so it cannot disagree. It gets an order for each call, and the call's tensors by one
broadcast on the device. What rank 0 captures in a CUDA graph, a follower captures too, and replays when it is told to.
"""

import datetime
import functools
import itertools
import logging
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from decodelab.engine.base.graphs import Graphs, between_graphs
from decodelab.engine.base.modes import running_on
from decodelab.engine.core.turns import FairLock
from decodelab.engine.parallel.ranks import Ranks

F = TypeVar("F", bound=Callable[..., Any])

Address = tuple[int | str, ...]
"""Names an object on every rank. It starts with the address of the object's `Owner`."""

_ALIGNMENT = 16  # bytes; Triton would compile its kernels again for tensors that lack it
_PATIENCE = datetime.timedelta(hours=2)  # transformers' own, since one rank may load its weights far later than another


class Mode(Enum):
    ALONE = auto()  # rank 0 is doing what no other rank does
    TOGETHER = auto()  # all ranks are in the same call
    APART = auto()  # each rank is trying its own share of a model, with no collective


class _Thread(threading.local):
    mode = Mode.ALONE


_thread = _Thread()


def mode() -> Mode:
    return _thread.mode


@contextmanager
def working(how: Mode) -> Iterator[None]:
    outer, _thread.mode = _thread.mode, how
    try:
        yield
    finally:
        _thread.mode = outer


@dataclass(frozen=True)
class _Packed:
    """Where a tensor lies among the bytes of a call."""

    start: int
    dtype: torch.dtype
    shape: torch.Size

    def within(self, packed: Tensor) -> Tensor:
        return packed[self.start :][: self.shape.numel() * self.dtype.itemsize].view(self.dtype).view(self.shape)


class _Call(NamedTuple):
    address: Address
    method: str
    arguments: tuple  # with a `_Packed` for each tensor
    size: int  # of the tensors, in bytes
    in_engine: bool  # whether it runs in the modes of the engine's own work


class _Capture(NamedTuple):
    graph: Address
    call: _Call


class _Replay(NamedTuple):
    graph: Address


class Letter(NamedTuple):
    """For a follower to keep until it asks for it."""

    number: int
    contents: Any


class Mirror:
    """One process's end of the orders. All its sharded engines share it, since a program of one may call another."""

    def __init__(self) -> None:
        self.ranks, self.lock = Ranks(), FairLock()  # that lock keeps the orders in one sequence
        self.follows = self.ranks.rank > 0
        self.members = weakref.WeakValueDictionary[Address, "Member"]()
        self.letters: dict[int, Any] = {}
        self.engines, self.calls = itertools.count(), itertools.count()  # all ranks make them in the same order
        self._graph_numbers, self._released = itertools.count(), deque[Address]()
        logging.getLogger("decodelab").disabled |= self.follows

    def release_with(self, own: object, address: Address) -> None:
        """Once rank 0's `own` object is gone, the followers let go of what they keep under `address`."""
        weakref.finalize(own, self._released.append, address)

    def send(self, order: _Call | _Capture | _Replay | Letter) -> None:
        with self.lock.held():
            self.ranks.tell((order, [self._released.popleft() for _ in range(len(self._released))]))

    def follow(self) -> None:
        """Wait for the next order, and carry it out."""
        order, released = self.ranks.tell()
        with self.ranks.failures.fatal():
            for address in released:
                if owner := self._owner(address):
                    owner.release(address)
            match order:
                case Letter(number, contents):
                    self.letters[number] = contents
                case _Call():
                    with self._modes_of(order):
                        self._repeat(order)
                case _Capture(graph, call):
                    with self._modes_of(call):
                        self._owner(graph).graphs.capture(call.method, graph, functools.partial(self._repeat, call))
                case _Replay(graph):
                    self._replay(graph)

    @contextmanager
    def leading(self, member: "Member", method: str, arguments: tuple) -> Iterator[None]:
        """Within this, rank 0 does its own part of a call."""
        if self.follows:
            raise RuntimeError(f"rank {self.ranks.rank} cannot use a sharded engine's model by itself")
        arguments, packed = _packed(arguments)
        size = 0 if packed is None else len(packed)
        call = _Call(member.address, method, arguments, size, torch.is_inference_mode_enabled())
        with self.lock.held():
            between_graphs(announce := _Announcement(self, call))
            if captures := not announce.was_made:  # a capture passes over what lies between graphs
                announce.order = _Replay(graph := (member.address[0], "graph", next(self._graph_numbers)))
                self.release_with(announce, graph)
                self.send(_Capture(graph, call))
            # A capture executes nothing, so the ranks are still in step if it fails.
            with nullcontext() if captures else self.ranks.failures.fatal(), working(Mode.TOGETHER):
                if packed is not None:
                    self.ranks.broadcast(packed)
                yield

    def _repeat(self, call: _Call) -> None:
        member = self._member(call)
        packed = torch.empty(call.size, dtype=torch.uint8, device=member.device)
        if call.size:
            self.ranks.broadcast(packed)
        with working(Mode.TOGETHER):
            getattr(member, call.method)(*tree_map_only(_Packed, lambda one: one.within(packed), call.arguments))

    def _replay(self, graph: Address) -> None:
        with running_on((owner := self._owner(graph)).device):
            if not owner.graphs.replay(graph):
                raise RuntimeError(f"it could not capture a graph that rank 0 has: {owner.graphs.refused}")

    def _member(self, call: _Call) -> "Member":
        if call.address not in self.members:
            raise RuntimeError("it has closed or dropped an engine that rank 0 still uses")
        return self.members[call.address]

    def _modes_of(self, call: _Call) -> Any:
        return running_on(self._member(call).device) if call.in_engine else nullcontext()

    def _owner(self, address: Address) -> "Owner":
        return cast(Owner, self.members.get(address[:1]))


@dataclass(eq=False)
class _Announcement:
    """Runs before rank 0's part of a call, and before each replay of that."""

    mirror: Mirror
    order: _Call | _Replay
    was_made: bool = field(default=False, init=False)

    def __call__(self) -> bool:
        self.mirror.send(self.order)
        self.was_made = True
        return True


def _packed(arguments: tuple) -> tuple[tuple, Tensor | None]:
    """`arguments` without their tensors, and the bytes of those."""
    parts: list[Tensor] = []

    def take(tensor: Tensor) -> _Packed:
        place = _Packed(sum(map(len, parts)), tensor.dtype, tensor.shape)
        if tensor.numel():
            flat = tensor.reshape(-1)
            parts.append((flat if flat.stride(0) == 1 else flat.new_empty(len(flat)).copy_(flat)).view(torch.uint8))
            if gap := -tensor.nbytes % _ALIGNMENT:
                parts.append(parts[-1].new_empty(gap))
        return place

    return tree_map_only(Tensor, take, arguments), torch.cat(parts) if parts else None


def the_mirror() -> Mirror:
    """Making it is a collective. It starts torch.distributed from torchrun's variables, unless the caller has."""
    if not dist.is_initialized():
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo", timeout=_PATIENCE)
    return _mirror_of(dist.group.WORLD)


@functools.lru_cache(1)
def _mirror_of(world: object) -> Mirror:
    return Mirror()


class Member:
    """An object that has its like on every rank, and so may have mirrored methods."""

    def join(self, mirror: Mirror, address: Address, device: torch.device) -> None:
        self.mirror, self.address, self.device = mirror, address, device
        mirror.members[address] = self


class Owner(Member):
    """Of an engine's members. On a follower it keeps them and their graphs, for as long as rank 0 has its own."""

    def __init__(self, mirror: Mirror, device: torch.device) -> None:
        self.join(mirror, (next(mirror.engines),), device)
        self.kept: dict[Address, Member] = {}
        self.graphs = Graphs(device)

    def release(self, address: Address) -> None:
        self.kept.pop(address, None)
        self.graphs.forget(address.__eq__)

    def close(self) -> None:
        self.graphs.clear()
        self.kept.clear()


def mirrored(method: F) -> F:
    """When rank 0 calls this method of a `Member`, all ranks do. Only rank 0 gets the keyword arguments.

    An exception in it ends all ranks.
    """

    @functools.wraps(method)
    def call(member: Member, *arguments: Any, **own: Any) -> Any:
        with member.mirror.leading(member, method.__name__, arguments) if mode() is Mode.ALONE else nullcontext():
            return method(member, *arguments, **own)

    return cast(F, call)
