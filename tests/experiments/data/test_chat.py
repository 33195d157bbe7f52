"""Text in and out through data files and the command line."""

import json
import shutil
from datetime import datetime
from pathlib import Path

import pyarrow.parquet
import pytest
import torch
from transformers import LlamaTokenizer
from transformers.utils import chat_template_utils

from decodelab import Engine
from decodelab.experiments.data import chat
from decodelab.experiments.runs import resuming
from decodelab.experiments.runs.folder import read_run
from decodelab.experiments.scoring import comparison
from tests import faults
from tests.experiments.commands import exit_status, kill_after, outputs
from tests.models import byte_tokenizer, tiny

SHORT = "generation.max_new_tokens=3", "decoding=greedy"
TEMPLATE = (
    "{% for tool in tools or [] %}<{{ tool.function.name }}>{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}({{ call.function.name }}){% endfor %}|{% endfor %}"
    "{% if add_generation_prompt %}[bot]{% if enable_thinking is false %}no thoughts{% endif %}{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "getTime", "parameters": {"type": "object"}}}]
CALL = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "getTime", "arguments": "{}"}}]}


def user(content):
    return {"role": "user", "content": content}


def write_lines(*records):
    Path("in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return "data.path=in.jsonl"


@pytest.fixture
def templated(command, model_folder):
    def save(template):
        (shutil.copytree(model_folder, Path("chat")) / "chat_template.jinja").write_text(template)
        return "model.name=chat"

    return save


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt as the engine has read it."""
    seen, generate = [], Engine.generate

    def watched(self, *arguments, **options):
        results = generate(self, *arguments, **options)
        seen.extend(self.tokenizer.decode(result.prompt_ids) for result in results if not result.error)
        return results

    monkeypatch.setattr(Engine, "generate", watched)
    return seen


@pytest.mark.parametrize(
    "key", ["{}.enable_thinking=false", "+{}.enable_thinking=false", "{}={{enable_thinking:false}}"]
)
def test_a_templates_argument_is_set_as_people_type_it(command, templated, prompts, key):
    run = templated(TEMPLATE), *SHORT, write_lines("Hi")
    status, printed = command(*run, key.format("generation.chat_template_kwargs"))
    assert (status, "1 of 1 equal to HF" in printed, set(prompts)) == (0, True, {"[user]Hi|[bot]no thoughts"})
    assert "it differs in: generation" in command(*run)[1]


def test_a_templates_argument_is_refused_where_there_is_no_template(command):
    status, printed = command("model.chat_template=false", "generation.chat_template_kwargs.enable_thinking=false")
    assert (status, "(enable_thinking) is for a chat template, and model.chat_template" in printed) == (2, True)
    command("model.chat_template=false", *SHORT, write_lines({"prompt": "a", "tools": TOOLS}, "b"))
    assert ["for a chat template" in (line["error"] or "") for line in outputs()] == [True, False]


CHATS = {
    "[user]Hi there|[bot]": [user([{"type": "text", "text": "Hi"}, {"type": "text", "text": " there"}])],
    "[user]When?|[assistant](getTime)|[tool]noon|[bot]": [user("When?"), CALL, {"role": "tool", "content": "noon"}],
    '[user]Fruit?|[assistant]{"fruit":': [user("Fruit?"), {"role": "assistant", "content": '{"fruit":'}],
}


def test_chats_are_read_as_people_write_them_and_an_image_fails_only_its_request(command, templated, prompts):
    picture = [user([{"type": "image", "url": "cat.png"}, {"type": "text", "text": "What?"}])]
    data = write_lines(*({"messages": one} for one in [*CHATS.values(), picture]))
    status, printed = command(templated(TEMPLATE), *SHORT, data, "generation.trace=true")
    assert (status, "3 of 3 equal to HF" in printed, prompts[:3]) == (0, True, list(CHATS))
    assert [line["prompt"] for line in outputs()] == [*CHATS.values(), picture]
    assert "'image'" in outputs()[3]["error"]
    assert all(text in Path("out/report.html").read_text(encoding="utf-8") for text in ("Hi there", "getTime"))


@pytest.mark.parametrize("name", ["in.jsonl", "in.csv", "in.parquet"])
def test_a_lines_tools_join_the_runs_template_arguments(command, templated, prompts, name):
    records = [{"prompt": "a", "tools": TOOLS}, {"prompt": "b", "tools": None}]
    write_lines(*records)
    Path("in.csv").write_text('prompt,Tools\na,"{}"\nb,\n'.format(json.dumps(TOOLS).replace('"', '""')))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), "in.parquet")
    keys = f"data.path={name}", "generation.chat_template_kwargs.enable_thinking=false"
    assert "2 of 2 equal to HF" in command(templated(TEMPLATE), *SHORT, *keys)[1]
    assert prompts == ["<getTime>[user]a|[bot]no thoughts", "[user]b|[bot]no thoughts"]


def test_few_shot_messages_may_call_tools_and_a_prefill_may_be_closed(command, templated, prompts):
    Path("shots.json").write_text(json.dumps([user("When?"), CALL]))
    data = write_lines([{"role": "assistant", "content": "So"}]), "data.messages=shots.json"
    assert command(templated(TEMPLATE), *SHORT, *data, "generation.continue_final_message=false")[0] == 0
    assert set(prompts) == {"[user]When?|[assistant](getTime)|[assistant]So|[bot]"}


def test_a_parity_report_reads_chats_as_a_run_does_and_shows_them(command, templated, prompts, monkeypatch):
    faults.shifted_position(monkeypatch)
    keys = "experiment=parity", "parity.only=[greedy,bans]", "generation.chat_template_kwargs.enable_thinking=false"
    status, printed = command(templated(TEMPLATE), *keys, write_lines(*CHATS.values()))
    assert (status, "Traceback" in printed) == (1, False)
    assert set(prompts) == {text.replace("[bot]", "[bot]no thoughts") for text in CHATS}
    assert "Hi there" in Path("out/report.html").read_text(encoding="utf-8")


def test_a_long_prompt_is_cut_on_request_and_its_line_says_by_how_much(command):
    status, printed = command(*SHORT, write_lines("x" * 1100, "y"), "generation.truncate_prompt=left")
    assert (status, "2 of 2 equal to HF" in printed) == (0, True)
    assert [line["stats"]["truncated_tokens"] for line in outputs()] == [len("[user][bot]") + 1100 - 1021, 0]


@pytest.fixture
def clock(monkeypatch):
    """Ours and transformers'. It is a day later whenever anybody looks."""

    class Clock(datetime):
        days = iter(range(1, 29))

        @classmethod
        def now(cls):
            return datetime(2031, 5, next(cls.days))

    for module in resuming, chat_template_utils:
        monkeypatch.setattr(module, "datetime", Clock)
    monkeypatch.setattr(comparison, "report", lambda folder, jobs: [])


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize("how", ["resumed", "shards", "sweep", "parity"])
def test_a_run_has_one_date(command, templated, prompts, monkeypatch, how):
    run = templated("{{ strftime_now('%d %b %Y') }}:{{ messages[0].content }}"), "data.limit=3", *SHORT
    if how == "shards":
        attempts = [("shard.count=2", f"shard.index={index}", f"output_dir=out/{index}") for index in (1, 0)]
    else:
        attempts = [{"resumed": (), "sweep": ("-m", "seed=0,1"), "parity": ("experiment=parity",)}[how]] * 2
        kill_after(monkeypatch, 2)
    assert [command(*run, *keys)[0] for keys in attempts][-1] == 0
    assert {prompt.partition(":")[0] for prompt in prompts} == {"01 May 2031"}
    assert {read_run(path.parent).metrics["date"] for path in Path().rglob("metrics.json")} == {"2031-05-01T00:00:00"}


@pytest.mark.parametrize("named", [False, True])
def test_a_stopped_clock_changes_nothing_else_in_a_template(named):
    date, tokenizer, format = datetime(2031, 5, 7, 9, 3), byte_tokenizer(), "%A %d %B %Y, %H:%M %%d 100%% %b"
    template = f"  {{% if strftime_now is defined %}}\n{{{{ '<' + strftime_now('{format} %-d') }}}}{{% endif %}} end"
    tokenizer.chat_template = {"default": template} if named else template
    chat.stop_clock(tokenizer)
    text = tokenizer.apply_chat_template([user("")], tokenize=False, **chat.dated({}, date)["chat_template_kwargs"])
    assert text == f"<{date.strftime(format)} 7 end"


def save_llama(folder):
    """After a line break it writes four spaces, `pass` and the tokenizer's EOS, which its configs do not name."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "▁▁", "▁▁▁▁", "\n", *"def():", "p", "a", "s", "pa", "ss", "pass"]
    merges = [("▁", "▁"), ("▁▁", "▁▁"), ("p", "a"), ("s", "s"), ("pa", "ss")]
    ids = {piece: index for index, piece in enumerate(pieces)}
    model = tiny(vocab_size=len(ids), tie_word_embeddings=False)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_(1 if "norm" in name else 0)
        model.model.embed_tokens.weight.copy_(torch.eye(len(ids), 32))
        for last, following in ("\n", "▁▁▁▁"), ("▁▁▁▁", "pass"), ("pass", "</s>"):
            model.lm_head.weight[ids[following], ids[last]] = 2
    model.save_pretrained(folder)
    LlamaTokenizer(vocab=ids, merges=merges, add_bos_token=True).save_pretrained(folder)


def test_code_from_a_llama_tokenizer_keeps_its_indentation_and_compiles(command):
    save_llama("llama")
    run = "model.name=llama", write_lines({"task_id": "HumanEval/0", "prompt": "def f():\n"})
    assert "1 of 1 equal to HF" in command(*run, "decoding=greedy")[1]
    command(*run, "decoding=greedy", "generation.skip_special_tokens=false", "output_dir=special")
    assert outputs("special/outputs.jsonl")[0]["outputs"][0]["text"] == "    pass</s>"
    command(*run, "decoding=greedy", "generation.frequency_penalty=-99", "output_dir=unlike")
    assert read_run("unlike").metrics["parity"]["differences"][0]["hf_texts"] == ["    pass"]

    assert exit_status("experiment=humaneval", "runs=out", "output_dir=out") == 0
    (sample,) = outputs("out/samples.jsonl")
    assert sample["completion"] == "    pass"
    compile("def f():\n" + sample["completion"], "sample", "exec")


def test_null_is_the_models_own_end_and_an_empty_list_is_none(command, prompts):
    save_llama("llama")
    run = "model.name=llama", write_lines("f\n"), "decoding=greedy", "generation.max_new_tokens=5"
    for folder, keys, length in ("own", (), 3), ("none", ("generation.eos_token_id=[]",), 5):
        assert "1 of 1 equal to HF" in command(*run, *keys, output_dir=folder)[1]
        assert len(outputs(f"{folder}/outputs.jsonl")[0]["outputs"][0]["token_ids"]) == length
    command(*run, "generation.add_special_tokens=false")
    assert [prompt.startswith("<s>") for prompt in (prompts[0], prompts[-1])] == [True, False]
