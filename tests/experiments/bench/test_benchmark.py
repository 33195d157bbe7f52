import json
import os
import sys
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from decodelab import BeamHF, Engine, Greedy, Sampling
from decodelab.experiments import cli
from decodelab.experiments.bench import prefix_cache, scaling, startup
from decodelab.experiments.bench.command import BenchmarkSettings
from decodelab.experiments.bench.end_to_end import measure_workload
from decodelab.experiments.measuring import peers, report
from decodelab.experiments.measuring.workloads import (
    HYBRID,
    WORKLOADS,
    RequestShape,
    Task,
    Workload,
    bytes_read,
    floor_seconds,
    prompts_for,
    random_model,
    uniform,
)
from decodelab.experiments.runs.timing import CpuMemory, DeviceLimits, measure, time_calls
from decodelab.kernels.linear import Linear, linears, packs
from tests import faults
from tests.models import byte_tokenizer, save_text_model, shared, tiny

CPU = torch.device("cpu")
RAGGED = Workload(
    "ragged", [RequestShape(BeamHF(2), 9, 3), RequestShape(Greedy(), 4, 6), RequestShape(BeamHF(2), 2, 5)], hf_batch=1
)


def task_of(workload, model=None, **more):
    return Task(workload, model or shared(), prompts_for(workload, range(3, 14)), **more)


def measured(*arguments):
    return measure_workload(*arguments).as_json()


@pytest.fixture
def small(monkeypatch):
    """The CPU workloads in miniature, on a device of known limits."""
    monkeypatch.setitem(WORKLOADS, "C1", uniform("beam 2", BeamHF(2), 2, 8, 4))
    monkeypatch.setitem(WORKLOADS, "C3", uniform("greedy", Greedy(), 1, 8, 4))
    monkeypatch.setattr("decodelab.experiments.bench.command.device_limits", lambda *_: DeviceLimits(1e9, 1e10))
    return "experiment=benchmark", "benchmark.repeats=1"


def saved_rows():
    return json.loads(Path("out/metrics.json").read_text())["workloads"]


@pytest.mark.extended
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


def test_the_hybrids_workloads_run_from_one_command(command, small, monkeypatch):
    for method in ("plan", "special"):  # as on a GPU
        own = getattr(BenchmarkSettings, method)
        monkeypatch.setattr(BenchmarkSettings, method, lambda one, _, own=own: own(one, torch.device("cuda")))
    for module in ("command", "prefix_cache"):
        made = {HYBRID: shared("qwen3_5_text")}
        monkeypatch.setattr(
            f"decodelab.experiments.bench.{module}.random_model", lambda label, _, made=made: made[label]
        )
    monkeypatch.setitem(WORKLOADS, "R1", replace(WORKLOADS["R1"], requests=[RequestShape(BeamHF(4), 8, 4)] * 2))
    monkeypatch.setattr(prefix_cache, "_LENGTH", 20)
    monkeypatch.setattr(prefix_cache, "_REPEATS", 1)
    status, printed = command(*small, "benchmark.workloads=[R1,R3]", "benchmark.peers=[hf]", model=False)
    assert status == 0, printed
    (row,), (reuse,) = saved_rows(), json.loads(Path("out/metrics.json").read_text())["R3"]
    assert (row["model"], row["peers"]["hf"]["same"], reuse["model"], reuse["cached_tokens"]) == (
        HYBRID,
        1,
        HYBRID,
        512,
    )


def test_the_users_strategy_runs_without_peers(command, small, monkeypatch):
    monkeypatch.setattr(report, "plot", lambda _: b"")
    own = "benchmark.strategy._target_=tests.strategies.ShrinkingBeam", "+benchmark.strategy.num_beams=3"
    status, printed = command(*small, "benchmark.workloads=C1", "benchmark.peers=[]", *own)
    assert status == 0, printed
    (row,) = saved_rows()
    assert (row["strategy"], row["peers"], row["speedup"]) == ("ShrinkingBeam(num_beams=3)", {}, None)


def test_hf_keeps_the_workloads_strategy_beside_the_users():
    task = task_of(uniform("", BeamHF(4), 3, 5, 6))
    assert (
        measured(task, 1, ["hf"], Greedy())["peers"]["hf"]["same"]
        < measured(task, 1, ["hf"])["peers"]["hf"]["same"]
        == 1
    )


def test_bleu_stands_beside_each_time():
    model, tokenizer = shared(vocab_size=257), byte_tokenizer()
    tokenizer.batch_decode = lambda rows, **_: [" ".join(map(str, row)) for row in rows]
    workload, prompts = Workload("", [RequestShape(BeamHF(2), 0, 6)] * 2, template="{}"), [[1, 2, 4], [5, 6]]
    best = [result.outputs[0].token_ids for result in Engine(model).generate(prompts, BeamHF(2), max_new_tokens=6)]
    references = [[text] for text in tokenizer.batch_decode([best[0], [*best[1][:4], 999, 999]])]
    row = measured(Task(workload, model, prompts, tokenizer, references), 1, ["hf"])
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
@pytest.mark.extended
def test_ctranslate2_does_the_same_work(family, monkeypatch, request):
    pytest.importorskip("ctranslate2")
    monkeypatch.setattr("gc.collect", lambda: 0)  # its converter collects after every layer
    monkeypatch.setattr(os, "environ", dict(os.environ))
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    tokenizer = byte_tokenizer()
    tokenizer.bos_token = tokenizer.unk_token = tokenizer.pad_token = tokenizer.eos_token
    model = tiny(family, vocab_size=len(tokenizer), eos_token_id=0).cpu()
    found = measured(task_of(uniform("", BeamHF(2), 2, 5, 4), model, tokenizer=tokenizer), 1, ["ctranslate2"])["peers"]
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
    found = measured(task_of(RAGGED), 1, ["hf_paged", "hf_static"])["peers"]
    assert [one["missing"] for one in found.values()] == ["no beam search", "not compiled for this workload"]


def test_scaling_grows_one_dimension_at_a_time(monkeypatch):
    monkeypatch.setattr(scaling, "_REPEATS", 1)
    monkeypatch.setattr(scaling, "_FACTOR", 2)
    rows = list(scaling.measure_scaling("tiny", shared(), scaling.Search(2, 1, 5, 2), scaling.Search(9, 1, 7, 2)))
    sizes = ["2, 1 x 5, 2", "4, 1 x 5, 2", "2, 2 x 5, 2", "2, 1 x 10, 2", "2, 1 x 5, 4", "9, 1 x 7, 2"]
    assert [(row.description, row.right) for row in rows] == [(f"beam {size} new", True) for size in sizes]
    base, grown = rows[0].as_json(), rows[2].as_json()
    assert grown["time_ratio"] == grown["seconds"] / base["seconds"]
    assert rows[-1].cells()["Time, of the base's"] == "-"


def test_startup_counts_the_kernels_of_each_batch(monkeypatch):
    runtime, generate = pytest.importorskip("triton").knobs.runtime, Engine.generate

    def compiling(self, requests, **options):
        runtime.jit_post_compile_hook(fn=SimpleNamespace(name=f"for {len(requests)}"), key=None)
        return generate(self, requests, **options)

    monkeypatch.setattr(Engine, "generate", compiling)
    case = startup.StartupCase("ragged", RAGGED, uniform("", Greedy(), 1, 3, 2))
    row = startup.measure_startup("tiny", tiny().cpu(), case)
    assert (row.kernels, row.second_batch.compiled, row.right) == (1, ["for 1"], True)
    assert row.cells()["Other lengths: kernels compiled"] == "1"
    assert startup.StartupRow.from_json(json.loads(json.dumps(row.as_json()))) == row


@pytest.mark.gpu
def test_a_new_process_loads_kernels_and_captures_graphs():
    (row,) = startup.in_new_processes("tiny", tiny, [startup.StartupCase("ragged", RAGGED, RAGGED)])
    assert row.right
    assert min(row.kernels, row.graphs) > 0 == len(row.second_batch.compiled)


def test_a_fast_wrong_answer_does_not_count(monkeypatch):
    assert measured(task_of(RAGGED), 1, [])["right"]
    faults.shifted_position(monkeypatch)
    assert not measured(task_of(RAGGED), 1, [])["right"]


def test_no_repeat_finds_its_prompts_in_the_cache(monkeypatch):
    cached, generate = [], Engine.generate

    def counting(*args, **options):
        results = generate(*args, **options)
        cached.extend(result.stats.cached_tokens for result in results)
        return results

    monkeypatch.setattr(Engine, "generate", counting)
    workload = Workload("", [RequestShape(BeamHF(2), 40, 3)])
    row = measured(task_of(workload), 2, [])
    assert set(cached) == {0}
    assert row["cache_tokens"] == {"ours": 64, "hf": 84}


def test_a_workload_of_lines_runs_an_encoder_decoder_to_its_eos():
    workload = Workload("", [RequestShape(BeamHF(2), 0, 9)] * 2, template="{}")
    assert measured(Task(workload, shared("t5", eos_token_id=3), [[1, 2, 4], [5, 6]]), 1, [])["right"]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_the_second_pass_is_the_one_that_reuses(family):
    row = prefix_cache.measure_reuse("tiny", shared(family), 3, 40)
    assert (row.cached_tokens, row.right) == (3 * 32, True)
    assert row.cells()["Prompts"] == "3 x 40 on tiny"


@pytest.mark.extended
def test_speculation_is_timed_against_hf_by_category(command):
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
    row = measured(task_of(RAGGED), 1)
    assert (row["hf"], row["speedup"], row["right"], row["peers"]) == ({}, None, True, {"hf": {"missing": reason}})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["benchmark.workloads=[G9]"], "unknown workload 'G9'"),
        (["benchmark.workloads=G1", "model.device=cpu"], "G1 needs a GPU"),
        (["benchmark.workloads=C1", "decoding.num_beams=2"], "no use for decoding.num_beams"),
        (["benchmark.workloads=F1", "model.device=cpu"], "F1 needs a GPU"),
        (["benchmark.workloads=R1", "model.device=cpu"], "R1 needs a GPU"),
        (["benchmark.workloads=L1", "model.device=cpu"], "L1 needs a GPU"),
        (["benchmark.workloads=[L1,C1]", "benchmark.shorten=2"], "benchmark.shorten needs benchmark.workloads"),
        (["benchmark.workloads=L1", "benchmark.shorten=129"], "benchmark.shorten must"),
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
    requests = WORKLOADS["G7"].requests
    assert Counter(request.strategy for request in requests) == {BeamHF(4): 128, Sampling(top_p=0.9): 64, Greedy(): 64}
    assert all(16 <= request.prompt_length <= 1024 and 16 <= request.new_tokens <= 256 for request in requests)


def test_the_floor_counts_each_weight_and_cache_entry_once_a_step():
    model, workload = shared(), Workload("", [RequestShape(BeamHF(4), 10, 3)])
    weights = model.num_parameters() - model.get_input_embeddings().weight.numel()
    entry = 2 * 2 * 2 * 8  # layers, key and value, KV heads, head size
    assert floor_seconds(workload, model, DeviceLimits(1.0, torch.inf)) == 4 * (2 * weights + (11 + 12) * entry)
    assert bytes_read(workload, model) == 4 * (3 * weights + (11 + 12) * entry)


def test_the_floor_counts_a_sample_only_until_it_ends():
    model, workload = shared(), uniform("", Sampling(3), 2, 10, 100)
    weights, entry = model.num_parameters() - model.get_input_embeddings().weight.numel(), 64
    lengths = [[1, 2, 4], [2, 2, 1]]
    entries = (10 + 2) + (10 + 2), 10 + 2, 10 + 3  # in the three steps
    by_reads = floor_seconds(workload, model, DeviceLimits(1.0, torch.inf), lengths)
    assert by_reads == 4 * (3 * weights + sum(entries) * entry)
    by_matmuls = partial(floor_seconds, workload, model, DeviceLimits(torch.inf, 1.0))
    assert by_matmuls(lengths) - by_matmuls([[1] * 3] * 2) == 2 * weights * (4 + 1 + 1)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("1B", 1_235_814_400), ("8B", 8_030_261_248), ("Q1.5", 1_543_714_304), ("Q8", 8_190_735_360)],
)
def test_a_shape_has_as_many_parameters_as_its_real_model(name, parameters):
    assert random_model(name, torch.device("meta")).num_parameters() == parameters


def test_the_sides_take_turns_and_the_cold_round_does_not_count():
    log = []

    def call(name):
        log.append(name)
        return len(log)

    ours, theirs = time_calls(CPU, [partial(call, "a"), partial(call, "b")], 2, before_round=partial(call, "-"))
    assert "".join(log) == "-ab-ab-ab"
    assert (ours.results, theirs.results) == ([5, 8], [6, 9])
    assert (len(ours.warm_seconds), ours.cold_seconds > 0) == (2, True)


@pytest.mark.parametrize(("time_cold", "counted"), [(True, [False, False, True]), (False, [True, False])])
def test_no_timed_call_pays_for_counting_a_cpus_memory(time_cold, counted):
    seen = []

    def call():
        seen.append(torch._C._len_torch_dispatch_stack() > 0)
        torch.ones(1000)

    timing = measure(CPU, partial(nullcontext, call), 1, time_cold=time_cold)
    assert (seen, timing.peak_bytes, timing.cold_seconds is not None) == (counted, 4000, time_cold)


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
