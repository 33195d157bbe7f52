"""A sweep over a machine's GPUs. They are only declared, so it needs none."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("hydra_plugins.hydra_joblib_launcher")

ROOT = Path(__file__).parents[2]
NOTING = """
import json, os, pathlib, time
import decodelab

@decodelab.program
async def noting(node, job=0):
    start = time.time()
    pathlib.Path(f"started-{os.environ['CUDA_VISIBLE_DEVICES']}").touch()
    while len(list(pathlib.Path().glob("started-*"))) < 2 and time.time() < start + 120:  # both must be in use
        time.sleep(0.05)
    pathlib.Path(f"{job}.json").write_text(json.dumps([os.environ["CUDA_VISIBLE_DEVICES"], start, time.time()]))
    return await node.generate()
"""


@pytest.mark.extended
def test_four_jobs_share_two_gpus_and_never_overlap_on_one(tmp_path, model_folder):
    (tmp_path / "mine.py").write_text(NOTING)
    keys = f"model.name={model_folder}", "data.limit=1", "generation.max_new_tokens=2", "output_dir=out"
    command = [sys.executable, ROOT / "run.py", "-m", "hydra/launcher=gpus", "decoding=mine.noting", *keys]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "71,75"}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path])
    done = subprocess.run([*command, "decoding.job=0,1,2,3"], cwd=tmp_path, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    jobs = sorted(json.loads((tmp_path / f"{job}.json").read_text()) for job in range(4))
    assert {device for device, _, _ in jobs} == {"71", "75"}
    assert all(one[0] != other[0] or one[2] <= other[1] for one, other in itertools.pairwise(jobs))
    assert (tmp_path / "out" / "table.csv").exists()


@pytest.mark.parametrize(
    ("declared", "keys", "message"), [("", [], "found no GPU"), ("71", ["model.device=cpu"], "leave")]
)
def test_a_sweep_that_could_use_none_is_refused(command, monkeypatch, declared, keys, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", declared)
    status, printed = command("-m", "hydra/launcher=gpus", *keys)
    assert (status, message in printed) == (2, True), printed
