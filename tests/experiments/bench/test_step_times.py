import json
import sys
from pathlib import Path

import pytest
import torch

from decodelab.engine.results.model_size import ModelSize
from decodelab.experiments import cli
from decodelab.experiments.bench import command, step_times
from decodelab.experiments.measuring.workloads import SHAPES, random_model
from decodelab.experiments.runs.timing import DeviceLimits
from tests import faults
from tests.models import shared, tiny

# Of a tiny model: q, k, v and o in each layer, and the head.
ATTENTION, HEAD = 32 * (32 + 16 + 16 + 32), 19 * 32


@pytest.fixture
def families(tmp_path, monkeypatch, capsys):
    """Runs F workloads on tiny models from the command line, on a device that copies one byte a second."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(step_times, "random_model", lambda label, _: tiny(SHAPES[label].model_type))
    monkeypatch.setattr(step_times, "device_limits", lambda *_: DeviceLimits(1.0, 1e30))
    monkeypatch.setattr(step_times, "PROMPT_LENGTH", 12)
    monkeypatch.setattr(step_times, "_FAMILY_STEPS", 8)
    monkeypatch.setattr(command.BenchmarkSettings, "special", lambda own, _: own.workloads)  # with or without a GPU

    def run(workloads):
        chosen = [f"benchmark.workloads=[{workloads}]", "benchmark.repeats=1"]
        monkeypatch.setattr(sys, "argv", ["run.py", "experiment=benchmark", "output_dir=out", *chosen])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return (
            stop.value.code,
            "".join(capsys.readouterr()),
            json.loads(Path("out/metrics.json").read_text())["families"],
        )

    return run


def test_a_familys_step_stands_beside_the_weights_that_it_reads(families):
    status, printed, rows = families("F1,F2,F3")
    assert status == 0, printed
    dense, two_experts = 3 * 32 * 48, 4 * 32 + 2 * 3 * 32 * 16
    assert [row["read_seconds"] for row in rows] == [
        4 * (2 * (ATTENTION + mlp) + HEAD) for mlp in (dense, dense, two_experts)
    ]
    assert all(row["over_read"] == row["step_seconds"] / row["read_seconds"] > 0 for row in rows)
    assert [row["slow_paths"] for row in rows] == [[], [], []]
    assert "| F2: Phi-3 mini |" in printed


def test_a_wrong_answer_fails_the_run(families, monkeypatch):
    faults.shifted_position(monkeypatch)
    status, printed, (row,) = families("F2")
    assert (status, row["right"]) == (1, False), printed


@pytest.mark.parametrize(("workload", "stored", "read"), [("F1", 3.88, 3.88), ("F2", 3.82, 3.72), ("F3", 8.10, 0.99)])
def test_the_families_have_their_published_sizes(workload, stored, read):
    """In billions of weights. A layer of Qwen3-30B-A3B has 0.623, of which a token meets 0.057."""
    model = random_model(step_times.FAMILIES[workload], torch.device("meta"))
    size = ModelSize.of(model)
    assert (model.num_parameters() / 1e9, (size.body + size.head) / 2e9) == pytest.approx((stored, read), abs=0.01)


def test_a_round_stands_beside_the_steps_that_it_is_made_of(monkeypatch):
    for name, value in {"_SKIPPED": 1, "_ROUNDS": 3, "_REPEATS": 1}.items():
        monkeypatch.setattr(step_times, name, value)
    rows = step_times.measure_rounds(shared(), shared(seed=1), 5, [2])
    assert [(row.base, row.right) for row in rows] == [("Greedy", True), ("Sampling", True)]
    assert rows[0].cells()["Round of 1B for 8B"] == "Greedy, batch 2"
