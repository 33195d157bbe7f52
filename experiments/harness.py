"""The experiment that runs tasks of lm-evaluation-harness, and stores their scores as those of a run."""

import dataclasses
import hashlib
import math
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from decodelab import Compute
from decodelab.engine.base import checks
from decodelab.engine.results.compute import metered
from decodelab.experiments.config.errors import UsageError, blaming_input, needs_extra
from decodelab.experiments.config.settings import EngineSettings, Invocation, ModelSettings, build_strategy, listed
from decodelab.experiments.metrics import Flops, RowsComputed, TokensForwarded
from decodelab.experiments.runs import engine_cache, environment, fingerprint
from decodelab.experiments.runs.folder import RunFolder
from decodelab.experiments.runs.formats import finite_or_none
from decodelab.experiments.runs.identity import without_later_defaults
from decodelab.experiments.scoring import bootstrap, scorer, scores
from decodelab.experiments.scoring.bootstrap import Estimate
from decodelab.experiments.scoring.scores import Score
from decodelab.integrations.search import BadSettings

_KEYS = ("harness", "decoding", "model", "engine", "seed")
_COSTS = {"rows": RowsComputed, "tokens_forwarded": TokensForwarded, "flops": Flops}
_SHARES = ("acc", "acc_norm", "exact_match")


@dataclasses.dataclass(frozen=True)
class HarnessSettings:
    tasks: Sequence[str] | str | None
    include_path: str | None
    num_fewshot: int | None
    limit: int | None
    apply_chat_template: bool
    chat_template_args: Mapping[str, Any] | None
    system_instruction: str | None
    gen_kwargs: Mapping[str, Any] | None
    max_length: int | None
    confirm_run_unsafe_code: bool

    def __post_init__(self) -> None:
        if not self.tasks:
            raise ValueError("experiment=harness needs a task, as in harness.tasks=gsm8k")
        checks.boolean("harness.apply_chat_template", self.apply_chat_template)
        checks.boolean("harness.confirm_run_unsafe_code", self.confirm_run_unsafe_code)
        for name in "gen_kwargs", "chat_template_args":
            if not isinstance(getattr(self, name), Mapping | None):
                raise TypeError(f"harness.{name} is a group of keys; set one of them, as in +harness.{name}.KEY=VALUE")
        if self.chat_template_args and not self.apply_chat_template:
            raise ValueError("harness.chat_template_args needs harness.apply_chat_template=true")
        for name, least in {"num_fewshot": 0, "limit": 1, "max_length": 1}.items():
            if (value := getattr(self, name)) is not None:
                checks.integer(f"harness.{name}", value, least)


def run(invocation: Invocation) -> bool:
    """Unless a strategy is named, each task decodes as it says itself."""
    with blaming_input():
        invocation.reads_only(_KEYS)
        if "model.chat_template" in invocation.overridden:
            raise ValueError("experiment=harness has no use for model.chat_template; set harness.apply_chat_template")
        settings, model = invocation.section("harness", HarnessSettings), invocation.section("model", ModelSettings)
        seed = checks.integer("seed", invocation.config["seed"], 0)
        chosen = invocation.sets("decoding")
        strategy = build_strategy(invocation.mapping("decoding")) if chosen else None
        config: dict[str, Any] = invocation.config | {"metrics": {}}
        if not chosen:
            config["decoding"] = {"_target_": "the task's own"}
        evaluate, tasks, model_class = _harness(settings)
        identity = {key: without_later_defaults(config)[key] for key in _KEYS if key != "engine"}
        identity |= {
            "weights": fingerprint.weights(model),
            "source": fingerprint.plug_ins(strategy and config["decoding"]),
        }
        folder = RunFolder(invocation.folder, identity)
        engine = engine_cache.load(model, invocation.section("engine", EngineSettings)).engine
    arguments = {name: value for name, value in vars(settings).items() if name != "include_path"}
    for_model = {name: arguments.pop(name) for name in ("max_length", "chat_template_args")}
    start = time.perf_counter()
    try:
        with metered() as meter:
            found = evaluate(
                model_class(engine, strategy, report_progress=invocation.report_progress, **for_model),
                **arguments | {"tasks": listed(settings.tasks)},
                task_manager=tasks,
                torch_random_seed=seed,  # the examples of a few-shot prompt keep the harness's own seed
                bootstrap_iters=0,
            )
    except BadSettings as error:
        raise UsageError(f"in harness.gen_kwargs or the task's generation_kwargs: {error}") from error
    seconds, lines = time.perf_counter() - start, list(_lines(found["samples"]))
    documents = list(dict.fromkeys((line["task"], line["id"]) for line in lines))
    every_score = dict(_scores(found["results"], lines, documents)) | _costs(meter.total, len(documents))

    folder.start()
    folder.write_outputs(lines)
    metrics: Any = {
        "experiment": "harness",
        "config": config,
        "overrides": list(invocation.overrides),
        **environment.describe(engine.model.device),
        "strategy": repr(strategy),
        "seconds": seconds,
        "task_versions": found["versions"],
        "scores": {name: score.entry() for name, score in every_score.items()},
    }
    data = hashlib.sha256(repr([(line["task"], line["id"], line["doc_hash"]) for line in lines]).encode()).hexdigest()
    scorer.write(folder.path, folder.write_metrics(metrics).metrics, every_score, data, prompts=len(documents))
    for name, fact in scores.facts(metrics["scores"]).items():
        print(f"{name}: {fact}")
    print(f"\nthe samples and scores: {folder.path}")
    return True


def _harness(settings: HarnessSettings) -> tuple[Any, Any, Any]:
    """Its function `simple_evaluate`, its index of tasks, and our model's class."""
    try:
        from lm_eval import simple_evaluate
        from lm_eval.tasks import TaskManager

        from decodelab.integrations.lm_eval import DecodelabLM
    except ImportError as error:
        raise ValueError(needs_extra("experiment=harness", "lm-eval")) from error
    tasks = TaskManager(include_path=settings.include_path, include_defaults=False)
    if not set(listed(settings.tasks)) <= set(tasks.all_tasks):  # reading the harness's own takes seconds
        tasks = TaskManager(include_path=settings.include_path)
    if unknown := [name for name in listed(settings.tasks) if name not in tasks.all_tasks]:
        raise ValueError(f"the harness has no task {unknown[0]}; name the folder of your own in harness.include_path")
    return simple_evaluate, tasks, DecodelabLM


def _lines(samples: Mapping[str, Sequence[Mapping[str, Any]]]) -> Iterator[dict[str, Any]]:
    """One for each document under each of its task's filters."""
    for task, own in sorted(samples.items()):
        for one in own:
            kept = {name: one[name] for name in ("filter", "doc_hash", "target", "resps", "filtered_resps")}
            values = {name: np.asarray(one[name], object).tolist() for name in one["metrics"]}
            yield {"id": str(one["doc_id"]), "task": task, "prompt": one["arguments"][0][0], **kept, "metrics": values}


def _scores(
    results: Mapping[str, Mapping[str, Any]], lines: Sequence[Mapping[str, Any]], documents: Sequence[tuple[str, str]]
) -> Iterator[tuple[str, Score]]:
    """The harness's own figures. One that is the mean of its documents' numbers also gets an interval."""
    for task, figures in results.items():
        for key, value in figures.items():
            metric, comma, filtered = key.partition(",")
            if not comma or metric.endswith("_stderr") or not isinstance(value, int | float):
                continue
            own = {
                (task, line["id"]): line["metrics"][metric]
                for line in lines
                if (line["task"], line["filter"]) == (task, filtered) and metric in line["metrics"]
            }
            numbers = [one for one in own.values() if isinstance(one, int | float)]
            is_mean = len(numbers) == len(own) >= bootstrap.FEWEST_PROMPTS and math.isclose(np.mean(numbers), value)
            replicates = _replicates(own, documents) if is_mean else []
            name = re.sub(r"\W", "_", "_".join([task, metric, *[filtered] * (filtered != "none")]))
            yield name, _score(value, replicates, len(own) or len(documents), "quality", "%" * (metric in _SHARES))


def _replicates(values: Mapping[tuple[str, str], float], documents: Sequence[tuple[str, str]]) -> list[float]:
    places = [place for place, document in enumerate(documents) if document in values]
    numbers = np.array([values[documents[place]] for place in places], float)
    draws = np.concatenate([some[:, places] for some in bootstrap.resamples(len(documents))])
    return (draws @ numbers / np.maximum(1, draws.sum(1))).tolist()


def _costs(total: Compute, documents: int) -> dict[str, Score]:
    """For a document, on average."""
    return {
        name: dataclasses.replace(
            _score(getattr(total, metric.figure) / documents, [], documents, metric.kind, metric.unit),
            definition=metric.definition,
        )
        for name, metric in _COSTS.items()
    }


def _score(value: float, replicates: list[float], prompts: int, kind: str, unit: str) -> Score:
    low, high = Estimate(value, np.array(replicates)).interval if replicates else (None, None)
    known = {"value": finite_or_none(value), "low": low, "high": high, "replicates": replicates}
    return Score.of({**known, "prompts": prompts, "signature": None, "kind": kind, "unit": unit, "meaning": ""})
