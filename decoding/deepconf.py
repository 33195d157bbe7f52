"""Deep Think with Confidence (Fu et al., 2025)."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from decodelab.decoding import scorers
from decodelab.decoding.node import Node
from decodelab.decoding.sampled_program import SampledProgram
from decodelab.decoding.sampling import Sampling
from decodelab.decoding.votes import Extract, Scored, best_first, ranked
from decodelab.engine.base import checks
from decodelab.engine.results.result import Output

_ROUNDING = 1e-4  # the threshold is often one trace's confidence, and an equal trace must not fall below it

# A trace's confidence, from those of its positions and of its windows.
_MEASURES: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "lowest": lambda positions, windows: windows.min(),
    "bottom_tenth": lambda positions, windows: np.sort(windows)[: max(1, len(windows) // 10)].mean(),
    "last": lambda positions, windows: windows[-1],
    "mean": lambda positions, windows: positions.mean(),
}


@dataclass(frozen=True)
class DeepConf(SampledProgram):
    """Of `n` traces, the most confident share `keep` vote for their answers, with their confidences as weights.

    A position's confidence is minus the mean log-probability of its `top_k` likeliest tokens, and a window's is the
    mean over `window` positions. With `warmup` it runs online: so many traces set the threshold, and each further one
    ends as soon as a window falls below that. Traces that do not vote come last, and score 0.
    """

    extract: Extract = str.strip
    n: int = 256
    keep: float = 0.9
    warmup: int | None = None
    window: int = field(default=2048, kw_only=True)
    top_k: int = field(default=20, kw_only=True)
    measure: str = field(default="lowest", kw_only=True)
    sampling: Sampling = field(default=Sampling(temperature=0.6, top_p=0.95), kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        scorers.check_callable("extract", self.extract)
        for name in ("n", "window", "top_k"):
            checks.integer(name, getattr(self, name), 1)
        checks.within("keep", self.keep, 0, 1)
        checks.choice("measure", self.measure, _MEASURES)
        if self.warmup is not None:
            checks.integer("warmup", self.warmup, 1, self.n)
            if self.measure != "lowest":
                raise ValueError(f"with a warmup, traces end by their lowest window; measure cannot be {self.measure}")

    async def run(self, node: Node) -> list[Output]:
        first = self.warmup or self.n
        whole = await node.generate(self.draws(node, 0, first), logprobs=self.top_k)
        if not (traces := [Scored(trace, self._measured(self._confidences(trace))) for trace in whole]):
            return []
        threshold = float(np.quantile([one.score for one in traces], 1 - self.keep)) - _ROUNDING
        judged = [(one, one.score >= threshold) for one in traces]
        judged += filter(None, await asyncio.gather(*(self._online(node, i, threshold) for i in range(first, self.n))))

        voters, others = ([one for one, votes in judged if votes is wanted] for wanted in (True, False))
        silent = [one.node.output(0, confidence=one.score) for one in best_first(others)]
        return ranked(voters, self.extract, "confidence") + silent

    async def _online(self, node: Node, number: int, threshold: float) -> tuple[Scored, bool] | None:
        """A further trace, and whether it votes. None if it comes to a place where every token is banned."""
        sampling, window, least = self.draws(node, number), self.window, threshold * self.window
        sums = [0.0]  # of the confidences before each position
        while not node.finished:
            start, safe = len(node), self._safe_tokens(sums, least, node.tokens_left)
            if not (found := await node.generate(sampling, max_new_tokens=safe, logprobs=self.top_k)):
                return None
            (node,) = found
            for end, confidence in enumerate(self._confidences(node, start), start + 1):
                sums.append(sums[-1] + confidence)
                if end >= window and (total := sums[end] - sums[end - window]) < least:
                    return Scored(node[:end], total / window), False
        return Scored(node, self._measured(np.diff(sums).tolist())), True

    def _safe_tokens(self, sums: list[float], least: float, most: int) -> int:
        """How many tokens can be drawn in one span, since no window can add up to less than `least` before the last.

        No confidence is below log(top_k), that of a uniform distribution over the top tokens.
        """
        length, floor = len(sums) - 1, math.log(self.top_k)
        for count in range(max(1, self.window - length), most):
            known = sums[length] - sums[min(length, length + count - self.window)]
            if known + floor * min(count, self.window) < least:
                return count
        return most

    def _confidences(self, node: Node, start: int = 0) -> list[float]:
        details = filter(None, (node.details or [])[start:])
        return [-fmean([logprob for _, logprob in one.top[: self.top_k]]) for one in details]

    def _measured(self, confidences: list[float]) -> float:
        """A trace that is shorter than a window is its only window."""
        sums, size = np.cumsum([0.0, *confidences]), min(self.window, len(confidences))
        return float(_MEASURES[self.measure](np.array(confidences), (sums[size:] - sums[:-size]) / size))
