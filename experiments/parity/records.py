"""What a parity report stores of a case, with the JSON's names and order. See docs/reference/run-folders.md."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypedDict

from decodelab.experiments.data.examples import Text
from decodelab.experiments.parity.speed import Speed
from decodelab.experiments.parity.verdicts import Verdict


@dataclass(frozen=True)
class MarkedText:
    token_ids: list[int]
    marked: int | None  # the index of a token
    text: list[str]  # before that token, its own, and after it


@dataclass(frozen=True)
class Swapped:
    """The paths that each side went on with."""

    ours: MarkedText
    hf: MarkedText


@dataclass(frozen=True)
class Difference:
    id: str
    prompt: Text
    verdict: Verdict
    reason: str | None
    output: int
    step: int | None
    margin: float | None
    allowed: float | None
    ours: MarkedText | None
    hf: MarkedText | None
    swapped: Swapped | None
    command: str


@dataclass(frozen=True)
class Skipped:
    """A prompt that could not run."""

    id: str
    error: str | None


@dataclass(frozen=True)
class DistributionTest:
    draws: int  # effective ones
    p_value: float
    level: float


@dataclass(frozen=True, kw_only=True)
class CaseResult:
    model: str
    strategy: str
    setting: str
    dtype: str
    decoding: str
    verdict: Verdict | Literal["not_checked"] = "not_checked"
    reason: str | None = None
    # The results that were checked, and those with each verdict.
    checked: int = 0
    fault: int = 0
    near_tie: int = 0
    different: int = 0
    rescored: int = 0
    equal: int = 0
    distribution: DistributionTest | None = None
    speed: Speed | None = None
    reference: str | None = None
    beyond_hf: Sequence[str] = ()
    command: str
    skipped: Sequence[Skipped] = ()
    differences: Sequence[Difference] = ()
    generation: Mapping[str, object] = field(default_factory=dict)

    @property
    def error(self) -> str | None:
        """Why the case fails the report, if it does."""
        if self.verdict not in ("fault", "not_checked"):
            return None
        return self.reason or self.differences[0].reason


class StoredSpeed(TypedDict):
    prompts: int
    seconds: float
    hf_seconds: float | None
    hf_equal_to_itself: int | None


class StoredDistributionTest(TypedDict):
    draws: int
    p_value: float


class StoredCase(TypedDict):
    """What the summary reads of a line of `outputs.jsonl`, which an earlier attempt may have written."""

    model: str
    strategy: str
    setting: str
    verdict: str
    reason: str | None
    checked: int
    fault: int
    near_tie: int
    different: int
    rescored: int
    equal: int
    distribution: StoredDistributionTest | None
    speed: StoredSpeed | None
    command: str
    skipped: list[dict[str, object]]
    differences: list[dict[str, object]]
    error: str | None
