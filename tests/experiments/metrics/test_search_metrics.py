import json
from pathlib import Path

import pytest
import sacrebleu

from decodelab.experiments.config.errors import UsageError
from decodelab.experiments.runs.folder import read_run
from tests.experiments.commands import outputs
from tests.scored_runs import line, save, target

CONFIG = {"model": {"name": "m"}, "generation": {"max_new_tokens": 8}, "data": {"template": None, "messages": None}}
VERDICTS = "proved_best", "beaten", "undecided"


def scored(id, logprob, tokens=(1,), **extras):
    made = line("text", id=id)
    made["outputs"][0] |= {"token_ids": list(tokens), "logprob": logprob, "score": logprob, "extras": extras}
    return made


def judge(folder, lines, exact, **config):
    metrics = {verdict: target("SearchErrors", exact=str(exact), verdict=verdict) for verdict in VERDICTS}
    save(folder, lines, metrics, **CONFIG | config)
    return [[name for name in VERDICTS if one[name]] for one in outputs(folder / "scores.jsonl")]


def test_an_output_is_judged_by_the_exact_searchs_best_and_its_bound(tmp_path):
    cases = [  # the exact search's best and bound, and the output's log-probability and tokens
        (-2, -2, -2.00001, [2], "proved_best"),
        (-2, -2, -2.01, [1], "proved_best"),
        (-2, -2, -2.01, [2], "beaten"),
        (-2, -1, -3, [2], "beaten"),
        (-2, -1, -2, [1], "undecided"),
        (-2, -1, -1.5, [2], "undecided"),
    ]
    save(tmp_path / "exact", [scored(i, case[0], bound=case[1]) for i, case in enumerate(cases)], {}, **CONFIG)
    lines = [scored(i, *case[2:4]) for i, case in enumerate(cases)] + [scored(len(cases), -1)]
    assert judge(tmp_path / "beam", lines, tmp_path / "exact") == [[case[4]] for case in cases] + [[]]


@pytest.mark.parametrize(
    ("exact", "config", "cause"),
    [
        (scored(0, -1), {}, "not one of decoding=best_first"),
        (scored(0, -1, bound=-1) | {"prompt": "other"}, {}, "another prompt"),
        (scored(0, -1, bound=-1), {"generation": {"max_new_tokens": 9}}, "another generation.max_new_tokens"),
        (scored(0, -1, bound=-1), {"generation": {"repetition_penalty": 2}}, "may not be log-probabilities"),
    ],
)
def test_an_exact_search_of_another_problem_is_refused(tmp_path, exact, config, cause):
    save(tmp_path / "exact", [exact], {}, **CONFIG | config)
    with pytest.raises((ValueError, UsageError), match=cause):
        judge(tmp_path / "beam", [scored(0, -1)], tmp_path / "exact")


def test_an_exact_search_that_the_last_release_stored_judges_todays_runs(tmp_path):
    def config_of(sample):
        config = read_run(Path(__file__).parents[2] / "samples" / sample).metrics["config"]
        return {section: config[section] for section in CONFIG}

    old, new = config_of("runs_of_0.1.0/finished"), config_of("run_format_3")
    save(tmp_path / "exact", [scored(0, -1, bound=-1)], {}, **old)
    assert judge(tmp_path / "same", [scored(0, -1)], tmp_path / "exact", **new) == [["proved_best"]]
    new["generation"]["truncate_prompt"] = "left"
    with pytest.raises(UsageError, match=r"another generation\.truncate_prompt"):
        judge(tmp_path / "other", [scored(0, -1)], tmp_path / "exact", **new)


def test_coverage_counts_whole_words_by_their_stems(tmp_path):
    cases = [
        ("Kids are dancing.", ["kid", "dance", "room"], 2 / 3),
        ("A catalogue of New York", ["cat", "new york", "York of"], 1 / 3),
        ("Große Straße, C", ["große", "дом", "C++", "straße"], 1 / 2),
        ("Anything", [], None),
    ]
    lines = [line(text, id=id, words=words) for id, (text, words, _) in enumerate(cases)]
    save(tmp_path, lines, {"m": target("Coverage", field="words")})
    assert [one["m"] for one in outputs(tmp_path / "scores.jsonl")] == pytest.approx([case[2] for case in cases])


def test_n_best_chrf_is_the_mean_or_the_best_of_sacrebleus_sentence_scores(tmp_path):
    texts, reference = ["der Hund", "die Katze läuft"], "der Hund läuft"
    each = [sacrebleu.sentence_chrf(text, [reference]).score for text in texts]
    lines = [line(texts, reference), line([], reference, id=1)]  # a failed prompt scores 0
    scores = save(tmp_path, lines, {of: target("NBestChrF", of=of) for of in ("mean", "best")})
    assert (scores["mean"]["value"], scores["best"]["value"]) == pytest.approx((sum(each) / 4, max(each) / 2))


def test_the_searches_run_from_their_configs_and_are_judged_by_the_exact_one(command):
    Path("data.jsonl").write_text(json.dumps({"prompt": "Hi", "words": ["a"]}))
    usual = "data.path=data.jsonl", "generation.max_new_tokens=2", "parity.limit=0"
    assert command("decoding=best_first", *usual, output_dir="exact")[0] == 0
    judged = "metrics=[search_errors,coverage]", "metrics.proved_best.exact=exact", "metrics.coverage.field=words"
    own = ["decoding=constrained_beam", "decoding.constraints=null", "decoding.field=words"]
    for folder, keys in enumerate([["decoding=diverse_beam"], ["decoding=stochastic_beam"], own]):
        status, printed = command(*keys, *usual, *judged, output_dir=f"out{folder}")
        assert status == 0, printed
        (scores,) = outputs(f"out{folder}/scores.jsonl")
        assert scores["proved_best"] + scores["beaten"] == 1
    assert (scores["coverage"], scores["beaten"]) == (1, 1)
