"""HF's generation settings: where each value comes from, and which of them the engine can honour."""

import traceback
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import Cache, GenerationConfig, QuantizedCache
from transformers.generation.configuration_utils import ALL_STATIC_CACHE_IMPLEMENTATIONS

from decodelab.engine.base import checks

BEAM = ("num_beams", "length_penalty", "early_stopping", "num_return_sequences")
WARPERS = ("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
SPECULATION = (
    "assistant_model",
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "prompt_lookup_num_tokens",
    "max_matching_ngram_size",
)
# With `strategy=`, the strategy decides these.
SEARCH = (
    *("do_sample", *BEAM, *WARPERS, "top_h", "renormalize_logits", *SPECULATION),
    *("penalty_alpha", "dola_layers", "num_beam_groups", "diversity_penalty"),
)
MODEL_INPUTS = (
    "input_ids",
    "attention_mask",
    "decoder_input_ids",
    "decoder_attention_mask",
    "position_ids",
    "token_type_ids",
)
FOR_WHISPER = ("input_features", "language", "task", "prompt_ids")
FOR_IMAGES = (
    *("pixel_values", "pixel_attention_mask", "pixel_mask", "image_sizes", "image_grid_thw", "batch_num_images"),
    *("image_position_ids", "spatial_shapes", "aspect_ratio_ids", "aspect_ratio_mask", "mm_token_type_ids"),
)
TIMESTAMPS_AND_FALLBACK = (
    *("return_timestamps", "return_token_timestamps", "return_segments", "condition_on_prev_tokens"),
    *("compression_ratio_threshold", "logprob_threshold", "no_speech_threshold"),
)
HONOURED = (
    *("strategy", "inputs_embeds", *FOR_WHISPER, *FOR_IMAGES),
    *BEAM,
    *WARPERS,
    *SPECULATION,
    *MODEL_INPUTS,
    *("do_sample", "top_h", "watermarking_config", "renormalize_logits", "remove_invalid_values"),
    *("max_new_tokens", "max_length", "min_new_tokens", "min_length", "exponential_decay_length_penalty", "max_time"),
    *("eos_token_id", "pad_token_id", "bos_token_id", "decoder_start_token_id"),
    *("forced_bos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens"),
    *("sequence_bias", "bad_words_ids", "repetition_penalty", "no_repeat_ngram_size"),
    *("encoder_repetition_penalty", "encoder_no_repeat_ngram_size"),
    *("guidance_scale", "negative_prompt_ids", "negative_prompt_attention_mask"),
    *("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "stop_strings", "tokenizer", "streamer"),
    *("return_dict_in_generate", "output_scores", "output_logits"),
)
# These tune how HF drafts, caches and compiles, or HF drops them. No result depends on them.
WITHOUT_EFFECT = (
    *("assistant_confidence_threshold", "assistant_lookbehind", "target_lookbehind"),
    *("use_cache", "cache_config", "max_cache_len", "prefill_chunk_size", "continuous_batching_config", "low_memory"),
    *("disable_compile", "compile_config", "logits_to_keep", "labels", "trust_remote_code"),
)
# Unless its value asks for nothing, each is refused, for this reason or with this remedy.
REFUSED = {
    **dict.fromkeys(("encoder_outputs", "mm_encoder_outputs"), "the engine runs the model's encoders itself"),
    **dict.fromkeys(("pixel_values_videos", "video_grid_thw"), "the engine takes no video"),
    **dict.fromkeys(TIMESTAMPS_AND_FALLBACK, "the engine decodes one window of audio once, without timestamps"),
    **dict.fromkeys(("cache", "past_key_values"), "the engine has its own cache, and reuses prompts by itself"),
    "cache_implementation": "the engine has its own cache, which is not quantised",
    **dict.fromkeys(("output_attentions", "output_hidden_states"), "the engine does not keep them"),
    "synced_gpus": "the engine does not keep step with other processes",
    "custom_generate": "pass it to model.generate",
    "token_healing": "heal the prompts first, with model.heal_tokens",
    **dict.fromkeys(
        ("assistant_tokenizer", "assistant_early_exit", "use_mtp", "speculation_type", "is_assistant"),
        "a draft comes from n-grams, or from a model with the same tokenizer",
    ),
    "assistant_ensemble_weight": "speculation here never changes the result",
    "penalty_alpha": "strategy= takes ContrastiveSearch",
    "dola_layers": "strategy= takes DoLa",
    **dict.fromkeys(("num_beam_groups", "diversity_penalty"), "strategy= takes DiverseBeam"),
    **dict.fromkeys(("constraints", "force_words_ids"), "strategy= takes ConstrainedBeam"),
}
_ONE_IS_OFF = ("repetition_penalty", "encoder_repetition_penalty", "guidance_scale", "num_beam_groups", "num_beams")
_NEUTRAL: dict[str, object] = {
    **dict.fromkeys((*_ONE_IS_OFF, "num_return_sequences", "length_penalty", "temperature", "top_p", "typical_p"), 1),
    **dict.fromkeys(("max_time", "assistant_early_exit", "forced_bos_token_id", "forced_eos_token_id", "eos_token_id")),
}
_EXACT_CACHES = ("dynamic", "dynamic_full", "offloaded", *ALL_STATIC_CACHE_IMPLEMENTATIONS)
_RECORDS = ("transformers_version", "_from_model_config", "_commit_hash")  # a config's `to_dict` has them too
_FIELDS = tuple(name for name in vars(GenerationConfig()) if not name.startswith("_") and name not in _RECORDS)
_DEFAULT_TOP_K = 50
# HF hands a `custom_generate` the first two merged with those that it has built from the settings, and not the others.
_WITHHELD = (
    *("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "synced_gpus", "assistant_model"),
    *("streamer", "negative_prompt_ids", "negative_prompt_attention_mask", "inputs_tensor"),
)


def stated(config: Any) -> dict[str, Any]:
    """The settings that a GenerationConfig gives a value."""
    return {name: getattr(config, name) for name in _FIELDS if getattr(config, name, None) is not None}


def is_off(name: str, value: Any) -> bool:
    """Whether a value asks for nothing."""
    if name == "cache_implementation":  # only a quantised cache changes a result
        return value is None or value in _EXACT_CACHES
    if isinstance(value, Cache):
        own = getattr(value, "self_attention_cache", value)
        return not isinstance(own, QuantizedCache) and not value.get_seq_length()
    if name in _NEUTRAL:
        return value is None or (isinstance(value, int | float | str) and value == _NEUTRAL[name])
    return value is None or (isinstance(value, int | float | list | tuple | dict) and not value)


def special_ids(settings: Mapping[str, Any], name: str) -> tuple[int, ...]:
    """HF takes any integers, such as an EOS id of -1 that never comes."""
    return checks.token_ids(name, settings.get(name), -(2**31))


def filler(settings: Mapping[str, Any], beams: int) -> int:
    """What short rows are filled with. HF's beam search takes a pad id of 0 for a missing one."""
    eos, pad = (special_ids(settings, name) for name in ("eos_token_id", "pad_token_id"))
    if beams == 1:
        return (*pad, *eos, 0)[0]
    if not eos:
        return -1
    return pad[0] if pad and pad[0] else eos[0]


def width(settings: Mapping[str, Any]) -> int:
    """How many rows HF holds for each prompt."""
    return max(checks.integer(name, settings.get(name, 1), 1) for name in ("num_beams", "num_return_sequences"))


def resolve(model: Any, shipped: Any, config: GenerationConfig | None, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """HF's priority: the call's arguments, where None clears a value; the given config; the `shipped` one; HF's own."""
    if config is not None and not isinstance(config, GenerationConfig):
        raise TypeError(f"generation_config must be a GenerationConfig, not {type(config).__name__}")
    if is_prepared(config):
        caller = _caller()
        settings = _unprepared(model, stated(config), arguments, caller)
        explicit = caller["kwargs"] | {"assistant_model": caller["assistant_model"]}
        if settings.get("strategy") is not None and (call := _pipeline_call()) is not None:
            explicit |= dict.fromkeys(_left_to_pipeline(call["self"], call["forward_params"]))
            settings.setdefault("tokenizer", call["self"].tokenizer)
    else:
        given = {name for name, value in arguments.items() if value is not None}
        checks.known("argument", sorted(given.difference(_FIELDS, WITHOUT_EFFECT, REFUSED, _RECORDS)), HONOURED)
        settings = {"top_k": _DEFAULT_TOP_K, **stated(shipped), **stated(config), **arguments}
        explicit = {name: value for name, value in stated(config).items() if value != getattr(shipped, name)}
        explicit |= arguments
    if settings.get("strategy") is not None:
        settings = _without_search(settings, explicit)
    settings = {name: value for name, value in settings.items() if value is not None and name not in _RECORDS}
    asked = [
        f"{name}={value!r:.60} ({REFUSED.get(name, 'the engine does not know it')})"
        for name, value in settings.items()
        if name not in HONOURED + WITHOUT_EFFECT and not is_off(name, value) and not _unread(name, settings)
    ]
    if asked:
        raise ValueError(f"not supported: {', '.join(asked)}; pass None for any that comes from a generation config")
    return settings


def _without_search(settings: Mapping[str, Any], explicit: Mapping[str, Any]) -> dict[str, Any]:
    """Beside a strategy, only an `explicit` number of outputs is left of the search."""
    given = {name: explicit[name] for name in SEARCH if explicit.get(name) is not None}
    if clashing := [name for name in given if name != "num_return_sequences"]:
        raise ValueError(f"{', '.join(clashing)} cannot be used with strategy=, which decides the search itself")
    return {name: value for name, value in settings.items() if name not in SEARCH} | given


def is_prepared(config: Any) -> bool:
    """Whether `model.generate(custom_generate=...)` is the caller."""
    return hasattr(config, "_eos_token_tensor")


def _unread(name: str, settings: Mapping[str, Any]) -> bool:
    """Whether the setting belongs to a kind of search or of output that the others do not choose."""
    beams = settings.get("num_beams", 1) != 1
    if name in ("output_attentions", "output_hidden_states"):
        return not settings.get("return_dict_in_generate")
    if name == "penalty_alpha":
        return bool(beams or settings.get("do_sample") or settings.get("top_k", 0) in (0, 1))
    if name in ("num_beam_groups", "diversity_penalty"):
        return not beams or settings.get("num_beam_groups", 1) == 1
    return name == "dola_layers" and beams


def _unprepared(
    model: Any, settings: dict[str, Any], arguments: Mapping[str, Any], caller: Mapping[str, Any]
) -> dict[str, Any]:
    """The arguments as the user gave them to `model.generate`, which has repeated each row and added its own."""
    # HF hands over encoder outputs without saying whether they are the user's, and repeats or drops the media.
    own = ("encoder_outputs", "mm_encoder_outputs", "inputs_embeds", "input_features", *FOR_IMAGES)
    withheld = {name: caller[name] for name in _WITHHELD} | {name: caller["kwargs"].get(name) for name in own}
    given, copies = {**arguments, **withheld}, width(settings)
    given.pop("cache_position", None)
    for name in MODEL_INPUTS:
        if isinstance(given.get(name), Tensor):
            given[name] = given[name][::copies]
    source = given.pop("inputs_tensor")  # its `input_ids` are the decoder's
    if model.config.is_encoder_decoder and given["inputs_embeds"] is not None:
        given |= {"input_ids": None, "decoder_input_ids": given["input_ids"]}
    elif model.config.is_encoder_decoder:
        given |= {"input_ids": source, "decoder_input_ids": given["input_ids"]}
    elif given.get("attention_mask") is None:  # HF drops a mask that hides nothing
        given["attention_mask"] = given["input_ids"].new_ones(source.shape[:2])
    return settings | given | {"input_features": None}  # they are the source


def _caller() -> Mapping[str, Any]:
    """The variables of `model.generate`. They hold the user's arguments that HF does not hand a `custom_generate`."""
    frames = (frame.f_locals for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "generate")
    caller = next((names for names in frames if callable(names.get("custom_generate"))), None)
    if caller is None:
        raise ValueError("generation_config has been through model.generate; pass a fresh one")
    if missing := [name for name in (*_WITHHELD, "kwargs") if name not in caller]:
        raise RuntimeError(
            f"this model.generate has no variable {', '.join(missing)}, so decodelab.generate cannot be its "
            "custom_generate; call decodelab.generate(model, ...) directly"
        )
    return caller


def _pipeline_call() -> Mapping[str, Any] | None:
    """The variables of `forward` in the transformers pipeline that is calling, if there is one."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "forward")
    own = (frame for frame in frames if frame.f_globals.get("__name__") == "transformers.pipelines.base")
    return next((frame.f_locals for frame in own), None)


def _left_to_pipeline(pipeline: Any, parameters: Mapping[str, Any]) -> set[str]:
    """The settings for which it passes its own defaults, as if they were the user's."""
    given = {*getattr(pipeline, "_generate_kwargs", ()), *parameters, *(parameters.get("generate_kwargs") or ())}
    return set(getattr(pipeline, "_generation_defaults", ())) - given
