"""The copy of a model that runs paged passes: its attention replaced, its modules fused and its hooks attached."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from decodelab.engine.architectures.deepseek_indexer import replace_indexers
from decodelab.engine.architectures.positions import Positions
from decodelab.engine.architectures.recurrent import page_recurrent_layers
from decodelab.engine.fusion.projection import FusionContext, Projection
from decodelab.engine.fusion.replace import fuse
from decodelab.engine.fusion.trial import TrialContext
from decodelab.engine.models import support
from decodelab.engine.models.attention import IMPLEMENTATION, PROBING, ForwardContext, Pools, Probe, StateView, View
from decodelab.engine.models.hidden_states import decoder_layers, tapped
from decodelab.engine.models.hooks import CustomLayer, Hooks, by_token, detach, kinds
from decodelab.engine.models.seq2seq import Seq2Seq
from decodelab.engine.models.shallow_copy import caller, shallow_copy
from decodelab.kernels.backend import Backend


class Paging(NamedTuple):
    backend: Backend
    pools: Pools


class RowModel:
    """A shallow copy of a model whose attention is paged. Without `paging` and `hooks`, it only probes.

    With `fusion`, all the model's custom code must lie in the decoder's `custom_layers`.
    """

    def __init__(
        self,
        model: Any,
        callers_code: Sequence[object],
        paging: Paging | None = None,
        fusion: FusionContext | None = None,
        hooks: Hooks | None = None,
        custom_layers: Sequence[int] = (),
    ) -> None:
        self.module = shallow_copy(model, PROBING if paging is None else IMPLEMENTATION)
        self._paging, self._keeps = paging, self.module._supports_logits_to_keep()
        self._forward = self.module if fusion else caller(self.module, callers_code)
        encoder = shallow_copy(model.get_encoder()) if model.config.is_encoder_decoder else None
        replace_indexers(self.module)
        page_recurrent_layers(self.module)
        self._positions = Positions(self.module)
        # GPT-2 would look for pads among the tokens, which makes the host wait.
        self.module.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None
        self.unfused = [] if fusion else [self.module]  # the copies in which custom code runs
        for index in custom_layers:
            assert hooks is not None
            layers = decoder_layers(self.module)
            self.unfused.append(layer := layers[index])
            hooks.attach(layer, detach(layer), may_pad=False)
            layers[index] = CustomLayer(layer, caller(layer, callers_code), hooks)
        copies = [self.module] if encoder is None else [self.module, encoder]
        sites = [detach(copy) for copy in copies]
        self.left_slow: list[str] = []
        if fusion:
            hooked = {site.copy: kinds(site.state)[0] for own in sites for site in own}
            self.left_slow = fuse(self.module, fusion, hooked, lambda: encoder is None and self._trial(1, 4))
            if encoder is not None:
                fuse(encoder, fusion, hooked, lambda: None)
        # Whether its hooks can be shown the real part of a padded batch.
        self.may_pad = not any(sites) or bool(fusion and not encoder and by_token(self.module, sites[0], self._trial))
        for copy, own in zip(copies, sites, strict=True):
            if hooks:
                hooks.attach(copy, own, self.may_pad)
        self.head = self.module.get_output_embeddings()
        self.seq2seq = None if encoder is None else Seq2Seq(self.module, caller(encoder, callers_code))

    def __call__(
        self,
        tokens: Tensor,
        positions: Tensor,
        keep: Tensor | None,
        context: ForwardContext | Probe,
        hidden: Tensor | None,
        hidden_at: Tensor | None = None,
    ) -> Tensor:
        """`tokens` and `positions` are [batch, length]. Returns the logits [batch, n, vocab] at `keep` [n], or all."""
        given: dict[str, Any] = {"input_ids": tokens} if self.seq2seq is None else self.seq2seq.arguments(tokens)
        given |= self._positions.arguments(tokens, positions)
        if self._keeps:
            given["logits_to_keep"] = 0 if keep is None else keep
        with tapped(self.module, hidden, hidden_at):
            logits = self._forward(**given, use_cache=False, return_dict=True, paged=context).logits
        return logits if keep is None or self._keeps else logits[:, keep]

    def context(
        self,
        views: Sequence[View],
        states: StateView | None,
        positions: Tensor,
        out: Tensor | None = None,
        only_writes: bool = False,
    ) -> ForwardContext:
        """For a pass over tokens at `positions`, which may leave its logits in `out`."""
        assert self._paging is not None
        if self.seq2seq is not None and (bias := self.seq2seq.bias()) is not None:
            views = [views[0]._replace(layout=replace(views[0].layout, bias=bias)), *views[1:]]
        if isinstance(self.head, Projection):
            self.head.out = out if out is not None and out.shape[1] == self.head.outputs else None
        return ForwardContext(self._paging.backend, views, states, self._paging.pools, positions, only_writes)

    @torch.inference_mode()
    def _trial(self, batch: int, length: int) -> None:
        places = torch.arange(length, device=self.module.device).repeat(batch, 1)
        tokens = places.clamp(max=support.vocab_size(self.module.config) - 1)
        positions = places.clamp(max=support.context(self.module.config, paged=True).tokens - 1)
        self.module(
            input_ids=tokens, **self._positions.arguments(tokens, positions), use_cache=False, paged=TrialContext()
        )
