"""transformers' own cache for a batch of rows, and making a new batch from the rows of earlier ones."""

import copy
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache, EncoderDecoderCache, cache_utils

# By name, since older releases lack some. Each keeps its rows' own data in `_BY_TOKEN` and `_BY_ROW`, and nowhere else.
_STACKABLE = ("DynamicLayer", "LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer", "DummyLayer")
_BY_TOKEN = ("keys", "values")  # [rows, heads, tokens, dim]
_BY_ROW = ("conv_states", "recurrent_states")  # [rows, ...], or a dictionary of such
_COUNT = "cumulative_length_linear"
_WITHOUT_WINDOW = {
    "DynamicSlidingWindowLayer": "DynamicLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer": "LinearAttentionAndFullAttentionLayer",
}


@dataclass(eq=False)
class Cohort:
    """The rows of one pass, as that pass has left them. Shorter rows are padded on the left. It never changes."""

    cache: Any
    lengths: list[int]
    encoded: Tensor | None = None  # [rows, source, hidden]: the encoder's output


class State(NamedTuple):
    """All that is known after a sequence's last token."""

    cohort: Cohort
    row: int
    logits: Tensor  # [vocab]
    hidden: Tensor | None  # [layers + 1, hidden]

    @property
    def length(self) -> int:
        return self.cohort.lengths[self.row]


def empty_cache(model: Any) -> Any:
    """None if the model makes its own. No layer has a window, so that the mask alone decides, as in a whole pass."""
    if not model._supports_default_dynamic_cache():
        return None
    config = model.config.get_text_config(decoder=True)
    cache = DynamicCache(config=config)
    for index, layer in enumerate(cache.layers):
        if name := _WITHOUT_WINDOW.get(type(layer).__name__):
            settings = {"number_of_states": layer.number_of_states} if hasattr(layer, "number_of_states") else {}
            cache.layers[index] = getattr(cache_utils, name)(**settings)
    return EncoderDecoderCache(cache, DynamicCache(config=config)) if model.config.is_encoder_decoder else cache


def is_stackable(cache: Any) -> bool:
    """Whether it is known where each row's data lies."""
    if type(cache) is EncoderDecoderCache:
        return is_stackable(cache.self_attention_cache) and is_stackable(cache.cross_attention_cache)
    known = [getattr(cache_utils, name, None) for name in _STACKABLE]
    return type(cache) is DynamicCache and all(type(layer) in known for layer in cache.layers)


def is_only_recurrent(cache: Any) -> bool:
    """Whether it has no keys, and so no padding."""
    return {type(layer).__name__ for layer in getattr(cache, "layers", ())} == {"LinearAttentionLayer"}


def bytes_in(value: Any) -> int:
    """Of all the tensors that it holds."""
    if isinstance(value, Tensor):
        return value.nbytes
    parts = vars(value) if hasattr(value, "__dict__") and not isinstance(value, type | dict) else value
    parts = list(parts.values()) if isinstance(parts, dict) else parts
    return sum(map(bytes_in, parts)) if isinstance(parts, list | tuple) else 0


def gathered(states: Sequence[State]) -> Cohort:
    """A cohort with a row for each of `states`, which a pass may write to. Several must be stackable."""
    first, lengths = states[0].cohort, [state.length for state in states]
    if not is_stackable(first.cache):
        assert len(states) == len(first.lengths) == 1
        return Cohort(copy.deepcopy(first.cache), lengths, first.encoded)
    picks, cohorts = [], []
    for cohort, own in itertools.groupby(states, lambda state: state.cohort):
        rows = [state.row for state in own]
        whole = rows == list(range(len(cohort.lengths)))
        index = None if whole else torch.tensor(rows, device=states[0].logits.device)
        picks.append(_Pick(index, shift=max(lengths) - max(cohort.lengths)))
        cohorts.append(cohort)
    encoded = None if first.encoded is None else _rows([cohort.encoded for cohort in cohorts], picks)
    return Cohort(_cache([cohort.cache for cohort in cohorts], picks), lengths, encoded)


class _Pick(NamedTuple):
    """What to take of one cohort."""

    rows: Tensor | None  # None for all, in their order
    shift: int  # the tokens of padding to add on the left, or to drop if negative


def _cache(caches: Sequence[Any], picks: Sequence[_Pick]) -> Any:
    result = copy.copy(caches[0])
    if type(result) is EncoderDecoderCache:
        unshifted = [pick._replace(shift=0) for pick in picks]
        result.self_attention_cache = _cache([cache.self_attention_cache for cache in caches], picks)
        result.cross_attention_cache = _cache([cache.cross_attention_cache for cache in caches], unshifted)
        result.is_updated = dict(result.is_updated)
    else:
        result.layers = [_layer(layers, picks) for layers in zip(*(cache.layers for cache in caches), strict=True)]
    return result


def _layer(layers: Sequence[Any], picks: Sequence[_Pick]) -> Any:
    """A pass replaces a layer's keys and values, so those may be shared. It overwrites its recurrent states."""
    result = copy.copy(layers[0])
    for name, first in vars(layers[0]).items():
        each = [getattr(layer, name) for layer in layers]
        value: Any
        if name in _BY_TOKEN and first is not None and first.numel():
            value = _rows(each, picks, shifted=True)
        elif name in _BY_ROW:
            value = _states(each, picks)
        elif name == _COUNT:
            value = first + picks[0].shift
        else:
            value = copy.copy(first) if isinstance(first, dict | list) else first
        setattr(result, name, value)
    return result


def _states(each: Sequence[Any], picks: Sequence[_Pick]) -> Any:
    if isinstance(each[0], dict):
        return {key: _states([own[key] for own in each], picks) for key in each[0]}
    if each[0] is None:
        return None
    found = _rows(each, picks)
    return found.clone() if found is each[0] else found


def _rows(tensors: Sequence[Any], picks: Sequence[_Pick], shifted: bool = False) -> Tensor:
    parts = []
    for tensor, (rows, shift) in zip(tensors, picks, strict=True):
        part = tensor if rows is None else tensor.index_select(0, rows)
        parts.append(pad(part, (0, 0, shift, 0)) if shifted and shift else part)
    return torch.cat(parts) if len(parts) > 1 else parts[0]
