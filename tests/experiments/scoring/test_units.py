import math
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from decodelab.experiments import analysis
from decodelab.experiments.decode import summary
from decodelab.experiments.runs.folder import read_run
from decodelab.experiments.scoring import comparison
from decodelab.experiments.scoring.units import spell
from tests.scored_runs import save, target, valued


def share(item):
    return item.record["value"]


share.unit, share.meaning = "%", "of my own"


@pytest.mark.parametrize(
    ("numbers", "unit", "text"),
    [
        ((2 / 3, 5 / 12, 11 / 12), "%", "66.7% [41.7%, 91.7%]"),
        ((0, 0, 0), "%", "0.0%"),
        ((0.0003,), "%", "0.03%"),
        ((0.9999,), "%", "99.99%"),
        ((4.088e10, 3.832e10, 4.259e10), "FLOP", "40.9 GFLOP [38.3, 42.6]"),
        ((0,), "FLOP", "0 FLOP"),
        ((31.5,), "tokens", "31.5 tokens"),
        ((32.0,), "tokens", "32 tokens"),
        ((123456.7,), "rows", "123,457 rows"),
        ((127.9, 127.7, 128.1), "rows", "127.9 rows [127.7, 128.1]"),
        ((-12.31, -16.78, -8.225), "nats", "-12.3 nats [-16.8, -8.2]"),
        ((26.941, 25.16, 28.58), "", "26.94 [25.16, 28.58]"),
        ((2e-9,), "", "2e-09"),
        ((math.nan,), "%", "-"),
    ],
)
def test_a_figure_is_spelt_with_its_unit(numbers, unit, text):
    assert spell(*numbers, unit=unit) == text


def test_a_users_unit_reaches_the_table_the_page_and_the_plots_and_the_files_stay_raw(tmp_path, capsys):
    metrics = {"mine": {"_target_": f"{__name__}.share"}, "flops": target("Flops")}
    for job, value in enumerate([0.25, 0.75]):
        save(tmp_path / str(job), valued([value]), metrics, decoding={"_target_": "Search", "n": job + 1})
    comparison.report(tmp_path, [tmp_path / "0", tmp_path / "1"])
    printed, page = capsys.readouterr().out, (tmp_path / "comparison.html").read_text(encoding="utf-8")
    assert all(figure in text for figure in ("75.0%", "50.0 points") for text in (printed, page))
    assert "1.04 kFLOP" in page
    table = analysis.load_table(tmp_path)
    assert table["mine"].tolist() == [0.25, 0.75]
    drawn = analysis.plot(table[table["width"] > 0], "flops", "mine", Figure().add_subplot())
    assert (drawn.get_xlabel(), drawn.yaxis.get_major_formatter()(0.5)) == ("flops (FLOP)", "50%")


def test_a_runs_summary_and_report_have_units_and_say_what_each_score_is(command):
    status, printed = command(
        "decoding=greedy", "generation.max_new_tokens=3", "generation.ignore_eos=true", "parity.limit=0"
    )
    assert status == 0
    for text in (printed, Path("out/report.html").read_text(encoding="utf-8")):
        assert all(
            part in text for part in ("100.0%", "3 tokens", "FLOP [", "ran into the length limit", "95% interval")
        )
    assert read_run("out").metrics["scores"]["cut_off"]["value"] == 1


@pytest.mark.parametrize(
    ("dtype", "device", "told"),
    [("float32", "NVIDIA H100", True), ("bfloat16", "NVIDIA H100", False), ("float32", "x86_64 CPU", False)],
)
def test_only_a_float32_run_on_a_gpu_is_told_of_bfloat16(capsys, dtype, device, told):
    metrics = read_run(Path(__file__).parents[2] / "samples" / "run_format_2").metrics
    metrics["config"]["model"]["dtype"], metrics["hardware"]["device"] = dtype, device
    summary.show(metrics, [], Path("out"))
    printed = capsys.readouterr().out
    assert ("slower than model.dtype=bfloat16" in printed) == told
    assert "GFLOP" in printed  # though the sample stores no units


def test_the_summary_names_each_release_that_made_some_of_the_lines():
    metrics = read_run(Path(__file__).parents[2] / "samples" / "run_format_2").metrics
    assert "decoded by" not in summary.facts(metrics).run
    metrics["attempts"] = [{"versions": {"decodelab": f"0.{n}.0"}, "prompts": str(n)} for n in (1, 2)]
    assert summary.facts(metrics).run["decoded by"] == "decodelab 0.1.0 (prompts 1); decodelab 0.2.0 (prompts 2)"
