"""The bootstrap over prompts (Koehn 2004).

Every run of n prompts is resampled in the same way. So a score's replicates are all that a comparison needs: those of
a difference between two runs, or of a mean over seeds, are the difference or the mean of the runs' own.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

RESAMPLES = 1000
FEWEST_PROMPTS = 10  # with fewer, an interval is far too narrow
_AT_ONCE = 20


def resamples(prompts: int) -> Iterator[np.ndarray]:
    """How often each prompt is drawn, a few resamples at a time: [resamples, prompts].

    Saved scores are paired with new ones, so these draws are part of the format. numpy promises that RandomState's
    stream never changes, and makes no such promise for Generator.
    """
    random = np.random.RandomState(0)
    for _ in range(RESAMPLES // _AT_ONCE):
        draws = random.randint(prompts, size=(_AT_ONCE, prompts), dtype=np.int64)
        yield np.array([np.bincount(drawn, minlength=prompts) for drawn in draws], dtype=float)


@dataclass(frozen=True, eq=False)
class Estimate:
    """NaN stands for no value, or no interval."""

    value: float = math.nan
    replicates: np.ndarray = field(default_factory=lambda: np.full(RESAMPLES, math.nan))

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.replicates - other.replicates)

    @staticmethod
    def mean(estimates: "list[Estimate]") -> "Estimate":
        values, replicates = zip(*((one.value, one.replicates) for one in estimates), strict=True)
        return Estimate(float(np.mean(values)), np.mean(replicates, axis=0))

    @property
    def interval(self) -> tuple[float, float]:
        """The middle 95% of the replicates."""
        low, high = np.quantile(known, [0.025, 0.975]) if len(known := self._known) else (math.nan, math.nan)
        return float(low), float(high)

    @property
    def p_value(self) -> float:
        """Two-sided, against a true value of 0: how often the replicates stray as far from the value as 0 does."""
        if not len(known := self._known):
            return math.nan
        return float((np.sum(abs(known - self.value) >= abs(self.value) - 1e-12) + 1) / (len(known) + 1))

    @property
    def _known(self) -> np.ndarray:
        """A resample may hold none of the prompts that a metric applies to."""
        return self.replicates[~np.isnan(self.replicates)]
