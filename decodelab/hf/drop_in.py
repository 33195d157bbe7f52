"""`decodelab.generate`: the arguments and the result of `model.generate`, from the engine."""

import contextlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from transformers import GenerationConfig

from decodelab.engine.architectures.whisper import hears
from decodelab.engine.base import checks
from decodelab.engine.core.input_processor import checked_type
from decodelab.engine.engine import Engine
from decodelab.engine.inputs.batch_row import Batch, BatchRow
from decodelab.engine.inputs.media import Media
from decodelab.engine.models import patches, support, wrappers
from decodelab.engine.models.shallow_copy import at_rest
from decodelab.engine.processors.processor import Processor
from decodelab.engine.protocol.strategy import Strategy, sure_outputs
from decodelab.hf import inputs as hf_inputs
from decodelab.hf import media as hf_media
from decodelab.hf import outputs as hf_outputs
from decodelab.hf import processors as hf_processors
from decodelab.hf import settings as hf_settings
from decodelab.hf import stopping as hf_stopping
from decodelab.hf import strategies as hf_strategies
from decodelab.hf import whisper as hf_whisper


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
        return hf_whisper.returned(output, own, settings, length, hf_settings.filler(settings, 1))
    if media and not media.has_ids and not inner.config.is_encoder_decoder:
        hf_media.count_without_embeddings(settings, settings["input_ids"].shape[1])
    return _run(engine, inner, settings, media, announced=False)


def _run(engine: Engine, model: Any, settings: Mapping[str, Any], media: Media | None, announced: bool) -> Any:
    """Generate, and return what HF would. If the prompts are `announced`, HF has already given them to the streamer."""
    beams = checks.integer("num_beams", settings.get("num_beams", 1), 1)
    has_encoder = model.config.is_encoder_decoder
    batch = hf_inputs.read(model, settings, media)
    prompt_ids = batch.decoder.ids
    filler = hf_settings.filler(settings, beams)
    stopping = hf_stopping.arrange(model, settings, prompt_ids.shape[1])
    processors = hf_processors.arrange(model, settings, batch, stopping)
    hf_search = "strategy" not in settings
    if hf_search:
        base = hf_strategies.plain(settings, beams, processors.sampling)
        strategy = hf_strategies.speculative(settings, base)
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
        strategy = base if beams > 1 else hf_strategies.one_row(model, settings, base, stopping, any(stateful), length)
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
        strategy = hf_strategies.InvalidLogits(base=strategy)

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
