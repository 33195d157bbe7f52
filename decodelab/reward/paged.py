"""A causal classifier on the engine's paged cache: as a language model whose head gives labels, it only prefills."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from decodelab.engine.base.errors import CacheError
from decodelab.engine.kv.block_hash import Prefix
from decodelab.engine.kv.block_table import SequenceBlocks
from decodelab.engine.kv.pool import Pool
from decodelab.engine.models import hooks, support, wrappers
from decodelab.engine.runner.prefill import CHUNK_SIZE, Prefill
from decodelab.engine.runner.runner import PagedRunner
from decodelab.engine.scheduling.pool_sizing import Sizing, free_bytes

_BLOCK_SIZE = 16
_IDLE_BYTES = 2**32  # of earlier sequences' blocks, for which a pool grows at most,
_IDLE_SHARE = 0.1  # and no more than this share of the free memory, since the engine needs that too
# What some language models do to their logits and their classifiers do not, with the value that turns each off.
_ON_LOGITS = {"final_logit_softcapping": None, "logit_scale": 1.0, "logits_scaling": 1.0}


class PagedClassifier:
    def __init__(self, model: Any) -> None:
        """It raises a ValueError if the engine cannot cache this model's keys."""
        self._model, self._parts, self._sizing = model, _parts(model), Sizing(None)
        self._language_model = _as_language_model(model)
        self.runner = PagedRunner(self._language_model, _BLOCK_SIZE)
        if not self.runner.model.hashable:
            raise ValueError("it has hooks, patches or custom modules")

    @property
    def is_current(self) -> bool:
        """Whether it still runs the model as that is now. Its weights' values are checked in each call."""
        return self._parts == _parts(self._model) and self.runner.model.follows(self._language_model)

    def __call__(self, sequences: Sequence[list[int]]) -> Tensor:
        """The logits [sequences, labels]. It computes only blocks that are not cached, and a shared one once."""
        runner, opened = self.runner, list[SequenceBlocks]()
        runner.begin(keyed=True)
        prefill = Prefill(runner, CHUNK_SIZE[runner.model.device.type], logits=True)
        try:
            for ids in sequences:
                sequence = self._blocks_for(ids)
                if not self._open(sequence):
                    _finish(prefill, opened)
                    if not self._open(sequence):
                        raise CacheError(f"the free memory cannot hold the reward model's keys for {len(ids)} tokens")
                opened.append(sequence)
                prefill.add(sequence)
            _finish(prefill, opened)
        except BaseException:
            runner.cache.repair(runner.cache.holders)
            raise
        return torch.stack([prefill.last_logits[sequence] for sequence in opened])

    def clear_cache(self) -> None:
        self.runner.cache.reset_prefix_cache()
        self._sizing.shrink(self.runner.cache.pools)

    def _blocks_for(self, ids: list[int]) -> SequenceBlocks:
        """The block of the last token is never taken from the cache, since that token must be computed."""
        prefix, before = Prefix([], ids, _BLOCK_SIZE, self.runner.fingerprint()), (len(ids) - 1) // _BLOCK_SIZE
        del prefix.hashes[before:]
        return SequenceBlocks(self.runner.cache, prefix, reuse=True, keep_from=before * _BLOCK_SIZE)

    def _open(self, sequence: SequenceBlocks) -> bool:
        """Returns whether there was room. A pool grows rather than evict what the next step of a search continues."""
        spans, wishes = sequence.match(), dict[Pool, int]()
        for table, (first, _) in zip(sequence.block_tables, spans, strict=True):
            pool, wishes[table.pool] = table.pool, len(table.prompt) - first
            if wishes[pool] > pool.blocks.available - pool.blocks.idle:
                wishes[pool] += _idle_to_keep(pool)
        if states := sequence.cache.states:
            wishes[states] = states.prompt_blocks(1) + _idle_to_keep(states)
        self._sizing.provide(wishes)
        if any(count > pool.blocks.available for pool, count in zip(wishes, sequence.wanted(spans), strict=True)):
            return False
        sequence.open(spans)
        return True


def _idle_to_keep(pool: Pool) -> int:
    """How many of earlier sequences' blocks are worth growing `pool` for."""
    most_bytes = min(_IDLE_BYTES, int(_IDLE_SHARE * free_bytes(pool.device)))
    return min(pool.blocks.idle, most_bytes // pool.block_bytes)


def _finish(prefill: Prefill, sequences: Sequence[SequenceBlocks]) -> None:
    prefill.flush()
    for sequence in sequences:
        sequence.close()


def _parts(model: Any) -> list[object]:
    """What a language model that is made of the classifier's parts would not notice a change in."""
    state = wrappers.own_state(model)
    return [*model.children(), type(model).forward, state.get("forward"), any(hooks.kinds(state))]


def _as_language_model(model: Any) -> Any:
    """transformers' own class for the family, around the classifier's body and head."""
    *_, forward, patch, hooked = _parts(model)
    if patch or hooked or not forward.__module__.startswith("transformers."):
        raise ValueError("it has hooks or a forward method of its own")
    heads = [part for part in model.children() if part is not model.base_model and list(part.parameters())]
    if len(heads) != 1 or type(model.config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError("it is not a language model's body under one head")
    support.check_paged(config := copy.deepcopy(model.config))
    config.update({name: neutral for name, neutral in _ON_LOGITS.items() if hasattr(config, name)})
    (head,) = heads
    if hasattr(head, "modules_to_save"):  # PEFT keeps a trained head beside the original
        trained = (
            [] if head.disable_adapters else [name for name in head.active_adapters if name in head.modules_to_save]
        )
        head = head.modules_to_save[trained[0]] if trained else head.original_module
    with torch.device("meta"):
        language_model = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)](config)
    setattr(language_model, language_model.base_model_prefix, model.base_model)
    language_model.set_output_embeddings(head)
    return language_model
