"""The strategy that does what HF's settings ask for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from decodelab.decoding.beam_hf import BeamHF
from decodelab.decoding.drafters import LONGEST_MATCH, NgramDrafter
from decodelab.decoding.greedy import Greedy
from decodelab.decoding.sampling import Sampling
from decodelab.decoding.speculative import MOST_DEPTH, Speculative
from decodelab.decoding.wrapper import Wrapper
from decodelab.engine.base import checks
from decodelab.engine.models import support
from decodelab.engine.protocol.branches import Branches
from decodelab.engine.protocol.rows import Rows, context_of
from decodelab.engine.protocol.strategy import Strategy
from decodelab.hf import settings as hf_settings
from decodelab.hf import stopping as hf_stopping
from decodelab.hf.to_the_end import ToTheEnd


def plain(settings: Mapping[str, Any], beams: int, sampling: Sampling | None) -> Greedy | Sampling | BeamHF:
    """The search, without a draft."""
    if sampling is not None and beams == 1:
        return sampling
    beam_settings = {name: settings[name] for name in hf_settings.BEAM if name != "num_beams" and name in settings}
    beam = BeamHF(beams, **beam_settings, sampling=sampling)
    return beam if beams > 1 else Greedy()


def speculative(settings: Mapping[str, Any], base: Greedy | Sampling | BeamHF) -> Strategy:
    """`base`, with a draft if one is asked for."""
    asked = [
        name
        for name in ("assistant_model", "prompt_lookup_num_tokens")
        if not hf_settings.is_off(name, settings.get(name))
    ]
    if not asked:
        return base
    if len(asked) > 1:
        raise ValueError("pass assistant_model or prompt_lookup_num_tokens, not both")
    if isinstance(base, BeamHF):
        raise ValueError(f"{asked[0]} cannot be used with beam search; HF would ignore it")
    if not hf_settings.is_off("guidance_scale", settings.get("guidance_scale")):
        raise ValueError(f"{asked[0]} cannot be used with guidance_scale, which cannot take back a rejected guess")
    if asked == ["prompt_lookup_num_tokens"]:
        longest = settings.get("max_matching_ngram_size", NgramDrafter.max_size)
        drafter = NgramDrafter(max_size=checks.integer("max_matching_ngram_size", longest, 1, LONGEST_MATCH))
        depth = checks.integer("prompt_lookup_num_tokens", settings["prompt_lookup_num_tokens"], 1, MOST_DEPTH)
        return Speculative(drafter, depth, base)
    assistant = settings["assistant_model"]
    own = hf_settings.stated(support.unwrapped(assistant).generation_config)
    if "num_assistant_tokens" in own:  # HF's heuristic schedule leaves its latest depth there
        own["num_assistant_tokens"] = min(int(own["num_assistant_tokens"]), MOST_DEPTH)
    own |= settings
    depth = checks.integer(
        "num_assistant_tokens", own.get("num_assistant_tokens", Speculative.num_draft_tokens), 1, MOST_DEPTH
    )
    schedules = ("constant", "heuristic", "heuristic_transient")
    schedule = checks.choice(
        "num_assistant_tokens_schedule", own.get("num_assistant_tokens_schedule", "constant"), schedules
    )
    return Speculative(assistant, depth, base, adaptive=schedule != "constant")


def one_row(
    model: Any, settings: Mapping[str, Any], base: Strategy, stopping: hf_stopping.Stopping, stateful: bool, length: int
) -> Strategy:
    """For each of HF's rows in lockstep, without beams.

    A finished row runs on as in HF, unless the model could not read it, or a `stateful` processor would have to.
    """
    sampling = replace(base, n=1) if isinstance(base, Sampling) else None
    pad = hf_settings.filler(settings, 1) if stopping.pads else None
    fits = length + stopping.options["max_new_tokens"] <= support.context(model.config, paged=True).tokens
    if stateful or not fits or not 0 <= (pad or 0) < support.vocab_size(model.config):
        return sampling or base
    return ToTheEnd(sampling, pad)


@dataclass(frozen=True)
class InvalidLogits(Wrapper):
    """For `remove_invalid_values`. A processor mends logits that hold NaN or infinity, so they fail no request."""

    def step_batch(self, rows: Rows) -> Branches:
        normaliser = context_of(rows).logits.normaliser  # by which the engine tells such logits after the step
        normaliser.nan_to_num_(math.nan, math.nan, math.nan)  # as in HF, such a row has no log-probabilities
        branches = self.base.step_batch(rows)
        normaliser.nan_to_num_(0.0)
        return replace(branches, score=branches.score.nan_to_num(0.0, 0.0, -math.inf))
