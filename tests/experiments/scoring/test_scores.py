import json
import math
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from decodelab.experiments.analysis import paired_test
from decodelab.experiments.config.errors import UsageError
from decodelab.experiments.metrics import Metric
from decodelab.experiments.runs.folder import read_run
from decodelab.experiments.scoring import bootstrap
from decodelab.experiments.scoring.bootstrap import Estimate
from decodelab.experiments.scoring.scorer import Scorer
from decodelab.experiments.scoring.scores import ScoredRun, facts, find_scored
from tests.scored_runs import VALUE, line, save, target, valued

SAMPLES = Path(__file__).parents[2] / "samples"


def own(name, **arguments):
    return {"mine": {"_target_": f"{__name__}.{name}", **arguments}}


def mentions(item, field, weight=1):
    return weight * (item.record[field] in item.text)


class Mentions:
    def __init__(self, field):
        self.field = field

    def __call__(self, item):
        return np.float32(mentions(item, self.field))


class Spread(Metric):
    def statistics(self, item):
        return np.array([item.record["value"], item.record["value"] ** 2])

    def value(self, totals, prompts):
        return totals[1] / prompts - (totals[0] / prompts) ** 2


class Ragged(Metric):
    def statistics(self, item):
        return [1] * (1 + int(item.id))


def test_a_users_function_class_or_corpus_metric_sees_the_whole_record(tmp_path):
    lines = [line("in Paris", id=0, city="Paris"), line("in Rome", id=1, city="Oslo")]
    assert save(tmp_path, lines, own("mentions", field="city", weight=3))["mine"]["value"] == 1.5
    assert save(tmp_path, lines, own("Mentions", field="city"))["mine"]["value"] == 0.5
    assert [json.loads(text) for text in (tmp_path / "scores.jsonl").open()] == [
        {"id": "0", "mine": 1},
        {"id": "1", "mine": 0},
    ]
    spread = save(tmp_path, valued(range(40)), own("Spread"))["mine"]
    assert spread["value"] == pytest.approx(np.var(range(40)))
    assert spread["low"] < spread["value"] < spread["high"]


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("bleu", "metrics is a group of keys"),
        ({"mine": {"k": 1}}, r"needs a _target_, as in \+metrics.mine._target_="),
        ({"mine": {"_target_": "absent.metric"}}, "No module named 'absent'"),
        ({"mine": {"_target_": "builtins.dict"}}, "must name a function or a Metric"),
        (own("mentions"), "missing a required argument: 'field'"),
        (own("mentions", field="a", wieght=2), "unexpected keyword argument 'wieght'"),
        ({"width": target("Length")}, "choose another name"),
        ({"bleu_low": target("Length")}, "choose another name"),
        ({"=1+1": target("Length")}, "choose another name"),
        ({"b": target("Bleu", tokenize="14a")}, "unknown tokenize '14a'"),
        ({"b": target("Bleu", lowercase="no")}, "lowercase must be True or False"),
        ({"c": target("ChrF", word_order=-1)}, "word_order must be an integer of at least 0"),
        ({"r": target("Rouge", variant="rougel")}, "did you mean rougeL"),
        ({"p": target("PassAtK", k=0)}, r"metrics.p \(.*\): k must be an integer of at least 1"),
        ({"m": target("Match", extract="last_number")}, "extract must name a function by its _target_"),
        ({"m": target("Match", extract=target("pattern", regex="("))}, "unterminated subpattern"),
    ],
)
def test_a_wrong_metric_is_refused_before_any_work(section, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Scorer(section)


def test_missing_references_are_noticed_before_any_work():
    Scorer({"length": target("Length"), "bleu": None}).check([[]])
    with pytest.raises(ValueError, match=r"no references for bleu; name them with data\.references"):
        Scorer({"length": target("Length"), "bleu": target("Bleu")}).check([[]])


@pytest.mark.parametrize(
    ("second", "section", "message"),
    [
        (math.nan, VALUE, "on prompt 1.*finite numbers"),
        ("3", VALUE, "on prompt 1.*finite numbers"),
        ([1, 2], VALUE, "on prompt 1.*one number or None"),
        (1, own("Ragged"), "on prompt 1.*gave 2 numbers"),
        (1, own("mentions", field="absent"), "on prompt 0: KeyError"),
    ],
)
def test_a_metric_that_fails_is_named_with_the_prompt_and_the_earlier_scores_stay(tmp_path, second, section, message):
    save(tmp_path, valued([1, 2]))
    before = [(tmp_path / name).read_text() for name in ("scores.json", "scores.jsonl")]
    with pytest.raises(UsageError, match=f"metrics.mine failed {message}"):
        Scorer(section).save(tmp_path, read_run(tmp_path).metrics, valued([1, second]))
    assert [(tmp_path / name).read_text() for name in ("scores.json", "scores.jsonl")] == before


def test_scores_that_a_folder_has_set_aside_never_stand_for_its_run(tmp_path):
    save(tmp_path, valued([1]))
    with pytest.raises(UsageError):
        save(tmp_path, valued([math.nan]))
    with pytest.raises(ValueError, match="holds no scores"):
        find_scored([tmp_path])


def test_the_interval_of_a_mean_is_the_textbooks_over_the_prompts_that_have_a_value(tmp_path):
    values = np.random.default_rng(0).normal(5, 2, 400)
    scores = save(tmp_path, valued([one for value in values for one in (None, value)]))
    assert (scores["mine"]["value"], scores["mine"]["prompts"]) == (pytest.approx(values.mean()), 400)
    assert [scores["mine"][end] - values.mean() for end in ("low", "high")] == pytest.approx([-0.196, 0.196], rel=0.12)


def test_a_handful_of_prompts_has_no_interval_and_no_p(tmp_path):
    assert facts(save(tmp_path / "a", valued([1, 2, 3]))) == {"mine": "2"}
    save(tmp_path / "b", valued([2, 3, 4]))
    row = paired_test(tmp_path / "a", tmp_path / "b").loc["mine"]
    assert row["difference"] == 1
    assert row[["low", "high", "p"]].isna().all()
    assert facts(save(tmp_path / "c", valued([None]))) == {"mine": "applies to no prompt"}


def test_intervals_cover_and_p_rejects_as_often_as_they_promise():
    draws = np.concatenate(list(bootstrap.resamples(200)))
    samples = np.random.default_rng(0).normal(size=(1000, 200))
    estimates = [Estimate(sample.mean(), draws @ sample / 200) for sample in samples]
    assert 0.93 < np.mean([low < 0 < high for low, high in (one.interval for one in estimates)]) < 0.97
    assert 0.03 < np.mean([one.p_value < 0.05 for one in estimates]) < 0.07


@pytest.mark.parametrize("version", [1, 2])
def test_scores_of_every_format_still_pair_with_new_ones(tmp_path, version):
    save(tmp_path, valued(n * n % 17 for n in range(30)))
    sample = SAMPLES / f"scores_format_{version}"
    assert ScoredRun.read(sample).format_version == version
    assert paired_test(sample, tmp_path).loc["mine"].tolist() == pytest.approx([0, 0, 0, 1])


def test_scoring_keeps_no_text(tmp_path):
    lines = (line("x" * 100_000 + str(id), id=id) for id in range(200))
    tracemalloc.start()
    Scorer({"length": target("Length")}).save(tmp_path, {"config": {}}, lines)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000  # a tenth of the texts
