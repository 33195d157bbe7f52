"""What a metric is, and what it sees."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal


@dataclass(frozen=True, kw_only=True)
class Item:
    """One prompt of a run: the fields of its line in outputs.jsonl."""

    id: str
    prompt: Any
    outputs: Sequence[Mapping[str, Any]]
    references: Sequence[str]
    record: Mapping[str, Any]
    stats: Mapping[str, Any]
    run: Mapping[str, Any]
    """The run's metrics.json."""

    @property
    def texts(self) -> list[str]:
        return [output["text"] for output in self.outputs]

    @property
    def text(self) -> str:
        """Of the first output, which is a search's best. Empty if the prompt failed."""
        return self.outputs[0]["text"] if self.outputs else ""


class Metric:
    """A function of statistics that add up over prompts. That covers means and corpus scores such as BLEU alike, and
    lets the bootstrap resample prompts without reading a text twice.
    """

    needs_references: ClassVar[bool] = False
    """Such a metric also sees the prompts that failed, so that no strategy gains by failing on the hard ones."""
    kind: ClassVar[Literal["quality", "cost", "other"]] = "quality"
    """Where the plots put it."""
    unit: ClassVar[str] = ""
    """Shown after the score. `%` is for a share from 0 to 1, and `FLOP` and `B` get prefixes such as G."""
    meaning: ClassVar[str] = ""
    """A few words beside the score in a run's summary."""
    definition: int = 1
    """Raised whenever the same outputs and arguments may get another score. Only equal ones are compared."""

    def prepare(self, references: Iterable[str]) -> None:
        """Sees all of a run's references, before decoding and again before scoring. A ValueError refuses the run."""

    def statistics(self, item: Item) -> float | Sequence[float] | None:
        """A number, or the same count of numbers for every prompt. None leaves the prompt out."""
        raise NotImplementedError

    def batch(self, items: Sequence[Item]) -> Iterable[float | Sequence[float] | None]:
        """The statistics of up to 256 items. A metric that runs a model defines this in place of `statistics`."""
        return map(self.statistics, items)

    def value(self, totals: Sequence[float], prompts: int) -> float:
        """From the sums of the statistics over so many prompts."""
        return totals[0] / prompts

    def signature(self) -> str | None:
        """What a paper must quote for the score to be reproduced. Asked after the last prompt."""
        return None


class Ratio(Metric):
    """The sum of the first statistic over the sum of the second."""

    def value(self, totals: Sequence[float], prompts: int) -> float:
        return totals[0] / totals[1]
