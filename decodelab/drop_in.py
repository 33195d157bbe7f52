"""`decodelab.generate`: the arguments and the result of `model.generate`, from the engine."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, StopStringCriteria

from decodelab import hf_outputs, hf_settings
from decodelab.decoding.beam_hf import BeamHF
from decodelab.decoding.greedy import Greedy
from decodelab.decoding.sampling import Sampling
from decodelab.engine import checks
from decodelab.engine.callbacks import Processor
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
    ids, mask = (
        _checked_ids(input_ids if inputs is None else inputs, settings, model.device),
        settings.get("attention_mask"),
    )
    width, each = (checks.integer(name, settings.get(name, 1), 1) for name in ("num_beams", "num_return_sequences"))
    if prepared := hf_settings.is_prepared(generation_config):
        ids = ids[:: max(width, each)]
        mask = torch.ones_like(ids) if mask is None else mask[:: max(width, each)]

    eos, pad = _ids(settings, "eos_token_id"), _ids(settings, "pad_token_id")
    padding = _padding(ids, mask, pad[0] if pad and pad[0] not in eos else None)
    # HF's beam search takes a pad id of 0 for a missing one.
    filler = [*(token for token in pad if token or width == 1), *eos, 0][0] if eos or width == 1 else -1

    strategy, options = _strategy(settings, width, each), _options(settings, ids.shape[1], model.config)
    options["eos_token_id"] = [token for token in eos if 0 <= token < model.config.vocab_size]
    callbacks = _callbacks(settings)
    requests = [
        Request(row[~gaps].tolist(), **_with_padding(callbacks, row, gaps))
        for row, gaps in zip(ids.cpu(), padding, strict=True)
    ]
    seed = None if settings.get("do_sample") else 0  # as in HF, only sampling moves torch's generator
    if (streamer := settings.get("streamer")) is None:
        results = engine.generate(requests, strategy, seed=seed, **options)
    elif width > 1:
        raise ValueError("streamer cannot be used with beam search, as in HF")
    else:
        if not prepared:  # else HF has done it
            streamer.put(ids.repeat_interleave(each, 0).cpu())
        try:
            events = engine.stream(requests, strategy, seed=seed, **options)
            with contextlib.closing(events):
                results = hf_outputs.feed(streamer, events, len(requests), each, filler)
        finally:
            streamer.end()  # or a reader in another thread would wait for good
    for row, result in enumerate(results):
        if result.error or (width == 1 and len(result.outputs) < each):
            raise ValueError(f"row {row} of input_ids: {result.error or 'every continuation of a sample was banned'}")
    return hf_outputs.assemble(ids, results, settings, each, filler)


def _engine_for(model: Any) -> Engine:
    """One engine for each model. It refers to the model weakly, and so goes when the model does."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"unsupported model: expected a transformers model, not {type(model).__name__}")
    if model not in _engines:
        _engines[model] = Engine(weakref.proxy(model))
    return _engines[model]


def _ids(settings: Mapping[str, Any], name: str) -> list[int]:
    """HF takes any integers here, such as an EOS id of -1 that never comes."""
    value = settings.get(name, [])
    value = value.tolist() if hasattr(value, "tolist") else value
    return [checks.integer(name, token, -(2**31)) for token in (value if isinstance(value, list | tuple) else [value])]


def _strategy(settings: Mapping[str, Any], width: int, each: int) -> Strategy:
    sampling = None
    if checks.boolean("do_sample", settings.get("do_sample", False)):
        warpers = {name: settings[name] for name in hf_settings.WARPERS if name in settings}
        sampling = Sampling(n=each if width == 1 else 1, **warpers)
        if width == 1:
            return sampling
    beam = BeamHF(
        width, **{name: settings[name] for name in hf_settings.BEAM[1:] if name in settings}, sampling=sampling
    )
    return beam if width > 1 else Greedy()


def _options(settings: Mapping[str, Any], width: int, config: Any) -> dict[str, Any]:
    full = bool(settings.get("return_dict_in_generate"))
    return {
        **{name: settings.get(name) for name in hf_settings.PASSED_ON},
        **{name: full and bool(settings.get(name)) for name in ("output_scores", "output_logits")},
        **_lengths(settings, width, config.max_position_embeddings),
        "forced_bos_token_id": settings.get("forced_bos_token_id") if width == 1 else None,  # HF counts the padding
        "trace": full and settings.get("num_beams", 1) > 1,  # for beam_indices
    }


def _callbacks(settings: Mapping[str, Any]) -> dict[str, Any]:
    names = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "stop_strings")
    callbacks = checked_options({name: settings.get(name) for name in names})
    if strings := callbacks.pop("stop_strings"):
        if "tokenizer" not in settings:
            raise ValueError("stop_strings needs the argument tokenizer=")
        callbacks["stopping_criteria"] += (StopStringCriteria(settings["tokenizer"], list(strings)),)
    return callbacks


def _with_padding(callbacks: Mapping[str, Any], row: Tensor, gaps: Tensor) -> Mapping[str, Any]:
    """The callbacks of one row. They see it as it was given, since many count from the padded prompt's end."""
    if not gaps.any():
        return callbacks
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


def _padding(ids: Tensor, mask: Tensor | None, pad: int | None) -> Tensor:
    """Where `ids` are padding, on the CPU. Without a mask, HF takes every `pad` for it."""
    if mask is None:
        mask = torch.ones_like(ids) if pad is None else ids != pad
    if not isinstance(mask, Tensor) or mask.shape != ids.shape:
        raise ValueError(f"attention_mask must be a tensor of input_ids' shape, {list(ids.shape)}")
    padding = mask.cpu() == 0
    for row in (padding[:, -1:].any(1) & ~padding.all(1)).nonzero()[:1, 0].tolist():
        raise ValueError(f'row {row} of input_ids ends in padding; pad on the left (padding_side="left")')
    return padding


def _lengths(settings: Mapping[str, Any], width: int, context: int) -> dict[str, Any]:
    """HF's totals count the padded prompt, and its limits on new tokens override them."""
    if "max_new_tokens" in settings:
        most = checks.integer("max_new_tokens", settings["max_new_tokens"], 1)
    elif "max_length" in settings:
        most = checks.integer("max_length", settings["max_length"], 1) - width
        if most < 1:
            raise ValueError(f"max_length={settings['max_length']} leaves no room after a prompt of {width} tokens")
    else:
        most = max(1, min(_DEFAULT_NEW_TOKENS, context - width))
    least = checks.integer("min_length", settings.get("min_length", 0), 0) - width
    least = checks.integer("min_new_tokens", settings.get("min_new_tokens", max(0, least)), 0)
    return {"max_new_tokens": most, "min_new_tokens": min(least, most)}
