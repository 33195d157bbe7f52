"""Recurrent layers, whose convolutions and scans go to the engine's pool of states.

transformers computes them in three functions that get the forward arguments, and so the paged context. The engine's
copy of such a layer runs its own forward method with other functions under those names. Whatever else a layer does
from token to token is left to the trial.
"""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from transformers.activations import ACT2FN

from decodelab.kernels.convolution import Convolution
from decodelab.kernels.scan import ScanInputs

_PAGED = "_decodelab_recurrent"  # on the classes that are made here


class Unserved(ValueError):
    """Why the engine would not compute a recurrent layer exactly."""


def page_recurrent_layers(module: nn.Module) -> None:
    """In the copy `module`. Its functions are bound as they stand now."""
    kinds = {kind: _paged_class(kind) for kind in set(map(type, module.modules()))}
    for part in module.modules():
        if paged := kinds[type(part)]:
            part.__class__ = paged


def is_recurrent(module: nn.Module) -> bool:
    """Whether it is a layer of a copy that `page_recurrent_layers` has changed."""
    return hasattr(type(module), _PAGED)


def convolution_of(conv1d: Any, silu: bool) -> Convolution:
    bias = None if conv1d.bias is None else conv1d.bias.detach()
    return Convolution(conv1d.weight.detach().squeeze(1).contiguous(), bias, silu)


def _paged_class(kind: type[nn.Module]) -> type[nn.Module] | None:
    """The libraries' decorators only rename arguments and choose kernels. Anybody else's must not be left out."""
    forward = inspect.unwrap(kind.forward, stop=lambda outer: not _is_shipped(outer))
    if not isinstance(forward, FunctionType):
        return None
    named = [name for name in forward.__code__.co_names if name in SEAMS]
    if not (ours := {name: SEAMS[name] for name in named if _is_shipped(forward.__globals__.get(name))}):
        return None
    rebound = FunctionType(
        forward.__code__, forward.__globals__ | ours, None, forward.__defaults__, forward.__closure__
    )
    rebound.__kwdefaults__ = forward.__kwdefaults__
    return type(kind.__name__, (kind,), {"forward": rebound, "__module__": kind.__module__, _PAGED: True})


def _is_shipped(function: object) -> bool:
    """Where the package `kernels` is installed, it wraps forward methods and turns functions into modules."""
    home = function.__globals__.get("__name__", "") if isinstance(function, FunctionType) else type(function).__module__
    return home.startswith(("transformers.", "kernels."))


def _seam(compute: Callable[..., Any]) -> Callable[..., Any]:
    """As torch's own functions do, it lets a stand-in for a tensor take the call."""

    def seam(*args: Any, **kwargs: Any) -> Any:
        if stand_ins := [one for one in args if hasattr(one, "__torch_function__") and not isinstance(one, Tensor)]:
            return stand_ins[0].__torch_function__(compute, (), args, kwargs)
        if kwargs.get("paged") is None:
            raise Unserved(
                "its recurrent layers are of an unknown kind, or do not get the **kwargs that carry their states"
            )
        return compute(*args, **kwargs)

    return seam


def convolve(
    conv1d: Any, hidden_states: Tensor, cache: None, layer_idx: int, activation: str | None = None, **kwargs: Any
) -> Tensor:
    """`hidden_states` and the result are [batch, channels, length]."""
    if kwargs.get("dilation", 1) != 1:
        raise Unserved("its convolution is dilated")
    x, silu = hidden_states.transpose(1, 2), activation in ("silu", "swish")
    result = kwargs["paged"].convolve(x.flatten(0, 1), convolution_of(conv1d, silu)).view(x.shape).transpose(1, 2)
    return result if silu or activation is None else ACT2FN[activation](result)


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **kwargs: Any
) -> tuple[Tensor, None]:
    """Each is [batch, length, heads, ...]."""
    if not kwargs.get("use_qk_l2norm_in_kernel"):
        raise Unserved("its delta rule does not normalise its keys")
    inputs = ScanInputs(*(part.flatten(0, 1) for part in (query, key, value, g, beta)))
    return kwargs["paged"].scan(inputs, delta=True).view(value.shape), None


def mamba2_scan(
    module: Any, hidden_states: Tensor, b: Tensor, c: Tensor, dt: Tensor, cache: None, **kwargs: Any
) -> Tensor:
    """Each is [batch, length, ...]."""
    if tuple(module.time_step_limit) != (0, torch.inf):
        raise Unserved("its time steps have limits, which HF's forward pass applies and its generate does not")
    rate = softplus(dt.flatten(0, 1).float() + module.dt_bias)
    query, key = (part.reshape(len(rate), module.n_groups, -1) for part in (c, b))
    value = hidden_states.reshape(*rate.shape, -1)
    inputs = ScanInputs(query, key, value, rate * -module.A_log.float().exp(), rate)
    found = kwargs["paged"].scan(inputs, delta=False)
    return torch.addcmul(found, value, module.D[:, None]).to(found.dtype).view(hidden_states.shape)


SEAMS = {
    "causal_conv1d_forward": _seam(convolve),
    "torch_chunk_gated_delta_rule": _seam(delta_rule),
    "mamba2_scan_forward": _seam(mamba2_scan),
}
