"""Multiruns: what their jobs share, shards, and Submitit."""

import json
from pathlib import Path

import pytest

from decodelab import Engine
from decodelab.experiments.hf.reference import HF
from decodelab.experiments.runs import engine_cache
from decodelab.experiments.runs.folder import find_runs, read_run
from decodelab.experiments.scoring import comparison
from tests import faults
from tests.experiments.commands import assert_same_lines, files_in, outputs

SHORT = "generation.max_new_tokens=5", "data.limit=5"
SAMPLING = "decoding=sampling", "decoding.n=2", *SHORT
HALVES = "-m", "shard.count=2", "shard.index=range(2)"

PLUG_INS = """
import torch

class Only:
    '''Forces `token`, and counts its calls, as one of HF's own processors might.'''

    def __init__(self, token):
        self.token, self.calls = token, 0

    def __call__(self, input_ids, scores):
        self.calls += 1
        return scores.where(torch.arange(scores.shape[1], device=scores.device) == self.token + self.calls, -torch.inf)

def keep(scores, token):
    return scores.where(torch.arange(scores.shape[1], device=scores.device) == token, -torch.inf)

def broken(input_ids, scores):
    raise KeyError("mine")
"""


@pytest.fixture
def no_comparison(monkeypatch):
    """Its plots take longer than these sweeps do."""
    monkeypatch.setattr(comparison, "report", lambda folder, jobs: [])


def calls_of(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)

    def counted(*arguments, **more):
        calls.append(more)
        return original(*arguments, **more)

    monkeypatch.setattr(owner, name, counted)
    return calls


@pytest.mark.usefixtures("no_comparison")
def test_jobs_share_the_model_and_hfs_outputs(command, monkeypatch):
    engine_cache.unload()
    loads, generates = calls_of(monkeypatch, Engine, "from_pretrained"), calls_of(monkeypatch, HF, "generate")
    sweep = "seed=0,1", "decoding.num_beams=2,3", "parity.limit=2"
    assert command("-m", *sweep, *SHORT)[0] == 0
    assert [run.metrics["parity"]["equal"] for run in find_runs("out")] == [2] * 4
    references = [call for call in generates if call]  # the timed batches are never shared
    assert (len(loads), len(references)) == (1, 2 * 2)


@pytest.mark.usefixtures("no_comparison")
def test_jobs_share_the_prefix_cache_unless_they_are_timed(command):
    def prefilled(*keys):
        engine_cache.unload()
        assert command("-m", "seed=0,1", *SAMPLING, *keys)[0] == 0
        return [(run.metrics["engine"]["prefill_tokens"], run.metrics["shared_cache"]) for run in find_runs("out")]

    (cold, _), (warm, shared) = prefilled()
    assert (warm < cold / 2, shared) == (True, True)
    assert prefilled("metrics=timed") == [(cold, False)] * 2  # the second job is decoded again


@pytest.mark.usefixtures("no_comparison")
def test_a_users_processor_and_truncation_rule_are_swept(command):
    Path("my_plug_ins.py").write_text(PLUG_INS)
    processor = "+generation.logits_processor._target_=my_plug_ins.Only", "+generation.logits_processor.token=1,30"
    rule = "+decoding.truncation._target_=my_plug_ins.keep", "+decoding.truncation.token=3,4"
    for folder, keys, expected in (
        ("processor", processor, [[2, 3, 4, 5, 6], [31, 32, 33, 34, 35]]),
        ("rule", rule, [[3] * 5, [4] * 5]),
    ):
        assert command("-m", *SAMPLING, *keys, f"output_dir={folder}")[0] == 0
        for run, tokens in zip(find_runs(folder), expected, strict=True):
            assert [output["token_ids"] for line in run.lines() for output in line["outputs"]] == [tokens] * 10

    status, printed = command(*SAMPLING, rule[0], "+decoding.truncation.tokn=3")
    assert (status, "unexpected keyword argument 'tokn'" in printed) == (2, True)
    status, printed = command(*SAMPLING, "+generation.logits_processor._target_=my_plug_ins.broken")
    assert (status, "KeyError: 'mine'" in printed) == (1, True)
    assert command(*SAMPLING, "parity.limit=0")[0] == 0  # the crash left no result to protect


@pytest.mark.usefixtures("no_comparison")
def test_shards_merge_to_the_single_run_for_each_setting_of_a_sweep(command):
    assert command(*HALVES, *SAMPLING, "seed=0,1", "parity.limit=3")[0] == 0
    assert [line["id"] for line in outputs("out/2/outputs.jsonl")] == ["1", "3"]
    assert [(run.path, run.metrics["config"]["seed"]) for run in find_runs("out")] == [
        (Path("out/merged/0"), 0),
        (Path("out/merged/1"), 1),
    ]
    command(*SAMPLING, "seed=1", "parity.limit=3", "output_dir=single")
    assert_same_lines("out/merged/1", "single")
    merged, single = read_run("out/merged/1").metrics, read_run("single").metrics
    for key in ("prompts", "generated_tokens", "finish_reasons", "parity"):
        assert merged[key] == single[key]
    assert merged["scores"]["length"] == single["scores"]["length"]
    assert merged["seconds"] == sum(read_run(f"out/{job}").metrics["seconds"] for job in (1, 3))


@pytest.mark.usefixtures("no_comparison")
def test_missing_shards_are_named_and_a_shards_fault_fails_the_whole(command, monkeypatch):
    status, printed = command("-m", "shard.count=3", "shard.index=0,1", *SHORT)
    assert (status, Path("out/merged/0/outputs.jsonl").exists()) == (2, False)
    assert "shard.index=2 has not finished" in printed
    faults.shifted_position(monkeypatch)
    assert command("-m", "shard.count=3", "shard.index=range(3)", *SHORT, "parity.limit=3")[0] == 1
    assert read_run("out/merged/0").metrics["parity"]["fault"] == 1  # the saved lines of the others are right


@pytest.mark.usefixtures("no_comparison")
def test_a_shard_of_failed_prompts_does_not_fail_the_whole(command):
    Path("in.json").write_text(json.dumps(["a", ""]))
    assert command(*HALVES, "data.path=in.json", *SHORT)[0] == 0
    assert read_run("out/merged/0").metrics["errors"] == 1


def test_a_different_sweep_leaves_an_old_one_as_it_was(command):
    command(*HALVES, *SHORT)
    before = files_in("out")
    for arguments in ([*HALVES, "seed=1"], ["-m", "seed=1,2,3"], []):
        status, printed = command(*arguments, *SHORT)
        assert (status, files_in("out")) == (2, before)
        assert "choose another output_dir" in printed


@pytest.mark.extended
def test_submitit_runs_shards_as_jobs_and_reports_how_they_ended(command, monkeypatch):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    Path("my_criteria.py").write_text("def odd(input_ids, scores):\n    return input_ids[:, -1] % 2 == 1\n")
    run = *SAMPLING, "+generation.stopping_criteria._target_=my_criteria.odd"
    status, printed = command("-m", "hydra/launcher=submitit_local", "shard.count=2", "shard.index=range(3)", *run)
    assert (status, len(list(Path("out/.submitit").glob("*/*result.pkl")))) == (2, 3)
    assert "job 2 failed: shard.index must be an integer from 0 to 1" in printed
    assert Path("out/comparison.html").exists()
    command(*run, "parity.limit=0", "output_dir=single")
    assert_same_lines("out/merged/0", "single")


def test_a_launcher_is_refused_outside_a_multirun(command):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    status, printed = command("hydra/launcher=slurm", *SAMPLING)
    assert (status, "add -m" in printed) == (2, True)
