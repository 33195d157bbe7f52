"""The runners that use a model's own attention, and so serve any model: with transformers' cache, or with none."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from decodelab.engine.base.staging import Arrays, Tensors, stacked
from decodelab.engine.kv.block_table import SequenceBlocks
from decodelab.engine.models import support
from decodelab.engine.models.model import Model
from decodelab.engine.runner.cache_trial import Verdict, verdict_on
from decodelab.engine.runner.cached_passes import Batching, CachedPasses, Extras, Family, Wanted, key_of
from decodelab.engine.runner.runner import Batch, Runner

_COSTS = {
    Batching.EQUAL_LENGTHS: "only rows of equal length share a pass",
    Batching.NONE: "each row has a pass of its own",
    None: "each row is computed whole at every step, without a cache",
}


class CacheFreeRunner(Runner):
    """A plain pass over each row's whole sequence. Little can go wrong, so the other runners are checked against it."""

    def __init__(self, model: Any, block_size: int) -> None:
        super().__init__(Model(model, paged=False), block_size)

    def plan(self, sequences: Sequence[SequenceBlocks], width: int) -> Arrays:
        inputs = [np.concatenate([sequence.prefix.source, sequence.prefix.tokens]) for sequence in sequences]
        return {
            "sequences": stacked(inputs, max(map(len, inputs))),
            "lengths": np.array([(len(sequence.prefix.source), len(sequence.prefix.tokens)) for sequence in sequences]),
        }

    def score(self, plan: Tensors, batch: Batch, keep: Tensor | None = None) -> Tensor:
        rows, live = range(len(batch.live)) if keep is None else keep.tolist(), batch.live.tolist()
        logits = torch.zeros((len(rows), self.model.vocab), device=self.model.device)
        for place, row in enumerate(rows):
            if live[row]:
                lengths = plan["lengths"][batch.request[row]].tolist()
                source, prompt = plan["sequences"][batch.request[row], : sum(lengths)].split(lengths)
                path, hidden = slice(batch.length[row] + 1), None if batch.hidden is None else batch.hidden[row, None]
                fed = batch.fed and batch.fed._replace(line=pad(batch.fed.line[row, path], (len(prompt), 0)))
                with self.embeddings.feeding(fed):
                    logits[place] = self.model.alone(source, torch.cat([prompt, batch.tokens[row, path]]), hidden)
        return logits


class ReferenceRunner(CacheFreeRunner):
    """Uses transformers' own cache, and batches its rows, as far as a trial of the model allows.

    A request keeps the states of the rows that its latest step has scored, and they end with its prompt's blocks.
    """

    def __init__(self, model: Any, block_size: int) -> None:
        super().__init__(model, block_size)
        self._families = weakref.WeakKeyDictionary[SequenceBlocks, Family]()
        self._by_id = weakref.WeakValueDictionary[int, Family]()
        self._stale = weakref.WeakSet[Family]()  # whose states are those of the step before
        self._tried: tuple[Any, Verdict, CachedPasses | None] | None = None  # with the copy that they are of
        self._limit = support.context(model.config, paged=True).tokens  # past it, every key depends on the length

    def row_bytes(self, tokens: int) -> int:
        verdict, _ = self._judged()
        return verdict.row_bytes + tokens * verdict.token_bytes

    def admit(self, sequence: SequenceBlocks, prompt_length: int) -> None:
        family = Family(sequence.prefix.source, prompt_length or len(sequence.prefix.tokens) + 1)
        self._families[sequence] = self._by_id[id(family)] = family

    def plan(self, sequences: Sequence[SequenceBlocks], width: int) -> Arrays:
        """It is made once in a step, for any number of passes."""
        families = [self._families[sequence] for sequence in sequences]
        self._stale.update(families)
        return {**super().plan(sequences, width), "family": np.array(list(map(id, families)))}

    def score(self, plan: Tensors, batch: Batch, keep: Tensor | None = None) -> Tensor:
        _, passes = self._judged()
        if passes is None:
            return super().score(plan, batch, keep)
        too_long = batch.live & (plan["lengths"][batch.request, 1] + batch.length >= self._limit)
        if too_long.any():
            self._note(f"past {self._limit} tokens, {_COSTS[None]}, since its rotary embedding depends on the length")
        logits = super().score(plan, batch._replace(live=too_long), keep)
        wanted = self._wanted(plan, batch._replace(live=batch.live & ~too_long))

        # A companion's first pass may lack a request that its next has. A fed line may mean another vector by then.
        scored = {one.family for one in wanted.values()}
        stale = [self._by_id[id] for id in set(plan["family"].tolist())]
        stale = [family for family in stale if family in self._stale and (family in scored or batch.fed)]
        self._stale.difference_update(stale)
        extras = Extras(
            feeding=lambda lines: self.embeddings.feeding(batch.fed and batch.fed._replace(line=lines)),
            hidden=lambda rows: None if batch.hidden is None else batch.hidden.new_zeros(rows, *batch.hidden.shape[1:]),
        )
        passes.compute(list(wanted.values()), extras, forget=stale)
        for place, row in enumerate(range(len(batch.live)) if keep is None else keep.tolist()):
            if row in wanted:
                state = wanted[row].family.states[wanted[row].key]
                logits[place] = state.logits
                if batch.hidden is not None and state.hidden is not None:
                    batch.hidden[row] = state.hidden
        return logits

    def _wanted(self, plan: Tensors, batch: Batch) -> dict[int, Wanted]:
        """By row, for the live ones."""
        sequences, lengths, ids = (plan[name].cpu().numpy() for name in ("sequences", "lengths", "family"))
        tokens, length, request, live = (
            x.cpu().numpy() for x in (batch.tokens, batch.length, batch.request, batch.live)
        )
        lines = batch.fed.line.cpu().numpy() if batch.fed else np.zeros_like(tokens)
        prompts = [key_of(own[start : start + size]) for own, (start, size) in zip(sequences, lengths, strict=True)]
        wanted = {}
        for row in live.nonzero()[0].tolist():
            path = key_of(tokens[row, : length[row] + 1], lines[row, : length[row] + 1])
            wanted[row] = Wanted(self._by_id[ids.item(request[row])], prompts[request[row]] + path)
        return wanted

    def _judged(self) -> tuple[Verdict, CachedPasses | None]:
        """Again after a hook or a patch has come in the middle of a call. The states stay, as they would under HF."""
        model, earlier = self.model, self._tried
        if earlier is not None and earlier[0] is model.plain:
            return earlier[1:]
        verdict, passes = verdict_on(model), None
        if verdict.batching is Batching.PADDED and model.has_hooks:  # which could not tell the padding from tokens
            verdict = verdict._replace(batching=Batching.EQUAL_LENGTHS, cause="it has hooks")
        if verdict.batching is not Batching.PADDED:
            self._note(f"{_COSTS[verdict.batching]}: {verdict.cause}")
        if verdict.batching is not None:
            stepwise = model.has_hooks or verdict.stepwise
            passes = CachedPasses(model.plain, model.caller(model.plain), verdict.batching, stepwise)
        self._tried = model.plain, verdict, passes
        return verdict, passes

    def _note(self, cause: str) -> None:
        if (phrase := f"{self.model.name}: {cause}") not in self.model.slow_paths:
            self.model.slow_paths.append(phrase)
