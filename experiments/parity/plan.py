"""Which cases a parity report has, and the command that runs one of them again."""

import dataclasses
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from decodelab import Strategy
from decodelab.engine.base import checks
from decodelab.engine.inputs.options import Options
from decodelab.experiments.config.overrides import spell
from decodelab.experiments.config.settings import (
    DataSettings,
    EngineSettings,
    Invocation,
    ModelSettings,
    build_options,
    build_strategy,
    is_within,
    listed,
)
from decodelab.experiments.data.examples import Example, read_examples
from decodelab.experiments.parity.sampling_test import FEWEST_DRAWS

SECTIONS = ("parity", "model", "decoding", "generation", "data", "engine", "seed")
LIKELIEST = "likeliest"  # a value of bad_words_ids

_PROMPTS = 4  # unless a limit is given
_ONE_MODEL = {"model", "model.name", "model.revision", "model.adapter"}
_NOT_REPEATED = ("output_dir", "wandb", "resume", "parity.models", "parity.only", "parity.prompts")


@dataclass(frozen=True)
class Matrix:
    """The config's `parity` section."""

    limit: int | str
    models: Sequence[str] | str
    strategies: Mapping[str, Any]
    settings: Mapping[str, Any]
    only: Sequence[str] | str | None
    prompts: Sequence[int] | int | None
    draws: int

    def __post_init__(self) -> None:
        if self.limit not in ("auto", "all") and (type(self.limit) is not int or self.limit < 1):
            raise ValueError(f"parity.limit must be a number of prompts from 1, all or auto, not {self.limit!r}")
        checks.integer("parity.draws", self.draws, FEWEST_DRAWS)
        if not _names(self.models):
            raise ValueError("parity.models names no model")
        for key, axis in ("strategies", self.strategies), ("settings", self.settings):
            if not axis or not isinstance(axis, Mapping) or not all(isinstance(v, Mapping) for v in axis.values()):
                raise TypeError(f"parity.{key} maps names to groups of keys; to choose among them, use parity.only")
        if shared := sorted(self.strategies.keys() & self.settings.keys()):
            raise ValueError(f"parity: {shared[0]} names both a strategy and a setting")

    def count(self, data: DataSettings) -> int | None:
        """The prompts in each case; None is all."""
        if isinstance(self.limit, int):
            return self.limit
        return None if self.limit == "all" else data.limit or _PROMPTS


@dataclass(frozen=True)
class Plan:
    models: list[ModelSettings]
    strategies: dict[str, Strategy]
    settings: dict[str, dict[str, Any]]  # each a whole `generation` section
    examples: list[Example]
    checked: frozenset[str]  # ids
    engine: EngineSettings
    draws: int
    seed: int
    overrides: tuple[str, ...]  # the user's, as far as they hold for each case
    one_model: bool  # named by those
    date: datetime = dataclasses.field(default_factory=datetime.now)  # for chat templates

    def command(self, model: str, strategy: str, setting: str, prompt: str | None = None) -> str:
        program = ["python", sys.argv[0]] if Path(sys.argv[0]).name == "run.py" else ["decodelab"]
        own: dict[str, object] = {} if self.one_model else {"parity.models": model}
        own["parity.only"] = [strategy, setting]
        ids = self.checked if prompt is None else {prompt}
        if prompt is not None or len(ids) < len(self.examples):
            own["parity.prompts"] = sorted(map(int, ids))
        return shlex.join([*program, *self.overrides, *(f"{key}={spell(value)}" for key, value in own.items())])


def make_plan(invocation: Invocation) -> Plan:
    """Checks all that can be checked without a model."""
    invocation.reads_only([*SECTIONS, "resume"])
    matrix, model = invocation.section("parity", Matrix), invocation.section("model", ModelSettings)
    one_model = bool(_ONE_MODEL & invocation.overridden)
    one_strategy = invocation.sets("decoding")
    for chosen, key, axis in (one_model, "model", "parity.models"), (one_strategy, "decoding", "parity.strategies"):
        if chosen and invocation.sets(axis):
            raise ValueError(f"{key} and {axis} both say what to check; give one of them")

    decodings = {"decoding": invocation.mapping("decoding")} if one_strategy else matrix.strategies
    checks.known("name in parity.only", _names(matrix.only), [*decodings, *matrix.settings])
    strategies = {name: build_strategy(decoding) for name, decoding in _chosen(decodings, matrix.only).items()}
    if pinned := [name for name, strategy in strategies.items() if strategy.split_seed()[1] is not None]:
        raise ValueError(f"the strategy {pinned[0]} has a seed of its own, so its draws would repeat; use the key seed")
    generation = invocation.mapping("generation")
    settings = {name: generation | keys for name, keys in _chosen(matrix.settings, matrix.only).items()}
    for name, setting in settings.items():
        try:
            if setting["defaults"] != "none":
                raise ValueError("generation.defaults must be none, since HF is given no setting of the model's")
            Options(**build_options({key: value for key, value in setting.items() if not is_likeliest(key, value)}))
        except (TypeError, ValueError) as error:
            raise ValueError(f"with the setting {name}: {error}") from error

    data = invocation.section("data", DataSettings)
    data.refuse_media("parity")
    count = matrix.count(data)
    examples = read_examples(dataclasses.replace(data, limit=data.limit or count))[:count]
    if any(example.has_media for example in examples):
        raise ValueError("the data has messages with parts that are not text, and experiment=parity takes only text")
    if any(example.options or example.error for example in examples):
        raise ValueError("the data has columns of options, and a case has just its setting; add 'data.options=[]'")
    checks.known("id in parity.prompts", _names(matrix.prompts), [example.id for example in examples])
    return Plan(
        models=[model] if one_model else [dataclasses.replace(model, name=name) for name in _names(matrix.models)],
        strategies=strategies,
        settings=settings,
        examples=examples,
        checked=frozenset(_names(matrix.prompts) or (example.id for example in examples)),
        engine=invocation.section("engine", EngineSettings),
        draws=matrix.draws,
        seed=checks.integer("seed", invocation.config.get("seed"), 0),
        overrides=tuple(filter(_holds_for_each_case, invocation.overrides)),
        one_model=one_model,
    )


def is_likeliest(key: str, value: object) -> bool:
    return key == "bad_words_ids" and value == LIKELIEST


def _holds_for_each_case(override: str) -> bool:
    key = override.lstrip("+~").partition("=")[0]
    return not any(is_within(key, section) for section in _NOT_REPEATED)


def _names(value: object) -> list[str]:
    return list(dict.fromkeys(map(str, listed(value))))


def _chosen(axis: Mapping[str, Any], only: object) -> dict[str, Any]:
    """An axis of which `only` names nothing stays whole."""
    return {name: entry for name, entry in axis.items() if name in _names(only)} or dict(axis)
