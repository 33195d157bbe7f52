"""`decodelab.generate`: the arguments and the result of `model.generate`, from the engine."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.generation import GenerateBeamDecoderOnlyOutput, GenerateDecoderOnlyOutput

from decodelab import hf_settings
from decodelab.decoding.beam_hf import BeamHF
from decodelab.decoding.greedy import Greedy
from decodelab.engine import checks
from decodelab.engine.engine import Engine
from decodelab.engine.result import Result

_DEFAULT_NEW_TOKENS = 20
_DEAD_SCORE = -1e9
_STRATEGY_SETTINGS = ("num_beams", "length_penalty", "early_stopping", "num_return_sequences")
# Arguments of `model.generate` that are no settings. Callers often pass them empty.
_ARGUMENTS = (
    "logits_processor",
    "stopping_criteria",
    "prefix_allowed_tokens_fn",
    "synced_gpus",
    "assistant_model",
    "streamer",
    "negative_prompt_ids",
    "negative_prompt_attention_mask",
    "inputs_embeds",
    "position_ids",
    "token_type_ids",
    "past_key_values",
    "cache",
)

_engines: weakref.WeakKeyDictionary[Any, Engine] = weakref.WeakKeyDictionary()


def generate(
    model: Any,
    inputs: Tensor | None = None,
    generation_config: GenerationConfig | None = None,
    *,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """Greedy decoding and beam search, as `model.generate` does them. docs/generate.md lists the arguments."""
    engine = _engine_for(model)
    settings = _settings(model, generation_config, kwargs)
    eos = checks.token_ids("eos_token_id", settings.get("eos_token_id"))
    pad = next(iter(checks.token_ids("pad_token_id", settings.get("pad_token_id")) + eos), None)
    if inputs is not None and input_ids is not None:
        raise ValueError("pass the prompts as inputs or as input_ids, not both")
    ids = _checked_ids(input_ids if inputs is None else inputs, settings, model.device)
    prompts = _unpadded(ids, attention_mask, None if pad in eos else pad)

    beam = BeamHF(**{"num_beams": 1, **{name: settings[name] for name in _STRATEGY_SETTINGS if name in settings}})
    beams = beam.num_beams > 1
    if settings.get("output_scores") and settings.get("return_dict_in_generate") and not beams:
        raise ValueError("not supported: output_scores=True without beams, where it asks for each step's scores")
    forced_bos = settings.get("forced_bos_token_id") if ids.shape[1] == 1 else None  # HF counts the padding
    results = engine.generate(
        prompts,
        beam if beams else Greedy(),
        seed=0,  # these strategies draw nothing, and HF's leave torch's generator alone
        **_lengths(settings, ids.shape[1], model.config.max_position_embeddings),
        eos_token_id=[token for token in eos if token < model.config.vocab_size],
        forced_bos_token_id=forced_bos,
        forced_eos_token_id=settings.get("forced_eos_token_id"),
    )
    for row, result in enumerate(results):
        if result.error:
            raise ValueError(f"row {row} of input_ids: {result.error}")

    # HF's beam search takes a pad id of 0 for a missing one. Without an EOS id no row is short.
    filler = (pad or eos[0] if beams else pad) if eos else -1
    sequences, scores = _assemble(ids, results, beam.num_return_sequences, filler or 0)
    if not settings.get("return_dict_in_generate"):
        return sequences
    if not beams:
        return GenerateDecoderOnlyOutput(sequences=sequences)
    return GenerateBeamDecoderOnlyOutput(sequences, scores if settings.get("output_scores") else None)


def _engine_for(model: Any) -> Engine:
    """One engine for each model. It refers to the model weakly, and so goes when the model does."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"unsupported model: expected a transformers model, not {type(model).__name__}")
    if model not in _engines:
        _engines[model] = Engine(weakref.proxy(model))
    return _engines[model]


def _settings(model: Any, config: GenerationConfig | None, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """HF's priority: the call's arguments, where None clears a value; the given config; the model's."""
    checks.known(
        "argument", (name for name in kwargs if name not in hf_settings.KNOWN + _ARGUMENTS), hf_settings.HONOURED
    )
    if config is not None and not isinstance(config, GenerationConfig):
        raise TypeError(f"generation_config must be a GenerationConfig, not {type(config).__name__}")
    settings = {**hf_settings.stated(model.generation_config), **hf_settings.stated(config), **kwargs}
    hf_settings.refuse_unsupported(settings, "pass None for any that comes from a generation config")
    return {name: value for name, value in settings.items() if value is not None}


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


def _unpadded(ids: Tensor, mask: Tensor | None, pad: int | None) -> list[list[int]]:
    """Each row's prompt. Without a mask, HF takes every `pad` for padding."""
    ids = ids.cpu()
    if mask is None:
        mask = torch.ones_like(ids) if pad is None else ids != pad
    if not isinstance(mask, Tensor) or mask.shape != ids.shape:
        raise ValueError(f"attention_mask must be a tensor of input_ids' shape, {list(ids.shape)}")
    prompts = []
    for row, (tokens, real) in enumerate(zip(ids, mask.cpu().bool(), strict=True)):
        if real.any() and not real[-1]:
            raise ValueError(f'row {row} of input_ids ends in padding; pad on the left (padding_side="left")')
        prompts.append(tokens[real].tolist())
    return prompts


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


def _assemble(ids: Tensor, results: Sequence[Result], each: int, filler: int) -> tuple[Tensor, Tensor]:
    """Sequences [batch * each, length] and scores [batch * each].

    Where a search found fewer than `each`, HF fills up with dead duplicates, and so does this.
    """
    outputs = [
        (result.outputs[i].token_ids, result.outputs[i].score)
        if i < len(result.outputs)
        else (result.outputs[0].token_ids, _DEAD_SCORE)
        for result in results
        for i in range(each)
    ]
    longest = max(len(tokens) for tokens, _ in outputs)
    new = ids.new_tensor([tokens + [filler] * (longest - len(tokens)) for tokens, _ in outputs])
    scores = torch.tensor([score for _, score in outputs], dtype=torch.float32, device=ids.device)
    return torch.cat([ids.repeat_interleave(each, 0), new], 1), scores
