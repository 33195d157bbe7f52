"""What a prompt cost. Its tokens count even if they were cached, so a job gains nothing by its place in a sweep."""

import re
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from decodelab import Strategy
from decodelab.engine.protocol.strategy import Companion
from decodelab.experiments.metrics.metric import Item, Metric, Ratio
from decodelab.experiments.runs.formats import ModelSize

_PER_SOURCE_TOKEN = re.compile(r"(^|\.)encoder\.|(EncDecAttention\.[kv]|encoder_attn\.[kv]_proj)\b")
_FOR_IMAGES = re.compile("vision_tower|multi_modal_projector")


class _Weights(NamedTuple):
    prompt: float
    row: float


def model_size(model: Any, strategy: Strategy, trust_remote_code: bool = False) -> ModelSize:
    """How many weights multiply one token of a prompt, and one row. A run stores this, to be scored without its model.

    A companion, such as a draft model, counts as if it read the same prompts and rows.
    """
    weights = [_weights(model)]
    for companion in strategy.companions().values():
        other = companion.model if isinstance(companion, Companion) else companion
        other = model if other is None else other
        weights.append(_weights(other if isinstance(other, nn.Module) else _shell(other, trust_remote_code)))
    return ModelSize(
        encoder_decoder=model.config.is_encoder_decoder,
        prompt_weights=round(sum(one.prompt for one in weights)),
        row_weights=round(sum(one.row for one in weights)),
    )


def _shell(name: Any, trust_remote_code: bool) -> Any:
    """The model's shapes, without loading its weights a second time."""
    config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    kind = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    with torch.device("meta"):
        return kind.from_config(config, trust_remote_code=trust_remote_code)


def _weights(model: Any) -> _Weights:
    head, source, body = model.get_output_embeddings(), 0.0, 0.0
    for prefix, module in model.named_modules():
        if module is head or isinstance(module, nn.Embedding) or _FOR_IMAGES.search(prefix):
            continue
        matrices = [w for name, w in module.named_parameters(recurse=False) if w.dim() > 1 and "bias" not in name]
        size: float = sum(matrix.numel() for matrix in matrices)
        if matrices and prefix.endswith(".experts"):  # each is [experts, ...]
            size *= model.config.num_experts_per_tok / len(matrices[0])
        if _PER_SOURCE_TOKEN.search(prefix):
            source += size
        else:
            body += size
    return _Weights(prompt=source if model.config.is_encoder_decoder else body, row=body + head.weight.numel())


def _forwarded(item: Item, size: ModelSize) -> int:
    """The prompt's tokens that are not rows. A decoder's last one is the first step's row."""
    return item.stats["prompt_tokens"] - (not size["encoder_decoder"])


class RowsComputed(Metric):
    kind = "cost"
    unit = "rows"
    meaning = "next-token distributions computed for a prompt"

    def statistics(self, item: Item) -> float | None:
        return item.stats.get("rows")


class TokensForwarded(Metric):
    kind = "cost"
    unit = "tokens"
    meaning = "those rows and the prompt's own tokens"

    def statistics(self, item: Item) -> float | None:
        return _forwarded(item, item.run["model_size"]) + item.stats["rows"] if "rows" in item.stats else None


class Flops(Metric):
    """Two for each weight that multiplies a token (Kaplan et al. 2020), so without attention over the context."""

    kind = "cost"
    unit = "FLOP"
    meaning = "arithmetic for a prompt, without attention"

    def statistics(self, item: Item) -> float | None:
        if "rows" not in item.stats:
            return None
        size = item.run["model_size"]
        return 2 * (_forwarded(item, size) * size["prompt_weights"] + item.stats["rows"] * size["row_weights"])


class Seconds(Metric):
    """Of decoding the whole run. Prompts share their forward passes, so it has no interval over prompts."""

    kind = "cost"
    unit = "s"
    meaning = "to decode all prompts"

    def statistics(self, item: Item) -> float | None:
        return item.run["seconds"]


class Acceptance(Ratio):
    """The share of a draft's tokens that were accepted."""

    kind = "other"
    unit = "%"
    meaning = "drafted tokens that were accepted"

    def statistics(self, item: Item) -> tuple[float, float] | None:
        accepted, proposed = (_extra(item, name) for name in ("accepted", "proposed"))
        return (accepted, proposed) if proposed else None


class TokensPerPass(Ratio):
    """Tokens for each pass of the model under speculation. Plain decoding makes one."""

    unit = "tokens"
    meaning = "for each pass of the model"

    def statistics(self, item: Item) -> tuple[float, float] | None:
        passes = _extra(item, "passes")
        return (sum(len(output["token_ids"]) for output in item.outputs), passes) if passes else None


def _extra(item: Item, name: str) -> float:
    return sum(output["extras"].get(name, 0) for output in item.outputs)
