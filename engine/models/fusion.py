"""Replacements, in the engine's copy of a model, for the modules that surround the matmuls.

A module is replaced if its forward method is, instruction for instruction, that of a Llama, Mistral or Qwen, and if the
replacement reproduces a trial run of it. The trial alone would miss a rule that acts only at large values or late
positions, and the code alone a difference in what it calls, such as another rotary embedding.
"""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from decodelab.engine.models.attention import ForwardContext
from decodelab.kernels.backend import Backend
from decodelab.kernels.linear import Linear, Packed
from decodelab.kernels.lora import Adapter

_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")

_Hooked = Mapping[nn.Module, bool]  # for each module with hooks, whether some are pre-hooks


class FusionContext(NamedTuple):
    """What the replacements compute with."""

    backend: Backend
    packed: Packed | None


def fuse(module: nn.Module, fusion: FusionContext, hooked: _Hooked, trial: Callable[[], object]) -> None:
    """Replace parts of `module`, which must have no custom code. `trial` runs it on a few tokens.

    The modules around a hooked one are left as they are, since their replacements would not call it. So is one with
    a pre-hook, which may set its attributes.
    """
    known = _replacements()
    by_class = {kind: known.get(_code(kind)) for kind in {type(part) for part in module.modules()}}
    candidates = {part: ours for part in module.modules() if (ours := by_class[type(part)]) and not hooked.get(part)}
    calls: dict[nn.Module, tuple[tuple, dict, Any]] = {}

    def note(part: nn.Module, args: tuple, kwargs: dict, output: Any) -> None:
        calls[part] = args, kwargs, output

    if candidates:
        with ExitStack() as hooks:
            for part in candidates:
                hooks.enter_context(part.register_forward_hook(note, with_kwargs=True))
            trial()

    chosen: dict[nn.Module, Any] = {}
    for part, call in calls.items():  # a module's call ends after those of its children
        plain = all(_is_linear(one, hooked) or "SiLU" in type(one).__name__ or one in chosen for one in part.children())
        hooked_within = any(one in hooked for child in part.children() for one in child.modules())
        if (
            plain
            and not hooked_within
            and _reproduces(candidates[part](part, FusionContext(fusion.backend, None)), part, *call)
        ):
            chosen[part] = candidates[part]
    _replace(module, fusion, chosen, hooked)


def _replace(module: nn.Module, fusion: FusionContext, chosen: dict[nn.Module, Any], hooked: _Hooked) -> None:
    for name, child in list(module.named_children()):
        own = fusion._replace(packed=None) if child in hooked else fusion  # a hook may edit its module's weights
        if _is_linear(child, hooked) and not hooked.get(child):
            setattr(module, name, Projection(child, own))
        elif child in chosen:
            setattr(module, name, chosen[child](child, own))
        elif not type(child).__module__.startswith("peft."):
            _replace(child, own, chosen, hooked)


def unfused_adapters(module: nn.Module) -> list[str]:
    """The paths of those that `fuse` has left to PEFT's own code."""
    return [path for path, part in module.named_modules() if hasattr(part, "base_layer")]


def _code(kind: Any) -> tuple[object, ...]:
    code = inspect.unwrap(kind.forward).__code__
    return code.co_code, code.co_names, tuple(value for value in code.co_consts if value != kind.forward.__doc__)


def _replacements() -> dict[tuple[object, ...], Any]:
    """Made anew each time, since any of these classes may have been given another forward method."""
    roles, found = {"RMSNorm": Norm, "MLP": _GatedMLP, "Attention": _Attention, "DecoderLayer": _Layer}, {}
    for family in _FAMILIES:
        file = import_module("transformers.models.{0}.modeling_{0}".format(family.lower()))
        for role, ours in roles.items():
            kind = getattr(file, family + role)
            code = getattr(inspect.unwrap(kind.forward), "__code__", None)
            if code and (code.co_filename, code.co_qualname) == (file.__file__, f"{family}{role}.forward"):
                found[_code(kind)] = ours
    return found


def _reproduces(replacement: nn.Module, part: nn.Module, args: tuple, kwargs: dict, output: Any) -> bool:
    own = [value.clone() if isinstance(value, Tensor) else value for value in args]
    with torch.inference_mode():
        ours = replacement(*own, **kwargs)
    ours, theirs = (value[0] if isinstance(value, tuple) else value for value in (ours, output))
    return agree(ours, theirs, theirs.dtype)


def agree(ours: Tensor, theirs: Tensor, dtype: torch.dtype) -> bool:
    """Within what rounding to `dtype` explains."""
    return bool((ours.float() - theirs.float()).norm() <= max(1e-4, 8 * torch.finfo(dtype).eps) * theirs.float().norm())


def _is_linear(layer: Any, hooked: _Hooked) -> bool:
    """Whether a `Projection` computes what it does: a linear layer, perhaps with one active adapter of plain LoRA."""
    if (type(layer).__module__, type(layer).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return type(layer) in (nn.Linear, Conv1D)
    if type(layer.base_layer) not in (nn.Linear, Conv1D) or any(part in hooked for part in list(layer.modules())[1:]):
        return False
    if layer.disable_adapters and layer.merged:  # PEFT's forward method unmerges it
        return False
    names = _active_adapters(layer)
    for name in names:
        down, up = layer.lora_A[name], layer.lora_B[name]
        plain = all(type(one) is nn.Linear and one.bias is None and one.weight.is_contiguous() for one in (down, up))
        if name in layer.lora_variant or not plain or down.weight.dtype != up.weight.dtype:
            return False
    return len(names) <= 1


def _active_adapters(layer: Any) -> list[str]:
    if not hasattr(layer, "lora_A") or layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]


class Projection(nn.Module):
    """A linear layer, with its adapter. It has views of their own tensors."""

    def __init__(self, layer: Any, fusion: FusionContext) -> None:
        super().__init__()
        base = getattr(layer, "base_layer", layer)
        weight, bias = base.weight.detach(), None if base.bias is None else base.bias.detach()
        self.fusion, self.linear = fusion, Linear(weight.T if isinstance(base, Conv1D) else weight, bias)  # as in GPT-2
        self.weight = self.linear.weight  # some models read its dtype
        self.adapter: Adapter | None = None
        for name in _active_adapters(layer):
            down, up = layer.lora_A[name].weight.detach(), layer.lora_B[name].weight.detach()
            self.adapter = Adapter(down, up, float(layer.scaling[name]))
        self.out: Tensor | None = None  # where `forward` writes, if anywhere

    def forward(self, x: Tensor) -> Tensor:
        return self.project(x.flatten(0, -2), out=self.out).unflatten(0, x.shape[:-1])

    def project(self, x: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
        result = self.fusion.backend.project(x, self.linear, self.fusion.packed, out, add)
        if self.adapter:
            self.fusion.backend.adapt(x, [result], [self.adapter])
        return result


class Norm(nn.Module):
    def __init__(self, norm: Any, fusion: FusionContext) -> None:
        super().__init__()
        self._weight, self._eps, self._backend = norm.weight.detach(), norm.variance_epsilon, fusion.backend

    def forward(self, x: Tensor) -> Tensor:
        return self._backend.rms_norm(x, self._weight, self._eps)


class _GatedMLP(nn.Module):
    def __init__(self, mlp: Any, fusion: FusionContext) -> None:
        super().__init__()
        self._fusion, self._down = fusion, Projection(mlp.down_proj, fusion)
        self._inner = Projection(mlp.gate_proj, fusion), Projection(mlp.up_proj, fusion)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """With a `residual` [rows, hidden], the result is added to that, in place."""
        (backend, packed), (gate, up), rows = self._fusion, self._inner, x.flatten(0, -2)
        if gate.adapter and up.adapter:
            results = [backend.project(rows, layer.linear, packed) for layer in (gate, up)]
            gated = backend.adapt_gated(rows, results, [gate.adapter, up.adapter])
        elif gate.adapter or up.adapter:
            gated = backend.silu_gate(gate.project(rows), up.project(rows))
        else:
            gated = backend.project_gated(rows, gate.linear, up.linear, packed)
        return self._down.project(gated, out=residual, add=residual is not None).view(x.shape)


class _Attention(nn.Module):
    def __init__(self, attention: Any, fusion: FusionContext) -> None:
        super().__init__()
        self._fusion, self._out = fusion, Projection(attention.o_proj, fusion)
        query, key, value = (Projection(getattr(attention, f"{name}_proj"), fusion) for name in "qkv")
        self._qkv = query.linear, key.linear, value.linear
        self._adapters = {place: layer.adapter for place, layer in enumerate((query, key, value)) if layer.adapter}
        self._norms = [
            Norm(getattr(attention, name), fusion) for name in ("q_norm", "k_norm") if hasattr(attention, name)
        ]
        self._dim, self._scale = attention.head_dim, attention.scaling

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        paged: ForwardContext,
        residual: Tensor | None = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        """`hidden_states` is [batch, length, hidden], and the rotary cosine and sine are [batch, length, dim]."""
        (backend, packed), rows = self._fusion, hidden_states.flatten(0, 1)
        projected = backend.project_qkv(rows, *self._qkv, packed)
        if self._adapters:
            backend.adapt(rows, [projected[place] for place in self._adapters], list(self._adapters.values()))
        q, k, v = (heads.view(rows.shape[0], -1, self._dim) for heads in projected)
        if self._norms:
            q, k = self._norms[0](q), self._norms[1](k)
        attended = paged.attend(q, (k, v), self._scale, rotary=position_embeddings)
        output = self._out.project(attended.flatten(1), out=residual, add=residual is not None)
        return output.view(hidden_states.shape), None


class _Layer(nn.Module):
    """The matmuls add their results to the residual stream themselves, so the input becomes the output."""

    overwrites_input = True  # unless a hook will look at it afterwards

    def __init__(self, layer: Any, fusion: FusionContext) -> None:
        super().__init__()
        self._first, self._second = (
            Norm(n, fusion).forward for n in (layer.input_layernorm, layer.post_attention_layernorm)
        )
        self._attention, self._mlp = _Attention(layer.self_attn, fusion).forward, _GatedMLP(layer.mlp, fusion).forward

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], paged: ForwardContext, **_: Any
    ) -> Tensor:
        if not self.overwrites_input:
            hidden_states = hidden_states.clone()
        residual = hidden_states.view(-1, hidden_states.shape[2])
        self._attention(self._first(hidden_states), position_embeddings, paged, residual)
        return self._mlp(self._second(hidden_states), residual)
