"""One data set decoded in parts. Shard i of n has the prompts i, i + n, ..., under their ids in the whole."""

import heapq
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from decodelab.experiments.config.errors import UsageError, blaming_input
from decodelab.experiments.decode import finalize
from decodelab.experiments.parity.verdicts import VERDICTS
from decodelab.experiments.runs import attempts
from decodelab.experiments.runs.attempts import Attempt
from decodelab.experiments.runs.fingerprint import digest
from decodelab.experiments.runs.folder import RunFolder, SavedRun, holds_run, read_run
from decodelab.experiments.runs.progress import Progress
from decodelab.experiments.scoring.scores import Scorer

_OWN = ("format_version", "fingerprint", "identity")
_HASHED = ("decoding", "generation", "seed", "model")
_NO_SETTING = (*_HASHED, "shard.", "resume.", "wandb", "output_dir")


def among(folders: Iterable[Path]) -> list[list[SavedRun]]:
    """The shards in these folders, together where only their index differs.

    Their configs cannot tell: a shard that another release finished has the keys and defaults of its own day.
    """
    found: dict[str, list[SavedRun]] = {}
    for run in (run for run in map(read_run, filter(holds_run, folders)) if run.metrics.get("shard")):
        typed = sorted(text for text in run.metrics["overrides"] if not text.lstrip("+~").startswith(_NO_SETTING))
        setting = [run.metrics["identity"][name] for name in _HASHED], run.metrics["shard"]["count"], typed
        found.setdefault(digest(setting), []).append(run)
    return list(found.values())


def merge(parts: Sequence[SavedRun], path: Path, across_releases: bool) -> bool:
    """Write the folder that one run over all the prompts would. Returns whether it is sound."""
    parts = list({part.metrics["shard"]["index"]: part for part in parts}.values())
    with blaming_input():
        folder = RunFolder(path, _common_identity(parts))
        kept = (line for line in _lines(parts) if line["id"] in folder.done)
        pairs = zip(kept, folder.lines(sorted(folder.done, key=int)), strict=False)
        unchanged = all(json.dumps(theirs) == json.dumps(ours) for theirs, ours in pairs)
        more = sum(part.metrics["prompts"] - part.metrics["errors"] for part in parts) > len(folder.done)
        if folder.other_releases and (finished := folder.finished) and unchanged and not more:
            return finalize.leave(finished)
        made = [one | {"shard": part.metrics["shard"]["index"]} for part in parts for one in _attempts(part)]
        if len(releases := attempts.releases([{"attempts": made}])) > 1 and not across_releases:
            raise UsageError(
                f"the shards were decoded by {' and by '.join(releases)}; resume.across_releases=true merges them"
            )
        if len(dtypes := {part.metrics["config"]["model"]["dtype"] for part in parts}) > 1:
            raise UsageError(f"model.dtype=auto gave the shards {' and '.join(sorted(dtypes))}, so they are not merged")
        first = min(parts, key=lambda part: bool(attempts.other_releases([part.metrics]))).metrics
        scorer = Scorer(first["config"]["metrics"])
        if not unchanged:  # a shard was deleted and decoded again
            folder.start()
        folder.note()
        folder.write_outputs(_lines(parts))
    if len(dates := {part.metrics["date"] for part in parts if "date" in part.metrics}) > 1 and first["chat_template"]:
        print(f"note: the shards gave the chat template different dates: {', '.join(sorted(dates))}", file=sys.stderr)
    progress = reduce(Progress.plus, (Progress.saved(part.metrics) for part in parts))
    metrics = {key: value for key, value in first.items() if key not in _OWN} | {
        "config": {**first["config"], "shard": {"index": 0, "count": 1}},
        "overrides": [typed for typed in first["overrides"] if not typed.startswith("shard.")],
        "attempts": made,
        "shard": None,
        "shards": [{"hardware": part.metrics["hardware"], "seconds": part.metrics["seconds"]} for part in parts],
        "resumed": sum(part.metrics["resumed"] for part in parts),
        "parity": _parity([part.metrics["parity"] for part in parts if part.metrics["parity"]]),
        **vars(progress),
    }
    return finalize.complete(folder, metrics, scorer)


def _common_identity(parts: Sequence[SavedRun]) -> dict[str, Any]:
    count = parts[0].metrics["shard"]["count"]
    if missing := sorted(set(range(count)) - {part.metrics["shard"]["index"] for part in parts}):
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


def _lines(parts: Sequence[SavedRun]) -> Iterator[dict[str, Any]]:
    return heapq.merge(*(part.lines() for part in parts), key=lambda line: int(line["id"]))


def _attempts(part: SavedRun) -> list[Attempt]:
    """Each with its ids, which format 2 did not list."""
    return [
        one if "prompts" in one else one | {"prompts": attempts.spell_ids(line["id"] for line in part.lines())}
        for one in attempts.of_mark(part.metrics)
    ]


def _parity(reports: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    if not reports:
        return None
    differences = sorted((one for report in reports for one in report["differences"]), key=lambda one: int(one["id"]))
    counts = {key: sum(report[key] for report in reports) for key in ("checked", *VERDICTS)}
    return reports[0] | counts | {"differences": differences}
