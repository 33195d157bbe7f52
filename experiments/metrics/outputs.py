"""What can be read off each prompt's first output."""

from dataclasses import dataclass

from decodelab.engine.base import checks
from decodelab.experiments.metrics.metric import Item, Metric, Ratio


class Length(Metric):
    """In tokens, with the EOS."""

    kind = "other"
    unit = "tokens"
    meaning = "of an output"

    def statistics(self, item: Item) -> float:
        return len(item.outputs[0]["token_ids"])


class Empty(Metric):
    kind = "other"
    unit = "%"
    meaning = "outputs that are blank"

    def statistics(self, item: Item) -> float:
        return not item.text.strip()


class CutOff(Metric):
    kind = "other"
    unit = "%"
    meaning = "outputs that ran into the length limit"

    def statistics(self, item: Item) -> float:
        return item.outputs[0]["finish_reason"] == "length"


@dataclass(frozen=True)
class LogProb(Ratio):
    """The model's own, in nats."""

    per_token: bool = False

    kind = "other"
    unit = "nats"
    meaning = "the model's log-probability of its output"

    def __post_init__(self) -> None:
        checks.boolean("per_token", self.per_token)

    def statistics(self, item: Item) -> tuple[float, float] | None:
        first = item.outputs[0]
        count = len(first["token_ids"]) if self.per_token else 1
        return (first["logprob"], count) if count else None
