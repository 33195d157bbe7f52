"""One sweep over strategies that have different keys."""

import pytest

from decodelab.experiments.runs.folder import read_run
from decodelab.experiments.scoring import comparison

SHORT = "generation.max_new_tokens=2", "data.limit=1"


def test_each_strategy_gets_its_own_keys_and_each_job_is_the_run_that_it_would_be_alone(command, monkeypatch):
    monkeypatch.setattr(comparison, "_pictures", lambda *_: [])
    keys = "decoding.n=2,3", "decoding.num_beams=2", "decoding.base.n=range(4,6)", "decoding.temperature=0.5"
    status, printed = command("-m", "decoding=sampling,greedy,beam_hf,majority_vote", *keys, *SHORT)
    assert status == 0, printed
    runs = [read_run(f"out/{job}").metrics for job in range(6)]
    assert [[one for one in run["overrides"] if one.startswith("decoding")] for run in runs] == [
        ["decoding=sampling", "decoding.n=2", "decoding.temperature=0.5"],
        ["decoding=sampling", "decoding.n=3", "decoding.temperature=0.5"],
        ["decoding=greedy"],
        ["decoding=beam_hf", "decoding.num_beams=2"],
        ["decoding=majority_vote", "decoding.base.n=4"],
        ["decoding=majority_vote", "decoding.base.n=5"],
    ]
    assert command("decoding=majority_vote", "decoding.base.n=5", *SHORT, output_dir="alone")[0] == 0
    assert read_run("alone").metrics["fingerprint"] == runs[5]["fingerprint"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["decoding=sampling,greedy", "decoding.n=2", "decoding.beams=2"], "has the key decoding.beams"),
        (["decoding=sampling,gready", "decoding.n=2,3"], "gready"),
    ],
)
def test_a_key_or_a_strategy_that_does_not_exist_is_named(command, arguments, message):
    status, printed = command("-m", *arguments, *SHORT)
    assert (status, message in printed) == (2, True), printed
