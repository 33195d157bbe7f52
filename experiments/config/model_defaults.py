"""The generation settings that a model ships with, beyond its ids and bans. A run applies them only when asked."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from decodelab.experiments.config.settings import listed
from decodelab.hf import settings as hf_settings

# The engine takes these from the model by itself, or has no use for them.
_IDS = ("eos_token_id", "forced_bos_token_id", "forced_eos_token_id", "bos_token_id", "pad_token_id")
_BANS = ("bad_words_ids", "suppress_tokens", "begin_suppress_tokens")
_NOT_SETTINGS = (*_IDS, "decoder_start_token_id", "use_cache", "return_dict_in_generate")
_NO_TOKEN_DEPENDS_ON = (*hf_settings.WITHOUT_EFFECT, *hf_settings.SPECULATION, "remove_invalid_values")
_SEARCH = (*hf_settings.BEAM, "do_sample", "num_beam_groups", "diversity_penalty", "penalty_alpha", "dola_layers")
_RENORMALIZE = {"_target_": "transformers.LogitNormalization"}
_PARTS = ("sampling", "base")  # strategies within a strategy
_NEW_FOR_TOTAL = {"max_length": "max_new_tokens", "min_length": "min_new_tokens"}


def _shipped(model: Any) -> dict[str, Any]:
    stated = hf_settings.stated(model.generation_config)
    if model.config.is_encoder_decoder:  # its lengths count the start token, and not the prompt
        for total, new in _NEW_FOR_TOTAL.items():
            if length := stated.pop(total, None):
                stated.setdefault(new, length - 1)
    return {
        name: value for name, value in stated.items() if name not in _NOT_SETTINGS and not name.startswith("output_")
    }


def _used(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of `generation`, of the strategy and of the strategies within it, as one flat set of settings."""
    used = {**config["generation"], **config["decoding"]}
    for name in _PARTS:
        if isinstance(used.get(name), Mapping):
            used |= used[name]
    return used


def _overlaid(shipped: Mapping[str, Any], keys: Mapping[str, Any], path: str, overridden: Collection[str]) -> dict:
    """`keys`, the config's section at `path`, with the model's value for each that the user did not set."""
    taken = {name: value for name, value in shipped.items() if name in keys and f"{path}.{name}" not in overridden}
    parts = [name for name in _PARTS if isinstance(keys.get(name), Mapping)]
    return {**keys, **taken, **{name: _overlaid(shipped, keys[name], f"{path}.{name}", overridden) for name in parts}}


def _sums_scores(decoding: Mapping[str, Any]) -> bool:
    """Whether it is a plain beam search. A lone path takes the same tokens from scores that are not renormalised."""
    return "num_beams" in decoding and not decoding.get("sampling")


def _sampling(decoding: Mapping[str, Any], shipped: Mapping[str, Any], overridden: Collection[str]) -> dict[str, Any]:
    """In place of the default beam search, for a model that asks to be sampled from."""
    sampling = {"_target_": "decodelab.Sampling", "temperature": 1.0}
    sampling |= {name: value for name, value in shipped.items() if name in hf_settings.WARPERS}
    if shipped.get("num_beams", 1) > 1 or any(key.startswith("decoding.") for key in overridden):
        return {**decoding, "sampling": decoding.get("sampling") or sampling}
    return sampling | {"n": shipped.get("num_return_sequences", 1)}


def not_applied(model: Any, config: Mapping[str, Any]) -> dict[str, Any]:
    used, shipped = _used(config), _shipped(model)
    used |= {name: shipped.get(name) for name in _BANS if used.get(name) is None}
    used["do_sample"] = "temperature" in used
    used.setdefault("num_return_sequences", used.get("n", 1))
    used["renormalize_logits"] = _RENORMALIZE in listed(used.get("logits_processor")) if "num_beams" in used else True

    def is_lost(name: str, value: Any) -> bool:
        if name == "renormalize_logits" and not value:
            return False
        return used[name] != value if name in used else not hf_settings.is_off(name, value)

    return {name: value for name, value in shipped.items() if is_lost(name, value)}


def applied(model: Any, config: Mapping[str, Any], overridden: Collection[str]) -> dict[str, Any]:
    """`config` with the model's settings in place of its defaults. The user's own keys win, and so does their choice
    of a strategy.
    """
    config = dict(config)
    shipped = {name: value for name, value in _shipped(model).items() if name not in _BANS}
    chosen = "decoding" in overridden or config["decoding"]["_target_"] != "decodelab.BeamHF"
    if shipped.get("do_sample") and not chosen:
        config["decoding"] = _sampling(config["decoding"], shipped, overridden)
    for section in "generation", "decoding":
        config[section] = _overlaid(shipped, config[section], section, overridden)
    generation = config["generation"]
    if "min_new_tokens" in shipped and "generation.min_new_tokens" not in overridden:  # as in HF, the limit wins
        generation["min_new_tokens"] = min(generation["min_new_tokens"], generation["max_new_tokens"] or math.inf)
    if shipped.get("renormalize_logits") and _sums_scores(config["decoding"]):
        generation["logits_processor"] = [*listed(generation.get("logits_processor")), _RENORMALIZE]
    # A causal model's lengths count the prompt, and in HF too they yield to a number of new tokens.
    overruled = (*_used(config), *_NEW_FOR_TOTAL, *hf_settings.WARPERS, *(_SEARCH if chosen else hf_settings.BEAM))
    left = [
        f"{name}={value!r}"
        for name, value in not_applied(model, config).items()
        if name not in (*overruled, *_NO_TOKEN_DEPENDS_ON, "renormalize_logits") and not hf_settings.is_off(name, value)
    ]
    if left:
        raise ValueError(f"generation.defaults=model: this run cannot apply the model's {', '.join(left)}")
    return config
