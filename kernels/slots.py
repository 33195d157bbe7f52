"""Handing out a request's free slots, in torch."""

from typing import NamedTuple

import torch
from torch import Tensor


class Space(NamedTuple):
    """Where the requests' new tokens may go in one pool."""

    blocks: Tensor  # [requests, blocks]: each one's tail blocks, padded with SCRATCH
    block_size: int
    slots: int  # of the whole pool
    window: int | None


class Allocation(NamedTuple):
    slot: Tensor  # [requests, n]; SCRATCH where none is needed
    in_use: Tensor  # [requests], with these
    overflow: Tensor  # [requests]: whether it has run out, which makes its slots arbitrary


def allocate(space: Space, paths: Tensor, needs_slot: Tensor) -> Allocation:
    """Give each of `needs_slot` [requests, n] the lowest slot of its request that none of `paths` [requests, ...] has.

    So the slots of pruned, finished and rejected branches are used again at once.
    """
    size = space.block_size
    own = (space.blocks[..., None] * size + torch.arange(size, device=paths.device)).flatten(1)
    reached = paths.new_zeros(space.slots, dtype=torch.bool).index_fill_(0, paths.flatten(), True)
    real = own >= size
    free, asked = (real & ~reached[own]).cumsum(1), needs_slot.cumsum(1)
    slot = own.gather(1, torch.searchsorted(free, asked).clamp_(max=own.shape[1] - 1))
    spare = free[:, -1] - asked[:, -1]
    return Allocation(slot * needs_slot, real.sum(1) - spare, spare < 0)


def in_window(space: Space, paths: Tensor, length: Tensor) -> Tensor:
    """`paths` [requests, n, span] without the slots that their last tokens, at `length`, no longer see."""
    if space.window is None:
        return paths
    return paths * (torch.arange(paths.shape[2], device=paths.device) > length[..., None] - space.window)
