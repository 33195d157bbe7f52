"""The replacement for a linear layer, on which the other replacements build."""

from collections.abc import Container
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from decodelab.kernels.backend import Backend
from decodelab.kernels.linear import Linear, Packed
from decodelab.kernels.lora import Adapter


class FusionContext(NamedTuple):
    """What the replacements compute with."""

    backend: Backend
    packed: Packed | None


def is_linear(layer: Any, hooked: Container[nn.Module]) -> bool:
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


class Replacement(nn.Module):
    """The code around a module may read its attributes, so a replacement has those of the module that it replaces."""

    def stand_in_for(self, module: nn.Module) -> None:
        vars(self)["_replaced"] = module  # not as a child

    def __getattr__(self, name: str) -> Any:
        if name in self._modules or "_replaced" not in vars(self):
            return super().__getattr__(name)
        return getattr(self._replaced, name)


class Projection(Replacement):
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
