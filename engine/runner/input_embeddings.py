"""Reading a model's input embeddings, and feeding chosen tokens of a pass other vectors in their place.

Both mean what the model's embedding module returns, which is what HF takes as `inputs_embeds`. That includes Gemma's
scale, and is not the weight that a tied head shares. The model still gets every token's id, so the other tokens of a
pass are computed as ever.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from decodelab.engine.base.errors import BadPrompt
from decodelab.engine.base.graphs import between_graphs
from decodelab.engine.base.staging import upload
from decodelab.engine.fusion.trial import agree
from decodelab.engine.inputs.media import Features
from decodelab.engine.models.hidden_states import embedding_module
from decodelab.engine.models.hooks import copy_without_hooks
from decodelab.engine.models.model import Model
from decodelab.engine.models.seq2seq import source_arguments, trial_source

_TRIAL_TOKENS = 4


class Fed(NamedTuple):
    """The vectors that some tokens get in place of their embeddings."""

    vectors: Tensor  # [lines, size]
    line: Tensor  # for each token; 0 leaves it its own embedding


def fed_at(prompts: Sequence[tuple[Features | None, np.ndarray]], device: torch.device) -> Fed | None:
    """For a pass over these places of each prompt, in order. None if they have no vectors."""
    if not any(features for features, _ in prompts):
        return None
    vectors, chosen = [], []
    for features, places in prompts:
        chosen.append(np.isin(places, features.places if features else ()))
        if features and chosen[-1].any():
            vectors.append(features.vectors[torch.from_numpy(features.places.searchsorted(places[chosen[-1]]))])
    if not vectors:
        return None
    fed = np.concatenate(chosen)
    return Fed(torch.cat([vectors[0][:1], *vectors]).to(device), upload({"line": fed.cumsum() * fed}, device)["line"])


class InputEmbeddings:
    """Those of a model's decoder."""

    def __init__(self, model: Model) -> None:
        self._model = model

    @cached_property
    def size(self) -> int:
        """Of one embedding. It comes from a trial, which refuses a model that reads a token's id anywhere else."""
        model, module = self._model, copy_without_hooks(self._model.plain)
        places = torch.arange(_TRIAL_TOKENS, device=model.device)[None]
        ids = places % model.vocab
        vectors = model.caller(embedding_module(module))(ids)[0]

        def logits(tokens: Tensor) -> Tensor:
            given = {}
            if model.has_encoder:
                given = source_arguments(trial_source(module, ids[:, :1])) | {"decoder_input_ids": tokens}
            found = model.caller(module)(**given or {"input_ids": tokens}, use_cache=False, return_dict=True)
            return found.logits.nan_to_num(0, 0, 0)

        expected = logits(ids)
        with feeding(module, Fed(torch.cat([vectors[:1], vectors]), 1 + places)):
            if not agree(logits((ids + 1) % model.vocab), expected, model.dtype):
                raise ValueError(
                    f"{model.name} cannot be fed embeddings: it reads a token's id beside its input embedding, as a "
                    "model with per-layer embeddings does"
                )
        return vectors.shape[1]

    def check_given(self, size: int) -> None:
        """Refuse a prompt's `inputs_embeds` of this `size`, unless the model takes them as HF's would."""
        model = self._model
        if model.has_encoder:
            own = model.plain.get_encoder().get_input_embeddings().weight.shape[1]
        elif self._mismatch:
            raise BadPrompt(self._mismatch)
        else:
            own = self.size
        if size != own:
            raise BadPrompt(f"inputs_embeds has vectors of {size} numbers, and {model.name} takes {own}")

    @cached_property
    def _mismatch(self) -> str | None:
        """Why a causal model's `inputs_embeds` cannot be fed, if there is a cause."""
        model, module = self._model, copy_without_hooks(self._model.plain)
        ids = torch.arange(_TRIAL_TOKENS, device=model.device)[None] % model.vocab
        try:
            vectors = model.caller(embedding_module(module))(ids).view(1, -1, self.size)
            given = ({"input_ids": ids}, {"inputs_embeds": vectors})
            own, found = (model.caller(module)(**one, use_cache=False, return_dict=True).logits for one in given)
        except (ValueError, TypeError) as error:
            return str(error)
        if agree(found.nan_to_num(0, 0, 0), own.nan_to_num(0, 0, 0), model.dtype):
            return None
        return f"inputs_embeds are not supported for {model.name}: they are not what its embedding module returns"

    def of(self, tokens: Tensor) -> Tensor:
        """[..., size] for `tokens` [...], which are clamped, since a device assert would end the process."""
        model = self._model
        embed = model.caller(embedding_module(model.plain))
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
        return nullcontext() if fed is None else feeding(self._model.module, fed)


def feeding(module: Any, fed: Fed) -> AbstractContextManager[object]:
    """Within this, a pass of the copy `module` gets `fed`. As with `inputs_embeds`, no hook changes those."""

    def replace(_: nn.Module, __: tuple, own: Tensor) -> Tensor:
        if own.shape[:-1].numel() != fed.line.numel():
            raise ValueError(f"{type(module).__name__} cannot be fed embeddings: it embeds more than its input tokens")
        line = fed.line.reshape(own.shape[:-1])
        return torch.where(line[..., None] > 0, fed.vectors[line].to(own.dtype), own)

    return embedding_module(module).register_forward_hook(replace)
