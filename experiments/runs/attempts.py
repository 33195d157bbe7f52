"""What made each line of a folder. An attempt is one process's work on a run; see docs/reference/run-folders.md."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from decodelab.experiments.runs import environment
from decodelab.experiments.runs.formats import Attempt, Provenance
from decodelab.experiments.runs.progress import Progress

_RELEASE = ("decodelab", "transformers")
_BEFORE_FORMAT_3 = {"decodelab": "0.1.0"}  # its unfinished runs name no versions


@dataclass(frozen=True)
class Mark:
    """What a `started.json` or a `metrics.json` says about whose its folder is, and who has worked there."""

    fingerprint: str | None
    identity: dict[str, str]
    date: str | None
    progress: Progress | None
    attempts: list[Attempt]
    lists_attempts: bool
    """If not, `attempts` holds the single one that the file stands for."""
    writer: Provenance
    """Of a `metrics.json`. It may only have checked and scored the lines of others."""

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "Mark":
        writer: Any = {key: stored[key] for key in Provenance.__annotations__ if key in stored}
        if "attempts" in stored:
            attempts = stored["attempts"]
        elif "experiment" in stored:
            attempts = [writer]
        else:
            attempts = [Attempt(versions=_BEFORE_FORMAT_3, offset=0)] if stored["format_version"] < 3 else []
        cost = stored.get("progress") or stored
        return cls(
            fingerprint=stored.get("fingerprint"),
            identity=stored.get("identity", {}),
            date=stored.get("date"),
            progress=Progress.saved(cost) if "shared_cache" in cost else None,
            attempts=attempts,
            lists_attempts="attempts" in stored,
            writer=writer,
        )


def workers(marks: Iterable[Mark]) -> list[Provenance]:
    """All that have worked on a folder with these marks, also if they only checked and scored it."""
    return [worker for mark in marks for worker in (*mark.attempts, mark.writer)]


def release(versions: Mapping[str, str]) -> str:
    return " with ".join(f"{name} {versions[name]}" for name in _RELEASE if name in versions)


def releases(workers: Iterable[Provenance]) -> list[str]:
    return list(dict.fromkeys(release(worker["versions"]) for worker in workers if "versions" in worker))


def other_releases(workers: Iterable[Provenance]) -> list[str]:
    present = release(environment.versions())
    return [one for one in releases(workers) if one != present]


def spell_ids(ids: Iterable[str]) -> str:
    """As in "0-15,20"."""
    numbers = set(map(int, ids))
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    return ",".join(
        f"{first}-{last}" if first < last else str(first) for first, last in zip(firsts, lasts, strict=True)
    )


def read_ids(spelt: str) -> Iterator[str]:
    for span in filter(None, spelt.split(",")):
        first, _, last = span.partition("-")
        yield from map(str, range(int(first), int(last or first) + 1))
