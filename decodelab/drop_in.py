"""`decodelab.generate`: the arguments and the result of `model.generate`, from the engine."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitNormalization

from decodelab import hf_outputs, hf_settings
from decodelab.decoding.beam_hf import BeamHF
from decodelab.decoding.drafters import LONGEST_MATCH, NgramDrafter
from decodelab.decoding.greedy import Greedy
from decodelab.decoding.sampling import Sampling
from decodelab.decoding.speculative import MOST_DEPTH, Speculative
from decodelab.engine import checks, families
from decodelab.engine.callbacks import Processor, stop_criterion
from decodelab.engine.engine import Engine
from decodelab.engine.options import checked_options
from decodelab.engine.request import Request
from decodelab.engine.strategy import Strategy

_DEFAULT_NEW_TOKENS = 20

_engines: weakref.WeakKeyDictionary[Any, Engine] = weakref.WeakKeyDictionary()


def generate(
    model: Any,
    inputs: Tensor | None = None,
    generation_config: GenerationConfig | None = None,
    *,
    input_ids: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """What `model.generate` does, in its place or as its `custom_generate`. docs/generate.md lists the arguments."""
    # `attention_mask` stays among the kwargs: HF would pass a named parameter twice to a `custom_generate`.
    engine, settings = _engine_for(model), hf_settings.resolve(model, generation_config, kwargs)
    if inputs is not None and input_ids is not None:
        raise ValueError("pass the prompts as inputs or as input_ids, not both")
    ids = _checked_ids(input_ids if inputs is None else inputs, settings, model.device)
    mask, has_encoder = settings.get("attention_mask"), model.config.is_encoder_decoder
    beams, each = (checks.integer(name, settings.get(name, 1), 1) for name in ("num_beams", "num_return_sequences"))
    if prepared := hf_settings.is_prepared(generation_config):
        ids = hf_settings.hf_caller()["inputs_tensor"] if has_encoder else ids[:: max(beams, each)]
        mask = torch.ones_like(ids) if mask is None else mask[:: max(beams, each)]

    # HF takes any integers here, such as an EOS id of -1 that never comes.
    eos, pad = (checks.token_ids(name, settings.get(name), -(2**31)) for name in ("eos_token_id", "pad_token_id"))
    padding = _padding(ids, mask, pad[0] if pad and pad[0] not in eos and not has_encoder else None, has_encoder)
    filler, start = _filler(pad, eos, beams), _start_token(settings) if has_encoder else None
    front = ids if start is None else torch.full_like(ids[:, :1], start)  # what HF's sequences begin with

    strategy = _speculative(settings, _strategy(settings, beams, each))
    options = _options(settings, front.shape[1], families.context(model.config, paged=False).tokens)
    options["eos_token_id"] = [token for token in eos if 0 <= token < families.vocab_size(model.config)]
    options["decoder_start_token_id"] = start
    callbacks = _callbacks(settings)
    requests = [
        Request(row[~gaps].tolist(), **({} if has_encoder else _with_padding(callbacks, row, gaps)))
        for row, gaps in zip(ids.cpu(), padding, strict=True)
    ]
    options |= callbacks
    seed = None if settings.get("do_sample") else 0  # as in HF, only sampling moves torch's generator
    if (streamer := settings.get("streamer")) is None:
        results = engine.generate(requests, strategy, seed=seed, **options)
    elif beams > 1:
        raise ValueError("streamer cannot be used with beam search, as in HF")
    else:
        if not prepared:  # else HF has done it
            streamer.put(front.repeat_interleave(each, 0).cpu())
        try:
            events = engine.stream(requests, strategy, seed=seed, **options)
            with contextlib.closing(events):
                results = hf_outputs.feed(streamer, events, len(requests), each, filler)
        finally:
            streamer.end()  # or a reader in another thread would wait for good
    for row, result in enumerate(results):
        if result.error or (beams == 1 and len(result.outputs) < each):
            raise ValueError(f"row {row} of input_ids: {result.error or 'every continuation of a sample was banned'}")
    return hf_outputs.assemble(front, results, settings, each, filler, has_encoder)


def _engine_for(model: Any) -> Engine:
    """One engine for each model. It refers to the model weakly, and so goes when the model does."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"unsupported model: expected a transformers model, not {type(model).__name__}")
    if model not in _engines:
        _engines[model] = Engine(weakref.proxy(model))
    return _engines[model]


def _filler(pad: tuple[int, ...], eos: tuple[int, ...], beams: int) -> int:
    """What short rows are filled with. HF's beam search takes a pad id of 0 for a missing one."""
    if beams == 1:
        return (*pad, *eos, 0)[0]
    if not eos:
        return -1
    return pad[0] if pad and pad[0] else eos[0]


def _start_token(settings: Mapping[str, Any]) -> int:
    return checks.integer(
        "decoder_start_token_id", settings.get("decoder_start_token_id", settings.get("bos_token_id")), 0
    )


def _strategy(settings: Mapping[str, Any], beams: int, each: int) -> Greedy | Sampling | BeamHF:
    sampling = None
    if checks.boolean("do_sample", settings.get("do_sample", False)):
        warpers = {name: settings[name] for name in hf_settings.WARPERS if name in settings}
        sampling = Sampling(n=each if beams == 1 else 1, **warpers)
        if beams == 1:
            return sampling
    beam = BeamHF(
        beams, **{name: settings[name] for name in hf_settings.BEAM[1:] if name in settings}, sampling=sampling
    )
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
    if asked == ["prompt_lookup_num_tokens"]:
        longest = checks.integer(
            "max_matching_ngram_size", settings.get("max_matching_ngram_size", NgramDrafter.max_size), 1, LONGEST_MATCH
        )
        return Speculative(NgramDrafter(longest), checks.integer(asked[0], settings[asked[0]], 1, MOST_DEPTH), base)
    assistant = settings["assistant_model"]
    own = hf_settings.stated(families.unwrapped(assistant).generation_config)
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


def _options(settings: Mapping[str, Any], length: int, context: int) -> dict[str, Any]:
    """`length` is the padded prompt's."""
    full = bool(settings.get("return_dict_in_generate"))
    return {
        **{name: settings.get(name) for name in hf_settings.PASSED_ON},
        **{name: full and bool(settings.get(name)) for name in ("output_scores", "output_logits")},
        **_lengths(settings, length, context),
        "forced_bos_token_id": settings.get("forced_bos_token_id") if length == 1 else None,  # HF counts the padding
        "trace": full and settings.get("num_beams", 1) > 1,  # for beam_indices
    }


def _callbacks(settings: Mapping[str, Any]) -> dict[str, Any]:
    names = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "stop_strings")
    callbacks = checked_options({name: settings.get(name) for name in names})
    if settings.get("renormalize_logits"):
        if settings.get("do_sample") and (settings.get("num_beams", 1) > 1 or settings.get("output_scores")):
            raise ValueError("renormalize_logits is not supported for beam sampling, or the scores of sampling")
        callbacks["logits_processor"] += (LogitNormalization(),)
    if strings := callbacks.pop("stop_strings"):
        if "tokenizer" not in settings:
            raise ValueError("stop_strings needs the argument tokenizer=")
        callbacks["stopping_criteria"] += (stop_criterion(settings["tokenizer"], strings, len(settings["tokenizer"])),)
    return callbacks


def _with_padding(callbacks: Mapping[str, Any], row: Tensor, gaps: Tensor) -> Mapping[str, Any]:
    """A padded row's own callbacks. They see it as it was given, since many count from the padded prompt's end."""
    if not gaps.any() or not any(callbacks.values()):
        return {}
    size = int((~gaps).sum())

    def restored(ids: Tensor) -> Tensor:
        return torch.cat([row.to(ids.device).expand(*ids.shape[:-1], -1), ids[..., size:]], -1)

    def padded(callback: Callable) -> Callable:
        if isinstance(callback, Processor):
            return callback
        return functools.wraps(callback, updated=())(lambda ids, scores: callback(restored(ids), scores))

    allowed = callbacks["prefix_allowed_tokens_fn"]
    return {
        **{name: [padded(one) for one in callbacks[name]] for name in ("logits_processor", "stopping_criteria")},
        "prefix_allowed_tokens_fn": allowed and (lambda batch, ids: allowed(batch, restored(ids))),
    }


def _checked_ids(ids: Tensor | None, settings: Mapping[str, Any], device: torch.device) -> Tensor:
    if ids is None:
        if "bos_token_id" not in settings:
            raise ValueError("input_ids is needed, since there is no bos_token_id to start from")
        return torch.tensor([[settings["bos_token_id"]]], device=device)
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"input_ids must be a tensor of integers, not {getattr(ids, 'dtype', type(ids).__name__)}")
    if ids.ndim != 2 or not len(ids):
        raise ValueError(f"input_ids must have the shape [batch, length], not {list(ids.shape)}")
    return ids.long()


def _padding(ids: Tensor, mask: Tensor | None, pad: int | None, has_encoder: bool) -> Tensor:
    """Where `ids` are padding, on the CPU. Without a mask, HF takes every `pad` for it."""
    if mask is None:
        mask = torch.ones_like(ids) if pad is None else ids != pad
    if not isinstance(mask, Tensor) or mask.shape != ids.shape:
        raise ValueError(f"attention_mask must be a tensor of input_ids' shape, {list(ids.shape)}")
    padding = mask.cpu() == 0
    late = (padding[:, -1:].any(1) & ~padding.all(1)).nonzero()[:, 0].tolist()
    if late and not has_encoder:
        raise ValueError(f'row {late[0]} of input_ids ends in padding; pad on the left (padding_side="left")')
    return padding


def _lengths(settings: Mapping[str, Any], length: int, context: int) -> dict[str, Any]:
    """HF's totals count the padded prompt, and its limits on new tokens override them."""
    if "max_new_tokens" in settings:
        most = checks.integer("max_new_tokens", settings["max_new_tokens"], 1)
    elif "max_length" in settings:
        most = checks.integer("max_length", settings["max_length"], 1) - length
        if most < 1:
            raise ValueError(f"max_length={settings['max_length']} leaves no room after a prompt of {length} tokens")
    else:
        most = max(1, min(_DEFAULT_NEW_TOKENS, context - length))
    least = checks.integer("min_length", settings.get("min_length", 0), 0) - length
    least = checks.integer("min_new_tokens", settings.get("min_new_tokens", max(0, least)), 0)
    return {"max_new_tokens": most, "min_new_tokens": min(least, most)}
