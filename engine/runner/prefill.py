"""Computing prompts: packed into passes of a bounded size, so that a sliding pool can let go as they advance."""

from typing import NamedTuple

import numpy as np

from decodelab.engine.base.graphs import Graphs
from decodelab.engine.base.staging import Tensors, pad_lines, power_of_two, upload
from decodelab.engine.kv.block_table import SequenceBlocks
from decodelab.engine.runner.runner import PagedRunner, Runner, tiles_for

CHUNK_SIZE = {"cuda": 4096, "cpu": 1024}  # tokens in one pass, which bounds the activations
_CAPTURED = 512  # a pass of so few tokens would wait for the host's launches, so it is padded and runs from a graph


class _Chunk(NamedTuple):
    sequence: SequenceBlocks
    start: int
    stop: int
    slots: list[np.ndarray]  # in each tail pool


class Prefill:
    """Blocks enter the prefix cache when their pass is planned, so prompts of one pass share them: each layer writes
    all the pass's keys before it reads any. Nothing else may read the pools until `flush`.
    """

    def __init__(self, runner: Runner, chunk_size: int, graphs: Graphs | None = None) -> None:
        self._runner, self._size, self._graphs = runner, chunk_size, graphs
        self._chunks: list[_Chunk] = []
        self._sources: list[tuple[np.ndarray, np.ndarray]] = []  # tokens and slots
        self._room = chunk_size

    def add(self, sequence: SequenceBlocks) -> None:
        """`sequence` is open, and the pools have the blocks that it `wanted`."""
        if (source := sequence.source) is not None and not source.stop:
            self._sources.append((sequence.prefix.source, source.extend(0, source.length, sequence.reuse)))
        length, block_size = len(sequence.prefix.tokens), sequence.cache.block_size
        while (start := sequence.done) < length:
            sliding = [table.stop + table.pool.blocks.available for table in sequence.tails if table.pool.window]
            stop = min(length, start + self._room, *(blocks * block_size for blocks in sliding))
            if stop > start:
                self._chunks.append(
                    _Chunk(sequence, start, stop, [one.extend(start, stop, sequence.reuse) for one in sequence.tails])
                )
                sequence.done, self._room = stop, self._room - (stop - start)
            if stop < length and not self.flush():
                raise AssertionError("a prompt was admitted without room for it")

    def flush(self) -> bool:
        """Run what is planned. Returns whether there was anything."""
        runner, chunks, sources = self._runner, self._chunks, self._sources
        self._chunks, self._sources, self._room = [], [], self._size
        if not isinstance(runner, PagedRunner):
            return False
        if sources and runner.model.seq2seq:
            tokens, slots = zip(*sources, strict=True)
            runner.model.seq2seq.encode(tokens, slots, runner.cache.pools[-1].entries, self._size)
        if chunks:
            _run(runner, chunks, self._graphs)
        for sequence, _, stop, _ in chunks:
            for table in sequence.tails:
                table.slide(min(stop, sequence.keep_from))
        return bool(chunks or sources)


def _run(runner: PagedRunner, chunks: list[_Chunk], graphs: Graphs | None) -> None:
    model, pools = runner.model, range(len(runner.cache.tails))
    sequences, counts = [chunk.sequence for chunk in chunks], np.array([chunk.stop - chunk.start for chunk in chunks])
    positions = np.concatenate([np.arange(chunk.start, chunk.stop) for chunk in chunks])
    tile_size = model.tile_size(int(counts.max()), prefill=True)
    tiles = tiles_for(counts, tile_size)
    by_token = {
        "tokens": np.concatenate([sequence.prefix.tokens[start:stop] for sequence, start, stop, _ in chunks]),
        "positions": positions,
        "seen": positions + 1,
        "request": np.repeat(np.arange(len(chunks)), counts),
        **{f"slot {pool}": np.concatenate([chunk.slots[pool] for chunk in chunks]) for pool in pools},
    }
    width = max(len(table.prompt) for sequence in sequences for table in sequence.block_tables)
    by_tile = {"tiles": tiles[np.argsort(-positions[tiles[:, 0]], kind="stable")]}  # the longest start first
    by_tile |= runner.plan(sequences, power_of_two(max(128, width)))

    def forward(plan: Tensors) -> None:
        tables = [{"slot": plan[f"slot {pool}"], "shared": plan["seen"]} for pool in pools]
        views = runner.views(plan, tables, plan["request"], plan["tiles"], tile_size, prefill=True)
        model(plan["tokens"], plan["positions"], views, plan["tokens"][:0])

    if graphs is None or not model.backend.static or not model.stock or len(positions) > _CAPTURED:
        return forward(upload(by_token | by_tile, model.device))
    by_token = {name: pad_lines(array, power_of_two(max(64, len(positions)))) for name, array in by_token.items()}
    by_tile = {name: pad_lines(array, power_of_two(max(32, len(tiles)))) for name, array in by_tile.items()}
    return graphs.run(model.name, ("prefill", id(runner), tile_size), forward, by_token | by_tile)
