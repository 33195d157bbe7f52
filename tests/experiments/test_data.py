import json

import pytest

from decodelab.experiments import data
from decodelab.experiments.settings import DataSettings

TEXTS = ["NA", "007", "${x}", ' a, "b"\t ', "你好\u2028still one\x0cline"]


def read(folder, name, content, field=None, limit=None):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return data.read_prompts(DataSettings(str(folder / name), field, limit))


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_a_dozen_prompts_are_shipped():
    assert len(set(data.read_prompts(DataSettings(None, None, None)))) == 12


@pytest.mark.parametrize("start", ["", "\ufeff", "\n \n"])
@pytest.mark.parametrize("between", ["\n", "\r\n", "\r", "\n\t\n"])
def test_files_as_people_save_them_give_the_same_prompts(tmp_path, start, between):
    assert read(tmp_path, "a.en", start + between.join(TEXTS)) == TEXTS
    lines = [json.dumps({"prompt": text}, ensure_ascii=False) for text in TEXTS]
    assert read(tmp_path, "a.JSONL", start + between.join(lines) + between) == TEXTS


@pytest.mark.parametrize(
    ("record", "field"),
    [
        ({"question": "no", " Prompt ": "yes"}, None),
        ({"question": "yes", "answer": "no"}, None),
        ({"prompt": "no", "Body": "yes"}, "body"),
        ("yes", None),
    ],
)
def test_the_prompt_field_is_found(tmp_path, record, field):
    assert read(tmp_path, "a.jsonl", jsonl(record), field) == ["yes"]


def test_chat_messages_pass_and_a_missing_prompt_keeps_its_place(tmp_path):
    chat = [{"role": "user", "content": "Hi"}]
    assert read(tmp_path, "a.jsonl", jsonl({"messages": None}, {"messages": chat})) == ["", chat]


def test_a_limit_stops_the_reading(tmp_path):
    assert read(tmp_path, "a.jsonl", jsonl("a", "b") + "{broken", limit=2) == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "content", "field", "message"),
    [
        ("a.txt", "é".encode("cp1252"), None, "a.txt is not UTF-8 text; save it as UTF-8"),
        ("a.txt", "ab".encode("utf-16"), None, "save it as UTF-8"),
        ("a.txt", "ab".encode("utf-16-le"), None, "save it as UTF-8"),
        ("a.txt", "\n\n", None, "holds no prompts"),
        ("a.txt", "a\n" + "b" * 51, None, "line 2: longer than 50 characters"),
        ("a.txt", "a\n" * 4, None, "more than 3 prompts"),
        ("a.txt", "a", "question", "data.field is for .jsonl"),
        ("a.csv", "prompt\na", None, ".csv files are not supported"),
        ("a.jsonl", '"a"\n\n{"prompt": ', None, "a.jsonl, line 3: not JSON"),
        ("a.jsonl", jsonl({"question": "a", "text": "b"}), None, r"line 1: .*'question', 'text'.*data.field="),
        ("a.jsonl", jsonl({"prompt": "a"}, {"text": "b"}), "prompt", "line 2: no field is named 'prompt'"),
        ("a.jsonl", jsonl({"text": "a"}, {"prompt": "b", "text": "c"}), None, "line 2: the prompt is in 'prompt' here"),
        ("a.jsonl.txt", jsonl({"text": "a"}), None, "starts with a JSON record"),
        ("a.jsonl", jsonl({"Prompt": "a", "PROMPT": "b"}), None, "several fields"),
        ("a.jsonl", jsonl({"prompt": 7}), None, "line 1: the prompt must be text.*not 7"),
        ("a.jsonl", jsonl({"prompt": ["a", "b"]}), None, "must be text"),
    ],
)
def test_a_wrong_file_gets_a_message_with_the_cause(tmp_path, monkeypatch, name, content, field, message):
    monkeypatch.setattr(data, "MAX_LINE", 50)
    monkeypatch.setattr(data, "MAX_PROMPTS", 3)
    with pytest.raises(ValueError, match=message):
        read(tmp_path, name, content, field)
