"""The replacement for a linear layer, on which the other replacements build."""

from collections.abc import Container
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from decodelab.engine.fusion.quantised import is_quantised_linear
from decodelab.kernels.backend import Backend
from decodelab.kernels.linear import Linear, Packed
from decodelab.kernels.lora import Adapter

_LORA_LAYERS = {"layer.Linear", "bnb.Linear4bit", "bnb.Linear8bitLt", "torchao.TorchaoLoraLinear"}


class FusionContext(NamedTuple):
    """What the replacements compute with."""

    backend: Backend
    packed: Packed | None


class LinearShare(nn.Linear):
    """One rank's share of a linear layer."""

    @property
    def communicates(self) -> bool:
        """In a paged pass. If not, it is a plain linear layer there."""
        raise NotImplementedError


def is_linear(layer: Any, hooked: Container[nn.Module]) -> bool:
    """Whether a `Projection` computes what it does: a linear layer, perhaps with one active adapter of plain LoRA."""
    if f"{type(layer).__module__}.{type(layer).__name__}".removeprefix("peft.tuners.lora.") not in _LORA_LAYERS:
        return _is_base_layer(layer)
    if not _is_base_layer(layer.base_layer) or any(part in hooked for part in list(layer.modules())[1:]):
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


def _is_base_layer(layer: object) -> bool:
    return type(layer) in (nn.Linear, Conv1D) or isinstance(layer, LinearShare) or is_quantised_linear(layer)


def _active_adapters(layer: Any) -> list[str]:
    if not hasattr(layer, "lora_A") or layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]


class Replacement(nn.Module):
    """The code around a module may read its attributes, so a replacement has those of the module that it replaces."""

    def stand_in_for(self, module: nn.Module) -> None:
        vars(self)["_replaced"] = module  # not as a child

    def __getattr__(self, name: str) -> Any:
        if name in self._modules or "_replaced" not in vars(self):
            return super().__getattr__(name)
        return getattr(self._replaced, name)


class Projection(Replacement):
    """A linear layer, with its adapter. It has views of their own tensors.

    `linear` is None if the layer is more than a matmul by a plain weight, so that no kernel may take over its work.
    """

    def __init__(self, layer: Any, fusion: FusionContext) -> None:
        super().__init__()
        base = getattr(layer, "base_layer", layer)
        self.fusion, self._own_forward = fusion, base.forward
        does_more = is_quantised_linear(base) or (isinstance(base, LinearShare) and base.communicates)
        self.linear = None if does_more else _plain(base)
        shape: Any = self.linear.weight.shape if self.linear else (base.out_features, base.in_features)
        self.outputs, self.inputs = shape
        vars(self)["weight"] = self.linear.weight if self.linear else base.weight  # some models read its dtype
        self.adapter: Adapter | None = None
        for name in _active_adapters(layer):
            down, up = layer.lora_A[name].weight.detach(), layer.lora_B[name].weight.detach()
            self.adapter = Adapter(down, up, float(layer.scaling[name]))
        self.out: Tensor | None = None  # where `forward` writes, if anywhere

    def forward(self, x: Tensor) -> Tensor:
        return self.project(x.flatten(0, -2), out=self.out).unflatten(0, x.shape[:-1])

    def project(self, x: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
        if self.linear:
            result = self.fusion.backend.project(x, self.linear, self.fusion.packed, out, add)
        else:
            result = self._own_forward(x)
            result = result.contiguous() if out is None else out.add_(result) if add else out.copy_(result)
        if self.adapter:
            self.fusion.backend.adapt(x, [result], [self.adapter])
        return result


def _plain(layer: Any) -> Linear:
    weight, bias = layer.weight.detach(), None if layer.bias is None else layer.bias.detach()
    return Linear(weight.T if isinstance(layer, Conv1D) else weight, bias)  # as in GPT-2
