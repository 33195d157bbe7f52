"""A model's copy that computes in float32, against which its own rounding is measured."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from decodelab.engine.fusion.quantised import contents, is_quantised_linear


def in_float32(model: Any) -> Any:
    """Its quantised weights are shared, and widened only while they are used."""
    stand_ins = {id(layer): _Widening(layer) for layer in model.modules() if is_quantised_linear(layer)}
    return nn.Module.float(copy.deepcopy(model, stand_ins))  # transformers refuses to cast a quantised model


class _Widening(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        vars(self)["_layer"] = layer  # not as a child, which would be cast
        self.weight = torch.empty(0)  # some models read its dtype

    def forward(self, x: Tensor) -> Tensor:
        layer: Any = self._layer
        if (weight := _dequantised(layer)) is None:
            return layer(x).float()
        return linear(x, weight.float(), None if layer.bias is None else layer.bias.float())


def _dequantised(layer: Any) -> Tensor | None:
    """None for a format that only its own kernel reads."""
    weight, kind = layer.weight, type(layer.weight)
    if kind.__module__.startswith("torchao."):
        return weight.dequantize()
    if kind.__name__ == "Int8Params":
        steps, scales = contents(weight, vars(layer)).tensors
        return steps * (scales[:, None] / 127)
    if kind.__name__ == "Params4bit" and not getattr(weight.quant_state, "packing_format_for_cpu", False):
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(weight.data, weight.quant_state)
    return None
