"""How the command line loads a checkpoint."""

import io
import json
import shutil
from pathlib import Path

from decodelab.experiments.runs.folder import read_run
from tests.models import tiny

SHORT = "generation.max_new_tokens=3", "decoding=greedy"


def test_the_dtype_that_auto_chose_is_recorded(command, model_folder):
    tiny(vocab_size=257).bfloat16().save_pretrained(shutil.copytree(model_folder, "half"))
    assert command("model.name=half", "model.dtype=auto", "model.device=cpu", *SHORT, "data.limit=1")[0] == 0
    metrics = read_run("out").metrics
    assert metrics["config"]["model"]["dtype"] == metrics["attempts"][0]["dtype"] == "float32"


REMOTE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_checkpoints_own_code_runs_only_on_request_and_nobody_is_asked(command, model_folder, monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("sys.stdin", answers := io.StringIO("y\n" * 9))
    folder = shutil.copytree(model_folder, Path("own"))
    (folder / "own.py").write_text(REMOTE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    plain = "model.name=own", "data.limit=1", "engine.backend=reference", "generation.max_new_tokens=2"
    others = ("experiment=parity", *plain), ("experiment=speculation", "speculation.draft=own")
    for keys in plain, *others, ("model.name=own", "experiment=benchmark", "benchmark.workloads=C1"):
        status, printed = command(*keys)
        assert (status, "model.trust_remote_code=true" in printed) == (2, True)
    trusting = *plain, "model.trust_remote_code=true"
    assert command(*trusting, "decoding=contrastive_decoding", "decoding.amateur=own", output_dir="both")[0] == 0
    assert (command(*trusting)[0], answers.tell()) == (0, 0)
    (folder / "own.py").write_text(REMOTE + "# edited")
    assert "it differs in: checkpoint" in command(*trusting)[1]
