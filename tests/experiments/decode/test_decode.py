import json
import shutil
from pathlib import Path

import pytest
from transformers import GenerationConfig

from decodelab import BeamHF, Engine
from decodelab.experiments.runs.folder import FORMAT_VERSION, read_metrics
from tests import faults
from tests.experiments.commands import outputs
from tests.models import byte_tokenizer, save_text_model, tiny

SHORT = "generation.max_new_tokens=8", "data.limit=3"


def metrics(folder="out"):
    return read_metrics(Path(folder, "metrics.json"))


def test_the_main_job_writes_its_files_and_proves_its_results(command, model_folder):
    status, printed = command("decoding=beam_hf", "decoding.num_return_sequences=2", "generation.max_new_tokens=10")
    assert status == 0
    assert "12 of 12 equal to HF generate" in printed
    assert "x batched HF" in printed
    assert "slow paths" not in printed
    assert "your code" not in printed
    written = {"metrics.json", "outputs.jsonl", "report.html", "scores.json", "scores.jsonl"}
    assert {path.name for path in Path().rglob("*")} == {"out", *written}

    lines = outputs()
    chats = [[{"role": "user", "content": line["prompt"]}] for line in lines]
    results = Engine.from_pretrained(model_folder).generate(chats, BeamHF(4, num_return_sequences=2), max_new_tokens=10)
    assert lines[0]["prompt"] == "What is the capital of Australia?"
    for line, result in zip(lines, results, strict=True):
        assert (line["id"], line["error"]) == (result.id, None)
        assert [(o["token_ids"], o["text"]) for o in line["outputs"]] == [(o.token_ids, o.text) for o in result.outputs]
    assert metrics()["config"]["decoding"]["num_return_sequences"] == 2
    assert {"torch", "transformers"} <= set(metrics()["versions"])


@pytest.mark.parametrize("plant", [faults.wrong_length_penalty, faults.shifted_position])
def test_a_planted_fault_fails_the_run(command, plant, monkeypatch):
    plant(monkeypatch)
    status, printed = command(*SHORT)
    assert status == 1
    assert "3 FAULTS" in printed
    assert metrics()["parity"]["fault"] == len(outputs()) == 3
    assert "HF gives:" in Path("out/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("decoding", ["beam_hf", "sampling"])
def test_a_request_that_fails_where_hf_does_not_is_a_fault(command, monkeypatch, decoding):
    faults.nan_late_in_long_prompts(monkeypatch)
    status, printed = command(f"decoding={decoding}", "generation.max_new_tokens=2", "data.limit=3")
    assert status == 1
    assert "; 1 FAULTS" in printed


def test_the_summary_names_slow_paths_and_the_users_share_of_the_time(command):
    status, printed = command(*SHORT, "+generation.logits_processor._target_=transformers.LogitNormalization")
    stored = metrics()
    assert (status, stored["slow_paths"]) == (0, ["logits_processor calls Python in every step"])
    assert 0 < stored["user_seconds"] < stored["seconds"]
    share = f"{stored['user_seconds'] / stored['seconds']:.0%} of the decoding time"
    for text in printed, Path("out/report.html").read_text(encoding="utf-8"):
        assert stored["slow_paths"][0] in text
        assert share in text


def test_processors_and_stop_strings_are_checked_against_hf(command):
    options = (
        "repetition_penalty=1.3",
        "no_repeat_ngram_size=2",
        "bad_words=[e,Q]",
        "stop_strings=[a,b,c,d,f,g,h,i,j,k]",
    )
    status, printed = command("data.limit=6", "generation.max_new_tokens=20", *(f"generation.{o}" for o in options))
    assert status == 0
    assert "6 of 6 equal to HF" in printed
    assert metrics()["finish_reasons"]["stop"] > 0


@pytest.mark.parametrize("decoding", [["sampling", "n=3", "top_p=0.9"], ["beam_sampling", "sampling.temperature=2"]])
def test_sampling_runs_repeat_with_their_seed_and_are_rescored(command, decoding, monkeypatch):
    arguments = f"decoding={decoding[0]}", *(f"decoding.{key}" for key in decoding[1:]), *SHORT, "generation.logprobs=2"
    arguments += ("engine.reuse=false",)  # the runs share an engine, and a reused prefix may round differently
    for folder, seed in ("a", 0), ("b", 0), ("c", 1):
        status, printed = command(*arguments, f"seed={seed}", f"output_dir={folder}")
        assert status == 0
        assert "3 of 3 have HF's log-probabilities" in printed
    assert outputs("a/outputs.jsonl") == outputs("b/outputs.jsonl") != outputs("c/outputs.jsonl")
    assert len(outputs("a/outputs.jsonl")[0]["outputs"][0]["details"][0]["top"]) == 2
    faults.shifted_position(monkeypatch)
    assert command(*arguments)[0] == 1


def test_a_line_break_can_be_a_stop_string_and_its_escape_gets_a_note(command):
    assert "not a line break" not in command(*SHORT, 'generation.stop_strings=["\n"]')[1]
    assert metrics()["config"]["generation"]["stop_strings"] == ["\n"]
    assert "not a line break" in command(*SHORT, r'generation.stop_strings=["\n"]', "output_dir=other")[1]


def test_the_shrinking_beam_is_shown_as_a_difference(command):
    status, printed = command("decoding=beam_legacy", "decoding.num_return_sequences=4", "parity.limit=all")
    assert status == 0
    assert "HF's nearest strategy" in printed
    assert metrics()["parity"]["different"] > 0
    assert metrics()["speed"] is None


def test_a_sweep_has_a_folder_for_each_job_and_no_reference(command):
    assert command("-m", "decoding=greedy,beam_legacy", *SHORT)[0] == 0
    assert [(metrics(f"out/{job}")["strategy"][:6], metrics(f"out/{job}")["parity"]) for job in (0, 1)] == [
        ("Greedy", None),
        ("BeamLe", None),
    ]


def test_a_strategy_in_the_current_folder_runs(command):
    shutil.copy(Path(__file__).parents[2] / "strategies.py", "my_strategies.py")
    arguments = "decoding=greedy", "decoding._target_=my_strategies.ShrinkingBeam", "+decoding.num_beams=2"
    assert command(*arguments, *SHORT)[0] == 0
    assert metrics()["strategy"] == "ShrinkingBeam(num_beams=2)"


def test_bad_prompts_fail_alone_and_text_stays_text(command):
    prompts = ["<script>alert(1)</script> {{ 7 * 7 }} ${x} \x1b[2J", "", "long " * 300, "\ud800", "fine"]
    Path("in.jsonl").write_text("".join(json.dumps({"text": prompt}) + "\n" for prompt in prompts))
    status, printed = command("data.path=in.jsonl", "generation.max_new_tokens=4")
    assert status == 0
    assert [line["prompt"] for line in outputs()] == prompts
    assert [bool(line["error"]) for line in outputs()] == [False, True, True, True, False]
    assert "prompt 1 failed: the prompt is empty" in printed
    assert "\x1b[2J" not in printed
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;alert(1)&lt;/script&gt; {{ 7 * 7 }} ${x}" in page
    assert "<script" not in page


def test_a_run_in_which_every_prompt_fails_is_a_failure(command):
    status, printed = command("engine.cache_tokens=16")
    assert status == 1
    assert "the whole pool holds 16" in printed


def test_a_model_without_a_chat_template_gets_the_raw_text(command):
    save_text_model("plain", chat=False)
    assert command("model.name=plain", *SHORT)[0] == 0
    assert not metrics()["chat_template"]
    assert metrics()["engine"]["prefill_tokens"] == sum(len(line["prompt"]) - 1 for line in outputs())


def test_shipped_settings_are_listed_and_applied_only_on_request(command, model_folder):
    shutil.copytree(model_folder, "shipping")
    GenerationConfig(num_beams=3, length_penalty=2.0, max_new_tokens=5).save_pretrained("shipping")
    run = "model.name=shipping", "data.limit=1", "parity.limit=0"
    assert "num_beams=3" in command(*run)[1]
    assert metrics()["model_settings_not_applied"] == {"num_beams": 3, "length_penalty": 2.0, "max_new_tokens": 5}

    command(*run, "generation.defaults=model", "decoding.length_penalty=0.5", "output_dir=applied")
    assert metrics("applied")["strategy"] == repr(BeamHF(3, 0.5))
    assert metrics("applied")["model_settings_not_applied"] == {"length_penalty": 2.0}

    GenerationConfig(guidance_scale=1.2).save_pretrained("shipping")
    status, printed = command(*run, "generation.defaults=model", "output_dir=refused")
    assert status == 2
    assert "cannot apply the model's guidance_scale=1.2" in printed


@pytest.mark.filterwarnings("ignore:Unfeasible length")
def test_an_encoder_decoders_shipped_settings_give_hfs_own_result(command):
    """The settings are of the kinds that bart-large-cnn ships."""
    model, tokenizer = tiny("bart", vocab_size=257, eos_token_id=2), byte_tokenizer(chat=False)
    model.final_logits_bias[0, 2] = 8  # so that min_length decides where it ends
    search = {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True, "no_repeat_ngram_size": 3}
    model.generation_config.update(min_length=6, max_length=9, forced_bos_token_id=5, forced_eos_token_id=2, **search)
    model.save_pretrained("bart")
    tokenizer.save_pretrained("bart")
    for folder, own in {"all": {}, "long": {"min_new_tokens": 8}, "short": {"max_new_tokens": 3}}.items():
        keys = [f"generation.{name}={value}" for name, value in {**own, "defaults": "model"}.items()]
        assert command("model.name=bart", "data.limit=2", "parity.limit=1", *keys, output_dir=folder)[0] == 0
        for line in outputs(f"{folder}/outputs.jsonl"):
            source = tokenizer(line["prompt"], return_tensors="pt").input_ids.to(model.device)
            assert line["outputs"][0]["token_ids"] == model.generate(source, **own)[0, 1:].tolist()


def test_records_bring_their_references_and_options_which_hf_gets_too(command):
    Path("in.csv").write_text("Question;gold;limit;bad_words_ids\nNA;x;2;\n007;y;;[[999]]\n${x};;0;\nlast;z;;\n")
    data = "data.path=in.csv", "data.references=gold", "data.options={max_new_tokens:limit,bad_words_ids:bad_words_ids}"
    status, printed = command(*data, "data.template='Q: {prompt}'", "generation.max_new_tokens=4", "decoding=greedy")
    assert (status, "2 of 2 equal to HF" in printed) == (0, True)
    lines = outputs()
    assert [(line["prompt"], line["references"]) for line in lines] == [
        ("NA", ["x"]),
        ("007", ["y"]),
        ("${x}", []),
        ("last", ["z"]),
    ]
    assert lines[0]["record"] == {"Question": "NA", "gold": "x", "limit": "2", "bad_words_ids": ""}
    assert [line["stats"]["longest"] for line in lines] == [2, 0, 0, 4]
    assert lines[0]["stats"]["prompt_tokens"] == len("[user]Q: NA[bot]")
    assert "from 0 to 256, not 999" in lines[1]["error"]
    assert lines[2]["error"].startswith("line 4: max_new_tokens must be")


def test_an_adapter_and_a_draft_model_are_used_and_belong_to_the_runs_identity(command, model_folder):
    peft = pytest.importorskip("peft")

    def save(seed):
        lora = peft.LoraConfig(r=2, lora_alpha=32, target_modules=["v_proj"], init_lora_weights=False)
        peft.get_peft_model(tiny(vocab_size=257, seed=seed), lora).save_pretrained("adapter")
        tiny(vocab_size=257, seed=seed, max_position_embeddings=1024).save_pretrained("draft")

    shutil.copytree(model_folder, "draft")
    save(0)
    command(*SHORT, "decoding=greedy", "parity.limit=0", "engine.backend=reference", "output_dir=plain")
    run = *SHORT, "decoding=speculative", "decoding.draft=draft", "model.adapter=adapter"
    assert "3 of 3 equal to HF" in command(*run)[1]
    assert outputs()[0]["outputs"][0]["token_ids"] != outputs("plain/outputs.jsonl")[0]["outputs"][0]["token_ids"]
    save(1)
    assert "(it differs in: checkpoint, source code)" in command(*run)[1]


def test_the_report_stays_small_whatever_the_data(command):
    Path("in.jsonl").write_text('"a"\n' + f'"{"b" * 50_000}"\n' + '""\n' * 300)
    command("data.path=in.jsonl", "decoding=sampling", "decoding.n=20", "generation.max_new_tokens=1", "parity.limit=0")
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert all(note in page for note in ("The first 200 of 302", "48500 more characters", "and 12 more outputs"))
    assert len(page) < 40_000


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("data.path=absent.txt", "no such file: absent.txt"),
        ("data.path=.", "is a folder"),
        ("data.limit=0", "data.limit must be an integer of at least 1"),
        ("decoding.num_beams=0", "num_beams must be an integer of at least 1"),
        ("decoding.num_return_sequences=5", "num_return_sequences (5) must be at most num_beams (4)"),
        ("decoding.num_beam=2", "num_beam"),
        ("+decoding.top_k=2", "top_k"),
        ("decoding._target_=nowhere.Thing", "nowhere"),
        ("+generation.top_k=2", "unknown option 'top_k'"),
        ("generation.eos_token_id=999", "eos_token_id must be an integer from 0 to 256"),
        ("generation.defaults=hf", "none or model"),
        ("+model.nam=x", "did you mean name"),
        ("+experiment.foo=1", "unknown experiment key 'foo'"),
        pytest.param(f"generation.bad_words={__file__}", "is a file", id="a file as bad_words"),
        ("~seed", "seed must be"),
        ("decoding.length_penalty=40", "overflows"),
        pytest.param(f"output_dir={__file__}", "output_dir", id="a file as output_dir"),
        ("+colour=red", "no use for colour"),
        ("model.dtype=int8", "dtype must be one of"),
        ("model.name=./no/such/folder", "cannot load the model './no/such/folder'"),
        ("+generation.keep_cache=true", "generation.keep_cache is not supported"),
        ("shard.index=1", "shard.index must be an integer from 0 to 0"),
        ("shard.count=13", "only 12 prompts"),
        ("generation.logits_processor=mine.Thing", "needs a _target_"),
        ("data.template={prompt:1}", "needs inner quotes"),
        ("data.template=Say: {prompt}", "Hydra needs inner quotes: 'data.template="),
        ("parity.limit=some", "parity.limit must be"),
        ("seed=${nothing}", "nothing"),
    ],
)
def test_a_wrong_option_gets_one_message_and_no_traceback(command, argument, message):
    status, printed = command(argument)
    assert status == 2
    assert message in printed
    assert "Traceback" not in printed
    assert not list(Path().glob("out/*"))


def shape(value):
    """The keys of nested records."""
    if isinstance(value, list):
        return {key for item in value for key in shape(item)}
    return {(k, *key) for k, v in value.items() for key in {(), *shape(v)}} if isinstance(value, dict) else set()


def test_folders_of_every_format_open_and_new_runs_keep_their_fields(command):
    command(*SHORT)
    for version in range(1, FORMAT_VERSION + 1):
        sample = Path(__file__).parents[2] / "samples" / f"run_format_{version}"
        old = metrics(sample)
        assert (old["format_version"], old["parity"]["equal"]) == (version, 2)
        assert {key for key in shape(outputs(sample / "outputs.jsonl")) if key[0] != "record"} <= shape(outputs())
        assert {key for key in shape(old) if key[0] not in ("finish_reasons", "versions")} <= shape(metrics())

    Path("newer.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(ValueError, match="upgrade"):
        read_metrics(Path("newer.json"))


def test_a_stop_string_that_cannot_be_matched_fails_only_its_prompt(command):
    Path("rows.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b", "stop_strings": "\\ud800"}\n')
    command("data.path=rows.jsonl", "generation.max_new_tokens=2", "parity.limit=0")
    assert [line["error"] is None for line in outputs()] == [True, False]
