"""Handing out a request's free slots, in one Triton program for each request."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from decodelab.kernels.slots import Allocation, Space

_N = tl.constexpr(1024)  # in one turn of a loop


@triton.jit
def list_free(
    blocks: tl.tensor, owned: tl.tensor, reached: tl.tensor, spare: tl.tensor, most: tl.tensor, BLOCK_SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Write to `spare` the first `most` slots of `owned` blocks that are not `reached`.

    Returns how many are not, and how many are. It waits for the program's earlier stores, and for its own.
    """
    tl.debug_barrier()
    free, mine = 0, 0
    for start in range(0, owned * BLOCK_SIZE, _N):
        place = start + tl.arange(0, _N)
        block = tl.load(blocks + place // BLOCK_SIZE, place < owned * BLOCK_SIZE, 0)
        own = block * BLOCK_SIZE + place % BLOCK_SIZE
        unused = (tl.load(reached + own, block != 0, 1) == 0).to(tl.int32)
        rank = free + tl.cumsum(unused) - 1
        tl.store(spare + rank, own, (unused != 0) & (rank < most))
        free, mine = free + tl.sum(unused), mine + tl.sum((block != 0).to(tl.int32))
    tl.debug_barrier()
    return free, mine - free


@triton.jit(do_not_specialize=["owned", "held", "count"])
def _allocate(
    blocks: tl.tensor,
    paths: tl.tensor,
    needing: tl.tensor,
    reached: tl.tensor,
    spare: tl.tensor,
    slots: tl.tensor,
    in_use: tl.tensor,
    overflow: tl.tensor,
    owned: tl.tensor,
    held: tl.tensor,
    count: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    for start in range(0, held, _N):
        place = start + tl.arange(0, _N)
        slot = tl.load(paths + request * held + place, place < held, 0)
        tl.store(reached + slot, 1, slot != 0)
    first = request * count
    free, used = list_free(blocks + request * owned, owned, reached, spare + first, count, BLOCK_SIZE)

    total = 0
    for start in range(0, count, _N):
        place = start + tl.arange(0, _N)
        needs = tl.load(needing + first + place, place < count, 0).to(tl.int32)
        asked = total + tl.cumsum(needs)
        slot = tl.load(spare + first + asked - 1, (needs != 0) & (asked <= free), 0)
        tl.store(slots + first + place, slot, place < count)
        total += tl.sum(needs)
    tl.store(in_use + request, used + total)
    tl.store(overflow + request, total > free)


def allocate(space: Space, paths: Tensor, needs_slot: Tensor) -> Allocation:
    """See the torch version."""
    (requests, count), new = needs_slot.shape, paths.new_empty
    found = Allocation(new((requests, count)), new(requests), new(requests, dtype=torch.bool))
    _allocate[(requests,)](
        *(tensor.contiguous() for tensor in (space.blocks, paths, needs_slot)),
        *(paths.new_zeros(space.slots, dtype=torch.int8), new((requests, count)), *found),
        *(space.blocks.shape[1], paths.numel() // requests, count),
        BLOCK_SIZE=space.block_size,
        num_warps=8,
    )
    return found
