"""What these tools have in common: they state a search in HF's settings, and ask for several outputs as copies."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from decodelab import BeamHF, Greedy, Output, Result, Sampling, Strategy
from decodelab.engine.models import support
from decodelab.engine.protocol.strategy import sure_outputs
from decodelab.hf import settings as hf_settings

_RULES = (
    *("max_new_tokens", "min_new_tokens", "eos_token_id", "forced_bos_token_id", "forced_eos_token_id"),
    *("repetition_penalty", "no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens"),
)
_SEARCH = ("do_sample", *hf_settings.WARPERS, *hf_settings.BEAM)
_IDLE = ("pad_token_id", "bos_token_id", "decoder_start_token_id", "max_length", *hf_settings.WITHOUT_EFFECT)


class BadSettings(ValueError):
    """The engine cannot decode as a tool's generation settings say."""


def translated(model: Any, arguments: Mapping[str, Any]) -> tuple[Strategy, dict[str, Any]]:
    """The strategy and the options that do what `model.generate(**arguments)` would, for one output."""
    inner = support.unwrapped(model)
    settings = hf_settings.resolve(inner, inner.generation_config, None, arguments)
    for name, value in settings.items():
        if name not in (*_RULES, *_SEARCH, *_IDLE) and not hf_settings.is_off(name, value):
            raise ValueError(f"the generation setting {name}={value!r:.60} is not supported here; set it to None")
    warpers = {name: settings[name] for name in hf_settings.WARPERS if name in settings}
    sampling = Sampling(**warpers) if settings.get("do_sample") else None
    beam = {name: settings[name] for name in hf_settings.BEAM if name in settings and name != "num_return_sequences"}
    strategy = BeamHF(**beam, sampling=sampling) if beam.get("num_beams", 1) > 1 else sampling or Greedy()
    return strategy, {name: settings[name] for name in _RULES if name in settings}


def for_copies(strategy: Strategy, copies: int, limit: int) -> list[tuple[Strategy, int]]:
    """The requests that give one prompt so many outputs: each one's strategy, and how many of its outputs count.

    One request does if its strategy returns that many side by side. Otherwise each gives its first.
    """
    if type(strategy) is Sampling and strategy.n == 1:
        strategy = replace(strategy, n=copies)
    if sure_outputs(strategy, limit) >= copies:
        return [(strategy, copies)]
    return [(strategy, 1)] * copies


def taken(results: Sequence[Result], counts: Sequence[int]) -> list[tuple[Result, Output]]:
    """So many outputs of each result. These tools cannot leave a prompt out, so one that has failed raises."""
    for result, count in zip(results, counts, strict=True):
        if len(result.outputs) < count:
            cause = result.error or f"it has {len(result.outputs)} outputs, and {count} are needed"
            raise ValueError(f"the request {result.id} failed: {cause}")
    return [(result, one) for result, count in zip(results, counts, strict=True) for one in result.outputs[:count]]
