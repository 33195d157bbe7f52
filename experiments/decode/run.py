"""A decoding run made ready: its model loaded, and its options settled against that model."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any

from decodelab import Engine, Request, Result, Strategy
from decodelab.engine.core.resolve_options import Resolver
from decodelab.engine.inputs.options import ENCODING_OPTIONS, Options, merged
from decodelab.engine.models.support import unwrapped
from decodelab.engine.processors.stop_strings import stop_matcher
from decodelab.engine.runner.media_encoder import sees
from decodelab.experiments.config import model_defaults
from decodelab.experiments.config.errors import say
from decodelab.experiments.config.settings import (
    Invocation,
    build_callbacks,
    build_strategy,
    keeps_state,
)
from decodelab.experiments.data import chat
from decodelab.experiments.data.examples import Example
from decodelab.experiments.decode.plan import DecodePlan, run_options
from decodelab.experiments.runs import resuming
from decodelab.experiments.runs.engine_cache import Loaded, load
from decodelab.experiments.runs.folder import RunFolder


@dataclasses.dataclass(frozen=True)
class DecodeRun:
    plan: DecodePlan
    config: dict[str, Any]
    """As metrics.json stores it, with what the model has settled."""
    loaded: Loaded
    strategy: Strategy
    given: dict[str, Any]
    """Unlike the plan's strategy and options, these have the model's defaults and the run's date."""
    resolve: Resolver
    options: Options
    """`given`, as the engine resolves it."""
    why_no_template: str | None
    date: datetime
    keeps_traces: bool
    report_progress: Callable[[Mapping[str, float]], None]

    @property
    def engine(self) -> Engine:
        return self.loaded.engine

    @property
    def folder(self) -> RunFolder:
        return self.plan.folder

    @property
    def chat(self) -> bool:
        return self.why_no_template is None

    @property
    def shares_cache(self) -> bool:
        """Whether the prefix cache may hold the prompts of an earlier job of this process."""
        return self.loaded.jobs > 1 and self.plan.engine.reuse and not self.plan.scorer.timed

    def is_checked(self, id: str) -> bool:
        return int(id) < self.plan.check_limit

    def options_of(self, example: Example) -> Options:
        return self.resolve(merged(self.given, example.options)) if example.options else self.options

    def error_of(self, example: Example) -> str | None:
        """What is wrong with an example's own options, for which the engine would refuse the whole call."""
        try:
            if self.why_no_template:
                chat.check_plain(example.options, self.why_no_template)
            if example.options and (strings := self.options_of(example).stop_strings):
                stop_matcher(self.engine.tokenizer, strings)
        except (TypeError, ValueError) as error:
            return str(error)
        return example.error

    def request(self, example: Example) -> Request:
        own = build_callbacks(self.config["generation"]) if keeps_state(self.given) else {}
        traced = self.keeps_traces or self.is_checked(example.id)
        prompt = example.model_input(self.chat)
        own |= {"images": example.images, "audio": example.audio}
        return Request(prompt, id=example.id, record=example.record, trace=traced, **own, **example.options)

    def generate(self, requests: Sequence[Request], on_result: Callable[[Result], None] | None = None) -> list[Result]:
        return self.engine.generate(requests, self.strategy, seed=self.plan.seed, on_result=on_result, **self.given)

    def generate_from_ids(self, requests: Sequence[Request]) -> list[Result]:
        given = {name: value for name, value in self.given.items() if name not in ENCODING_OPTIONS}
        return self.engine.generate(requests, self.strategy, seed=self.plan.seed, **given)


def prepare(invocation: Invocation, plan: DecodePlan) -> DecodeRun:
    config, strategy, given = invocation.config, plan.strategy, plan.given
    loaded = load(plan.model, plan.engine)
    engine = loaded.engine
    why_no_template = chat.why_no_template(plan.model, engine.tokenizer, given)
    if plan.model.chat_template and sees(unwrapped(engine.model)) and any(one.has_media for one in plan.examples):
        why_no_template = None  # its processor may have the template
    if why_no_template:
        if any(example.text and not isinstance(example.text, str) for example in plan.examples):
            raise ValueError(f"the prompts are chat messages, and {why_no_template}")
        chat.check_plain(given, why_no_template)
    if config["generation"]["defaults"] == "model":
        config = model_defaults.applied(engine.model, config, invocation.overridden)
        strategy, given = build_strategy(config["decoding"]), run_options(config["generation"])
    date = resuming.run_date(plan.folder, invocation)
    if not why_no_template:
        given = chat.dated(given, date)
    resolve = Resolver(engine.model, engine.tokenizer)
    options = resolve(given)

    first = plan.examples[0]
    request = Request(first.model_input(not why_no_template), record=first.record)
    engine.stream([request], strategy, seed=0, **given).close()  # checks the strategy against the options
    _note_backslashes("stop string", options.stop_strings)
    _note_backslashes("template", [config["data"]["template"] or ""])

    limit = plan.check_limit if config["parity"]["limit"] == "auto" else config["parity"]["limit"]
    settled = {"parity": {"limit": limit}, "model": config["model"] | {"dtype": loaded.dtype}}
    return DecodeRun(
        plan=plan,
        config=config | settled,
        loaded=loaded,
        strategy=strategy,
        given=given,
        resolve=resolve,
        options=options,
        why_no_template=why_no_template,
        date=date,
        keeps_traces=bool(config["generation"].get("trace")),
        report_progress=invocation.report_progress,
    )


def _note_backslashes(name: str, texts: Sequence[str]) -> None:
    for text in texts:
        if "\\n" in text:
            say(f"note: the {name} {text} holds a backslash and an n, not a line break")
