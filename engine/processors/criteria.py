"""Asking stopping criteria about a step's candidates."""

import inspect
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from decodelab.engine.base.staging import upload
from decodelab.engine.processors.views import Shown, calls_of


def name_of(callback: Callable) -> str:
    callback = inspect.unwrap(callback)
    return getattr(callback, "__name__", type(callback).__name__)


class Verdicts:
    """Gathers what criteria say, on the host or on the device, without moving any one answer between the two."""

    def __init__(self, shape: torch.Size, device: torch.device) -> None:
        self._shape, self._device = shape, device
        self._on_host = np.zeros(shape.numel() + 1, bool)  # the last place is for entries that only stand in
        self._places, self._on_device = [np.zeros(0, np.int64)], list[Tensor]()

    def ask(self, shown: Shown, criteria: Sequence[Sequence[Callable]], scores: object) -> None:
        """`criteria` has those of each call."""
        places = np.where(shown.real, shown.index(self._shape[1]), self._shape.numel())
        for own, ids, entries, size in zip(criteria, shown.ids(), calls_of(shown), shown.sizes, strict=True):
            for criterion in own:
                verdict = criterion(ids, scores)
                if verdict is None or (verdict := _as_tensor(verdict)).shape not in ((size,), (), (1,)):
                    raise ValueError(f"the stopping criterion {name_of(criterion)} must return a bool for each row")
                if verdict.device == self._device:
                    self._places.append(places[entries])
                    self._on_device.append(verdict if verdict.shape == (size,) else verdict.expand(size))
                else:
                    self._on_host[places[entries]] |= verdict.cpu().bool().numpy()

    def stopped(self) -> Tensor:
        """[jobs, n]."""
        plan = upload({"votes": self._on_host, "places": np.concatenate(self._places)}, self._device)
        if self._on_device:
            plan["votes"].index_add_(0, plan["places"], torch.cat(self._on_device).bool().long())
        return plan["votes"][:-1].view(self._shape) > 0


def _as_tensor(verdict: object) -> Tensor:
    return verdict if isinstance(verdict, Tensor) else torch.as_tensor(verdict, device="cpu")
