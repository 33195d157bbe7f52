"""Asking stopping criteria about a step's candidates."""

import inspect
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from decodelab.engine.base.staging import upload
from decodelab.engine.processors.views import Shown
from decodelab.engine.results.result import Stats
from decodelab.engine.results.user_time import users_time


def name_of(callback: Callable) -> str:
    callback = inspect.unwrap(callback)
    return getattr(callback, "__name__", type(callback).__name__)


class Verdicts:
    """Gathers what criteria say, on the host or on the device, without moving any one answer between the two."""

    def __init__(self, shape: torch.Size, device: torch.device) -> None:
        self._shape, self._device = shape, device
        self._on_host = np.zeros(shape.numel() + 1, bool)  # the last place is for entries that only stand in
        self._places, self._on_device = [np.zeros(0, np.int64)], list[Tensor]()

    def ask(self, shown: Shown, criteria: Sequence[Sequence[Callable]], scores: object, stats: Stats) -> None:
        """`criteria` has those of each call."""
        places = np.where(shown.real, shown.flat(self._shape[1]), self._shape.numel())
        calls = list(zip(criteria, shown.ids(), np.split(places, np.cumsum(shown.sizes)[:-1]), strict=True))
        with users_time(stats):
            said = [(criterion, criterion(ids, scores), own) for each, ids, own in calls for criterion in each]
        for criterion, given, own in said:
            if given is None or (verdict := _as_tensor(given)).shape not in (own.shape, (), (1,)):
                raise ValueError(f"the stopping criterion {name_of(criterion)} must return a bool for each row")
            if verdict.device == self._device:
                self._places.append(own)
                self._on_device.append(verdict if verdict.shape == own.shape else verdict.expand(own.shape))
            else:
                self._on_host[own] |= verdict.cpu().bool().numpy()

    def stopped(self) -> Tensor:
        """[jobs, n]."""
        plan = upload({"votes": self._on_host, "places": np.concatenate(self._places)}, self._device)
        if self._on_device:
            plan["votes"].index_add_(0, plan["places"], torch.cat(self._on_device).bool().long())
        return plan["votes"][:-1].view(self._shape) > 0


def _as_tensor(verdict: object) -> Tensor:
    return verdict if isinstance(verdict, Tensor) else torch.as_tensor(verdict, device="cpu")
