"""Giving true positions to the modules that would count them along a pass, in which many requests lie packed."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn


def takes(module: nn.Module, argument: str) -> bool:
    return argument in inspect.signature(type(module).forward).parameters


class Positions:
    """Adapts the copy `module` of a model."""

    def __init__(self, module: Any) -> None:
        self._name = "decoder_position_ids" if module.config.is_encoder_decoder else "position_ids"
        self._embedding: _Embedding | None = None
        decoder = module.get_decoder()
        own = decoder._modules.get("embed_positions")
        if own is not None and not takes(decoder, "position_ids"):
            decoder.embed_positions = self._embedding = _Embedding(own)
        self._is_argument = self._embedding is None and (takes(module, self._name) or self._name == "position_ids")
        for layer in decoder.modules():
            if getattr(layer, "attn_temperature_tuning", False) and not layer.use_rope:
                layer.attn_temperature_tuning, layer.tempered_by_position = False, True

    def arguments(self, tokens: Tensor, positions: Tensor) -> dict[str, Tensor]:
        """For the model's forward method. Both are [batch, length]."""
        if self._embedding is not None:
            self._embedding.current = tokens, positions
        return {self._name: positions} if self._is_argument else {}


def tempered(attention: Any, query: Tensor, positions: Tensor) -> Tensor:
    """Llama 4 scales the `query` [tokens, heads, dim] of its layers without rotary embeddings by `positions`."""
    if not getattr(attention, "tempered_by_position", False):
        return query
    steps = (positions.flatten()[: len(query), None, None].float() + 1) / attention.floor_scale
    return (query * (steps.floor().log1p() * attention.attn_scale + 1)).to(query.dtype)


class _Embedding(nn.Module):
    """Stands in for the position embedding of a decoder that takes no positions, as in BART."""

    def __init__(self, embedding: Any) -> None:
        super().__init__()
        self.embedding, self.current = embedding, (torch.zeros(0), torch.zeros(0))
        self._takes_positions = takes(embedding, "position_ids")

    def forward(self, first: Any, *_: Any, **__: Any) -> Tensor:
        own, (tokens, positions) = self.embedding, self.current
        if self._takes_positions:
            return own(first, position_ids=positions.flatten()).view(*positions.shape, -1)
        # M2M100 counts on from its pad token's id, and gives that token itself no position.
        return own.weights[own.padding_idx + (positions + 1) * (tokens != own.padding_idx)]
