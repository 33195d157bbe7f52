"""HF's logit processors for a call: as the engine's options where it has kernels, else as HF's own classes.

The engine runs its kernels, then Python, then sampling's kernels. To keep HF's order, every processor that HF puts
between two Python ones is therefore Python too.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import Tensor

from decodelab.decoding.sampling import Sampling
from decodelab.engine.base import checks
from decodelab.engine.inputs.options import checked_options
from decodelab.engine.models import support
from decodelab.hf import inputs as hf_inputs
from decodelab.hf import settings as hf_settings
from decodelab.hf.inputs import Batch
from decodelab.hf.stopping import Stopping, listed

_OPTIONS = (
    *("sequence_bias", "repetition_penalty", "no_repeat_ngram_size", "bad_words_ids", "prefix_allowed_tokens_fn"),
    *("forced_bos_token_id", "suppress_tokens", "begin_suppress_tokens"),
)

# The classes of the stages that are made for HF's whole batch, and so cannot serve the rows of another search.
_FOR_HF_ROWS = (
    *(hf.UnbatchedClassifierFreeGuidanceLogitsProcessor, hf.SynthIDTextWatermarkLogitsProcessor),
    *(hf.EncoderRepetitionPenaltyLogitsProcessor, hf.EncoderNoRepeatNGramLogitsProcessor),
    *(hf.RepetitionPenaltyLogitsProcessor, hf.PrefixConstrainedLogitsProcessor),
)


class Processors(NamedTuple):
    options: dict[str, Any]
    sampling: Sampling | None  # with the rules that are left to it


class _Stage(NamedTuple):
    """One of HF's built-in processors, which can run in Python and perhaps as a kernel."""

    kind: type  # HF's class
    make: Callable[[], Callable]  # the processor, for the whole batch
    options: Mapping[str, Any] | None = None  # the engine's that do the same, if it has any


def arrange(model: Any, settings: Mapping[str, Any], batch: Batch, stopping: Stopping) -> Processors:
    given = listed(settings.get("logits_processor"))
    kinds = {type(one) for one in checked_options({"logits_processor": given})["logits_processor"]}
    if hf.MinNewTokensLengthLogitsProcessor in kinds:  # one kernel stands for both
        kinds.add(hf.MinLengthLogitsProcessor)
    stages = list(_stages(model, settings, batch, stopping))
    kernels = next((i for i, stage in enumerate(stages) if not stage.options or stage.kind in kinds), len(stages))
    options = dict.fromkeys((*_OPTIONS, "forced_eos_token_id"))  # None also clears what the model ships with
    for stage in stages[:kernels]:
        options |= stage.options or {}
    last, sampling = _last_stages(model, settings)

    # The user's first processor of a built-in's exact class takes its place, and the others follow.
    own = {type(processor): processor for processor in reversed(given)}
    for stage in (*stages[kernels:], *last):
        if "strategy" in settings and stage.kind in _FOR_HF_ROWS and stage.kind not in own:
            raise ValueError(
                f"these settings need a {stage.kind.__name__} for HF's rows, which strategy= does not keep"
            )
    chain = [own[stage.kind] if stage.kind in own else stage.make() for stage in stages[kernels:]]
    for processor in given:
        if processor not in chain:
            chain.append(processor)
    chain += [stage.make() for stage in last]
    return Processors(options | checked_options({"logits_processor": chain}), sampling)


def _stage(kind: type, *arguments: Any, **options: Any) -> _Stage:
    return _Stage(kind, functools.partial(kind, *arguments), options)


def _stages(model: Any, settings: Mapping[str, Any], batch: Batch, stopping: Stopping) -> Iterator[_Stage]:
    """The built-in processors that come before the user's, in HF's order."""
    own = checked_options({name: settings.get(name) for name in _OPTIONS})
    vocab = support.vocab_size(model.config)
    eos = list(hf_settings.special_ids(settings, "eos_token_id"))
    device = model.device
    length = batch.decoder.ids.shape[1]  # of the padded prompts
    sources, width = batch.inputs.ids, hf_settings.width(settings)

    def unless_eos_is_replaced(**options: Any) -> dict[str, Any]:
        """The kernels know only the ids that end an output."""
        return {} if stopping.replaces_eos else options

    if (scale := checks.finite("guidance_scale", settings.get("guidance_scale", 1))) != 1:
        yield _guidance(model, settings, scale, len(sources))
    if biases := own["sequence_bias"]:
        yield _stage(hf.SequenceBiasLogitsProcessor, dict(biases), sequence_bias=biases)
    if (reward := checks.positive("encoder_repetition_penalty", settings.get("encoder_repetition_penalty", 1))) != 1:
        yield _stage(hf.EncoderRepetitionPenaltyLogitsProcessor, reward, sources.to(device).repeat_interleave(width, 0))
    if (penalty := own["repetition_penalty"]) != 1:
        make = functools.partial(
            _repetition_penalty, penalty, batch.decoder.padding.repeat_interleave(width, 0), device
        )
        yield _Stage(hf.RepetitionPenaltyLogitsProcessor, make, {"repetition_penalty": penalty})
    if size := own["no_repeat_ngram_size"]:
        yield _stage(hf.NoRepeatNGramLogitsProcessor, size, no_repeat_ngram_size=size)
    if size := checks.integer("encoder_no_repeat_ngram_size", settings.get("encoder_no_repeat_ngram_size", 0), 0):
        yield _stage(hf.EncoderNoRepeatNGramLogitsProcessor, size, sources)
    if words := [list(word) for word in own["bad_words_ids"] if len(word) > 1 or word[0] not in eos]:
        yield _stage(hf.NoBadWordsLogitsProcessor, words, **unless_eos_is_replaced(bad_words_ids=words))

    total = checks.integer("min_length", settings.get("min_length", 0), 0)
    if "min_new_tokens" in settings:
        total = length + checks.integer("min_new_tokens", settings["min_new_tokens"], 0)
    least = unless_eos_is_replaced(min_new_tokens=min(max(0, total - length), stopping.options["max_new_tokens"]))
    if eos and total:
        yield _stage(hf.MinLengthLogitsProcessor, total, eos, device, **least)
    if eos and settings.get("min_new_tokens"):
        yield _stage(hf.MinNewTokensLengthLogitsProcessor, length, total - length, eos, device, **least)

    if allowed := own["prefix_allowed_tokens_fn"]:
        yield _stage(hf.PrefixConstrainedLogitsProcessor, allowed, width, prefix_allowed_tokens_fn=allowed)
    if (first := own["forced_bos_token_id"]) is not None:
        checks.integer("forced_bos_token_id", first, 0, vocab - 1)
        yield _stage(hf.ForcedBOSTokenLogitsProcessor, first, forced_bos_token_id=first)
    if final := checks.token_ids("forced_eos_token_id", settings.get("forced_eos_token_id")):
        checks.integer("forced_eos_token_id", max(final), 0, vocab - 1)
        at_limit = stopping.max_length == length + stopping.options["max_new_tokens"]
        options = {"forced_eos_token_id": final} if at_limit else {}
        yield _stage(hf.ForcedEOSTokenLogitsProcessor, stopping.max_length, list(final), device, **options)
    if checks.boolean("remove_invalid_values", settings.get("remove_invalid_values", False)):
        yield _stage(hf.InfNanRemoveLogitsProcessor)
    if (decay := settings.get("exponential_decay_length_penalty")) is not None:
        yield _stage(hf.ExponentialDecayLengthPenalty, _checked_decay(decay, eos, vocab), eos, length)
    if tokens := [token for token in own["suppress_tokens"] if token < vocab]:  # HF passes over the others
        yield _stage(hf.SuppressTokensLogitsProcessor, tokens, device, suppress_tokens=tokens)
    if tokens := [token for token in own["begin_suppress_tokens"] if token < vocab]:
        begin = length + 1 if length == 1 and first is not None else length  # after a forced BOS
        yield _stage(hf.SuppressTokensAtBeginLogitsProcessor, tokens, begin, device, begin_suppress_tokens=tokens)


def _last_stages(model: Any, settings: Mapping[str, Any]) -> tuple[list[_Stage], Sampling | None]:
    """The processors that come after the user's, and the sampling that is left."""
    stages = []
    beams = settings.get("num_beams", 1) > 1
    if (watermark := settings.get("watermarking_config")) is not None:
        stages.append(_watermark(model, watermark))
    shown = settings.get("return_dict_in_generate") and settings.get("output_scores")
    # A shift of a row's scores matters only if they are added up or returned.
    if checks.boolean("renormalize_logits", settings.get("renormalize_logits", False)) and (beams or shown):
        stages.append(_stage(hf.LogitNormalization))
    if not checks.boolean("do_sample", settings.get("do_sample", False)):
        return stages, None
    count = 1 if beams else hf_settings.width(settings)
    sampling = Sampling(n=count, **{name: settings[name] for name in hf_settings.WARPERS if name in settings})
    if not (stages or "top_h" in settings) or not sampling.temperature:
        return stages, sampling
    keep = 1 + max(1, len(hf_settings.special_ids(settings, "eos_token_id"))) if beams else 1
    return [*_warpers(sampling, settings.get("top_h"), keep), *stages], Sampling(n=count)


def _warpers(sampling: Sampling, top_h: float | None, keep: int) -> Iterator[_Stage]:
    if sampling.temperature != 1:
        yield _stage(hf.TemperatureLogitsWarper, float(sampling.temperature))
    if top_h is not None:
        yield _stage(hf.TopHLogitsWarper, checks.finite("top_h", top_h))
    for kind, value, off in (
        (hf.TopKLogitsWarper, int(sampling.top_k or 0), 0),
        (hf.TopPLogitsWarper, sampling.top_p, 1),
        (hf.MinPLogitsWarper, sampling.min_p, 0),
        (hf.TypicalLogitsWarper, sampling.typical_p, 1),
        (hf.EpsilonLogitsWarper, sampling.epsilon_cutoff, 0),
        (hf.EtaLogitsWarper, sampling.eta_cutoff, 0),
    ):
        if value != off:
            yield _stage(kind, value, -float("inf"), keep)


def _watermark(model: Any, given: Any) -> _Stage:
    config = hf.GenerationConfig(watermarking_config=given).watermarking_config  # reads a dict, and checks it

    plain = isinstance(config, hf.WatermarkingConfig)
    kind = hf.WatermarkLogitsProcessor if plain else hf.SynthIDTextWatermarkLogitsProcessor
    return _Stage(kind, lambda: config.construct_processor(model.config.get_text_config().vocab_size, model.device))


def _guidance(model: Any, settings: Mapping[str, Any], scale: float, rows: int) -> _Stage:
    if model.config.is_encoder_decoder and model.config.model_type != "bart":  # which makes up its decoder's input
        raise ValueError(
            "guidance_scale does not work for this encoder-decoder, here or in HF; an Engine takes Guidance"
        )
    kind = hf.UnbatchedClassifierFreeGuidanceLogitsProcessor
    width = hf_settings.width(settings)
    if "negative_prompt_ids" not in settings:
        if "negative_prompt_attention_mask" in settings:
            raise ValueError("negative_prompt_attention_mask needs negative_prompt_ids")
        return _stage(kind, scale, model)
    vocab = support.vocab_size(model.config)
    ids = hf_inputs.checked_ids("negative_prompt_ids", settings["negative_prompt_ids"], vocab)
    if len(ids) not in (1, rows, rows * width):
        raise ValueError(f"negative_prompt_ids has {len(ids)} rows, and input_ids {rows}")
    given_mask = settings.get("negative_prompt_attention_mask")
    padding = hf_inputs.padding_of("negative_prompt_attention_mask", given_mask, ids)

    copies = rows * width // len(ids)
    return _stage(
        kind, scale, model, *(part.to(model.device).long().repeat_interleave(copies, 0) for part in (ids, ~padding))
    )


def _repetition_penalty(penalty: float, padding: Tensor, device: torch.device) -> Callable:
    """It skips each row's left padding. The last token stands in for that, since a token is penalised only once."""
    penalised, skipped = hf.RepetitionPenaltyLogitsProcessor(penalty), padding.cumprod(1).sum(1, True).to(device)

    def repetition_penalty(ids: Tensor, scores: Tensor) -> Tensor:
        return penalised(ids.where(torch.arange(ids.shape[1], device=device) >= skipped, ids[:, -1:]), scores)

    return repetition_penalty


def _checked_decay(decay: Any, eos: list[int], vocab: int) -> tuple[float, float]:
    name = "exponential_decay_length_penalty"
    if not isinstance(decay, list | tuple) or len(decay) != 2:
        raise TypeError(f"{name} must be a pair (start index, factor), not {decay!r}")
    if not eos or min(eos) < 0 or max(eos) >= vocab:
        raise ValueError(f"{name} needs an eos_token_id in the vocabulary")
    return checks.finite(f"the start of {name}", decay[0]), checks.finite(f"the factor of {name}", decay[1])
