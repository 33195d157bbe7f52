"""What rules a model out before any trial, and how long their sequences may be."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache, PreTrainedModel

from decodelab.engine.models import wrappers

UNLIMITED = 2**31  # the context of a model that states none
_REMEDY = 'Engine(..., backend="reference") runs any causal model with its own attention and cache'
_TO_FIT = (
    'Load it whole, with device_map="cuda" or device_map="cpu". If it is too large for that, load it in bfloat16, or '
    'in 4 bits with Engine.from_pretrained(name, dtype="auto", quantization_config="nf4"), or split it over '
    "N GPUs with Engine.from_pretrained(name, tensor_parallel=N) in a script that torchrun --nproc-per-node N runs"
)
_HEADS = {"num_attention_heads": {"q_proj", "q_b_proj", "query_key_value"}, "num_key_value_heads": {"k_proj"}}
_LENGTHS = ("max_position_embeddings", "max_target_positions", "max_seq_len")
_RECURRENT = ("mamba", "linear_attention", "conv", "hybrid", "recurrent")
_STATES = ("state_size", "attention_hidden_size", "qk_dim_factor")  # settings of Mamba, RWKV and xLSTM


class UnsupportedModel(ValueError):
    """The paged path would not compute this model exactly."""


def unsupported(reason: str) -> UnsupportedModel:
    return UnsupportedModel(f"unsupported model: {reason}. {_REMEDY}")


def capacity_fault(config: Any) -> str | None:
    """Only the config can tell, since no trial has enough tokens to fill an expert."""
    if getattr(config.get_text_config(), "expert_capacity", None):
        return "its experts have a capacity, so a token's result depends on the others in its pass"
    return None


def check_paged(config: Any) -> None:
    """Refuse what the config alone rules out, so that no weights need be loaded."""
    text = config.get_text_config()
    if cause := capacity_fault(config):
        raise unsupported(cause)
    if getattr(config, "add_cross_attention", False) and not config.is_encoder_decoder:
        raise unsupported("it has cross-attention layers (add_cross_attention=True) and no encoder")
    if getattr(text, "is_causal", True) is False or getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        raise unsupported("its attention is not causal")


def unshardable(reason: str) -> ValueError:
    return ValueError(f"unsupported model for tensor parallelism: {reason}")


def check_shardable(config: Any, plan: Mapping[str, str] | None, ranks: int) -> None:
    """Refuse what the config and the tensor-parallel `plan` rule out, so that no weights need be loaded."""
    if config.is_encoder_decoder or is_recurrent(config):
        raise unshardable("it has an encoder" if config.is_encoder_decoder else "it has recurrent layers")
    if getattr(config, "quantization_config", None):
        raise unshardable("it is quantised")
    if not plan:
        raise unshardable(f"transformers has no plan by which to split the model type {config.model_type!r}")
    split = {path.rpartition(".")[2] for path, style in plan.items() if style == "colwise"}
    for name, layers in _HEADS.items():
        if split & layers and (heads := getattr(config.get_text_config(), name, None)) and heads % ranks:
            raise unshardable(f"its {name}={heads} cannot be split evenly over {ranks} ranks")


def is_sharded(model: Any) -> bool:
    """Whether its weights are spread over the ranks of torch.distributed."""
    return any(type(weight).__name__ == "DTensor" for weight in model.parameters())


def is_recurrent(config: Any) -> bool:
    text = config.get_text_config()
    kinds = str([getattr(text, name, None) for name in ("layer_types", "block_types")])
    return any(word in kinds for word in _RECURRENT) or any(hasattr(text, name) for name in _STATES)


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
    if is_sharded(model):
        raise ValueError("unsupported model: it is sharded, which only the main model of an Engine may be")
    devices = sorted({str(parameter.device) for parameter in model.parameters()})
    offloaded = any(map(wrappers.is_offloaded, model.modules()))
    if offloaded or len(devices) > 1 or model.device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"unsupported model: its weights must be on the CPU or one GPU, not "
            f"{'offloaded' if offloaded else 'on ' + ', '.join(devices)}. {_TO_FIT}"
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
    stated = next(filter(None, (getattr(config, name, None) for name in _LENGTHS)), UNLIMITED)
    rope = rope_settings(config)
    kind, original = rope.get("rope_type"), rope.get("original_max_position_embeddings")
    if kind in ("longrope", "dynamic") and paged:
        note = f", past which its {kind} rotary embedding depends on the length. {_REMEDY}"
        return Limit(rope["original_max_position_embeddings"] if kind == "longrope" else stated, note)
    if kind in ("yarn", "dynamic", "linear"):
        return Limit(max(stated, int((original or stated) * (rope["factor"] or 1))))
    return Limit(stated)


def context_with(windows: Collection[object], config: Any) -> Limit:
    """On the paged path, for a model whose masks have those `windows`.

    HF's cache takes its windows from the config. Past one that no mask has, `generate` and the forward pass disagree.
    """
    limit = context(config, paged=True)
    for layer in DynamicCache(config=config).layers:
        if (window := getattr(layer, "sliding_window", None)) and window not in windows and window < limit.tokens:
            limit = Limit(window, f", past which HF's cache drops keys that the model's mask still shows. {_REMEDY}")
    return limit


def rope_settings(config: Any) -> dict[str, Any]:
    """Where each kind of layer has its own, those that stretch the context."""
    rope = getattr(config, "rope_parameters", None) or {}
    each = [part for part in rope.values() if isinstance(part, dict)] or [rope]
    return max(each, key=lambda part: part.get("rope_type", "default") != "default")
