"""Linear layers through the library that is quickest for a few rows. There is no Triton version: cuBLAS serves."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_X86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
_X86_ONEDNN = _X86 and torch.backends.mkldnn.is_available()
_NARROW_ROWS = 24  # up to here the time goes into reading the weight
_PACKED_ROWS = 256  # more hide the cost of packing anew
_CHECKED_ROWS = 256  # of a weight, at a time
_PACKED_SIZE = 2**16  # a smaller weight stays in the processor's cache, and oneDNN's set-up costs more than its matmul

Packed = dict[tuple[tuple[int, ...], str], Any]
"""Copies of weights in the libraries' own layouts, in which five rows cost about as much as one.

They are found by the weights' `id`, so their owner must keep those alive, and empty this when one changes.
"""


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None


def _uses_onednn(like: Tensor) -> bool:
    """torch gives float32 to MKL, which on an AMD EPYC took 1.4 times as long as oneDNN for 2 to 128 rows."""
    return _X86_ONEDNN and like.is_cpu and like.dtype == torch.float32 and bool(torch.backends.mkldnn.enabled)


def packs(weight: Tensor) -> bool:
    return _uses_onednn(weight) and weight.numel() >= _PACKED_SIZE


class _Narrow(NamedTuple):
    """A weight in 16 bits, without loss. FBGEMM widens it as it reads, and all the arithmetic is in float32."""

    packed: Any
    scale: Tensor  # [outputs]: the power of two by which each row was divided, to fit float16's range


def _narrowed(weight: Tensor) -> _Narrow | None:
    """None unless every value stays exactly as it is, which is so for most checkpoints saved in half precision."""
    operators = torch.ops.quantized
    if torch.backends.quantized.engine not in ("x86", "fbgemm") or not hasattr(operators, "linear_dynamic_fp16"):
        return None
    scaled, scales = weight.new_empty(weight.shape), []
    for rows, out in zip(weight.split(_CHECKED_ROWS), scaled.split(_CHECKED_ROWS), strict=True):
        largest = rows.abs().amax(1, keepdim=True)
        scales.append(torch.exp2(torch.frexp(largest).exponent.to(weight.dtype) - 15))
        if not (largest.isfinite().all() and torch.equal(out.copy_((rows / scales[-1]).half()) * scales[-1], rows)):
            return None
    return _Narrow(operators.linear_prepack_fp16(scaled, None), torch.cat(scales)[:, 0])


def linears(x: Tensor, layers: Sequence[Linear], packed: Packed | None = None) -> Sequence[Tensor]:
    """Each layer's result for `x` [..., inputs]. Packed, they are one matmul."""
    rows, weights = x.numel() // x.shape[-1], [layer.weight for layer in layers]
    size = sum(weight.numel() for weight in weights)
    if not (_uses_onednn(x) and rows) or size < _PACKED_SIZE:
        return [functional.linear(x, *layer) for layer in layers]
    if packed is None or rows > _PACKED_ROWS:
        return [(_onednn if layer.weight.is_contiguous() else functional.linear)(x, *layer) for layer in layers]
    product = _packed_product(x, weights, packed, rows)
    results = product.split_with_sizes([weight.shape[0] for weight in weights], -1) if len(layers) > 1 else [product]
    return [result if bias is None else result.add_(bias) for result, (_, bias) in zip(results, layers, strict=True)]


def _packed_product(x: Tensor, weights: Sequence[Tensor], packed: Packed, rows: int) -> Tensor:
    def joined() -> Tensor:
        return torch.cat(list(weights)) if len(weights) > 1 else weights[0].contiguous()

    ids = tuple(map(id, weights))
    if rows <= _NARROW_ROWS:
        if (ids, "narrow") not in packed:
            packed[ids, "narrow"] = _narrowed(joined())
        if narrow := packed[ids, "narrow"]:
            return torch.ops.quantized.linear_dynamic_fp16.default(x, narrow.packed).mul_(narrow.scale)
    if (ids, "wide") not in packed:
        packed[ids, "wide"] = torch.ops.mkldnn._reorder_linear_weight(joined(), _PACKED_ROWS)
    return _onednn(x, packed[ids, "wide"], None)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The operator that torch.compile emits. The public route, through `to_mkldnn`, copies twice."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
