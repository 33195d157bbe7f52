"""One data set decoded in parts. Shard i of n has the prompts i, i + n, ..., under their ids in the whole."""

import heapq
import json
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from pathlib import Path
from typing import cast

from decodelab.experiments.config.errors import UsageError, blaming_input, say
from decodelab.experiments.decode import finalize
from decodelab.experiments.parity.verdicts import VERDICTS
from decodelab.experiments.runs import attempts
from decodelab.experiments.runs.fingerprint import digest
from decodelab.experiments.runs.folder import RunFolder, SavedRun, holds_run, read_run
from decodelab.experiments.runs.formats import Attempt, OutputLine, ParityEntry, RunMetrics, Shard
from decodelab.experiments.runs.progress import Progress
from decodelab.experiments.scoring.scorer import Scorer

_OWN = ("format_version", "fingerprint", "identity")
_HASHED = ("decoding", "generation", "seed", "model")
_NO_SETTING = (*_HASHED, "shard.", "resume.", "wandb", "output_dir")


def among(folders: Iterable[Path]) -> list[list[SavedRun]]:
    """The shards in these folders, together where only their index differs.

    Their configs cannot tell: a shard that another release finished has the keys and defaults of its own day.
    """
    found: dict[str, list[SavedRun]] = {}
    for run in map(read_run, filter(holds_run, folders)):
        if not (shard := run.metrics.get("shard")):
            continue
        typed = sorted(text for text in run.metrics["overrides"] if not text.lstrip("+~").startswith(_NO_SETTING))
        hashes = [run.metrics["identity"][name] for name in _HASHED]
        found.setdefault(digest([hashes, shard["count"], typed]), []).append(run)
    return list(found.values())


def merge(parts: Sequence[SavedRun], path: Path, across_releases: bool) -> bool:
    """Write the folder that one run over all the prompts would. Returns whether it is sound."""
    parts = list({_shard(part)["index"]: part for part in parts}.values())
    with blaming_input():
        folder = RunFolder(path, _common_identity(parts))
        unchanged = _agrees_with(folder, parts)
        good_lines = sum(part.metrics["prompts"] - part.metrics["errors"] for part in parts)
        up_to_date = unchanged and good_lines <= len(folder.done)
        if folder.other_releases and (finished := folder.finished) and up_to_date:
            return finalize.leave(finished)
        metrics = _merged_metrics(parts)
        _check_alike(parts, metrics["attempts"], across_releases)
        scorer = Scorer(metrics["config"]["metrics"])
        if not unchanged:  # a shard was deleted and decoded again
            folder.start()
        if not up_to_date:
            folder.drop_scores()
        folder.note()
        folder.write_outputs(_lines(parts))
    dates = sorted({part.metrics["date"] for part in parts if "date" in part.metrics})
    if len(dates) > 1 and metrics["chat_template"]:
        say(f"note: the shards gave the chat template different dates: {', '.join(dates)}")
    return finalize.complete(folder, metrics, scorer)


def _shard(part: SavedRun) -> Shard:
    return cast(Shard, part.metrics["shard"])


def _agrees_with(merged: RunFolder, parts: Sequence[SavedRun]) -> bool:
    """Whether the shards still hold each good line of an earlier merge."""
    now = (line for line in _lines(parts) if line["id"] in merged.done)
    before = merged.lines(sorted(merged.done, key=int))
    return all(json.dumps(new) == json.dumps(old) for new, old in zip(now, before, strict=False))


def _check_alike(parts: Sequence[SavedRun], made_by: Sequence[Attempt], across_releases: bool) -> None:
    releases = attempts.releases(made_by)
    if len(releases) > 1 and not across_releases:
        raise UsageError(
            f"the shards were decoded by {' and by '.join(releases)}; resume.across_releases=true merges them"
        )
    dtypes = sorted({part.metrics["config"]["model"]["dtype"] for part in parts})
    if len(dtypes) > 1:
        raise UsageError(f"model.dtype=auto gave the shards {' and '.join(dtypes)}, so they are not merged")


def _merged_metrics(parts: Sequence[SavedRun]) -> RunMetrics:
    """What the shards have in common is taken from the first that only this release worked on, if there is one."""
    first = min(parts, key=lambda part: bool(part.other_releases)).metrics
    common = cast(RunMetrics, {key: value for key, value in first.items() if key not in _OWN})
    progress = reduce(Progress.plus, (Progress.saved(part.metrics) for part in parts))
    return {
        **common,
        "config": {**first["config"], "shard": {"index": 0, "count": 1}},
        "overrides": [typed for typed in first["overrides"] if not typed.startswith("shard.")],
        "attempts": [attempt for part in parts for attempt in _attempts(part)],
        "shard": None,
        "shards": [{"hardware": part.metrics["hardware"], "seconds": part.metrics["seconds"]} for part in parts],
        "resumed": sum(part.metrics["resumed"] for part in parts),
        "parity": _parity([part.metrics["parity"] for part in parts if part.metrics["parity"]]),
        **progress.entries(),
    }


def _common_identity(parts: Sequence[SavedRun]) -> dict[str, str | None]:
    count = _shard(parts[0])["count"]
    if missing := sorted(set(range(count)) - {_shard(part)["index"] for part in parts}):
        raise UsageError(
            f"there is no merged run, as shard.index={str(missing)[1:-1]:.80} has not finished; "
            f"the same command with 'shard.index=range({count})' decodes what is left "
            "(in a new output_dir, unless this sweep's indices counted up from 0)"
        )
    identities = [part.metrics["identity"] | {"shard": None} for part in parts]
    for part, identity in zip(parts, identities, strict=True):
        if changed := [name for name in identity if identity[name] != identities[0][name]]:
            raise UsageError(f"{parts[0].path} and {part.path} differ in {', '.join(changed)}, so they are not merged")
    return identities[0]


def _lines(parts: Sequence[SavedRun]) -> Iterator[OutputLine]:
    return heapq.merge(*(part.lines() for part in parts), key=lambda line: int(line["id"]))


def _attempts(part: SavedRun) -> Iterator[Attempt]:
    """Each with its shard, and with its ids, which format 2 did not list."""
    for attempt in part.mark.attempts:
        ids = attempt.get("prompts") or attempts.spell_ids(line["id"] for line in part.lines())
        yield attempt | {"prompts": ids, "shard": _shard(part)["index"]}


def _parity(entries: Sequence[ParityEntry]) -> ParityEntry | None:
    if not entries:
        return None
    differences = [difference for entry in entries for difference in entry["differences"]]
    merged = entries[0].copy()
    merged["differences"] = sorted(differences, key=lambda difference: int(difference["id"]))
    merged["checked"] = sum(entry["checked"] for entry in entries)
    for verdict in VERDICTS:
        merged[verdict] = sum(entry[verdict] for entry in entries)
    return merged
