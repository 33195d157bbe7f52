"""What an encoder-decoder needs besides the attention function: an encoder that runs once, and T5's bias."""

from collections.abc import Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel
from transformers.modeling_outputs import BaseModelOutput

from decodelab.engine.architectures import whisper
from decodelab.engine.base.staging import upload
from decodelab.engine.fusion.projection import Projection
from decodelab.engine.fusion.trial import agree
from decodelab.engine.models.attention import ForwardContext
from decodelab.engine.models.hidden_states import decoder_layers
from decodelab.engine.models.hooks import has_hooks
from decodelab.engine.models.support import unsupported
from decodelab.kernels.attention import SDPA_BACKENDS
from decodelab.kernels.norm import RMSNorm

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
            _fuse_t5_blocks(decoder, self._nothing)

    def left_slow(self) -> list[str]:
        """A phrase for the decoder's layers, unless they are fused. Their linear layers are, in any case."""
        kinds = {type(layer) for layer in self._layers} - {_Block}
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


def _fuse_t5_blocks(decoder: Any, source: Tensor) -> None:
    """Replace each block with only fused linear layers and no hooks, if the replacement reproduces a trial of it.

    `source` stands in for the encoder's output. In float16, HF clamps the sums and keeps some weights in float32.
    """
    trial = SimpleNamespace(attend=lambda q, kv, scale, **_: q * scale + (0 if kv is None else kv[0] - 2 * kv[1]))
    states = torch.arange(2 * source.numel(), device=source.device).sin().to(source.dtype).view(1, 2, -1)
    for index, block in enumerate(decoder.block):
        plain = not any(isinstance(part, nn.Linear) or has_hooks(part) for part in block.modules())
        dtypes = {part.weight.dtype for part in block.modules() if hasattr(part, "weight")}
        if plain and dtypes - {torch.uint8, torch.int8} in ({torch.float32}, {torch.bfloat16}):
            with torch.inference_mode():
                theirs = block(states, encoder_hidden_states=source, paged=trial)[0]
                if agree((ours := _Block(block))(states.clone(), paged=trial)[0], theirs, source.dtype):
                    decoder.block[index] = ours


class _Block(nn.Module):
    """A leaner block for T5's decoder. On a CPU, much of a step through HF's own goes to Python and temporaries.

    The position bias is in the layout, and the source's keys are in their pool.
    """

    def __init__(self, block: Any) -> None:
        super().__init__()
        own, cross, mlp = block.layer[0].SelfAttention, block.layer[1].EncDecAttention, block.layer[2].DenseReluDense
        self._own: list[Projection] = [own.q, own.k, own.v, own.o]
        self._cross: list[Projection] = [cross.q, cross.o]
        self._mlp: list[Projection] = [mlp.wi, mlp.wo] if hasattr(mlp, "wi") else [mlp.wi_0, mlp.wi_1, mlp.wo]
        self._activation = torch.relu_ if type(mlp.act) is nn.ReLU else mlp.act.forward
        norms = [RMSNorm(part.layer_norm.weight.detach(), part.layer_norm.variance_epsilon) for part in block.layer]
        self._norms = [partial(own.q.fusion.backend.rms_norm, norm=norm) for norm in norms]
        self._heads = own.n_heads, own.key_value_proj_dim

    def forward(self, hidden_states: Tensor, *_: Any, paged: ForwardContext, **__: Any) -> tuple[Tensor, None, None]:
        """`hidden_states` [batch, length, hidden] is added to in place."""
        residual = hidden_states.view(-1, hidden_states.shape[2])
        x = self._norms[0](residual)
        q, k, v = (layer.project(x).view(-1, *self._heads) for layer in self._own[:3])
        self._own[3].project(paged.attend(q, (k, v), 1.0).flatten(1), out=residual, add=True)

        q = self._cross[0].project(self._norms[1](residual)).view(-1, *self._heads)
        self._cross[1].project(paged.attend(q, None, 1.0).flatten(1), out=residual, add=True)

        x, (first, *gated, last) = self._norms[2](residual), self._mlp
        inner = self._activation(first.project(x))
        last.project(inner.mul_(gated[0].project(x)) if gated else inner, out=residual, add=True)
        return hidden_states, None, None
