"""The experiment that exports a run's outputs for HumanEval's harness."""

import json
import re
from collections.abc import Iterator

from decodelab.experiments.config.errors import blaming_input
from decodelab.experiments.config.settings import Invocation
from decodelab.experiments.runs.folder import FolderTaken, SavedRun, replace_file
from decodelab.experiments.scoring.commands import named_runs

_FENCED = re.compile(r"^```[^\n]*\n(.*?)(?:^```|\Z)", re.DOTALL | re.MULTILINE)


def export(invocation: Invocation) -> bool:
    """Writes the samples that HumanEval's own harness reads. They are never run here."""
    path = invocation.folder / "samples.jsonl"
    with blaming_input():
        runs = named_runs(invocation)
        if len(runs) > 1:
            raise ValueError(f"runs holds {len(runs)} runs, whose samples would be mixed; name one, as {runs[0].path}")
        samples = [json.dumps(sample) + "\n" for sample in _samples(runs[0])]
        if path.exists() and path.read_text(encoding="utf-8") != "".join(samples):
            raise FolderTaken(f"{path} holds other samples; choose another output_dir, or delete it")
        invocation.folder.mkdir(parents=True, exist_ok=True)
        replace_file(path, samples)
    print(f"{len(samples)} samples are in {path}")
    return True


def _samples(run: SavedRun) -> Iterator[dict[str, str]]:
    """A prompt that failed gets empty completions: the harness wants every task, and k samples of each for pass@k."""
    most = max(len(line["outputs"]) for line in run.lines())
    for line in run.lines():
        if "task_id" not in line["record"]:
            raise ValueError(f"{run.path}: the record of prompt {line['id']} has no task_id, as HumanEval's have")
        texts = [output["text"] for output in line["outputs"]]
        for text in texts + [""] * (max(most, 1) - len(texts)):
            code = _FENCED.search(text) if run.metrics["chat_template"] else None
            yield {"task_id": line["record"]["task_id"], "completion": code[1] if code else text}
