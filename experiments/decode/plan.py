"""All of a decoding run that needs no model: its config checked, its data read and its folder claimed."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from decodelab import Strategy
from decodelab.engine.base import checks
from decodelab.engine.inputs.options import Options
from decodelab.engine.models.loading import resolve_device
from decodelab.experiments.config.settings import (
    DataSettings,
    EngineSettings,
    Invocation,
    ModelSettings,
    ParitySettings,
    ShardSettings,
    build_options,
    build_strategy,
)
from decodelab.experiments.data.examples import Example, read_examples
from decodelab.experiments.runs import fingerprint
from decodelab.experiments.runs.folder import RunFolder
from decodelab.experiments.runs.identity import without_later_defaults
from decodelab.experiments.scoring.scorer import Scorer

_KEYS = ("decoding", "model", "generation", "seed", "data", "engine", "parity", "metrics", "shard", "resume")


@dataclasses.dataclass(frozen=True)
class DecodePlan:
    model: ModelSettings
    engine: EngineSettings
    strategy: Strategy
    given: dict[str, Any]
    """The options as the engine's keyword arguments."""
    seed: int
    examples: list[Example]
    """This shard's."""
    check_limit: int
    """The prompts with a lower id are checked against HF."""
    shard: ShardSettings
    scorer: Scorer
    folder: RunFolder


def make_plan(invocation: Invocation) -> DecodePlan:
    invocation.reads_only(_KEYS)
    model = invocation.section("model", ModelSettings)
    engine = invocation.section("engine", EngineSettings)
    parity = invocation.section("parity", ParitySettings)
    shard = invocation.section("shard", ShardSettings)
    scorer = Scorer(invocation.config.get("metrics"))
    seed = checks.integer("seed", invocation.config.get("seed"), 0)
    strategy = build_strategy(invocation.mapping("decoding"))
    given = run_options(invocation.mapping("generation"))
    Options(**given)  # checks them against each other
    examples = read_examples(invocation.section("data", DataSettings))
    only_media = all(example.has_media for example in examples)
    if only_media and parity.limit not in ("auto", 0):
        raise ValueError("parity.limit cannot be met: a run checks only prompts without audio or images against HF")
    if (sharded := model.tensor_parallel > 1) and parity.limit not in ("auto", 0):
        raise ValueError("parity.limit cannot be met: a run with model.tensor_parallel is not checked against HF")
    if shard.count > len(examples):
        raise ValueError(f"shard.count is {shard.count}, and there are only {len(examples)} prompts")
    scorer.check([example.references for example in examples])
    return DecodePlan(
        model=model,
        engine=engine,
        strategy=strategy,
        given=given,
        seed=seed,
        examples=examples[shard.index :: shard.count],
        check_limit=0 if only_media or sharded else parity.count(len(examples), invocation.sweep),
        shard=shard,
        scorer=scorer,
        folder=RunFolder(invocation.folder, _identity(invocation, model, examples)),
    )


def run_options(generation: dict[str, Any]) -> dict[str, Any]:
    """Without `trace`, which each request gets for itself."""
    if generation.get("trace") is not None:
        checks.boolean("generation.trace", generation["trace"])
    return build_options(generation | {"trace": None})


def _identity(invocation: Invocation, model: ModelSettings, examples: Sequence[Example]) -> dict[str, Any]:
    """All that decides the lines of outputs.jsonl."""
    config = without_later_defaults(invocation.config)
    # Under the model's own defaults, it matters which keys the user set.
    chosen = sorted(key for key in invocation.overridden if key.startswith(("decoding.", "generation.")))
    # A run without traces is the same run as one from before that key existed.
    generation = {key: value for key, value in config["generation"].items() if key != "trace" or value}
    files = [fingerprint.contents(example.files) for example in examples]
    return {
        **({"audio or images": fingerprint.digest_each(files)} if any(files) else {}),
        "decoding": config["decoding"],
        "generation": [generation, chosen if config["generation"]["defaults"] == "model" else None],
        "seed": config["seed"],
        "model": {**config["model"], "device": resolve_device(model.device).type},
        "checkpoint": fingerprint.weights(model),
        "data": fingerprint.digest_each((e.prompt, e.text, e.references, e.record, e.options) for e in examples),
        "source code": fingerprint.plug_ins([config["decoding"], config["generation"]]),
        "shard": config["shard"],
    }
