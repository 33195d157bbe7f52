"""A user's program on the command line."""

import sys
from pathlib import Path

import pytest

from decodelab.experiments.analysis import load_table, load_trace
from decodelab.experiments.runs.folder import read_run
from decodelab.experiments.scoring import comparison
from tests.experiments.commands import assert_same_lines, kill_after, outputs

SHORT = "generation.max_new_tokens=6", "data.limit=3"
SEARCH = """
import decodelab
from decodelab import Sampling

@decodelab.program
async def search(node, width=2, step=2):
    node = await node.extend(" So")
    while not node.finished:
        node = max(await node.generate(Sampling(width), max_new_tokens=step), key=lambda one: one.logprob)
    return node.output(-1 / width, last=node.text[-1:])

@decodelab.program
async def broken(node):
    return node.request.record["answer"]
"""


@pytest.fixture(autouse=True)
def users_file(command):
    Path("searches.py").write_text(SEARCH)
    yield
    sys.modules.pop("searches", None)


def test_its_parameters_are_keys_and_it_is_swept_checked_and_traced(command, monkeypatch):
    monkeypatch.setattr(comparison, "_pictures", lambda *_: [])
    status, printed = command("-m", "decoding=searches.search", "decoding.width=1,3", "generation.trace=true", *SHORT)
    assert status == 0, printed
    assert read_run("out/1").metrics["config"]["decoding"] == {"_target_": "searches.search", "width": 3, "step": 2}
    narrow, wide = load_table("out").tokens_forwarded
    assert narrow < wide
    line = outputs("out/1/outputs.jsonl")[0]
    trace, (output,) = load_trace("out/1", line["id"]), line["outputs"]
    assert trace.token[trace.paths[0]].tolist() == output["token_ids"]
    assert (output["given"][0], output["given"][-1], output["extras"]) == (True, False, {"last": output["text"][-1:]})


def test_an_interrupted_run_resumes_to_the_same_lines(command, monkeypatch, decoded):
    arguments = "decoding=searches.search", *SHORT
    assert command(*arguments, output_dir="whole")[0] == 0
    with monkeypatch.context() as patch:
        kill_after(patch, 1)
        assert command(*arguments)[0] != 0
    decoded.clear()
    assert command(*arguments, "parity.limit=0")[0] == 0
    assert len(decoded) == 2
    assert_same_lines("out", "whole")


def test_its_exception_shows_the_users_line_and_the_request(command):
    status, printed = command("decoding=searches.broken", *SHORT)
    assert status != 0
    assert 'return node.request.record["answer"]' in printed
    assert "raised by broken for the request" in printed
