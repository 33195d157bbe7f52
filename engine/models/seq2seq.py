"""What T5, BART and Marian need besides the attention function: an encoder that runs once, and true positions."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from decodelab.engine.base.staging import upload
from decodelab.engine.models.t5 import fuse_blocks
from decodelab.kernels.attention import SDPA_BACKENDS

_PADDING = 1.25  # a batch of sources is at most this much larger than they are


class _Constant(nn.Module):
    """Stands in for the projection of a cross-attention's keys or values, which are in the pool."""

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self._zeros = like.new_zeros(1, 1, len(like))

    def forward(self, _: Tensor) -> Tensor:
        return self._zeros


class _Positions(nn.Module):
    """BART and Marian would count positions along the packed row."""

    def __init__(self, embedding: nn.Module) -> None:
        super().__init__()
        self.embedding, self.current = embedding, torch.zeros(0)

    def forward(self, tokens: Any, *_: Any, **__: Any) -> Tensor:
        return self.embedding(tokens, position_ids=self.current)


class Seq2Seq:
    """Makes the copy `module` fit for packed decoding, and takes its cross-attention's projections out."""

    def __init__(self, module: Any, encoder: nn.Module) -> None:
        self._encoder, self._projections = encoder, []
        self._positions: _Positions | None = None
        self._bias: tuple[nn.Module, Tensor] | None = None
        decoder = module.get_decoder()
        self._nothing = next(decoder.parameters()).new_zeros(1, 1, module.config.d_model)
        for layer in list(decoder.modules()):
            if getattr(layer, "is_causal", None) is False:
                names = ("k", "v") if hasattr(layer, "k") else ("k_proj", "v_proj")
                self._projections.append([getattr(layer, name) for name in names])
                for name in names:
                    setattr(layer, name, _Constant(getattr(layer, name).weight))
            if getattr(layer, "has_relative_attention_bias", False):
                most = layer.relative_attention_max_distance
                distance = torch.arange(most + 1, device=self._nothing.device)
                buckets = layer._relative_position_bucket(-distance, False, layer.relative_attention_num_buckets, most)
                self._bias = layer.relative_attention_bias, buckets
                layer.compute_bias = lambda *_, nothing=self._nothing, **__: nothing
        if hasattr(decoder, "embed_positions"):
            decoder.embed_positions = self._positions = _Positions(decoder.embed_positions)
        if module.config.model_type == "t5":
            fuse_blocks(decoder, self._nothing)

    def arguments(self, tokens: Tensor, positions: Tensor) -> dict[str, Any]:
        """For the model's forward method."""
        if self._positions is not None:
            self._positions.current = positions
        return {"decoder_input_ids": tokens[None], "encoder_outputs": (self._nothing,)}

    def bias(self) -> Tensor | None:
        """T5's, as `Layout.bias`."""
        return None if self._bias is None else self._bias[0](self._bias[1]).T.contiguous()

    def encode(self, sources: Sequence[np.ndarray], slots: Sequence[np.ndarray], entries: Tensor, budget: int) -> None:
        """Write each source's keys and values to its `slots` in `entries` [layers, 2, slots, heads, dim]."""
        for batch in _batches([len(source) for source in sources], budget):
            lengths = np.array([len(sources[i]) for i in batch])
            mask = np.arange(lengths.max()) < lengths[:, None]
            ids = np.zeros(mask.shape, np.int64)
            ids[mask] = np.concatenate([sources[i] for i in batch])
            slot = np.concatenate([slots[i] for i in batch])
            plan = upload({"ids": ids, "mask": mask, "real": np.flatnonzero(mask), "slot": slot}, entries.device)
            with sdpa_kernel(SDPA_BACKENDS):
                padding = None if mask.all() else plan["mask"]
                states = self._encoder(input_ids=plan["ids"], attention_mask=padding)[0].flatten(0, 1)[plan["real"]]
            for layer, projections in zip(entries, self._projections, strict=True):
                for half, project in zip(layer, projections, strict=True):
                    half.index_copy_(0, plan["slot"], project(states).view(-1, *half.shape[1:]))


def _batches(lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Sources of similar length, at most `budget` tokens at once unless one alone is longer."""
    batch: list[int] = []
    for i in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        if batch and (lengths[batch[0]] > _PADDING * lengths[i] or lengths[batch[0]] * (len(batch) + 1) > budget):
            yield batch
            batch = []
        batch.append(i)
    yield batch
