"""The Hydra config as checked, typed settings."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from hydra.utils import instantiate

from decodelab import Strategy
from decodelab.engine import checks
from decodelab.engine.loading import resolve_device, resolve_dtype

T = TypeVar("T")


@dataclass(frozen=True)
class Invocation:
    """One job of the command line."""

    config: dict[str, Any]  # resolved; each experiment turns its sections into the classes below
    overridden: frozenset[str]  # the keys that the user set
    folder: Path
    sweep: bool

    def section(self, name: str, kind: type[T]) -> T:
        values = self.mapping(name)
        checks.known(f"{name} key", values, [field.name for field in dataclasses.fields(kind)])  # type: ignore[arg-type]
        return kind(**values)

    def mapping(self, name: str) -> dict[str, Any]:
        if not isinstance(self.config.get(name), dict):
            raise TypeError(f"{name} is a group of keys; set one of them, as in {name}.KEY=VALUE")
        return dict(self.config[name])

    def reads_only(self, keys: Collection[str]) -> None:
        """Refuse a key that the user set and this experiment would not read."""
        for key in sorted(self.overridden):
            if not {key, key.partition(".")[0]} & {*keys, "experiment", "output_dir"}:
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

    def __post_init__(self) -> None:
        resolve_dtype(self.dtype)
        resolve_device(self.device)
        checks.boolean("model.chat_template", self.chat_template)


@dataclass(frozen=True)
class DataSettings:
    path: str | None
    field: str | None
    limit: int | None

    def __post_init__(self) -> None:
        if self.limit is not None:
            checks.integer("data.limit", self.limit, 1)


@dataclass(frozen=True)
class EngineSettings:
    cache_tokens: int | None
    block_size: int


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


def build_strategy(decoding: Mapping[str, Any]) -> Strategy:
    try:
        strategy = instantiate(decoding, _convert_="all")
    except Exception as error:  # Hydra wraps whatever the constructor or the import raised
        cause = str(error.__cause__ or error).splitlines()[0]
        raise ValueError(f"decoding ({decoding.get('_target_')}): {cause}") from error
    if not isinstance(strategy, Strategy):
        raise TypeError(f"decoding._target_ must name a Strategy, not {decoding.get('_target_')}")
    return strategy
