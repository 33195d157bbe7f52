"""HF's generation settings: where each value comes from, and which of them the engine can honour."""

from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig

HONOURED = (
    "max_new_tokens",
    "max_length",
    "min_new_tokens",
    "min_length",
    "num_beams",
    "length_penalty",
    "early_stopping",
    "num_return_sequences",
    "eos_token_id",
    "pad_token_id",
    "bos_token_id",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "return_dict_in_generate",
    "output_scores",
)
# HF reads these only when sampling, for an assistant, for an encoder or for its own cache, so no result here depends
# on them.
WITHOUT_EFFECT = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "top_h",
    "typical_p",
    "epsilon_cutoff",
    "eta_cutoff",
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "assistant_confidence_threshold",
    "assistant_lookbehind",
    "target_lookbehind",
    "decoder_start_token_id",
    "use_cache",
)
_NEUTRAL: dict[str, object] = {
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    "num_beam_groups": 1,
    "cache_implementation": "dynamic",
    "max_time": None,
    "assistant_early_exit": None,
}
KNOWN = tuple(name for name in vars(GenerationConfig()) if not name.startswith("_") and name != "transformers_version")


def stated(config: Any) -> dict[str, Any]:
    """The settings that a GenerationConfig gives a value."""
    return {name: getattr(config, name) for name in KNOWN if getattr(config, name, None) is not None}


def is_off(name: str, value: Any) -> bool:
    """Whether a value asks for nothing."""
    if name in _NEUTRAL:
        return value is None or value == _NEUTRAL[name]
    return value is None or (isinstance(value, int | float | list | tuple | dict) and not value)


def refuse_unsupported(settings: Mapping[str, Any], remedy: str) -> None:
    asked = [
        f"{name}={value!r:.60}"
        for name, value in settings.items()
        if name not in HONOURED and name not in WITHOUT_EFFECT and not is_off(name, value)
    ]
    if asked:
        raise ValueError(f"not supported: {', '.join(asked)}; {remedy}")
