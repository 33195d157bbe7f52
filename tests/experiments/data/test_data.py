import csv
import datetime
import gzip
import io
import json
import sys

import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from decodelab.experiments.config.settings import DataSettings
from decodelab.experiments.data import examples as data
from decodelab.experiments.data import readers, text_files

TEXTS = ["NA", "007", "${x}", ' a, "b"\t ', "你好\u2028still one\x0cline", "=1+1; {x}"]
RECORDS = [{"id": str(index), "prompt": text, "reference": f"r{index}"} for index, text in enumerate(TEXTS)]


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    with (gzip.open if name.endswith(".gz") else open)(name, "wb") as file:
        file.write(content if isinstance(content, bytes) else content.encode())
    return name


def examples(name, content, field=None, limit=None, **more):
    return data.read_examples(DataSettings(write(name, content), field, limit, **more))


def read(*arguments, **more):
    return [example.text for example in examples(*arguments, **more)]


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def table(rows, delimiter=",", end="\n"):
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator=end).writerows(rows)
    return text.getvalue()


ROWS = [list(record.values()) for record in RECORDS]
HEADER = list(RECORDS[0])


def test_a_dozen_prompts_are_shipped():
    assert len({one.text for one in data.read_examples(DataSettings(None, None, None))}) == 12


@pytest.mark.parametrize("start", ["", "\ufeff", "\n \n"])
@pytest.mark.parametrize("between", ["\n", "\r\n", "\r", "\n\t\n"])
def test_lines_as_people_save_them_give_the_same_prompts(start, between):
    assert read("a.en", start + between.join(TEXTS)) == TEXTS
    lines = [json.dumps({"prompt": text}, ensure_ascii=False) for text in TEXTS]
    assert read("a.JSONL", start + between.join(lines) + between) == TEXTS


FILES = {
    "a.jsonl.gz": jsonl(*RECORDS),
    "array.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "lines.json": jsonl(*RECORDS),
    "a.csv": table([HEADER, *ROWS]),
    "a.csv.gz": table([HEADER, *ROWS]),
    "a.tsv": table([HEADER, *ROWS], "\t"),
    "tabs.csv": table([HEADER, *ROWS], "\t"),
    "excel.csv": "\ufeffsep=;\r\n" + table([HEADER, *ROWS], ";", "\r\n"),
    "blanks.csv": table([[], HEADER, ["", "", ""], *ROWS[:2], [], [" "], *ROWS[2:], ["", "", ""]]),
    "joined.csv": table([HEADER, *ROWS[:2]]) + "\ufeff" + table([HEADER, *ROWS[2:]]),
    "titled.csv": table([["My prompts", "", ""], ["Saved on Monday", "again"], [], HEADER, *ROWS]),
    "titled_with_semicolons.csv": "Prompts, questions, text\n" + table([HEADER, *ROWS], ";"),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_examples(name):
    found = examples(name, FILES[name])
    assert [(one.id, one.prompt, one.references) for one in found] == [(id, text, [ref]) for id, text, ref in ROWS]
    assert [one.record for one in found] == RECORDS


@given(st.lists(st.text(',;\t\n" aé', max_size=6).map("x{}".format), min_size=1), st.sampled_from(",;"), st.booleans())
def test_any_text_survives_a_spreadsheet(tmp_path_factory, texts, delimiter, alone):
    rows = [[text] if alone else [text, "note"] for text in ["Prompt", *texts]]
    assert read(str(tmp_path_factory.getbasetemp() / "any.csv"), table(rows, delimiter, "\r\n")) == texts


def test_a_title_is_left_out_with_a_note(capsys):
    assert read("a.csv", "Draft 2\n ID , PROMPT \n1,a\n") == ["a"]
    assert "a.csv, line 1 is above the header" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("typed.csv", 'id, prompt\n1, "a, b"\n2, c\n', ["a, b", "c"]),
        ("one.csv", 'prompt\na, b; c\n"d\ne"\ntext\n', ["a, b; c", "d\ne", "text"]),
        ("corpus.tsv", 'source\tde\n"Go," she said.\tx\n"Open\ty\n', ['"Go," she said.', '"Open']),
        ("short.csv", "id,prompt\n1\n2,b,,\n", ["", "b"]),
        ("nan.json", '[{"prompt": NaN}, {"prompt": "b"}]', ["", "b"]),
        ("strings.json", '["a", "b"]', ["a", "b"]),
    ],
)
def test_files_as_people_type_them(name, content, texts):
    assert read(name, content) == texts


def test_a_stated_format_wins_over_the_suffix():
    assert read("a.txt", "id;prompt\n1;a", format="csv") == ["a"]
    assert read("a.jsonl", '{"a": 1}', format="text") == ['{"a": 1}']


def test_parquet_keeps_nested_values_and_types():
    rows = [{"pair": {"en": "007", "de": "NA"}, "max_new_tokens": 3.0, "day": datetime.date(2024, 1, 2)}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    (one,) = data.read_examples(DataSettings("a.parquet", "pair.en", None, references="pair.de"))
    assert (one.prompt, one.references, one.options, one.record) == ("007", ["NA"], {"max_new_tokens": 3}, rows[0])


def test_a_hugging_face_data_set_is_read_by_its_split(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)  # or it reports each load to the hub
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    splits = {"test": datasets.Dataset.from_list(RECORDS), "train": datasets.Dataset.from_list(RECORDS[:1])}
    datasets.DatasetDict(splits).save_to_disk("saved")
    for name, split in splits.items():
        split.to_parquet(f"repository/{name}.parquet")
    for folder in ("saved", "repository"):
        examples = data.read_examples(DataSettings(None, None, 5, dataset=folder, split="test"))
        assert [one.text for one in examples] == TEXTS[:5]
        with pytest.raises(ValueError, match=r"data.split must be one of (test, train|train, test)"):
            data.read_examples(DataSettings(None, None, None, dataset=folder))
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(ValueError, match="needs the extra"):
        data.read_examples(DataSettings(None, None, None, dataset="saved"))


@pytest.mark.parametrize(
    ("record", "field"),
    [
        ({"question": "no", " Prompt ": "yes"}, None),
        ({"question": "yes", "answer": "no"}, None),
        ({"prompt": "no", "Body Text": "yes"}, "body_text"),
        ({"a.b": "yes", "a": {"b": "no"}}, "a.b"),
        ({"turns": ["yes", "no"]}, None),
        ({"turns": ["no", "yes"]}, "turns.1"),
        (["yes", 0.5], 0),
        ("yes", None),
    ],
)
def test_the_prompt_field_is_found(record, field):
    assert read("a.jsonl", jsonl(record), field) == ["yes"]


def test_chat_messages_pass_and_a_missing_prompt_keeps_its_place():
    chat = [{"role": "user", "content": "Hi"}]
    assert read("a.jsonl", jsonl({"messages": None}, {"messages": chat})) == ["", chat]


def test_a_limit_stops_the_reading():
    assert read("a.jsonl", jsonl("a", "b") + "{broken", limit=2) == ["a", "b"]


@pytest.mark.parametrize(
    ("record", "template", "prompt", "text"),
    [
        ({"question": "{x} ${y}"}, "Q: {prompt} {{A}}", "{x} ${y}", "Q: {x} ${y} {A}"),
        ({"Question": "a", "context": "b"}, "{context}\n{question}", "a", "b\na"),
        ({"concepts": "a#b", "scene": []}, "Use {concepts}.", "a#b", "Use a#b."),
        ({"words": ["a", "b"], "n": 7}, "{n}: {words}; {words[1]}", "7: a, b; b", "7: a, b; b"),
        ({"prompt": None}, "Q: {prompt}", "", ""),
    ],
)
def test_a_template_is_filled_once_and_the_users_text_is_kept(record, template, prompt, text):
    (one,) = examples("a.jsonl", jsonl(record), template=template)
    assert (one.prompt, one.text) == (prompt, text)


def test_a_template_names_the_columns_of_a_table():
    assert read("a.csv", "Title\nen;de\na;b\n", template="{EN}={de}") == ["a=b"]


@pytest.mark.parametrize("name", ["shots.json", "shots.csv"])
def test_few_shot_messages_go_before_each_prompt(name):
    shots = [{"role": "user", "content": "2+2"}, {"role": "assistant", "content": "4"}]
    write(name, json.dumps(shots) if name.endswith("json") else "Role,Content\nuser,2+2\nassistant,4\n")
    (one,) = examples("a.txt", "3+3", messages=name, template="{prompt}?")
    assert (one.prompt, one.model_input(chat=True)) == ("3+3", [*shots, {"role": "user", "content": "3+3?"}])


def test_references_come_from_fields_of_any_shape():
    records = [{"text": "a"}, {"text": "b", "x": [["c"], ["d", " "]], "y": 2125}, {"text": "e", "y": None}]
    content = jsonl(*records)
    assert [one.references for one in examples("a.jsonl", content, references=["x", "y"])] == [
        [],
        ["c", "d", "2125"],
        [],
    ]
    assert examples("a.jsonl", content, limit=1, references="x")[0].references == []
    turns = [{"turns": ["a", "b"], "reference": ["A", "B"]}, {"turns": ["c"], "reference": ["C", "D"]}]
    assert [one.references for one in examples("a.jsonl", jsonl(*turns))] == [["A"], ["C", "D"]]


@pytest.mark.parametrize(
    ("sources", "references", "pairs"),
    [
        ("a\nb", "\ufeffA\r\nB\r\n\r\n", [("a", ["A"]), ("b", ["B"])]),
        ("a\n\nb\n", "A\n \nB\n", [("a", ["A"]), ("b", ["B"])]),
        ("a\n\nc\n", "A\nB\nC\n", [("a", ["A"]), ("", ["B"]), ("c", ["C"])]),
        ("a\nb\nc\n", "A\n\nC\n\n", [("a", ["A"]), ("b", []), ("c", ["C"])]),
        ("a\nb\nc\n", "A\nC\n\n", r"a\.en has 3 lines and a\.de has 2"),
        ("\na\n\nb\n", "A\nB\n", [("a", ["A"]), ("b", ["B"])]),
        ("a\n\nc\nd\n", "A\nB\n\nD\n", r"a\.en, line 2: blank, while a\.de has its blank lines elsewhere"),
        ("a\n\nc\n", "A\nB\n\n", "could shift"),
        ("a\nb\nc\n", "A\nB\n", r"a\.en has 3 lines and a\.de has 2"),
        ("a\n\nb\n", "A\nB\nC\nD\n", "only one of them has text on line 2"),
    ],
)
def test_a_blank_line_never_shifts_sources_against_references(sources, references, pairs):
    write("a.de", references)
    if isinstance(pairs, str):
        with pytest.raises(ValueError, match=pairs):
            examples("a.en", sources, limit=1, references="a.de")
    else:
        assert [(one.prompt, one.references) for one in examples("a.en", sources, references="a.de")] == pairs


def test_columns_set_options_and_a_wrong_cell_fails_only_its_prompt():
    rows = [
        ["prompt", "Max New Tokens", "bad_words", "ignore_eos", "stop_strings"],
        ["a", "8.0", "no, 007; x y", "TRUE", ", "],
        ["b", "", "['no', \"a, b\", 007]", "", json.dumps(["\n", "🙂"])],
        ["c", "many", "", "", ""],
        ["d", "", "", "", ""],
    ]
    first, second, wrong, plain = examples("a.csv", table(rows))
    assert first.options == {
        "max_new_tokens": 8,
        "bad_words": ("no", "007", "x y"),
        "ignore_eos": True,
        "stop_strings": (", ",),
    }
    assert second.options == {"bad_words": ("no", "a, b", "007"), "stop_strings": ("\n", "🙂")}
    assert wrong.error == "line 4: max_new_tokens must be an integer of at least 1, not 'many'"
    assert (plain.options, plain.error) == ({}, None)
    assert examples("a.csv", table(rows), options=[])[0].options == {}
    assert examples("b.csv", "prompt,limit\na,3", options={"max_new_tokens": "limit"})[0].options == {
        "max_new_tokens": 3
    }


@pytest.mark.parametrize(
    ("name", "content", "keys", "message"),
    [
        ("a.txt", "é".encode("cp1252"), {}, "a.txt is not UTF-8 text; save it as UTF-8"),
        ("a.csv", "prompt\né".encode("cp1252"), {}, "a.csv is not UTF-8 text; save it as UTF-8"),
        ("a.json", '["a"]'.encode("utf-16"), {}, "save it as UTF-8"),
        ("a.txt.gz", "ab".encode("utf-16-le"), {}, "save it as UTF-8"),
        ("a.GZ", "plain", {}, "not a whole gzip file"),
        ("a.parquet", "plain", {}, "cannot be read as Parquet"),
        ("a.xlsx", "", {}, "save it as CSV"),
        ("a.txt", "\n\n", {}, "holds no prompts"),
        ("a.csv", "prompt\n", {}, "holds no prompts"),
        ("a.txt", "a\n" + "b" * 51, {}, "line 2: longer than 50 characters"),
        ("a.txt", "a\n" * 4, {}, "more than 3 prompts"),
        ("a.txt", "a" * 151, {}, "larger than 150 bytes"),
        ("a.txt.gz", (" " * 40 + "\n") * 4, {}, "more than 150 characters"),
        ("a.txt.gz", "\n" * 11, {}, "or 10 lines"),
        ("a.json", " " * 101, {"limit": 1}, "save it as JSON Lines"),
        ("a.json.gz", "[\n" + (" " * 40 + "\n") * 3, {}, "save it as JSON Lines"),
        ("a.txt", "a", {"field": "question"}, "data.field is for records"),
        ("a.txt", "a", {"format": "xml"}, "data.format must be one of"),
        ("a.txt", "a", {"split": "test"}, "data.split needs data.dataset"),
        ("a.txt", "a", {"dataset": "x"}, "data.path cannot go with data.dataset"),
        ("a.txt", "a", {"references": "a.de"}, "data.references: no such file: a.de"),
        ("a.txt", "a", {"template": "Hello"}, "names no field"),
        ("a.txt", "a", {"template": '{"a": {prompt}}'}, "a field's name alone"),
        ("a.txt", "a", {"template": "{prompt"}, "write a brace"),
        ("a.txt", "a", {"template": "{prompt.__class__}"}, "line 1: no field is named '__class__'"),
        ("a.txt", "a", {"messages": "a.txt"}, "data.messages: a.txt must be a JSON"),
        ("a.jsonl", '"a"', {"messages": "a.jsonl"}, "line 1: a message needs a role and content"),
        ("a.csv", "prompt\na", {"references": "gold"}, "data.references: no field is named 'gold' in a.csv"),
        ("a.csv", "prompt\na", {"options": ["bad_words"]}, "data.options: no field is named 'bad_words'"),
        ("a.csv", "body,kind\nhello,question", {}, r"line 1: found no column for the prompt in \['body', 'kind'\]"),
        ("a.csv", "id,prompt\n1,a, b", {}, "line 2: 3 cells under a header of 2"),
        ("a.csv", 'id,prompt\n\n1,"a\n2,b', {}, "line 3: a quoted cell does not end"),
        ("a.csv", "prompt,prompt\na,b", {}, "two columns are named 'prompt'"),
        ("a.csv", "Text\nid,prompt\n1,a", {}, "line 1 or line 2 could be the header"),
        ("a.tsv", 'source\tde\n"a\tA\nb"\tB\n', {}, "line 2: a quote opens here"),
        ("a.json", '[\n"a",\n]', {}, "a.json, line 3: not JSON"),
        ("a.jsonl", '[\n"a"\n]', {}, "set data.format=json"),
        ("a.json", '{"a": [], "b": []}', {}, "one array of records"),
        ("a.jsonl", '"a"\n\n{"prompt": ', {}, "a.jsonl, line 3: not JSON"),
        ("a.jsonl", jsonl({"question": "a", "text": "b"}), {}, r"line 1: .*'question', 'text'.*data.field="),
        ("a.jsonl", jsonl({"prompt": "a"}, {"text": "b"}), {"field": "prompt"}, "line 2: no field is named 'prompt'"),
        ("a.jsonl", jsonl({"text": "a"}, {"prompt": "b", "text": "c"}), {}, "line 2: the prompt is in 'prompt' here"),
        ("a.jsonl.txt", jsonl({"text": "a"}), {}, "starts with a JSON record"),
        ("a.jsonl", jsonl({"Prompt": "a", "PROMPT": "b"}), {}, "several fields"),
        ("a.jsonl", jsonl({"prompt": 7}), {}, "line 1: the prompt must be text.*not 7"),
        ("a.jsonl", jsonl({"prompt": ["a", "b"]}), {}, "must be text"),
    ],
)
def test_a_wrong_file_gets_a_message_with_the_cause(monkeypatch, name, content, keys, message):
    for limit, value in {"MAX_LINE": 50, "MAX_LINES": 10, "MAX_SIZE": 150}.items():
        monkeypatch.setattr(text_files, limit, value)
    monkeypatch.setattr(readers, "MAX_JSON", 100)
    monkeypatch.setattr(data, "MAX_PROMPTS", 3)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        read(name, content, **keys)


def test_a_json_file_may_be_one_record():
    (one,) = examples("a.json", '{"prompt": "hello", "references": ["a", "b"]}')
    assert (one.prompt, one.references) == ("hello", ["a", "b"])


SEPARATORS = ["\r", "\u2028", "\u2029", "\x0b", "\x0c", "\x1c", "\x85"]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r\r\n"])
@pytest.mark.parametrize("inside", SEPARATORS)
def test_only_a_files_own_line_end_parts_its_lines(inside, end):
    sources, targets = [f"one{inside}more", "two", "three"], ["eins", "zwei", f"drei{inside}mehr"]
    pairs = list(zip(sources, targets, strict=True))
    found = [examples("a.en.gz", end.join(sources) + end, references=write("a.de", end.join(targets)))]
    for name, row in ("a.tsv", "{}\t{}"), ("a.csv", "{},{}"), ("quoted.csv", '"{}","{}"'):
        found.append(examples(name, "".join(row.format(*pair) + end for pair in [("prompt", "reference"), *pairs])))
    for one in found:
        assert [(example.text, *example.references) for example in one] == pairs
    assert read("a.txt", end.join(sources)) == sources


def test_a_carriage_return_between_the_parts_of_a_json_line_is_a_space():
    assert read("a.jsonl", '{"id": 1,\r"prompt": "a\u2028b"}\n{"prompt": "c\x85d"}\n') == ["a\u2028b", "c\x85d"]


def test_files_whose_only_line_end_is_a_carriage_return_pair_with_any_other():
    found = examples("a.en", "one\rtwo\rthree\r", references=write("a.de", "eins\nzw\rei\ndrei\n"))
    assert [(one.text, *one.references) for one in found] == [("one", "eins"), ("two", "zw\rei"), ("three", "drei")]
    assert read("a.csv", 'prompt,id\r"two\nlines",1\rlast,2\r') == ["two\nlines", "last"]
