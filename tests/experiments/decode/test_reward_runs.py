"""What programs, reward models and fed embeddings leave in a run's folder and its tables."""

from pathlib import Path

import pytest
from transformers import AutoModelForSequenceClassification

from decodelab import program
from decodelab.experiments.analysis import load_outputs, load_table
from decodelab.experiments.runs.folder import read_run
from decodelab.reward import reward_model
from tests.models import byte_tokenizer, tiny_config

SHORT = ["data.limit=2", "generation.max_new_tokens=3"]
JUDGED = ["decoding.scorer._target_=decodelab.RewardModel", "+decoding.scorer.name_or_model=judge"]
EXTRAS = {"answer": "<b>7", "missing": None, "steps": [1, "two", None]}


@pytest.fixture
def loads(command, monkeypatch):
    """Saves a reward model as `judge`, and lists each time that one is loaded."""
    AutoModelForSequenceClassification.from_config(tiny_config(vocab_size=257)).save_pretrained("judge")
    byte_tokenizer().save_pretrained("judge")
    names, load = [], reward_model.load_classifier
    monkeypatch.setattr(reward_model, "load_classifier", lambda name: names.append(name) or load(name))
    return names


@pytest.mark.parametrize(
    "search", [["decoding=best_of_n", "decoding.base.n=2"], ["decoding=step_beam", "decoding.num_beams=1"]]
)
def test_a_reward_model_is_named_in_a_config_and_counts_in_the_costs(command, loads, search):
    assert command(*SHORT, *search, *JUDGED, "+decoding.scorer.label=LABEL_0")[0] == 0
    assert loads == ["judge"]
    assert command(*SHORT, *search, "parity.limit=0", output_dir="plain")[0] == 0
    (judged,), (plain,) = (load_table(folder).to_dict("records") for folder in ("out", "plain"))
    assert plain["rows"] < judged["rows"] <= plain["rows"] + 4
    assert judged["flops"] > 1.5 * plain["flops"]
    assert load_outputs("out")["score"].between(0, 1, inclusive="neither").all()


@program
async def annotated(node):
    (node,) = await (await node.extend("ab")).generate()
    return node.output(**EXTRAS)


def test_given_tokens_and_any_extras_reach_the_folder_the_table_and_the_report(command):
    assert command(*SHORT, f"decoding={__name__}.annotated")[0] == 0
    (stored,) = next(read_run("out").lines())["outputs"]
    assert (stored["given"], stored["extras"]) == ([True, True, False], EXTRAS)
    row = load_outputs("out").iloc[0]
    assert (row["given"], {name: row[f"extras.{name}"] for name in EXTRAS}) == (stored["given"], EXTRAS)
    report = Path("out/report.html").read_text(encoding="utf-8")
    assert ("2 given by the program" in report, "answer: &lt;b&gt;7" in report) == (True, True)


def test_saved_outputs_that_were_fed_embeddings_say_so_and_pass_a_later_check(command):
    run = *SHORT, "decoding=soft_thinking"
    assert command(*run, "parity.limit=0")[0] == 0
    assert load_outputs("out")["fed_embeddings"].all()
    assert command(*run, "parity.limit=all")[0] == 0
    parity = read_run("out").metrics["parity"]
    assert (parity["checked"], parity["fault"]) == (2, 0)


def test_an_older_folders_outputs_have_nothing_given_or_fed():
    row = load_outputs(Path(__file__).parents[2] / "samples" / "run_format_1").iloc[0]
    assert (row["given"], row["fed_embeddings"]) == ([False] * len(row["token_ids"]), False)
