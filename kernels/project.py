"""Linear layers together with what follows them in a transformer, in torch. `x` is [rows, inputs]."""

from collections.abc import Sequence

from torch import Tensor

from decodelab.kernels.gate import Activation, gated
from decodelab.kernels.linear import Linear, Packed, linears


def project(x: Tensor, layer: Linear, packed: Packed | None, out: Tensor | None = None, add: bool = False) -> Tensor:
    """The result is written to the contiguous `out` if there is one or, with `add`, added to it."""
    (result,) = linears(x, [layer], packed)
    return result if out is None else out.add_(result) if add else out.copy_(result)


def project_qkv(x: Tensor, query: Linear, key: Linear, value: Linear, packed: Packed | None) -> Sequence[Tensor]:
    """The three layers' results."""
    return linears(x, [query, key, value], packed)


def project_gated(
    x: Tensor, gate: Linear, up: Linear, packed: Packed | None, activation: Activation = "silu"
) -> Tensor:
    """`gated` of the two layers' results."""
    gates, ups = linears(x, [gate, up], packed)
    return gated(gates, ups, activation)
