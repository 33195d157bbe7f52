"""What made each line of a folder. An attempt is one process's work on a run; docs/running.md lists its fields."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from decodelab.experiments.runs import environment

Attempt = dict[str, Any]

_RELEASE = ("decodelab", "transformers")
_BEFORE_FORMAT_3 = {"decodelab": "0.1.0"}  # its unfinished runs name no versions


def of_mark(mark: Mapping[str, Any]) -> list[Attempt]:
    """Those of a `metrics.json` or a `started.json`. One that lists none stands for a single attempt."""
    if "attempts" in mark:
        return mark["attempts"]
    if "experiment" not in mark:
        return [{"versions": _BEFORE_FORMAT_3, "offset": 0}] if mark["format_version"] < 3 else []
    return [{key: mark[key] for key in ("versions", "commit", "hardware") if key in mark}]


def release(versions: Mapping[str, str]) -> str:
    return " with ".join(f"{name} {versions[name]}" for name in _RELEASE if name in versions)


def releases(marks: Iterable[Mapping[str, Any]]) -> list[str]:
    """All that have worked on a folder with these marks, also if they only checked and scored it."""
    workers = (one for mark in marks for one in (*of_mark(mark), mark))
    return list(dict.fromkeys(release(one["versions"]) for one in workers if "versions" in one))


def other_releases(marks: Iterable[Mapping[str, Any]]) -> list[str]:
    present = release(environment.versions())
    return [one for one in releases(marks) if one != present]


def spell_ids(ids: Iterable[str]) -> str:
    """As in "0-15,20"."""
    numbered = enumerate(sorted(map(int, ids)))
    spans = ([id for _, id in span] for _, span in itertools.groupby(numbered, lambda pair: pair[1] - pair[0]))
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)


def read_ids(spelt: str) -> Iterator[str]:
    for span in filter(None, spelt.split(",")):
        first, _, last = span.partition("-")
        yield from map(str, range(int(first), int(last or first) + 1))
