"""The experiments that score saved runs again and compare them. Neither changes a run's files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from decodelab.experiments.config.errors import blaming_input
from decodelab.experiments.config.settings import DataSettings, Invocation, listed
from decodelab.experiments.data.examples import Example, read_examples
from decodelab.experiments.runs.folder import OUTPUTS, SCORES, FolderTaken, SavedRun, find_runs
from decodelab.experiments.runs.formats import OutputLine
from decodelab.experiments.scoring import comparison
from decodelab.experiments.scoring.scorer import Scorer
from decodelab.experiments.scoring.scores import ScoredRun, find_scored


def score(invocation: Invocation) -> bool:
    """Keys under `data` bring new references and records for the same prompts."""
    with blaming_input():
        runs, config = named_runs(invocation, "metrics", "data"), invocation.config
        examples = read_examples(invocation.section("data", DataSettings)) if invocation.sets("data") else None
        folders = [invocation.folder / str(n) for n in range(len(runs))] if len(runs) > 1 else [invocation.folder]
        for run, folder in zip(runs, folders, strict=True):
            _check_free(folder, run)
            Scorer(config["metrics"]).check([line["references"] for line in _lines(run, examples)])
        for run, folder in zip(runs, folders, strict=True):
            folder.mkdir(parents=True, exist_ok=True)
            Scorer(config["metrics"]).save(folder, run.metrics, _lines(run, examples), source=run.path)
        scored = find_scored(folders)
    if not invocation.sweep:  # a multirun ends with one table of all its jobs
        comparison.write(invocation.folder, scored)
    return True


def compare(invocation: Invocation) -> bool:
    with blaming_input():
        runs = find_scored(_paths(invocation))
    comparison.write(invocation.folder, runs)
    return True


def _paths(invocation: Invocation, *keys: str) -> list[Path]:
    invocation.reads_only(["runs", *keys])
    name, given = invocation.config["experiment"]["name"], invocation.config["runs"]
    if invocation.config["wandb"]["mode"] != "disabled":
        raise ValueError(f"experiment={name} logs nothing to W&B; leave wandb.mode out")
    if given in (None, []):
        raise ValueError(f"experiment={name} needs a run's or a sweep's folder, as in runs=out or 'runs=[one,two]'")
    return [Path(str(path)).expanduser() for path in listed(given)]


def named_runs(invocation: Invocation, *keys: str) -> list[SavedRun]:
    """The decoding runs under the key `runs`. `keys` are the others that the experiment reads."""
    runs: dict[Path, SavedRun] = {}
    for path in _paths(invocation, *keys):
        found = find_runs(path)
        if not found or any(run.metrics["experiment"] != "decode" for run in found):
            raise ValueError(f"{path} holds no finished decoding run")
        runs |= {run.path.resolve(): run for run in found}
    return list(runs.values())


def _check_free(folder: Path, run: SavedRun) -> None:
    if any(folder.glob(f"{OUTPUTS}*")):
        raise FolderTaken(f"{folder} holds a run, whose scores stay as they are; choose another output_dir")
    if (folder / SCORES).exists() and ScoredRun.read(folder).fingerprint != run.metrics["fingerprint"]:
        raise FolderTaken(f"{folder} holds the scores of a different run; choose another output_dir, or delete them")


def _lines(run: SavedRun, examples: Sequence[Example] | None) -> Iterator[OutputLine]:
    if examples is None:
        yield from run.lines()
        return
    for line in run.lines():
        example = examples[int(line["id"])] if int(line["id"]) < len(examples) else None
        if example is None or example.prompt != line["prompt"]:
            raise ValueError(f"prompt {line['id']} of {run.path} is not that of the data; give the run's own data keys")
        yield {**line, "references": example.references, "record": example.record}
