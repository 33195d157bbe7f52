"""DeepSeek V3.2's indexer. HF's would choose among the packed row's tokens, so the choice moves to attention."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from decodelab.kernels.attention import Index


def replace_indexers(module: nn.Module) -> None:
    """Only DeepSeek's own: in a trial no real indexer leaves a key out, so another might differ unseen."""
    for layer in list(module.modules()):
        if any(kind.__name__ == "DeepseekV32Indexer" for kind in type(layer._modules.get("indexer")).__mro__):
            layer.indexer = _Indexer(layer.indexer)


def take_index(attention: nn.Module) -> Index | None:
    """What the indexer of that layer, if it has been replaced, has just computed."""
    indexer = attention._modules.get("indexer")
    return indexer.take() if isinstance(indexer, _Indexer) else None


class _Indexer(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        self.original, self._latest = original, list[Index]()

    def forward(
        self, hidden_states: Tensor, q_resid: Tensor, position_embeddings: tuple[Tensor, Tensor], *_: Any, **__: Any
    ) -> Tensor:
        """Computes the queries, weights and keys for `take`. The indices that it returns are never read."""
        own, turned = self.original, self.original.qk_rope_head_dim
        q = own.wq_b(q_resid).unflatten(-1, (own.n_heads, own.head_dim))
        k = own.k_norm(own.wk(hidden_states))[:, :, None]
        rotate = sys.modules[type(own).__module__].apply_rotary_pos_emb
        heads = rotate(q[..., :turned], k[..., :turned], *position_embeddings, unsqueeze_dim=2)
        q, k = (torch.cat([head, whole[..., turned:]], -1) for head, whole in zip(heads, (q, k), strict=True))
        # HF also scales by two positive constants, which change no ranking.
        weights = own.weights_proj(hidden_states.to(own.weights_proj.weight.dtype))
        self._latest[:] = [Index(q.flatten(0, 1), weights.flatten(0, 1), k.flatten(0, 2), own.index_topk)]
        return q.new_zeros((*q.shape[:2], 1), dtype=torch.int32)

    def take(self) -> Index:
        return self._latest.pop()
