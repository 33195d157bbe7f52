"""Computing sequences on transformers' own cache, each from the state of its nearest known ancestor.

A state is found by its tokens alone. Forks, drafts and parked rows therefore need no bookkeeping, and a state that is
gone only costs time. A cache is only ever given a first pass and then single tokens, as in HF's `generate`.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from decodelab.engine.base.staging import upload
from decodelab.engine.models.hidden_states import tapped
from decodelab.engine.runner import hf_cache
from decodelab.engine.runner.hf_cache import Cohort, State

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_LONGEST_GAP = 4  # tokens from an ancestor; a sequence that is further away is quicker in one pass of its own
_FREE_PADDING = 256  # tokens; a row gets more only as long as it fills half of its batch's width
_ENTRY = 8  # bytes

# The bytes of an int64 for each token: its id, and in the upper half the line of its fed embedding, as in `Fed`.
Key = bytes


def key_of(tokens: np.ndarray, lines: np.ndarray | int = 0) -> Key:
    return (tokens.astype(np.int64) + (lines << 32)).tobytes()


def cache_name(module: Any) -> str:
    """The argument by which it takes its cache."""
    return next((name for name in _arguments(module) if name in _CACHE_NAMES), _CACHE_NAMES[0])


def _arguments(module: Any) -> list[str]:
    """A subclass may pass its arguments on without naming them."""
    methods = [vars(kind)["forward"] for kind in module.__class__.__mro__ if "forward" in vars(kind)]
    return [name for method in methods for name in inspect.signature(method).parameters]


class Batching(Enum):
    """Which rows may share a pass."""

    PADDED = auto()
    EQUAL_LENGTHS = auto()
    NONE = auto()


@dataclass(eq=False)
class Family:
    """The sequences that start with one prompt, and the states that are kept of them."""

    source: np.ndarray
    prompt_length: int
    states: dict[Key, State] = field(default_factory=dict)


class Wanted(NamedTuple):
    family: Family
    key: Key


class Extras(NamedTuple):
    """What the passes do besides computing logits."""

    feeding: Callable[[Tensor], AbstractContextManager[object]]  # the embeddings in the given lines
    hidden: Callable[[int], Tensor | None]  # makes room for the hidden states of so many rows, if they are read


class CachedPasses:
    """Of the copy `module`, which `forward` runs.

    With `stepwise`, only a prompt is ever computed whole, since the model may treat later tokens differently.
    """

    def __init__(self, module: Any, forward: Callable[..., Any], batching: Batching, stepwise: bool) -> None:
        self.batching, self._module, self._forward, self._stepwise = batching, module, forward, stepwise
        self._device, self._has_encoder = module.device, module.config.is_encoder_decoder
        self._takes, self._cache_name = _arguments(module), cache_name(module)
        self._fixed = {"use_cache": True, "return_dict": True}
        self._last_only = {"logits_to_keep": 1} if module._supports_logits_to_keep() else {}

    def compute(self, wanted: Sequence[Wanted], extras: Extras, forget: Sequence[Family] = ()) -> None:
        """Leave a state for each of `wanted` in its family. The families in `forget` lose all their others."""
        at, ancestors = self._origins(wanted)
        for family in forget:  # before any pass, so that a cache's old keys go as its new ones are made
            family.states = {}
        firsts: dict[Wanted, State] = {}
        for one in dict.fromkeys(wanted):
            if one not in at and one not in ancestors:
                first = one._replace(key=one.key[: _ENTRY * one.family.prompt_length]) if self._stepwise else one
                at[one] = firsts[first] = firsts.get(first) or self.first_pass(first, extras)
        del firsts
        while at:
            done = {one: at.pop(one) for one in list(at) if _ENTRY * at[one].length == len(one.key)}
            for one in done:
                one.family.states[one.key] = done[one]
            at |= {one: done[ancestors.pop(one)] for one in list(ancestors) if ancestors[one] in done}
            nexts = {one: one._replace(key=one.key[: _ENTRY * (at[one].length + 1)]) for one in at}
            parents = {nexts[one]: at.pop(one) for one in nexts}
            found: dict[Wanted, State] = {}
            for batch in list(self._batches(parents)):
                found |= dict(zip(batch, self._step(batch, parents, extras), strict=True))
            at = {one: found[nexts[one]] for one in nexts}
            del found

    def first_pass(self, one: Wanted, extras: Extras) -> State:
        """Over all its tokens, alone and unpadded."""
        entries = np.frombuffer(one.key, np.int64)[None]
        return self.run(Cohort(hf_cache.empty_cache(self._module), [0]), entries, one.family.source, extras)[0]

    def run(self, cohort: Cohort, entries: np.ndarray, source: np.ndarray, extras: Extras) -> list[State]:
        """One pass, which adds `entries` [rows, tokens] to the cache of `cohort`. Only a first pass reads `source`."""
        (rows, count), lengths = entries.shape, np.array(cohort.lengths)[:, None]
        width = int(lengths.max())
        arrays = {
            "tokens": entries & 0xFFFFFFFF,
            "lines": entries >> 32,
            "positions": lengths + np.arange(count),
            "mask": np.arange(width + count) >= width - lengths,
            "source": source[None],
        }
        tensors = upload(arrays, self._device)
        given: dict[str, Any] = {self._cache_name: cohort.cache, **self._fixed, **self._last_only}
        if not self._has_encoder:
            given["input_ids"] = tensors["tokens"]
            if not hf_cache.is_only_recurrent(cohort.cache):  # Mamba would apply the mask to its one new token
                given["attention_mask"] = tensors["mask"]
            if "position_ids" in self._takes:
                given["position_ids"] = tensors["positions"]
        elif cohort.encoded is None:
            given |= {"decoder_input_ids": tensors["tokens"], "input_ids": tensors["source"]}
            given["attention_mask"] = torch.ones_like(tensors["source"])
        else:
            given |= {"decoder_input_ids": tensors["tokens"], "encoder_outputs": BaseModelOutput(cohort.encoded)}
            given["attention_mask"] = tensors["mask"].new_ones(cohort.encoded.shape[:2])
        if "cache_position" in self._takes:
            given["cache_position"] = torch.arange(width, width + count, device=self._device)
        hidden = extras.hidden(rows)
        with extras.feeding(tensors["lines"]), tapped(self._module, hidden):
            output = self._forward(**given)
        cache = next((output[name] for name in _CACHE_NAMES if name in output), cohort.cache)
        encoded = output["encoder_last_hidden_state"] if self._has_encoder else None
        after = Cohort(cache, [length + count for length in cohort.lengths], encoded)
        logits = output.logits[:, -1] if output.logits.shape[1] == 1 else output.logits[:, -1].clone()
        return [State(after, row, logits[row], None if hidden is None else hidden[row]) for row in range(rows)]

    def _origins(self, wanted: Sequence[Wanted]) -> tuple[dict[Wanted, State], dict[Wanted, Wanted]]:
        """Where each can start, if anywhere: at a kept state, or at another of `wanted`."""
        keys = defaultdict[Family, set[Key]](set)
        for family, key in wanted:
            keys[family].add(key)
        sizes = {family: sorted(set(map(len, own | family.states.keys())))[::-1] for family, own in keys.items()}
        kept, ancestors = {}, {}
        for one in wanted:
            family, key = one
            least = 0 if self._stepwise else len(key) - _ENTRY * _LONGEST_GAP
            for start in (key[:size] for size in sizes[family] if least <= size <= len(key)):
                if start in family.states:
                    kept[one] = family.states[start]
                    break
                if start != key and start in keys[family]:
                    ancestors[one] = Wanted(family, start)
                    break
        return kept, ancestors

    def _batches(self, parents: dict[Wanted, State]) -> Iterator[list[Wanted]]:
        """Each keeps the order of its parents' rows, so that a cohort which goes on unchanged is not copied."""
        groups, width = defaultdict[object, list[Wanted]](list), None
        for one in sorted(parents, key=lambda one: -len(one.key)):
            length = parents[one].length
            padding = max(_FREE_PADDING, length) if self.batching is Batching.PADDED else 0
            if width is None or width - length > padding:
                width = length
            groups[one if self.batching is Batching.NONE else (width, len(one.family.source))].append(one)
        order = {cohort: place for place, cohort in enumerate(dict.fromkeys(one.cohort for one in parents.values()))}
        for group in groups.values():
            yield sorted(group, key=lambda one: (order[parents[one].cohort], parents[one].row))

    def _step(self, batch: Sequence[Wanted], parents: dict[Wanted, State], extras: Extras) -> list[State]:
        """Compute the last token of each. Their `parents` are given up first."""
        cohort = hf_cache.gathered([parents.pop(one) for one in batch])
        entries = np.frombuffer(b"".join(one.key[-_ENTRY:] for one in batch), np.int64)[:, None]
        return self.run(cohort, entries, np.zeros(0, np.int64), extras)
