"""What a prompt cost. Its tokens count even if they were cached, so a job gains nothing by its place in a sweep."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from decodelab import Compute, Strategy
from decodelab.engine.models.support import unwrapped
from decodelab.engine.protocol.strategy import Companion
from decodelab.engine.results.model_size import ModelSize
from decodelab.engine.step.accounting import price_of
from decodelab.experiments.metrics.metric import Item, Metric, Ratio
from decodelab.experiments.runs import formats


def model_size(model: Any, strategy: Strategy, trust_remote_code: bool = False) -> formats.ModelSize:
    """How many weights multiply one token of a prompt, and one row, in the model and its companions together."""
    models = [model]
    for companion in strategy.companions().values():
        other = companion.model if isinstance(companion, Companion) else companion
        other = model if other is None else other
        models.append(other if isinstance(other, nn.Module) else _shell(other, trust_remote_code))
    sizes = [ModelSize.of(unwrapped(one)) for one in models]
    return formats.ModelSize(
        encoder_decoder=model.config.is_encoder_decoder,
        prompt_weights=sum(size.encoder or size.body for size in sizes) // 2,
        row_weights=sum(size.body + size.head for size in sizes) // 2,
        flops={**vars(sizes[0]), "attention": list(sizes[0].attention.items())},
    )


def prompt_cost(size: formats.ModelSize, tokens: int) -> Compute:
    """What the main model needs for a prompt of so many `tokens` and its first row, which all its samples share."""
    stored = dict(size["flops"])
    main = ModelSize(attention=dict(stored.pop("attention")), **stored)
    return price_of(main, tokens, 1, []) if size["encoder_decoder"] else price_of(main, 0, tokens, [])


def _shell(name: Any, trust_remote_code: bool) -> Any:
    """The model's shapes, without loading its weights a second time."""
    config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    kind = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    with torch.device("meta"):
        return kind.from_config(config, trust_remote_code=trust_remote_code)


class RecordedCost(Metric):
    """A figure of the request's `Compute`. Lines of 0.1.0 lack that, and get the estimate which was definition 1."""

    kind = "cost"
    figure: ClassVar[Literal["rows", "tokens", "flops"]]
    definition = 2

    def statistics(self, item: Item) -> float | None:
        if "compute" in item.stats:
            return item.stats["compute"][self.figure]
        self.definition = 1
        return getattr(_estimate(item.stats, item.run["model_size"]), self.figure) if "rows" in item.stats else None

    def signature(self) -> str | None:
        return "estimated for an older run, without attention or scorers" if self.definition == 1 else None


def _estimate(stats: Mapping[str, Any], size: formats.ModelSize) -> Compute:
    """A decoder's last prompt token is the first step's row."""
    rows, prompt = stats["rows"], stats["prompt_tokens"] - (not size["encoder_decoder"])
    return Compute(rows, prompt + rows, 2 * (prompt * size["prompt_weights"] + rows * size["row_weights"]))


class RowsComputed(RecordedCost):
    figure = "rows"
    unit = "rows"
    meaning = "distributions and rewards computed for a prompt"


class TokensForwarded(RecordedCost):
    figure = "tokens"
    unit = "tokens"
    meaning = "through any model, with the prompt's own"


class Flops(RecordedCost):
    figure = "flops"
    unit = "FLOP"
    meaning = "arithmetic of all models for a prompt"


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
