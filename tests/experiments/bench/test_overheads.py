import pytest

from decodelab import Engine
from decodelab.experiments.bench import overheads, peers
from tests import faults
from tests.models import DEVICE, shared


def test_each_workload_is_reported_over_its_baseline(shortened):
    status, printed, rows = shortened("P0,P5,P9", "benchmark.repeats=1")
    assert status == 0, printed
    baselines = {name: row["baseline"]["name"] for name, row in rows.items()}
    assert baselines == {"P0": "HF's generate", "P5": "P0", "P9": "HF's forward pass"}
    assert all(row["over_baseline"] == row["ours"]["seconds"] / row["baseline"]["seconds"] for row in rows.values())
    assert "| P9: engine.score, 32 x 2, 4 new |" in printed


def test_hf_can_be_left_out(shortened, monkeypatch):
    monkeypatch.delattr(peers.HF, "generate")
    monkeypatch.setattr(overheads, "hf_logprobs", None)
    status, printed, rows = shortened("P0,P9", "benchmark.repeats=1", "benchmark.peers=[]")
    assert status == 0, printed
    assert [row["over_baseline"] for row in rows.values()] == [None, None]


def test_p5_takes_turns_with_p0_even_without_hf(tiny_shapes, monkeypatch):
    temperatures, generate = [], Engine.generate

    def counting(engine, requests, **options):
        temperatures.append(len({request.strategy.temperature for request in requests}))
        return generate(engine, requests, **options)

    monkeypatch.setattr(Engine, "generate", counting)
    (row,) = overheads.run(DEVICE, ["P5"], shorten=64, repeats=1, with_hf=False)
    assert (temperatures, row.right) == ([64, 1, 64, 1], True)


def test_hfs_pass_gives_what_the_engine_scores():
    prompts, continuations = [[1, 2, 3], [4, 5, 6]], [[7, 8], [9, 1]]
    ours = [result.outputs[0].token_logprobs for result in Engine(shared()).score(prompts, continuations)]
    assert overheads.hf_logprobs(shared(), prompts, continuations) == [pytest.approx(one, abs=1e-4) for one in ours]


def test_a_wrong_answer_does_not_count(tiny_shapes, monkeypatch):
    faults.shifted_position(monkeypatch)
    (row,) = overheads.run(DEVICE, ["P0"], shorten=64, repeats=1, with_hf=False)
    assert not row.right


def test_a_wrong_score_does_not_count(tiny_shapes, monkeypatch):
    score = Engine.score
    monkeypatch.setattr(Engine, "score", lambda engine, prompts, given: score(engine, prompts[::-1], given))
    (row,) = overheads.run(DEVICE, ["P9"], shorten=128, repeats=1, with_hf=False)
    assert not row.right
