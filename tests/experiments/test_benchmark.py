import json
from collections import Counter
from pathlib import Path

import pytest
import torch

from decodelab import BeamHF, Greedy, Sampling
from decodelab.experiments import benchmark
from decodelab.experiments.measure import CpuMemory
from decodelab.experiments.workloads import WORKLOADS, Item, Workload, floor_seconds, prompts_for
from tests import faults
from tests.models import shared

RAGGED = Workload("ragged", [Item(BeamHF(2), 9, 3), Item(Greedy(), 4, 6), Item(BeamHF(2), 2, 5)], hf_batch=1)


def test_a_run_reports_both_sides_and_the_floor(command):
    status, printed = command("experiment=benchmark", "benchmark.workloads=[C1]", "benchmark.repeats=1")
    assert status == 0
    (row,) = json.loads(Path("out/metrics.json").read_text())["workloads"]
    assert row["speedup"] == row["hf"]["default"]["seconds"] / row["ours"]["seconds"]
    assert min(row["floor_seconds"], row["ours"]["peak_gib"], row["hf"]["default"]["peak_gib"]) > 0
    assert "| C1: beam 4, 8 x 128, 32 new |" in printed
    assert "C1: beam 4" in Path("out/report.html").read_text()


def test_a_fast_wrong_answer_does_not_count(monkeypatch):
    prompts = prompts_for(RAGGED, range(7))
    assert benchmark.measure(RAGGED, shared(), prompts, 1)["right"]
    faults.shifted_position(monkeypatch)
    assert not benchmark.measure(RAGGED, shared(), prompts, 1)["right"]


def test_a_peer_that_runs_out_of_memory_leaves_our_figures(monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(benchmark.HF, "generate", exhausted)
    row = benchmark.measure(RAGGED, shared(), prompts_for(RAGGED, range(7)), 1)
    assert (row["hf"], row["speedup"], row["right"]) == ({}, None, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["benchmark.workloads=[G9]"], "unknown workload 'G9'"),
        (["benchmark.workloads=G1", "model.device=cpu"], "G1 needs a GPU"),
        (["benchmark.workloads=C1", "decoding.num_beams=2"], "no use for decoding.num_beams"),
    ],
)
def test_what_it_cannot_do_is_refused(command, arguments, message):
    status, printed = command("experiment=benchmark", *arguments)
    assert status == 2
    assert message in printed


def test_g7_is_the_mix_that_the_manual_states():
    items = WORKLOADS["G7"].items
    assert Counter(item.strategy for item in items) == {BeamHF(4): 128, Sampling(top_p=0.9): 64, Greedy(): 64}
    assert all(16 <= item.prompt_length <= 1024 and 16 <= item.new_tokens <= 256 for item in items)


def test_the_floor_counts_each_weight_and_cache_entry_once_a_step():
    model, workload = shared(), Workload("", [Item(BeamHF(4), 10, 3)])
    weights = model.num_parameters() - model.get_input_embeddings().weight.numel()
    entry = 2 * 2 * 2 * 8  # layers, key and value, KV heads, head size
    assert floor_seconds(workload, model, 1.0, torch.inf) == 4 * (2 * weights + (11 + 12) * entry)


def test_cpu_memory_is_the_peak_of_live_tensors():
    weights = torch.ones(1000)
    with CpuMemory() as memory:
        for _ in range(3):
            (weights.view(10, 100) * 2).add_(1)
    assert memory.allocated == 4000
