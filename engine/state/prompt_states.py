"""The hidden states of prompts, which the cache does not hold, from passes of their own."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from decodelab.engine.base.staging import upload
from decodelab.engine.inputs.request_spec import RequestSpec
from decodelab.engine.models.model import Model
from decodelab.engine.runner.input_embeddings import fed_at, feeding

_VALUES = {"cuda": 2**28, "cpu": 2**25}  # in the states of all layers of one pass


def prompt_states(model: Model, specs: Sequence[RequestSpec], layer: int) -> Iterator[tuple[RequestSpec, Tensor]]:
    """For each of `specs`, in any order: [prompt length - 1, hidden], in float32."""
    for some in _passes(model, specs):
        longest = len(some[0].prompt)
        # A causal model's states do not depend on what follows. A prompt's own token brings no NaN that it lacked.
        tokens = np.array([spec.prompt + spec.prompt[-1:] * (longest - len(spec.prompt)) for spec in some])
        given = upload({"source": np.array(some[0].source, np.int64), "tokens": tokens}, model.device)
        states = model.empty_hidden(tokens.size)
        source, features = given["source"], [spec.features_for(model) for spec in some]
        fed = None if model.has_encoder else fed_at([(one, np.arange(longest)) for one in features], model.device)
        if model.has_encoder and features[0]:
            source = features[0].vectors.to(model.device)
        with feeding(model.plain, fed) if fed else nullcontext():
            model.alone(source, given["tokens"].squeeze(0), states)
        for spec, own in zip(some, states[:, layer].split(longest), strict=True):
            yield spec, own[: len(spec.prompt) - 1].to(torch.float32, copy=True)


def _passes(model: Model, specs: Sequence[RequestSpec]) -> Iterator[list[RequestSpec]]:
    """Prompts of like lengths, the longest first. A user's code in the model sees each prompt alone."""
    together = model.hashable and not model.has_encoder
    most_tokens = _VALUES[model.device.type] // model.empty_hidden(0).shape[1:].numel() if together else 0
    waiting = sorted(specs, key=lambda spec: len(spec.prompt))
    while waiting:
        some = [waiting.pop()]
        longest = len(some[0].prompt)
        while waiting and (len(some) + 1) * longest <= most_tokens and 2 * len(waiting[-1].prompt) > longest:
            some.append(waiting.pop())
        yield some
