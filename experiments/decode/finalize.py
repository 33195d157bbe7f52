"""What follows once a run's outputs are whole: its counts, its scores, its report and its summary. Needs no model."""

import itertools
from collections import Counter
from dataclasses import dataclass, field

from decodelab.experiments.config.errors import say
from decodelab.experiments.decode import summary
from decodelab.experiments.runs.folder import REPORT, RunFolder, SavedRun, replace_file
from decodelab.experiments.runs.formats import OutputLine, RunMetrics
from decodelab.experiments.runs.html import render
from decodelab.experiments.scoring.scorer import Scorer

# These bound the report at a few megabytes, however many prompts and outputs there are.
_PROMPTS, _OUTPUTS, _CHARACTERS = 200, 8, 1500


@dataclass
class _Survey:
    """What one pass over a run's lines finds: its counts, and the first lines of each kind."""

    prompts: int = 0
    errors: int = 0
    generated_tokens: int = 0
    finish_reasons: Counter[str] = field(default_factory=Counter)
    faulty: list[OutputLine] = field(default_factory=list)
    failed: list[OutputLine] = field(default_factory=list)
    good: list[OutputLine] = field(default_factory=list)

    def add(self, line: OutputLine, is_fault: bool) -> None:
        self.prompts += 1
        self.errors += bool(line["error"])
        self.generated_tokens += sum(len(output["token_ids"]) for output in line["outputs"])
        self.finish_reasons.update(output["finish_reason"] for output in line["outputs"][:1])
        kind = self.faulty if is_fault else self.failed if line["error"] else self.good
        if len(kind) < _PROMPTS:
            kind.append(line)

    def counts(self) -> RunMetrics:
        return {
            "prompts": self.prompts,
            "errors": self.errors,
            "generated_tokens": self.generated_tokens,
            "finish_reasons": self.finish_reasons,
        }


def complete(folder: RunFolder, metrics: RunMetrics, scorer: Scorer) -> bool:
    """Returns whether the run is sound: no parity fault, and not every prompt of the whole data failed."""
    differences = {one["id"]: one for one in summary.differences(metrics)}
    faults = {id for id, one in differences.items() if one["verdict"] == "fault"}
    survey = _Survey()
    for line in folder.outputs():
        survey.add(line, line["id"] in faults)

    run = folder.write_metrics({**metrics, **survey.counts()})
    try:
        if not run.metrics["shard"]:
            run = run.update({"scores": scorer.save(run.path, run.metrics, run.lines())})
    finally:  # a user's metric that fails costs nothing else
        others = sorted(survey.failed + survey.good, key=lambda line: int(line["id"]))
        page = render(
            "decode.html",
            metrics=run.metrics,
            facts=summary.facts(run.metrics),
            lines=(survey.faulty + others)[:_PROMPTS],
            differences=differences,
            most_outputs=_OUTPUTS,
            most_characters=_CHARACTERS,
        )
        replace_file(run.path / REPORT, page)
    summary.show(run.metrics, survey.faulty + survey.failed + survey.good, run.path)
    return _is_sound(run.metrics)


def leave(run: SavedRun) -> bool:
    """Show another release's finished run, and write nothing. Returns whether it is sound."""
    summary.show(run.metrics, list(itertools.islice(run.lines(), _PROMPTS)), run.path)
    retry = ", and resume.across_releases=true tries its failed prompts again" if run.metrics["errors"] else ""
    say(
        f"note: {run.path} holds this run as {run.other_releases[0]} finished it, and is left as "
        f"it is, with its check and its scores. experiment=score runs={run.path} scores it again{retry}"
    )
    return _is_sound(run.metrics)


def _is_sound(metrics: RunMetrics) -> bool:
    faults = metrics["parity"] and metrics["parity"]["fault"]
    return not faults and (metrics["errors"] < metrics["prompts"] or bool(metrics["shard"]))
