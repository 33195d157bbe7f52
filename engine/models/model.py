"""The engine's own view of the caller's model: the same classes and weights, with paged attention or with none."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import psutil
import torch
from torch import Tensor

from decodelab.engine.kv.spec import SOURCE, KVSpec
from decodelab.engine.models import fingerprint, support
from decodelab.engine.models.attention import (
    IMPLEMENTATION,
    PROBING,
    ForwardContext,
    Probe,
    TrialContext,
    View,
    Written,
)
from decodelab.engine.models.deepseek_indexer import replace_indexers
from decodelab.engine.models.fusion import FusionContext, Projection, fuse
from decodelab.engine.models.hidden_states import decoder_layers, tapped
from decodelab.engine.models.patches import Code
from decodelab.engine.models.seq2seq import Seq2Seq
from decodelab.engine.models.shallow_copy import at_rest, in_place, refresh, shallow_copy
from decodelab.kernels import backend
from decodelab.kernels.backend import Backend
from decodelab.kernels.linear import Packed, packs

_PACKED_BYTES = 2**32  # a larger model is not held twice, even on a CPU


class Model:
    """What the engine knows of a model, and how to run it with no cache."""

    def __init__(self, model: Any, paged: bool) -> None:
        support.check_runnable(model)
        self.name: str = model.__class__.__name__
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.vocab = support.vocab_size(model.config)
        self.input_vocab: int = (
            model.config.get_text_config().vocab_size if model.config.is_encoder_decoder else self.vocab
        )
        self.context = support.context(model.config, paged)
        self.has_encoder: bool = model.config.is_encoder_decoder
        self.backend: Backend = backend.TORCH
        self.shapes: list[KVSpec] = []  # of its pools
        self.stock = False  # whether its structure tells all that its behaviour depends on
        self.slow_paths: list[str] = []  # what keeps any part of it out of graphs or fused layers
        self._model = model
        self._read_code()
        self._dynamic_rope = support.rope_settings(model.config.get_text_config()).get("rope_type") == "dynamic"

    @property
    def capturable(self) -> bool:
        """Whether its passes may run from CUDA graphs."""
        return self.backend.static and self.stock

    @property
    def hashable(self) -> bool:
        """Whether its keys depend only on its tokens and its fingerprint, so that requests may share them."""
        return self.stock

    def alone(self, source: Tensor, tokens: Tensor, hidden: Tensor | None = None) -> Tensor:
        """[vocab]: the logits after `tokens`, by a plain pass over all of them. `hidden` is as in `tapped`."""
        # A dynamic rotary embedding would keep the frequencies of the longest row that it has seen.
        module = shallow_copy(self._plain) if self._dynamic_rope else self._plain
        given = {"input_ids": source, "decoder_input_ids": tokens} if self.has_encoder else {"input_ids": tokens}
        last = {"logits_to_keep": 1} if module._supports_logits_to_keep() else {}
        inputs = {name: ids[None] for name, ids in given.items()}
        mask = torch.ones_like(inputs["input_ids"])
        with tapped(module, hidden):
            forward = _caller(module, self._code)
            return forward(**inputs, **last, attention_mask=mask, use_cache=False, return_dict=True).logits[0, -1]

    def empty_hidden(self, tokens: int) -> Tensor:
        shape = tokens, len(decoder_layers(self._plain)) + 1, self._plain.get_output_embeddings().weight.shape[1]
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def head(self, hidden: Tensor) -> Tensor:
        return _caller(self._plain.get_output_embeddings(), self._code)(hidden.to(self.dtype))

    def follows(self, model: Any) -> bool:
        """Whether this is still a true view of `model`."""
        return False

    def catch_up(self) -> bool:
        """Within a call, take up any patch that has been made or undone. Returns whether there was one."""
        if not self.stock:
            refresh(self._plain)
        if self._code.unchanged():
            return False
        self.stock = False  # the cache now holds the keys of two models
        self._read_code()
        return True

    def _read_code(self) -> None:
        with at_rest():
            self._code, self._plain = Code(self._model), shallow_copy(self._model)
        if self._code.cache_patches:
            raise ValueError(
                f"unsupported model: {self._code.cache_patches[0]} is patched, and the engine never uses that cache. "
                "Patch the layers that compute the keys and values instead"
            )


def _worth_packing(model: Any) -> bool:
    size = sum(weight.nbytes for weight in model.parameters())
    return size <= min(_PACKED_BYTES, psutil.virtual_memory().total / 4) and any(map(packs, model.parameters()))


def _caller(module: Any, code: Code) -> Any:
    """What runs the copy `module`."""
    return functools.partial(in_place, module) if code.patches else module


@functools.cache
def _warn_of_custom_code(name: str, what: str) -> None:
    logging.getLogger("decodelab").warning(
        "%s has %s, so it runs without fused layers, CUDA graphs or prefix reuse. Such code sees all requests' tokens "
        "packed in one row, and must treat every token alike.",
        name,
        what,
    )


class _RowModel:
    """A shallow copy of a model that takes one packed row of tokens."""

    def __init__(self, model: Any, code: Code, fusion: FusionContext | None, probing: bool = False) -> None:
        self.module = shallow_copy(model, PROBING if probing else IMPLEMENTATION, hooks=not probing)
        self._forward = _caller(self.module, code)
        encoder = shallow_copy(model.get_encoder(), hooks=not probing) if model.config.is_encoder_decoder else None
        replace_indexers(self.module)
        if fusion:
            tokens = torch.arange(4, device=model.device).clamp(max=support.vocab_size(model.config) - 1)
            given = {"input_ids": tokens[None], "logits_to_keep": 1, "use_cache": False, "paged": TrialContext()}
            fuse(self.module, fusion, torch.inference_mode()(lambda: encoder is None and self.module(**given)))
            if encoder is not None:
                fuse(encoder, fusion, lambda: None)
        self.head = self.module.get_output_embeddings()
        self.seq2seq = None if encoder is None else Seq2Seq(self.module, _caller(encoder, code))

    def __call__(
        self,
        tokens: Tensor,
        positions: Tensor,
        keep: Tensor | None,
        context: ForwardContext | Probe,
        hidden: Tensor | None,
    ) -> Tensor:
        if self.seq2seq is None:
            given = {"input_ids": tokens[None], "position_ids": positions[None]}
            given["logits_to_keep"] = 0 if keep is None else keep  # type: ignore[assignment]
        else:
            given = self.seq2seq.arguments(tokens, positions)
        with tapped(self.module, hidden):
            logits = self._forward(**given, use_cache=False, return_dict=True, paged=context).logits[0]
        return logits if keep is None or self.seq2seq is None else logits[keep]


class PagedModel(Model):
    def __init__(self, model: Any) -> None:
        support.check_paged(model.config)
        super().__init__(model, paged=True)
        self.shapes, self._places = self._probe(model)
        if not any(shape.index_dim for shape in self.shapes):
            self.backend = backend.choose(self.device)
        if custom := fingerprint.custom_code(model, self._code):
            _warn_of_custom_code(self.name, custom)
            self.slow_paths.append(custom)
        self.stock = not custom
        self.packed_weights: Packed | None = {} if self.stock and _worth_packing(model) else None
        fusion = FusionContext(self.backend, self.packed_weights) if self.stock else None
        self._row_model = _RowModel(model, self._code, fusion)
        self.seq2seq = self._row_model.seq2seq
        self._structure = fingerprint.structure(model, self._code) if self.stock else None
        self.fingerprint = fingerprint.Fingerprint(model, self.backend)

    def follows(self, model: Any) -> bool:
        return self.stock and self._code.unchanged() and self._structure == fingerprint.structure(model, self._code)

    def catch_up(self) -> bool:
        if changed := super().catch_up():
            if self._probe(self._model) != (self.shapes, self._places):
                raise ValueError(f"a patch in the middle of a call has changed what {self.name} keeps in its cache")
            self._row_model = _RowModel(self._model, self._code, None)
            self.seq2seq = self._row_model.seq2seq
        elif not self.stock:
            refresh(self._row_model.module)
        return changed

    def settings(self) -> dict[str, list[float]]:
        return fingerprint.settings(self._model, self._code)

    def tile_size(self, rows: int, prefill: bool) -> int:
        return min(self.backend.tile_size(rows, s.heads // s.kv_heads, s.dim, self.dtype, prefill) for s in self.shapes)

    def __call__(
        self,
        tokens: Tensor,
        positions: Tensor,
        views: Sequence[View],
        keep: Tensor | None,
        hidden: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Run `tokens` [tokens] as one packed row. Returns the logits [n, vocab] at `keep` [n], or all of them.

        All of them may be left in `out`, which saves a copy.
        """
        if self.seq2seq is not None and (bias := self.seq2seq.bias()) is not None:
            views = [views[0]._replace(layout=replace(views[0].layout, bias=bias)), *views[1:]]
        if isinstance(head := self._row_model.head, Projection):
            head.out = out
        only_writes = self.stock and keep is not None and not len(keep)
        context = ForwardContext(self.backend, views, self._places, only_writes)
        try:
            return self._row_model(tokens, positions, keep, context, hidden)
        except Written:
            return tokens.new_empty((0, self.vocab), dtype=self.dtype)

    def _probe(self, model: Any) -> tuple[list[KVSpec], list[tuple[int, int]]]:
        if self._code.attention_patches:
            raise support.unsupported(
                f"{self._code.attention_patches[0]} is not transformers' own, and paged attention would take its place"
            )
        probe, token = Probe(), torch.zeros(1, dtype=torch.int64, device=self.device)
        with torch.inference_mode(), torch.autocast(self.device.type, enabled=False):
            _RowModel(model, self._code, None, probing=True)(token, token, token[:0], probe, None)
        config = model.config.get_text_config()
        layers = getattr(config, "num_decoder_layers", None) or getattr(config, "decoder_layers", None)
        layers, served = layers or config.num_hidden_layers, sum(call.window != SOURCE for call in probe.calls)
        if served != layers:
            cause = fingerprint.custom_code(model, self._code) or "an unusual structure"
            raise support.unsupported(
                f"{self.name} has {cause}, and its {layers} layers called the paged attention {served} times"
            )
        return probe.pools()
