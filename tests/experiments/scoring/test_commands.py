"""Metrics through the command line, and the experiments that read saved runs."""

import json
import shutil
from pathlib import Path

import pytest
import sacrebleu

from decodelab import Engine
from decodelab.experiments.analysis import load_outputs, load_runs, load_table
from decodelab.experiments.runs.folder import read_run
from tests.experiments.commands import exit_status, files_in
from tests.scored_runs import line, save

FORMAT_1 = Path(__file__).parents[2] / "samples" / "run_format_1"
QUICK = ["generation.max_new_tokens=6", "parity.limit=0"]
SOURCES, TARGETS = [f"source {n}" for n in range(12)], [f"the quick brown fox {n} jumps" for n in range(12)]
DATA = ["data.path=source.txt", "data.references=target.txt"]


@pytest.fixture
def offline(command, monkeypatch, capsys):
    """The command line with no model to be had."""
    Path("source.txt").write_text("\n".join(SOURCES))
    Path("target.txt").write_text("\n".join(TARGETS))

    def run(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(Engine, "__init__", None)
            return exit_status(*arguments), "".join(capsys.readouterr())

    return run


def chrf(folder):
    return sacrebleu.corpus_chrf(load_outputs(folder)["text"].tolist(), [TARGETS]).score


def test_a_multirun_over_seeds_and_a_users_metric_ends_with_one_table(command, offline):
    Path("letters_metric.py").write_text("def letters(item, weight):\n    return weight * len(item.text)\n")
    mine = ["+metrics.letters._target_=letters_metric.letters", "+metrics.letters.weight=1,3"]
    status, printed = command("-m", "decoding=sampling", "seed=0,1", "metrics=translation", *mine, *DATA, *QUICK)
    assert status == 0
    table, runs = load_table("out"), load_runs("out")
    assert table[["metrics.letters.weight", "seeds"]].to_numpy().tolist() == [[1, 2], [3, 2]]
    assert table["letters"][1] == pytest.approx(3 * table["letters"][0])
    assert runs["chrf"].tolist() == pytest.approx([chrf(folder) for folder in runs["folder"]])
    assert table["chrf_sd"][0] > 0
    assert read_run("out/0").metrics["scores"]["chrf"]["value"] == runs["chrf"][0]
    assert Path("out/quality_by_width.png").exists()
    assert f"tok:13a|smooth:exp|version:{sacrebleu.__version__}" in printed


def test_the_shipped_groups_of_metrics_that_need_no_argument_run_together(command, offline):
    shipped = {path.stem for path in (Path(__file__).parents[3] / "conf" / "metrics").glob("*.yaml")}
    groups = sorted(shipped - {"coverage", "search_errors"})
    assert command(f"metrics=[{','.join(groups)}]", "decoding=sampling", "decoding.n=2", *DATA, *QUICK)[0] == 0
    scores = read_run("out").metrics["scores"]
    assert {"bleu", "rougeL", "pass_at_k", "self_bleu", "seconds"} < set(scores)
    assert {name for name, score in scores.items() if score["value"] is None} == {"acceptance", "tokens_per_pass"}
    engine = read_run("out").metrics["engine"]
    distinct = engine["rows"] - 12  # the engine scores a prompt's last token for both its samples
    assert 12 * scores["rows"]["value"] == pytest.approx(distinct)
    assert 12 * scores["tokens_forwarded"]["value"] == pytest.approx(distinct + engine["prefill_tokens"])


def test_a_run_is_scored_again_with_references_that_it_lacked_and_stays_as_it_was(command, offline):
    assert command("decoding=greedy", "data.path=source.txt", *QUICK)[0] == 0
    before, again = files_in("out"), ["experiment=score", "runs=out", "metrics=translation", "output_dir=again"]
    status, printed = offline(*again)
    assert status == 2
    assert "no references for bleu, chrf" in printed
    status, printed = offline(*again, "data.path=target.txt", "data.references=source.txt")
    assert status == 2
    assert "prompt 0 of out is not that of the data" in printed
    assert offline(*again, *DATA)[0] == 0
    assert load_table("again")["chrf"][0] == pytest.approx(chrf("again"))
    assert files_in("out") == before


def test_a_run_of_format_1_is_opened_and_scored(offline):
    shutil.copytree(FORMAT_1, "old")
    assert load_outputs("old")["text"][0] == "The capital of Australia is Canberra."
    assert offline("experiment=score", "runs=old", "metrics=diversity", "output_dir=new")[0] == 0
    (row,) = load_table("new").to_dict("records")
    assert (row["width"], row["length"], row["cut_off"]) == (4, 8, 0.5)
    assert row["logprob"] == pytest.approx((-1.372650 - 3.498310) / 2)


def test_scoring_again_can_sweep_a_metrics_argument_over_a_sweep(offline):
    for seed in (0, 1):
        save(Path(f"old/{seed}"), [line(["1", "7", "2", "7" * seed], "7")], {}, seed)
    sweep = ["metrics=answers", "metrics.pass_at_k.k=1,4", "output_dir=new"]
    assert offline("-m", "experiment=score", "runs=old", *sweep)[0] == 0
    assert load_table("new")[["seeds", "pass_at_k"]].to_numpy().tolist() == [[2, (1 / 4 + 2 / 4) / 2], [2, 1]]
    assert Path("new/table.csv").exists()


def test_two_runs_are_compared_by_a_paired_test(offline):
    for name, extra in [("a", 0), ("b", 2)]:
        lines = [line("text", id=id, value=id + extra) for id in range(20)]
        save(Path(name), lines, model={"name": name})
    status, printed = offline("experiment=compare", "runs=[a,b]", "output_dir=both")
    assert status == 0
    assert printed.count("Greedy name=b, less Greedy name=a") == 1
    assert ["mine", "2", "p<0.001"] in [text.split() for text in printed.splitlines()]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("experiment=score", "needs a run's or a sweep's folder"),
        ("experiment=score runs=absent", "absent is not a run's folder"),
        ("experiment=compare runs=[a,absent]", "absent is not a folder"),
        ("experiment=score runs=a decoding=greedy", "has no use for decoding"),
        ("experiment=compare runs=a metrics=translation", "has no use for metrics"),
        ("experiment=score runs=a output_dir=a", "a holds a run"),
        ("experiment=score runs=a output_dir=b", "b holds a run"),
        ("experiment=score runs=b output_dir=scored", "holds the scores of a different run"),
        ("experiment=humaneval runs=a", "has no task_id"),
        ("experiment=humaneval runs=[a,b]", "samples would be mixed"),
    ],
)
def test_a_wrong_command_is_refused_and_changes_nothing(offline, arguments, message):
    for seed, name in enumerate("ab"):
        save(Path(name), [line("text", value=1)], seed=seed)
    Path("scored").mkdir()
    shutil.copy("a/scores.json", "scored")
    before = [files_in(name) for name in ("a", "b", "scored")]
    status, printed = offline(*arguments.split())
    assert status == 2
    assert message in printed
    assert [files_in(name) for name in ("a", "b", "scored")] == before


@pytest.mark.parametrize("chat", [False, True])
def test_code_is_exported_in_humanevals_format_and_never_run(offline, chat):
    code, fenced = "open('ran', 'w')\n", "Here:\n```python\ndef f():\n    pass\n```\nDone."
    save(Path("run"), [line([code, fenced], task_id="HumanEval/7"), line([], id=1, task_id="HumanEval/9")], {})
    read_run("run").update({"chat_template": chat})
    assert offline("experiment=humaneval", "runs=run", "output_dir=run")[0] == 0
    samples = [json.loads(text) for text in Path("run/samples.jsonl").read_text().splitlines()]
    assert samples == [
        {"task_id": "HumanEval/7", "completion": code},
        {"task_id": "HumanEval/7", "completion": "def f():\n    pass\n" if chat else fenced},
        *[{"task_id": "HumanEval/9", "completion": ""}] * 2,
    ]
    assert not Path("ran").exists()
    Path("run/samples.jsonl").write_text("the user's own")
    assert offline("experiment=humaneval", "runs=run", "output_dir=run")[0] == 2
    assert Path("run/samples.jsonl").read_text() == "the user's own"
