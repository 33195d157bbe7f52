"""The list of what each tile of decoding rows attends to, made once for all the layers of a pass.

Beams and the nodes of a draft tree share most of their ancestors, and the list has each of those once.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from decodelab.kernels.layout import Layout

MOST_TOKENS = 32  # in a tile: one for each bit
_CHUNK = 512


class Nodes(NamedTuple):
    entries: Tensor  # [tiles, 3, most]: the slot, a bit for each of the tile's tokens that sees it, its position
    counts: Tensor  # [tiles]


@triton.jit(do_not_specialize=["blocks_stride", "tails_stride"])
def _list(
    entries: tl.tensor,
    counts: tl.tensor,
    tiles: tl.tensor,
    blocks: tl.tensor,
    shared: tl.tensor,
    tails: tl.tensor,
    tail_length: tl.tensor,
    reach: tl.tensor,
    most: tl.tensor,
    blocks_stride: tl.tensor,
    tails_stride: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    T: tl.constexpr,
    N: tl.constexpr,
    DEPTHS: tl.constexpr,
) -> None:
    tile, member = tl.program_id(0).to(tl.int64), tl.arange(0, T)
    token, present = tl.load(tiles + tile * 3) + member, member < tl.load(tiles + tile * 3 + 1)
    prompt, out = blocks + tl.load(tiles + tile * 3 + 2) * blocks_stride, entries + tile * 3 * most
    seen, own = tl.load(shared + token, present, 0).to(tl.int32), tl.load(tail_length + token, present, 0).to(tl.int32)
    since = tl.zeros_like(seen) if WINDOW is None else tl.maximum(seen + own - WINDOW, 0)
    if reach is not None:
        since = tl.maximum(seen + own - tl.load(reach + token, present, 0).to(tl.int32), 0)
    bit, longest = 1 << member, tl.max(seen)
    oldest = tl.min(tl.where(seen > 0, tl.minimum(since, longest), longest))

    for start in range(oldest, longest, N):
        position = start + tl.arange(0, N)
        used, at = position < longest, out + position - oldest
        sees = (position[:, None] < seen[None, :]) & (position[:, None] >= since[None, :])
        tl.store(at, tl.load(prompt + position // BLOCK_SIZE, used, 0) * BLOCK_SIZE + position % BLOCK_SIZE, used)
        tl.store(at + most, tl.sum(tl.where(sees, bit[None, :], 0), 1), used)
        tl.store(at + 2 * most, position, used)

    count, deepest = longest - oldest, tl.max(own)
    for start in range(tl.min(tl.where(own > 0, tl.maximum(since - seen, 0), deepest)), deepest, DEPTHS):
        depth = start + tl.arange(0, DEPTHS)[:, None]
        sees = (depth < own[None, :]) & (depth >= (since - seen)[None, :])
        slot = tl.load(tails + token[None, :] * tails_stride + depth, sees, 0).to(tl.int32)
        members = tl.sum(tl.where(slot[:, :, None] == slot[:, None, :], bit[None, None, :], 0), 2)
        leads = (slot != 0) & ((members & -members) == bit[None, :])  # it is the first of those that share the node
        each = tl.sum(leads.to(tl.int32), 1)
        to = out + count + (tl.cumsum(each) - each)[:, None] + tl.cumsum(leads.to(tl.int32), 1) - 1
        tl.store(to, slot, leads)
        tl.store(to + most, members, leads)
        tl.store(to + 2 * most, seen[None, :] + depth, leads)
        count += tl.sum(each)
    tl.store(counts + tile, count)


def list_nodes(layout: Layout, tails: Tensor) -> Nodes:
    tiles, members = len(layout.tiles), triton.next_power_of_2(layout.tile_size)
    most = triton.cdiv(layout.blocks.shape[1] * layout.block_size + layout.tile_size * tails.shape[1], 16) * 16
    nodes = Nodes(*(tails.new_empty(shape, dtype=torch.int32) for shape in ((tiles, 3, most), (tiles,))))
    _list[(tiles,)](
        *nodes,
        layout.tiles,
        layout.blocks,
        layout.shared,
        tails,
        layout.tail_length,
        layout.reach,
        most,
        layout.blocks.stride(0),
        tails.stride(0),
        BLOCK_SIZE=layout.block_size,
        WINDOW=layout.window,
        T=members,
        N=_CHUNK,
        DEPTHS=min(max(128, 2048 // members), 8192 // members**2),
        num_warps=8,
    )
    return nodes
