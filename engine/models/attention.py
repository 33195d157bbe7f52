"""The attention function that HF's model classes call, and the context that reaches it as a forward argument."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface

from decodelab.engine.architectures import masks
from decodelab.engine.architectures.deepseek_indexer import take_index
from decodelab.engine.architectures.positions import tempered
from decodelab.engine.fusion.trial import TrialContext
from decodelab.engine.kv.spec import SOURCE, KVSpec, StateSpec
from decodelab.engine.models.support import unsupported
from decodelab.kernels.attention import Index
from decodelab.kernels.backend import Backend
from decodelab.kernels.convolution import Convolution
from decodelab.kernels.layout import Layout
from decodelab.kernels.scan import ScanInputs
from decodelab.kernels.state_layout import StateLayout

IMPLEMENTATION = "decodelab"  # it has no mask function, so a model makes no masks
PROBING = "decodelab_probe"
# What the engine serves in another way, or what cannot change the result.
_KNOWN = {"dropout", "position_ids", "cache_position", "use_cache", "return_dict"}
_KNOWN |= {"output_attentions", "output_hidden_states", "output_router_logits", "logits_to_keep"}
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


class StateView(NamedTuple):
    """The pool of recurrent states, as one forward pass sees it."""

    states: Sequence[Tensor]  # [slots, ...] for each call
    layout: StateLayout


class Place(NamedTuple):
    """Where one call of the attention function finds its keys."""

    pool: int
    layer: int  # in that pool
    borrowed: bool  # whether an earlier call has written them, as in the last layers of Gemma 3n and 4


class Pools(NamedTuple):
    shapes: list[KVSpec]  # widest first, and the source's last
    places: list[Place]  # for each call
    states: list[StateSpec]  # for each call of a convolution or a scan


class Probe:
    """Stands in for a context, to learn the pools from what the layers really ask for. A config can mislead."""

    def __init__(self) -> None:
        self.calls: list[KVSpec] = []
        self.states: list[StateSpec] = []
        self._given: list[tuple[Tensor, Tensor]] = []
        self._writers: list[int] = []  # for each call, the first that had its keys and values

    def note(self, call: KVSpec, key: Tensor, value: Tensor) -> None:
        same = (i for i, (k, v) in enumerate(self._given) if k is key and v is value and self.calls[i] == call)
        self._writers.append(next(same, len(self.calls)))
        self.calls.append(call)
        self._given.append((key, value))

    def convolve(self, x: Tensor, convolution: Convolution) -> Tensor:
        self.states.append(StateSpec((convolution.weight.shape[1] - 1, x.shape[1]), is_matrix=False))
        return x.new_zeros(x.shape)

    def scan(self, inputs: ScanInputs, delta: bool) -> Tensor:
        if inputs.decay.shape != inputs.value.shape[:2]:
            raise unsupported("its recurrent layers have more than one decay for a head")
        self.states.append(StateSpec((*inputs.value.shape[1:], inputs.key.shape[2]), is_matrix=True))
        return inputs.value.new_zeros(inputs.value.shape)

    def pools(self) -> Pools:
        if self.states and any(call.window is not None or call.index_dim for call in self.calls):
            raise unsupported("it has recurrent layers beside sliding, sparse or cross-attention")
        windows = sorted(
            {call.window for call in self.calls}, key=lambda w: (w == SOURCE, -w if type(w) is int else -2e9)
        )
        shapes, layers = list[KVSpec](), dict[int, tuple[int, int]]()
        for window in windows:
            own = {i: self.calls[i] for i in self._writers if self.calls[i].window == window}
            heads = max(call.heads for call in own.values())
            if len(kinds := {call._replace(layers=len(own), heads=heads) for call in own.values()}) > 1:
                raise unsupported("its layers of one window size differ in their keys")
            layers |= {i: (len(shapes), layer) for layer, i in enumerate(own)}
            shapes += kinds
        places = [Place(*layers[writer], writer != i) for i, writer in enumerate(self._writers)]
        return Pools(shapes, places, self.states)


class Written(Exception):
    """Ends a pass whose output nobody wants, once the last layer's keys and states are in the pools."""


class ForwardContext:
    """One forward pass's access to the pools. Layers are told apart by the order in which they call."""

    def __init__(
        self,
        backend: Backend,
        views: Sequence[View],
        states: StateView | None,
        pools: Pools,
        positions: Tensor,
        only_writes: bool,
    ) -> None:
        self._backend, self._views, self._places, self._only_writes = backend, views, pools.places, only_writes
        self.calls, self.positions = 0, positions
        self._state_view, self._states_left = states, list(reversed(states.states)) if states else []
        self._attend = []
        for view, shape in zip(views, pools.shapes, strict=True):
            reach = positions.flatten() % view.layout.window + 1 if shape.chunked and view.layout.window else None
            self._attend.append(backend.Attention(view.layout if reach is None else replace(view.layout, reach=reach)))

    @property
    def tokens(self) -> int:
        """With any padding."""
        return self.positions.numel()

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
        pool, layer, borrowed = self._places[self.calls]
        view, sparse = self._views[pool], {}
        self.calls += 1
        entries = view.entries[layer]
        if kv is not None and (not borrowed or view.kept or rotary):  # scratch memory has another layer's by now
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

    def convolve(self, x: Tensor, convolution: Convolution) -> Tensor:
        """Along the tokens' paths, with the next of the states. `x` and the result are [tokens, channels]."""
        assert self._state_view is not None
        result = self._backend.convolve(x, convolution, self._states_left.pop(), self._state_view.layout)
        self.end_if_written()
        return result

    def scan(self, inputs: ScanInputs, delta: bool) -> Tensor:
        """Likewise."""
        assert self._state_view is not None
        result = self._backend.scan(inputs, delta, self._states_left.pop(), self._state_view.layout)
        self.end_if_written()
        return result

    def end_if_written(self) -> None:
        if self._only_writes and not self._states_left and all(place.borrowed for place in self._places[self.calls :]):
            raise Written


def _paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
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
    q, k, v = map(_by_token, (query, key, value))
    shape = query.shape[0], query.shape[2], query.shape[1], value.shape[3]
    index, is_source = take_index(module), getattr(module, "attends_to_source", False)
    if isinstance(paged, Probe):
        if index is None and getattr(module, "indexer", None) is not None:
            raise unsupported(f"its attention is sparse, by an unknown indexer ({type(module.indexer).__name__})")
        served = {"indices"} if index else {"position_bias"} if hasattr(module, "attends_to_source") else set()
        if unknown := sorted({name for name, given in others.items() if given is not None} - _KNOWN - served):
            raise unsupported(f"{type(module).__name__} gives its attention the unknown argument {unknown[0]!r}")
        if is_source and attention_mask is not None and masks.rule_of(attention_mask) != masks.Rule(causal=False):
            raise unsupported(f"{type(module).__name__} masks a part of the encoder's output")
        rule = masks.Rule(causal=True) if is_source or index else _causal_rule(module, attention_mask)
        sizes = q.shape[1], k.shape[1], k.shape[2], 0 if index is None else index.keys.shape[1]
        paged.note(KVSpec(SOURCE if is_source else rule.window, 1, *sizes, rule.chunked), key, value)
        return q.new_zeros(shape), None
    if isinstance(paged, ForwardContext):
        q = tempered(module, q, paged.positions)
    if (size := v.shape[2]) < k.shape[2]:
        v = pad(v, (0, k.shape[2] - size))
    tokens = len(q)
    if isinstance(paged, ForwardContext) and tokens < paged.tokens:  # a patched layer is not shown the padding
        q, k, v = (pad(x, (0, 0, 0, 0, 0, paged.tokens - tokens)) for x in (q, k, v))
    kv: Any = None if is_source else (k, v)
    scale = q.shape[2] ** -0.5 if scaling is None else scaling
    attended = paged.attend(q, kv, scale, softcap=softcap, sinks=s_aux, index=index)
    return attended[:tokens, :, :size].view(shape), None


def _by_token(heads: Tensor) -> Tensor:
    """[tokens, heads, dim]. Triton's kernels, which take no part in a trial, count on the stride of the last."""
    heads = heads.transpose(1, 2).flatten(0, 1)
    return heads if heads.stride(2) == 1 else heads.contiguous()


def _causal_rule(module: Any, mask: Tensor | None) -> masks.Rule:
    """Some models have their window or their chunks in the mask alone."""
    if (rule := masks.rule_of(mask)) is None:
        name = type(module).__name__
        raise unsupported(f"{name} gives its attention a mask that is not plainly causal, sliding or chunked")
    if not rule.causal:
        raise unsupported("its attention is not causal")
    return rule


AttentionInterface.register(IMPLEMENTATION, _paged_attention)
AttentionInterface.register(PROBING, _paged_attention)
AttentionMaskInterface.register(PROBING, masks.marked_mask)
