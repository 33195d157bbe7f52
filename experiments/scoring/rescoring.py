"""Scores that share a name and not a definition, and the command that makes them alike."""

import itertools
import os
import shlex
from collections.abc import Collection, Mapping, Sequence
from importlib import resources
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from decodelab.experiments.config.overrides import spell
from decodelab.experiments.metrics.cost import RecordedCost
from decodelab.experiments.scoring.scores import ScoredRun, shipped_class


class _Scoring(NamedTuple):
    """How one run was scored by one metric."""

    release: str
    arguments: str
    definition: int
    signature: str | None

    @classmethod
    def of(cls, run: ScoredRun, name: str) -> "_Scoring":
        score = run.scores[name]
        arguments = run.config["metrics"].get(name)  # a harness task's metrics have none
        return cls(run.scored_by, spell(arguments), score.definition, score.signature)

    def compares_with(self, other: "_Scoring") -> bool:
        if self.definition == other.definition:
            return True
        if self.release == other.release:
            return self.arguments != other.arguments  # they were swept, and the table has a column for that
        return self.signature is not None and self.signature == other.signature  # it names all that matters


def incomparable(runs: Sequence[ScoredRun]) -> list[str]:
    """The metrics whose definition differs between the runs."""
    names = dict.fromkeys(name for run in runs for name in run.scores)
    return [name for name in names if _differs(name, runs)]


def _differs(name: str, runs: Sequence[ScoredRun]) -> bool:
    scorings = {_Scoring.of(run, name) for run in runs if name in run.scores}
    return not all(one.compares_with(other) for one, other in itertools.combinations(scorings, 2))


def request(runs: Sequence[ScoredRun], names: Collection[str]) -> str:
    """What to tell the user about these metrics. The command scores each with its latest definition's arguments."""
    runs = [run for run in runs if run.config["metrics"]]  # a harness task has none, and cannot be scored again
    scored = [(run, name) for run in runs for name in run.scores]
    scored.sort(key=lambda run_and_name: _Scoring.of(*run_and_name).definition)
    latest = {name: run.config["metrics"][name] for run, name in scored}
    folders = dict.fromkeys(os.path.relpath(run.source.resolve()) for run in runs)
    command = ["decodelab", "experiment=score", f"runs={spell(list(folders))}", *_overrides(latest)]
    recorded = [name for name in names if issubclass(shipped_class(latest[name]), RecordedCost)]
    notes = []
    if recorded:
        notes.append(
            "left out, as runs of 0.1.0 did not count attention, drafts or scorers as later ones do: "
            f"{', '.join(recorded)}. Decode those runs again to compare their costs."
        )
    if changed := [name for name in names if name not in recorded]:
        notes.append(
            f"left out, as the runs were scored under different definitions: {', '.join(changed)}. "
            f"Rescore them, which decodes nothing:\n  {shlex.join([*command, 'output_dir=rescored'])}"
        )
    return "\n".join(notes)


def _overrides(section: Mapping[str, Any]) -> list[str]:
    """The shipped groups that hold these metrics, and each metric that is not as they have it."""
    groups: dict[str, Any] = {}
    for file in sorted(resources.files("decodelab.conf").joinpath("metrics").iterdir(), key=lambda file: file.name):
        group: Any = OmegaConf.create(file.read_text(encoding="utf-8"))
        if any(name in section for name in group):
            groups[file.name.removesuffix(".yaml")] = group
    merged = OmegaConf.create({"metrics": OmegaConf.merge({}, *groups.values())})
    config: Any = OmegaConf.to_container(merged, resolve=True)
    shipped = {name: spec for name, spec in config["metrics"].items() if name != "defaults"}
    chosen = [name for name in groups if name != "basic"]  # every group includes it
    return [
        *([f"metrics=[{','.join(chosen)}]"] if chosen else []),
        *(f"metrics.{name}=null" for name in shipped if name not in section),
        *(f"++metrics.{name}={spell(spec)}" for name, spec in section.items() if spec != shipped.get(name)),
    ]
