"""The model that the jobs of one process share."""

import dataclasses
import gc
from typing import Any

from decodelab import Engine
from decodelab.engine.models.loading import check_splittable
from decodelab.engine.parallel.program import on_every_rank
from decodelab.experiments.config.settings import EngineSettings, ModelSettings
from decodelab.experiments.data.chat import stop_clock
from decodelab.experiments.runs.fingerprint import weights


@dataclasses.dataclass
class Loaded:
    engine: Engine
    references: dict[Any, Any] = dataclasses.field(default_factory=dict)
    """HF's outputs on this model, which `Parity` keeps here."""
    jobs: int = 0
    """How many have been given it. From the second on, its prefix cache may hold another job's prompts."""

    @property
    def dtype(self) -> str:
        """The weights' own, whatever the config said."""
        return str(self.engine.model.dtype).removeprefix("torch.")


_latest: dict[tuple[object, ...], Loaded] = {}  # one at most: two models may not fit


def load(model: ModelSettings, pool: EngineSettings) -> Loaded:
    """The last job's engine, if it had these settings and the files are the same."""
    key = repr(dataclasses.replace(model, chat_template=True)), pool, *weights(model)
    if key not in _latest:
        unload()
        engine = _engine(model, pool) if model.tensor_parallel == 1 else _sharded_engine(model, pool)
        if engine.tokenizer is None:
            raise ValueError(f"model.name: the folder {model.name} holds no tokenizer")
        stop_clock(engine.tokenizer)
        _latest[key] = Loaded(engine)
    _latest[key].jobs += 1
    return _latest[key]


def _sharded_engine(model: ModelSettings, pool: EngineSettings) -> Engine:
    """An error on all ranks would end a whole sweep, so rank 0 first looks for the likely ones."""
    if model.adapter is not None or model.quantization_config is not None or pool.backend != "paged":
        raise ValueError("model.tensor_parallel cannot go with model.adapter, quantization_config or engine.backend")
    check_splittable(str(model.name), model.revision, model.trust_remote_code, model.tensor_parallel, model.device)
    return on_every_rank(_engine, model, pool)


def _engine(model: ModelSettings, pool: EngineSettings) -> Engine:
    return Engine.from_pretrained(
        str(model.name),
        dtype=model.dtype,
        device=model.device,
        revision=model.revision,
        adapter=None if model.adapter is None else str(model.adapter),
        quantization_config=model.quantization(),
        tensor_parallel=model.tensor_parallel,
        trust_remote_code=model.trust_remote_code,
        **dataclasses.asdict(pool),
    )


def unload() -> None:
    if _latest:
        _latest.clear()
        gc.collect()
