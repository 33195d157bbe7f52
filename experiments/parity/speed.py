"""One batch of checked prompts, timed on our side and on HF's."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from decodelab import Engine
from decodelab.experiments.hf.reference import Hypothesis
from decodelab.experiments.parity.verdicts import Check, Parity
from decodelab.experiments.runs.timing import Timing, measure, time_calls

BATCH = 16  # the most prompts that HF gets at once


@dataclass(frozen=True, kw_only=True)
class Speed:
    """Of a case in a parity report. HF's figures are None if it lacks the algorithm."""

    prompts: int
    seconds: float
    peak_bytes: int | None  # beyond the weights
    hf_seconds: float | None
    hf_peak_bytes: int | None
    hf_equal_to_itself: int | None


def time_with_memory(device: torch.device, call: Callable[[], object]) -> Timing:
    """One warm call of one side, and its peak memory."""
    return measure(device, lambda: nullcontext(call), repeats=1, time_cold=False)


def time_in_turns(engine: Engine, ours: Callable[[], object], theirs: Callable[[], object]) -> list[Timing]:
    """The cheapest fair timing, for an engine that has just run. On a GPU each side first compiles and plans."""
    device = engine.model.device
    return time_calls(
        device,
        [ours, theirs],
        repeats=1,
        warm_up=device.type == "cuda",
        before_round=lambda: engine.clear_cache(keep_memory=True),  # it holds these very prompts
        progress="timing against batched HF",
    )


def hf_equal_to_itself(parity: Parity, batched: Sequence[list[Hypothesis]], checks: Sequence[Check]) -> int | None:
    """For how many prompts batched HF gave what it gave each alone, when it was checked. None for a sampler."""
    if parity.random:
        return None
    count = 0
    for together, check in zip(batched, checks, strict=True):
        alone = [one.tokens for one in check.reference]  # without HF's dead duplicates, which come last
        count += [one.tokens for one in together[: len(alone)]] == alone
    return count
