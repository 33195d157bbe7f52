"""The real W&B client, offline. What it wrote is read back with its own inspector."""

import json
import os
import select
import socket
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

import pytest

from decodelab import live
from decodelab.experiments.runs import tracking
from decodelab.experiments.runs.folder import read_run
from tests import faults

os.environ["WANDB_ERROR_REPORTING"] = "false"  # before the client is imported
wandb = pytest.importorskip("wandb")

SWEEPS = Path(__file__).parents[3] / "conf" / "sweeps"
SMALL = ("data.limit=2", "generation.max_new_tokens=3")


@pytest.fixture(autouse=True)
def no_account_and_no_network(tmp_path):
    """Whatever the client tried to reach would come to this socket."""
    with socket.create_server(("127.0.0.1", 0)) as server, mock.patch.dict(os.environ):
        for name in [name for name in os.environ if name.startswith("WANDB_") or name.lower().endswith("_proxy")]:
            del os.environ[name]
        address = f"http://127.0.0.1:{server.getsockname()[1]}"
        os.environ.update(dict.fromkeys(("WANDB_BASE_URL", "HTTPS_PROXY", "HTTP_PROXY"), address))
        os.environ.update({f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("DATA", "CACHE", "CONFIG")})
        os.environ.update(NETRC=str(tmp_path / "netrc"), WANDB_ERROR_REPORTING="false")
        yield
        wandb.teardown()
        assert select.select([server], [], [], 0)[0] == []


class Logged:
    def __init__(self, folder):
        (file,) = Path(folder).glob("wandb/offline-run-*/*.wandb")
        command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(file)]
        self.records, self.files = defaultdict(list), file.parent / "files"
        for record in map(json.loads, subprocess.run(command, capture_output=True, check=True).stdout.splitlines()):
            self.records[record["type"]].append(record[record["type"]])
        self.run, self.status = self.records["run"][0], self.records["exit"][0]["exit_code"]
        self.config = {
            key: value
            for one in (self.run["config"], *self.records["config"])
            for key, value in one.get("update", {}).items()
        }
        self.summary = {key: value for one in self.records["summary"] for key, value in one["update"].items()}
        reports = [artifact["manifest"] for artifact in self.records["artifact"] if artifact["type"] == "report"]
        self.report = {entry["path"]: Path(entry["local_path"]) for report in reports for entry in report["contents"]}

    def table(self, name):
        table = json.loads((self.files / self.summary[f"{name}.path"]).read_text())
        return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


@pytest.mark.extended
def test_a_multirun_logs_each_job_and_its_comparison_in_one_group(command):
    Path("p.jsonl").write_text('{"prompt": "007", "reference": "x"}\n{"prompt": "", "reference": "y"}\n')
    keys = ("data.path=p.jsonl", "decoding.num_beams=2,3", "decoding.num_return_sequences=2", "wandb.tags=[a,1]")
    status, printed = command("-m", *SMALL, *keys, "wandb.mode=offline", "wandb.project=2024")
    assert status == 0, printed
    job, comparison = Logged("out/1"), Logged("out")
    assert job.run["run_group"] == comparison.run["run_group"]
    assert (job.run["project"], job.run["tags"], job.run["job_type"], job.status) == ("2024", ["a", "1"], "decode", 0)
    assert len(list(Path("out").glob("**/offline-run-*"))) == 3
    assert not {"stats", "environment"} & set(job.records)

    metrics, (line, _) = (saved := read_run("out/1")).metrics, saved.lines()
    assert (job.config["decoding.num_beams"], job.config["versions.torch"]) == (3, metrics["versions"]["torch"])
    assert (job.summary["logprob"], job.summary["errors"]) == (metrics["scores"]["logprob"]["value"], 1)
    *good, failed = job.table("outputs")
    assert [(row["prompt"], row["text"]) for row in good] == [("007", output["text"]) for output in line["outputs"]]
    assert (failed["id"], bool(failed["error"])) == ("1", True)
    assert job.table("plots/logprob_table") == [{"logprob": output["logprob"]} for output in line["outputs"]]
    assert job.report["report.html"].read_bytes() == Path("out/1/report.html").read_bytes()

    assert [row["width"] for row in comparison.table("table")] == [2, 3]
    assert comparison.summary["plots/quality_by_width._type"] == "image-file"
    assert "comparison.html" in comparison.report


def crashing(ids, scores):
    time.sleep(0.05)
    if ids.shape[1] > 5:
        raise RuntimeError("the processor broke")
    return scores


@pytest.mark.extended
def test_a_job_that_crashes_has_its_rows_of_progress_and_a_failing_exit_code(command, monkeypatch):
    monkeypatch.setattr(live, "_EVERY", 0.01)
    monkeypatch.setattr(tracking, "_PROGRESS_EVERY", 0)
    Path("p.txt").write_text("a\n")
    keys = "data.path=p.txt", "model.chat_template=false", "decoding=greedy", "generation.ignore_eos=true"
    status, printed = command(*keys, f"+generation.logits_processor._target_={__name__}.crashing", "wandb.mode=offline")
    logged = Logged("out")
    assert (status, "the processor broke" in printed, logged.status, logged.report) == (1, True, 1, {})
    tokens = [row["item"]["progress/tokens"] for row in logged.records["history"]]
    assert (tokens == sorted(tokens), tokens[0], tokens[-1], len(set(tokens)) > 3) == (True, 0, 6, True)
    assert logged.summary["progress/tokens_per_second"] > 0 < logged.summary["progress/seconds_left"]
    assert logged.config["decoding._target_"] == "decodelab.Greedy"


@pytest.mark.extended
def test_a_parity_fault_is_a_failed_run_with_a_row_for_each_case(command, monkeypatch):
    faults.missed_ban(monkeypatch)
    status, _ = command("experiment=parity", *SMALL, "parity.only=[greedy,plain,bans]", "wandb.mode=offline")
    logged = Logged("out")
    assert (status, logged.status, logged.summary["verdicts/fault"]) == (1, 1, 1)
    assert [(row["setting"], row["verdict"]) for row in logged.table("outputs")] == [
        ("plain", "equal"),
        ("bans", "fault"),
    ]


@pytest.mark.extended
@pytest.mark.parametrize("name", ["grid", "bayes"])
def test_a_shipped_sweep_runs_as_the_agent_starts_it_and_logs_its_goal(command, name, model_folder, monkeypatch):
    from wandb import wandb_agent
    from wandb.sdk.launch.sweeps.utils import load_sweep_config

    sweep = load_sweep_config(SWEEPS / f"{name}.yaml")
    drawn = {key: one.get("values", [one.get("value", one.get("max"))])[-1] for key, one in sweep["parameters"].items()}
    drawn |= {"model.name": str(model_folder), "generation.max_new_tokens": 3}
    Path("source.txt").write_text("Good morning.\nThank you.\n")
    Path("target.txt").write_text("Guten Morgen.\nDanke.\n")

    monkeypatch.setattr(wandb_agent, "AgentProcess", start := mock.Mock())
    os.environ.update(WANDB_SWEEP_ID="s1", WANDB_PROJECT="theirs")
    agent = wandb_agent.Agent(api=None, queue=None)
    agent._sweep_command = sweep["command"]
    agent._command_run(
        {"run_id": "r1", "program": sweep["program"], "args": {k: {"value": v} for k, v in drawn.items()}}
    )
    program, *arguments = start.call_args.kwargs["command"]
    assert program == "decodelab"

    status, printed = command(*arguments, "wandb.mode=offline")
    assert status == 0, printed
    logged = Logged("outputs/sweep-s1/r1")
    assert [logged.run[key] for key in ("run_id", "sweep_id", "run_group", "project")] == ["r1", "s1", "s1", "theirs"]
    assert isinstance(logged.summary[sweep["metric"]["name"]], int | float)
    config = read_run("outputs/sweep-s1/r1").metrics["config"]
    for key, value in drawn.items():
        section, _, field = key.partition(".")
        assert not field or config[section][field] == logged.config[key] == value


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        (["wandb.mode=online"], {}, "wandb login"),
        (["wandb.mode=on"], {}, "disabled, offline, online"),
        (["wandb.mode=offline", "wandb.project=a/b"], {}, "project"),
        (["wandb.mode=offline", "wandb.tags=one"], {}, "wandb.tags"),
        ([], {"WANDB_SWEEP_PARAM_PATH": "config.yaml"}, "add wandb.mode=online"),
    ],
)
def test_what_cannot_be_logged_is_refused_before_the_job(command, arguments, environment, message):
    os.environ.update(environment)
    status, printed = command(*arguments)
    assert status == 2
    assert message in printed
    assert not list(Path("out").glob("*.json*"))


def test_without_the_client_only_logging_is_refused(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb.sdk", None)
    assert command(*SMALL, "parity.limit=0")[0] == 0
    assert not Path("out/wandb").exists()
    status, printed = command(*SMALL, "wandb.mode=offline")
    assert (status, "'.[wandb]'" in printed) == (2, True)


def test_a_failed_upload_keeps_the_results_and_the_same_command_logs_them_later(command, monkeypatch):
    arguments = (*SMALL, "parity.limit=0", "wandb.mode=offline")
    with monkeypatch.context() as patch:
        patch.setattr(wandb, "init", mock.Mock(side_effect=wandb.errors.CommError("timed out")))
        status, printed = command(*arguments)
    assert (status, "the results are in" in printed) == (2, True)
    kept = Path("out/outputs.jsonl").read_bytes()
    assert command(*arguments)[0] == 0
    assert Logged("out").report["outputs.jsonl"].read_bytes() == kept
