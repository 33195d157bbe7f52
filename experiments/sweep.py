"""A multirun as its launching process sees it. Hydra drops what jobs return, so each leaves a record on disk."""

import json
import os
import shutil
import uuid
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from decodelab.experiments import gpus
from decodelab.experiments.config.errors import UsageError
from decodelab.experiments.outcomes import Outcome
from decodelab.experiments.runs.folder import SWEEP, FolderTaken, holds_run, replace_file

_FOREIGN = "foreign"


class Sweep:
    """Submitit sends a copy with each job, which may run on any machine that sees the folder."""

    def __init__(self) -> None:
        self.folder: Path | None = None  # stays None in a single run
        self.config = DictConfig({})  # without the keys that are swept
        self._records = Path()
        self._earlier: str | None = None  # Hydra's account of the folder's last multirun, which it overwrites
        self._gpus: list[str] = []  # of the launching process, under the launcher `gpus`
        _latest.set(self)

    def begin(self, config: DictConfig) -> None:
        self.config, folder = config, Path(os.path.abspath(config.hydra.sweep.dir))
        self.folder, self._records = folder, folder / f".jobs-{uuid.uuid4().hex}"
        if config.hydra.runtime.choices["hydra/launcher"] == "gpus":
            self._gpus = gpus.visible()
        if (folder / SWEEP).is_file():
            self._earlier = (folder / SWEEP).read_text(encoding="utf-8")

    def take_gpu(self, device: str | None) -> None:
        """In a job under the launcher `gpus`, whose `model.device` is `device`."""
        if not self._gpus:
            raise UsageError("hydra/launcher=gpus found no GPU; name them in CUDA_VISIBLE_DEVICES")
        if device not in (None, "cuda"):
            raise UsageError(f"hydra/launcher=gpus chooses each job's device, so leave model.device={device} out")
        self._records.mkdir(parents=True, exist_ok=True)
        gpus.take(self._gpus, self._records)

    def check_free(self) -> None:
        """A multirun may repeat or extend an earlier one. Once a job has met another's run, the rest keep out too."""
        if self.folder and holds_run(self.folder):
            raise FolderTaken(f"{self.folder} holds the files of a different run; choose another output_dir")
        if self.folder and (self._records / _FOREIGN).exists():
            raise FolderTaken((self._records / _FOREIGN).read_text(encoding="utf-8"))

    def record(self, outcome: Outcome) -> None:
        if self.folder:
            self._records.mkdir(parents=True, exist_ok=True)
            replace_file(self._records / f"{outcome.number}.json", [json.dumps(vars(outcome))])
            if outcome.foreign:
                (self._records / _FOREIGN).write_text(outcome.error or "", encoding="utf-8")

    def end(self) -> list[Outcome]:
        """The outcomes so far, in the jobs' order. Their records are deleted."""
        if self.folder is None:
            return []
        outcomes = [Outcome(**json.loads(path.read_bytes())) for path in self._records.glob("*.json")]
        shutil.rmtree(self._records, ignore_errors=True)
        if any(outcome.foreign for outcome in outcomes):
            self.restore(self.folder)
        return sorted(outcomes, key=lambda outcome: outcome.number)

    def restore(self, folder: Path) -> None:
        """Put back Hydra's account of the last multirun, since this one has changed nothing."""
        if self._earlier is None:
            (folder / SWEEP).unlink(missing_ok=True)
        else:
            replace_file(folder / SWEEP, [self._earlier])


_latest: ContextVar[Sweep] = ContextVar("sweep")
OmegaConf.register_new_resolver("visible_gpus", lambda: max(1, len(gpus.visible())), replace=True)


class Begin(Callback):
    """Named in the config. Only a callback learns the sweep's folder in the launching process."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        _latest.get().begin(config)
