"""The attention function that HF's model classes call, and the context that reaches it as a forward argument."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface

from decodelab.engine.kv.spec import SOURCE, KVSpec, Window
from decodelab.engine.models.support import unsupported
from decodelab.kernels.attention import Index
from decodelab.kernels.backend import TORCH, Backend
from decodelab.kernels.layout import Layout

IMPLEMENTATION = "decodelab"  # it has no mask function, so a model makes no masks
PROBING = "decodelab_probe"
# What the engine serves in another way, or what cannot change the result.
_KNOWN = {"dropout", "position_bias", "indices", "position_ids", "cache_position", "use_cache", "return_dict"}
_KNOWN |= {"output_attentions", "output_hidden_states", "output_router_logits"}
_KNOWN |= {"sliding_window"}  # only flash attention reads it; the mask decides


class Kept(NamedTuple):
    """Where the keys of a pass stay, if its view is of scratch memory that every layer uses in turn."""

    entries: Tensor
    index_keys: Tensor
    slot: Tensor  # for each slot of the view


class View(NamedTuple):
    """One pool, as one forward pass sees it."""

    entries: Tensor  # [layers, 2, slots, kv heads, dim]
    index_keys: Tensor  # [layers, slots, index dim]
    layout: Layout
    kept: Kept | None = None


class Probe:
    """Stands in for a context, to learn the pools from what the layers really ask for. A config can mislead."""

    def __init__(self) -> None:
        self.calls: list[KVSpec] = []

    def note(self, q: Tensor, k: Tensor, window: Window, index: Index | None) -> None:
        self.calls.append(
            KVSpec(window, 1, q.shape[1], k.shape[1], k.shape[2], 0 if index is None else index.keys.shape[1])
        )

    def pools(self) -> tuple[list[KVSpec], list[tuple[int, int]]]:
        """The pools, widest first and the source's last, and each call's pool and its layer there."""
        kinds = sorted(
            set(self.calls), key=lambda s: (s.window == SOURCE, -s.window if type(s.window) is int else -2e9)
        )
        if len({kind.window for kind in kinds}) < len(kinds):
            raise unsupported("its layers of one window size differ in their heads")
        places = [(kinds.index(call), self.calls[:i].count(call)) for i, call in enumerate(self.calls)]
        return [kind._replace(layers=self.calls.count(kind)) for kind in kinds], places


class TrialContext:
    """Stands in for a context while replacements are checked. An error in a query, key or value shows in its output."""

    def attend(self, q: Tensor, kv: tuple[Tensor, Tensor], scale: float, rotary: Any = None, **_: Any) -> Tensor:
        q, pool = q.clone(), q.new_empty((2, *kv[0].shape))
        TORCH.store(q, *kv, rotary, pool, torch.arange(len(q), device=q.device), False)
        return q * scale**0.5 + pool.sum(0).repeat_interleave(q.shape[1] // pool.shape[2], 1)


class Written(Exception):
    """Ends a pass whose output nobody wants, once the last layer's keys are in the pool."""


class ForwardContext:
    """One forward pass's access to the pools. Layers are told apart by the order in which they call."""

    def __init__(
        self, backend: Backend, views: Sequence[View], places: Sequence[tuple[int, int]], only_writes: bool
    ) -> None:
        self._backend, self._views, self._places, self._only_writes = backend, views, places, only_writes
        self.calls = 0
        self._attend = [backend.Attention(view.layout) for view in views]

    @property
    def tokens(self) -> int:
        """With any padding."""
        return len(self._views[0].layout.slot)

    def attend(
        self,
        q: Tensor,
        kv: tuple[Tensor, Tensor] | None,
        scale: float,
        *,
        rotary: tuple[Tensor, Tensor] | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        index: Index | None = None,
    ) -> Tensor:
        """Write `kv` to the next layer's pool, and attend from it. Each tensor is [tokens, heads, dim]."""
        pool, layer = self._places[self.calls]
        view, sparse = self._views[pool], {}
        self.calls += 1
        entries = view.entries[layer]
        if kv is not None:
            self._backend.store(q, *kv, rotary, entries, view.layout.slot, view.layout.guesses)
        if index is not None:
            keys = index.keys.nan_to_num(0, 0, 0) if view.layout.guesses else index.keys
            sparse["index"] = index._replace(keys=view.index_keys[layer].index_copy_(0, view.layout.slot, keys))
        if kept := view.kept:
            kept.entries[layer].index_copy_(1, kept.slot, entries)
            if index is not None:
                kept.index_keys[layer].index_copy_(0, kept.slot, view.index_keys[layer])
        self.end_if_written()
        return self._attend[pool](q, entries[0], entries[1], scale, softcap, sinks, **sparse)

    def end_if_written(self) -> None:
        if self._only_writes and self.calls == len(self._places):
            raise Written


def _paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float,
    paged: ForwardContext | Probe | TrialContext | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Inputs are [batch, heads, length, dim], already rotated; the output is [batch, length, heads, the values' dim].

    The layout tells which tokens belong together, whatever rows of the batch they stand in.
    """
    if paged is None:
        raise unsupported(f"{type(module).__name__} is called without the **kwargs that carry the paged attention")
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    shape = query.shape[0], query.shape[2], query.shape[1], value.shape[3]
    cross = getattr(module, "is_decoder", False) and not module.is_causal
    index = module.indexer.take() if "indexer" in module._modules else None
    if isinstance(paged, Probe):
        if unknown := sorted(name for name, given in others.items() if given is not None and name not in _KNOWN):
            raise unsupported(f"{type(module).__name__} gives its attention the unknown argument {unknown[0]!r}")
        paged.note(q, k, SOURCE if cross else None if index else _window(module, attention_mask), index)
        return q.new_zeros(shape), None
    if (size := v.shape[2]) < k.shape[2]:
        v = pad(v, (0, k.shape[2] - size))
    tokens = len(q)
    if isinstance(paged, ForwardContext) and tokens < paged.tokens:  # a patched layer is not shown the padding
        q, k, v = (pad(x, (0, 0, 0, 0, 0, paged.tokens - tokens)) for x in (q, k, v))
    kv: Any = None if cross else (k, v)
    attended = paged.attend(q, kv, scaling, softcap=softcap, sinks=s_aux, index=index)
    return attended[:tokens, :, :size].view(shape), None


def _probing_mask(
    *, dtype: torch.dtype, device: torch.device, local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> Tensor:
    """The mask of the probe's one token, marked with its window. `use_vmap` means that the model added a rule."""
    mask: Any = torch.zeros((1, 1, 1, 1), dtype=dtype, device=device)
    if not use_vmap:
        mask.window = local_size
    return mask


def _window(module: Any, mask: Any) -> int | None:
    """Some models have their window in the mask alone."""
    if not hasattr(mask, "window") or mask.any():
        raise unsupported(f"{type(module).__name__} gives its attention a mask that is not plainly causal or sliding")
    return mask.window


AttentionInterface.register(IMPLEMENTATION, _paged_attention)
AttentionInterface.register(PROBING, _paged_attention)
AttentionMaskInterface.register(PROBING, _probing_mask)
