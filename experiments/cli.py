"""The command line."""

import io
import os
import sys
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from decodelab.experiments import benchmark, decode
from decodelab.experiments.errors import UsageError, blaming_input
from decodelab.experiments.settings import ExperimentSettings, Invocation

_EXPERIMENTS = {"decode": decode.run, "benchmark": benchmark.run}
_FAILED, _MISUSED, _INTERRUPTED = 1, 2, 130


def main() -> None:
    """Exits with the worst status of its jobs; one job's failure does not stop a sweep."""
    sys.path.append(os.getcwd())  # for a `_target_` of the user's own
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, and what is shown is decided here
    statuses = [0]

    @hydra.main(config_path="pkg://decodelab.conf", config_name="config", version_base="1.3")
    def job(config: DictConfig) -> None:
        statuses.append(_run(config))

    try:
        job()
    except KeyboardInterrupt:
        print("\ninterrupted; what had finished is in the output folder", file=sys.stderr)
        statuses.append(_INTERRUPTED)
    except HydraException as error:
        print(f"error: {error}", file=sys.stderr)
        statuses.append(_MISUSED)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:  # from Hydra, which makes the folder
        print(f"error: output_dir: {error}", file=sys.stderr)
        statuses.append(_MISUSED)
    sys.exit(max(statuses))


def _run(config: DictConfig) -> int:
    try:
        invocation = _invocation(config)
        with blaming_input():
            name = invocation.section("experiment", ExperimentSettings).name
        if name not in _EXPERIMENTS:
            raise UsageError(f"experiment must be one of {', '.join(_EXPERIMENTS)}, not {name!r}")
        return 0 if _EXPERIMENTS[name](invocation) else _FAILED
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return _MISUSED


def _invocation(config: DictConfig) -> Invocation:
    context = HydraConfig.get()
    try:
        resolved: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UsageError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    overrides = OverridesParser.create().parse_overrides(list(context.overrides.task))
    keys = frozenset(override.key_or_group for override in overrides)
    return Invocation(resolved, keys, Path(context.runtime.output_dir), context.mode == RunMode.MULTIRUN)
