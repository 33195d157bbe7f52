"""Scores that share a name and not a definition, and the command that makes them alike."""

import itertools
import os
import shlex
from collections.abc import Collection, Mapping, Sequence
from importlib import resources
from typing import Any

from omegaconf import OmegaConf

from decodelab.experiments.config.overrides import spell
from decodelab.experiments.scoring.scores import Scored


def incomparable(runs: Sequence[Scored]) -> list[str]:
    """The metrics whose definition differs between the runs."""
    names = dict.fromkeys(name for run in runs for name in run.saved["scores"])
    return [name for name in names if _differs(name, [run for run in runs if name in run.saved["scores"]])]


def _differs(name: str, runs: Sequence[Scored]) -> bool:
    kinds = {
        (run.saved["scored_by"], spell(run.saved["config"]["metrics"][name]), score["definition"], score["signature"])
        for run in runs
        if (score := run.saved["scores"][name])
    }
    for pair in itertools.combinations(kinds, 2):
        same_release, same_arguments, same_definition, same_signature = (a == b for a, b in zip(*pair, strict=True))
        swept = same_release and not same_arguments  # the table has a column for that
        vouched = same_signature and not same_release and pair[0][-1] is not None  # a signature names all that matters
        if not (same_definition or swept or vouched):
            return True
    return False


def request(runs: Sequence[Scored], names: Collection[str]) -> str:
    """What to tell the user about these metrics. The command scores each with its latest definition's arguments."""
    scores = [(run, name, score["definition"]) for run in runs for name, score in run.saved["scores"].items()]
    latest = {name: run.saved["config"]["metrics"][name] for run, name, _ in sorted(scores, key=lambda one: one[2])}
    folders = dict.fromkeys(os.path.relpath((run.folder / run.saved["run"]).resolve()) for run in runs)
    command = ["decodelab", "experiment=score", f"runs={spell(list(folders))}", *_overrides(latest)]
    return (
        f"left out, as the runs were scored under different definitions: {', '.join(names)}. "
        f"Rescore them, which decodes nothing:\n  {shlex.join([*command, 'output_dir=rescored'])}"
    )


def _overrides(section: Mapping[str, Any]) -> list[str]:
    """The shipped groups that hold these metrics, and each metric that is not as they have it."""
    groups: dict[str, Any] = {}
    for file in sorted(resources.files("decodelab.conf").joinpath("metrics").iterdir(), key=lambda file: file.name):
        group: Any = OmegaConf.create(file.read_text(encoding="utf-8"))
        if any(name in section for name in group):
            groups[file.name.removesuffix(".yaml")] = group
    config: Any = OmegaConf.to_container(
        OmegaConf.create({"metrics": OmegaConf.merge({}, *groups.values())}), resolve=True
    )
    shipped = {name: spec for name, spec in config["metrics"].items() if name != "defaults"}
    chosen = [name for name in groups if name != "basic"]  # every group includes it
    return [
        *([f"metrics=[{','.join(chosen)}]"] if chosen else []),
        *(f"metrics.{name}=null" for name in shipped if name not in section),
        *(f"++metrics.{name}={spell(spec)}" for name, spec in section.items() if spec != shipped.get(name)),
    ]
