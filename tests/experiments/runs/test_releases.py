"""A good line outlives every change of release, and a folder says what made each."""

import json
import shutil
from pathlib import Path

import pytest
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf

import decodelab
from decodelab.experiments.parity.verdicts import Parity
from decodelab.experiments.runs import attempts, engine_cache, environment, fingerprint
from decodelab.experiments.runs.folder import read_run
from decodelab.experiments.scoring import comparison
from tests import faults
from tests.experiments.commands import files_in, kill_after, outputs

RUN = "generation.max_new_tokens=4", "data.limit=4"
HALVES = "-m", "shard.count=2", "shard.index=range(2)"
PARITY = "experiment=parity", *RUN, "parity.only=[greedy]"
ACROSS = "resume.across_releases=true"


def made(folder="out", package="decodelab"):
    return [(one["versions"].get(package), one["prompts"]) for one in read_run(folder).metrics["attempts"]]


def lines_of(path):
    return set(Path(path).read_bytes().splitlines())


@pytest.fixture
def no_comparison(monkeypatch):
    monkeypatch.setattr(comparison, "report", lambda folder, jobs: [])


@pytest.fixture
def upgrade(monkeypatch):
    def install(package):
        versions = environment.versions() | {package: "99.0"}
        monkeypatch.setattr(environment, "versions", lambda: versions)

    return install


@pytest.fixture
def released(command, model_folder, monkeypatch):
    """Puts a folder that release 0.1.0 wrote at `out`, and returns the keys that name its model.

    The hash of a tiny model's files depends on the libraries that saved them, so it is the one of that day.
    """
    shutil.copytree(model_folder, "tiny")
    monkeypatch.setattr(
        fingerprint, "checkpoint", lambda *_: "d5ced66cc45fb36caf31d59e26fcbb4aab2764b3e3a81d7a464de73a4a75b542"
    )

    def put(name):
        shutil.copytree(Path(__file__).parents[2] / "samples" / "runs_of_0.1.0" / name, "out")
        return "model.name=tiny", "model.device=cpu"

    return put


@pytest.mark.parametrize("more", [[], [ACROSS], ["parity.limit=all", "metrics=timed"]])
def test_the_last_releases_finished_run_is_recognised_and_left_as_it_is(command, released, decoded, more):
    model = released("finished")
    before = files_in("out")
    status, printed = command(*model, *RUN, *more)
    assert (status, files_in("out"), decoded) == (0, before, [])
    assert "as decodelab 0.1.0 with transformers 5.27.1 finished it, and is left as it is" in printed
    assert "4 of 4 equal to HF" in printed
    assert "it differs in: seed" in command(*model, *RUN, "seed=1")[1]


@pytest.mark.parametrize(("sample", "keys", "rest"), [("unfinished", RUN, "2-3"), ("parity_unfinished", PARITY, "2")])
def test_the_last_releases_unfinished_run_is_finished_only_on_request(command, released, sample, keys, rest):
    run = *released(sample), *keys
    if sample == "parity_unfinished":  # whose identity holds the device as it was typed
        run = tuple(key for key in run if key != "model.device=cpu")
    before, old = files_in("out"), lines_of("out/outputs.jsonl.partial")
    status, printed = command(*run)
    assert (status, files_in("out"), ACROSS in printed) == (2, before, True)
    assert command(*run, ACROSS)[0] == 0
    assert old < lines_of("out/outputs.jsonl")
    assert made() == [("0.1.0", "0-1"), (decodelab.__version__, rest)]


@pytest.mark.usefixtures("no_comparison")
def test_the_last_releases_shard_is_joined_by_todays_only_on_request(command, released, decoded):
    run = *released("shards"), *RUN
    before = files_in("out/0")
    for keys in HALVES, ("shard.count=2", "shard.index=1", "output_dir=out/1"):
        status, printed = command(*run, *keys)
        assert (status, ACROSS in printed, decoded) == (2, True, [])
    assert command(*run, *HALVES, ACROSS)[0] == 0
    assert files_in("out/0") == before
    assert lines_of("out/0/outputs.jsonl") < lines_of("out/merged/0/outputs.jsonl")
    assert made("out/merged/0") == [("0.1.0", "0,2"), (decodelab.__version__, "1,3")]


@pytest.mark.usefixtures("no_comparison")
def test_shards_that_two_releases_decoded_apart_are_merged_only_on_request(command, upgrade):
    command(*RUN, "shard.count=2", "shard.index=0", "output_dir=out/0")
    upgrade("transformers")
    command(*RUN, "shard.count=2", "shard.index=1", "output_dir=elsewhere/1")
    Path("elsewhere/1").rename("out/1")
    status, printed = command(*HALVES, *RUN)
    assert (status, f"{ACROSS} merges them" in printed, files_in("out/merged")) == (2, True, {})
    assert command(*HALVES, *RUN, ACROSS)[0] == 0


def test_a_sweep_is_left_whole_and_extended_only_on_request(command, upgrade):
    command("-m", "seed=0", *RUN)
    before = files_in("out")
    upgrade("decodelab")
    assert (command("-m", "seed=0", *RUN, "engine.block_size=8")[0], files_in("out")) == (0, before)
    status, printed = command("-m", "seed=0,1,2", *RUN)
    assert (status, printed.count(ACROSS), files_in("out")) == (2, 2, before)
    assert command("-m", "seed=0,1", *RUN, ACROSS)[0] == 0
    assert (made("out/0"), made("out/1")) == ([(decodelab.__version__, "0-3")], [("99.0", "0-3")])


@pytest.mark.parametrize("package", ["decodelab", "transformers"])
def test_a_finished_run_is_left_and_its_failed_prompts_are_tried_only_on_request(command, upgrade, package):
    Path("in.txt").write_text("a\n" + "b" * 90 + "\nc")
    run, old = (*RUN, "data.path=in.txt"), environment.versions()[package]
    command(*run, "engine.cache_tokens=64")
    before = files_in("out")
    upgrade(package)
    assert (command(*run)[0], files_in("out")) == (0, before)
    assert command(*run, ACROSS)[0] == 0
    assert len(set(before["outputs.jsonl"].splitlines()) & lines_of("out/outputs.jsonl")) == 2
    assert made(package=package) == [(old, "0,2"), ("99.0", "1")]


def test_another_librarys_release_resumes_and_each_killed_attempt_keeps_its_prompts(command, upgrade, monkeypatch):
    run, old = (*RUN, "decoding=greedy", "parity.limit=0"), environment.versions()["torch"]
    for lines in 1, 2:
        with monkeypatch.context() as patch:
            kill_after(patch, lines)
            assert command(*run)[0] == 130
        upgrade("torch")
    order = [line["id"] for line in outputs("out/outputs.jsonl.partial")]
    command(*run)
    command(*run)
    ids = [order[:1], order[1:], set("0123") - set(order)]
    assert made(package="torch") == list(zip([old, "99.0", "99.0"], map(attempts.spell_ids, ids), strict=True))


def test_an_attempt_that_is_killed_during_its_check_keeps_its_prompts(command, released, monkeypatch):
    def die(*_):
        raise KeyboardInterrupt

    run = *released("unfinished"), *RUN, ACROSS
    with monkeypatch.context() as patch:
        patch.setattr(Parity, "check", die)
        assert command(*run)[0] == 130
    assert len(outputs()) == 4
    assert command(*run)[0] == 0
    assert made() == [("0.1.0", "0-1"), (decodelab.__version__, "2-3")]


def test_another_releases_killed_run_is_taken_over_only_on_request(command, upgrade, monkeypatch):
    kill_after(monkeypatch, 2)
    command(*RUN, "parity.limit=0", output_dir=None)
    old = next(Path().glob("outputs/*/*")).rename(next(Path().glob("outputs/*")) / "00-00-00")
    before = files_in(old)
    upgrade("decodelab")
    assert (command(*RUN, "parity.limit=0", output_dir=None)[0], files_in(old)) == (0, before)
    shutil.rmtree(next(Path().glob("outputs/*/*/metrics.json")).parent)
    assert "taking over" in command(*RUN, "parity.limit=0", ACROSS, output_dir=None)[1]


@pytest.mark.parametrize("decoding", ["beam_hf", "sampling"])
def test_a_check_judges_the_saved_lines_and_never_replaces_them(command, monkeypatch, decoding):
    run = *RUN, f"decoding={decoding}"
    with monkeypatch.context() as patch:
        faults.shifted_position(patch)
        command(*run, "parity.limit=0")
    engine_cache.unload()
    before = Path("out/outputs.jsonl").read_bytes()
    status, printed = command(*run, "parity.limit=all")
    assert (status, "4 FAULTS" in printed, Path("out/outputs.jsonl").read_bytes()) == (1, True, before)


def test_good_lines_pass_their_check_when_the_engine_now_gives_others(command, monkeypatch):
    command(*RUN, "parity.limit=0")
    before = Path("out/outputs.jsonl").read_bytes()
    Path("out/outputs.jsonl").write_bytes(before.rstrip())  # as some editors save it
    faults.shifted_position(monkeypatch)
    engine_cache.unload()
    status, printed = command(*RUN)
    engine_cache.unload()
    assert (status, "4 of 4 equal" in printed, "now gives other tokens" in printed) == (0, True, True)
    assert Path("out/outputs.jsonl").read_bytes() == before


@pytest.mark.usefixtures("no_comparison")
def test_a_run_that_is_timed_again_keeps_its_lines(command):
    sweep = "-m", "seed=0,1", *RUN
    command(*sweep)
    marked = [line | {"record": {"kept": True}} for line in outputs("out/1/outputs.jsonl")]
    Path("out/1/outputs.jsonl").write_text("".join(json.dumps(line) + "\n" for line in marked))
    assert "for the time alone" in command(*sweep, "metrics=timed")[1]
    assert (outputs("out/1/outputs.jsonl"), read_run("out/1").metrics["shared_cache"]) == (marked, False)


def test_a_parity_report_made_anew_keeps_the_earlier_one_and_another_release_touches_neither(command, upgrade):
    run = *PARITY, "parity.only=[greedy,plain]"
    command(*run)
    first = files_in("out")
    assert (command(*run)[0], files_in("out/earlier/0")) == (0, first)
    before = files_in("out")
    upgrade("transformers")
    assert (command(*run, ACROSS)[0], files_in("out")) == (2, before)


RELEASED = {
    "beam_hf": "e20acef4fad1",
    "beam_hf_no_penalty": "803870ddfb56",
    "beam_legacy": "e502429a74af",
    "beam_sampling": "dc20cd1274c0",
    "best_first": "74dea917f948",
    "best_of_n": "f175fd0c85a2",
    "constrained_beam": "aaf6984ddba9",
    "contrastive_decoding": "f050b1b34c4c",
    "contrastive_search": "9845f68b1c88",
    "diverse_beam": "6a635f093fbb",
    "dola": "edee20c0119a",
    "greedy": "a0183b80b9a9",
    "guidance": "2d88d5e4f1ce",
    "guidance_sampling": "bea78291c6e8",
    "majority_vote": "c512bbbf2fe6",
    "mbr": "6abfd64dd2be",
    "sampling": "54dd667146be",
    "smc": "15f667a92465",
    "speculative": "219ebf684b89",
    "speculative_sampling": "e343be01dc11",
    "step_beam": "d1f7f75ef2c4",
    "stochastic_beam": "10c544134698",
}


def test_no_shipped_strategy_has_changed_its_identity_since_the_first_release(monkeypatch):
    """A new key needs its default in identity.py, or no earlier folder would be recognised."""
    monkeypatch.setattr(fingerprint, "checkpoint", lambda *_: "x")
    with initialize_config_module("decodelab.conf", version_base="1.3"):
        configs = {name: compose("config", [f"decoding={name}"]).decoding for name in RELEASED}
    for name, config in configs.items():
        decoding = OmegaConf.to_container(config, resolve=True)
        assert fingerprint.digest([decoding, fingerprint.plug_ins(decoding)])[:12] == RELEASED[name], name
