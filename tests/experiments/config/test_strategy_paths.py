"""A user's own strategy on the command line."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from decodelab.experiments.analysis import load_table
from decodelab.experiments.runs.folder import read_run
from decodelab.experiments.scoring import comparison

ROOT = Path(__file__).parents[3]
SHORT = "generation.max_new_tokens=4", "data.limit=2"

HINTED = """
from dataclasses import replace

from decodelab import Greedy
from decodelab.engine.protocol.strategy import Companion

class Hinted(Greedy):
    def companions(self):
        return {"hint": Companion(prompt=lambda request, ids: request.record["hint"])}

    def select_outputs(self, outputs, request):
        return [replace(outputs[0], extras={"hint": request.record["hint"]})]
"""


@pytest.fixture(autouse=True)
def users_files(command):
    Path("lab").mkdir()
    shutil.copy(ROOT / "examples" / "sibling_beam.py", "lab/siblings.py")
    shutil.copy(ROOT / "tests" / "strategies.py", "mine.py")
    Path("broken.py").write_text("import a_missing_library\n")
    yield
    for name in ("lab", "lab.siblings", "mine", "hinted"):
        sys.modules.pop(name, None)


def test_its_arguments_are_keys_with_its_own_defaults_and_the_run_is_checked(command):
    status, printed = command("decoding=lab.siblings.SiblingBeam", "decoding.penalty=2", *SHORT)
    assert (status, "HF's nearest strategy" in printed) == (0, True)
    assert read_run("out").metrics["config"]["decoding"] == {
        "_target_": "lab.siblings.SiblingBeam",
        "num_beams": 4,
        "penalty": 2,
        "num_return_sequences": 1,
    }


def test_it_is_swept_and_compared_with_a_built_in_one(command, monkeypatch):
    monkeypatch.setattr(comparison, "_pictures", lambda *_: [])
    status, printed = command("-m", "decoding=beam_hf,mine.ShrinkingBeam", "decoding.num_beams=2,3", *SHORT)
    assert (status, "mine.ShrinkingBeam width=3" in printed) == (0, True)
    table = load_table("out")
    assert list(zip(table.strategy, table.width, strict=True)) == [
        (name, width) for name in ("BeamHF", "mine.ShrinkingBeam") for width in (2, 3)
    ]
    assert '"BeamHF width=2","mine.ShrinkingBeam width=2"' in Path("out/paired.csv").read_text(encoding="utf-8")


def test_a_wandb_agent_can_name_it(command):
    assert (
        command(json.dumps({"decoding": "mine.ShrinkingBeam", "decoding.num_beams": 2}), *SHORT, "parity.limit=0")[0]
        == 0
    )
    assert read_run("out").metrics["strategy"] == "ShrinkingBeam(num_beams=2)"


def test_a_config_file_may_still_have_a_dot_in_its_name(command):
    Path("configs/decoding").mkdir(parents=True)
    Path("configs/decoding/narrow.v2.yaml").write_text("_target_: mine.ShrinkingBeam\nnum_beams: 1\n")
    assert command("--config-dir=configs", "decoding=narrow.v2", *SHORT, "parity.limit=0")[0] == 0
    assert read_run("out").metrics["strategy"] == "ShrinkingBeam(num_beams=1)"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["decoding=mine.Absent"], "module 'mine' has no attribute 'Absent'"),
        (["-m", "decoding=greedy,broken.Thing"], "No module named 'a_missing_library'"),
        (["decoding=mine.py"], "as module.Name"),
        (["decoding=mine"], "goes by its import path"),
        (["decoding=mine.ShrinkingBeam"], "decoding.num_beams: Missing mandatory value"),
        (["decoding=mine.ShrinkingBeam", "decoding.num_beam=2"], "num_beam"),
        (["decoding=mine.Bounds", "decoding.rows=1"], "must name a Strategy, not mine.Bounds"),
    ],
)
def test_a_wrong_path_or_key_gets_one_message(command, arguments, message):
    status, printed = command(*arguments)
    assert (status, message in printed, "Traceback" in printed) == (2, True, False)
    assert not list(Path().glob("out/**/outputs.jsonl"))


def test_it_gets_each_prompts_record_and_may_have_a_second_prompt(command):
    Path("in.csv").write_text("prompt,hint\na,x\nb,y\n")
    Path("hinted.py").write_text(HINTED)
    assert command("decoding=hinted.Hinted", "data.path=in.csv", *SHORT, "parity.limit=0")[0] == 0
    assert [line["outputs"][0]["extras"] for line in read_run("out").lines()] == [{"hint": "x"}, {"hint": "y"}]
    command("decoding=greedy", *SHORT, "parity.limit=0", output_dir="plain")
    both, one = (read_run(folder).metrics["model_size"]["row_weights"] for folder in ("out", "plain"))
    assert both == 2 * one
