import json
from pathlib import Path

import pytest

from decodelab import BeamHF
from decodelab.experiments.bench import command as benchmark
from decodelab.experiments.measuring import report, workloads
from decodelab.experiments.runs.timing import DeviceLimits
from tests.experiments.commands import outputs
from tests.models import DEVICE, byte_tokenizer, tiny
from tests.sweeps import sweep

pytest.importorskip("bitsandbytes", reason="bitsandbytes is not installed")

TORCHAO = "{_target_:transformers.TorchAoConfig,quant_type:{_target_:torchao.quantization.Int8WeightOnlyConfig}}"


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder, sizes = tmp_path_factory.mktemp("model"), {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
    tiny(vocab_size=257, initializer_range=0.15, **sizes).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def metrics():
    return json.loads(Path("out/metrics.json").read_text())


@pytest.mark.parametrize("config", sweep(["nf4", "int8", TORCHAO], ["nf4"]))
def test_a_quantised_run_passes_its_check_against_hf_and_is_a_run_of_its_own(command, config):
    if config == TORCHAO:
        pytest.importorskip("torchao", reason="torchao is not installed")
    short = "data.limit=3", "generation.max_new_tokens=5"
    status, printed = command(*short, f"model.quantization_config={config}")
    assert status == 0, printed
    assert metrics()["parity"] is not None
    assert command(*short, "parity.limit=0")[0] == 2
    assert command(*short, "parity.limit=0", output_dir="whole")[0] == 0
    ours, whole = (lines[0]["outputs"][0]["logprob"] for lines in (outputs(), outputs("whole/outputs.jsonl")))
    assert ours != pytest.approx(whole, abs=1e-4)


def test_an_unknown_name_is_refused(command):
    status, printed = command("model.quantization_config=4bit")
    assert status == 2
    assert "quantization_config must be nf4, int8 or" in printed


@pytest.mark.extended
def test_the_benchmark_times_a_random_model_in_4_bits_beside_hf(command, monkeypatch):
    shape = workloads.ModelShape("qwen3", 128, 64, 128, 2, 4, 2, 16, 256, tie_word_embeddings=False)
    monkeypatch.setitem(workloads.SHAPES, "Q8", shape)
    monkeypatch.setitem(workloads.WORKLOADS, "G2", workloads.uniform("beam", BeamHF(4), 3, 20, 6, sizes=("Q8-nf4",)))
    monkeypatch.setattr(benchmark, "device_limits", lambda *_: DeviceLimits(1e9, 1e10))
    monkeypatch.setattr(report, "plot", lambda _: b"")
    if DEVICE.type == "cpu":
        monkeypatch.setattr(benchmark.BenchmarkSettings, "plan", lambda *_: {"Q8-nf4": ["G2"]})
    chosen = "benchmark.workloads=G2", "benchmark.sizes=Q8-nf4", "benchmark.peers=[hf]", "benchmark.repeats=1"
    status, printed = command("experiment=benchmark", *chosen, model=False)
    assert status == 0, printed
    (row,) = metrics()["workloads"]
    assert (row["model"], row["quantised"], row["right"], row["floor_seconds"]) == ("Q8-nf4", True, True, None)
    assert row["speedup"] > 0
    assert ("With the weights" in printed) == (DEVICE.type == "cuda")
