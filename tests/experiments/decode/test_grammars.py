import json
from pathlib import Path

import pytest

from tests.experiments.commands import outputs

pytest.importorskip("llguidance", reason="needs the extra [grammar]")

KEY = "+generation.logits_processor"


def test_a_schema_from_a_file_and_a_bad_pattern(command):
    Path("schema.json").write_text(json.dumps({"enum": [[1, 2], [True]]}))
    usual = "data.limit=2", "generation.eos_token_id=0", "generation.max_new_tokens=8"
    status, printed = command(*usual, f"{KEY}._target_=decodelab.JsonSchema", f"{KEY}.schema=schema.json")
    assert not status, printed
    assert [line["outputs"][0]["text"] in ("[1, 2]", "[true]") for line in outputs()] == [True, True]

    status, printed = command(f"{KEY}._target_=decodelab.Regex", f'{KEY}.pattern="(a"', output_dir="other")
    assert status
    assert "unclosed group" in printed
