"""What follows a multirun's jobs: merging its shards, and comparing its runs."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from decodelab.experiments.config.errors import blaming_input, say
from decodelab.experiments.decode import shards
from decodelab.experiments.outcomes import Outcome, outcome_of
from decodelab.experiments.runs import attempts
from decodelab.experiments.runs.folder import MERGED, SavedRun, locked, read_marks
from decodelab.experiments.runs.tracking import Tracker
from decodelab.experiments.scoring import comparison
from decodelab.experiments.sweep import Sweep


def conclude(sweep: Sweep, root: Path, here: Sequence[Outcome]) -> list[Outcome]:
    """Returns the outcomes of the jobs, and of merging and comparing them."""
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
        merges.append(outcome_of(number, folder, root, partial(merge, group, folder)))
    if any(one.foreign for one in merges):
        return jobs + merges
    shard_folders = {shard.path for group in shard_groups for shard in group}
    whole = [folder for folder in finished if folder not in shard_folders]
    whole += [Path(one.folder) for one in merges if one.finished]
    if all(_left_as_it_was(one) for one in jobs + merges) and (root / comparison.PAGE).exists():
        sweep.restore(root)
        say(f"note: another release finished this sweep, whose comparison stays in {root / comparison.PAGE}")
        return jobs + merges
    return [*jobs, *merges, outcome_of(0, root, root, partial(compare, whole))]


def _left_as_it_was(outcome: Outcome) -> bool:
    """Whether another release wrote its folder's `metrics.json`, and so this one has not."""
    marks = read_marks(Path(outcome.folder)) if outcome.finished else []
    return bool(attempts.other_releases(mark.writer for mark in marks))
