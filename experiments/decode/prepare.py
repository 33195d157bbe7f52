"""A decoding job made ready: its config checked, its data read, its folder claimed and its model loaded."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any

from decodelab import Engine, Request, Result, Strategy
from decodelab.engine.base import checks
from decodelab.engine.core.resolve_options import Resolver
from decodelab.engine.inputs.options import ENCODING_OPTIONS, Options, merged
from decodelab.engine.models.loading import resolve_device
from decodelab.engine.processors.callbacks import stop_criterion
from decodelab.experiments.config import model_defaults
from decodelab.experiments.config.settings import (
    DataSettings,
    EngineSettings,
    Invocation,
    ModelSettings,
    ParitySettings,
    ShardSettings,
    build_callbacks,
    build_options,
    build_strategy,
    keeps_state,
)
from decodelab.experiments.data import chat
from decodelab.experiments.data.examples import Example, read_examples
from decodelab.experiments.runs import fingerprint, resuming
from decodelab.experiments.runs.engine_cache import Loaded, load
from decodelab.experiments.runs.folder import RunFolder
from decodelab.experiments.runs.identity import without_later_defaults
from decodelab.experiments.scoring.scores import Scorer

_KEYS = ("decoding", "model", "generation", "seed", "data", "engine", "parity", "metrics", "shard", "resume")


@dataclasses.dataclass(frozen=True)
class Plan:
    """All of a job that needs no model."""

    model: ModelSettings
    pool: EngineSettings
    strategy: Strategy
    given: dict[str, Any]
    examples: list[Example]  # this shard's
    check_limit: int
    shard: ShardSettings
    scorer: Scorer
    folder: RunFolder


@dataclasses.dataclass(frozen=True)
class Job:
    config: dict[str, Any]
    loaded: Loaded
    strategy: Strategy
    given: dict[str, Any]  # the options as the engine gets them
    resolve: Resolver
    options: Options  # and as it resolves them
    examples: list[Example]  # this shard's
    why_no_template: str | None
    date: datetime
    check_limit: int
    shard: ShardSettings
    scorer: Scorer
    folder: RunFolder

    @property
    def engine(self) -> Engine:
        return self.loaded.engine

    @property
    def chat(self) -> bool:
        return self.why_no_template is None

    @property
    def keeps_traces(self) -> bool:
        return bool(self.config["generation"].get("trace"))

    def options_of(self, example: Example) -> Options:
        return self.resolve(merged(self.given, example.options)) if example.options else self.options

    def fault(self, example: Example) -> str | None:
        """What is wrong with an example's own options, for which the engine would refuse the whole call."""
        try:
            if self.why_no_template:
                chat.check_plain(example.options, self.why_no_template)
            if example.options and (strings := self.options_of(example).stop_strings):
                stop_criterion(self.engine.tokenizer, strings, len(self.engine.tokenizer))
        except (TypeError, ValueError) as error:
            return str(error)
        return example.error

    def request(self, example: Example) -> Request:
        own = build_callbacks(self.config["generation"]) if keeps_state(self.given) else {}
        traced = self.keeps_traces or int(example.id) < self.check_limit
        prompt = example.model_input(self.chat)
        return Request(prompt, id=example.id, record=example.record, trace=traced, **own, **example.options)

    def generate(self, requests: Sequence[Request], on_result: Callable[[Result], None] | None = None) -> list[Result]:
        seed = self.config["seed"]
        return self.engine.generate(requests, self.strategy, seed=seed, on_result=on_result, **self.given)

    def generate_from_ids(self, requests: Sequence[Request]) -> list[Result]:
        given = {name: value for name, value in self.given.items() if name not in ENCODING_OPTIONS}
        return self.engine.generate(requests, self.strategy, seed=self.config["seed"], **given)


def make_plan(invocation: Invocation) -> Plan:
    """Checks all that can be checked without the model."""
    invocation.reads_only(_KEYS)
    config, model = invocation.config, invocation.section("model", ModelSettings)
    pool, parity = invocation.section("engine", EngineSettings), invocation.section("parity", ParitySettings)
    shard, scorer = invocation.section("shard", ShardSettings), Scorer(config.get("metrics"))
    checks.integer("seed", config.get("seed"), 0)
    strategy, given = build_strategy(invocation.mapping("decoding")), _options(invocation.mapping("generation"))
    Options(**given)
    examples = read_examples(invocation.section("data", DataSettings))
    if shard.count > len(examples):
        raise ValueError(f"shard.count is {shard.count}, and there are only {len(examples)} prompts")
    scorer.check([example.references for example in examples])
    folder = RunFolder(invocation.folder, _identity(invocation, model, examples))
    limit = parity.count(len(examples), invocation.sweep)
    return Plan(model, pool, strategy, given, examples[shard.index :: shard.count], limit, shard, scorer, folder)


def prepare(invocation: Invocation, plan: Plan) -> Job:
    config, model, examples, strategy, given = invocation.config, plan.model, plan.examples, plan.strategy, plan.given
    loaded = load(model, plan.pool)
    engine = loaded.engine
    if cause := chat.why_no_template(model, engine.tokenizer, given):
        if not all(isinstance(one.text, str) or not one.text for one in examples):
            raise ValueError(f"the prompts are chat messages, and {cause}")
        chat.check_plain(given, cause)
    if config["generation"]["defaults"] == "model":
        config = model_defaults.applied(engine.model, config, invocation.overridden)
        strategy, given = build_strategy(config["decoding"]), _options(config["generation"])
    date = resuming.run_date(plan.folder, invocation)
    given = given if cause else chat.dated(given, date)
    options = (resolve := Resolver(engine.model, engine.tokenizer))(given)
    first = Request(examples[0].model_input(not cause), record=examples[0].record)
    engine.stream([first], strategy, seed=0, **given).close()  # checks the strategy against the options
    notes = {"stop string": options.stop_strings, "template": [config["data"]["template"] or ""]}
    for name, text in ((name, text) for name, texts in notes.items() for text in texts if "\\n" in text):
        print(f"note: the {name} {text} holds a backslash and an n, not a line break", file=sys.stderr)

    limit = plan.check_limit if config["parity"]["limit"] == "auto" else config["parity"]["limit"]
    settled = {"parity": {"limit": limit}, "model": config["model"] | {"dtype": loaded.dtype}}
    return Job(
        config=config | settled,
        loaded=loaded,
        strategy=strategy,
        given=given,
        resolve=resolve,
        options=options,
        examples=examples,
        why_no_template=cause,
        date=date,
        check_limit=plan.check_limit,
        shard=plan.shard,
        scorer=plan.scorer,
        folder=plan.folder,
    )


def _options(generation: dict[str, Any]) -> dict[str, Any]:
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
    return {
        "decoding": config["decoding"],
        "generation": [generation, chosen if config["generation"]["defaults"] == "model" else None],
        "seed": config["seed"],
        "model": {**config["model"], "device": resolve_device(model.device).type},
        "checkpoint": fingerprint.weights(model),
        "data": fingerprint.digest_each((e.prompt, e.text, e.references, e.record, e.options) for e in examples),
        "source code": fingerprint.plug_ins([config["decoding"], config["generation"]]),
        "shard": config["shard"],
    }
