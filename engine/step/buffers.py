"""The tables on the device that outlive a call, and how large a call needs them."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch

from decodelab.engine.base.graphs import Graphs
from decodelab.engine.base.staging import padded_size, power_of_two
from decodelab.engine.models.model import Model
from decodelab.engine.scheduling.job import Job
from decodelab.engine.state.row_table import RowTable

_ROWS = {"cuda": 1024, "cpu": 256}  # in a step, unless one request is wider; more would not use the device better
_STRATEGIES = 16  # whose state and graphs are kept


class BufferSize(NamedTuple):
    rows: int
    pools: int
    span: int
    token_buffer: int


def span_for(jobs: Sequence[Job]) -> int:
    """The length of the jobs' paths in the row table, rounded up so that calls share their graphs."""
    return power_of_two(max(16, *(job.options.max_new_tokens for job in jobs))) + 1


def blocks_width(jobs: Sequence[Job]) -> int:
    """The width of a table of the jobs' prompt blocks, rounded up likewise."""
    longest = max(len(ids) for job in jobs for ids in (job.source, job.prompt, *job.companion_ids.values()))
    return power_of_two(max(64, -(-longest // jobs[0].runner.cache.block_size)))


def size_for(jobs: Sequence[Job], token_buffer: int) -> BufferSize:
    """Room for as many of `jobs` as can run at once."""
    widths = [job.width for job in jobs]
    rows = max(*widths, min(power_of_two(sum(widths)), _ROWS[jobs[0].runner.model.device.type]))
    pools = max(sum(len(runner.cache.tails) for runner in job.runners) for job in jobs)
    return BufferSize(rows, pools, span_for(jobs), power_of_two(max(2**16, token_buffer)))


class GraphBuffers:
    """Graphs hold the addresses of these tensors, so they never grow: larger ones replace them."""

    def __init__(self, model: Model, size: BufferSize) -> None:
        self.model, self.size = model, size
        self.table = RowTable.empty(size.rows + 1, size.pools, size.span, model.device)
        self.finished = torch.zeros_like(self.table.length)  # of each request, at its first row
        self.token_buffer = torch.zeros(size.token_buffer, dtype=torch.int32, device=model.device)
        self.graphs = Graphs(model.device)
        self.strategy_state: dict[Hashable, tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]] = {}
        # Forward graphs leave their logits here for the step graphs.
        rows = padded_size(size.rows) if model.backend.static else 0
        self.logits = torch.empty((rows, model.vocab), dtype=model.dtype, device=model.device)

    @cached_property
    def hidden(self) -> torch.Tensor:
        """Like `logits`, for the strategies that read hidden states."""
        return self.model.empty_hidden(padded_size(self.size.rows))

    def serves(self, size: BufferSize) -> bool:
        roomy = all(have >= need for have, need in zip(self.size, size, strict=True))
        return roomy and len(self.strategy_state) <= _STRATEGIES
