from pathlib import Path

import pytest

from decodelab import Candidate
from decodelab.experiments.analysis import load_table
from decodelab.experiments.config.settings import DataSettings
from decodelab.experiments.data import sums
from decodelab.experiments.data.examples import read_examples
from tests.experiments.commands import outputs

PROBLEMS = "decodelab.experiments.data.sums.problems"
CONF = Path(__file__).parents[3] / "conf"


def test_the_problems_are_distinct_and_right_and_none_is_among_the_examples():
    problems, config = sums.problems(), (CONF / "experiment" / "accuracy.yaml").read_text(encoding="utf-8")
    assert len({one["prompt"] for one in problems}) == 100
    assert problems[:5] == sums.problems(5) != sums.problems(5, seed=1)
    for one in problems:
        assert int(one["reference"]) == sum(map(int, one["prompt"].split(" + ")))
        assert f"Q: {one['prompt']}" not in config


@pytest.mark.parametrize(
    ("text", "reward"),
    [
        ("3 + 4 = 7\n", 1),
        ("3 + 4 = 7\n7 + 5 = 12", 1),
        ("1 + 1 = 2\n9 + 9 = 18", 1),
        ("3 + 4 = 8\n8 + 5 = 13", 0),
        ("3 + 4 = 7\n7 + 5 =", 0),
        ("3 + 4 = 7\n\n", 0),
        ("", 0),
    ],
)
def test_the_calculator_checks_each_equation_and_nothing_else(text, reward):
    blind = Candidate(text=text, token_ids=[], logprob=0.0, finished=False, prompt=None, record=None)
    assert sums.calculator([blind]) == [reward]


def test_a_function_can_give_the_records():
    examples = read_examples(DataSettings(None, None, 2, dataset={"_target_": PROBLEMS, "count": 3}))
    assert [{"prompt": one.prompt, "reference": one.references[0]} for one in examples] == sums.problems(2)


@pytest.mark.parametrize(
    ("dataset", "more", "message"),
    [
        ({"count": 3}, {}, "data.dataset needs a _target_"),
        ({"_target_": PROBLEMS, "count": 0}, {}, "count must be"),
        ({"_target_": PROBLEMS}, {"split": "test"}, "not for a _target_"),
        ({"_target_": "decodelab.experiments.data.sums.calculator"}, {}, "lacks an argument"),
        ({"_target_": "decodelab.Greedy"}, {}, "must return records"),
    ],
)
def test_a_wrong_function_is_named(dataset, more, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read_examples(DataSettings(None, None, None, dataset=dataset, **more))


@pytest.mark.extended
def test_the_accuracy_experiment_runs_each_of_its_methods(command):
    status, printed = command("experiment=accuracy", "data.dataset.count=1", "generation.max_new_tokens=2")
    assert status == 0, printed
    table = load_table("out")
    assert len(table) == 1 + len(list((CONF / "decoding" / "accuracy").glob("*.yaml")))
    assert not table["failed"].any()
    assert outputs("out/0/outputs.jsonl")[0]["record"] == sums.problems(1)[0]
