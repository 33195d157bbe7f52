"""Whether a run may go on in its folder, and what it shares with the other shards and jobs beside it."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime

from decodelab.experiments.config.errors import say
from decodelab.experiments.config.settings import Invocation, ResumeSettings
from decodelab.experiments.runs import attempts, environment
from decodelab.experiments.runs.attempts import Mark
from decodelab.experiments.runs.fingerprint import digest
from decodelab.experiments.runs.folder import FolderTaken, RunFolder, by_number, holds_results, read_marks
from decodelab.experiments.runs.formats import Attempt

_DATED = "????-??-??/??-??-??"


def across_releases(invocation: Invocation) -> bool:
    return invocation.section("resume", ResumeSettings).across_releases


def take_over(folder: RunFolder, invocation: Invocation) -> None:
    """The default folder names the time, so the same command never finds its own again."""
    if "output_dir" in invocation.overridden or not folder.path.match(f"outputs/{_DATED}"):
        return
    newest_first = sorted(folder.path.parents[1].glob(_DATED), reverse=True)
    if other := folder.take_over(newest_first, across_releases(invocation)):
        say(f"note: taking over what the same run had finished in {other}")


def check_release(folder: RunFolder, invocation: Invocation) -> None:
    """Refuse to finish what another release began: this run, or the shards or sweep that it is a part of."""
    if across_releases(invocation) or folder.finished:
        return
    sibling = next(_siblings(folder, invocation, with_results=True), [])
    beside = attempts.other_releases(attempts.workers(sibling))
    for path, others in {folder.path: folder.other_releases, folder.path.parent: beside}.items():
        if others:
            raise FolderTaken(
                f"{path} holds unfinished work of {others[0]}, and this is {attempts.release(environment.versions())}, "
                "which may decode otherwise; add resume.across_releases=true to keep its lines and finish it, "
                "or choose another output_dir"
            )


def check_settled(folder: RunFolder, settled: Attempt) -> None:
    """Refuse to go on if the loaded model has settled a key otherwise than before, as another GPU may `dtype=auto`."""
    for attempt in folder.attempts():
        for name, now in settled.items():
            if digest(before := attempt.get(name, now)) != digest(now):
                raise FolderTaken(
                    f"the lines in {folder.path} were made with the {name} {before}, and this run has {now}; "
                    "choose another output_dir"
                )


def run_date(folder: RunFolder, invocation: Invocation) -> datetime:
    """What a chat template is told the time is: when the run began, or the shards or sweep that it is a part of."""
    dates = (mark.date for marks in _siblings(folder, invocation) for mark in marks if mark.date)
    date = folder.date or next(dates, None)
    return datetime.fromisoformat(date) if date else datetime.now().replace(microsecond=0)


def _siblings(folder: RunFolder, invocation: Invocation, with_results: bool = False) -> Iterator[list[Mark]]:
    """The marks of the sweep's other jobs or, for a shard that runs by itself, of the run's other shards."""
    if not invocation.sweep and invocation.config["shard"]["count"] == 1:
        return
    for path in sorted(folder.path.parent.glob("*"), key=by_number):
        with suppress(OSError, ValueError):  # anything may lie beside a folder
            if path == folder.path or (with_results and not holds_results(path)):
                continue
            marks = read_marks(path)
            if marks and (invocation.sweep or folder.differs_from(marks[0]) == ["shard"]):
                yield marks
