"""Reading a model's input embeddings, and feeding chosen tokens of a pass other vectors in their place.

Both mean what the model's embedding module returns, which is what HF takes as `inputs_embeds`. That includes Gemma's
scale, and is not the weight that a tied head shares. The model still gets every token's id, so the other tokens of a
pass are computed as ever.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from decodelab.engine.base.graphs import between_graphs
from decodelab.engine.fusion.trial import agree
from decodelab.engine.models.hooks import detach
from decodelab.engine.models.model import Model
from decodelab.engine.models.shallow_copy import shallow_copy

_TRIAL_TOKENS = 4


class Fed(NamedTuple):
    """The vectors that some tokens get in place of their embeddings."""

    vectors: Tensor  # [lines, size]
    line: Tensor  # for each token; 0 leaves it its own embedding


class InputEmbeddings:
    """Those of a model's decoder."""

    def __init__(self, model: Model) -> None:
        self._model = model

    @cached_property
    def size(self) -> int:
        """Of one embedding. It comes from a trial, which refuses a model that reads a token's id anywhere else."""
        model, module = self._model, shallow_copy(self._model.plain)
        detach(module)  # the caller's hooks must not see a trial
        places = torch.arange(_TRIAL_TOKENS, device=model.device)[None]
        ids = places % model.vocab
        vectors = model.caller(_embedding_module(module))(ids)[0]

        def logits(tokens: Tensor) -> Tensor:
            given = {"input_ids": ids[:, :1], "decoder_input_ids": tokens} if model.has_encoder else {}
            found = model.caller(module)(**given or {"input_ids": tokens}, use_cache=False, return_dict=True)
            return found.logits.nan_to_num(0, 0, 0)

        expected = logits(ids)
        with _feeding(module, Fed(torch.cat([vectors[:1], vectors]), 1 + places)):
            if not agree(logits((ids + 1) % model.vocab), expected, model.dtype):
                raise ValueError(
                    f"{model.name} cannot be fed embeddings: it reads a token's id beside its input embedding, as a "
                    "model with per-layer embeddings does"
                )
        return vectors.shape[1]

    def of(self, tokens: Tensor) -> Tensor:
        """[..., size] for `tokens` [...], which are clamped, since a device assert would end the process."""
        model = self._model
        embed = model.caller(_embedding_module(model.plain))
        found = tokens.new_empty((*tokens.shape, self.size), dtype=torch.float32)

        def run(tokens: Tensor, found: Tensor) -> bool:
            found.copy_(embed(tokens.clamp(0, model.vocab - 1).reshape(-1, 1)).view_as(found))
            return True

        if model.sees_shapes:  # a graph must not hold the caller's code
            between_graphs(run, tokens, found)
        else:
            run(tokens, found)
        return found

    def feeding(self, fed: Fed | None) -> AbstractContextManager[object]:
        """Within this, a pass of the model gets `fed`, whose `line` has the pass's tokens in their order."""
        return nullcontext() if fed is None else _feeding(self._model.module, fed)


def _embedding_module(module: Any) -> nn.Module:
    return (module.get_decoder() if module.config.is_encoder_decoder else module).get_input_embeddings()


def _feeding(module: Any, fed: Fed) -> AbstractContextManager[object]:
    """It acts after any hooks of the caller's, as `inputs_embeds` would."""

    def replace(_: nn.Module, __: tuple, own: Tensor) -> Tensor:
        if own.shape[:-1].numel() != fed.line.numel():
            raise ValueError(f"{type(module).__name__} cannot be fed embeddings: it embeds more than its input tokens")
        line = fed.line.reshape(own.shape[:-1])
        return torch.where(line[..., None] > 0, fed.vectors[line].to(own.dtype), own)

    return _embedding_module(module).register_forward_hook(replace)
