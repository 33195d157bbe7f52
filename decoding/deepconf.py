"""Deep Think with Confidence (Fu et al., 2025)."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from decodelab.decoding.arguments import check_callable
from decodelab.decoding.node import Node
from decodelab.decoding.sampled_program import SampledProgram
from decodelab.decoding.sampling import Sampling
from decodelab.decoding.votes import Extract, Scored, best_first, ranked
from decodelab.engine.base import checks
from decodelab.engine.inputs.request import Request
from decodelab.engine.results.result import Output

# Traces that share a window have the same confidence there, but for rounding, which changes with the batch. It must
# neither decide their order, nor put one below a threshold that the other has set.
_ROUNDING = 1e-4

# A trace's confidence, from those of its positions and of its windows.
_MEASURES: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "lowest": lambda positions, windows: windows.min(),
    "bottom_tenth": lambda positions, windows: np.sort(windows)[: max(1, len(windows) // 10)].mean(),
    "last": lambda positions, windows: windows[-1],
    "mean": lambda positions, windows: positions.mean(),
}


class _Trace(NamedTuple):
    scored: Scored
    votes: bool


def _tied(scored: list[Scored]) -> list[Scored]:
    """Scores that differ only by rounding all become the highest of them."""
    level, levels = math.inf, dict[float, float]()
    for score in sorted((one.score for one in scored), reverse=True):
        levels[score] = level = level if level - score <= _ROUNDING else score
    return [Scored(one.node, levels[one.score]) for one in scored]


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
        check_callable("extract", self.extract)
        for name in ("n", "window", "top_k"):
            checks.integer(name, getattr(self, name), 1)
        checks.within("keep", self.keep, 0, 1)
        checks.choice("measure", self.measure, _MEASURES)
        if self.warmup is not None:
            checks.integer("warmup", self.warmup, 1, self.n)
            if self.measure != "lowest":
                raise ValueError(f"with a warmup, traces end by their lowest window; measure cannot be {self.measure}")

    def prepare_request(self, request: Request, tokenizer: Any) -> None:
        super().prepare_request(request, tokenizer)
        checks.integer("top_k", self.top_k, 1, len(tokenizer))

    async def run(self, node: Node) -> list[Output]:
        first = self.warmup or self.n
        whole = await node.generate(self.draws(node, 0, first), logprobs=self.top_k)
        if not (scored := [Scored(one, self._measured(self._confidences(one))) for one in whole]):
            return []
        threshold = float(np.quantile([one.score for one in scored], 1 - self.keep)) - _ROUNDING
        further = await asyncio.gather(*(self._online(node, number, threshold) for number in range(first, self.n)))
        traces = [*(_Trace(one, one.score >= threshold) for one in scored), *filter(None, further)]

        voters = ranked(_tied([trace.scored for trace in traces if trace.votes]), self.extract, "confidence")
        others = best_first(_tied([trace.scored for trace in traces if not trace.votes]))
        return voters + [one.node.output(0, confidence=one.score) for one in others]

    async def _online(self, node: Node, number: int, threshold: float) -> _Trace | None:
        """None if it comes to a place where every token is banned."""
        sampling, confidences = self.draws(node, number), list[float]()
        while not node.finished:
            safe = self._safe_tokens(confidences, threshold)
            if not (found := await node.generate(sampling, max_new_tokens=safe, logprobs=self.top_k)):
                return None
            (node,) = found
            confidences += self._confidences(node, len(confidences))
            if len(node) >= self.window and (latest := fmean(confidences[-self.window :])) < threshold:
                return _Trace(Scored(node, latest), votes=False)
        return _Trace(Scored(node, self._measured(confidences)), votes=True)

    def _safe_tokens(self, confidences: list[float], threshold: float) -> int:
        """How many tokens one span can draw: no window before its last can fall short, even if they all add 0."""
        totals = np.cumsum(confidences[-self.window :][::-1])
        too_few = int(np.searchsorted(totals, threshold * self.window))  # of the latest positions
        return max(1, self.window - too_few)

    def _confidences(self, node: Node, start: int = 0) -> list[float]:
        details = filter(None, (node.details or [])[start:])
        return [-fmean([logprob for _, logprob in one.top[: self.top_k]]) for one in details]

    def _measured(self, confidences: list[float]) -> float:
        """A trace that is shorter than a window is its only window."""
        positions = np.array(confidences)
        windows = sliding_window_view(positions, min(self.window, len(positions))).mean(1)
        return float(_MEASURES[self.measure](positions, windows))
