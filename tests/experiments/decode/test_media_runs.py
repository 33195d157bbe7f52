"""Runs on data that names audio or images, and the word error rate."""

import json
from pathlib import Path

import pytest

from decodelab import BeamHF, Engine, Request
from decodelab.experiments.config.settings import DataSettings
from decodelab.experiments.data.examples import read_examples
from decodelab.experiments.metrics import Item, Wer
from tests import media
from tests.experiments.commands import outputs

soundfile, jiwer = pytest.importorskip("soundfile"), pytest.importorskip("jiwer")
SHORT = "generation.max_new_tokens=6"


def saved(folder, model, processor):
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return Engine(model, processor)


def tokens(lines):
    return [line["outputs"][0]["token_ids"] for line in lines]


def test_a_table_of_clips_is_transcribed_and_scored(command):
    engine = saved("whisper", media.whisper(), media.whisper_processor())
    Path("data").mkdir()
    for seed in range(2):
        soundfile.write(f"data/{seed}.wav", media.sound(seed), media.RATE, "FLOAT")
    Path("data/clips.csv").write_text("File,text,language\n0.wav,a b,fr\n1.wav,c,\ngone.wav,d e,en\n")
    run = "model.name=whisper", "data.path=data/clips.csv", "data.audio=file", "data.references=text", "metrics=speech"
    status, printed = command(*run, SHORT, "generation.task=translate")
    assert (status, "not checked" in printed) == (0, True)
    *lines, gone = outputs()
    requests = [Request(audio=media.sound(0), language="fr"), Request(audio=media.sound(1))]
    results = engine.generate(requests, BeamHF(4), max_new_tokens=6, task="translate")
    assert tokens(lines) == [result.outputs[0].token_ids for result in results]
    assert "no such file" in gone["error"]
    assert "word error rate" in printed

    soundfile.write("data/1.wav", media.sound(2), media.RATE, "FLOAT")
    status, printed = command(*run, SHORT, "generation.task=translate")
    assert (status, "audio or images" in printed) == (2, True)
    assert "only prompts without audio" in command(*run, "data.limit=2", "parity.limit=4", output_dir="checked")[1]
    assert "takes only text" in command(*run[:3], "experiment=parity", output_dir="parity")[1]


def test_images_join_their_prompts_and_only_plain_prompts_are_checked_against_hf(command):
    engine = saved("llava", media.vision_model("llava"), media.vision_processor("llava"))
    for seed in range(2):
        media.picture(seed).save(f"{seed}.png")
    records = [{"question": "What?", "photo": "0.png"}, {"question": "Both?", "photo": ["1.png", "0.png"]}]
    records += [{"question": media.asking("And?", "1.png")}, {"question": "None?"}]
    Path("photos.jsonl").write_text("\n".join(map(json.dumps, records)))
    status, printed = command("model.name=llava", "data.path=photos.jsonl", "data.image=photo", SHORT)
    assert (status, "1 of 1 equal to HF" in printed) == (0, True)
    chats = [media.asking("What?", "0.png"), media.asking("Both?", "1.png", "0.png"), media.asking("And?", "1.png")]
    results = engine.generate([*chats, media.asking("None?")], BeamHF(4), max_new_tokens=6)
    assert tokens(outputs()) == [result.outputs[0].token_ids for result in results]


def read(folder, text, name="data.jsonl", **keys):
    (path := folder / name).write_text(text)
    return read_examples(DataSettings(str(path), None, None, **keys))


def test_one_question_may_serve_every_image(tmp_path):
    (example,) = read(tmp_path, "photo\n a.png \n", "data.csv", image="photo", template="Describe {{it}}.")
    assert (example.text, example.images) == ("Describe {it}.", (tmp_path / "a.png",))


def test_language_and_task_are_ordinary_fields_in_data_without_audio(tmp_path):
    (example,) = read(tmp_path, '{"prompt": "def f():", "language": "python", "task": "code"}')
    assert (example.options, example.error) == ({}, None)


@pytest.mark.parametrize(
    ("text", "keys", "cause"),
    [
        ('{"file": "a.wav"}', {"audio": "clip"}, "data.audio: no field is named 'clip'"),
        ('{"file": 3}', {"audio": "file"}, "must hold the path of a local file"),
        ('{"file": ["a.wav", "b.wav"]}', {"audio": "file"}, "one file for each prompt"),
        ('{"file": "file:///a.wav"}', {"audio": "file"}, "only local files"),
        ('{"file": "a.png"}', {"image": "file"}, "cannot tell which of the fields"),
        ('{"file": "a.png"}', {"image": "file", "audio": "file"}, "cannot go with"),
        ("a.wav", {"audio": "file", "name": "clips.txt"}, "data.audio is for records"),
    ],
)
def test_data_that_names_no_files_is_refused(tmp_path, text, keys, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, text, **keys)


def rate(metric, *pairs):
    def item(text, *references):
        given = {"outputs": [] if text is None else [{"text": text}], "references": references}
        return Item(id="0", prompt="", record={}, stats={}, run={}, **given)

    found = list(filter(None, (metric.statistics(item(*pair)) for pair in pairs)))
    return metric.value([sum(column) for column in zip(*found, strict=True)], len(found))


def test_the_word_error_rate_is_jiwers_over_the_corpus():
    texts, references = ["the cat sat", "A dog, barks now"], ["the cat sat down here", "a dog barks"]
    assert rate(Wer(normalize=False), *zip(texts, references, strict=True)) == jiwer.wer(references, texts) == 5 / 8
    assert rate(Wer(), *zip(texts, references, strict=True)) == 3 / 8
    assert rate(Wer(), (" It\u2019s late.", "so late", "it's late"), (None, "two words"), ("any", "...")) == 2 / 4
