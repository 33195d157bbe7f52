"""What Whisper's own `generate` does around the usual one, for audio that fits its window and without timestamps."""

from collections.abc import Mapping
from functools import partial
from numbers import Real
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from decodelab.engine.architectures import whisper
from decodelab.engine.engine import Engine
from decodelab.engine.inputs.media import Media
from decodelab.engine.inputs.options import checked_options
from decodelab.hf import inputs as hf_inputs
from decodelab.hf import settings as hf_settings


def own_settings(shipped: Any, config: Any, arguments: Mapping[str, Any]) -> SimpleNamespace:
    """With those that only Whisper's generation config has."""
    layers = (vars(shipped), vars(config) if config else {}, arguments)
    own = {name: value for layer in layers for name, value in layer.items() if value is not None}
    for name in hf_settings.TIMESTAMPS_AND_FALLBACK:
        if own.get(name, False) is not False:
            raise ValueError(f"not supported: {name}={own[name]!r:.60} ({hf_settings.REFUSED[name]})")
    return SimpleNamespace(**own)


def choose_search(settings: dict[str, Any], temperature: Any) -> None:
    """Whisper samples just if the call itself gives a `temperature` above zero, and then has no beams."""
    if not isinstance(temperature, Real | None):
        raise ValueError(f"not supported: temperature={temperature!r:.60} (a fallback from one to the next)")
    samples = bool(temperature)
    if settings.get("do_sample") and not samples:
        raise ValueError("do_sample needs a temperature above 0 for Whisper; HF would decode greedily")
    if samples and settings.get("num_beams", 1) != 1:
        raise ValueError("a temperature cannot be used with beam search for Whisper; HF would drop the beams")
    if not samples and settings.get("num_return_sequences", 1) != 1:
        raise ValueError("num_return_sequences needs a temperature for Whisper; for the best beams, use an Engine")
    settings["do_sample"] = samples


def set_prompts(engine: Engine, model: Any, own: SimpleNamespace, settings: dict[str, Any], media: Media) -> int:
    """Give `settings` the decoder's prompts and HF's limit for them. Returns their length."""
    if "decoder_input_ids" not in settings:
        settings["decoder_input_ids"] = _prompts(engine, model, own, settings, media)
    elif given := [name for name in ("language", "task", "prompt_ids") if name in settings]:
        raise ValueError(f"decoder_input_ids is the decoder's whole prompt, so HF would ignore {given[0]}")
    ids = hf_inputs.checked_ids("decoder_input_ids", settings["decoder_input_ids"], model.config.vocab_size)
    length, context = ids.shape[1], model.config.max_target_positions
    if length + settings.get("max_new_tokens", 0) > context:
        raise ValueError(
            f"max_new_tokens and a decoder prompt of {length} tokens exceed Whisper's context of {context}"
        )
    if "max_length" in settings:
        settings["max_length"] = min(settings["max_length"] + min(length, context // 2 - 1), context)
    return length


def _prompts(engine: Engine, model: Any, own: SimpleNamespace, settings: Mapping[str, Any], media: Media) -> Tensor:
    rows, start = len(settings["input_ids"]), settings["decoder_start_token_id"]
    languages = settings.get("language")
    languages = languages if isinstance(languages, list | tuple) else [languages] * rows
    if len(languages) != rows:
        raise ValueError(f"language must be one for all rows, or a list of {rows}; it has {len(languages)}")
    before = torch.as_tensor(settings.get("prompt_ids", []), dtype=torch.int64).flatten().tolist()
    prompts = []
    with engine._core.lock.held():
        encoder = engine._core.current_runner().media
        encoder.check_again()
        for language, features in zip(languages, encoder.encode(media), strict=True):
            chosen = checked_options({"language": language, "task": settings.get("task")})
            detect = partial(encoder.first_logits, features, start)
            prompts.append(before + whisper.start_tokens(model, own, start, chosen["language"], chosen["task"], detect))
    return settings["input_ids"].new_tensor(prompts)


def returned(output: Any, own: SimpleNamespace, settings: Mapping[str, Any], length: int, filler: int) -> Any:
    """From what the usual `generate` returns. A plain tensor has neither the prompts of this `length` nor the EOS."""
    if not isinstance(output, Tensor):
        if "beam_indices" in output and output.scores is not None:  # only those along each output's own path
            paths = output.beam_indices.long().T
            output.scores = tuple(scores[rows] for scores, rows in zip(output.scores, paths, strict=False))
        return output
    new, eos = output[:, length:], hf_settings.special_ids(settings, "eos_token_id")
    is_time = new > getattr(own, "no_timestamps_token_id", new.max())
    if (is_time[:, 1:] & is_time[:, :-1]).any():
        raise ValueError(
            "not supported: the model wrote timestamps, from which HF would decode the rest of the audio again; "
            "return_dict_in_generate=True gives this first pass"
        )
    ended = torch.isin(new, new.new_tensor(eos)).cumsum(1) > 0
    return new.masked_fill(ended, filler)[:, : int((~ended).sum(1).max())]
