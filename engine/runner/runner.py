"""Scoring rows: a model with its cache, told by small arrays where each request's keys are."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from decodelab.engine.base.staging import Arrays, Tensors, stacked
from decodelab.engine.inputs.media import Features
from decodelab.engine.kv.block_hash import Prefix
from decodelab.engine.kv.block_table import SequenceBlocks
from decodelab.engine.kv.pool import KVCache
from decodelab.engine.models.attention import StateView, View
from decodelab.engine.models.model import Model, PagedModel
from decodelab.engine.runner.input_embeddings import Fed, InputEmbeddings, fed_at
from decodelab.engine.runner.media_encoder import MediaEncoder
from decodelab.engine.runner.prompt_ends import PromptEnds
from decodelab.engine.runner.state_runs import layout_of, packed_states
from decodelab.kernels.layout import Layout
from decodelab.kernels.state_layout import step_layout


class AtPrompt(Enum):
    """Which rows of a pass may still have no token of their own."""

    NONE = auto()
    SOME = auto()
    ALL = auto()


class Batch(NamedTuple):
    """The rows of one forward pass, each request's together."""

    tokens: Tensor  # [rows, span]: each one's path
    slots: Tensor  # [rows, the runner's tail pools, span]
    length: Tensor  # [rows]
    live: Tensor  # [rows]; the others write to scratch, and their logits are arbitrary
    request: Tensor  # [rows]: a line of the plan
    tiles: Tensor  # as in `Layout`
    tile_size: int
    hidden: Tensor | None = None  # [rows, layers + 1, hidden]: where to leave the hidden states
    logits: Tensor | None = None  # [rows, vocab]: where the logits may be left
    guesses: bool = False  # as in `Layout`
    at_prompt: AtPrompt = AtPrompt.SOME
    ragged: bool = False  # as in `Layout`
    fed: Fed | None = None  # with a line for each of `tokens`


class Runner:
    """One model of an engine, with all that it keeps between calls."""

    model: Model

    def __init__(self, model: Model, block_size: int) -> None:
        self.model, self.cache = model, KVCache(model.shapes, model.states, block_size, model.dtype, model.device)
        self.embeddings = InputEmbeddings(model)
        self.media = MediaEncoder(model, self.embeddings)

    def begin(self, keyed: bool = False) -> None:
        """A call begins, and the weights may have changed since the last. It is `keyed` if it will hash blocks."""
        self.cache.release_dropped()

    def check_again(self) -> None:
        """The weights may have changed in a pause of the call, with blocks stored under the old ones' keys."""

    def prefix(self, source: np.ndarray, prompt: np.ndarray, keyed: bool, features: Features | None = None) -> Prefix:
        """What a prefill computes of a request."""
        last = prompt.item(-1) if self.model.sees_shapes else None
        return Prefix(source, prompt[:-1], self.cache.block_size, None, last, features)

    def row_bytes(self, tokens: int) -> int:
        """What a row of so many tokens takes outside the pools."""
        return 0

    def admit(self, sequence: SequenceBlocks, prompt_length: int) -> None:
        """`sequence` has been opened. With a `prompt_length`, its tokens after so many were generated."""

    def tile_size(self, rows: int) -> int:
        return rows

    def plan(self, sequences: Sequence[SequenceBlocks], width: int) -> Arrays:
        """A line for each sequence. No prompt has more than `width` blocks."""
        raise NotImplementedError

    def score(self, plan: Tensors, batch: Batch, keep: Tensor | None = None) -> Tensor:
        """The logits [n, vocab] of the rows `keep` [n], or of all."""
        raise NotImplementedError


class PagedRunner(Runner):
    model: PagedModel

    def __init__(self, model: Any, block_size: int, view: Callable[[Any], PagedModel] = PagedModel) -> None:
        super().__init__(view(model), block_size)
        self._state, self._checked = (b"", b""), False
        self._started: list[Tensor] | None = None
        self._prefixes = weakref.WeakValueDictionary[tuple[bytes, ...], Prefix]()  # those still in the prefix cache
        self.ends = PromptEnds()

    def begin(self, keyed: bool = False) -> None:
        super().begin()
        self._checked, self._started = False, self.model.fingerprint.start() if keyed and self.model.hashable else None
        if self.model.packed_weights is not None:
            self.fingerprint()

    def check_again(self) -> None:
        if self._checked:
            self._checked = False
            self.fingerprint()

    def fingerprint(self) -> bytes:
        """Read once in a call, when first needed. What was derived from other weights is then dropped."""
        if not self._checked:
            if (found := self.model.fingerprint(self._started)) != self._state:
                self.cache.reset_prefix_cache()
                if self.model.packed_weights:
                    self.model.packed_weights.clear()
            self._state, self._checked, self._started = found, True, None
        return self._state[0]

    def prefix(self, source: np.ndarray, prompt: np.ndarray, keyed: bool, features: Features | None = None) -> Prefix:
        if not (keyed and self.model.hashable):
            return super().prefix(source, prompt, keyed, features)
        tokens = prompt[:-1]
        whole = self.fingerprint(), source.tobytes(), tokens.tobytes(), features.key if features else b""
        if (prefix := self._prefixes.get(whole)) is None:
            prefix = Prefix(source, tokens, self.cache.block_size, self.fingerprint(), features=features)
            self._prefixes[whole] = prefix
        return prefix

    def tile_size(self, rows: int) -> int:
        return self.model.tile_size(rows, prefill=False)

    def plan(self, sequences: Sequence[SequenceBlocks], width: int) -> Arrays:
        plan = {}
        for index in range(len(self.cache.key_pools)):
            plan[f"blocks {index}"] = stacked([sequence.block_tables[index].prompt for sequence in sequences], width)
        plan["shared"] = np.array([len(sequence.prefix.tokens) for sequence in sequences])
        if self.cache.states:
            plan["state"] = np.array([sequence.states.end for sequence in sequences if sequence.states])
        if self.model.has_encoder:
            plan["source"] = np.array([len(sequence.prefix.source) for sequence in sequences])
        if self.model.sees_shapes:
            plan["end"] = self.ends.lines(sequences)
        if any(sequence.prefix.fed for sequence in sequences):
            plan |= _last_vectors([sequence.prefix for sequence in sequences])
        return plan

    def score(self, plan: Tensors, batch: Batch, keep: Tensor | None = None) -> Tensor:
        live = batch.live
        length, shared = batch.length * live, plan["shared"][batch.request] * live
        tails, own = batch.slots * live[:, None, None], length + live
        states = None
        if self.cache.states:
            tails, states = tails[:, :-1], self._row_states(plan, batch, tails[:, -1], length)
        slots = [path.gather(1, length[:, None])[:, 0] for path in tails.unbind(1)]
        tokens, positions = batch.tokens.gather(1, length[:, None])[:, 0], shared + length
        if "end" in plan:
            end = plan["end"][batch.request] * live
            if batch.at_prompt is AtPrompt.ALL and self.ends.serves(batch.hidden):
                return self.ends.read(end, batch.hidden)
            # A whole prompt's blocks have the keys of the path's first token, so nobody reads its own slot.
            whole = (end > 0).long()
            tails = pad(tails[..., 1:], (0, 1)).where(end[:, None, None] > 0, tails)
            shared, own = shared + whole, own - whole
        common = {"shared": shared, "tail_length": own, "guesses": batch.guesses, "ragged": batch.ragged}
        tables = [{"slot": slot, "tails": path, **common} for slot, path in zip(slots, tails.unbind(1), strict=True)]
        views = self.views(plan, tables, batch.request, batch.tiles, batch.tile_size, prefill=False)
        fed = batch.fed and batch.fed._replace(line=batch.fed.line.gather(1, length[:, None]))
        with self.embeddings.feeding(fed), self.embeddings.feeding(_at_prompt(plan, batch.request, length)):
            logits = self.model(tokens, positions, views, states, keep, batch.hidden, batch.logits)
        if "end" in plan and batch.at_prompt is not AtPrompt.NONE:
            end = end * (length == 0)
            self.ends.restore(end if keep is None else end[keep], logits, batch.hidden)
        return logits

    def _row_states(self, plan: Tensors, batch: Batch, paths: Tensor, length: Tensor) -> StateView:
        """A row goes on from the token before its last, or from its prompt. `paths` [rows, span] has the slots."""
        pool = self.cache.states
        assert pool is not None
        # The state of a whole prompt has seen the path's first token.
        first = (plan["end"][batch.request] > 0).long() if "end" in plan else 0
        parent, own = (paths.gather(1, place[:, None])[:, 0] for place in ((length - 1).clamp(min=0), length))
        source = parent.where(length > first, plan["state"][batch.request] * batch.live)
        return StateView(pool.states, step_layout(source, own, pool.slots))

    def run_states(self, plan: Tensors) -> StateView | None:
        """For a prefill, whose `plan` has the arrays of `packed_states` if the model has any."""
        pool = self.cache.states
        return StateView(pool.states, layout_of(plan, self.model.scan_chunk)) if pool else None

    def prefill(
        self, plan: Tensors, tile_size: int, logits: bool = False, fed: Sequence[Fed | None] = (), **layout: Any
    ) -> Tensor:
        """A pass over runs of consecutive tokens, whose `plan` is from `packed_runs` and `states_of`.

        `layout` has further fields of `Layout` for the tail pools. Returns the logits of all the tokens, or of none.
        """
        pools = range(len(self.cache.key_tails))
        tables = [{"slot": plan[f"slot {pool}"], "shared": plan["seen"], **layout} for pool in pools]
        views = self.views(plan, tables, plan["request"], plan["tiles"], tile_size, prefill=True)
        with ExitStack() as feeds:
            for one in fed:
                feeds.enter_context(self.embeddings.feeding(one))
            keep = None if logits else plan["tokens"][:0]
            return self.model(plan["tokens"], plan["positions"], views, self.run_states(plan), keep)

    def views(
        self, plan: Tensors, tables: list[dict[str, Any]], request: Tensor, tiles: Tensor, size: int, prefill: bool
    ) -> list[View]:
        """`tables` has the own fields of `Layout` for each tail pool of keys."""
        if self.model.has_encoder:
            tables = [*tables, {"slot": tables[0]["slot"], "shared": plan["source"][request]}]
        common: dict[str, Any] = {"tiles": tiles, "tile_size": size, "block_size": self.cache.block_size}
        return [
            View(
                pool.entries,
                pool.index_keys,
                Layout(**common | own, blocks=plan[f"blocks {index}"], window=pool.window, prefill=prefill),
            )
            for index, (pool, own) in enumerate(zip(self.cache.key_pools, tables, strict=True))
        ]


def _last_vectors(prefixes: Sequence[Prefix]) -> Arrays:
    """A prompt's last token is computed as a row, perhaps in a graph. If it is fed a vector, the plan has its bits."""
    found = {
        line: prefix.fed.vectors[-1].float().numpy().view(np.int32)
        for line, prefix in enumerate(prefixes)
        if prefix.fed and prefix.fed.places[-1:].tolist() == [len(prefix.tokens)]
    }
    if not found:
        return {}
    bits = np.zeros((len(prefixes), len(next(iter(found.values())))), np.int32)
    bits[list(found)] = list(found.values())
    return {"last vector": bits, "has last vector": np.isin(np.arange(len(prefixes)), list(found))}


def _at_prompt(plan: Tensors, request: Tensor, length: Tensor) -> Fed | None:
    """Those vectors, for the rows that have no token of their own."""
    if "last vector" not in plan:
        return None
    vectors = pad(plan["last vector"].int().view(torch.float32), (0, 0, 1, 0))
    return Fed(vectors, (1 + request) * plan["has last vector"][request] * (length == 0))


class Run(NamedTuple):
    """Consecutive tokens of one sequence, to be computed in one pass."""

    position: int  # of the first
    tokens: np.ndarray
    slots: Sequence[np.ndarray]  # theirs, in each tail pool of keys
    states: tuple[np.ndarray, np.ndarray] | None = None  # their sources and targets, as in `packed_states`


def packed_runs(model: PagedModel, runs: Sequence[Run]) -> tuple[dict[str, np.ndarray], np.ndarray, int]:
    """The arrays that have an entry for each token, the tiles, and their size."""
    counts = np.array([len(run.tokens) for run in runs])
    positions = np.concatenate([np.arange(run.position, run.position + len(run.tokens)) for run in runs])
    tile_size = model.tile_size(int(counts.max()), prefill=True)
    tiles = tiles_for(counts, tile_size)
    by_token = {
        "tokens": np.concatenate([run.tokens for run in runs]),
        "positions": positions,
        "seen": positions + 1,
        "request": np.repeat(np.arange(len(runs)), counts),
        **{f"slot {pool}": np.concatenate([run.slots[pool] for run in runs]) for pool in range(len(runs[0].slots))},
    }
    return by_token, tiles[np.argsort(-positions[tiles[:, 0]], kind="stable")], tile_size  # the longest start first


def states_of(model: PagedModel, runs: Sequence[Run], tokens: int = 0) -> dict[str, np.ndarray]:
    """`packed_states` of `runs`, or nothing if the model has no recurrent layers."""
    if not model.states:
        return {}
    sources, targets = map(np.concatenate, zip(*(run.states or () for run in runs), strict=True))
    return packed_states(sources, targets, model.scan_chunk, tokens)


def fed_in(prefixes: Sequence[Prefix], runs: Sequence[Run], device: torch.device) -> Fed | None:
    """The vectors that these prompts have at the places of their `runs`."""
    if not any(prefix.fed for prefix in prefixes):
        return None
    places = (np.arange(run.position, run.position + len(run.tokens)) for run in runs)
    return fed_at([(prefix.fed, own) for prefix, own in zip(prefixes, places, strict=True)], device)


def tiles_for(counts: np.ndarray, size: int | np.ndarray) -> np.ndarray:
    """`Layout.tiles` for requests that have `counts` consecutive tokens each, with one `size` or one for each."""
    if (counts <= size).all():
        return np.array([counts.cumsum() - counts, counts, np.arange(len(counts))]).T
    pieces = -(-counts // size)
    request = np.repeat(np.arange(len(counts)), pieces)
    most = size if isinstance(size, int) else size[request]
    offset = (np.arange(len(request)) - (pieces.cumsum() - pieces)[request]) * most
    return np.stack(
        [(counts.cumsum() - counts)[request] + offset, np.minimum(most, counts[request] - offset), request], 1
    )
