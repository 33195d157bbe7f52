import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from tests.experiments.commands import assert_same_lines
from tests.experiments.decode import sharded_runs
from tests.harness_tasks import write_tasks
from tests.ranks import World, free_port

ROOT = Path(__file__).parents[3]
RUN = [
    "decoding=sampling",
    "data.limit=4",
    "generation.max_new_tokens=24",
    "generation.logits_processor={_target_:tests.experiments.decode.sharded_runs.killing}",
]


def sharded(model_folder, *more):
    return [f"model.name={model_folder}", "model.tensor_parallel=2", "output_dir=out", *RUN, *more]


def assert_resumed_and_right(folder, command):
    assert 0 < json.loads((folder / "metrics.json").read_text())["resumed"] < 4
    assert command(*RUN, "parity.limit=0", output_dir="single")[0] == 0
    assert_same_lines(folder, "single")


@pytest.mark.extended
def test_a_killed_rank_ends_the_run_which_then_resumes(command, model_folder, tmp_path):
    (tmp_path / "0").mkdir()
    with World(2, tmp_path) as world:
        (tmp_path / "0/victim").write_text(str(world.processes[1].pid))
        first, second = world.outcomes(sharded_runs.command, tmp_path, sharded(model_folder))
        assert (first, second[0]) == (("returned", 1), "ended")
    with World(2, tmp_path) as world:
        assert world.run(sharded_runs.command, tmp_path, sharded(model_folder)) == [0, 0]
        for wrong, cause in [
            ("parity.limit=2", "is not checked against HF"),
            ("model.tensor_parallel=1", "the number of processes is 2"),
            (f"model.name={tmp_path}", "holds no usable config.json"),
            ("experiment=parity", "is for experiment=decode or harness"),
        ]:
            assert world.run(sharded_runs.command, tmp_path, sharded(model_folder, wrong, "output_dir=no")) == [2, 0]
            assert cause in world.printed(0)
        assert (world.printed(1), list((tmp_path / "1").iterdir())) == ("", [])
    assert_resumed_and_right(tmp_path / "0/out", command)


@pytest.mark.extended
@pytest.mark.skipif(torch.cuda.is_available(), reason="its own group would be NCCL's, which needs a GPU for each rank")
def test_the_command_destroys_its_process_group_unless_a_rank_has_failed(model_folder, tmp_path):
    (tmp_path / "0").mkdir()
    with World(2, tmp_path) as world:
        (tmp_path / "0/victim").write_text(str(world.processes[1].pid))
        first, second = world.outcomes(sharded_runs.command_to_its_exit, tmp_path, sharded(model_folder), free_port())
        assert (first, second[0]) == (("returned", (1, True)), "ended")
    with World(2, tmp_path) as world:
        found = world.run(sharded_runs.command_to_its_exit, tmp_path, sharded(model_folder), free_port())
        assert found == [(0, False), (0, False)]


@pytest.mark.slow
def test_a_sweep_loads_its_models_on_every_rank(command, model_folder, tmp_path):
    with World(2, tmp_path) as world:
        arguments = ["-m", *sharded(model_folder, "engine.block_size=4,8", "seed=0,1")]
        assert world.run(sharded_runs.command, tmp_path, arguments) == [0, 0]
    assert command(*RUN, "parity.limit=0", output_dir="single")[0] == 0
    for job in "02":
        assert_same_lines(tmp_path / "0/out" / job, "single")


@pytest.mark.slow
def test_a_task_of_the_harness(command, model_folder, tmp_path):
    pytest.importorskip("lm_eval")
    task = ["experiment=harness", f"harness.include_path={write_tasks(tmp_path / 'tasks')}", "harness.tasks=sums"]
    with World(2, tmp_path) as world:
        arguments = [*task, f"model.name={model_folder}", "model.tensor_parallel=2", "output_dir=out"]
        assert world.run(sharded_runs.command, tmp_path, arguments) == [0, 0]
    assert command(*task, output_dir="single")[0] == 0
    assert_same_lines(tmp_path / "0/out", "single")


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="torchrun gives each rank a GPU of its own")
def test_the_same_under_torchrun(command, model_folder, tmp_path):
    def start():
        launcher = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        line = [sys.executable, "-m", *launcher, f"--master-port={free_port()}", ROOT / "run.py"]
        variables = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
        return subprocess.Popen([*line, *sharded(model_folder)], env=variables, cwd=tmp_path)

    with start() as torchrun:
        while not (tmp_path / "out").exists() and torchrun.poll() is None:
            time.sleep(0.05)
        (follower,) = (one for one in psutil.Process(torchrun.pid).children() if one.environ().get("RANK") == "1")
        (tmp_path / "victim").write_text(str(follower.pid))
        assert torchrun.wait(200) != 0
    with start() as torchrun:
        assert torchrun.wait(200) == 0
    assert_resumed_and_right(tmp_path / "out", command)


def test_a_single_process_is_told_to_use_torchrun(command):
    status, printed = command("model.tensor_parallel=2")
    assert status == 2
    assert "torchrun --nproc-per-node N, and give it model.tensor_parallel=N" in printed
