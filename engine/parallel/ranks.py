"""The processes that share a model, and their collectives."""

import datetime
import functools
import uuid
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from decodelab.engine.base.graphs import between_graphs
from decodelab.engine.parallel.failures import Failures, portable

_IDLE = datetime.timedelta(days=365)  # rank 0 may wait any time for a program's tool


class Ranks:
    """All of torch.distributed's. Tensors go through its default group, and Python objects between the hosts."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._hosts = dist.new_group(backend="gloo", timeout=_IDLE)
        self._has_nccl = "cuda:nccl" in dist.get_backend_config()
        # torchrun keeps its store when it starts the ranks again, and with it the failure that ended the last ones.
        attempt = [uuid.uuid4().hex]
        dist.broadcast_object_list(attempt, 0, self._hosts, torch.device("cpu"))
        self.failures = Failures(dist.PrefixStore(attempt[0], dist.distributed_c10d._get_default_store()), self.rank)

    def tell(self, message: object = None) -> Any:
        """Rank 0's `message`."""
        messages = [message]
        with self.failures.fatal():
            dist.broadcast_object_list(messages, 0, self._hosts, torch.device("cpu"))
        return messages[0]

    def exchange(self, value: object) -> list[Any]:
        """Each rank's `value`."""
        values: list[Any] = [None] * self.size
        with self.failures.fatal():
            dist.all_gather_object(values, value, self._hosts)
        return values

    def first_error(self, work: Callable[[], object]) -> BaseException | None:
        """Each rank does its `work`, which has no collective. Returns what that raised, here or on any rank."""
        try:
            work()
        except Exception as error:
            self.exchange(portable(error, f"raised on rank {self.rank}"))
            return error
        return next(filter(None, self.exchange(None)), None)

    def broadcast(self, tensor: Tensor) -> None:
        self._run(_broadcast, tensor)

    def add_up(self, tensor: Tensor) -> None:
        """In place."""
        self._run(dist.all_reduce, tensor)

    def gather(self, share: Tensor, size: int) -> Tensor:
        """[..., size] from each rank's part of the last axis, of which the last rank's may be shorter."""
        longest = -(-size // self.size)
        shares = share.new_empty((self.size, *share.shape[:-1], longest))
        self._run(_gather, shares, pad(share, (0, longest - share.shape[-1])) if share.shape[-1] < longest else share)
        return shares.movedim(0, -2).flatten(-2)[..., :size].contiguous()

    def _run(self, collective: Callable[..., object], *tensors: Tensor) -> None:
        """NCCL's are kernels, which a graph holds. Those of gloo are the host's work."""
        if not tensors[0].numel():
            return
        if self._has_nccl and tensors[0].is_cuda:
            collective(*tensors)
        else:
            between_graphs(functools.partial(self._on_host, collective), *tensors)

    def _on_host(self, collective: Callable[..., object], *tensors: Tensor) -> bool:
        """On plain copies, since gloo's own threads write to them. The first tensor takes the result."""
        with self.failures.fatal(), torch.inference_mode(False):
            collective(*(copies := [tensor.to("cpu", copy=True) for tensor in tensors]))
        tensors[0].copy_(copies[0])
        return True


def _broadcast(tensor: Tensor) -> None:
    dist.broadcast(tensor, 0)


def _gather(shares: Tensor, share: Tensor) -> None:
    dist.all_gather(list(shares.unbind()), share)
