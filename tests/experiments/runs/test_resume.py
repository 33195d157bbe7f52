"""Nothing is lost, and nothing is mixed."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from decodelab.experiments.decode import command as decode
from decodelab.experiments.runs import fingerprint, folder
from decodelab.experiments.runs.folder import RunFolder, find_runs, locked, read_run
from tests.experiments.commands import assert_same_lines, files_in, kill_after, outputs
from tests.models import tiny

RUN = "decoding=sampling", "decoding.n=2", "generation.max_new_tokens=4", "data.limit=3", "parity.limit=0"


def test_a_run_killed_before_any_change_of_its_folder_resumes_to_the_same_outputs(command, monkeypatch, decoded):
    """A copy of the folder at each such moment is what a SIGKILL would leave."""
    monkeypatch.setattr(decode, "PROMPTS_IN_A_CALL", 2)
    states = {}

    def copying(change):
        def copy_and_change(*arguments, **more):
            if (state := tuple(files_in("out").items())) not in states:
                states[state] = shutil.copytree("out", f"killed{len(states)}")
            return change(*arguments, **more)

        return copy_and_change

    with monkeypatch.context() as patch:
        for owner, name in (RunFolder, "add"), (Path, "replace"), (Path, "unlink"):
            patch.setattr(owner, name, copying(getattr(owner, name)))
        assert command(*RUN)[0] == 0
    left = set()
    for copy in states.values():
        kept = {line["id"] for path in Path(copy).glob("outputs.jsonl*") for line in outputs(path)}
        decoded.clear()
        assert command(*RUN, f"output_dir={copy}")[0] == 0
        assert sorted([*decoded, *kept]) == ["0", "1", "2"]
        assert_same_lines(copy, "out")
        assert files_in(copy).keys() == files_in("out").keys()
        assert read_run(copy).metrics["seconds"] > 0
        left.add(len(decoded))
    assert left == {0, 1, 2, 3}


def test_a_torn_or_damaged_line_is_decoded_again_and_kept_ones_are_checked_as_they_are(command, monkeypatch):
    beam = "generation.max_new_tokens=4", "data.limit=4"
    command(*beam, "parity.limit=0", "output_dir=whole")
    kill_after(monkeypatch, 4)
    assert command(*beam)[0] == 130
    with pytest.raises(ValueError, match="has not finished"):
        read_run("out")
    good, wrong, damaged, torn = Path("out/outputs.jsonl.partial").read_text().splitlines(keepends=True)
    wrong = json.loads(wrong)
    wrong["outputs"][0]["token_ids"][0] += 1
    Path("out/outputs.jsonl.partial").write_text(good + json.dumps(wrong) + "\n\0\0" + damaged + torn[:-9])
    status, printed = command(*beam)
    assert (status, read_run("out").metrics["resumed"]) == (1, 2)
    assert "3 of 4 equal to HF generate; 1 FAULTS" in printed
    assert f"prompt {wrong['id']} now gives other tokens" in printed
    assert outputs()[int(wrong["id"])] == wrong
    tokens = [
        [line["outputs"][0]["token_ids"] for line in outputs(f"{name}/outputs.jsonl")] for name in ("out", "whole")
    ]
    assert [str(id) for id in range(4) if tokens[0][id] != tokens[1][id]] == [wrong["id"]]


def test_a_finished_run_keeps_its_cost_and_only_failed_prompts_are_tried_again(command, decoded):
    Path("in.txt").write_text("a\n" + "b" * 90)
    assert command(*RUN, "data.path=in.txt", "engine.cache_tokens=64")[0] == 0
    assert [bool(line["error"]) for line in outputs()] == [False, True]
    command(*RUN, "data.path=in.txt")
    before = read_run("out").metrics
    command(*RUN, "data.path=in.txt")
    assert (decoded, before["errors"]) == (["0", "1", "1"], 0)
    assert [read_run("out").metrics[key] for key in ("seconds", "engine")] == [before["seconds"], before["engine"]]


def test_old_scores_outlast_a_failed_scoring_only_if_no_line_is_new(command):
    Path("in.txt").write_text("a\n" + "b" * 90)
    Path("failing.py").write_text("def metric(item):\n    raise KeyboardInterrupt\n")
    run, failing = (*RUN, "data.path=in.txt"), "+metrics.mine._target_=failing.metric"
    assert command(*run, "engine.cache_tokens=64")[0] == 0
    assert command(*run, failing)[0] == 130
    assert (read_run("out").metrics["errors"], list(Path("out").glob("scores.*"))) == (0, [])
    assert command(*run)[0] == 0
    scores = Path("out/scores.json").read_text()
    assert command(*run, failing)[0] == 130
    assert (Path("out/scores.json").read_text(), json.loads(scores)["failed"]) == (scores, 0)


def test_without_an_output_dir_the_same_command_takes_over_the_killed_run(command, monkeypatch, decoded):
    kill_after(monkeypatch, 2)
    assert command(*RUN, output_dir=None)[0] == 130
    old = next(Path().glob("outputs/*/*")).rename(next(Path().glob("outputs/*")) / "00-00-00")
    assert "taking over" not in command(*RUN, "seed=1", output_dir=None)[1]
    shutil.rmtree(next(Path().glob("outputs/*/*/metrics.json")).parent)
    decoded.clear()
    assert command(*RUN, output_dir=None)[0] == 0
    assert (len(decoded), files_in(old)) == (1, {})


PLUG_IN = """
from decodelab import Sampling
from my_constants import CUT

def rule(scores, table):
    return scores.where(scores > scores.amax(-1, keepdim=True) - CUT, -float("inf"))
"""


def test_a_different_run_never_touches_a_folder(command, model_folder):
    shutil.copytree(model_folder, "model")
    sources = {"in.csv": "prompt,reference,note\na,b,c\n", "my_rule.py": PLUG_IN, "my_constants.py": "CUT = 2"}
    for name, text in (sources := sources | {"table.txt": "1"}).items():
        Path(name).write_text(text)
    rule = "+decoding.truncation._target_=my_rule.rule", "+decoding.truncation.table=table.txt"
    run = *RUN, *rule, "model.name=model", "data.path=in.csv"
    assert command(*run)[0] == 0
    before = files_in("out")

    def save(name, text):
        Path(name).write_text(text)
        for module in ("my_rule", "my_constants"):  # as in a new process
            sys.modules.pop(module, None)

    def assert_refused(part, *changes):
        status, printed = command(*run, *changes)
        assert (status, files_in("out")) == (2, before)
        assert f"holds the files of a different run (it differs in: {part})" in printed

    assert_refused("decoding", "decoding.n=3")
    assert_refused("data", "data.template='Q: {prompt}'")
    for name, text in sources.items():
        save(name, text.replace("b,c", "b,d") + "\n")
        assert_refused("data" if name == "in.csv" else "source code")
        save(name, text)
    assert command(*run, "engine.block_size=8", "parity.limit=1")[0] == 0

    before, old = files_in("out"), outputs()
    tiny(seed=1, vocab_size=257, max_position_embeddings=1024).save_pretrained("model")
    assert_refused("checkpoint")
    command(*run, "engine.block_size=8", "output_dir=retrained")
    assert outputs("retrained/outputs.jsonl") != old  # the process did not keep the old weights


@pytest.mark.hub
def test_a_hub_model_is_known_by_its_commit():
    assert len(fingerprint.checkpoint("distilbert/distilgpt2")) == 40


def test_a_folder_in_use_is_refused(command):
    with locked(Path("out")):
        status, printed = command(*RUN)
    assert (status, files_in("out")) == (2, {})
    assert "another run is writing to" in printed


def test_a_folder_of_format_1_opens_whole_and_is_never_written_to(command):
    shutil.copytree(Path(__file__).parents[2] / "samples" / "run_format_1", "out")
    (run,) = find_runs("out")
    assert list(run.lines()) == [
        {**line, "references": [], "record": {"prompt": line["prompt"]}, "stats": None} for line in outputs()
    ]
    before = files_in("out")
    assert (command(*RUN)[0], files_in("out")) == (2, before)


def test_a_shortened_file_of_outputs_is_noticed():
    run = read_run(Path(__file__).parents[2] / "samples" / "run_format_2")
    assert [line["references"] for line in run.lines()] == [["Canberra"], []]
    with pytest.raises(ValueError, match="has 2 lines, and the run had 3"):
        list(folder.SavedRun(run.path, run.metrics | {"prompts": 3}).lines())
