import json
import os
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from decodelab import BeamHF, Engine, Greedy, Sampling
from decodelab.experiments import cli
from decodelab.experiments.bench import command as benchmark
from decodelab.experiments.bench import peers
from decodelab.experiments.bench import prefix_cache as reuse_bench
from decodelab.experiments.bench import report as benchmark_report
from decodelab.experiments.bench import scaling as scaling_bench
from decodelab.experiments.bench import speculation_round as round_bench
from decodelab.experiments.bench import startup as startup_bench
from decodelab.experiments.bench.end_to_end import race
from decodelab.experiments.bench.workloads import (
    WORKLOADS,
    Item,
    Task,
    Workload,
    bytes_read,
    floor_seconds,
    prompts_for,
    uniform,
)
from decodelab.experiments.runs.timing import CpuMemory
from decodelab.kernels.linear import Linear, linears, packs
from tests import faults
from tests.models import byte_tokenizer, save_text_model, shared, tiny

RAGGED = Workload("ragged", [Item(BeamHF(2), 9, 3), Item(Greedy(), 4, 6), Item(BeamHF(2), 2, 5)], hf_batch=1)


def task_of(workload, model=None, **more):
    return Task(workload, model or shared(), prompts_for(workload, range(3, 14)), **more)


@pytest.fixture
def small(monkeypatch):
    """The CPU workloads in miniature, on a device of known limits."""
    monkeypatch.setitem(WORKLOADS, "C1", uniform("beam 2", BeamHF(2), 2, 8, 4))
    monkeypatch.setitem(WORKLOADS, "C3", uniform("greedy", Greedy(), 1, 8, 4))
    monkeypatch.setattr(benchmark, "device_limits", lambda *_: (1e9, 1e10))
    return "experiment=benchmark", "benchmark.repeats=1"


def saved_rows():
    return json.loads(Path("out/metrics.json").read_text())["workloads"]


def test_a_run_reports_both_sides_and_the_floor(command, small, monkeypatch):
    monkeypatch.setitem(sys.modules, "ctranslate2", None)
    status, printed = command(*small, "benchmark.workloads=[C1,C3]", "model.device=cpu")
    assert status == 0, printed
    beam, greedy = saved_rows()
    assert beam["speedup"] == beam["hf"]["default"]["seconds"] / beam["ours"]["seconds"]
    assert min(beam["floor_seconds"], beam["ours"]["peak_gib"], beam["hf"]["default"]["peak_gib"]) > 0
    assert (list(beam["peers"]), beam["bandwidth_share"]) == (["hf", "ctranslate2"], None)
    assert greedy["bandwidth_share"] > 0
    assert "seconds" in greedy["peers"]["hf_paged"]
    assert "| C1: beam 2, 2 x 8, 4 new |" in printed
    assert "not installed" in printed
    assert all(text in Path("out/report.html").read_text() for text in ("C1: beam 2", "image/png"))
    assert Path("out/benchmark.png").read_bytes().startswith(b"\x89PNG")


def test_the_users_strategy_runs_without_peers(command, small, monkeypatch):
    monkeypatch.setattr(benchmark_report, "plot", lambda _: b"")
    own = "benchmark.strategy._target_=tests.strategies.ShrinkingBeam", "+benchmark.strategy.num_beams=3"
    status, printed = command(*small, "benchmark.workloads=C1", "benchmark.peers=[]", *own)
    assert status == 0, printed
    (row,) = saved_rows()
    assert (row["strategy"], row["peers"], row["speedup"]) == ("ShrinkingBeam(num_beams=3)", {}, None)


def test_hf_keeps_the_workloads_strategy_beside_the_users():
    task = task_of(uniform("", BeamHF(4), 3, 5, 6))
    assert race(task, 1, ["hf"], Greedy())["peers"]["hf"]["same"] < race(task, 1, ["hf"])["peers"]["hf"]["same"] == 1


def test_bleu_stands_beside_each_time():
    model, tokenizer = shared(vocab_size=257), byte_tokenizer()
    tokenizer.batch_decode = lambda rows, **_: [" ".join(map(str, row)) for row in rows]
    workload, prompts = Workload("", [Item(BeamHF(2), 0, 6)] * 2, template="{}"), [[1, 2, 4], [5, 6]]
    best = [result.outputs[0].token_ids for result in Engine(model).generate(prompts, BeamHF(2), max_new_tokens=6)]
    references = [[text] for text in tokenizer.batch_decode([best[0], [*best[1][:4], 999, 999]])]
    row = race(Task(workload, model, prompts, tokenizer, references), 1, ["hf"])
    expected = 100 * (10 / 12 * 8 / 10 * 6 / 8 * 4 / 6) ** 0.25
    assert row["ours"]["bleu"] == row["peers"]["hf"]["bleu"] == pytest.approx(expected)


def test_saved_runs_are_drawn_again_and_the_last_counts(monkeypatch, tmp_path, capsys):
    def save(name, device, seconds):
        timing = {"seconds": seconds, "cold_seconds": 1, "peak_gib": 1}
        row = {
            "workload": "G1",
            "model": "$1^B",
            "description": "",
            "ours": timing,
            "floor_seconds": 0.1,
            "right": True,
        }
        row |= {"hf": {"static cache": timing}, "hf_setting": "static cache"}  # with no field `peers`
        metrics = {"format_version": 2, "experiment": "benchmark", "hardware": {"device": device}, "workloads": [row]}
        Path(name).write_text(json.dumps(metrics))
        return name

    monkeypatch.chdir(tmp_path)
    names = ",".join([save("a.json", "one", 0.111), save("b.json", "one", 0.222), save("c.json", "two", 0.333)])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["run.py", "experiment=benchmark", f"benchmark.saved=[{names}]", "output_dir=out"])
    with pytest.raises(SystemExit, match="0"):
        cli.main()
    printed = capsys.readouterr().out
    assert [time in printed for time in ("0.111", "0.222", "0.333")] == [False, True, True]
    assert Path("out/benchmark.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_ctranslate2_does_the_same_work(family, monkeypatch, request):
    pytest.importorskip("ctranslate2")
    monkeypatch.setattr("gc.collect", lambda: 0)  # its converter collects after every layer
    monkeypatch.setattr(os, "environ", dict(os.environ))
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    tokenizer = byte_tokenizer()
    tokenizer.bos_token = tokenizer.unk_token = tokenizer.pad_token = tokenizer.eos_token
    model = tiny(family, vocab_size=len(tokenizer), eos_token_id=0).cpu()
    found = race(task_of(uniform("", BeamHF(2), 2, 5, 4), model, tokenizer=tokenizer), 1, ["ctranslate2"])["peers"]
    assert found["ctranslate2"].get("same") == 1, found
    assert found["ctranslate2"]["seconds"] == min(found["ctranslate2"]["tried"].values())
    assert len(found["ctranslate2"]["tried"]) == torch.get_num_threads() == 2


def test_hfs_paged_peer_computes_every_prompt_in_every_call(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)
    model, tokens = tiny(max_position_embeddings=512), []
    model.model.embed_tokens.register_forward_hook(lambda _, ids, __: tokens.append(ids[0].numel()))
    task = task_of(uniform("", Sampling(2, top_k=1), 1, 300, 3), model)
    expected = Engine(tiny(max_position_embeddings=512)).generate(task.prompts, Greedy(), max_new_tokens=3)
    with peers.hf_paged(task) as work:
        for _ in range(2):
            tokens.clear()
            assert work() == [expected[0].outputs[0].token_ids]
            assert sum(tokens) >= 300 + 2 * 2


def test_a_chosen_peer_says_why_it_sits_out():
    found = race(task_of(RAGGED), 1, ["hf_paged", "hf_static"])["peers"]
    assert [one["missing"] for one in found.values()] == ["no beam search", "not compiled for this workload"]


def test_scaling_grows_one_dimension_at_a_time(monkeypatch):
    monkeypatch.setattr(scaling_bench, "_REPEATS", 1)
    monkeypatch.setattr(scaling_bench, "_FACTOR", 2)
    rows = list(scaling_bench.grow(shared(), scaling_bench.Search(2, 1, 5, 2), scaling_bench.Search(9, 1, 7, 2)))
    sizes = ["2, 1 x 5, 2", "4, 1 x 5, 2", "2, 2 x 5, 2", "2, 1 x 10, 2", "2, 1 x 5, 4", "9, 1 x 7, 2"]
    assert [(row["description"], row["right"]) for row in rows] == [(f"beam {size} new", True) for size in sizes]
    assert rows[2]["time_ratio"] == rows[2]["seconds"] / rows[0]["seconds"]
    assert scaling_bench.cells({"model": "tiny", **rows[-1]})["Time, of the base's"] == "-"


def test_startup_counts_the_kernels_of_each_batch(monkeypatch):
    runtime, generate = pytest.importorskip("triton").knobs.runtime, Engine.generate

    def compiling(self, requests, **options):
        runtime.jit_post_compile_hook(fn=SimpleNamespace(name=f"for {len(requests)}"), key=None)
        return generate(self, requests, **options)

    monkeypatch.setattr(Engine, "generate", compiling)
    row = startup_bench.calls(tiny().cpu(), RAGGED, uniform("", Greedy(), 1, 3, 2))
    assert (row["kernels"], row["second_batch"]["compiled"], row["right"]) == (1, ["for 1"], True)
    assert startup_bench.cells({"workload": "", "model": "", **row})["Other lengths: kernels compiled"] == "1"


@pytest.mark.gpu
def test_a_new_process_loads_kernels_and_captures_graphs():
    (row,) = startup_bench.in_new_processes(tiny, {"ragged": [RAGGED, RAGGED]})
    assert row["right"]
    assert min(row["kernels"], row["graphs"]) > 0 == len(row["second_batch"]["compiled"])


def test_a_fast_wrong_answer_does_not_count(monkeypatch):
    assert race(task_of(RAGGED), 1, [])["right"]
    faults.shifted_position(monkeypatch)
    assert not race(task_of(RAGGED), 1, [])["right"]


def test_no_repeat_finds_its_prompts_in_the_cache(monkeypatch):
    cached, generate = [], Engine.generate

    def counting(*args, **options):
        results = generate(*args, **options)
        cached.extend(result.stats.cached_tokens for result in results)
        return results

    monkeypatch.setattr(Engine, "generate", counting)
    workload = Workload("", [Item(BeamHF(2), 40, 3)])
    row = race(task_of(workload), 2, [])
    assert set(cached) == {0}
    assert row["cache_tokens"] == {"ours": 64, "hf": 84}


def test_a_workload_of_lines_runs_an_encoder_decoder_to_its_eos():
    workload = Workload("", [Item(BeamHF(2), 0, 9)] * 2, template="{}")
    assert race(Task(workload, shared("t5", eos_token_id=3), [[1, 2, 4], [5, 6]]), 1, [])["right"]


def test_the_second_pass_is_the_one_that_reuses():
    row = reuse_bench.passes(shared(), 3, 40)
    assert (row["cached_tokens"], row["right"]) == (3 * 32, True)
    assert reuse_bench.cells({"model": "tiny", **row})["Prompts"] == "3 x 40 on tiny"


def test_a_round_stands_beside_the_steps_that_it_is_made_of(monkeypatch):
    for name in ("_SKIPPED", "_TIMED", "_REPEATS"):
        monkeypatch.setattr(round_bench, name, 1)
    rows = round_bench.rounds(shared(), shared(seed=1), 5, [2])
    assert [(row["base"], row["right"]) for row in rows] == [("Greedy", True), ("Sampling", True)]
    assert round_bench.cells(rows[0])["Round of 1B for 8B"] == "Greedy, batch 2"


def test_speculation_is_raced_against_hf_by_category(command):
    records = [{"category": name, "turns": ["ababab", "more"]} for name in ("writing", "qa", "stem")]
    Path("bench.jsonl").write_text("\n".join(map(json.dumps, records)))
    Path("code.txt").write_text("x = x + x")
    arguments = ["speculation.files=[bench.jsonl,code.txt]", "speculation.max_new_tokens=6"]
    status, printed = command(
        "experiment=speculation", f"speculation.draft={save_text_model(Path('draft'))}", *arguments
    )
    assert status == 0, printed
    rows = json.loads(Path("out/metrics.json").read_text())["categories"]
    assert [(row["category"], row["ids"]) for row in rows] == [
        ("conversation", ["0", "2"]),
        ("qa", ["1"]),
        ("code", ["0"]),
    ]
    assert all(row["equal"] and len(row["seconds"]) == 5 for row in rows)
    assert sum(row["passes"]["draft"] for row in rows) < sum(row["passes"]["greedy"] for row in rows)


@pytest.mark.parametrize(
    ("error", "reason"), [(torch.OutOfMemoryError(), "out of memory"), (KeyError(1), "failed: KeyError: 1")]
)
def test_a_peer_that_fails_leaves_our_figures(monkeypatch, error, reason):
    def failing(*_):
        raise error

    monkeypatch.setattr(peers.HF, "generate", failing)
    row = race(task_of(RAGGED), 1)
    assert (row["hf"], row["speedup"], row["right"], row["peers"]) == ({}, None, True, {"hf": {"missing": reason}})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["benchmark.workloads=[G9]"], "unknown workload 'G9'"),
        (["benchmark.workloads=G1", "model.device=cpu"], "G1 needs a GPU"),
        (["benchmark.workloads=C1", "decoding.num_beams=2"], "no use for decoding.num_beams"),
        (["benchmark.peers=[vllm]"], "unknown peer 'vllm'"),
        (["+benchmark.strategy.num_beams=2"], "benchmark.strategy needs a _target_"),
        (
            ["benchmark.strategy._target_=decodelab.Greedy", "benchmark.workloads=reuse"],
            "no use for benchmark.strategy",
        ),
    ],
)
def test_what_it_cannot_do_is_refused(command, arguments, message):
    status, printed = command("experiment=benchmark", *arguments)
    assert status == 2
    assert message in printed


def test_g7_is_the_mix_that_the_manual_states():
    items = WORKLOADS["G7"].items
    assert Counter(item.strategy for item in items) == {BeamHF(4): 128, Sampling(top_p=0.9): 64, Greedy(): 64}
    assert all(16 <= item.prompt_length <= 1024 and 16 <= item.new_tokens <= 256 for item in items)


def test_the_floor_counts_each_weight_and_cache_entry_once_a_step():
    model, workload = shared(), Workload("", [Item(BeamHF(4), 10, 3)])
    weights = model.num_parameters() - model.get_input_embeddings().weight.numel()
    entry = 2 * 2 * 2 * 8  # layers, key and value, KV heads, head size
    assert floor_seconds(workload, model, 1.0, torch.inf) == 4 * (2 * weights + (11 + 12) * entry)
    assert bytes_read(workload, model) == 4 * (3 * weights + (11 + 12) * entry)


def test_cpu_memory_is_the_peak_of_live_tensors():
    weights = torch.ones(1000)
    with CpuMemory() as memory:
        for _ in range(3):
            (weights.view(10, 100) * 2).add_(1)
    assert memory.allocated == 4000


@pytest.mark.parametrize(("rows", "share"), [(1, 0.5), (100, 1)])
def test_cpu_memory_counts_a_packed_copy_of_the_weights(rows, share):
    weight, x, packed = torch.ones(256, 256), torch.ones(rows, 256), {}
    with CpuMemory() as memory:
        linears(x, [Linear(weight, None)], packed)
        torch.empty(2**22, dtype=torch.uint8)
    assert (memory.allocated - 2**22) / weight.nbytes == pytest.approx(share * packs(weight), abs=0.01)
