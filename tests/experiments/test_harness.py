"""Tasks of the real lm-evaluation-harness, from the command line."""

import re
import shutil
from pathlib import Path

import pytest

from decodelab.experiments.analysis import load_table, paired_test
from decodelab.experiments.runs.folder import read_run
from decodelab.experiments.runs.tracking import JobLog
from tests.harness_tasks import write_tasks
from tests.models import save_text_model

pytest.importorskip("lm_eval")
pytestmark = pytest.mark.extended


@pytest.fixture
def harness(command):
    folder = write_tasks(Path("tasks"))
    return lambda *arguments, **more: command(
        "experiment=harness", f"harness.include_path={folder}", *arguments, **more
    )


def test_a_task_is_swept_over_strategies_into_the_usual_table(harness):
    status, printed = harness("-m", "harness.tasks=[sums,words,prose]", "decoding=greedy,beam_hf")
    assert status == 0, printed
    table = load_table("out")
    assert list(table.strategy) == ["Greedy", "BeamHF"]
    assert table.tokens_forwarded[0] < table.tokens_forwarded[1]
    right = [line["metrics"]["acc"] for line in read_run("out/0").lines() if line["task"] == "words"]
    assert table.words_acc_low[0] < table.words_acc[0] == sum(right) / 12 < table.words_acc_high[0]
    assert table.prose_bits_per_byte[0] > 0
    assert paired_test("out/0", "out/1").difference["words_acc"] == 0


def test_a_task_is_compared_with_a_run_whose_scores_have_older_definitions(harness, command):
    shutil.copytree(Path(__file__).parents[1] / "samples" / "run_format_2", "old")
    assert harness("harness.tasks=sums", "harness.limit=3", output_dir="task")[0] == 0
    assert command("experiment=score", "runs=old", model=False, output_dir="new")[0] == 0
    status, printed = command("experiment=compare", "runs=[old,new,task]", model=False)
    assert status == 0, printed
    assert "Decode those runs again to compare their costs" in printed
    assert "experiment=score 'runs=[old]'" in printed  # which takes no run of the harness


def test_without_a_strategy_the_task_decodes_as_it_says(harness):
    def answers(name, *arguments):
        assert harness("harness.tasks=sums", "harness.limit=3", *arguments, output_dir=name)[0] == 0
        return [line["resps"] for line in read_run(name).lines()]

    beam = answers("beam", "decoding=beam_hf", "decoding.num_beams=3")
    assert answers("own") != answers("asked", "+harness.gen_kwargs.num_beams=3") == beam


def test_each_kind_of_request_shows_its_progress_and_reports_it(harness, monkeypatch):
    rows = []
    monkeypatch.setattr(JobLog, "progress", lambda _, row: rows.append(row))
    status, printed = harness("harness.tasks=[sums,words]", "harness.limit=3")
    assert status == 0, printed
    for requests in 3, 11:  # the documents of one task, and the choices of the other
        assert re.search(rf"{requests}/{requests} prompts \[[\d:]+, [\d,]+ tokens/s, 00:00 left\]", printed)
        assert any(row["prompts"] == requests and row["tokens_per_second"] > 0 for row in rows)


def test_the_chat_template_gets_its_arguments(harness, tmp_path):
    model = save_text_model(tmp_path / "moody")
    (model / "chat_template.jinja").write_text("{{ mood }}:{{ messages[-1].content }}")
    chat = "harness.apply_chat_template=true", "+harness.chat_template_args.mood=calm"
    status, printed = harness("harness.tasks=words", "harness.limit=1", f"model.name={model}", *chat, model=False)
    assert status == 0, printed
    assert [line["prompt"] for line in read_run("out").lines()] == ["calm:Word 0 is"]


def test_a_task_that_runs_code_needs_consent(harness):
    task = Path("tasks/words.yaml")
    task.write_text(task.read_text() + "unsafe_code: true\n")
    status, printed = harness("harness.tasks=words", "harness.limit=1")
    assert (status != 0, "confirm_run_unsafe_code" in printed) == (True, True)
    assert harness("harness.tasks=words", "harness.limit=1", "harness.confirm_run_unsafe_code=true")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "needs a task"),
        (("harness.tasks=sums", "data.limit=3"), "no use for data.limit"),
        (("harness.tasks=sums", "model.chat_template=true"), "set harness.apply_chat_template"),
        (("harness.tasks=sums", "+harness.chat_template_args.a=1"), "needs harness.apply_chat_template"),
    ],
)
def test_a_wrong_key_is_named(harness, arguments, message):
    status, printed = harness(*arguments)
    assert (status, message in printed) == (2, True)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("harness.gen_kwargs=fast", "+harness.gen_kwargs.KEY=VALUE"),
        ("+harness.gen_kwargs.beams=2", "beams"),
        ("+harness.gen_kwargs.max_gen_toks=many", "'many'"),
        ("+harness.gen_kwargs.max_gen_toks=0", "max_new_tokens"),
        ("+harness.gen_kwargs.repetition_penalty=-1", "repetition_penalty"),
        ("+harness.gen_kwargs.eos_token_id=99999", "eos_token_id"),
        ("+harness.gen_kwargs.until=3", "until must be a string"),
    ],
)
def test_a_wrong_generation_setting_is_a_plain_error(harness, setting, message):
    status, printed = harness("harness.tasks=sums", "harness.limit=1", setting)
    error = printed.splitlines()[-1]
    assert (status, "harness.gen_kwargs" in error, message in error) == (2, True, True), printed
