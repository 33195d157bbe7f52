"""What an encoder-decoder needs besides the attention function: an encoder that runs once, and T5's bias."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel
from transformers.modeling_outputs import BaseModelOutput

from decodelab.engine.architectures import whisper
from decodelab.engine.base.staging import upload
from decodelab.engine.fusion.t5 import FusedT5Block, fuse_t5_blocks
from decodelab.engine.models.hidden_states import decoder_layers
from decodelab.engine.models.hooks import has_hooks
from decodelab.engine.models.support import unsupported
from decodelab.kernels.attention import SDPA_BACKENDS

_PADDING = 1.25  # a batch of sources is at most this much larger than they are


def source_arguments(source: Tensor) -> dict[str, Any]:
    """For a model's forward method. `source` is token ids [batch, length], or the encoder's output for a batch."""
    if source.is_floating_point():
        return {"encoder_outputs": BaseModelOutput(source)}
    return {"input_ids": source}


def trial_source(model: Any, ids: Tensor) -> Tensor:
    """`ids` or, if the model's encoder takes none, an output of that encoder which depends on them."""
    if not whisper.hears(model.config):
        return ids
    return ((1 + ids[..., None]) * torch.arange(model.config.hidden_size, device=ids.device)).sin().to(model.dtype)


class _Constant(nn.Module):
    """Stands in for the projection of a cross-attention's keys or values, which are in the pool."""

    def __init__(self, like: Tensor, size: int) -> None:
        super().__init__()
        self._zeros = like.new_zeros(1, 1, size)

    def forward(self, source: Tensor) -> Tensor:
        return self._zeros.expand(len(source), -1, -1)


class Seq2Seq:
    """Makes the copy `module` fit for packed decoding, and takes its cross-attention's projections out."""

    def __init__(self, module: Any, encoder: nn.Module) -> None:
        self._encoder, self._projections = encoder, []
        # An encoder with an attention of its own may work in blocks, which padding would move.
        self._padding = _PADDING if module._supports_sdpa else 1.0
        self._bias: tuple[nn.Module, Tensor] | None = None
        decoder = module.get_decoder()
        self._layers = decoder_layers(module)
        self._nothing = next(decoder.parameters()).new_zeros(1, 1, decoder.config.hidden_size)
        if sum(getattr(layer, "has_relative_attention_bias", False) for layer in decoder.modules()) > 1:
            raise unsupported("each of its layers has a position bias of its own")
        for layer in list(decoder.modules()):
            if hasattr(layer, "is_causal"):
                layer.attends_to_source = not layer.is_causal
            if getattr(layer, "attends_to_source", False):
                names = ("k", "v") if hasattr(layer, "k") else ("k_proj", "v_proj")
                self._projections.append([getattr(layer, name) for name in names])
                for name in names:
                    setattr(layer, name, _Constant(self._nothing, getattr(layer, name).out_features))
            if getattr(layer, "has_relative_attention_bias", False):
                most = layer.relative_attention_max_distance
                distance = torch.arange(most + 1, device=self._nothing.device)
                buckets = layer._relative_position_bucket(-distance, False, layer.relative_attention_num_buckets, most)
                self._bias = layer.relative_attention_bias, buckets
                layer.compute_bias = lambda *_, nothing=self._nothing, **__: nothing
        if module.config.model_type in ("t5", "mt5"):
            fuse_t5_blocks(decoder, self._nothing, has_hooks)

    def left_slow(self) -> list[str]:
        """A phrase for the decoder's layers, unless they are fused. Their linear layers are, in any case."""
        kinds = {type(layer) for layer in self._layers} - {FusedT5Block}
        return sorted(f"{kind.__name__}: not fused, since it attends to an encoder" for kind in kinds)

    def arguments(self, tokens: Tensor) -> dict[str, Any]:
        """For the model's forward method. `tokens` is [batch, length]."""
        return {"decoder_input_ids": tokens, **source_arguments(self._nothing.expand(len(tokens), -1, -1))}

    def bias(self) -> Tensor | None:
        """T5's, as `Layout.bias`."""
        return None if self._bias is None else self._bias[0](self._bias[1]).T.contiguous()

    def encode(self, sources: Sequence[np.ndarray], slots: Sequence[np.ndarray], entries: Tensor, budget: int) -> None:
        """Write each source's keys and values to its `slots` in `entries` [layers, 2, slots, heads, dim].

        With a `budget` of 0, each source is encoded alone.
        """
        for batch in _batches([len(source) for source in sources], budget, self._padding):
            lengths = np.array([len(sources[i]) for i in batch])
            mask = np.arange(lengths.max()) < lengths[:, None]
            ids, slot = np.zeros((2, *mask.shape), np.int64)
            ids[mask], slot[mask] = (np.concatenate([each[i] for i in batch]) for each in (sources, slots))
            self.encode_padded(ids, mask, slot, entries)

    def encode_padded(self, ids: np.ndarray, mask: np.ndarray, slot: np.ndarray, entries: Tensor) -> None:
        """One pass over `ids` [batch, length]. If `slot` has several entries for each, its states are repeated."""
        plan = upload({"ids": ids, "mask": mask, "slot": slot.ravel()}, entries.device)
        with sdpa_kernel(SDPA_BACKENDS):
            states = self._encoder(input_ids=plan["ids"], attention_mask=None if mask.all() else plan["mask"])[0]
        if slot.size > ids.size:
            states = states.repeat_interleave(slot.size // ids.size, 0)
        self._write(states, plan["slot"], entries)

    def store(self, states: Tensor, slots: np.ndarray, entries: Tensor) -> None:
        """As `encode`, for one source whose encoder has given `states` [length, hidden]."""
        self._write(states[None].to(entries), upload({"slot": slots}, entries.device)["slot"], entries)

    def _write(self, states: Tensor, slot: Tensor, entries: Tensor) -> None:
        for layer, projections in zip(entries, self._projections, strict=True):
            for half, project in zip(layer, projections, strict=True):
                half.index_copy_(0, slot, project(states).view(-1, *half.shape[1:]))


def _batches(lengths: Sequence[int], budget: int, padding: float) -> Iterator[list[int]]:
    """Sources of similar length, at most `budget` tokens at once unless one alone is longer."""
    batch: list[int] = []
    for i in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        if batch and (lengths[batch[0]] > padding * lengths[i] or lengths[batch[0]] * (len(batch) + 1) > budget):
            yield batch
            batch = []
        batch.append(i)
    yield batch
