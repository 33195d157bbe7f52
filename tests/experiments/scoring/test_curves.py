import itertools
import json
import math
import random
from collections import defaultdict
from pathlib import Path
from statistics import mean

import numpy as np
import pandas
import pytest

from decodelab.experiments.analysis import load_table
from decodelab.experiments.metrics.answers import Graded
from decodelab.experiments.scoring import curves


def by_brute_force(votes, scores, weights, k):
    """The answer 0 is right."""

    def share(values):
        best = [answer for answer, value in values if math.isclose(value, max(value for _, value in values))]
        return mean(answer == 0 for answer in best) if best else 0

    def vote(subset, weight):
        totals = defaultdict(float)
        for sample in (sample for sample in subset if votes[sample] is not None):
            totals[votes[sample]] += weight[sample]
        return share(list(totals.items()))

    def rules(subset):
        best = share([(votes[sample], scores[sample]) for sample in subset])
        return any(votes[sample] == 0 for sample in subset), vote(subset, [1] * len(votes)), best, vote(subset, weights)

    return [mean(column) for column in zip(*map(rules, itertools.combinations(range(len(votes)), k)), strict=True)]


@pytest.mark.parametrize("logarithms", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_each_rule_equals_brute_force_over_all_subsets(seed, logarithms):
    rng = random.Random(seed)
    votes, weights = rng.choices([0, 1, 2, None], k=7), rng.choices([0.1, 0.2, 0.3, 0.9], k=7)
    scores = np.log(weights) - 2000 if logarithms else np.array(weights)  # exp of these would be 0
    answers = Graded(votes, [vote == 0 for vote in votes])
    for k in curves.sizes(7):
        found = curves.accuracies(answers, scores, logarithms, k)
        assert found == pytest.approx(by_brute_force(votes, weights, weights, k))


def test_drawn_subsets_come_close_to_all_of_them():
    rng = random.Random(0)
    votes, weights = rng.choices([0, 1, 2], k=15), [rng.random() for _ in range(15)]
    found = curves.accuracies(Graded(votes, [vote == 0 for vote in votes]), np.array(weights), False, 8)
    assert found == pytest.approx(by_brute_force(votes, weights, weights, 8), abs=0.03)


def test_the_sizes_double_up_to_n():
    assert list(map(curves.sizes, (1, 2, 6, 8))) == [[1], [1, 2], [1, 2, 4, 6], [1, 2, 4, 8]]


def first(text):
    return ord(text[0]) % 3 if text else None


def written():
    return pandas.read_csv("out/curves.csv").set_index(["rule", "k"]).to_dict("index")


@pytest.fixture
def sampled(command):
    Path("p.jsonl").write_text("".join(json.dumps({"prompt": "x" * n, "reference": "a"}) + "\n" for n in range(12)))
    keys = "data.path=p.jsonl", "metrics=answers", f"metrics.match.extract._target_={__name__}.first", "parity.limit=0"
    keys += "generation.max_new_tokens=3", "generation.ignore_eos=true"
    assert command(*keys, "decoding=sampling", "decoding.n=6", output_dir="samples")[0] == 0
    return keys


def test_the_command_draws_a_run_beside_a_sweep_of_other_strategies(command, sampled):
    strategies = "decoding=sampling,beam_hf,power_sampling", "decoding.n=1,2", "decoding.num_beams=3"
    strategies += ("decoding.moves=1,2",)
    assert command("-m", *sampled, *strategies, output_dir="sweep")[0] == 0
    status, printed = command("experiment=curves", "runs=samples", "curves.others=sweep", model=False)
    assert status == 0, printed
    rows = written()
    assert {key: row["setting"] for key, row in list(rows.items())[16:]} == {
        ("Sampling", 1): "width",
        ("Sampling", 2): "width",
        ("BeamHF width=3", 3): "width",
        ("PowerSampling", 1): "moves",
        ("PowerSampling", 2): "moves",
    }
    whole = load_table("samples").iloc[0]
    ours = [rows["pass@k", 6][name] for name in ("accuracy", "accuracy_low", "flops")]
    assert ours == pytest.approx([whole.pass_at_k, whole.pass_at_k_low, whole.flops])
    for k in 1, 2:
        assert rows["best-of-k", k]["tokens_forwarded"] == pytest.approx(rows["Sampling", k]["tokens_forwarded"])
        assert rows["best-of-k", k]["flops"] == pytest.approx(rows["Sampling", k]["flops"])
    assert Path("out/curves.png").stat().st_size
    assert b"/Type3" not in Path("out/curves.pdf").read_bytes()


def test_a_run_is_judged_by_the_metrics_that_the_command_names(command, sampled):
    plain = [key for key in sampled if not key.startswith("metrics")]
    assert command(*plain, "decoding=sampling", "decoding.n=6", output_dir="unjudged")[0] == 0
    assert command("experiment=curves", "runs=samples", model=False)[0] == 0
    expected = written()
    assert command("experiment=curves", "runs=unjudged", *sampled[1:3], model=False)[0] == 0
    assert written() == expected


def test_what_cannot_be_drawn_is_named(command, sampled):
    assert command(*sampled, "data.limit=3", output_dir="fewer")[0] == 0
    assert command("data.limit=1", "generation.max_new_tokens=1", "parity.limit=0", output_dir="plain")[0] == 0
    for arguments, expected, message in [
        (["runs=plain"], 2, "metrics=answers or metrics=math"),
        (["runs=fewer"], 0, "independent samples, and these come from BeamHF"),
        (["runs=samples", "curves.others=fewer"], 2, "other prompts"),
        (["runs=samples", "curves.score=extras.reward"], 2, "finite number in every output"),
        (["runs=samples", "curves.x=seconds"], 2, "curves.x"),
        (["runs=samples", "curves.score=score"], 0, "no weighted vote"),
    ]:
        status, printed = command("experiment=curves", *arguments, model=False)
        assert (status, message in printed) == (expected, True), printed
