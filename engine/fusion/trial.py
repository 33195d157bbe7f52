"""Checking a replacement against a real call of the module that it is to replace."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from decodelab.engine.fusion.modules import FusedLayer, replacement
from decodelab.engine.fusion.projection import FusionContext
from decodelab.engine.fusion.structures import Attention, Layer, Router, Structure
from decodelab.engine.fusion.tracing import Call, Unfit
from decodelab.kernels.backend import TORCH, Backend
from decodelab.kernels.convolution import Convolution
from decodelab.kernels.scan import ScanInputs


def agree(ours: Tensor, theirs: Tensor, dtype: torch.dtype) -> bool:
    """Within what rounding to `dtype` explains."""
    tolerance, theirs = max(1e-4, 8 * torch.finfo(dtype).eps), theirs.float()
    return ours.shape == theirs.shape and bool(torch.dist(ours.float(), theirs) <= tolerance * theirs.norm())


def reproduces(structure: Structure, module: nn.Module, calls: Mapping[nn.Module, Call], backend: Backend) -> bool:
    """Whether the replacement for `structure` gives what `module` gave.

    `calls` has its children's calls too. They are of a pass whose attention was a `TrialContext`.
    """
    (args, kwargs, theirs), dtype = calls[module], calls[module].input.dtype
    if isinstance(structure, Layer):
        blocks = [partial(_replayed, calls[one.module]) for one in structure.sublayers]
        structure = Layer(tuple(replace(one, block=own) for one, own in zip(structure.sublayers, blocks, strict=True)))
    elif isinstance(structure, Attention) and structure.rotates:
        kwargs = kwargs | {"position_embeddings": _scrambled(*kwargs["position_embeddings"])}
        theirs = module.forward(*args, **kwargs)
    fused = replacement(structure, FusionContext(backend, None))
    if isinstance(fused, FusedLayer):
        fused.overwrites_input = False
    ours = fused.forward(*args, **kwargs)
    if isinstance(structure, Router):
        ours, theirs = _by_logit(*ours), _by_logit(*theirs)
    ours, theirs = (one if isinstance(one, tuple) else (one,) for one in (ours, theirs))
    if not theirs[0].any():  # its weights may yet be trained
        raise Unfit("it gave only zeros in a trial, which prove nothing")
    return all(a is b is None or (a.dtype == b.dtype and agree(a, b, dtype)) for a, b in zip(ours, theirs, strict=True))


def _replayed(call: Call, x: Tensor) -> Tensor:
    """In place of a layer's block, which has had a trial of its own. Rounding might make it choose other experts."""
    output = call.output[0] if isinstance(call.output, tuple) else call.output
    return output if agree(x, call.input, x.dtype) else torch.full_like(output, torch.nan)


def _by_logit(logits: Tensor, weights: Tensor, chosen: Tensor) -> tuple[Tensor, ...]:
    """A router's result, whichever way it breaks ties. They are common in half precision."""
    return logits, weights, logits.gather(1, chosen)


def _scrambled(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """At a trial's first few positions, most of a head would hardly turn."""
    angles = torch.arange(cos.numel(), device=cos.device).view(cos.shape).square()
    return angles.cos().to(cos.dtype), angles.sin().to(sin.dtype)


class TrialContext:
    """Stands in for the pools. Each output shows an error in any of its inputs, or in the size of a head."""

    def attend(self, q: Tensor, kv: tuple[Tensor, Tensor], scale: float, rotary: Any = None, **_: Any) -> Tensor:
        q, pool = q.clone(), q.new_empty((2, *kv[0].shape))
        TORCH.store(q, *kv, rotary, pool, torch.arange(len(q), device=q.device), False)
        key, value = pool.repeat_interleave(q.shape[1] // pool.shape[2], 2)
        parts = torch.stack([q, key, value]).float()
        query, key, value = parts / parts.abs().mean((1, 2, 3), keepdim=True).clamp(min=1e-20)  # none drowns another
        return (query - key + 2 * value).flip(2).to(q.dtype)

    def convolve(self, x: Tensor, convolution: Convolution) -> Tensor:
        weight, bias, silu = convolution
        result = _even(x) * _even(weight.sum(1)) + (0 if bias is None else _even(bias))
        return (nn.functional.silu(result) if silu else result).to(x.dtype)

    def scan(self, inputs: ScanInputs, delta: bool) -> Tensor:
        query, key, value, decay, rate = map(_even, inputs)
        columns = torch.arange(value.shape[2], device=value.device) % key.shape[2]
        read = (query - 2 * key).repeat_interleave(value.shape[1] // key.shape[1], 1)[:, :, columns]
        return (read + value.flip(2) + (decay - rate + delta)[..., None]).to(inputs.value.dtype)


def _even(x: Tensor) -> Tensor:
    """In float32, and so scaled that it drowns no other term of a sum."""
    return x.float() / x.float().abs().mean().clamp(min=1e-20)
