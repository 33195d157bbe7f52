"""Paged attention in torch: tiles of similar size go through one batched call."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from decodelab.kernels.layout import SCRATCH, Layout

# cuDNN plans again for every new shape, and every step has a new one.
SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_CACHED = 2**21  # bytes for each thread: so many gathered keys and values are still in a CPU's cache when they are read


def tile_size(rows: int, group: int, dim: int, dtype: torch.dtype, prefill: bool) -> int:
    """Tokens in a tile. Each scores its siblings' own tokens only to mask them, so decoding tiles stay small."""
    return min(rows, 128 if prefill else 16)


class Index(NamedTuple):
    """Sparse attention: a token sees only the `most` keys with the largest sum of `weights` * relu(query . key)."""

    query: Tensor  # [tokens, index heads, index dim]
    weights: Tensor  # [tokens, index heads]
    keys: Tensor  # [slots, index dim]
    most: int


class _Bucket(NamedTuple):
    tokens: Tensor  # [tiles, size]; a short tile repeats its last token
    slots: Tensor  # [tiles, keys]
    mask: Tensor  # [tiles, 1 or heads, size, keys]: the bias, or -inf for a key that is not seen


class Attention:
    """The attention of one forward pass in one pool. The tables are built once, and serve every layer."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._buckets: list[_Bucket] | None = None  # made in the first call, which shows the size of a key
        self._masks: list[Tensor] = []  # the buckets', in the form that the heads need

    def _plan(self, most_keys: int) -> list[_Bucket]:
        layout = self._layout
        tiles = layout.tiles[layout.tiles[:, 1] > 0]
        first, count, _ = tiles.unbind(1)
        keys = layout.shared[first].clamp(max=layout.window or 2**31)
        if layout.tail_length is not None:
            keys = keys + count * layout.tail_length[first].clamp(max=layout.window or 2**31)
        # Sizes within a bucket differ by less than a factor of two, so one long prompt does not pad all the others.
        kinds = count.log2().ceil() * 64 + keys.clamp(min=64).log2().ceil()
        buckets = [one for kind in kinds.unique() for one in _buckets(layout, tiles[kinds == kind], most_keys)]

        # Where each token is among the buckets' results, behind a row of zeros for those in no tile.
        none = layout.slot[:0]
        tokens = torch.cat([none, *(bucket.tokens.flatten() for bucket in buckets)])
        places = torch.arange(len(tokens), device=tokens.device)
        self._in_order = len(buckets) == 1 and len(tokens) == len(layout.slot) and torch.equal(tokens, places)
        self._places = torch.zeros_like(layout.slot).scatter_reduce_(0, tokens, places + 1, "amax")
        return buckets

    def __call__(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        index: Index | None = None,
    ) -> Tensor:
        """query [tokens, heads, dim]; keys and values [slots, kv heads, dim]; returns [tokens, heads, dim].

        A `softcap` c turns a score s into c * tanh(s / c). `sinks` [heads] are one more score, which has no value.
        """
        (_, heads, dim), kv_heads = query.shape, keys.shape[1]
        group, results = heads // kv_heads, []
        if self._buckets is None:
            room = _CACHED * torch.get_num_threads() // (2 * kv_heads * dim * keys.itemsize)
            self._buckets = self._plan(room if query.is_cpu else 2**31)
        if index is not None or not self._masks:
            masks = (bucket.mask if index is None else _selected(index, *bucket) for bucket in self._buckets)
            self._masks = [_for_groups(mask, group).to(query.dtype) for mask in masks]
        with nullcontext() if query.is_cpu else sdpa_kernel(SDPA_BACKENDS):
            for (tokens, slots, _), mask in zip(self._buckets, self._masks, strict=True):
                (tiles, size), slots = tokens.shape, slots.view(-1)
                # The query heads of a KV head become rows of one matrix, so its keys are read once.
                q = query if self._in_order else query.index_select(0, tokens.view(-1))
                q = q if size == 1 else q.view(tiles, size, heads, dim).transpose(1, 2)
                q = q.reshape(tiles, kv_heads, -1, dim)
                k = keys.index_select(0, slots).view(tiles, -1, kv_heads, dim).transpose(1, 2)
                v = values.index_select(0, slots).view(tiles, -1, kv_heads, dim).transpose(1, 2)
                if softcap is None and sinks is None:
                    attended = scaled_dot_product_attention(q, k, v, mask, scale=scale)
                else:
                    scores = (q @ k.mT).float() * scale
                    scores = (scores if softcap is None else softcap * (scores / softcap).tanh()) + mask
                    mass = scores.logsumexp(-1, keepdim=True)
                    if sinks is not None:
                        mass = mass.logaddexp(sinks.float().repeat_interleave(size).view(kv_heads, -1, 1))
                    attended = (scores - mass).exp().to(v.dtype) @ v
                if size > 1:
                    attended = attended.view(tiles, kv_heads, group, size, dim).permute(0, 3, 1, 2, 4)
                results.append(attended.reshape(-1, heads, dim))
        if self._in_order:
            return results[0].contiguous()
        return torch.cat([query.new_zeros(1, heads, dim), *results]).index_select(0, self._places)


def _for_groups(mask: Tensor, group: int) -> Tensor:
    """[tiles, 1 or heads, size, keys] as [tiles, 1 or kv heads, group * size, keys]."""
    tiles, heads, size, keys = mask.shape
    return (mask.expand(-1, group, -1, -1) if heads == 1 else mask).reshape(tiles, -1, group * size, keys)


def _selected(index: Index, tokens: Tensor, slots: Tensor, mask: Tensor) -> Tensor:
    """`mask` without the keys that the indexer leaves out."""
    scores = torch.einsum("tshd,tkd->tshk", index.query[tokens].float(), index.keys[slots].float()).relu_()
    scores = torch.einsum("tsh,tshk->tsk", index.weights[tokens].float(), scores)[:, None] + mask
    chosen = scores.topk(min(index.most, scores.shape[-1])).indices
    return torch.full_like(mask, -torch.inf).scatter_(-1, chosen, mask.gather(-1, chosen))


def _buckets(layout: Layout, tiles: Tensor, most_keys: int) -> Iterator[_Bucket]:
    """Each has at most `most_keys`, or else one tile."""
    first, count, request = tiles.unbind(1)
    device, size, window = tiles.device, int(count.max()), layout.window or 2**31
    member = torch.arange(size, device=device).minimum(count[:, None] - 1)
    tokens = first[:, None] + member
    shared = layout.shared[tokens]  # [tiles, size]
    own = torch.zeros_like(shared) if layout.tail_length is None else layout.tail_length[tokens]
    last = shared + own - 1

    oldest = (last - window + 1).clamp(min=0).where(shared > 0, 2**31).amin(1, keepdim=True)
    position = oldest + torch.arange(max(1, int((shared - oldest).max())), device=device)  # [tiles, keys]
    block = (position // layout.block_size).clamp(max=layout.blocks.shape[1] - 1)
    slots = layout.blocks[request].gather(1, block) * layout.block_size + position % layout.block_size
    visible, distance = position[:, None] < shared[..., None], last[..., None] - position[:, None]
    if layout.tails is not None:
        distinct, behind = _tail_keys(layout.tails, tokens, own, window)
        slots, distance = torch.cat([slots, distinct], 1), torch.cat([distance, behind], 2)
        visible = torch.cat([visible, (distinct != SCRATCH)[:, None].expand_as(behind)], 2)
    visible &= distance < (window if layout.reach is None else layout.reach[tokens, None])

    # A masked key still enters the products, where a stale NaN would spread. Read one that is seen instead.
    seen = visible.any(1)
    slots = slots * seen
    slots = slots.where(slots != SCRATCH, slots.amax(1, keepdim=True))
    if slots.numel() <= most_keys or len(tiles) == 1:
        yield _Bucket(tokens, slots, _mask(layout, visible, distance))
        return

    # The longest tiles come first, and in each the keys that are seen, so that little padding is left.
    lengths, by_length = seen.sum(1).sort(descending=True, stable=True)
    order = seen[by_length].argsort(dim=1, descending=True, stable=True)
    tokens, slots = tokens[by_length], slots[by_length].gather(1, order)
    visible, distance = (x[by_length].gather(2, order[:, None].expand_as(x)) for x in (visible, distance))
    mask, start = _mask(layout, visible, distance), 0
    while start < len(tiles):
        keys = max(1, int(lengths[start]))
        part = slice(start, start := start + max(1, most_keys // keys))
        yield _Bucket(tokens[part], slots[part, :keys].contiguous(), mask[part, ..., :keys].contiguous())


def _tail_keys(all_tails: Tensor, tokens: Tensor, own: Tensor, window: int) -> tuple[Tensor, Tensor]:
    """The slots [tiles, keys] in each tile's tails, and how far each lies behind each token; `window` if not at all."""
    back = torch.arange(min(window, int(own.max())), device=tokens.device)
    entry = own[..., None] - 1 - back  # [tiles, size, depth]
    tails = all_tails.index_select(0, tokens.flatten()).unflatten(0, tokens.shape).gather(2, entry.clamp(min=0))
    tails *= entry >= 0
    if tokens.shape[1] == 1:
        return tails[:, 0], back.expand_as(tails)
    # Siblings share most of their ancestors, and each is read once: in the order met, since that of their slots
    # would make the rounding depend on what the pool did before.
    ordered, order = tails.flatten(1).sort()
    rank = (ordered.diff(prepend=ordered[:, :1]) != 0).cumsum(1)
    met = torch.full_like(order, order.shape[1]).scatter_reduce_(1, rank, order, "amin")
    rank = met.argsort(1).argsort(1).gather(1, rank)
    distinct = ordered.new_zeros(len(tokens), 1 + int(rank.max()) if rank.numel() else 0).scatter_(1, rank, ordered)
    place = torch.empty_like(rank).scatter_(1, order, rank).view_as(tails)
    behind = distinct.new_full((*tokens.shape, distinct.shape[1]), window).scatter_(2, place, back.expand_as(tails))
    return distinct, behind


def _mask(layout: Layout, visible: Tensor, distance: Tensor) -> Tensor:
    if layout.bias is None:
        return torch.where(visible[:, None], 0.0, -torch.inf)
    most = layout.bias.shape[1]
    entry = distance.clamp(0, most - 1).where(visible, most)
    table = pad(layout.bias, (0, 1), value=-torch.inf).expand(len(entry), -1, -1)
    return table.gather(2, entry.flatten(1)[:, None].expand(-1, len(layout.bias), -1)).unflatten(2, entry.shape[1:])
