"""What one token costs in a model: the weights that multiply it, and its attention over the context."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from torch import nn

from decodelab.engine.results.compute import Compute

Positions = np.ndarray | range  # consecutive ones are priced without numpy, which a short span would notice

_PER_SOURCE_TOKEN = re.compile(r"(^|\.)encoder\.|(EncDecAttention\.[kv]|encoder_attn\.[kv]_proj)\b")
_FOR_IMAGES = re.compile(r"vision_tower|vision_model|multi_modal_projector|\b(connector|visual)\b")


@dataclass(frozen=True, kw_only=True)
class ModelSize:
    """In FLOPs, of which a multiplication by a weight takes two. Embeddings, norms and softmaxes are free."""

    body: int  # for a token
    head: int  # for a row
    attention: Mapping[int | None, int]  # for a token and one that it sees, in all the layers that have this window
    encoder: int = 0  # for a token of the source
    encoder_attention: int = 0  # for a pair of those
    cross_attention: int = 0  # for one of those and a token of the decoder

    @classmethod
    def of(cls, model: Any) -> Self:
        """`model` is a language model or a classifier."""
        flops, config = Counter[str](), model.config
        for part, weights in _weights(model):
            flops[part] += round(2 * weights)
        if not config.is_encoder_decoder:
            attention = _attention(config.get_text_config())
            return cls(body=flops["body"] + flops["encoder"], head=flops["head"], attention=attention)
        width = config.num_heads * config.d_kv if hasattr(config, "d_kv") else _first(config, "hidden_size")
        decoder = 4 * width * _first(config, "num_decoder_layers", "decoder_layers", "num_hidden_layers")
        return cls(
            body=flops["body"],
            head=flops["head"],
            attention={None: decoder},
            encoder=flops["encoder"],
            encoder_attention=4 * width * _first(config, "encoder_layers", "num_hidden_layers"),
            cross_attention=decoder,
        )

    def causal(self, positions: Positions, rows: int, source: int = 0, offset: int = 0) -> Compute:
        """Tokens at these `positions` after `offset`, of which so many are `rows`. They also see `source` tokens."""
        flops = len(positions) * (self.body + source * self.cross_attention) + rows * self.head
        for window, each in self.attention.items():
            flops += each * _seen(positions, offset, window)
        return Compute(rows, len(positions), flops)

    def encoded(self, source: int) -> Compute:
        """An encoder-decoder's source of so many tokens."""
        return Compute(0, source, source * self.encoder + source**2 * self.encoder_attention)

    def bidirectional(self, tokens: int) -> Compute:
        """One row from a text all of whose tokens see each other. A window reaches to both sides."""
        if self.encoder:  # such a classifier gives the text to both its halves
            return self.encoded(tokens) + self.causal(range(tokens), 1, tokens)
        flops = tokens * self.body + self.head
        for window, each in self.attention.items():
            flops += each * (tokens + 2 * int(np.minimum(np.arange(tokens), window or tokens).sum()))
        return Compute(1, tokens, flops)


def _seen(positions: Positions, offset: int, window: int | None) -> int:
    """How many keys these tokens attend to in all, with their own."""
    if isinstance(positions, range):
        return _seen_by_first(offset + positions.stop, window) - _seen_by_first(offset + positions.start, window)
    keys = positions + (offset + 1)
    return int((keys if window is None else np.minimum(keys, window)).sum())


def _seen_by_first(tokens: int, window: int | None) -> int:
    growing = tokens if window is None else min(tokens, window)
    return growing * (growing + 1) // 2 + (tokens - growing) * growing


def _weights(model: Any) -> Iterator[tuple[str, float]]:
    """For each module: the part of the model that it is in, and how many of its weights multiply a token."""
    lm_head, body = model.get_output_embeddings(), set(model.base_model.modules())
    active = _first(model.config.get_text_config(), "num_experts_per_tok", "moe_topk")
    shares: dict[nn.Module, float] = {}
    for path, module in model.named_modules():
        if path.endswith(".experts") and active:  # a list, or matrices that are each [experts, ...]
            count = len(module if isinstance(module, nn.ModuleList) else next(module.parameters()))
            shares |= dict.fromkeys(module.modules(), active / count)
        if isinstance(module, nn.Embedding) or _FOR_IMAGES.search(path):
            continue
        if isinstance(module, nn.Linear):  # its weight may be packed
            count = module.in_features * module.out_features
        else:
            named = module.named_parameters(recurse=False)
            count = sum(weight.numel() for name, weight in named if weight.dim() > 1 and "bias" not in name)
        in_head = module is lm_head or module not in body or ".pooler" in path
        part = "head" if in_head else "encoder" if _PER_SOURCE_TOKEN.search(path) else "body"
        yield part, count * shares.get(module, 1)


def _attention(config: Any) -> dict[int | None, int]:
    """As in `ModelSize`. The layers have the windows that transformers' own cache gives them."""
    found = Counter[int | None]()
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * _first(config, "num_hidden_layers")
    for index, kind in enumerate(kinds):
        layer = config.per_layer_config[index] if getattr(config, "is_heterogeneous", False) else config
        if not (heads := _first(layer, "num_attention_heads")):
            continue
        dim = _first(layer, "qk_head_dim", "head_dim") or layer.hidden_size // heads
        each = 2 * heads * (dim + (_first(layer, "v_head_dim") or dim))
        window = _first(layer, "sliding_window", "attention_chunk_size") or None
        if selected := _first(layer, "index_topk"):  # an indexer scores all the keys, and selects so many
            found[None] += 2 * _first(layer, "index_n_heads") * _first(layer, "index_head_dim")
            found[selected] += each
        elif kind in ("sliding_attention", "chunked_attention"):
            found[window] += each
        elif kind in ("full_attention", "attention", "hybrid"):  # a recurrent layer reads no context
            found[None] += each
    return found


def _first(config: Any, *names: str) -> int:
    """The first of these settings that is a positive number; else 0."""
    return next((value for name in names if isinstance(value := getattr(config, name, 0), int) and value > 0), 0)
