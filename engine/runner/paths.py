"""Computing tokens that are known already, on paths whose keys lie in scattered slots. It costs what a prompt does."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from decodelab.engine.base.staging import stacked, upload
from decodelab.engine.kv.block_table import SequenceBlocks
from decodelab.engine.runner.input_embeddings import Fed
from decodelab.engine.runner.runner import PagedRunner, Run, fed_in, packed_runs, states_of
from decodelab.engine.runner.state_runs import sources_of
from decodelab.kernels.layout import SCRATCH


class Stretch(NamedTuple):
    """The part of a row's path from `start` to `stop`. The path begins with its prompt's last token.

    Of recurrent states it reads that before `start`, and writes those that have a slot, which its last one must.
    """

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
    for wave in _waves(stretches) if runner.cache.states else [stretches]:
        for parts in _passes(wave, runner.model.chunk(chunk_size)):
            _run(runner, parts, logits=False, guesses=guesses, vectors=vectors)


def logits_of(
    runner: PagedRunner, stretches: Sequence[Stretch], chunk_size: int, vectors: Tensor | None = None
) -> Iterator[Tensor]:
    """The same, and the logits [tokens, vocab] after all their tokens, a pass at a time."""
    for parts in _passes(stretches, chunk_size):
        yield _run(runner, parts, logits=True, guesses=False, vectors=vectors)


def _waves(stretches: Sequence[Stretch]) -> list[list[Stretch]]:
    """Each comes in the wave after that of the stretch which writes the state that it reads."""
    waves, written_in = defaultdict[int, list[Stretch]](list), dict[int, int]()
    for stretch in stretches:
        wave = written_in.get(_source(stretch, stretch.start), -1) + 1
        waves[wave].append(stretch)
        written_in |= dict.fromkeys(_targets(stretch), wave)
    return list(waves.values())


def _source(stretch: Stretch, place: int) -> int:
    """The slot of the state that the token at `place` goes on from. A whole prompt's has seen the first token."""
    assert stretch.prompt.states is not None
    after_prompt = place <= (stretch.prompt.prefix.last is not None)
    return stretch.prompt.states.end if after_prompt else stretch.slots.item(-1, place - 1)


def _targets(stretch: Stretch) -> set[int]:
    return set(stretch.slots[-1, stretch.start : stretch.stop].tolist()) - {SCRATCH}


def _passes(stretches: Sequence[Stretch], size: int) -> Iterator[list[Stretch]]:
    """No pass both reads and writes a state. Between two passes, one waits in the slot of its stretch's last token."""
    parts, room, read, written = list[Stretch](), size, set[int](), set[int]()
    for stretch in stretches:
        start, has_states = stretch.start, stretch.prompt.states is not None
        if has_states and start < stretch.stop:
            source, targets = _source(stretch, start), _targets(stretch)
            if parts and (source in written or not targets.isdisjoint(read)):
                yield parts
                parts, room, read, written = [], size, set(), set()
            read.add(source)
            written |= targets
        while start < stretch.stop:
            stop = min(stretch.stop, start + room)
            if has_states and stretch.slots[-1, stop - 1] == SCRATCH:
                stretch = stretch._replace(slots=stretch.slots.copy())
                stretch.slots[-1, stop - 1] = stretch.slots[-1, stretch.stop - 1]
            parts.append(stretch._replace(start=start, stop=stop))
            start, room = stop, room - (stop - start)
            if not room:
                yield parts
                parts, room = [], size
    if parts:
        yield parts


def _run(runner: PagedRunner, parts: Sequence[Stretch], logits: bool, guesses: bool, vectors: Tensor | None) -> Tensor:
    """Attention reads each path as a prompt whose blocks hold one token each."""
    prompts, runs = [part.prompt for part in parts], list(map(_as_run, parts))
    by_token, tiles, tile_size = packed_runs(runner.model, runs)
    width = max([1, *(len(table.prompt) for one in prompts for table in one.block_tables)])
    plan = {**runner.plan(prompts, width), **states_of(runner.model, runs)}
    for pool in range(len(runner.cache.key_tails)):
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


def _as_run(part: Stretch) -> Run:
    prompt, tokens, slots, start, stop, _ = part
    run = Run(len(prompt.prefix.tokens) + start, tokens[start:stop], list(slots[: len(prompt.tails), start:stop]))
    if prompt.states is None:
        return run
    sources = sources_of(_source(part, start), stop - start)
    if prompt.prefix.last is not None and start == 0:
        sources[1:2] = prompt.states.end
    return run._replace(states=(sources, slots[-1, start:stop]))


def _path(part: Stretch, pool: int) -> np.ndarray:
    """The slots that its tokens read. A whole prompt has that of the path's first token among its own."""
    table = part.prompt.tails[pool]
    return np.concatenate([table.slots(), part.slots[pool, table.stored - table.length : part.stop]])
