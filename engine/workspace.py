"""The device memory that outlives a call, and how much of it a call needs."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import psutil
import torch

from decodelab.engine.blocks import BlockPool
from decodelab.engine.graphs import Graphs, padded_size, power_of_two
from decodelab.engine.job import Job
from decodelab.engine.model import PagedModel
from decodelab.engine.table import RowTable

_ROWS = {"cuda": 1024, "cpu": 128}  # in a step, unless one request is wider; more would not use the device better
_MEMORY_SHARE = 0.7  # of what is free, at most; the rest is for activations and logits
_STRATEGIES = 16  # whose state and graphs are kept


class Size(NamedTuple):
    blocks: int
    rows: int
    span: int
    tape: int


def span_for(jobs: Sequence[Job]) -> int:
    """The length of the jobs' paths in the row table, rounded up so that calls share their graphs."""
    return power_of_two(max(16, *(job.options.max_new_tokens for job in jobs))) + 1


def size_for(jobs: Sequence[Job], device: torch.device, most_blocks: int, tape: int) -> Size:
    """Room for as many of `jobs` as can run at once, within `most_blocks`."""
    widths = [job.width for job in jobs]
    rows = max(*widths, min(power_of_two(sum(widths)), _ROWS[device.type]))
    largest = sorted((job.most_blocks for job in jobs), reverse=True)[: rows // min(widths)]
    blocks = sum(largest)
    grain = max(32, power_of_two(blocks) // 32)
    return Size(min(-(-blocks // grain) * grain, most_blocks), rows, span_for(jobs), power_of_two(max(2**16, tape)))


def affordable_blocks(model: PagedModel, block_size: int, share: float = _MEMORY_SHARE) -> int:
    """How many more blocks the device's memory allows."""
    device = model.device
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
    else:
        free = psutil.virtual_memory().available
    return int(free * share) // (model.bytes_per_token * block_size)


class Workspace:
    """Graphs hold the addresses of these tensors, so a workspace never grows: a larger one replaces it."""

    def __init__(self, model: PagedModel, size: Size, block_size: int) -> None:
        self.model, self.size = model, size
        self.blocks = BlockPool(size.blocks, block_size)
        self.pool = model.new_pool((size.blocks + 1) * block_size)
        self.table = RowTable.empty(size.rows + 1, size.span, model.device)
        self.finished = torch.zeros_like(self.table.length)  # of each request, at its first row
        self.tape = torch.zeros(size.tape, dtype=torch.int32, device=model.device)
        self.graphs = Graphs(model.device)
        self.strategy_state: dict[Hashable, tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]] = {}
        # Forward graphs leave their logits here for the step graphs.
        rows = padded_size(size.rows) if model.backend.static else 0
        self.logits = torch.empty((rows, model.vocab), dtype=model.dtype, device=model.device)

    def serves(self, size: Size) -> bool:
        roomy = all(have >= need for have, need in zip(self.size, size, strict=True))
        return roomy and len(self.strategy_state) <= _STRATEGIES
