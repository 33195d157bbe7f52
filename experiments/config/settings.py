"""The Hydra config as checked, typed settings."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from hydra.utils import get_object, instantiate

from decodelab import Processor, Strategy
from decodelab.engine.base import checks
from decodelab.engine.inputs.options import checked_options
from decodelab.engine.models.loading import resolve_device, resolve_dtype, resolve_quantization

T = TypeVar("T")

_CALLBACKS = ("logits_processor", "stopping_criteria")
_FORCED = ("forced_bos_token_id", "forced_eos_token_id")  # [] clears these, as it does the model's bans


@dataclass(frozen=True)
class Invocation:
    """One job of the command line."""

    config: dict[str, Any]  # resolved; each experiment turns its sections into the classes below
    overridden: frozenset[str]  # the keys that the user set
    folder: Path
    sweep: bool
    overrides: tuple[str, ...] = ()  # as they were typed
    report_progress: Callable[[Mapping[str, float]], None] = lambda row: None  # from any thread

    def section(self, name: str, kind: type[T]) -> T:
        values = self.mapping(name)
        checks.known(f"{name} key", values, [field.name for field in dataclasses.fields(kind)])  # type: ignore[arg-type]
        return kind(**values)

    def mapping(self, name: str) -> dict[str, Any]:
        if not isinstance(self.config.get(name), dict):
            raise TypeError(f"{name} is a group of keys; set one of them, as in {name}.KEY=VALUE")
        return dict(self.config[name])

    def sets(self, section: str) -> bool:
        """Whether the user has set this key, or any within it."""
        return any(is_within(key, section) for key in self.overridden)

    def reads_only(self, keys: Collection[str]) -> None:
        """Refuse a key that the user set and this experiment would not read."""
        for key in sorted(self.overridden):
            if not {key, key.partition(".")[0]} & {*keys, "experiment", "output_dir", "wandb"}:
                raise ValueError(f"experiment={self.config['experiment']['name']} has no use for {key}")


@dataclass(frozen=True)
class ExperimentSettings:
    name: str


@dataclass(frozen=True)
class ModelSettings:
    name: str
    revision: str | None
    dtype: str
    device: str | None
    chat_template: bool
    adapter: str | None = None
    trust_remote_code: bool = False
    quantization_config: str | Mapping[str, Any] | None = None
    tensor_parallel: int = 1

    def __post_init__(self) -> None:
        checks.integer("model.tensor_parallel", self.tensor_parallel, 1)
        resolve_quantization(self.quantization(), resolve_dtype(self.dtype))
        resolve_device(self.device)
        checks.boolean("model.chat_template", self.chat_template)
        checks.boolean("model.trust_remote_code", self.trust_remote_code)

    def quantization(self) -> Any:
        """As the engine takes it. It is new each time, since transformers writes to it."""
        given = self.quantization_config
        return build("model.quantization_config", given) if isinstance(given, Mapping) else given


@dataclass(frozen=True)
class DataSettings:
    path: str | None
    field: str | None
    limit: int | None
    format: str | None = None
    template: str | None = None
    messages: str | None = None
    references: Sequence[str] | str | None = None
    options: Mapping[str, str] | Sequence[str] | str | None = None
    dataset: str | Mapping[str, Any] | None = None
    subset: str | None = None
    split: str | None = None
    image: Sequence[str] | str | None = None
    audio: str | None = None

    def __post_init__(self) -> None:
        if self.image is not None and self.audio is not None:
            raise ValueError("data.image cannot go with data.audio")
        if self.limit is not None:
            checks.integer("data.limit", self.limit, 1)
        if not isinstance(self.template, str | None):
            raise TypeError("data.template must be text; Hydra needs inner quotes, as in 'data.template=\"{prompt}\"'")
        misplaced = ("subset", "split") if self.dataset is None else ("path", "format")
        for name in misplaced:
            if getattr(self, name) is not None:
                raise ValueError(f"data.{name} {'needs' if self.dataset is None else 'cannot go with'} data.dataset")
        if isinstance(self.dataset, Mapping) and (self.subset, self.split) != (None, None):
            raise ValueError("data.subset and data.split are for a Hugging Face data set, and not for a _target_")

    def refuse_media(self, experiment: str) -> None:
        for name in ("image", "audio"):
            if getattr(self, name) is not None:
                raise ValueError(f"data.{name} is for experiment=decode, since experiment={experiment} takes only text")


@dataclass(frozen=True)
class ShardSettings:
    index: int
    count: int

    def __post_init__(self) -> None:
        checks.integer("shard.index", self.index, 0, checks.integer("shard.count", self.count, 1) - 1)


@dataclass(frozen=True)
class ResumeSettings:
    across_releases: bool

    def __post_init__(self) -> None:
        checks.boolean("resume.across_releases", self.across_releases)


@dataclass(frozen=True)
class EngineSettings:
    cache_tokens: int | None
    block_size: int
    reuse: bool = True
    backend: str = "paged"


@dataclass(frozen=True)
class ParitySettings:
    limit: int | str

    def __post_init__(self) -> None:
        if self.limit not in ("auto", "all") and (type(self.limit) is not int or self.limit < 0):
            raise ValueError(f"parity.limit must be a number of prompts, all or auto, not {self.limit!r}")

    def count(self, prompts: int, sweep: bool) -> int:
        """In a sweep the default is none, since the reference costs more than the run."""
        if isinstance(self.limit, int):
            return self.limit
        return prompts if self.limit == "all" else 0 if sweep else 16


def is_within(key: str, section: str) -> bool:
    return f"{key}.".startswith(f"{section}.")


def listed(value: object) -> list[Any]:
    """The values of a key that takes one, a list or null."""
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


def build_strategy(decoding: Mapping[str, Any]) -> Strategy:
    strategy = build("decoding", decoding)
    if not isinstance(strategy, Strategy):
        raise TypeError(f"decoding._target_ must name a Strategy, not {decoding.get('_target_')}")
    return strategy


def build_options(generation: Mapping[str, Any]) -> dict[str, Any]:
    """The engine's options, with new instances of the user's own classes. Null leaves a value to the model, or off."""
    if generation.get("defaults") not in ("none", "model"):
        raise ValueError(f"generation.defaults must be none or model, not {generation.get('defaults')!r}")
    if isinstance(words := generation.get("bad_words"), str) and os.path.isfile(words):
        raise ValueError(f"generation.bad_words takes the words themselves, as in [one,two], and {words} is a file")
    if generation.get("trace") is not None:
        raise ValueError("generation.trace is for experiment=decode")
    for name in ("output_scores", "output_logits", "keep_cache"):
        if name in generation:
            raise ValueError(f"generation.{name} is not supported: a run does not store it")
    given = {name: value for name, value in generation.items() if name != "defaults" and value is not None}
    cleared = {name: None for name in _FORCED if given.get(name) == []}
    return checked_options(given | cleared | build_callbacks(given))


def build_callbacks(generation: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are the user's own code. Each is a `_target_` with its arguments, or a list of those."""
    built = {}
    for name in _CALLBACKS:
        if (value := generation.get(name)) is None:
            continue
        key = f"generation.{name}"
        built[name] = [build(key, one) for one in value] if isinstance(value, list) else build(key, value)
    return built


def keeps_state(options: Mapping[str, Any]) -> bool:
    """Whether a processor or criterion is an object that may remember its calls, so that each request needs its own."""
    given = [*options.get("logits_processor", ()), *options.get("stopping_criteria", ())]
    return not all(isinstance(one, Processor | partial) for one in given)


def build(key: str, node: object) -> Any:
    """What the config's `key` names by its `_target_`."""
    if not isinstance(node, Mapping) or "_target_" not in node:
        raise TypeError(f"{key} needs a _target_, as in +{key}._target_=module.Name")
    try:
        return instantiate(_deferring(node), _convert_="all")
    except Exception as error:  # Hydra wraps whatever the constructor or the import raised
        cause = (str(error.__cause__ or error) or repr(error.__cause__)).splitlines()[0]
        raise ValueError(f"{key} ({node['_target_']}): {cause}") from error


def _deferring(node: Any) -> Any:
    """A function that lacks arguments is not called: it keeps those given, and awaits the scores."""
    if not isinstance(node, Mapping) or "_target_" not in node:
        return node
    node = {key: _deferring(value) for key, value in node.items()}
    target = get_object(node["_target_"])
    if inspect.isfunction(target):
        given = {key: value for key, value in node.items() if not key.startswith("_")}
        inspect.signature(target).bind_partial(**given)
        try:
            inspect.signature(target).bind(*node.get("_args_", ()), **given)
        except TypeError:
            node["_partial_"] = True
    return node
