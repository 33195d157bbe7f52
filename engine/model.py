"""The engine's own view of the caller's model: the same classes and weights, with paged attention."""

import copy
import functools
import logging
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from decodelab.engine.attention import IMPLEMENTATION, Context
from decodelab.engine.fusion import fuse
from decodelab.kernels import backend
from decodelab.kernels.layout import Layout

MODEL_TYPES = ("gpt2", "llama", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")


def check_config(config: Any) -> None:
    """Refuse what the paged path would not compute exactly."""
    if config.model_type not in MODEL_TYPES:
        raise ValueError(f"unsupported model type {config.model_type!r}; supported: {', '.join(MODEL_TYPES)}")
    window = getattr(config, "sliding_window", None)
    if window and "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"]):
        raise ValueError(f"unsupported model: it has sliding-window layers (sliding_window={window})")
    if getattr(config, "add_cross_attention", False):
        raise ValueError("unsupported model: it has cross-attention layers (add_cross_attention=True)")
    if getattr(config, "is_causal", True) is False:
        raise ValueError("unsupported model: its attention is not causal (is_causal=False)")


def _check(model: Any) -> None:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"unsupported model: expected a transformers model, not {model.__class__.__name__}")
    check_config(model.config)
    if not model.can_generate():
        raise ValueError(f"unsupported model: {model.__class__.__name__} has no language-model head")
    devices = sorted({str(parameter.device) for parameter in model.parameters()})
    if len(devices) > 1 or model.device.type not in ("cpu", "cuda"):
        raise ValueError(f"unsupported model: its weights must be on the CPU or one GPU, not {', '.join(devices)}")
    if model.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"unsupported model: its dtype must be float32, bfloat16 or float16, not {model.dtype}")


def _structure(model: Any) -> Hashable | None:
    """All that the copy and its graphs depend on: the config, the modules' settings, and their tensors' places.

    The tensors' values are left out, since nothing is derived from them. None stands for a model with hooks or with
    classes of the user's own (an adapter, say), whose behaviour may hang on any Python state.
    """
    parts: list[object] = [repr([item for item in vars(model.config).items() if not item[0].startswith("_")])]
    for module in model.modules():
        code = [type(module), *module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        stock = all(
            str(getattr(item, "__module__", "")).startswith(("torch.nn.modules.", "transformers.")) for item in code
        )
        if not stock or "forward" in vars(module):
            return None
        settings = [v for k, v in vars(module).items() if type(v) in (int, float, bool, str) and k != "training"]
        parts.append((id(module), type(module), *settings))
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None:
                if type(tensor) not in (Tensor, nn.Parameter):
                    return None
                parts.append((tensor.data_ptr(), tensor.dtype, tensor.shape))
    return tuple(parts)


def _shallow_copy(module: Any, config: Any) -> Any:
    """New module objects around the same tensors, in evaluation mode and with `config`."""
    twin = object.__new__(module.__class__)
    state = vars(twin)
    state.update(vars(module), training=False, _buffers=dict(module._buffers), _parameters=dict(module._parameters))
    state["_modules"] = {
        name: None if child is None else _shallow_copy(child, config) for name, child in module._modules.items()
    }
    state.pop("_compiled_call_impl", None)  # bound to the original
    if "config" in state:
        state["config"] = config
    return twin


@functools.cache
def _warn_of_custom_code(name: str) -> None:
    logging.getLogger("decodelab").warning(
        "%s has hooks or custom modules, so it runs without fused layers or CUDA graphs. They see all requests' "
        "tokens packed in one row, and must treat every token alike.",
        name,
    )


class PagedModel:
    def __init__(self, model: Any) -> None:
        _check(model)
        config = copy.deepcopy(model.config)
        config._attn_implementation = IMPLEMENTATION
        config.output_hidden_states = config.output_attentions = config.output_router_logits = False
        self.name: str = model.__class__.__name__
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.backend = backend.choose(self.device)
        self.vocab: int = config.vocab_size
        self.context = _context(config)
        self.layers: int = config.num_hidden_layers
        self.heads: int = config.num_attention_heads
        self.kv_heads: int = getattr(config, "num_key_value_heads", None) or self.heads
        self.head_dim: int = getattr(config, "head_dim", None) or config.hidden_size // self.heads

        self._module = _shallow_copy(model, config)
        self.stock = _structure(model) is not None
        if self.stock:
            fuse(self._module, self.backend)
        else:
            _warn_of_custom_code(self.name)
        self._structure = _structure(model)

    def follows(self, model: Any) -> bool:
        """Whether this is still a true view of `model`."""
        return self.stock and self._structure == _structure(model)

    @property
    def bytes_per_token(self) -> int:
        return self.layers * 2 * self.kv_heads * self.head_dim * self.dtype.itemsize

    def new_pool(self, slots: int) -> Tensor:
        return torch.empty((self.layers, 2, slots, self.kv_heads, self.head_dim), dtype=self.dtype, device=self.device)

    def tile_size(self, rows: int, prefill: bool) -> int:
        return self.backend.tile_size(rows, self.heads // self.kv_heads, self.head_dim, self.dtype, prefill)

    def __call__(self, tokens: Tensor, positions: Tensor, layout: Layout, pool: Tensor, logits: bool) -> Tensor:
        """Run `tokens` [tokens] as one packed row. Returns [tokens, vocab], or [0, vocab] without `logits`."""
        context = Context(self.backend, pool, layout)
        output = self._module(
            input_ids=tokens[None],
            position_ids=positions[None],
            use_cache=False,
            logits_to_keep=0 if logits else tokens[:0],
            return_dict=True,
            paged=context,
        )
        if context.layers_served != self.layers:
            raise ValueError(
                f"unsupported model: {context.layers_served} of {self.name}'s {self.layers} layers used the paged "
                "attention; a patched or wrapped forward method keeps it out"
            )
        return output.logits[0]


def _context(config: Any) -> int:
    """The most tokens in a sequence.

    Past its original length, `longrope` picks frequencies by the longest position in the pass, so that a long
    request would change its neighbours. `dynamic` does so past `max_position_embeddings`.
    """
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    if rope.get("rope_type") == "yarn":
        return max(
            config.max_position_embeddings, int(rope["original_max_position_embeddings"] * (rope["factor"] or 1))
        )
    return config.max_position_embeddings
