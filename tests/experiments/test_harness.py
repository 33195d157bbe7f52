"""Tasks of the real lm-evaluation-harness, from the command line."""

from pathlib import Path

import pytest

from decodelab.experiments.analysis import load_table, paired_test
from decodelab.experiments.runs.folder import read_run
from tests.harness_tasks import write_tasks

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


def test_without_a_strategy_the_task_decodes_as_it_says(harness):
    def answers(name, *arguments):
        assert harness("harness.tasks=sums", "harness.limit=3", *arguments, output_dir=name)[0] == 0
        return [line["resps"] for line in read_run(name).lines()]

    beam = answers("beam", "decoding=beam_hf", "decoding.num_beams=3")
    assert answers("own") != answers("asked", "+harness.gen_kwargs.num_beams=3") == beam


@pytest.mark.parametrize(
    ("arguments", "message"), [((), "needs a task"), (("harness.tasks=sums", "data.limit=3"), "no use for data.limit")]
)
def test_a_wrong_key_is_named(harness, arguments, message):
    status, printed = harness(*arguments)
    assert (status, message in printed) == (2, True)
