"""The command line."""

import atexit
import io
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import hydra
import torch.distributed as dist
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from decodelab.engine.base import checks
from decodelab.engine.models.loading import check_launched, launched_ranks
from decodelab.engine.parallel.mirror import the_mirror
from decodelab.engine.parallel.program import on_rank_0
from decodelab.experiments import harness, spec_bench, speech_bench
from decodelab.experiments.bench import command as benchmark
from decodelab.experiments.conclusion import conclude
from decodelab.experiments.config import mixed_sweeps, strategy_paths, wandb_agent
from decodelab.experiments.config.errors import UsageError, blaming_input, say
from decodelab.experiments.config.settings import ExperimentSettings, Invocation
from decodelab.experiments.decode import command as decode
from decodelab.experiments.outcomes import INTERRUPTED, Outcome, diagnosis, outcome_of
from decodelab.experiments.parity import command as parity
from decodelab.experiments.runs.folder import locked
from decodelab.experiments.runs.tracking import Tracker
from decodelab.experiments.scoring import commands, curves_command, humaneval
from decodelab.experiments.sweep import Sweep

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
        outcome = outcome_of(number, Path(context.runtime.output_dir), sweep.folder, lambda: _run(config, sweep))
        here.append(outcome)
        sweep.record(outcome)

    try:
        sys.argv[1:] = map(_opened, wandb_agent.expand(sys.argv[1:]))
        unimported = strategy_paths.offer(sys.argv[1:])
        sys.argv[1:] = mixed_sweeps.separated(sys.argv[1:])
        job()
        outcomes = here if sweep.folder is None else conclude(sweep, sweep.folder, here)
        status = max((outcome.status for outcome in outcomes), default=0)
    except KeyboardInterrupt:
        folder = f" with output_dir={sweep.folder}" if sweep.folder else ""
        say(f"\ninterrupted; what had finished is kept, and the same command{folder} goes on from there")
        status = INTERRUPTED
    except Exception as error:
        status, message = diagnosis(error, sweep.folder, unimported)
        say(f"error: {message}")
    sweep.end()
    return status


def _opened(argument: str) -> str:
    """A chat template's arguments have any names, and Hydra sets a key that the config lacks only behind `++`."""
    return f"++{argument}" if argument.startswith("generation.chat_template_kwargs") else argument


def _set_up_process() -> None:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for a `_target_` of the user's own
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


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
