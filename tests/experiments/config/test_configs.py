from pathlib import Path

import pytest

from tests.experiments.commands import outputs

CONFIGS = sorted(path.stem for path in (Path(__file__).parents[3] / "conf" / "decoding").glob("*.yaml"))


@pytest.mark.parametrize("name", CONFIGS)
def test_every_strategys_config_runs_and_is_checked(name, command, model_folder):
    local = [f"decoding.amateur={model_folder}"] * (name == "contrastive_decoding")
    status, printed = command(f"decoding={name}", "data.limit=1", "generation.max_new_tokens=6", *local)
    assert status == 0, printed
    assert outputs()[0]["error"] is None


def test_a_constraint_that_cannot_be_met_is_no_fault_of_parity(command):
    Path("rows.jsonl").write_text('{"prompt": "a", "needs": "b"}\n{"prompt": "a", "needs": "far too long"}\n')
    constrained = "decoding=constrained_beam", "decoding.constraints=null", "decoding.field=needs"
    status, printed = command(*constrained, "data.path=rows.jsonl", "generation.max_new_tokens=4")
    assert status == 0, printed
    assert [line["error"] is None for line in outputs()] == [True, False]
