"""The JSON in a run's folder, as types. docs/reference/run-folders.md explains each field."""

import math
from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

from decodelab.experiments.data.examples import Text


class StoredOutput(TypedDict):
    """The fields of `Output`."""

    id: str
    index: int
    token_ids: list[int]
    text: str
    score: float
    logprob: float
    token_logprobs: list[float]
    finish_reason: str
    extras: dict[str, Any]
    details: list[dict[str, Any]] | None
    given: NotRequired[list[bool]]  # lines of 0.1.0 lack these two
    fed_embeddings: NotRequired[bool]


class OutputLine(TypedDict):
    """One prompt in a decoding run's outputs.jsonl."""

    id: str
    prompt: Text
    outputs: list[StoredOutput]
    error: str | None
    references: list[str]
    record: dict[str, Any]
    stats: dict[str, Any] | None
    trace: NotRequired[dict[str, Any]]


class Hardware(TypedDict):
    device: str
    cpu_threads: int
    memory_gib: float
    system: str


class Provenance(TypedDict, total=False):
    """What a result was made with."""

    versions: dict[str, str]
    commit: str | None
    hardware: Hardware


class Attempt(Provenance, total=False):
    """One process's work on a run."""

    dtype: str
    decoding: dict[str, Any]
    date: str
    prompts: str
    """The ids of the lines that it made, as in "0-15,20". Only once it has ended."""
    offset: int
    """Where its lines start in outputs.jsonl.partial. Only until it has ended."""
    shard: int


class ModelSize(TypedDict):
    encoder_decoder: bool
    prompt_weights: int
    row_weights: int
    flops: NotRequired[dict[str, Any]]  # from format 3 on: the fields of the engine's `ModelSize`, for the main model


class Shard(TypedDict):
    index: int
    count: int


class ShardCost(TypedDict):
    hardware: Hardware
    seconds: float


class ParityDifference(TypedDict):
    id: str
    verdict: str
    reason: str | None
    hf: list[list[int]]
    hf_texts: list[str]


class ParityEntry(TypedDict):
    reference: str
    same_algorithm: bool
    beyond_hf: list[str]
    checked: int
    equal: int
    near_tie: int
    different: int
    rescored: int
    fault: int
    differences: list[ParityDifference]


class SpeedEntry(TypedDict):
    prompts: int
    seconds: float
    hf_seconds: float
    hf_equal_to_itself: int | None


class ScoreEntry(TypedDict):
    value: float | None
    low: float | None
    high: float | None
    prompts: int
    signature: str | None
    unit: str
    meaning: str


class RunMetrics(Provenance, total=False):
    """A decoding run's metrics.json. Other experiments share the fields up to `date`, and add their own."""

    format_version: int
    fingerprint: str
    identity: dict[str, str]
    experiment: str
    config: dict[str, Any]
    attempts: list[Attempt]
    date: str

    overrides: list[str]
    strategy: str
    chat_template: bool
    eos_token_id: list[int]
    model_settings_not_applied: dict[str, Any]
    model_size: ModelSize
    shard: Shard | None
    shards: list[ShardCost]
    resumed: int
    seconds: float
    engine: dict[str, int]
    shared_cache: bool
    slow_paths: list[str]
    user_seconds: float
    parity: ParityEntry | None
    speed: SpeedEntry | None
    prompts: int
    errors: int
    generated_tokens: int
    finish_reasons: dict[str, int]
    scores: dict[str, ScoreEntry]


def finite_or_none(number: float | None) -> float | None:
    """JSON has no NaN and no infinity."""
    return number if number is not None and math.isfinite(number) else None


def flattened(values: Mapping[str, Any], separator: str = ".") -> dict[str, Any]:
    """With the keys of nested mappings joined, as in `model.name`."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}{separator}{name}": item for name, item in flattened(value, separator).items()}
        else:
            flat[key] = value
    return flat
