import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from decodelab import Engine, MajorityVote, StochasticBeam, toy_model
from decodelab.experiments.metrics import Item, Majority, Match, math_answer
from decodelab.experiments.runs.folder import read_run

pytest.importorskip("math_verify")


def item(texts, reference):
    outputs = [{"text": text} for text in texts]
    return Item(id="0", prompt="", outputs=outputs, references=[reference], record={}, stats={}, run={})


@pytest.mark.parametrize(
    ("text", "reference", "right"),
    [
        (r"So it is \boxed{\frac{1}{2}}.", "0.5", True),
        (r"The answer is $1 + x^2$.", "x^2+1", True),
        (r"\boxed{\sqrt{8}}", r"2\sqrt{2}", True),
        ("She makes 18 dollars.", "She sells 9 eggs at $2 each, so $18.\n#### 18", True),
        ("#### 18\nThen 19 more.", "18", True),
        (r"\boxed{x^2 - 1}", "x^2+1", False),
        ("No idea.", "3", False),
    ],
)
def test_an_answer_is_judged_by_its_value(text, reference, right):
    assert Match(math_answer).statistics(item([text], reference)) == right


def test_the_reference_is_the_gold_side_of_a_comparison_that_is_not_symmetric():
    inequality, interval = r"$1 < x < 2$", r"$(1, 2)$"
    pairs = (interval, inequality), (inequality, interval)
    assert [Match(math_answer).statistics(item([text], reference)) for text, reference in pairs] == [True, False]


def test_equal_values_vote_together_in_a_metric_and_in_a_strategy_on_any_thread():
    texts = ["3", "3", "1/2", "0.5", r"\boxed{\frac{2}{4}}"]
    assert Majority(extract=math_answer).statistics(item(texts, "0.5"))
    engine = Engine(*toy_model({"so": {"3": 0.5, "2/8": 0.3, "0.25": 0.2}}))
    with ThreadPoolExecutor(1) as thread:
        (result,) = thread.submit(engine.generate, ["so"], MajorityVote(math_answer, base=StochasticBeam(3))).result()
    assert {output.text: round(3 * output.score) for output in result.outputs} == {"2/8": 2, "0.25": 2, "3": 1}


def test_the_group_scores_a_run_and_its_extractor_serves_a_vote(command):
    Path("p.jsonl").write_text(json.dumps({"prompt": "x", "reference": "x^2+1"}))
    vote = "decoding=majority_vote", "decoding.extract._target_=decodelab.experiments.metrics.math_answer"
    status, printed = command("data.path=p.jsonl", "metrics=math", *vote, "generation.max_new_tokens=3")
    assert status == 0, printed
    metrics = read_run("out").metrics
    assert metrics["config"]["metrics"]["pass_at_k"]["extract"]["_target_"].endswith("math_answer")
    assert metrics["scores"]["match"]["prompts"] == 1
