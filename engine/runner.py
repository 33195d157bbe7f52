"""Forward passes: packing prompts and rows, and telling attention where their keys are."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from decodelab.engine.graphs import Tensors, padded_size, power_of_two, upload
from decodelab.engine.job import Job
from decodelab.engine.table import Fate
from decodelab.engine.workspace import Workspace, span_for
from decodelab.kernels.layout import Layout

_PREFILL_TOKENS = {"cuda": 4096, "cpu": 1024}  # in one pass, which bounds the activations


class _Chunk(NamedTuple):
    job: Job
    start: int
    stop: int


class Runner:
    """The forward passes of one call."""

    def __init__(self, workspace: Workspace, jobs: Sequence[Job]) -> None:
        self._workspace, self._model = workspace, workspace.model
        self._block_size = workspace.blocks.block_size
        self._span = span_for(jobs)
        # A running request's prompt blocks, at its first row. Its width is fixed for the call, as graphs need.
        width = power_of_two(max(64, *(job.prompt_blocks for job in jobs)))
        self._blocks = np.zeros((workspace.size.rows + 1, width), np.int64)

    def start(self, jobs: Sequence[Job]) -> None:
        """Compute each prompt but its last token, and make that token the request's one live row."""
        for job in jobs:
            self._blocks[job.rows[0], : job.prompt_blocks] = job.lease.blocks[: job.prompt_blocks]
        for chunks in _passes(jobs, _PREFILL_TOKENS[self._model.device.type]):
            self._prefill(chunks)
        roots = {
            "rows": np.concatenate([job.rows for job in jobs]),
            "first": np.array([job.rows[0] for job in jobs]),
            "token": np.array([job.prompt[-1] for job in jobs]),
            "slot": np.array([job.lease.blocks[job.prompt_blocks] * self._block_size for job in jobs]),
        }
        self._workspace.table.start(**upload(roots, self._model.device))

    def _prefill(self, chunks: Sequence[_Chunk]) -> None:
        counts = np.array([chunk.stop - chunk.start for chunk in chunks])
        positions = np.concatenate([np.arange(chunk.start, chunk.stop) for chunk in chunks])
        blocks = self._blocks[[chunk.job.rows[0] for chunk in chunks]]
        block, offset = np.divmod(positions, self._block_size)
        tile_size = self._model.tile_size(int(counts.max()), prefill=True)
        tiles = _tiles(counts, tile_size)
        arrays = {
            "tokens": np.concatenate([job.prompt[start:stop] for job, start, stop in chunks]),
            "positions": positions,
            "slot": blocks[np.repeat(np.arange(len(chunks)), counts), block] * self._block_size + offset,
            "shared": positions + 1,
            "tiles": tiles[np.argsort(-positions[tiles[:, 0]], kind="stable")],  # the longest start first
            "blocks": blocks,
        }
        plan = upload(arrays, self._model.device)
        layout = Layout(plan["slot"], plan["shared"], plan["tiles"], tile_size, plan["blocks"], self._block_size)
        self._model(plan["tokens"], plan["positions"], layout, self._workspace.pool, logits=False)

    def score(self, jobs: Sequence[Job], counts: np.ndarray) -> Tensor:
        """The logits [at least counts.sum(), vocab] of each job's first `counts` rows, in order."""
        workspace, model = self._workspace, self._model
        static = model.backend.static
        tile_size = model.tile_size(int(counts.max()), prefill=False)
        rows = np.array([row for job, count in zip(jobs, counts.tolist(), strict=True) for row in job.rows[:count]])
        tiles = _tiles(counts, tile_size)
        row_count, tile_count = (
            (padded_size(len(rows)), power_of_two(len(tiles))) if static else (len(rows), len(tiles))
        )
        arrays = {
            "rows": pad_lines(rows, row_count),
            "shared": pad_lines(np.repeat([len(job.prompt) - 1 for job in jobs], counts), row_count),
            "tiles": pad_lines(tiles, tile_count),
            "blocks": pad_lines(self._blocks[[job.rows[0] for job in jobs]], tile_count),
        }

        def forward(plan: Tensors) -> Tensor:
            # Only the device knows which of these rows are still live. The others write to scratch.
            table, rows, shared = workspace.table.narrow(self._span), plan["rows"], plan["shared"]
            live = table.fate[rows] == Fate.LIVE
            length, tails = table.length[rows] * live, table.slots[rows] * live[:, None]
            slot = tails.gather(1, length[:, None])[:, 0]
            layout = Layout(slot, shared, plan["tiles"], tile_size, plan["blocks"], self._block_size, tails, length + 1)
            logits = model(table.tokens[rows, length], shared + length, layout, workspace.pool, logits=True)
            return workspace.logits[: len(rows)].copy_(logits) if static else logits

        key = (tile_size, self._span) if static and model.stock else None
        logits = workspace.graphs.run(model.name, key, forward, arrays)
        return workspace.logits if static else logits


def pad_lines(array: np.ndarray, lines: int) -> np.ndarray:
    """`array` with zeros added, up to `lines` along its first axis."""
    padded = np.zeros((lines, *array.shape[1:]), np.int64)
    padded[: len(array)] = array
    return padded


def _passes(jobs: Sequence[Job], budget: int) -> Iterator[list[_Chunk]]:
    """The prompts without their last tokens, cut into passes of at most `budget` tokens."""
    chunks, room = [], budget
    for job in jobs:
        start, length = 0, len(job.prompt) - 1
        while start < length:
            stop = min(length, start + room)
            chunks.append(_Chunk(job, start, stop))
            start, room = stop, room - (stop - start)
            if not room:
                yield chunks
                chunks, room = [], budget
    if chunks:
        yield chunks


def _tiles(counts: np.ndarray, size: int) -> np.ndarray:
    """`Layout.tiles` for requests that have `counts` consecutive tokens each."""
    pieces = -(-counts // size)
    request = np.repeat(np.arange(len(counts)), pieces)
    offset = (np.arange(len(request)) - (pieces.cumsum() - pieces)[request]) * size
    return np.stack(
        [(counts.cumsum() - counts)[request] + offset, np.minimum(size, counts[request] - offset), request], 1
    )
