"""Computing tokens that are known already, on paths whose keys lie in scattered slots. It costs what a prompt does."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from decodelab.engine.base.staging import stacked, upload
from decodelab.engine.kv.block_table import SequenceBlocks
from decodelab.engine.runner.input_embeddings import Fed
from decodelab.engine.runner.runner import PagedRunner, Run, fed_in, packed_runs


class Stretch(NamedTuple):
    """The part of a row's path from `start` to `stop`. The path begins with its prompt's last token."""

    prompt: SequenceBlocks
    tokens: np.ndarray  # [at least stop]
    slots: np.ndarray  # [tail pools, at least stop]
    start: int
    stop: int
    lines: np.ndarray | None = None  # [at least stop]: as `Fed.line`, if its pass is given vectors


def compute(
    runner: PagedRunner,
    stretches: Sequence[Stretch],
    chunk_size: int,
    guesses: bool = False,
    vectors: Tensor | None = None,
) -> None:
    """Write their keys. A stretch may see those of the stretches before it. `vectors` are as in `Fed`."""
    for parts in _passes(stretches, runner.model.chunk(chunk_size)):
        _run(runner, parts, logits=False, guesses=guesses, vectors=vectors)


def logits_of(
    runner: PagedRunner, stretches: Sequence[Stretch], chunk_size: int, vectors: Tensor | None = None
) -> Iterator[Tensor]:
    """The same, and the logits [tokens, vocab] after all their tokens, a pass at a time."""
    for parts in _passes(stretches, chunk_size):
        yield _run(runner, parts, logits=True, guesses=False, vectors=vectors)


def _passes(stretches: Sequence[Stretch], size: int) -> Iterator[list[Stretch]]:
    parts, room = [], size
    for stretch in stretches:
        start = stretch.start
        while start < stretch.stop:
            stop = min(stretch.stop, start + room)
            parts.append(stretch._replace(start=start, stop=stop))
            start, room = stop, room - (stop - start)
            if not room:
                yield parts
                parts, room = [], size
    if parts:
        yield parts


def _run(runner: PagedRunner, parts: Sequence[Stretch], logits: bool, guesses: bool, vectors: Tensor | None) -> Tensor:
    """Attention reads each path as a prompt whose blocks hold one token each."""
    prompts = [part.prompt for part in parts]
    runs = [
        Run(len(prompt.prefix.tokens) + start, tokens[start:stop], list(slots[:, start:stop]))
        for prompt, tokens, slots, start, stop, _ in parts
    ]
    by_token, tiles, tile_size = packed_runs(runner.model, runs)
    plan = dict(runner.plan(prompts, max(1, *(len(table.prompt) for one in prompts for table in one.block_tables))))
    for pool in range(len(runner.cache.tails)):
        paths = [_path(part, pool) for part in parts]
        plan[f"blocks {pool}"] = stacked(paths, max(map(len, paths)))
    if restores := logits and "end" in plan:
        plan["end"] = plan["end"][by_token["request"]] * (by_token["positions"] == plan["shared"][by_token["request"]])
    if vectors is not None:
        by_token["line"] = np.concatenate([np.asarray(part.lines)[part.start : part.stop] for part in parts])
    arrays = upload(by_token | plan | {"tiles": tiles}, runner.model.device)
    fed = None if vectors is None else Fed(vectors, arrays["line"])
    of_prompts = fed_in([prompt.prefix for prompt in prompts], runs, runner.model.device)
    found = runner.prefill(arrays, tile_size, logits, (fed, of_prompts), block_size=1, guesses=guesses)
    if restores:
        runner.ends.restore(arrays["end"], found, None)
    return found


def _path(part: Stretch, pool: int) -> np.ndarray:
    """The slots that its tokens read. A whole prompt has that of the path's first token among its own."""
    table = part.prompt.tails[pool]
    return np.concatenate([table.slots(), part.slots[pool, table.stored - table.length : part.stop]])
