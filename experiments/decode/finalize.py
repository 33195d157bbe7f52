"""What follows once a run's outputs are whole: its counts, its scores, its report and its summary. Needs no model."""

import itertools
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

from decodelab.experiments.decode import summary
from decodelab.experiments.runs import attempts
from decodelab.experiments.runs.folder import REPORT, RunFolder, SavedRun, replace_file
from decodelab.experiments.runs.html import render
from decodelab.experiments.scoring.scores import Scorer

# These bound the report at a few megabytes, however many prompts and outputs there are.
_PROMPTS, _OUTPUTS, _CHARACTERS = 200, 8, 1500


def complete(folder: RunFolder, metrics: Mapping[str, Any], scorer: Scorer) -> bool:
    """Returns whether the run is sound: no parity fault, and not every prompt of the whole data failed."""
    differences = {one["id"]: one for one in (metrics["parity"] or {}).get("differences", [])}
    faults = {id for id, one in differences.items() if one["verdict"] == "fault"}
    counts, reasons = Counter(prompts=0, errors=0, generated_tokens=0), Counter[str]()
    faulty, failed, good = kinds = list[dict[str, Any]](), list[dict[str, Any]](), list[dict[str, Any]]()
    for line in folder.outputs():
        tokens = sum(len(output["token_ids"]) for output in line["outputs"])
        counts.update(prompts=1, errors=int(bool(line["error"])), generated_tokens=tokens)
        reasons.update(output["finish_reason"] for output in line["outputs"][:1])
        if len(kind := faulty if line["id"] in faults else failed if line["error"] else good) < _PROMPTS:
            kind.append(line)

    run = folder.write_metrics({**metrics, **counts, "finish_reasons": reasons})
    try:
        if not run.metrics["shard"]:
            run = run.update({"scores": scorer.save(run.path, run.metrics, run.lines())})
    finally:  # a user's metric that fails costs nothing else
        first = sorted(failed + good, key=lambda line: int(line["id"]))
        page = {"lines": (faulty + first)[:_PROMPTS], "most_outputs": _OUTPUTS, "most_characters": _CHARACTERS}
        page |= {"facts": summary.facts(run.metrics), "differences": differences}
        replace_file(run.path / REPORT, render("decode.html", metrics=run.metrics, **page))
    summary.show(run.metrics, [line for kind in kinds for line in kind], run.path)
    return _is_sound(run.metrics)


def leave(run: SavedRun) -> bool:
    """Show another release's finished run, and write nothing. Returns whether it is sound."""
    summary.show(run.metrics, list(itertools.islice(run.lines(), _PROMPTS)), run.path)
    retry = ", and resume.across_releases=true tries its failed prompts again" * bool(run.metrics["errors"])
    print(
        f"note: {run.path} holds this run as {attempts.other_releases([run.metrics])[0]} finished it, and is left as "
        f"it is, with its check and its scores. experiment=score runs={run.path} scores it again{retry}",
        file=sys.stderr,
    )
    return _is_sound(run.metrics)


def _is_sound(metrics: Mapping[str, Any]) -> bool:
    faults = metrics["parity"] and metrics["parity"]["fault"]
    return not faults and (metrics["errors"] < metrics["prompts"] or bool(metrics["shard"]))
