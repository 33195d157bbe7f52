"""Computing prompts for a model that runs its caller's code, which must see them as it would under HF.

Such a pass cannot be cut, and a sliding pool may have no room for it. Its layers therefore take turns in scratch
memory, from which the pools get the keys that they keep.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from decodelab.engine.base.graphs import Graphs
from decodelab.engine.base.staging import Tensors, stacked
from decodelab.engine.inputs.batch_row import Batch
from decodelab.engine.kv.block_table import SequenceBlocks
from decodelab.engine.models.attention import Kept, View
from decodelab.engine.runner.input_embeddings import fed_at
from decodelab.engine.runner.runner import PagedRunner, tiles_for
from decodelab.engine.runner.state_runs import CONTINUES, packed_states
from decodelab.kernels.layout import SCRATCH
from decodelab.kernels.sizes import power_of_two

_CAPTURED = 2048  # a shorter prompt's pass would wait for the host's launches, so it is padded and runs from a graph


class Planned(NamedTuple):
    sequence: SequenceBlocks
    tokens: np.ndarray
    slots: np.ndarray  # [tail pools, tokens]; SCRATCH behind a window, and for a state that is not kept


def planned(sequence: SequenceBlocks, length: int) -> Planned:
    """Take the blocks for the first `length` tokens of a sequence, which are all computed anew."""
    prefix, slots = sequence.prefix, np.zeros((len(sequence.cache.tails), length), np.int64)
    for own, table in zip(slots, sequence.tails, strict=False):
        table.skip_to(min(sequence.keep_from, length))
        start = table.first * table.pool.block_size
        own[start:] = table.extend(start, length, reuse=False)
    if sequence.states:
        sequence.states.release_checkpoints()
        sequence.states.reserve(0)
        slots[-1] = sequence.states.extend(0, length)[1]
    sequence.done = length
    return Planned(
        sequence, prefix.tokens[:length] if prefix.last is None else np.append(prefix.tokens, prefix.last), slots
    )


def compute(runner: PagedRunner, prompts: Sequence[Planned], graphs: Graphs | None) -> None:
    """Each in a pass of its own."""
    model = runner.model
    # A program's span may go on past its request's prompt, whose end is then not its own.
    ending = [prompt.sequence for prompt in prompts if prompt.sequence.prefix.last is not None]
    lines = dict(zip(ending, runner.ends.assign(ending), strict=True))
    for sequence, tokens, slots in prompts:
        length = len(tokens)
        captured = graphs is not None and model.capturable and length <= _CAPTURED and not sequence.prefix.fed
        unit = max(64, power_of_two(length) // 4) if captured else 1
        width = -(-length // unit) * unit
        real = np.arange(width)[None] < length
        kept = [stacked([own], width) for own in slots]
        with model.hooks.showing(1, length):
            logits, hidden = _run(
                runner, [sequence], stacked([tokens], width), real, kept, graphs if captured else None
            )
        if sequence in lines:
            runner.ends.put(lines[sequence], logits[0], None if hidden is None else hidden[0])


def compute_batch(runner: PagedRunner, batch: Batch, width: int, prompts: Mapping[int, Planned]) -> None:
    """The pass that HF would make over `batch`, with `width` beams for each of its rows. `prompts` are by row.

    Only the first beam's results are kept, since in HF all beams descend from it.
    """
    model, real, some = runner.model, ~batch.padding, next(iter(prompts.values()))
    if model.seq2seq and batch.media:
        for sequence, _, _ in prompts.values():
            assert sequence.prefix.encoded is not None
            source = sequence.block_tables[-1]
            model.seq2seq.store(sequence.prefix.encoded.vectors, source.slots(), source.pool.entries)
    elif model.seq2seq and batch.sources is not None and batch.source_padding is not None:
        mask, slots = ~batch.source_padding, np.zeros((len(real), width, batch.sources.shape[1]), np.int64)
        for row, prompt in prompts.items():
            slots[row, 0, mask[row]] = prompt.sequence.block_tables[-1].slots()
        once, entries = slice(None, None, batch.copies), runner.cache.key_pools[-1].entries
        model.seq2seq.encode_padded(batch.sources[once], mask[once], slots, entries)

    kept = np.zeros((len(some.slots), len(real), width, real.shape[1]), np.int64)
    for row, prompt in prompts.items():
        kept[:, row, 0][:, real[row]] = prompt.slots
    sequences = [prompts.get(row, some).sequence for row in range(len(real)) for _ in range(width)]
    logits, hidden = _run(runner, sequences, batch.ids.repeat(width, 0), real.repeat(width, 0), list(kept), None)
    for row, line in zip(prompts, runner.ends.assign([one.sequence for one in prompts.values()]), strict=True):
        runner.ends.put(line, logits[row * width], None if hidden is None else hidden[row * width])


def _run(
    runner: PagedRunner,
    sequences: Sequence[SequenceBlocks],
    tokens: np.ndarray,
    real: np.ndarray,
    kept: Sequence[np.ndarray],
    graphs: Graphs | None,
) -> tuple[Tensor, Tensor | None]:
    """One pass over `tokens` [batch, length], of which those that are not `real` are padding that no other sees.

    `kept` has their slots in each tail pool. Returns the logits and the hidden states at the last real position.
    """
    model, (batch, length) = runner.model, tokens.shape
    scratch = 1 + np.arange(tokens.size).reshape(batch, length)
    seen, tile_size = real.cumsum(1).clip(min=1), model.tile_size(length, prefill=True)
    arrays: dict[str, np.ndarray] = {}
    if model.states:  # each row starts from the empty state, and does so again after any padding on its left
        *kept, targets = kept
        starts = (np.arange(length) == 0) | (real & (seen == 1))
        arrays |= packed_states(np.where(starts, SCRATCH, CONTINUES).ravel(), targets.ravel(), model.scan_chunk)
    if model.has_encoder:
        arrays |= runner.plan(sequences, max(len(table.prompt) for one in sequences for table in one.block_tables))
    # Attention reads each row as a prompt whose blocks hold one token each.
    paths = stacked([own[mask] for own, mask in zip(scratch, real, strict=True)], power_of_two(max(128, length)))
    for pool, slots in enumerate(kept):
        arrays |= {f"blocks {pool}": paths, f"kept {pool}": np.append(0, slots)}
    arrays |= {
        "tokens": tokens,
        "positions": (seen - 1) * real,
        "seen": seen.ravel(),
        "slot": scratch.ravel(),
        "request": np.repeat(np.arange(batch), length),
        "tiles": tiles_for(np.full(batch, length), tile_size)[::-1],  # the longest start first
        "last": np.flatnonzero(real.any(0))[-1:],
    }

    places = np.where(real, seen - 1, -1)
    fed = fed_at([(one.prefix.fed, own) for one, own in zip(sequences, places, strict=True)], model.device)

    def run(plan: Tensors) -> tuple[Tensor, Tensor | None]:
        tables = [{"slot": plan["slot"], "shared": plan["seen"], "block_size": 1}] * len(kept)
        views = runner.views(plan, tables, plan["request"], plan["tiles"], tile_size, prefill=True)
        views[: len(kept)] = [_in_scratch(views[pool], plan[f"kept {pool}"]) for pool in range(len(kept))]
        hidden = model.empty_hidden(batch) if model.has_even_states else None
        with runner.embeddings.feeding(fed):
            return model.prompts(
                plan["tokens"], plan["positions"], views, runner.run_states(plan), plan["last"], hidden
            ), hidden

    key = None if graphs is None else ("whole prompt", id(runner))
    return (Graphs(model.device) if graphs is None else graphs).run(model.name, key, run, arrays)


def _in_scratch(view: View, kept: Tensor) -> View:
    layers, _, _, heads, dim = view.entries.shape
    entries = view.entries.new_zeros((2, len(kept), heads, dim)).expand(layers, -1, -1, -1, -1)
    index_keys = view.index_keys.new_zeros((len(kept), view.index_keys.shape[2])).expand(layers, -1, -1)
    return View(entries, index_keys, view.layout, Kept(view.entries, view.index_keys, kept))
