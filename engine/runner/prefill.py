"""Computing prompts: packed into passes of a bounded size, so that a sliding pool can let go as they advance."""

import numpy as np
from torch import Tensor

from decodelab.engine.base.graphs import Graphs
from decodelab.engine.base.staging import padded
from decodelab.engine.inputs.batch_row import Batch
from decodelab.engine.inputs.request_spec import RequestSpec
from decodelab.engine.kv import generated
from decodelab.engine.kv.block_hash import Prefix
from decodelab.engine.kv.block_table import SequenceBlocks
from decodelab.engine.runner import whole_prompts
from decodelab.engine.runner.runner import PagedRunner, Run, Runner, fed_in, packed_runs, states_of
from decodelab.engine.runner.state_runs import sources_of
from decodelab.kernels.layout import SCRATCH
from decodelab.kernels.sizes import power_of_two

CHUNK_SIZE = {"cuda": 4096, "cpu": 1024}  # tokens in one pass, which bounds the activations
_CAPTURED = 512  # a pass of so few tokens would wait for the host's launches, so it is padded and runs from a graph


class Prefill:
    """Blocks enter the prefix cache when their pass is planned, so prompts of one pass share them: each layer writes
    all the pass's keys before it reads any. A prompt that goes on from a state of the same pass waits for the next.
    Nothing else may read the pools until `flush`.
    """

    def __init__(self, runner: Runner, chunk_size: int, graphs: Graphs | None = None, logits: bool = False) -> None:
        """With `logits`, the head is applied to every token, which suits only one as small as a classifier's."""
        self.last_logits: dict[SequenceBlocks, Tensor] = {}  # with `logits`: at each sequence's latest token
        self._logits = logits
        self._runner, self._size, self._graphs = runner, runner.model.chunk(chunk_size), graphs
        self._chunks: list[tuple[SequenceBlocks, Run]] = []
        self._sources: list[tuple[Prefix, np.ndarray]] = []  # with their slots
        self._whole: list[whole_prompts.Planned] = []
        self._batches: dict[tuple[Batch, int], dict[int, whole_prompts.Planned]] = {}  # as `compute_batch` takes them
        self._copies: list[generated.Copy] = []
        self._room = self._size
        self._unwritten: set[int] = set()  # the slots of the states that are planned
        self._ending: list[SequenceBlocks] = []  # those whose checkpoints to release after the pass

    def add(
        self,
        sequence: SequenceBlocks,
        request: RequestSpec | None = None,
        prompt_length: int = 0,
        continued: generated.Generated | None = None,
        pin: bool = False,
    ) -> int:
        """`sequence` is open, and the pools have the blocks that it `wanted`. It may be the prompt of a `request`.

        With a `prompt_length`, the tokens after so many were generated, and the last of them perhaps in `continued`.
        With `pin`, it goes on holding its checkpoints.

        Returns how many more tokens need no computing than `open` has found: more if an earlier request has generated
        them, and fewer if a recurrent state lags behind the keys.
        """
        if request and request.lockstep and sequence.prefix.last is not None:
            if sequence.source is not None:
                sequence.source.extend(0, sequence.source.length, reuse=False)
            rows = self._batches.setdefault((request.lockstep, request.bounds.rows), {})
            rows[request.index] = whole_prompts.planned(sequence, len(request.prompt))
            return 0
        found = sequence.done
        self._copies += generated.recall(sequence, continued)
        keyed = sequence.done  # these tokens have their keys
        if sequence.states:
            self._go_back_to_a_state(sequence, continued, pin)
        recalled = sequence.done - found
        if (source := sequence.source) is not None and not source.stop:
            self._sources.append((sequence.prefix, source.extend(0, source.length, sequence.reuse)))
        length, block_size = len(sequence.prefix.tokens), sequence.cache.block_size
        if sequence.prefix.last is not None:
            self._whole.append(whole_prompts.planned(sequence, length + 1))
        elif sequence.done < prompt_length and self._runner.model.sees_shapes:
            self._whole.append(whole_prompts.planned(sequence, prompt_length))
        while (start := sequence.done) < length:
            sliding = [table.stop + table.pool.blocks.available for table in sequence.tails if table.pool.window]
            stop = min(length, start + self._room, *(blocks * block_size for blocks in sliding))
            if stop > start:
                self._chunks.append((sequence, self._planned_run(sequence, start, stop, keyed)))
                sequence.done, self._room = stop, self._room - (stop - start)
            if stop < length and not self.flush():
                raise AssertionError("a prompt was admitted without room for it")
        if sequence.states and pin:
            for position in _whole_blocks(sequence):
                sequence.states.adopt(position, sequence.states.cached(position))
        elif sequence.states:
            self._ending.append(sequence)
        return recalled

    def _go_back_to_a_state(self, sequence: SequenceBlocks, continued: generated.Generated | None, pin: bool) -> None:
        """Go on from the latest state that the keys reach, and plan checkpoints on the way from there.

        One is at the last whole block, for this prompt and its continuations. Another is where the cached keys end,
        since two prompts have parted there and more may follow.
        """
        table, length, size = sequence.states, len(sequence.prefix.tokens), sequence.cache.block_size
        assert table is not None
        keyed = sequence.done if sequence.tails else length
        wanted = [*_whole_blocks(sequence), keyed - keyed % size]
        if pin:  # it must pass each checkpoint that it does not find
            keyed = min([keyed, *(position for position in _whole_blocks(sequence) if not table.cached(position))])
        sequence.done, slot = generated.latest_state(sequence, continued, keyed)
        table.adopt(sequence.done, slot)
        table.reserve(sequence.done, wanted)
        if slot in self._unwritten and sequence.done < length:
            self.flush()

    def _planned_run(self, sequence: SequenceBlocks, start: int, stop: int, keyed: int) -> Run:
        """Its first `keyed` tokens write no keys."""
        first, slots = min(max(start, keyed), stop), []
        for table in sequence.tails:
            own = table.extend(first, stop, sequence.reuse) if first < stop else np.zeros(0, np.int64)
            slots.append(own if first == start else np.append(np.full(first - start, SCRATCH), own))
        run = Run(start, sequence.prefix.tokens[start:stop], slots)
        if not sequence.states:
            return run
        source, targets = sequence.states.extend(start, stop)
        self._unwritten.update(targets[targets != SCRATCH].tolist())
        return run._replace(states=(sources_of(source, stop - start), targets))

    def flush(self) -> bool:
        """Run what is planned. Returns whether there was anything."""
        runner, chunks, sources, whole = self._runner, self._chunks, self._sources, self._whole
        self._chunks, self._sources, self._whole, self._room = [], [], [], self._size
        batches, copies, self._batches, self._copies = self._batches, self._copies, {}, []
        ending, self._ending, self._unwritten = self._ending, [], set()
        if not isinstance(runner, PagedRunner):
            return False
        generated.make(copies)
        for (batch, width), prompts in batches.items():
            whole_prompts.compute_batch(runner, batch, width, prompts)
        if sources:
            _encode(runner, sources, 0 if runner.model.sees_shapes else self._size)
        if whole:
            whole_prompts.compute(runner, whole, self._graphs)
        if chunks:
            logits = _run(runner, chunks, self._graphs, self._logits)
            if self._logits:
                ends = np.cumsum([len(run.tokens) for _, run in chunks]) - 1
                self.last_logits.update(zip([sequence for sequence, _ in chunks], logits[ends], strict=True))
        for sequence, run in chunks:
            for table in sequence.tails:
                table.slide(min(run.position + len(run.tokens), sequence.keep_from))
        for sequence in ending:
            if sequence.states and sequence.is_open:
                sequence.states.release_checkpoints()
        return bool(chunks or sources or whole or batches or ending)


def _whole_blocks(sequence: SequenceBlocks) -> list[int]:
    """The positions from which later requests are meant to go on."""
    length = len(sequence.prefix.tokens)
    return [position for position in (length - length % sequence.cache.block_size, sequence.keep_from) if position]


def _encode(runner: PagedRunner, sources: list[tuple[Prefix, np.ndarray]], budget: int) -> None:
    """Write the keys and values of each source to its slots."""
    seq2seq, entries = runner.model.seq2seq, runner.cache.key_pools[-1].entries
    assert seq2seq is not None
    for prefix, own in sources:
        if prefix.encoded:
            seq2seq.store(prefix.encoded.vectors, own, entries)
    if texts := [(prefix.source, own) for prefix, own in sources if not prefix.encoded]:
        tokens, slots = zip(*texts, strict=True)
        seq2seq.encode(tokens, slots, entries, budget)


def _run(runner: PagedRunner, chunks: list[tuple[SequenceBlocks, Run]], graphs: Graphs | None, logits: bool) -> Tensor:
    model, (sequences, runs) = runner.model, zip(*chunks, strict=True)
    by_token, tiles, tile_size = packed_runs(model, runs)
    width = max((len(table.prompt) for sequence in sequences for table in sequence.block_tables), default=0)
    by_tile = {"tiles": tiles, **runner.plan(sequences, power_of_two(max(128, width)))}
    key, tokens = None, len(by_token["tokens"])
    fed = fed_in([sequence.prefix for sequence in sequences], runs, model.device)
    if graphs is not None and model.capturable and not model.sees_shapes and tokens <= _CAPTURED and not fed:
        by_token = padded(by_token, power_of_two(max(64, tokens)))
        by_tile = padded(by_tile, power_of_two(max(32, len(tiles))))
        key = "prefill", id(runner), tile_size, logits
    by_token |= states_of(model, runs, len(by_token["tokens"]) if key else 0)
    graphs = Graphs(model.device) if graphs is None else graphs
    return graphs.run(model.name, key, lambda plan: runner.prefill(plan, tile_size, logits, [fed]), by_token | by_tile)
