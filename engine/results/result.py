"""What a call returns."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from decodelab.engine.results.compute import Compute
from decodelab.engine.results.deferred import deferrable
from decodelab.engine.results.output_text import FinishReason
from decodelab.engine.results.trace import Trace


@dataclass(frozen=True, kw_only=True)
class TokenDetails:
    """One generated token in the distribution that it came from: raw or processed, as `logprobs_of` says."""

    logprob: float
    rank: int
    """1 for the likeliest; equal tokens share a rank."""
    entropy: float
    """In nats."""
    top: list[tuple[int, float]]
    """The likeliest tokens and their log-probabilities, best first, without banned ones."""


@deferrable("details")
@dataclass(frozen=True, kw_only=True)
class Output:
    id: str
    """`{index}_{request id}`."""
    index: int
    """Which sample it is; for a search, its rank from 0."""
    token_ids: list[int]
    """The generated tokens, with the EOS if one came."""
    text: str | None
    """What it adds to the prompt's text, up to a stop string. None if the engine has no tokenizer."""
    score: float
    """What the strategy ranks by."""
    logprob: float
    """The model's own, before any processor: the sum of `token_logprobs`."""
    token_logprobs: list[float]
    finish_reason: FinishReason
    extras: dict[str, Any] = field(default_factory=dict)
    """What the strategy attached: numbers, or lists of numbers."""
    details: list[TokenDetails] | None = None
    """For each token, with the option `logprobs`."""
    given: list[bool] = field(default_factory=list, repr=False)
    """For each token, whether a program appended it with `Node.extend`."""
    fed_embeddings: bool = False
    """Whether any row of its request got `Branches.embedding`. Its ids then do not say what the model has read."""

    def __post_init__(self) -> None:
        if len(self.given) != len(self.token_ids):
            object.__setattr__(self, "given", [False] * len(self.token_ids))


@dataclass(frozen=True, kw_only=True)
class RequestStats:
    n: int
    """Outputs."""
    longest: int
    """The longest output's tokens."""
    prompt_tokens: int
    cached_tokens: int = field(compare=False)
    """Prompt tokens that were in the cache already."""
    time_to_first_token: float | None = field(compare=False)
    """Seconds from the start of the call to the end of the request's first step; None if it never ran."""
    steps: int = 0
    """The steps that its strategy needs, however they were scheduled. Each given token counts as one."""
    rows: int = 0
    """Its distinct rows in all of those."""
    truncated_tokens: int = 0
    """What `truncate_prompt` dropped; `prompt_tokens` counts what was left."""
    compute: Compute = field(default_factory=Compute)
    """All that it needed: of the model, of companions, and of the engines and reward models that its scorer called."""


@dataclass(frozen=True, kw_only=True)
class Result:
    id: str
    prompt_ids: list[int]
    outputs: list[Output] = field(default_factory=list)
    """In the order of their indices; empty if there is an error."""
    error: str | None = None
    stats: RequestStats
    trace: Trace | None = None
    scores: tuple[Tensor, ...] | None = field(default=None, compare=False, repr=False)
    """With `output_scores`: each step's processed scores [rows, vocab], with the rows in HF's order."""
    logits: tuple[Tensor, ...] | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, kw_only=True)
class Event:
    """What is new in one output since its last event."""

    request_id: str
    index: int
    text: str | None
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    """Set when this output has ended."""
    finished: bool = False
    """True once for each request, on its last event, which also has its `result`."""
    error: str | None = None
    """Why this output was pruned or, on the last event, why the request failed."""
    result: Result | None = None


@dataclass(kw_only=True)
class Stats:
    """What a call cost. The figures of the pools and graphs include the calls that ran beside it."""

    steps: int = 0
    prefill_tokens: int = 0
    """Prompt tokens computed before the first step. A prompt's last token is that step's row."""
    rows: int = 0
    """Rows sent through the model in steps, without padding."""
    cache_tokens: int = 0
    """The size of the pool; with several windows, of the widest one's."""
    peak_cache_tokens: int = 0
    """The most of it that requests held at once."""
    graphs: int = 0
    """The CUDA graphs that the engine holds."""
    preemptions: int = 0
    recomputed_tokens: int = 0
    """Tokens whose keys and values were computed again after a preemption."""
    peak_by_window: dict[int | str | None, int] = field(default_factory=dict)
    """`peak_cache_tokens` for each of the model's pools of keys."""
    peak_states: int = 0
    """The most recurrent states that requests held at once."""
    slow_paths: list[str] = field(default_factory=list, compare=False)
    """What kept the call out of CUDA graphs or fused layers, or would have on a GPU. It is known once the call ends."""
    seconds: float = field(default=0.0, compare=False)
    """From the call's start to its latest result or event."""
    user_seconds: float = field(default=0.0, compare=False)
    """How many of those went to callbacks, hooks, the functions of `rows.on_host`, and the steps of strategies that are
    not capturable, with their waits for the device."""

    @property
    def user_share(self) -> float:
        """`user_seconds` as a share of `seconds`."""
        return min(1.0, self.user_seconds / self.seconds) if self.seconds else 0.0
