"""The choice between the Triton kernels and their torch versions."""

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from decodelab.kernels import attention, gate, norm, softmax, store
from decodelab.kernels.layout import Layout

Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]


@dataclass(frozen=True)
class Backend:
    """One implementation of every kernel. The torch files document the signatures."""

    name: str
    static: bool  # no kernel asks the host anything, so a step can be padded, captured and run ahead of the host
    tile_size: Callable[[int, int, int, torch.dtype, bool], int]
    attention: Callable[[Layout], Attend]
    store: Callable[[Tensor, Tensor, Tensor, tuple[Tensor, Tensor] | None, Tensor, Tensor], None]
    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    silu_gate: Callable[[Tensor], Tensor]
    logsumexp: Callable[[Tensor, Tensor], Tensor]
    shifted: Callable[[Tensor, Tensor, Tensor], Tensor]


TORCH = Backend(
    name="torch",
    static=False,
    tile_size=attention.tile_size,
    attention=attention.Attention,
    store=store.store,
    rms_norm=norm.rms_norm,
    silu_gate=gate.silu_gate,
    logsumexp=softmax.logsumexp,
    shifted=softmax.shifted,
)


@functools.cache
def triton_backend() -> Backend:
    """Imports Triton, which is optional."""
    from decodelab.kernels import attention_triton, gate_triton, norm_triton, softmax_triton, store_triton

    return Backend(
        name="triton",
        static=True,
        tile_size=attention_triton.tile_size,
        attention=attention_triton.Attention,
        store=store_triton.store,
        rms_norm=norm_triton.rms_norm,
        silu_gate=gate_triton.silu_gate,
        logsumexp=softmax_triton.logsumexp,
        shifted=softmax_triton.shifted,
    )


def choose(device: torch.device) -> Backend:
    return triton_backend() if device.type == "cuda" and importlib.util.find_spec("triton") else TORCH
