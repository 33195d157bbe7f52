import csv

import numpy as np
import pytest
from matplotlib.figure import Figure

from decodelab.experiments import analysis
from decodelab.experiments.analysis import load_outputs, load_runs, load_table, paired_test
from decodelab.experiments.scoring import comparison
from tests.scored_runs import VALUE, line, save, target, valued

HARDNESS = np.random.default_rng(0).normal(0, 10, 60)  # prompts differ far more than settings do


def beam(name, width, **arguments):
    return {"_target_": f"decodelab.{name}", "num_beams": width, **arguments}


def noisy(shift, seed):
    return valued(HARDNESS + shift + np.random.default_rng(seed).normal(0, 0.5, len(HARDNESS)))


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def axes():
    return Figure().add_subplot()


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Two strategies at three widths, with two seeds. A score is the width, and one more for BeamHF."""
    folder = tmp_path_factory.mktemp("sweep")
    settings = [beam("BeamHF", width, length_penalty=1.0) for width in (1, 2, 8)] + [
        beam("BeamLegacy", w) for w in (1, 2, 8)
    ]
    for job, (decoding, seed) in enumerate((decoding, seed) for decoding in settings for seed in (0, 1)):
        lines = noisy(decoding["num_beams"] + ("length_penalty" in decoding), job)
        save(
            folder / str(job), lines, {**VALUE, "flops": target("Flops")}, seed, decoding=decoding, output_dir=str(job)
        )
    return folder


def test_the_table_has_a_row_for_each_setting_with_the_mean_over_its_seeds(sweep):
    runs, table = load_runs(sweep), load_table(sweep)
    assert runs["folder"].tolist() == [str(sweep / str(job)) for job in range(12)]
    assert table.columns.tolist()[:9] == [
        "strategy",
        "width",
        "seeds",
        "prompts",
        "failed",
        "mine",
        "mine_low",
        "mine_high",
        "mine_sd",
    ]
    by_setting = runs.groupby(["strategy", "width"])["mine"]
    assert table["mine"].tolist() == pytest.approx(by_setting.mean().tolist())
    assert table["mine_sd"].tolist() == pytest.approx(by_setting.std().tolist())
    half = 1.96 * HARDNESS.std() / len(HARDNESS) ** 0.5  # more seeds are not more prompts
    assert (table["mine_high"] - table["mine_low"]).tolist() == pytest.approx([2 * half] * 6, rel=0.12)


def test_the_paired_test_finds_a_gain_that_overlapping_intervals_hide(sweep):
    runs = load_runs(sweep)
    assert runs["mine_low"][0] < runs["mine"][6] < runs["mine_high"][0]
    gain = paired_test(sweep / "6", sweep / "0").loc["mine"]
    assert 0.5 < gain["low"] < 1 < gain["high"] < 1.5
    assert gain["p"] == 1 / 1001
    assert paired_test(sweep / "0", sweep / "1").loc["mine", "p"] > 0.05
    both = paired_test(runs["folder"][6:8], [sweep / "0", sweep / "1"]).loc["mine"]
    assert both["difference"] == pytest.approx(runs["mine"][:2].mean() - runs["mine"][6:8].mean())
    assert both["high"] - both["low"] < gain["high"] - gain["low"]
    with pytest.raises(ValueError, match="other holds 6 settings"):
        paired_test(sweep / "0", sweep)


def test_rounding_is_no_finding(tmp_path):
    for job, scale in enumerate([1, 1 + 1e-6]):
        save(tmp_path / str(job), valued((HARDNESS - 50) * scale))
    assert paired_test(tmp_path / "0", tmp_path / "1").loc["mine"].tolist() == [0, 0, 0, 1]


def test_a_sweep_ends_with_its_table_pairs_and_plots(sweep, tmp_path, capsys):
    files = comparison.report(tmp_path, [sweep / str(job) for job in range(13)])
    names = ["table.csv", "paired.csv", "quality_by_width.png", "quality_by_cost.png", "comparison.html"]
    assert files == [tmp_path / name for name in names]
    assert [float(row["mine"]) for row in read_csv(files[0])] == load_table(sweep)["mine"].tolist()
    paired = {
        (r["baseline"], r["other"]): round(float(r["difference"])) for r in read_csv(files[1]) if r["metric"] == "mine"
    }
    assert paired == {(f"BeamHF width={w}", f"BeamLegacy width={w}"): -1 for w in (1, 2, 8)} | {
        (f"{name} width=1", f"{name} width={w}"): w - 1 for name in ("BeamHF", "BeamLegacy") for w in (2, 8)
    }
    assert files[4].read_text(encoding="utf-8").count('src="data:image/png;base64,iVBOR') == 2
    printed = capsys.readouterr()
    assert "BeamLegacy width=8" in printed.out
    assert f"{sweep / '12'} has no scores" in printed.err
    assert comparison.report(tmp_path / "parity", [tmp_path / "parity" / "0"]) == []


def test_a_plot_has_a_curve_for_each_series_and_the_intervals_as_bars(sweep):
    table = load_table(sweep)
    drawn = analysis.plot(table, "width", "mine", axes())
    assert [text.get_text() for text in drawn.get_legend().get_texts()] == ["BeamHF", "BeamLegacy"]
    assert [y for curve in drawn.lines for y in curve.get_ydata()] == table["mine"].tolist()
    assert drawn.lines[1].get_xdata() == pytest.approx([1, 2, 8], rel=0.05)
    bars = [segment[:, 1].tolist() for segment in drawn.collections[0].get_segments()]
    assert bars == table[["mine_low", "mine_high"]][:3].to_numpy().tolist()
    with pytest.raises(TypeError, match="did you mean mine"):
        analysis.plot(table, "width", "mines", axes())
    with pytest.raises(TypeError, match="strategy holds text"):
        analysis.plot(table, "strategy", "mine", axes())


def test_a_swept_number_takes_the_place_of_a_fixed_width(tmp_path):
    for job, temperature in enumerate([1.5, 0.5, 1]):
        save(
            tmp_path / str(job),
            noisy(temperature, 0),
            decoding={"_target_": "decodelab.Sampling", "n": 4, "temperature": temperature},
        )
    table = load_table(tmp_path)
    (curve,) = analysis.plot(table, "mine", "mine", axes()).lines
    assert list(curve.get_ydata()) == table.sort_values("decoding.temperature")["mine"].tolist()


@pytest.mark.parametrize(
    ("first", "second", "column"),
    [
        ({"generation": {}}, {"generation": {"bad_words": ["a"]}}, "generation.bad_words"),
        (
            {"decoding": beam("BeamHF", 2)},
            {"decoding": beam("BeamHF", 2, sampling={"_target_": "S", "n": 1})},
            "decoding.sampling._target_",
        ),
        ({"metrics": {"d": target("Distinct", n=1)}}, {"metrics": {"d": target("Distinct", n=2)}}, "metrics.d.n"),
        ({"seed": 1}, {"seed": 1}, "repeat"),
        ({"seed": 1}, {"seed": 2, "lines": valued([1])}, "data"),
    ],
)
def test_runs_that_differ_in_more_than_a_seed_are_never_averaged(tmp_path, first, second, column):
    for job, config in enumerate([first, second]):
        save(tmp_path / str(job), **{"lines": valued([1, 2]), **config})
    table = load_table(tmp_path)
    assert table["seeds"].tolist() == [1, 1]
    assert table.columns.tolist()[:4] == ["strategy", "width", column, "seeds"]


def test_runs_on_other_prompts_or_references_are_not_paired(tmp_path, capsys):
    for job, reference in enumerate("ab"):
        save(tmp_path / str(job), [line("a", reference, value=1)])
    with pytest.raises(ValueError, match="different prompts or references"):
        paired_test(tmp_path / "0", tmp_path / "1")
    comparison.report(tmp_path, [tmp_path / "0", tmp_path / "1"])
    assert read_csv(tmp_path / "paired.csv") == []
    assert "have no paired test" in capsys.readouterr().out


@pytest.mark.filterwarnings("error")  # matplotlib warns of a glyph that it cannot draw
def test_a_users_text_stays_text_in_the_sheet_the_page_the_plots_and_the_terminal(tmp_path, capsys):
    texts = ["=1+1", "@a", "-x", "007", r"$\oops{$", "<script>x</script>", "\x1b[2J\n", "你好", "a\rb"]
    for job, text in enumerate(texts):
        save(tmp_path / str(job), valued([job]), data={"template": text}, decoding={"_target_": "_mine.Search"})
    comparison.report(tmp_path, [tmp_path / str(job) for job in range(len(texts))])
    assert [row["data.template"] for row in read_csv(tmp_path / "table.csv")] == [f"'{t}" for t in texts[:4]] + texts[
        4:
    ]
    page = (tmp_path / "comparison.html").read_text(encoding="utf-8")
    assert "<script>" not in page
    assert "&lt;script&gt;x" in page
    assert "\x1b" not in capsys.readouterr().out
    table = load_table(tmp_path)
    assert table["data.template"].tolist() == texts
    drawn = analysis.plot(table, "width", "mine", axes())
    drawn.figure.draw_without_rendering()
    labels = [text.get_text().removeprefix("_mine.Search template=") for text in drawn.get_legend().get_texts()]
    assert labels == [*texts[:6], r"\x1b[2J\n", r"\u4f60\u597d", r"a\rb"]


def test_outputs_load_with_their_prompts_scores_and_errors(tmp_path):
    save(tmp_path, [line(["NA", "007"], "x", id=0, value=3), line([], "y", id=1)])
    outputs = load_outputs(tmp_path)
    assert outputs["id"].tolist() == ["0", "0", "1"]
    assert outputs[["index", "text", "mine"]][:2].to_numpy().tolist() == [[0, "NA", 3], [1, "007", 3]]
    assert outputs["error"][2] == "too long"


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "holds no scores"), ("[]", "not written by decodelab"), ('{"format_version": 9}', "upgrade")],
)
def test_a_folder_without_readable_scores_is_named(tmp_path, content, message):
    if content:
        (tmp_path / "scores.json").write_text(content)
    with pytest.raises(ValueError, match=f"{tmp_path}.*{message}"):
        load_table(tmp_path)
