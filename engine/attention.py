"""The attention function that HF's model classes call, and the context that reaches it as a forward argument."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from decodelab.kernels.backend import Backend
from decodelab.kernels.layout import Layout

IMPLEMENTATION = "decodelab"


class Context:
    """One forward pass's view of the pool [layers, 2, slots, kv heads, dim]."""

    def __init__(self, backend: Backend, pool: Tensor, layout: Layout) -> None:
        self.layers_served = 0
        self._backend, self._pool, self._slot = backend, pool, layout.slot
        self._attend = backend.Attention(layout)

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, rotary: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """Write `k` and `v` to the pool, and attend from it. Each is [tokens, heads, dim], like the result."""
        pool = self._pool[layer]
        self._backend.store(q, k, v, rotary, pool, self._slot)
        self.layers_served += 1
        return self._attend(q, pool[0], pool[1], scale)


def _paged_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float,
    paged: Context,
    **_: Any,
) -> tuple[Tensor, None]:
    """Inputs are [1, heads, tokens, dim], already rotated; the output is [1, tokens, heads, dim]."""
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    layer: Any = module.layer_idx
    return paged.attend(layer, q, k, v, scaling)[None], None


AttentionInterface.register(IMPLEMENTATION, _paged_attention)
