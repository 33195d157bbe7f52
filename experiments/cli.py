"""The command line."""

import atexit
import io
import os
import shlex
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import hydra
import torch.distributed as dist
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from decodelab.engine.base import checks
from decodelab.engine.models.loading import check_launched, launched_ranks
from decodelab.engine.parallel.mirror import the_mirror
from decodelab.engine.parallel.program import on_rank_0
from decodelab.experiments import harness, spec_bench, speech_bench
from decodelab.experiments.bench import command as benchmark
from decodelab.experiments.config import mixed_sweeps, strategy_paths, wandb_agent
from decodelab.experiments.config.errors import UsageError, blaming_input, lack_of_room, say
from decodelab.experiments.config.overrides import spell
from decodelab.experiments.config.settings import ExperimentSettings, Invocation
from decodelab.experiments.decode import command as decode
from decodelab.experiments.decode import shards
from decodelab.experiments.parity import command as parity
from decodelab.experiments.runs import attempts
from decodelab.experiments.runs.folder import MERGED, FolderTaken, SavedRun, locked, read_marks
from decodelab.experiments.runs.tracking import NotLogged, Tracker
from decodelab.experiments.scoring import commands, comparison, curves_command, humaneval
from decodelab.experiments.sweep import Outcome, Sweep

_EXPERIMENTS: dict[str, Callable[[Invocation], bool]] = {
    "decode": decode.run,
    "parity": parity.run,
    "benchmark": benchmark.run,
    "speculation": spec_bench.run,
    "speech": speech_bench.run,
    "score": commands.score,
    "compare": commands.compare,
    "curves": curves_command.run,
    "harness": harness.run,
    "humaneval": humaneval.export,
}
_SHARDED = ("decode", "harness")  # the others also run HF's own code on the model, or load none
_FAILED, _MISUSED, _INTERRUPTED = 1, 2, 130


def main() -> None:
    """Exits with the worst status of its jobs; one job's failure does not stop a sweep."""
    _set_up_process()
    sys.exit(_run_jobs() if launched_ranks() == 1 else _run_sharded())


def _run_sharded() -> int:
    """A process group that this makes is destroyed at exit, unless a rank has failed: NCCL would then wait for it."""
    if not dist.is_initialized():
        # Exit handlers run last to first, so by then the engines have dropped the graphs that hold NCCL's calls.
        atexit.register(dist.destroy_process_group)
    in_step = False
    try:
        status = on_rank_0(_run_jobs) or 0
        in_step = not the_mirror().ranks.failures.has_failed
    finally:
        if not in_step:
            atexit.unregister(dist.destroy_process_group)
    return status


def _run_jobs() -> int:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, and what is shown is decided here
    sweep = Sweep()
    here: list[Outcome] = []  # of the jobs that ran in this process
    unimported: dict[str, str] = {}

    @hydra.main(config_path="pkg://decodelab.conf", config_name="config", version_base="1.3")
    def job(config: DictConfig) -> None:
        _set_up_process()  # under Submitit it is a new one
        context = HydraConfig.get()
        number = context.job.num if sweep.folder else 0
        outcome = _outcome_of(number, Path(context.runtime.output_dir), sweep.folder, lambda: _run(config, sweep))
        here.append(outcome)
        sweep.record(outcome)

    try:
        sys.argv[1:] = map(_opened, wandb_agent.expand(sys.argv[1:]))
        unimported = strategy_paths.offer(sys.argv[1:])
        sys.argv[1:] = mixed_sweeps.separated(sys.argv[1:])
        job()
        outcomes = here if sweep.folder is None else _conclude(sweep, sweep.folder, here)
        status = max((outcome.status for outcome in outcomes), default=0)
    except KeyboardInterrupt:
        folder = f" with output_dir={sweep.folder}" if sweep.folder else ""
        say(f"\ninterrupted; what had finished is kept, and the same command{folder} goes on from there")
        status = _INTERRUPTED
    except Exception as error:
        status, message = _diagnosis(error, sweep.folder, unimported)
        say(f"error: {message}")
    sweep.end()
    return status


def _diagnosis(error: Exception, sweep: Path | None, unimported: Mapping[str, str]) -> tuple[int, str]:
    """The status and the message for what went wrong outside any job. What is not foreseen is raised."""
    if full := lack_of_room(error):
        return _FAILED, _no_room(full, sweep)
    if isinstance(error, HydraException | UsageError):
        return _MISUSED, _explained(error, unimported)
    if isinstance(error, FileExistsError | NotADirectoryError | PermissionError):  # Hydra makes the folder
        return _MISUSED, f"output_dir: {error}"
    if isinstance(error, RuntimeError) and sweep:  # from Submitit: a job could not start, or was killed
        return _FAILED, f"{error}\nOnce its other jobs have ended, the same command with output_dir={sweep} goes on"
    raise error


def _no_room(error: OSError, folder: Path | None) -> str:
    where = f" with {shlex.quote(f'output_dir={spell(str(folder))}')}" if folder else ""
    return (
        f"the disk has no room for what this run writes: {error}. What had finished is kept; "
        f"free some space, and the same command{where} resumes from there"
    )


def _opened(argument: str) -> str:
    """A chat template's arguments have any names, and Hydra sets a key that the config lacks only behind `++`."""
    return f"++{argument}" if argument.startswith("generation.chat_template_kwargs") else argument


def _set_up_process() -> None:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for a `_target_` of the user's own
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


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
        return "\nSubmitit's launchers need the extra `slurm`: run pip install '.[slurm]' in a clone"
    if isinstance(error, MissingConfigException) and "launcher/joblib" in str(error):
        return "\nThe launcher gpus needs the extra `gpus`: run pip install '.[gpus]' in a clone"
    if isinstance(error, MissingConfigException) and str(error.missing_cfg_file).startswith(f"{strategy_paths.GROUP}/"):
        return "\nA strategy of your own goes by its import path, as in decoding=mine.MyStrategy"
    return ""


def _outcome_of(number: int, folder: Path, sweep: Path | None, work: Callable[[], bool]) -> Outcome:
    try:
        return Outcome(number, str(folder), 0 if work() else _FAILED, finished=True)
    except Exception as error:
        if full := lack_of_room(error):
            message = _no_room(full, sweep or folder)
            say(f"error: {message}")
            return Outcome(number, str(folder), _FAILED, message)
        if isinstance(error, UsageError):
            say(f"error: {error}")
            finished, foreign = isinstance(error, NotLogged), isinstance(error, FolderTaken)
            return Outcome(number, str(folder), _MISUSED, str(error), finished, foreign)
        say(traceback.format_exc())
        return Outcome(number, str(folder), _FAILED, repr(error))


def _run(config: DictConfig, sweep: Sweep) -> bool:
    sweep.check_free()
    invocation = _invocation(config)
    with blaming_input():
        if HydraConfig.get().runtime.choices["hydra/launcher"] == "gpus":
            sweep.take_gpu(invocation.config["model"]["device"])
        name = invocation.section("experiment", ExperimentSettings).name
        tracker = invocation.section("wandb", Tracker)
        _check_ranks(name, invocation)
    if name not in _EXPERIMENTS:
        raise UsageError(f"experiment must be one of {', '.join(_EXPERIMENTS)}, not {name!r}")
    with locked(invocation.folder), tracker.job(invocation.folder, sweep.folder, invocation.config) as log:
        sound = _EXPERIMENTS[name](replace(invocation, report_progress=log.progress))
        is_shard = name == "decode" and invocation.config["shard"]["count"] > 1
        (log.end_shard if is_shard else log.publish)(sound)
    return sound


def _check_ranks(experiment: str, invocation: Invocation) -> None:
    ranks = checks.integer("model.tensor_parallel", invocation.mapping("model").get("tensor_parallel", 1), 1)
    if ranks > 1 and experiment not in _SHARDED:
        raise ValueError(f"model.tensor_parallel is for experiment={' or '.join(_SHARDED)}, not {experiment}")
    if ranks > 1 and (launcher := HydraConfig.get().runtime.choices["hydra/launcher"]) != "basic":
        raise ValueError(f"model.tensor_parallel needs the processes of torchrun, not hydra/launcher={launcher}")
    check_launched("model.tensor_parallel", ranks)


def _invocation(config: DictConfig) -> Invocation:
    context = HydraConfig.get()
    sweep = context.mode == RunMode.MULTIRUN
    if not sweep and (launcher := context.runtime.choices["hydra/launcher"]) != "basic":
        raise UsageError(f"hydra/launcher={launcher} starts the jobs of a multirun; add -m")
    try:
        resolved: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UsageError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    typed = tuple(mixed_sweeps.spelt_out(context.overrides.task))
    keys = frozenset(override.key_or_group for override in OverridesParser.create().parse_overrides(list(typed)))
    return Invocation(resolved, keys, Path(context.runtime.output_dir), sweep, typed)


def _conclude(sweep: Sweep, root: Path, here: Sequence[Outcome]) -> list[Outcome]:
    """Merge a multirun's shards and compare its runs. Returns the outcomes of its jobs and of that work."""
    jobs = sweep.end()
    for job in jobs:
        if job.status and job not in here:
            say(f"job {job.number} failed: {job.error or f'see its report in {job.folder}'}")
    finished = [Path(job.folder) for job in jobs if job.finished]
    if not finished or any(job.foreign for job in jobs):  # then the merged runs and tables are another's too
        return jobs
    with blaming_input():
        section: Any = OmegaConf.to_object(sweep.config.wandb)
        tracker = Tracker(**section)
        shard_groups = shards.among(finished)

    def merge(group: Sequence[SavedRun], folder: Path) -> bool:
        with locked(folder), tracker.job(folder, root, group[0].metrics["config"]) as log:
            log.publish(sound := shards.merge(group, folder, sweep.config.resume.across_releases))
        return sound

    def compare(folders: Sequence[Path]) -> bool:
        with blaming_input():
            files = comparison.report(root, folders)
        tracker.publish_sweep(root, files)
        return True

    merges = []
    for number, group in enumerate(shard_groups):
        folder = root / MERGED / str(number)
        merges.append(_outcome_of(number, folder, root, partial(merge, group, folder)))
    if any(one.foreign for one in merges):
        return jobs + merges
    shard_folders = {shard.path for group in shard_groups for shard in group}
    whole = [folder for folder in finished if folder not in shard_folders]
    whole += [Path(one.folder) for one in merges if one.finished]
    if all(_left_as_it_was(one) for one in jobs + merges) and (root / comparison.PAGE).exists():
        sweep.restore(root)
        say(f"note: another release finished this sweep, whose comparison stays in {root / comparison.PAGE}")
        return jobs + merges
    return [*jobs, *merges, _outcome_of(0, root, root, partial(compare, whole))]


def _left_as_it_was(outcome: Outcome) -> bool:
    """Whether another release wrote its folder's `metrics.json`, and so this one has not."""
    marks = read_marks(Path(outcome.folder)) if outcome.finished else []
    return bool(attempts.other_releases(mark.writer for mark in marks))
