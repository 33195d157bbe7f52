"""Paged attention in torch: tiles of similar size go through one batched call."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from decodelab.kernels.layout import SCRATCH, Layout

# cuDNN plans again for every new shape, and every step has a new one.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def tile_size(rows: int, group: int, dim: int, dtype: torch.dtype, prefill: bool) -> int:
    """Tokens in a tile. Each scores its siblings' tails only to mask them, so decoding tiles stay small."""
    return min(rows, 128 if prefill else 16)


class _Bucket(NamedTuple):
    tokens: Tensor  # [tiles, size]; a short tile repeats its last token
    slots: Tensor  # [tiles, keys]
    visible: Tensor  # [tiles, size, keys]


class Attention:
    """The attention of one forward pass. The tables are built once, and serve every layer."""

    def __init__(self, layout: Layout) -> None:
        tiles = layout.tiles[layout.tiles[:, 1] > 0]
        first, count, _ = tiles.unbind(1)
        keys = layout.shared[first + count - 1]
        if layout.tail_length is not None:
            keys = keys + count * layout.tail_length[first]
        # Sizes within a bucket differ by less than a factor of two, so one long prompt does not pad all the others.
        kinds = count.log2().ceil() * 64 + keys.clamp(min=64).log2().ceil()
        self._buckets = [_bucket(layout, tiles[kinds == kind]) for kind in kinds.unique()]

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """query [tokens, heads, dim]; keys and values [slots, kv heads, dim]; returns [tokens, heads, dim]."""
        out = query.new_zeros(query.shape)
        with sdpa_kernel(_BACKENDS):
            for tokens, slots, visible in self._buckets:
                # The query heads of a KV head become rows of one matrix, so its keys are read once.
                q = _take(query, tokens).reshape(len(tokens), keys.shape[1], -1, query.shape[2])
                mask = visible.repeat(1, query.shape[1] // keys.shape[1], 1)[:, None]
                attended = scaled_dot_product_attention(q, _take(keys, slots), _take(values, slots), mask, scale=scale)
                out[tokens] = attended.reshape(len(tokens), query.shape[1], -1, query.shape[2]).transpose(1, 2)
        return out


def _take(source: Tensor, index: Tensor) -> Tensor:
    """source [n, heads, dim] at index [tiles, size], as [tiles, heads, size, dim]."""
    return source.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)


def _bucket(layout: Layout, tiles: Tensor) -> _Bucket:
    first, count, request = tiles.unbind(1)
    member = torch.arange(int(count.max()), device=tiles.device).minimum(count[:, None] - 1)
    tokens = first[:, None] + member
    shared = layout.shared[tokens]
    position = torch.arange(int(shared.max()), device=tiles.device)
    slots = layout.blocks[request][:, position // layout.block_size] * layout.block_size + position % layout.block_size
    visible = position < shared[..., None]
    if layout.tails is not None and layout.tail_length is not None:
        tails = layout.tails[tokens, : int(layout.tail_length[tokens].max())]  # [tiles, size, depth]
        own = member[..., None] == torch.arange(member.shape[1], device=tiles.device)
        slots = torch.cat([slots, tails.flatten(1)], 1)
        visible = torch.cat([visible, (own[..., None] & (tails != SCRATCH)[:, None]).flatten(2)], 2)
    # A masked key still enters the products, where a stale NaN would spread. Read one that this pass wrote instead.
    return _Bucket(tokens, slots.where(visible.any(1), layout.slot[first, None]), visible)
