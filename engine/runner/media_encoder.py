"""From a prompt's media to the vectors that a model gets. Its encoder or vision tower runs here, once for all rows.

A vision-language model runs its own forward method up to the entry of its language model: once with the images, and
once as the engine will run it, on tokens with the vectors fed in. Unless the language model gets the same arguments
both times, the images change positions or masks too, and the request is refused.
"""

import hashlib
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from decodelab.engine.architectures import whisper
from decodelab.engine.architectures.positions import takes
from decodelab.engine.base.errors import BadPrompt
from decodelab.engine.base.modes import running_on
from decodelab.engine.inputs.media import Features, Kind, Media, raw_bytes
from decodelab.engine.models.model import Model, PagedModel
from decodelab.engine.models.shallow_copy import shallow_copy
from decodelab.engine.runner.input_embeddings import Fed, InputEmbeddings, feeding

_OF_THE_TEXT = ("input_ids", "attention_mask")


def sees(model: Any) -> bool:
    """Whether the vectors of its images take the place of tokens in a causal model's prompt."""
    has_token = getattr(model.config, "image_token_id", None) is not None
    return has_token and takes(model, "pixel_values") and not model.config.is_encoder_decoder


class MediaEncoder:
    """Features are found again by their inputs' content for as long as a request or the prefix cache holds them."""

    def __init__(self, model: Model, embeddings: InputEmbeddings) -> None:
        self._model, self._embeddings = model, embeddings
        self._known = weakref.WeakValueDictionary[Hashable, Tensor]()  # vectors
        self._weights: Hashable = None

    def check_again(self) -> None:
        """The weights may have changed."""
        self._weights = None

    def check(self, kind: Kind) -> None:
        model = self._model
        if not isinstance(model, PagedModel):
            raise BadPrompt(f'only backend="paged" takes {kind}')
        hears = whisper.hears(model.plain.config)
        if kind == "audio" and not hears:
            raise BadPrompt(f"audio is supported only for Whisper, and the model is a {model.name}")
        if kind != "audio" and hears:
            raise BadPrompt(f"Whisper takes audio, and no {kind}")
        if kind == "images" and not sees(model.plain):
            raise BadPrompt(f"{model.name} takes no images in place of its prompt's tokens")

    def encode(self, media: Media, inputs: Mapping[str, Any] | None = None) -> list[Features]:
        """For each of its rows. `inputs` saves loading them."""
        model = self._model
        if model not in media.features:
            self.check(media.kind)
            inputs = media.load() if inputs is None else inputs
            places = self._places(media.kind, inputs)
            with running_on(model.device):
                vectors = self._vectors(media.kind, inputs, places)
            media.features[model] = [
                Features(np.flatnonzero(own[real].numpy()), found)
                for own, real, found in zip(places, self._real(media.kind, inputs, places), vectors, strict=True)
            ]
        return media.features[model]

    def first_logits(self, features: Features, token: int) -> Tensor:
        """[vocab]: an encoder-decoder's, after the one `token`."""
        device = self._model.device
        with running_on(device):
            return self._model.alone(features.vectors.to(device), torch.tensor([token], device=device))

    def _places(self, kind: Kind, inputs: Mapping[str, Any]) -> Tensor:
        """[rows, length], on the CPU: where vectors stand in the padded prompts, or in the encoder's output."""
        config = self._model.plain.config
        if kind == "audio":
            given, shape = inputs["input_features"], [config.num_mel_bins, whisper.frames(config)]
            if list(given.shape[1:]) != shape:
                raise BadPrompt(f"this Whisper takes features of the shape {shape}, not {list(given.shape[1:])}")
            return torch.ones((len(given), config.max_source_positions), dtype=torch.bool, device="cpu")
        if kind == "images":
            return (inputs["input_ids"] == config.image_token_id).cpu()
        return inputs["attention_mask"].cpu() != 0

    def _real(self, kind: Kind, inputs: Mapping[str, Any], places: Tensor) -> Tensor:
        return inputs["attention_mask"].cpu() != 0 if kind == "images" else places

    def _vectors(self, kind: Kind, inputs: Mapping[str, Any], places: Tensor) -> list[Tensor]:
        model, counts = self._model, places.sum(1).tolist()
        if kind == "inputs_embeds":
            self._embeddings.check_given(inputs[kind].shape[2])
            if not model.has_encoder:
                return _rows(inputs[kind].detach().to(model.dtype), places)
        content = self._content(kind, inputs)
        keys = [(content, row, count) for row, count in enumerate(counts)]
        if len(known := [found for found in map(self._known.get, keys) if found is not None]) == len(keys):
            return known
        given = {name: _for(model, value) for name, value in inputs.items()}
        if model.has_encoder:
            states = model.caller(model.plain.get_encoder())(**given)[0]
        else:
            states = self._with_images(given, places.to(model.device))
        vectors = _rows(states, places)
        self._known.update(zip(keys, vectors, strict=True))
        return vectors

    def _content(self, kind: Kind, inputs: Mapping[str, Any]) -> Hashable:
        """All that the vectors depend on. A model that runs its caller's code may give others in each call."""
        model, digest = self._model, hashlib.sha256()
        assert isinstance(model, PagedModel)
        if self._weights is None:
            self._weights = model.fingerprint() if model.hashable else object()
        for name, value in sorted(inputs.items()):
            if kind == "images" and name in _OF_THE_TEXT:
                continue
            is_tensor = isinstance(value, Tensor)
            digest.update(repr((name, (value.dtype, value.shape) if is_tensor else value)).encode())
            digest.update(raw_bytes(value).data if is_tensor else b"")
        return self._weights, digest.digest()

    def _with_images(self, inputs: Mapping[str, Any], places: Tensor) -> Tensor:
        """[rows, length, size]: the embeddings that the language model gets."""
        model = self._model
        try:
            own = _at_entry(shallow_copy(model.plain), model.caller, inputs)
        except (ValueError, IndexError, RuntimeError) as error:
            if model.sees_shapes or isinstance(error, torch.OutOfMemoryError):
                raise
            raise BadPrompt(f"{model.name} cannot take these images with this prompt: {error}") from error
        if not isinstance(embeddings := own.get("inputs_embeds"), Tensor) or embeddings.shape[:2] != places.shape:
            raise BadPrompt(f"images are not supported for {model.name}: they do not take the place of its tokens")
        line = places.flatten().cumsum(0).view_as(places) * places
        fed = Fed(torch.cat([embeddings[0, :1], embeddings[places]]), line)
        with feeding(module := shallow_copy(model.plain), fed):
            ours = _at_entry(module, model.caller, {name: inputs[name] for name in _OF_THE_TEXT})
        if changed := sorted(name for name in own.keys() | ours.keys() if not _equal(own.get(name), ours.get(name))):
            raise BadPrompt(
                f"images are not supported for {model.name}: they also change the {' and '.join(changed)} of its "
                "language model"
            )
        return embeddings


class _Entered(Exception):
    """Ends a pass at the language model's entry, with its arguments."""


def _at_entry(module: Any, caller: Callable[[Any], Any], inputs: Mapping[str, Any]) -> dict[str, Any]:
    """What the language model in the copy `module` is called with. A model may keep state, so a copy serves once."""

    def stop(_: nn.Module, unnamed: tuple, named: dict[str, Any]) -> None:
        raise _Entered(named | {"unnamed arguments": unnamed})

    try:
        with module.get_decoder().register_forward_pre_hook(stop, prepend=True, with_kwargs=True):
            caller(module)(**inputs, use_cache=False)
    except _Entered as entered:
        return entered.args[0]
    return {}


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) or isinstance(other, Tensor):
        return isinstance(one, Tensor) and isinstance(other, Tensor) and torch.equal(one, other)
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(_equal(one[name], other[name]) for name in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_equal, one, other))
    return one == other


def _for(model: Model, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.to(model.device, model.dtype if value.is_floating_point() else None)


def _rows(states: Tensor, places: Tensor) -> list[Tensor]:
    """Copies on the CPU, so that prompts which wait take none of the device's memory."""
    return [own[wanted] for own, wanted in zip(states.cpu(), places, strict=True)]
