"""Runs that were scored under different definitions of a metric."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from decodelab.experiments.analysis import load_runs, load_table, paired_test
from tests.experiments.commands import exit_status
from tests.scored_runs import line, save, target, valued

RELEASED = Path(__file__).parents[2] / "samples" / "run_format_2"
ENGLISH, CHINESE = "we walk to the park today", "今天我们去公园"

pytestmark = pytest.mark.filterwarnings("error:left out")


def mine(item):
    return item.record["value"]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        assert exit_status(*arguments) == 0
        return capsys.readouterr().out

    return run


def as_format_1(folder):
    saved = json.loads((folder / "scores.json").read_text())
    del saved["scored_by"]
    for score in saved["scores"].values():
        del score["unit"], score["meaning"], score["definition"]
    (folder / "scores.json").write_text(json.dumps(saved | {"format_version": 1}))


def follow(run, printed):
    (command,) = [text for text in printed.splitlines() if text.strip().startswith("decodelab experiment=score")]
    return run(*shlex.split(command)[1:])


def test_a_released_runs_changed_metrics_are_left_out_until_the_printed_command_has_run(run):
    shutil.copytree(RELEASED, "old run")
    assert load_table("old run").attrs["units"]["cut_off"] == "%"
    run("experiment=score", "runs='old run'", "output_dir=new")
    printed = run("experiment=compare", "runs=['old run',new]", "output_dir=both")
    assert "different definitions: repetition." in printed
    assert "experiment=score" in Path("both/comparison.html").read_text(encoding="utf-8")
    columns = Path("both/table.csv").read_text(encoding="utf-8")
    assert ('"length"' in columns, "repetition" in columns) == (True, False)
    for load in (load_table, load_runs, lambda *folders: paired_test(*folders).T):
        with pytest.warns(UserWarning, match="experiment=score"):
            assert {"length", "repetition"} & set(load("old run", "new").columns) == {"length"}
    assert "different definitions" not in follow(run, printed)
    assert "repetition" in load_table("rescored")


@pytest.mark.parametrize(("text", "changed"), [(ENGLISH, "match, rougeL."), (CHINESE, "match, bleu, rougeL.")])
def test_only_what_changed_is_asked_for_and_the_command_keeps_the_metrics_arguments(run, text, changed):
    same = {"match": target("Match"), "letter": target("Match", extract=target("pattern", regex=r"\w ?"))}
    rest = {"chrf": target("ChrF", word_order=2), "rougeL": target("Rouge")}
    save(Path("new"), [line(text, text)], {**same, "bleu": target("Bleu"), **rest}, seed=1)
    save(Path("old"), [line(text, text)], {**same, "bleu": target("Bleu", tokenize="13a"), **rest})
    as_format_1(Path("old"))
    saved = Path("old/scores.json").read_text()
    Path("old/scores.json").write_text(saved.replace("|tok:unicode", ""))
    printed = run("experiment=compare", "runs=[old,new]", "output_dir=both")
    assert f"different definitions: {changed}" in printed
    assert "nw:2" in follow(run, printed)
    (row,) = load_table("rescored").to_dict("records")
    assert [row[name] for name in ("seeds", "bleu", "rougeL", "letter")] == pytest.approx([2, 100, 100, 1])


def test_the_arguments_of_a_metric_that_is_left_out_part_no_seeds(tmp_path):
    save(tmp_path / "new", [line(CHINESE, CHINESE)], {"bleu": target("Bleu", tokenize=None)}, seed=1)
    save(tmp_path / "old", [line(CHINESE, CHINESE)], {"bleu": target("Bleu", tokenize="13a")})
    as_format_1(tmp_path / "old")
    with pytest.warns(UserWarning, match="different definitions: bleu"):
        assert load_table(tmp_path)["seeds"].tolist() == [2]


def test_a_users_metric_has_a_definition_too(tmp_path, monkeypatch):
    for definition in (1, 2):
        monkeypatch.setattr(mine, "definition", definition, raising=False)
        save(tmp_path / str(definition), valued([1]), {"mine": {"_target_": f"{__name__}.mine"}})
    with pytest.warns(UserWarning, match="different definitions: mine"):
        assert "mine" not in load_table(tmp_path)


def test_an_older_runs_estimated_costs_are_not_set_against_counted_ones(tmp_path):
    metrics, lines = {"flops": target("Flops"), "length": target("Length")}, [line("a")]
    for name in "old", "also old":
        save(tmp_path / name, lines, metrics, seed=len(name))
    as_format_1(tmp_path / "old")
    assert "flops" in load_table(tmp_path)
    lines[0]["stats"]["compute"] = {"rows": 7, "tokens": 11, "flops": 13}
    save(tmp_path / "new", lines, metrics)
    with pytest.warns(UserWarning, match="flops. Decode those runs again to compare their costs.$"):
        assert {"flops", "length"} & set(load_table(tmp_path)) == {"length"}


def test_a_sweep_over_extractors_is_compared(tmp_path):
    for name in ("last_number", "normalised"):
        save(tmp_path / name, [line("so 7", "7")], {"match": target("Match", extract=target(name))})
    assert load_table(tmp_path).sort_values("match")["match"].tolist() == [0, 1]


def test_keys_that_an_older_run_lacks_part_no_seeds_while_they_are_at_their_defaults(tmp_path):
    for seed, model in enumerate([{}, {"trust_remote_code": False}]):
        save(tmp_path / str(seed), valued([1]), seed=seed, model={"name": "m", **model})
    assert load_table(tmp_path)["seeds"].tolist() == [2]
    save(tmp_path / "2", valued([1]), seed=2, model={"name": "m", "trust_remote_code": True})
    assert load_table(tmp_path / "1", tmp_path / "2")["model.trust_remote_code"].tolist() == [False, True]
