"""What the engine knows of quantised weights: which layers hold them, and of which plain tensors they consist.

Neither library is imported here. A quantised layer always runs its library's own code.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

LIBRARIES = ("bitsandbytes.", "torchao.")
_PLAIN = (Tensor, nn.Parameter)
_LAYER_HOMES = ("bitsandbytes.nn.", "transformers.integrations.")


class Contents(NamedTuple):
    """All that decides the values of a weight."""

    tensors: list[Tensor]  # plain ones, in the weight's own memory
    settings: str = ""


def is_quantised_linear(layer: object) -> bool:
    """bitsandbytes and transformers have subclasses of the linear layer, and torchao has subclasses of its weight."""
    if type(layer) is nn.Linear:
        return type(layer.weight).__module__.startswith(LIBRARIES)
    return isinstance(layer, nn.Linear) and type(layer).__module__.startswith(_LAYER_HOMES)


def looks_for_outliers(layer: Any) -> bool:
    """LLM.int8() then picks, on the host, the columns in which any token of a pass has a large value.

    A token's result so depends on the others, even on later ones, and the pass cannot be captured.
    """
    return is_quantised_linear(layer) and getattr(getattr(layer, "state", None), "threshold", 0) > 0


def contents(weight: Any, layer: dict[str, Any]) -> Contents:
    """Of a parameter or buffer. `layer` has the attributes of its module, among which bitsandbytes keeps some."""
    if type(weight) in _PLAIN:
        return Contents([weight])
    if hasattr(weight, "__tensor_flatten__"):  # torch's protocol for a tensor that wraps others
        names, settings = weight.__tensor_flatten__()
        inner = [contents(part, layer) for name in names if isinstance(part := getattr(weight, name), Tensor)]
        tensors = [tensor for part in inner for tensor in part.tensors]
        return Contents(tensors, repr([type(weight).__name__, settings, *(part.settings for part in inner)]))
    packed = weight.as_subclass(Tensor)
    if (state := getattr(weight, "quant_state", None)) is not None:
        settings = state.quant_type, state.blocksize, layer.get("compute_dtype")
        return Contents([packed, *_scales_of_4_bits(state)], repr(settings))
    if hasattr(weight, "SCB") and "state" in layer:  # its first pass moves the scales to the layer
        scales = [one for one in (weight.SCB, layer["state"].SCB) if one is not None]
        return Contents([packed, *scales[:1]], repr(layer["state"].threshold))
    return Contents([packed])


def _scales_of_4_bits(state: Any) -> Iterator[Tensor]:
    yield from (state.absmax, state.code)
    if state.nested:  # the scales are quantised in turn
        yield from (state.offset, *_scales_of_4_bits(state.state2))
