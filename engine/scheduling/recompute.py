"""Computing a preempted job's whole tree again, from the tokens that its rows still hold."""

import numpy as np
import torch

from decodelab.engine.base.staging import upload
from decodelab.engine.kv.block_table import SequenceBlocks
from decodelab.engine.runner.runner import Batch, Runner, tiles_for
from decodelab.engine.scheduling.job import RECOMPUTE_DEPTH, Job
from decodelab.engine.state.row_table import RowTable, Status


def recompute(job: Job, table: RowTable, chunk_size: int) -> None:
    """Its prompts are in the pools again. Give its rows new slots, and fill them."""
    index = torch.tensor(job.rows, device=table.status.device)
    index = index[table.status[index] <= Status.PARKED]
    tokens, before = table.tokens[index].cpu().numpy(), table.slots[index].cpu().numpy()
    slots, first = np.zeros_like(before), 0
    for runner, sequence in zip(job.runners, job.sequences, strict=True):
        own = slice(first, first := first + len(sequence.tails))
        # A row's last token may have had no slot: if it is parked, or a companion has not seen it.
        extent = ((before[:, own.start] != 0) * np.arange(1, before.shape[2] + 1)).max(1)
        tokens[:, 0] = job.input_of(runner)[1][-1]
        known = tokens.clip(max=runner.model.vocab - 1)
        _refill(runner, sequence, known, extent, slots[:, own], chunk_size, job.bounds._guesses)
    table.slots[index] = torch.from_numpy(slots).to(index.device)
    job.tail_slots = [int(np.count_nonzero(np.unique(slots[:, pool]))) for pool in range(len(job.tails))]


def _refill(
    runner: Runner,
    sequence: SequenceBlocks,
    tokens: np.ndarray,
    extent: np.ndarray,
    slots: np.ndarray,
    budget: int,
    guesses: bool,
) -> None:
    """Compute the first `extent` [rows] of each path, each distinct node once, and note them in `slots`."""
    size, place = sequence.cache.block_size, np.arange(slots.shape[2])
    owned = [(block_table.tail[:, None] * size + np.arange(size)).ravel() for block_table in sequence.tails]
    stride = max(1, budget // len(tokens))
    stride = min(stride, RECOMPUTE_DEPTH) if any(block_table.pool.window for block_table in sequence.tails) else stride
    node = np.zeros(len(tokens), np.int64)
    for start in range(0, extent.max(), stride):
        free = [np.setdiff1d(own, slots[:, pool]) for pool, own in enumerate(owned)]
        row, depth = list[int](), list[int]()
        for level in range(start, stop := min(start + stride, extent.max())):
            (rows,) = np.nonzero(extent > level)
            _, firsts, node[rows] = np.unique(node[rows] << 32 | tokens[rows, level], True, True)
            for pool, spare in enumerate(free):
                slots[rows, pool, level] = spare[len(row) + node[rows]]
            row += rows[firsts].tolist()
            depth += [level] * len(firsts)

        length, tile_size = np.array(depth), runner.tile_size(len(row))
        arrays = {
            **runner.plan([sequence], max(1, *(len(block_table.prompt) for block_table in sequence.block_tables))),
            "tokens": tokens[row, :stop],
            "slots": (slots[row] * (place <= length[:, None, None]))[..., :stop],
            "length": length,
            "tiles": tiles_for(np.array([len(row)]), tile_size),
        }
        plan = upload(arrays, runner.model.device)
        zeros = torch.zeros_like(plan["length"])
        batch = Batch(plan["tokens"], plan["slots"], plan["length"], zeros == 0, zeros, plan["tiles"], tile_size)
        runner.score(plan, batch._replace(guesses=guesses), keep=zeros[:0])
        for pool, block_table in enumerate(sequence.tails):
            if block_table.pool.window:
                slots[:, pool] *= place >= np.minimum(extent, stop)[:, None] - block_table.pool.window
