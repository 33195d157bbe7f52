import inspect
import re
from pathlib import Path

import pytest
import torch

from decodelab import BeamHF, Engine, Request
from decodelab.experiments.bench import comparisons, overheads
from decodelab.experiments.measuring import peers, workloads
from tests import faults
from tests.models import DEVICE, byte_tokenizer, shared


def test_each_workload_is_reported_over_its_baseline(shortened):
    status, printed, rows = shortened("P0,P5,P9", "benchmark.repeats=1")
    assert status == 0, printed
    baselines = {name: row["baseline"]["name"] for name, row in rows.items()}
    assert baselines == {"P0": "HF's generate", "P5": "P0", "P9": "HF's forward pass"}
    assert all(row["over_baseline"] == row["ours"]["seconds"] / row["baseline"]["seconds"] for row in rows.values())
    assert "| P9: engine.score, 32 x 2, 4 new |" in printed


def test_hf_can_be_left_out(shortened, monkeypatch):
    monkeypatch.delattr(peers.HF, "generate")
    monkeypatch.setattr(comparisons, "hf_logprobs", None)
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
    assert comparisons.hf_logprobs(shared(), prompts, continuations) == [pytest.approx(one, abs=1e-4) for one in ours]


def test_a_wrong_answer_does_not_count(tiny_shapes, monkeypatch):
    faults.shifted_position(monkeypatch)
    (row,) = overheads.run(DEVICE, ["P0"], shorten=64, repeats=1, with_hf=False)
    assert not row.right


def test_a_wrong_score_does_not_count(tiny_shapes, monkeypatch):
    score = Engine.score
    monkeypatch.setattr(Engine, "score", lambda engine, prompts, given: score(engine, prompts[::-1], given))
    (row,) = overheads.run(DEVICE, ["P9"], shorten=128, repeats=1, with_hf=False)
    assert not row.right


def test_the_users_python_and_the_strategies_run_with_a_tokenizer_from_a_folder(shortened, tmp_path):
    byte_tokenizer().save_pretrained(tmp_path / "words")
    arguments = "benchmark.repeats=1", "benchmark.shorten=32", "model.name=words"
    status, printed, rows = shortened("P1,P2,P3,P4,P6,P7,P8,S", *arguments)
    assert status == 0, printed
    assert rows.keys() == comparisons.WORKLOADS.keys() - {"P0", "P5", "P9"} | {"S-stepbeam"}
    assert [name for name, row in rows.items() if row["hf_seconds"]] == ["P1", "P2", "P3-regex", "P3-json", "P6"]
    assert [name for name, row in rows.items() if row["aside"]] == ["P3-regex", "P3-json", "P4"]
    assert {row["baseline"]["name"] for name, row in rows.items() if name[0] == "P"} == {"P0"}
    assert [rows[name]["baseline"]["name"] for name in ("S-step", "S-dola")] == ["BeamHF", "Sampling"]


def test_programs_stand_against_as_much_sampling(tiny_shapes):
    names = ["T1", "T2", "T3", "T4", "T5"]
    rows = dict(zip(names, overheads.run(DEVICE, names, shorten=32, repeats=1, with_hf=False), strict=True))
    assert [name for name, row in rows.items() if not row.right] == []
    assert [rows[name].ours.result.stats.steps for name in ("T1", "T4", "T5")] == [16, 2, 4]
    assert rows["T1"].baseline.result.stats.rows == rows["T1"].ours.result.stats.rows
    power = rows["T2"]
    assert 2 < power.work < 1 + 4 * 10 / 4  # a move redraws at most all that there is
    assert power.over_baseline == pytest.approx(power.ours.seconds / power.baseline.seconds / power.work)


def without(option):
    return lambda engine, requests, options: (engine, requests, {k: v for k, v in options.items() if k != option})


def on_the_plain_model(engine, requests, options):
    return Engine(overheads.random_model("Q1.5", DEVICE)), requests, options


def as_a_plain_beam(engine, requests, options):
    return engine, [Request(one.prompt, BeamHF(4), **one.options) for one in requests], options


def as_plain_samples(engine, requests, options):
    return engine, [Request(one.prompt, comparisons._SAMPLING, **one.options) for one in requests], options


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("P3-regex", without("logits_processor")),
        ("P3-json", without("logits_processor")),
        ("P4", without("logprobs")),
        ("P6", on_the_plain_model),
        ("P7", on_the_plain_model),
        ("P8", without("trace")),
        ("S-constrained", as_a_plain_beam),
        ("S-soft", as_plain_samples),
    ],
)
def test_leaving_the_work_out_does_not_count(name, change, tiny_shapes, monkeypatch):
    generate = Engine.generate

    def changed(engine, requests, **options):
        engine, requests, options = change(engine, requests, options)
        return generate(engine, requests, **options)

    monkeypatch.setattr(Engine, "generate", changed)
    (row,) = overheads.run(DEVICE, [name], shorten=64, repeats=1, with_hf=False, tokenizer=byte_tokenizer())
    assert not row.right


def test_hf_is_held_to_the_same_grammar():
    tokenizer = workloads.grown(byte_tokenizer(), 400)
    processor = peers.Guided(tokenizer, "[ab]{2}c").processor(prompt_length=1)
    for _ in range(2):  # it starts anew with each call
        ids = torch.ones((3, 1), dtype=torch.int64)
        for _ in range(5):
            ids = torch.cat([ids, processor(ids, torch.randn(3, 400)).argmax(1, keepdim=True)], 1)
        assert all(re.fullmatch("[ab]{2}c(<end>)+", text) for text in tokenizer.batch_decode(ids[:, 1:]))


def test_a_grown_tokenizer_keeps_its_own_tokens_and_gains_pairs_of_them():
    own = byte_tokenizer()
    tokenizer = workloads.grown(own, 1000)
    assert (len(tokenizer), tokenizer.eos_token_id) == (1000, own.eos_token_id)
    assert tokenizer.encode("é<end>") == own.encode("é<end>")
    assert {len(piece) for piece in tokenizer.convert_ids_to_tokens(range(len(own), 1000))} == {2}


def test_the_beam_that_is_timed_is_the_tutorials_first():
    page = (Path(__file__).parents[3] / "docs" / "tutorial.md").read_text(encoding="utf-8")
    assert inspect.getsource(comparisons.SiblingBeam) in page.partition("## 2.")[0]
