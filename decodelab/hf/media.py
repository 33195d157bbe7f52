"""The embeddings, audio or images given to `model.generate`, as the engine's media."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from decodelab.engine.architectures import whisper
from decodelab.engine.architectures.positions import takes
from decodelab.engine.inputs.media import Media
from decodelab.hf import settings as hf_settings


def read(model: Any, settings: dict[str, Any]) -> Media | None:
    """`settings` gets the token ids and the mask that stand for the media, where the caller has given none."""
    hears = whisper.hears(model.config)
    if hears and "input_ids" in settings:  # the first argument
        if "input_features" in settings:
            raise ValueError("pass the audio as inputs or as input_features, not both")
        settings["input_features"] = settings.pop("input_ids")
    if not hears and (misplaced := [name for name in hf_settings.FOR_WHISPER if name in settings]):
        raise ValueError(f"{misplaced[0]} is for Whisper, and the model is a {type(model).__name__}")
    of_images = {name: settings[name] for name in hf_settings.FOR_IMAGES if name in settings}
    if "pixel_values" not in of_images and not any(torch.as_tensor(value).any() for value in of_images.values()):
        of_images = {}  # a processor also marks the tokens of a text that has no images
    if unknown := [name for name in of_images if not takes(model, name)]:
        raise ValueError(f"{type(model).__name__} takes no {unknown[0]}")
    if "inputs_embeds" in settings and (hears or of_images):
        raise ValueError(f"not supported: inputs_embeds together with {'audio' if hears else 'images'}")
    if hears:
        return _audio(model, settings)
    if of_images:
        return _images(settings, of_images)
    return _embeddings(model, settings) if "inputs_embeds" in settings else None


def _audio(model: Any, settings: dict[str, Any]) -> Media:
    features = _checked("input_features", settings.get("input_features"), "[batch, mel bins, frames]")
    if features.shape[2] > whisper.frames(model.config):
        raise ValueError(
            f"not supported: long-form audio. input_features has {features.shape[2]} frames, and the model's window "
            f"{whisper.frames(model.config)}; cut the audio into pieces"
        )
    features = torch.nn.functional.pad(features, (0, whisper.frames(model.config) - features.shape[2]))
    settings.pop("attention_mask", None)  # Whisper's encoder has no mask
    settings["input_ids"] = features.new_zeros((len(features), model.config.max_source_positions), dtype=torch.int64)
    _refuse_reading_ids(settings, "audio")
    return Media("audio", lambda: {"input_features": features}, has_ids=False)


def _images(settings: Mapping[str, Any], of_images: Mapping[str, Any]) -> Media:
    if "pixel_values" not in of_images or not isinstance(ids := settings.get("input_ids"), Tensor):
        raise ValueError("images need both pixel_values and input_ids, as the model's processor gives them")
    types = {name: settings[name] for name in ("token_type_ids",) if name in settings}
    return Media("images", lambda: {"input_ids": ids, **types, **of_images})


def _embeddings(model: Any, settings: dict[str, Any]) -> Media:
    embeddings = _checked("inputs_embeds", settings["inputs_embeds"], "[batch, length, hidden]")
    shape, ids = embeddings.shape[:2], settings.get("input_ids")
    has_ids = isinstance(ids, Tensor) and ids.numel() > 0
    if has_ids and model.config.is_encoder_decoder:
        raise ValueError("pass an encoder's input as input_ids or as inputs_embeds, not both")
    if ids is not None and has_ids and ids.shape != shape:
        raise ValueError(f"not supported: input_ids of the shape {list(ids.shape)} for {list(shape)} embeddings")
    if not has_ids:
        settings["input_ids"] = embeddings.new_zeros(shape, dtype=torch.int64)
    if not has_ids and not model.config.is_encoder_decoder and "forced_bos_token_id" in settings:
        raise ValueError(
            "not supported: forced_bos_token_id with inputs_embeds alone, where HF forces the second token"
        )
    _refuse_reading_ids(settings, "inputs_embeds")
    settings.setdefault("attention_mask", embeddings.new_ones(shape, dtype=torch.int64))
    inputs = {"inputs_embeds": embeddings, "attention_mask": settings["attention_mask"]}
    return Media("inputs_embeds", lambda: inputs, has_ids)


def _checked(name: str, given: Any, shape: str) -> Tensor:
    if not isinstance(given, Tensor) or not given.is_floating_point():
        kind = getattr(given, "dtype", type(given).__name__)
        raise TypeError(f"{name} must be a tensor of floating-point numbers, not {kind}")
    if given.ndim != 3 or not given.numel():
        raise ValueError(f"{name} must have the shape {shape} and not be empty; it has {list(given.shape)}")
    return given


def _refuse_reading_ids(settings: Mapping[str, Any], kind: str) -> None:
    for name in ("encoder_repetition_penalty", "encoder_no_repeat_ngram_size"):
        if not hf_settings.is_off(name, settings.get(name)):
            raise ValueError(f"{name} reads the input's token ids, and cannot be used with {kind}")


def count_without_embeddings(settings: dict[str, Any], length: int) -> None:
    """HF's totals count a causal prompt of `length` embeddings, though its sequences do not hold them."""
    if "max_length" in settings and "max_new_tokens" not in settings:
        if settings["max_length"] <= length:
            raise ValueError(f"max_length={settings['max_length']} leaves no room after {length} embeddings")
        settings["max_length"] -= length
    if "min_length" in settings:
        settings["min_length"] = max(0, settings["min_length"] - length)
