from dataclasses import replace
from pathlib import Path

import pytest
import torch

from decodelab import Engine
from decodelab.experiments.bench import end_to_end, long_outputs
from tests import faults
from tests.models import DEVICE, tiny

# Of the tiny Qwen2. A layer has q, k and v with their biases, o, the MLP and two norms; then come a norm and the head.
WEIGHTS = 2 * (1056 + 528 + 528 + 1024 + 3 * 32 * 48 + 64) + 32 + 200 * 32
ENTRY = 2 * 2 * 2 * 8  # layers, key and value, KV heads, head size


def rows_of(*names, shorten=128):
    return {row.workload: row for row in long_outputs.run(DEVICE, names, shorten)}


def after_each_call(monkeypatch, change):
    generate = Engine.generate

    def changed(engine, requests, **options):
        results = generate(engine, requests, **options)
        return change(engine, requests, results) or results

    monkeypatch.setattr(Engine, "generate", changed)


def test_a_workload_is_reported_over_its_floor(shortened):
    status, printed, rows = shortened("L2,L3")
    assert status == 0, printed
    assert [(name, row["model"], row["generated_tokens"]) for name, row in rows.items()] == [
        ("L2", "Q1.5", 8 * 64),
        ("L3", "Q8", 4 * 16 * 16),
    ]
    # 63 steps, each of which reads the weights, the prompt's 2 entries, and 1, 2, ... 63 entries for each of 8 samples.
    floor = 4 * (63 * WEIGHTS + (63 * 2 + 8 * 2016) * ENTRY)
    assert rows["L2"]["floor_seconds"] == pytest.approx(floor, abs=0.5)
    assert rows["L2"]["over_floor"] == rows["L2"]["seconds"] / rows["L2"]["floor_seconds"]
    assert "| L2: 8 samples, 1 x 2, 64 new | Q1.5 |" in printed
    assert "L3: 16 samples" in Path("out/report.html").read_text()


def test_the_floor_of_a_hybrid_counts_each_rows_state_twice_in_a_step(shortened):
    status, printed, rows = shortened("R2")
    assert status == 0, printed
    model = tiny("qwen3_5_text", vocab_size=200)
    weights = sum(weight.numel() for weight in model.parameters()) - 200 * 32  # but for the embeddings
    state = 2 * (4 * 6 * 8 + 3 * (2 * 16 + 24))  # two layers, each with four heads' matrices and three earlier inputs
    # 31 steps of 256 samples. One layer has keys, of 16 prompts of 2 tokens and of 1, 2, ... 31 tokens in each sample.
    floor = 4 * (31 * weights + (31 * 32 + 256 * 496) * ENTRY // 2 + 31 * 256 * 2 * state)
    assert rows["R2"]["floor_seconds"] == pytest.approx(floor, abs=0.5)


def test_l5_follows_l4_on_its_engine_and_both_end_at_random(tiny_shapes, monkeypatch):
    engines, limits, latest = set(), [], {}

    def record(engine, requests, results):
        engines.add(engine)
        limits.append(requests[0].options["max_new_tokens"])
        latest.update(results=results, stats=engine.stats)

    after_each_call(monkeypatch, record)
    l4, l5 = rows_of("L5", shorten=64).values()
    assert (l4.right, l5.right, len(engines), limits) == (True, True, 1, [32, 64, 512])
    assert l5.figures.generated_tokens / 512 == pytest.approx(400 / 64, rel=0.15)

    # A sample of n tokens reads 1, 2, ... n - 1 entries of its own, and a prompt is read until its last sample ends.
    lengths = [[len(output.token_ids) for output in result.outputs] for result in latest["results"]]
    entries = sum(4 * (max(own) - 1) + sum(n * (n - 1) // 2 for n in own) for own in lengths)
    floor = 4 * ((max(map(max, lengths)) - 1) * WEIGHTS + entries * ENTRY)
    assert l5.figures.floor_seconds == pytest.approx(floor, abs=0.5)

    stats = latest["stats"]
    assert l5.figures.peak_cache_gib * 2**30 == stats.peak_cache_tokens * ENTRY * 4
    assert l5.ratios.held_over_peak_cache >= stats.cache_tokens / stats.peak_cache_tokens >= 1
    assert l5.ratios.time_over_baseline == l5.figures.seconds / l4.figures.seconds
    assert l5.ratios.held_over_baseline == l5.figures.held_gib / l4.figures.held_gib


def test_l6_runs_l1_in_a_quarter_of_its_cache(tiny_shapes, monkeypatch):
    def with_known_recomputation(results, stats, generated=end_to_end.Generated):
        return generated(results, replace(stats, recomputed_tokens=1028))

    monkeypatch.setattr(end_to_end, "Generated", with_known_recomputation)
    l1, l6 = rows_of("L6").values()
    assert (l1.right, l6.right) == (True, True)
    assert l6.figures.peak_cache_tokens <= l6.figures.cache_tokens == (16 * 2 + 256 * 32) // 4 // 16 * 16
    assert l6.figures.cache_tokens <= l1.figures.peak_cache_tokens / 4
    assert l6.figures.floor_seconds == l1.figures.floor_seconds
    assert l6.cells()["Time, compared"] == f"{l6.figures.seconds / l1.figures.seconds:.2f}x L1"
    assert l6.cells()["Computed twice"] == "12.5%"  # 1,028 of 8,224


def test_a_wrong_answer_fails_the_run(shortened, monkeypatch):
    faults.shifted_position(monkeypatch)
    status, printed, _ = shortened("L3")
    assert (status, "WRONG" in printed) == (1, True)


def test_a_lost_sample_leaves_no_figures(tiny_shapes, monkeypatch):
    after_each_call(monkeypatch, lambda _, __, results: [replace(one, outputs=one.outputs[:-1]) for one in results])
    (row,) = rows_of("L3").values()
    assert (row.right, row.figures, row.check.error) == (False, None, "only 15 of a request's 16 samples finished")


def test_running_out_of_memory_costs_only_that_workload(tiny_shapes, monkeypatch):
    def fail_at_a_high_limit(_, requests, __):
        if requests[0].options["max_new_tokens"] > 32:
            raise torch.OutOfMemoryError

    after_each_call(monkeypatch, fail_at_a_high_limit)
    rows = rows_of("L3", "L5")
    assert {name: row.cells()["Outputs"] for name, row in rows.items()} == {
        "L3": "right",
        "L4": "right",
        "L5": "out of memory",
    }
