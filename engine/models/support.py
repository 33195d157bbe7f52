"""Which models the paged path computes exactly, and how long their sequences may be."""

from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from decodelab.engine.models import wrappers

ENCODER_DECODERS = ("bart", "marian", "t5")
DECODERS = (
    "deepseek_v32",
    "gemma2",
    "gemma3",
    "gemma3_text",
    "gpt2",
    "gpt_neox",
    "gpt_oss",
    "llama",
    "mistral",
    "mixtral",
    "opt",
    "phi3",
    "qwen2",
    "qwen2_moe",
    "qwen3",
    "qwen3_moe",
)
_REMEDY = 'Engine(..., backend="reference") runs any causal model without a cache, slowly'
_RECURRENT = ("mamba", "linear_attention", "conv", "hybrid", "recurrent")


def unsupported(reason: str) -> ValueError:
    return ValueError(f"unsupported model: {reason}. {_REMEDY}")


def check_paged(config: Any) -> None:
    """Refuse what the paged path would not compute exactly."""
    kind, text = config.model_type, config.get_text_config()
    if hasattr(text, "state_size") or any(word in str(getattr(text, "layer_types", "")) for word in _RECURRENT):
        raise unsupported(f"the model type {kind!r} has state-space or other recurrent layers")
    if kind not in (kinds := ENCODER_DECODERS if config.is_encoder_decoder else DECODERS):
        raise unsupported(f"the paged path does not know the model type {kind!r}; supported: {', '.join(kinds)}")
    if getattr(config, "add_cross_attention", False) and not config.is_encoder_decoder:
        raise unsupported("it has cross-attention layers (add_cross_attention=True) and no encoder")
    if getattr(text, "is_causal", True) is False or getattr(text, "use_bidirectional_attention", False):
        raise unsupported("its attention is not causal")


def unwrapped(model: Any) -> Any:
    """The transformers model in `model`. PEFT puts LoRA's layers inside it, so its wrapper adds nothing."""
    model = wrappers.inner(model)
    if not isinstance(model, PreTrainedModel) and hasattr(model, "peft_config"):
        for config in model.peft_config.values():
            if config.peft_type != "LORA" or getattr(config, "alora_invocation_tokens", None):
                raise ValueError(
                    f"unsupported model: of PEFT's adapters only plain LoRA runs, not {type(config).__name__}"
                )
        model = wrappers.inner(model.get_base_model())
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"unsupported model: expected a transformers model, not {model.__class__.__name__}")
    return model


def check_runnable(model: Any) -> None:
    if not model.can_generate():
        raise ValueError(f"unsupported model: {model.__class__.__name__} has no language-model head")
    devices = sorted({str(parameter.device) for parameter in model.parameters()})
    offloaded = any(map(wrappers.is_offloaded, model.modules()))
    if offloaded or len(devices) > 1 or model.device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"unsupported model: its weights must be on the CPU or one GPU, not "
            f'{"offloaded" if offloaded else ", ".join(devices)}. Load it whole, with device_map="cuda" or '
            'device_map="cpu", and in bfloat16 if it does not fit otherwise'
        )
    if model.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"unsupported model: its dtype must be float32, bfloat16 or float16, not {model.dtype}")


def vocab_size(config: Any) -> int:
    """Of the logits."""
    return getattr(config, "decoder_vocab_size", None) or config.get_text_config().vocab_size


class Limit(NamedTuple):
    tokens: int
    note: str = ""


def context(config: Any, paged: bool) -> Limit:
    """The most tokens in a sequence.

    Past its original length, `longrope` picks frequencies by the longest position in the pass, so that in a packed
    pass a long request would change its neighbours. `dynamic` does so past `max_position_embeddings`.
    """
    config = config.get_text_config()
    stated, rope = getattr(config, "max_position_embeddings", None) or 2**31, rope_settings(config)
    kind, original = rope.get("rope_type"), rope.get("original_max_position_embeddings")
    if kind in ("longrope", "dynamic") and paged:
        note = f", past which its {kind} rotary embedding depends on the length. {_REMEDY}"
        return Limit(rope["original_max_position_embeddings"] if kind == "longrope" else stated, note)
    if kind in ("yarn", "dynamic", "linear"):
        return Limit(max(stated, int((original or stated) * (rope["factor"] or 1))))
    return Limit(stated)


def rope_settings(config: Any) -> dict[str, Any]:
    """Where each kind of layer has its own, those that stretch the context."""
    rope = getattr(config, "rope_parameters", None) or {}
    each = [part for part in rope.values() if isinstance(part, dict)] or [rope]
    return max(each, key=lambda part: part.get("rope_type", "default") != "default")
