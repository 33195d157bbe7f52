"""A run's folder: writing it so that nothing is lost, and reading it. See docs/reference/run-folders.md."""

import dataclasses
import itertools
import json
import math
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, cast

from filelock import FileLock, Timeout

from decodelab.experiments.config.errors import UsageError, say
from decodelab.experiments.runs import attempts
from decodelab.experiments.runs.attempts import Mark
from decodelab.experiments.runs.fingerprint import digest
from decodelab.experiments.runs.formats import Attempt, OutputLine, RunMetrics
from decodelab.experiments.runs.html import render
from decodelab.experiments.runs.progress import Progress

FORMAT_VERSION = 3
OUTPUTS, METRICS = "outputs.jsonl", "metrics.json"
REPORT, MERGED, EARLIER = "report.html", "merged", "earlier"
SCORES, PROMPT_SCORES = "scores.json", "scores.jsonl"
SWEEP = "multirun.yaml"  # Hydra writes it

_PARTIAL, _STARTED, _LOCK = "outputs.jsonl.partial", "started.json", ".lock"
_UNMARKED = OUTPUTS, _PARTIAL, REPORT, SWEEP, SCORES  # in a folder that names no run, these are someone's
_RESULTS = OUTPUTS, _PARTIAL, REPORT, SCORES, PROMPT_SCORES, METRICS


class FolderTaken(UsageError):
    """The folder belongs to another run, and was left as it was."""


def replace_file(path: Path, pieces: Iterable[str]) -> None:
    """A reader sees the old file or the whole new one, also after a power cut."""
    draft = path.with_name(f".{path.name}.tmp")
    try:
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)  # it may be what fills the disk
        raise


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """One process at a time works in a folder. The system frees the lock of one that is killed."""
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path / _LOCK).acquire(timeout=0)
    except Timeout as error:
        raise FolderTaken(f"another run is writing to {path}; wait for it, or choose another output_dir") from error
    try:
        with lock:
            yield
    finally:
        with suppress(OSError):
            (path / _LOCK).unlink()


def read_versioned(path: Path, latest: int) -> dict[str, Any]:
    """A JSON file of any format up to the `latest`."""
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        version = stored["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} was not written by decodelab") from error
    if version not in range(1, latest + 1):
        raise ValueError(f"{path} has format {version}, and this decodelab reads up to {latest}; upgrade it")
    return stored


def read_metrics(path: Path) -> dict[str, Any]:
    """`metrics.json` of any release up to this one."""
    return read_versioned(path, FORMAT_VERSION)


def by_number(path: Path) -> tuple[int, str]:
    """A key for sorting a sweep's folders, by which 2 comes before 10."""
    return len(str(path)), str(path)


@dataclasses.dataclass(frozen=True)
class SavedRun:
    path: Path
    metrics: RunMetrics

    @property
    def mark(self) -> Mark:
        return Mark.of(self.metrics)

    @property
    def other_releases(self) -> list[str]:
        return attempts.other_releases(attempts.workers([self.mark]))

    def lines(self) -> Iterator[OutputLine]:
        """Those of `outputs.jsonl`, one at a time, with the fields that format 1 lacked."""
        path, count = self.path / OUTPUTS, 0
        with path.open("rb") as file:
            for number, text in enumerate(file, 1):
                if not text.strip():
                    continue
                count += 1
                try:
                    line = json.loads(text)
                except ValueError as error:
                    raise ValueError(f"{path}, line {number}: not JSON; the file is damaged") from error
                if self.metrics["format_version"] == 1 and "prompt" in line:
                    line |= {"references": [], "record": {"prompt": line["prompt"]}, "stats": None}
                yield line
        if count != self.metrics.get("prompts", count):
            raise ValueError(f"{path} has {count} lines, and the run had {self.metrics['prompts']} prompts")

    def update(self, entries: Mapping[str, Any]) -> "SavedRun":
        text = json.dumps({**self.metrics, **entries}, indent=2, default=str)
        replace_file(self.path / METRICS, [text, "\n"])
        return SavedRun(self.path, json.loads(text))


def holds_run(path: Path) -> bool:
    return (path / METRICS).exists() or (path / _STARTED).exists()


def holds_results(path: Path) -> bool:
    """A run that died before its first result has nothing to lose."""
    return any((path / name).exists() for name in (METRICS, *_UNMARKED))


def read_marks(path: Path) -> list[Mark]:
    """What says whose a folder is: `started.json` while an attempt has not ended, and `metrics.json` once one has."""
    return [Mark.of(read_metrics(path / name)) for name in (_STARTED, METRICS) if (path / name).exists()]


def read_run(path: str | os.PathLike[str]) -> SavedRun:
    path = Path(path).expanduser()
    if (path / METRICS).is_file():
        return SavedRun(path, cast(RunMetrics, read_metrics(path / METRICS)))
    if (path / _STARTED).is_file():
        raise ValueError(f"the run in {path} has not finished; its command resumes it")
    raise ValueError(f"{path} is not a run's folder: it has no {METRICS}")


def find_runs(path: str | os.PathLike[str]) -> list[SavedRun]:
    """The run in a folder, or the finished decoding runs of a sweep in their order. Shards count once, merged."""
    path = Path(path).expanduser()
    found = [file.parent for pattern in ("*", f"{MERGED}/*") for file in path.glob(f"{pattern}/{METRICS}")]
    if (path / METRICS).exists() or not found:
        return [read_run(path)]
    runs = map(read_run, sorted(found, key=by_number))
    return [run for run in runs if run.metrics["experiment"] == "decode" and not run.metrics.get("shard")]


class _Place(NamedTuple):
    """Where a prompt's line is, and the index of the attempt that made it."""

    file: str
    offset: int
    attempt: int


class RunFolder:
    """`identity` is all that decides the outputs. A folder is used again only by a run with the same one.

    If it is a mapping, a refusal names the entries that differ. Nothing is written before `start` or `resume`.
    """

    def __init__(self, path: Path, identity: object) -> None:
        self.path = path
        self._parts = {key: digest(part) for key, part in identity.items()} if isinstance(identity, Mapping) else {}
        self._fingerprint = digest(self._parts or identity)
        self._header = RunMetrics(format_version=FORMAT_VERSION, fingerprint=self._fingerprint, identity=self._parts)
        self._noted: dict[str, Any] = {}
        self._open()

    def _open(self) -> None:
        self._marks = read_marks(self.path) if holds_results(self.path) else []
        self._check_ours()
        listing = next((mark for mark in self._marks if mark.lists_attempts), None)
        oldest_first = [listing] if listing else reversed(self._marks)
        self._attempts = [attempt for mark in oldest_first for attempt in mark.attempts]
        self.done: set[str] = set()
        """The ids whose line has no error. Such a line is never replaced."""
        self._places: dict[str, _Place] = {}
        self._find_lines()

    def _check_ours(self) -> None:
        others = [mark for mark in self._marks if mark.fingerprint != self._fingerprint]
        if others or (not self._marks and holds_results(self.path)):
            changed = ", ".join(self.differs_from(others[0])) if others else ""
            raise FolderTaken(
                f"{self.path} holds the files of a different run{f' (it differs in: {changed})' if changed else ''}; "
                "choose another output_dir, or delete them"
            )

    def _find_lines(self) -> None:
        """An attempt that has ended lists its ids, unless it was the only one. One that was killed is the last, and
        has the lines from its offset on.
        """
        makers: dict[str, int] = {}
        for number, attempt in enumerate(self._attempts):
            makers |= dict.fromkeys(attempts.read_ids(attempt.get("prompts", "")), number)
        last = len(self._attempts) - 1
        killed_from = self._attempts[last].get("offset", math.inf) if self._attempts else math.inf
        for name in OUTPUTS, _PARTIAL:
            for offset, line in _whole_lines(self.path / name):
                self._keep(line, _Place(name, offset, makers.get(line["id"], 0)))
                if name == _PARTIAL and offset >= killed_from:  # also if it had got as far as outputs.jsonl
                    self._places[line["id"]] = self._places[line["id"]]._replace(attempt=last)

    def _keep(self, line: Mapping[str, Any], place: _Place) -> None:
        if line["id"] not in self.done:
            self._places[line["id"]] = place
            if not line["error"]:
                self.done.add(line["id"])

    def differs_from(self, mark: Mark) -> list[str]:
        """The parts of the identity. A mark of another experiment, or of format 1, lacks ours and differs in none."""
        return [name for name, part in self._parts.items() if mark.identity.get(name, part) != part]

    @property
    def finished(self) -> SavedRun | None:
        return read_run(self.path) if (self.path / METRICS).exists() and not (self.path / _PARTIAL).exists() else None

    @property
    def other_releases(self) -> list[str]:
        """Of decodelab or transformers, that have worked here."""
        return attempts.other_releases(attempts.workers(self._marks))

    @property
    def date(self) -> str | None:
        """The run's own. Format 2 stored none, and its mark was written while it decoded."""
        if not self._marks:
            return None
        file = self.path / (_STARTED if (self.path / _STARTED).exists() else METRICS)
        return self._marks[0].date or datetime.fromtimestamp(int(file.stat().st_mtime)).isoformat()

    def maker(self, id: str) -> Attempt:
        return self._attempts[self._places[id].attempt]

    def attempts(self) -> list[Attempt]:
        """Those that made any of the present lines, with their ids."""
        ids = defaultdict[int, list[str]](list)
        for id, place in self._places.items():
            ids[place.attempt].append(id)
        ended = [
            attempt | {"prompts": attempts.spell_ids(ids[number])}
            for number, attempt in enumerate(self._attempts)
            if number in ids
        ]
        for attempt in ended:
            attempt.pop("offset", None)
        return ended

    def start(self) -> None:
        """Begin from nothing. An earlier run's files move to a numbered folder under `earlier`."""
        if self.finished and self.other_releases:
            raise FolderTaken(
                f"{self.path} holds a finished run of {self.other_releases[0]}, which is left as it is; "
                "choose another output_dir"
            )
        self.note()
        if files := [name for name in _RESULTS if (self.path / name).exists()]:
            numbered = (self.path / EARLIER / str(number) for number in itertools.count())
            aside = next(path for path in numbered if not path.exists())
            aside.mkdir(parents=True)
            for name in files:
                (self.path / name).replace(aside / name)
            say(f"note: the earlier results in this folder are now in {aside}")
        self._open()

    def resume(self, attempt: Attempt) -> Progress:
        """Go on from earlier attempts. Returns what they have cost."""
        progress = next((mark.progress for mark in self._marks if mark.progress), None)
        listed = [*self.attempts(), attempt | {"offset": _cut_torn_line(self.path / _PARTIAL)}]
        self._attempts.append(attempt)
        self.note(progress=progress, attempts=listed, date=attempt["date"])
        return progress or Progress()

    def take_over(self, candidates: Iterable[Path], across_releases: bool) -> Path | None:
        """Move here what a killed attempt at this run left in one of these folders. Returns that folder."""
        for other in (one for one in candidates if (one / _PARTIAL).exists() and not (one / METRICS).exists()):
            with suppress(FolderTaken, FileNotFoundError, PermissionError, ValueError):
                mark = Mark.of(read_metrics(other / _STARTED))
                same_release = not attempts.other_releases(attempts.workers([mark]))
                if mark.fingerprint == self._fingerprint and (same_release or across_releases):
                    with locked(other):
                        shutil.copy2(other / _STARTED, self.path)
                        (other / _PARTIAL).replace(self.path / _PARTIAL)
                        (other / _STARTED).unlink()
                    self._open()
                    return other
        return None

    def note(self, **entries: Any) -> None:
        """Mark the folder as this run's, with entries for `resume`."""
        self._noted |= entries
        self.path.mkdir(parents=True, exist_ok=True)
        replace_file(self.path / _STARTED, [_json({**self._header, **self._noted})])

    def add(self, line: Mapping[str, Any]) -> None:
        """Keep one finished prompt, in case the run dies."""
        if line.get("id") in self.done:
            return
        with (self.path / _PARTIAL).open("ab") as file:
            if "id" in line:
                self._keep(line, _Place(_PARTIAL, file.tell(), len(self._attempts) - 1))
            file.write(_json(line).encode())

    def lines(self, ids: Iterable[str]) -> Iterator[dict[str, Any]]:
        """The line of each id, from this attempt or an earlier one."""
        with ExitStack() as stack:
            names = {place.file for place in self._places.values()}
            files = {name: stack.enter_context((self.path / name).open("rb")) for name in names}
            for place in (self._places[id] for id in ids):
                files[place.file].seek(place.offset)
                yield json.loads(files[place.file].readline())

    def drop_scores(self) -> None:
        """Before lines change, so that their scores do not outlast them if scoring the new ones fails."""
        for name in SCORES, PROMPT_SCORES:
            (self.path / name).unlink(missing_ok=True)

    def write_outputs(self, lines: Iterable[Mapping[str, Any]]) -> None:
        replace_file(self.path / OUTPUTS, map(_json, lines))

    def outputs(self) -> Iterator[OutputLine]:
        return SavedRun(self.path, self._header).lines()

    def write_metrics(self, metrics: Mapping[str, Any]) -> SavedRun:
        """From here on the run counts as finished."""
        run = SavedRun(self.path, {}).update({**self._header, **metrics})
        for name in (_STARTED, _PARTIAL):
            (self.path / name).unlink(missing_ok=True)
        return run

    def finish(self, metrics: Mapping[str, Any], template: str, **page: Any) -> None:
        self.write_metrics(metrics)
        replace_file(self.path / REPORT, render(template, metrics=metrics, **page))


def _whole_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Those with an id, and their offsets. A damaged line is left out, and so is one that an attempt died in."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        offset = 0
        for text in file:
            with suppress(ValueError, TypeError):
                if "id" in (line := json.loads(text)) and (text.endswith(b"\n") or path.name == OUTPUTS):
                    yield offset, line
            offset += len(text)


def _cut_torn_line(path: Path) -> int:
    """So that the next line starts on its own. Returns the size that is left."""
    with suppress(FileNotFoundError), path.open("r+b") as file:
        return file.truncate(sum(len(text) for text in file if text.endswith(b"\n")))
    return 0


def _json(line: Mapping[str, Any]) -> str:
    """A user's record may hold dates and the like, which become text."""
    return json.dumps(line, default=_plain) + "\n"


def _plain(value: object) -> object:
    return {name: getattr(value, name) for name in vars(value)} if dataclasses.is_dataclass(value) else str(value)
