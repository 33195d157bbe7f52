"""HF's logit processors for a call: as the engine's options where it has kernels, else as HF's own classes.

The engine runs its kernels, then Python, then sampling's kernels. To keep HF's order, every processor that HF puts
between two Python ones is therefore Python too.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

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


class Processors(NamedTuple):
    options: dict[str, Any]  # for the whole call
    python: list[list[Callable]]  # for each row
    sampling: Sampling | None  # with the rules that are left to it


class _Stage(NamedTuple):
    """One of HF's built-in processors, which can run in Python and perhaps as a kernel."""

    kind: type  # HF's class
    make: Callable[[int], Callable]  # the processor for a row of the batch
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
    own = {type(processor): processor for processor in reversed(given)}

    def of_row(row: int) -> list[Callable]:
        """The user's first processor of a built-in's exact class takes its place, and the others follow."""
        chain = [own[stage.kind] if stage.kind in own else stage.make(row) for stage in stages[kernels:]]
        for processor in given:
            if processor not in chain:
                chain.append(processor)
        return chain + [stage.make(row) for stage in last]

    return Processors(options, [of_row(row) for row in range(len(batch.inputs.ids))], sampling)


def _shared(kind: type, *arguments: Any, **options: Any) -> _Stage:
    """A processor that treats all rows alike, so that one serves the batch."""
    make = functools.cache(lambda: kind(*arguments))
    return _Stage(kind, lambda _: make(), options)


def _stages(model: Any, settings: Mapping[str, Any], batch: Batch, stopping: Stopping) -> Iterator[_Stage]:
    """The built-in processors that come before the user's, in HF's order."""
    own = checked_options({name: settings.get(name) for name in _OPTIONS})
    vocab = support.vocab_size(model.config)
    eos = list(hf_settings.special_ids(settings, "eos_token_id"))
    device = model.device
    length = batch.decoder.ids.shape[1]  # of the padded prompts
    sources = batch.inputs.ids

    def unless_eos_is_replaced(**options: Any) -> dict[str, Any]:
        """The kernels know only the ids that end an output."""
        return {} if stopping.replaces_eos else options

    if (scale := checks.finite("guidance_scale", settings.get("guidance_scale", 1))) != 1:
        yield _guidance(model, settings, scale, len(sources))
    if biases := own["sequence_bias"]:
        yield _shared(hf.SequenceBiasLogitsProcessor, dict(biases), sequence_bias=biases)
    if (reward := checks.positive("encoder_repetition_penalty", settings.get("encoder_repetition_penalty", 1))) != 1:
        yield _source_reward(reward, sources.to(device))
    if (penalty := own["repetition_penalty"]) != 1:
        kind = hf.RepetitionPenaltyLogitsProcessor
        skipped = batch.decoder.padding.int().argmin(1).tolist()
        yield _Stage(kind, lambda row: kind(penalty, skipped[row]), {"repetition_penalty": penalty})
    if size := own["no_repeat_ngram_size"]:
        yield _shared(hf.NoRepeatNGramLogitsProcessor, size, no_repeat_ngram_size=size)
    if size := checks.integer("encoder_no_repeat_ngram_size", settings.get("encoder_no_repeat_ngram_size", 0), 0):
        yield _source_ngrams(size, sources)
    if words := [list(word) for word in own["bad_words_ids"] if len(word) > 1 or word[0] not in eos]:
        yield _shared(hf.NoBadWordsLogitsProcessor, words, **unless_eos_is_replaced(bad_words_ids=words))

    total = checks.integer("min_length", settings.get("min_length", 0), 0)
    if "min_new_tokens" in settings:
        total = length + checks.integer("min_new_tokens", settings["min_new_tokens"], 0)
    least = unless_eos_is_replaced(min_new_tokens=min(max(0, total - length), stopping.options["max_new_tokens"]))
    if eos and total:
        yield _shared(hf.MinLengthLogitsProcessor, total, eos, device, **least)
    if eos and settings.get("min_new_tokens"):
        yield _shared(hf.MinNewTokensLengthLogitsProcessor, length, total - length, eos, device, **least)

    if allowed := own["prefix_allowed_tokens_fn"]:
        make = functools.partial(_constrained, allowed)
        yield _Stage(hf.PrefixConstrainedLogitsProcessor, make, {"prefix_allowed_tokens_fn": allowed})
    if (first := own["forced_bos_token_id"]) is not None:
        checks.integer("forced_bos_token_id", first, 0, vocab - 1)
        yield _shared(hf.ForcedBOSTokenLogitsProcessor, first, forced_bos_token_id=first)
    if final := checks.token_ids("forced_eos_token_id", settings.get("forced_eos_token_id")):
        checks.integer("forced_eos_token_id", max(final), 0, vocab - 1)
        at_limit = stopping.max_length == length + stopping.options["max_new_tokens"]
        options = {"forced_eos_token_id": final} if at_limit else {}
        yield _shared(hf.ForcedEOSTokenLogitsProcessor, stopping.max_length, list(final), device, **options)
    if checks.boolean("remove_invalid_values", settings.get("remove_invalid_values", False)):
        yield _shared(hf.InfNanRemoveLogitsProcessor)
    if (decay := settings.get("exponential_decay_length_penalty")) is not None:
        yield _shared(hf.ExponentialDecayLengthPenalty, _checked_decay(decay, eos, vocab), eos, length)
    if tokens := [token for token in own["suppress_tokens"] if token < vocab]:  # HF passes over the others
        yield _shared(hf.SuppressTokensLogitsProcessor, tokens, device, suppress_tokens=tokens)
    if tokens := [token for token in own["begin_suppress_tokens"] if token < vocab]:
        begin = length + 1 if length == 1 and first is not None else length  # after a forced BOS
        yield _shared(hf.SuppressTokensAtBeginLogitsProcessor, tokens, begin, device, begin_suppress_tokens=tokens)


def _last_stages(model: Any, settings: Mapping[str, Any]) -> tuple[list[_Stage], Sampling | None]:
    """The processors that come after the user's, and the sampling that is left."""
    stages = []
    beams = settings.get("num_beams", 1) > 1
    if (watermark := settings.get("watermarking_config")) is not None:
        stages.append(_watermark(model, watermark))
    shown = settings.get("return_dict_in_generate") and settings.get("output_scores")
    # A shift of a row's scores matters only if they are added up or returned.
    if checks.boolean("renormalize_logits", settings.get("renormalize_logits", False)) and (beams or shown):
        stages.append(_shared(hf.LogitNormalization))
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
        yield _shared(hf.TemperatureLogitsWarper, float(sampling.temperature))
    if top_h is not None:
        yield _shared(hf.TopHLogitsWarper, checks.finite("top_h", top_h))
    for kind, value, off in (
        (hf.TopKLogitsWarper, int(sampling.top_k or 0), 0),
        (hf.TopPLogitsWarper, sampling.top_p, 1),
        (hf.MinPLogitsWarper, sampling.min_p, 0),
        (hf.TypicalLogitsWarper, sampling.typical_p, 1),
        (hf.EpsilonLogitsWarper, sampling.epsilon_cutoff, 0),
        (hf.EtaLogitsWarper, sampling.eta_cutoff, 0),
    ):
        if value != off:
            yield _shared(kind, value, -float("inf"), keep)


def _watermark(model: Any, given: Any) -> _Stage:
    config = hf.GenerationConfig(watermarking_config=given).watermarking_config  # reads a dict, and checks it

    def make(_: int) -> Callable:
        return config.construct_processor(model.config.get_text_config().vocab_size, model.device)

    if isinstance(config, hf.WatermarkingConfig):  # it has no state, and a table of a million numbers
        shared = make(0)
        return _Stage(type(shared), lambda _: shared)
    return _Stage(hf.SynthIDTextWatermarkLogitsProcessor, make)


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
        return _Stage(kind, lambda _: kind(scale, model))
    vocab = support.vocab_size(model.config)
    ids = hf_inputs.checked_ids("negative_prompt_ids", settings["negative_prompt_ids"], vocab)
    if len(ids) not in (1, rows, rows * width):
        raise ValueError(f"negative_prompt_ids has {len(ids)} rows, and input_ids {rows}")
    given_mask = settings.get("negative_prompt_attention_mask")
    padding = hf_inputs.padding_of("negative_prompt_attention_mask", given_mask, ids)

    def by_row(values: Tensor) -> Tensor:
        """[rows, width, length]"""
        copies = rows * width // len(values)
        return values.to(model.device).repeat_interleave(copies, 0).unflatten(0, (rows, width))

    ids = by_row(ids)
    mask = by_row((~padding).long())
    return _Stage(kind, lambda row: kind(scale, model, ids[row], mask[row]))


# With only its own source, each of these two is a pure function of each row. A draft needs that, and the engine
# would not expect it of their classes.
def _source_reward(reward: float, sources: Tensor) -> _Stage:
    kind = hf.EncoderRepetitionPenaltyLogitsProcessor

    def make(row: int) -> Callable:
        return lambda ids, scores: kind(reward, sources[row].expand(len(ids), -1))(ids, scores)

    return _Stage(kind, make)


def _source_ngrams(size: int, sources: Tensor) -> _Stage:
    kind = hf.EncoderNoRepeatNGramLogitsProcessor
    return _Stage(kind, lambda row: kind(size, sources[row]).__call__)


def _constrained(allowed: Callable, row: int) -> Callable:
    def prefix_allowed_tokens_fn(ids: Tensor, scores: Tensor) -> Tensor:
        return hf.PrefixConstrainedLogitsProcessor(lambda _, path: allowed(row, path), len(ids))(ids, scores)

    return prefix_allowed_tokens_fn


def _checked_decay(decay: Any, eos: list[int], vocab: int) -> tuple[float, float]:
    name = "exponential_decay_length_penalty"
    if not isinstance(decay, list | tuple) or len(decay) != 2:
        raise TypeError(f"{name} must be a pair (start index, factor), not {decay!r}")
    if not eos or min(eos) < 0 or max(eos) >= vocab:
        raise ValueError(f"{name} needs an eos_token_id in the vocabulary")
    return checks.finite(f"the start of {name}", decay[0]), checks.finite(f"the factor of {name}", decay[1])
