"""HF's limits and stopping criteria for a call, as the engine's options."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from transformers import EosTokenCriteria, MaxLengthCriteria, MaxTimeCriteria, StopStringCriteria

from decodelab.engine.base import checks
from decodelab.engine.inputs.options import checked_options
from decodelab.engine.models import support
from decodelab.hf import settings as hf_settings

_DEFAULT_NEW_TOKENS = 20


class Stopping(NamedTuple):
    options: dict[str, Any]
    max_length: int  # by the settings; an EOS is forced there, whatever a criterion says
    replaces_eos: bool  # whether the EOS ids, which processors still read, have ceased to end outputs
    pads: bool  # whether HF would give a finished row the pad id from then on


def listed(given: Any) -> list[Any]:
    """The user's processors or criteria. One alone may come without a list."""
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def arrange(model: Any, settings: Mapping[str, Any], length: int) -> Stopping:
    """`length` is the padded prompt's. The user's first criterion of a built-in's exact class replaces the built-in."""
    criteria = listed(settings.get("stopping_criteria"))
    own = {type(criterion): criterion for criterion in reversed(criteria)}

    limit = max_length = _max_length(settings, length, support.context(model.config, paged=False).tokens)
    if MaxLengthCriteria in own:
        limit = max(length + 1, own[MaxLengthCriteria].max_length)
        if settings.get("early_stopping") == "never" and limit < max_length:  # that rule still reads the setting
            limit = max_length
        else:
            criteria.remove(own[MaxLengthCriteria])

    eos = hf_settings.special_ids(settings, "eos_token_id")
    if replaces_eos := bool(eos) and EosTokenCriteria in own:
        # Beam search still takes as many candidates as the setting has ids. The criterion catches its other ids.
        eos = tuple(own[EosTokenCriteria].eos_token_id.flatten().tolist()[: len(eos)])

    if "max_time" in settings and MaxTimeCriteria not in own:
        criteria.append(MaxTimeCriteria(checks.within("max_time", settings["max_time"], 0, 1e30)))

    strings = checked_options({"stop_strings": settings.get("stop_strings")})["stop_strings"]
    strings = () if StopStringCriteria in own else strings
    if strings and "tokenizer" not in settings:
        raise ValueError("stop_strings needs the argument tokenizer=")

    pads = bool(eos) or any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    eos = tuple(token for token in eos if 0 <= token < support.vocab_size(model.config))
    options = {
        "max_new_tokens": limit - length,
        "eos_token_id": eos,
        "stopping_criteria": criteria,
        "stop_strings": strings,
    }
    return Stopping(options, max_length, replaces_eos, pads)


def _max_length(settings: Mapping[str, Any], length: int, context: int) -> int:
    """HF's totals count the padded prompt, and its limit on new tokens overrides them."""
    if "max_new_tokens" in settings:
        return length + checks.integer("max_new_tokens", settings["max_new_tokens"], 1)
    if "max_length" not in settings:
        return length + max(1, min(_DEFAULT_NEW_TOKENS, context - length))
    if (total := checks.integer("max_length", settings["max_length"], 1)) <= length:
        raise ValueError(f"max_length={total} leaves no room after a prompt of {length} tokens")
    return total
