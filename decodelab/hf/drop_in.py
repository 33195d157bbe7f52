"""`decodelab.generate`: the arguments and the result of `model.generate`, from the engine."""

import contextlib
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from transformers import GenerationConfig

from decodelab.decoding.beam_hf import BeamHF
from decodelab.decoding.drafters import LONGEST_MATCH, NgramDrafter
from decodelab.decoding.greedy import Greedy
from decodelab.decoding.sampling import Sampling
from decodelab.decoding.speculative import MOST_DEPTH, Speculative
from decodelab.decoding.wrapper import Wrapper
from decodelab.engine.architectures.whisper import hears
from decodelab.engine.base import checks
from decodelab.engine.core.input_processor import checked_type
from decodelab.engine.engine import Engine
from decodelab.engine.inputs.batch_row import Batch, BatchRow
from decodelab.engine.inputs.media import Media
from decodelab.engine.models import patches, support, wrappers
from decodelab.engine.models.shallow_copy import at_rest
from decodelab.engine.processors.processor import Processor
from decodelab.engine.protocol.branches import Branches
from decodelab.engine.protocol.rows import Rows, context_of
from decodelab.engine.protocol.strategy import Strategy, sure_outputs
from decodelab.hf import inputs as hf_inputs
from decodelab.hf import media as hf_media
from decodelab.hf import outputs as hf_outputs
from decodelab.hf import processors as hf_processors
from decodelab.hf import settings as hf_settings
from decodelab.hf import stopping as hf_stopping
from decodelab.hf import whisper as hf_whisper
from decodelab.hf.to_the_end import ToTheEnd


def generate(
    model: Any,
    inputs: Tensor | None = None,
    generation_config: GenerationConfig | None = None,
    logits_processor: Sequence[Callable] | None = None,
    stopping_criteria: Sequence[Callable] | None = None,
    prefix_allowed_tokens_fn: Callable[[int, Tensor], list[int]] | None = None,
    synced_gpus: bool | None = None,
    assistant_model: Any = None,
    streamer: Any = None,
    negative_prompt_ids: Tensor | None = None,
    negative_prompt_attention_mask: Tensor | None = None,
    custom_generate: str | Callable | None = None,
    *,
    strategy: Strategy | None = None,
    **kwargs: Any,
) -> Any:
    """What `model.generate` does, in its place or as its `custom_generate`. docs/generate.md lists the arguments."""
    # The model's inputs stay among the kwargs: HF would pass a named parameter twice to a `custom_generate`.
    if inputs is not None and kwargs.get("input_ids") is not None:
        raise ValueError("pass the prompts as inputs or as input_ids, not both")
    arguments = kwargs | {
        "input_ids": kwargs.get("input_ids") if inputs is None else inputs,
        "logits_processor": logits_processor,
        "stopping_criteria": stopping_criteria,
        "prefix_allowed_tokens_fn": prefix_allowed_tokens_fn,
        "synced_gpus": synced_gpus,
        "assistant_model": assistant_model,
        "streamer": streamer,
        "negative_prompt_ids": negative_prompt_ids,
        "negative_prompt_attention_mask": negative_prompt_attention_mask,
        "custom_generate": None if custom_generate is generate else custom_generate,
        "strategy": None if strategy is None else checked_type(strategy),
    }
    inner = support.unwrapped(model)
    engine = engine_of(inner)
    if not patches.is_shipped(inner.prepare_inputs_for_generation):
        raise ValueError(
            "unsupported model: its prepare_inputs_for_generation is not transformers' own, and the engine never calls "
            "it. Change the inputs in its forward method instead; an Engine runs the model without that step"
        )
    shipped = getattr(model, "generation_config", inner.generation_config)  # a PeftModel may have one of its own
    settings = hf_settings.resolve(inner, shipped, generation_config, arguments)
    media = hf_media.read(inner, settings)
    if hf_settings.is_prepared(generation_config):  # HF has done all that follows
        return _run(engine, inner, settings, media, announced=True)
    if media and hears(inner.config):
        own = hf_whisper.own_settings(shipped, generation_config, kwargs)
        if strategy is None:
            hf_whisper.choose_search(settings, kwargs.get("temperature"))
        length = hf_whisper.set_prompts(engine, inner, own, settings, media)
        output = _run(engine, inner, settings, media, announced=False)
        return hf_whisper.returned(output, own, settings, length, _filler(settings, 1))
    if media and not media.has_ids and not inner.config.is_encoder_decoder:
        hf_media.count_without_embeddings(settings, settings["input_ids"].shape[1])
    return _run(engine, inner, settings, media, announced=False)


def _run(engine: Engine, model: Any, settings: Mapping[str, Any], media: Media | None, announced: bool) -> Any:
    """Generate, and return what HF would. If the prompts are `announced`, HF has already given them to the streamer."""
    beams = checks.integer("num_beams", settings.get("num_beams", 1), 1)
    has_encoder = model.config.is_encoder_decoder
    batch = hf_inputs.read(model, settings, media)
    prompt_ids = batch.decoder.ids
    filler = _filler(settings, beams)
    stopping = hf_stopping.arrange(model, settings, prompt_ids.shape[1])
    processors = hf_processors.arrange(model, settings, batch, stopping)
    hf_search = "strategy" not in settings
    if hf_search:
        base = _strategy(settings, beams, processors.sampling)
        strategy = _speculative(settings, base)
    else:
        strategy = base = settings["strategy"]
    usual = 1 if hf_search else sure_outputs(strategy, stopping.options["max_new_tokens"])
    each = checks.integer("num_return_sequences", settings.get("num_return_sequences", usual), 1)
    if announced and hears(model.config) and not hf_search and each > 1:
        raise ValueError(
            f"Whisper's own generate takes one output for each clip, and {type(strategy).__name__} gives {each}; "
            "call decodelab.generate(model, ...) directly"
        )

    # Python that may tell rows apart must see the whole batch at each step. A draft serves only a single row then.
    hooked, alone = _is_hooked(engine), len(prompt_ids) * each == 1
    stateful = [isinstance(one, Processor) for one in processors.options["logits_processor"]]
    sees_rows = (
        not all(stateful) or processors.options["prefix_allowed_tokens_fn"] or stopping.options["stopping_criteria"]
    )
    lockstep = hf_search and bool(hooked or sees_rows) and (strategy is base or not alone)
    drops_draft, copies = lockstep and strategy is not base, each if lockstep and beams == 1 else 1
    if lockstep:
        length = (batch.decoder if has_encoder else batch.inputs).ids.shape[1]
        strategy = base if beams > 1 else _one_row(model, settings, base, stopping, any(stateful), length)
    requests = _requests(
        batch,
        has_encoder,
        copies=copies,
        filler=filler,
        tokenizer=settings.get("tokenizer"),
        lockstep=lockstep,
        hf_search=hf_search,
    )
    if settings.get("remove_invalid_values"):
        strategy = _InvalidLogits(base=strategy)

    full = bool(settings.get("return_dict_in_generate"))
    options = {
        **stopping.options,
        **processors.options,
        **{name: full and bool(settings.get(name)) for name in ("output_scores", "output_logits")},
        "decoder_start_token_id": requests[0].decoder_prompt[0] if has_encoder else None,
        "trace": full and beams > 1,  # for beam_indices
    }
    seed = 0 if hf_search and not settings.get("do_sample") else None  # as in HF, only sampling moves torch's generator
    if (streamer := settings.get("streamer")) is None:
        results = engine.generate(requests, strategy, seed=seed, **options)
    elif beams > 1:
        raise ValueError("streamer cannot be used with beam search, as in HF")
    else:
        if not announced:
            streamer.put(prompt_ids.repeat_interleave(each, 0).cpu())
        try:
            events = engine.stream(requests, strategy, seed=seed, **options)
            with contextlib.closing(events):
                results = hf_outputs.feed(streamer, events, requests=len(requests), each=each // copies, filler=filler)
        finally:
            streamer.end()  # or a reader in another thread would wait for good
    if drops_draft:
        engine.stats.slow_paths.append(
            "the draft is not used, since callbacks or hooks see the whole batch at each step"
        )
    for request, result in zip(requests, results, strict=True):
        if result.error or (beams == 1 and len(result.outputs) < each // copies):
            few = f"{type(strategy).__name__} has given {len(result.outputs)} outputs, and {each} are needed"
            cause = result.error or ("every continuation of a sample was banned" if hf_search else few)
            raise ValueError(f"row {request.prompt_number} of input_ids: {cause}")
    ids = prompt_ids.repeat_interleave(copies, 0)
    return hf_outputs.assemble(ids, results, settings, each=each // copies, filler=filler, has_encoder=has_encoder)


class _Kept:
    """A model's engine. Only the model holds it, since a hook or a patch may lead from the engine back to the model."""

    def __init__(self, model: Any) -> None:
        self.model, self.engine = weakref.ref(model), Engine(weakref.proxy(model))

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A deep copy or a pickle of the model has None in its place."""
        return type(None), ()


def engine_of(model: Any) -> Engine:
    """The engine that `generate` keeps for `model`, for as long as the model lives."""
    model = support.unwrapped(model)
    with at_rest():
        kept = vars(model).get(wrappers.ENGINE)
        if kept is None or kept.model() is not model:  # a shallow copy has its original's
            kept = vars(model)[wrappers.ENGINE] = _Kept(model)
        return kept.engine


def _is_hooked(engine: Engine) -> bool:
    with engine._core.lock.held():
        return engine._core.current_runner().model.sees_shapes


def _requests(given: hf_inputs.Batch, has_encoder: bool, copies: int, **more: Any) -> list[BatchRow]:
    """Each prompt's `copies` times."""
    decoder = given.decoder if has_encoder else given.inputs
    parts = (part.cpu().numpy().repeat(copies, 0) for part in (*given.inputs, *decoder))
    sources, source_padding, ids, padding = parts
    batch = Batch(
        ids=ids,
        padding=padding,
        sources=sources if has_encoder else None,
        source_padding=source_padding if has_encoder else None,
        copies=copies,
        media=given.media,
        **more,
    )
    return [BatchRow(batch, row) for row in range(len(ids))]


def _one_row(
    model: Any, settings: Mapping[str, Any], base: Strategy, stopping: hf_stopping.Stopping, stateful: bool, length: int
) -> Strategy:
    """For each of HF's rows in lockstep, without beams.

    A finished row runs on as in HF, unless the model could not read it, or a `stateful` processor would have to.
    """
    sampling = replace(base, n=1) if isinstance(base, Sampling) else None
    pad = _filler(settings, 1) if stopping.pads else None
    fits = length + stopping.options["max_new_tokens"] <= support.context(model.config, paged=True).tokens
    if stateful or not fits or not 0 <= (pad or 0) < support.vocab_size(model.config):
        return sampling or base
    return ToTheEnd(sampling, pad)


def _filler(settings: Mapping[str, Any], beams: int) -> int:
    """What short rows are filled with. HF's beam search takes a pad id of 0 for a missing one."""
    eos, pad = (hf_settings.special_ids(settings, name) for name in ("eos_token_id", "pad_token_id"))
    if beams == 1:
        return (*pad, *eos, 0)[0]
    if not eos:
        return -1
    return pad[0] if pad and pad[0] else eos[0]


def _strategy(settings: Mapping[str, Any], beams: int, sampling: Sampling | None) -> Greedy | Sampling | BeamHF:
    if sampling is not None and beams == 1:
        return sampling
    beam_settings = {name: settings[name] for name in hf_settings.BEAM if name != "num_beams" and name in settings}
    beam = BeamHF(beams, **beam_settings, sampling=sampling)
    return beam if beams > 1 else Greedy()


def _speculative(settings: Mapping[str, Any], base: Greedy | Sampling | BeamHF) -> Strategy:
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


@dataclass(frozen=True)
class _InvalidLogits(Wrapper):
    """For `remove_invalid_values`. A processor mends logits that hold NaN or infinity, so they fail no request."""

    def step_batch(self, rows: Rows) -> Branches:
        normaliser = context_of(rows).logits.normaliser  # by which the engine tells such logits after the step
        normaliser.nan_to_num_(math.nan, math.nan, math.nan)  # as in HF, such a row has no log-probabilities
        branches = self.base.step_batch(rows)
        normaliser.nan_to_num_(0.0)
        return replace(branches, score=branches.score.nan_to_num(0.0, 0.0, -math.inf))
