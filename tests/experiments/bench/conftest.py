import json
import sys
from functools import partial
from pathlib import Path

import pytest

from decodelab.experiments import cli
from decodelab.experiments.bench import harness, long_outputs, overheads
from decodelab.experiments.measuring.workloads import HYBRID
from decodelab.experiments.runs.timing import DeviceLimits
from tests.models import tiny


@pytest.fixture
def tiny_shapes(monkeypatch):
    """A tiny model for each shape, on a device that copies one byte a second and whose matmuls are free."""

    def model(name, device, **more):
        family = {"Q1.5": "qwen2", "Q8": "qwen3", HYBRID: "qwen3_5_text"}[name]
        return tiny(family, **{"vocab_size": 200, "initializer_range": 0.1, "max_position_embeddings": 1024} | more).to(
            device
        )

    monkeypatch.setattr(long_outputs, "random_model", model)
    monkeypatch.setattr(overheads, "random_model", partial(model, vocab_size=400, num_hidden_layers=3))  # it has bytes
    monkeypatch.setattr(harness, "random_model", partial(model, vocab_size=400))
    monkeypatch.setattr(long_outputs, "device_limits", lambda *_: DeviceLimits(1.0, 1e30))


@pytest.fixture
def shortened(tiny_shapes, tmp_path, monkeypatch, capsys):
    """Runs workloads from the command line. Returns the status, all that it printed, and the stored rows by name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(workloads, *arguments):
        chosen = [f"benchmark.workloads=[{workloads}]", "benchmark.shorten=128", *arguments]
        monkeypatch.setattr(sys, "argv", ["run.py", "experiment=benchmark", "output_dir=out", *chosen])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        metrics = json.loads(Path("out/metrics.json").read_text())
        rows = {row["workload"]: row for row in metrics["long_outputs"] + metrics["overheads"] + metrics["harness"]}
        return stop.value.code, "".join(capsys.readouterr()), rows

    return run
