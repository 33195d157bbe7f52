import json
import os
import shlex
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest

from decodelab.experiments.parity.case import Case, in_three_parts
from decodelab.experiments.runs import engine_cache
from tests import faults
from tests.models import byte_tokenizer, save_text_model

SMALL = ("experiment=parity", "parity.limit=2", "generation.max_new_tokens=6", "model.chat_template=false")
HOSTILE = '<script>document.title="x"</script><img src=x onerror=alert(1)> ${x} & 你好'


@pytest.fixture(autouse=True)
def memory_is_counted_only_where_it_is_asserted(request, monkeypatch):
    if "speed" not in request.node.name:
        monkeypatch.setattr(Case, "_speed", lambda *_: None)


def cases(folder="out"):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(Path(folder, "metrics.json").read_text(), parse_constant=refuse)["cases"]


@pytest.mark.extended
def test_a_sound_engine_passes_every_default_strategy_and_setting(command):
    status, printed = command(*SMALL, "parity.draws=200")
    assert status == 0, printed
    found = cases()
    assert len(found) == len({case["strategy"] for case in found}) * 3 >= 15
    assert {case["verdict"] for case in found if case["strategy"] != "beam_legacy"} == {"equal"}
    assert all(case["distribution"]["draws"] >= 200 for case in found if "sampling" in case["strategy"])
    assert [json.loads(line) for line in Path("out/outputs.jsonl").read_text().splitlines()] == found


def test_speed_and_memory_stand_beside_each_strategy(command):
    assert command(*SMALL, "parity.only=[beam_hf,beam_legacy,plain]")[0] == 0
    beam, legacy = (case["speed"] for case in cases())
    assert min(beam[key] for key in ("seconds", "hf_seconds", "peak_bytes", "hf_peak_bytes")) > 0
    assert beam["hf_equal_to_itself"] == 2
    assert legacy["seconds"] > 0
    assert legacy["hf_seconds"] is None
    assert f"{beam['seconds']:.2f} / {beam['hf_seconds']:.2f}" in Path("out/report.html").read_text()


@pytest.mark.parametrize(
    ("plant", "only", "reason"),
    [
        (faults.wrong_length_penalty, "[beam_hf,plain]", "HF's rule gives"),
        (faults.missed_ban, "[greedy,bans]", "HF rules out our choice"),
        (faults.shifted_position, "[beam_legacy,plain]", "HF's forward pass gives"),
        (faults.second_best, "[greedy,plain]", "by a margin of"),
    ],
)
def test_a_planted_fault_fails_the_run_and_its_command_reproduces_it(command, plant, only, reason, monkeypatch):
    plant(monkeypatch)
    status, printed = command(*SMALL, f"parity.only={only}")
    (case,) = cases()
    difference = case["differences"][-1]
    assert (status, case["verdict"], difference["verdict"]) == (1, "fault", "fault")
    assert reason in difference["reason"]
    assert case["differences"][0]["command"] in printed
    assert difference["ours"]["marked"] is not None

    assert command(*shlex.split(difference["command"])[2:], "output_dir=again")[0] == 1
    ((again,),) = (case["differences"] for case in cases("again"))
    assert again | {"command": None} == difference | {"command": None}


@pytest.mark.parametrize("plant", [faults.hot_sampler, faults.narrow_nucleus])
def test_a_sampler_that_draws_only_possible_tokens_in_the_wrong_shares_is_a_fault(command, plant, monkeypatch):
    plant(monkeypatch)
    status, printed = command(*SMALL, "decoding=sampling", "decoding.n=16", "parity.only=plain")
    assert status == 1
    assert "do not follow HF's distribution" in printed
    assert cases()[0]["differences"] == []


def test_a_sampler_without_choices_is_not_called_equal_in_distribution(command):
    keys = ("decoding=sampling", "decoding.top_k=1", "decoding.n=8", "parity.only=plain", "parity.draws=200")
    assert command(*SMALL, *keys, "generation.max_new_tokens=50", "generation.ignore_eos=true")[0] == 0
    assert (cases()[0]["verdict"], cases()[0]["distribution"]) == ("rescored", None)


def test_every_model_of_a_list_is_checked_and_named_in_its_commands(command, model_folder, monkeypatch):
    other = save_text_model(Path("my model, $(two)"))
    monkeypatch.setattr("decodelab.experiments.parity.plan._ONE_MODEL", set())  # the fixture names a model
    assert command(*SMALL, f"parity.models=[{model_folder},'{other}']", "parity.only=[greedy,plain]")[0] == 0
    assert [case["model"] for case in cases()] == [str(model_folder), str(other)]
    assert command(*shlex.split(cases()[1]["command"])[2:], "output_dir=again")[0] == 0
    assert [case["model"] for case in cases("again")] == [str(other)]


def test_what_could_not_be_checked_is_never_passed(command):
    Path("p.txt").write_text("x" * 2000 + "\nHello\n")
    assert command(*SMALL, "data.path=p.txt", "parity.only=[greedy,bans]")[0] == 0
    (case,) = cases()
    assert (case["checked"], [one["id"] for one in case["skipped"]]) == (1, ["0"])

    for folder, more in ("long", "parity.prompts=0"), ("id", "generation.suppress_tokens=[9999]"):
        status, printed = command(*SMALL, "data.path=p.txt", "parity.only=[greedy,plain]", more, f"output_dir={folder}")
        assert (status, cases(folder)[0]["verdict"]) == (1, "not_checked")
        assert cases(folder)[0]["reason"] in printed


def test_a_killed_report_keeps_what_passed_and_a_finished_one_is_checked_anew(command, monkeypatch):
    ran, run = [], Case.run

    def dying_in_the_second(self, with_speed):
        ran.append(self)
        if len(ran) == 2:
            raise KeyboardInterrupt
        return run(self, with_speed)

    monkeypatch.setattr(Case, "run", dying_in_the_second)
    arguments = (*SMALL, "parity.only=[greedy,plain,bans]")
    assert [command(*arguments)[0] for _ in range(2)] == [130, 0]
    assert (len(ran), [case["setting"] for case in cases()]) == (3, ["plain", "bans"])
    faults.missed_ban(monkeypatch)
    engine_cache.unload()  # its graphs do not have the fault
    assert (command(*arguments)[0], len(ran)) == (1, 5)


def test_columns_of_options_are_left_out_only_on_request(command):
    Path("p.csv").write_text("prompt,max_new_tokens\nHello,2\n")
    status, printed = command(*SMALL, "data.path=p.csv")
    assert (status, "data.options=[]" in printed) == (2, True)
    assert command(*SMALL, "data.path=p.csv", "data.options=[]", "parity.only=[greedy,plain]")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["parity.only=beam"], "beam_hf"),
        (["parity.prompts=[7]"], "parity.prompts"),
        (["parity.limit=0"], "parity.limit"),
        (["parity.draws=10"], "parity.draws"),
        (["parity.models=[a]"], "give one of them"),
        (["parity.strategies=greedy"], "parity.only"),
        (["decoding=sampling", "decoding.seed=1"], "seed of its own"),
        (["+parity.settings.mine.top_k=3"], "with the setting mine"),
        (["generation.defaults=model"], "generation.defaults"),
        (["model.name=./nowhere/at/all"], "no such folder"),
    ],
)
def test_a_wrong_key_is_refused_before_any_work(command, arguments, message):
    status, printed = command(*SMALL, *arguments)
    assert status == 2
    assert message in printed
    assert not list(Path("out").glob("*.json*"))


@pytest.mark.parametrize(
    ("marked", "parts"),
    [(0, ["", "a", "你b"]), (1, ["a", "你", "b"]), (3, ["a", "你", "b"]), (4, ["a你", "b", ""]), (5, ["a你b", "", ""])],
)
def test_the_mark_covers_the_whole_character_that_a_token_is_part_of(marked, parts):
    tokenizer = byte_tokenizer()
    assert in_three_parts(tokenizer, tokenizer.encode("a你b"), marked) == parts


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
@pytest.mark.extended
def test_a_browser_shows_both_texts_marked_and_the_users_text_as_text(command, monkeypatch, tmp_path):
    faults.second_best(monkeypatch)
    Path("p.txt").write_text(HOSTILE, encoding="utf-8")
    assert command(*SMALL, "data.path=p.txt", "parity.only=[greedy,plain]")[0] == 1
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom" + " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    arguments = [*(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    shown = subprocess.run(
        ["chromium", *arguments, (tmp_path / "out/report.html").as_uri()], capture_output=True, check=True, timeout=120
    )
    page = Page(shown.stdout.decode())
    assert HOSTILE in page.text
    assert cases()[0]["differences"][0]["command"] in page.text
    assert [tag for tag, _ in page.tags if tag in ("mark", "script", "img", "link")] == ["mark", "mark"]
    links, ids = ({attributes[key] for _, attributes in page.tags if key in attributes} for key in ("href", "id"))
    assert links == {f"#{id}" for id in ids} != set()
