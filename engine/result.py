"""What a call returns."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np


@dataclass(frozen=True, kw_only=True)
class Output:
    token_ids: list[int]
    """The generated tokens, with the EOS if one came."""
    text: str | None
    """Without special tokens. None if the engine has no tokenizer."""
    score: float
    """What the strategy ranks by."""
    logprob: float
    """The model's own, before any processor: the sum of `token_logprobs`."""
    token_logprobs: list[float]
    finish_reason: Literal["eos", "stop", "length"]
    extras: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, eq=False)
class Trace:
    """Every branch that a strategy did not drop, in the order made. Each array is [nodes]."""

    step: np.ndarray
    parent: np.ndarray
    """An earlier node, or -1 for the prompt."""
    token: np.ndarray
    """-1 where a row was carried over with KEEP."""
    score: np.ndarray
    fate: np.ndarray
    """Each "kept", "parked" or "finished"."""


@dataclass(frozen=True, kw_only=True)
class Result:
    id: str
    prompt_ids: list[int]
    outputs: list[Output] = field(default_factory=list)
    """Best first; empty if there is an error."""
    error: str | None = None
    trace: Trace | None = None


@dataclass(kw_only=True)
class Stats:
    """What the engine's latest call cost."""

    steps: int = 0
    prefill_tokens: int = 0
    """Prompt tokens computed before the first step. A prompt's last token is that step's row."""
    rows: int = 0
    """Rows sent through the model in steps, without padding."""
    cache_tokens: int = 0
    """The size of the pool."""
    peak_cache_tokens: int = 0
    """The most of it that requests held at once."""
    graphs: int = 0
    """The CUDA graphs that the engine holds."""
