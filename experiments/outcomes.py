"""How a job or a command has ended: its exit status, and what the user is told of a failure."""

import dataclasses
import shlex
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path

from hydra.errors import HydraException, MissingConfigException, OverrideParseException

from decodelab.experiments.config import strategy_paths
from decodelab.experiments.config.errors import UsageError, lack_of_room, needs_extra, say
from decodelab.experiments.config.overrides import spell
from decodelab.experiments.runs.folder import FolderTaken
from decodelab.experiments.runs.tracking import NotLogged

FAILED, MISUSED, INTERRUPTED = 1, 2, 130


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How one job ended."""

    number: int
    folder: str
    status: int
    error: str | None = None
    finished: bool = False
    """Whether its folder is whole. It may still report a fault."""
    foreign: bool = False
    """Whether the folder turned out to be another run's."""


def outcome_of(number: int, folder: Path, sweep: Path | None, work: Callable[[], bool]) -> Outcome:
    try:
        return Outcome(number, str(folder), 0 if work() else FAILED, finished=True)
    except Exception as error:
        if full := lack_of_room(error):
            message = _no_room(full, sweep or folder)
            say(f"error: {message}")
            return Outcome(number, str(folder), FAILED, message)
        if isinstance(error, UsageError):
            say(f"error: {error}")
            finished, foreign = isinstance(error, NotLogged), isinstance(error, FolderTaken)
            return Outcome(number, str(folder), MISUSED, str(error), finished, foreign)
        say(traceback.format_exc())
        return Outcome(number, str(folder), FAILED, repr(error))


def diagnosis(error: Exception, sweep: Path | None, unimported: Mapping[str, str]) -> tuple[int, str]:
    """The status and the message for what went wrong outside any job. What is not foreseen is raised."""
    if full := lack_of_room(error):
        return FAILED, _no_room(full, sweep)
    if isinstance(error, HydraException | UsageError):
        return MISUSED, _explained(error, unimported)
    if isinstance(error, FileExistsError | NotADirectoryError | PermissionError):  # Hydra makes the folder
        return MISUSED, f"output_dir: {error}"
    if isinstance(error, RuntimeError) and sweep:  # from Submitit: a job could not start, or was killed
        return FAILED, f"{error}\nOnce its other jobs have ended, the same command with output_dir={sweep} goes on"
    raise error


def _no_room(error: OSError, folder: Path | None) -> str:
    where = f" with {shlex.quote(f'output_dir={spell(str(folder))}')}" if folder else ""
    return (
        f"the disk has no room for what this run writes: {error}. What had finished is kept; "
        f"free some space, and the same command{where} resumes from there"
    )


def _explained(error: Exception, unimported: Mapping[str, str]) -> str:
    for path, cause in unimported.items():
        if isinstance(error, MissingConfigException) and error.missing_cfg_file == f"{strategy_paths.GROUP}/{path}":
            return f"decoding={path} is no config's name, and cannot be imported as module.Name: {cause}"
    return f"{error}{_advice(error)}"


def _advice(error: Exception) -> str:
    if isinstance(error, OverrideParseException) and "=" in error.override:
        key, _, value = error.override.partition("=")
        return f"\nIf the value of {key} is text, Hydra needs inner quotes: {shlex.quote(f'{key}={spell(value)}')}"
    if isinstance(error, MissingConfigException) and "launcher/submitit" in str(error):
        return "\n" + needs_extra("A launcher of Submitit", "slurm")
    if isinstance(error, MissingConfigException) and "launcher/joblib" in str(error):
        return "\n" + needs_extra("The launcher gpus", "gpus")
    if isinstance(error, MissingConfigException) and str(error.missing_cfg_file).startswith(f"{strategy_paths.GROUP}/"):
        return "\nA strategy of your own goes by its import path, as in decoding=mine.MyStrategy"
    return ""
