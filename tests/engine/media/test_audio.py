"""Whisper's prompts, and the forms in which audio may come."""

import numpy as np
import pytest
import torch

from decodelab import BeamHF, Engine, Greedy, Guidance, Request
from tests import media
from tests.media import RATE, sound
from tests.references import assert_same

soundfile = pytest.importorskip("soundfile")


@pytest.fixture(scope="module")
def engine():
    return Engine(media.whisper(), media.whisper_processor())


@pytest.mark.parametrize(
    "given", [{}, {"language": "German"}, {"language": "<|fr|>", "task": "translate"}, {"task": "translate"}]
)
@pytest.mark.parametrize("before", ["", "ab c"])
def test_the_decoder_starts_as_under_whispers_own_generate(engine, given, before):
    sounds = [sound(seed) for seed in range(4)]
    results = engine.generate([Request(before, audio=one) for one in sounds], BeamHF(2), max_new_tokens=6, **given)
    if before:
        given = given | {"prompt_ids": engine.tokenizer.get_prompt_ids(before, "pt").to(engine.model.device)}
    for result, one in zip(results, sounds, strict=True):
        theirs = engine.model.generate(
            media.features_of(one), num_beams=2, max_new_tokens=6, return_dict_in_generate=True, **given
        )
        assert result.prompt_ids + result.outputs[0].token_ids == theirs.sequences[0].tolist()


def test_each_clip_has_its_own_language_detected():
    model = media.whisper()
    features = media.features_of(*(sounds := [sound(seed) for seed in range(6)]))
    languages, start = media.whisper_tokens(*media.LANGUAGES), torch.tensor([media.whisper_tokens("startoftranscript")])
    with torch.no_grad():  # no language is likelier than another on average
        mean = model.model(features, decoder_input_ids=start.repeat(6, 1).to(model.device))[0].mean((0, 1))
        weights = model.proj_out.weight
        weights[languages] -= (weights[languages] @ mean)[:, None] * mean / mean.square().sum()
    requests = [Request(audio=one) for one in sounds]
    found = [one.prompt_ids[1] for one in Engine(model, media.whisper_processor()).generate(requests, Greedy())]
    assert found == model.detect_language(features).tolist()
    assert len(set(found)) > 1


def test_every_form_of_one_sound_gives_one_result(engine, tmp_path):
    samples = sound(0)
    soundfile.write(path := tmp_path / "a clip.wav", samples, RATE, "FLOAT")
    soundfile.write(stereo := tmp_path / "stereo.wav", np.stack([2 * samples, 0 * samples], 1), RATE, "FLOAT")
    forms = [samples, samples.tolist(), torch.tensor(samples), (samples, RATE), [samples, RATE], path, str(stereo)]
    forms += [{"array": samples, "sampling_rate": RATE}, {"bytes": path.read_bytes(), "path": "gone.wav"}]
    requests = [Request(audio=form) for form in forms]
    requests.append([{"role": "user", "content": [{"type": "audio", "path": str(path)}]}])
    requests.append(Request([{"role": "user", "content": [{"type": "audio"}]}], audio=path))
    first, *others = engine.generate(requests, BeamHF(2), language="en")
    assert_same(others, [first] * len(others))


def test_another_rate_is_resampled(engine):
    soxr, fast = pytest.importorskip("soxr"), sound(1, rate=22050)
    requests = [Request(audio=(fast, 22050)), Request(audio=soxr.resample(fast, 22050, RATE))]
    ours, given = engine.generate(requests, BeamHF(2), language="en")
    assert_same([ours], [given])


def test_token_ids_are_the_decoders_whole_prompt(engine):
    ids = media.whisper_tokens("startoftranscript", "de", "transcribe", "notimestamps")
    named, given = engine.generate([Request(audio=sound(0), language="de"), Request(ids, audio=sound(0))], BeamHF(2))
    assert given.prompt_ids == ids
    assert_same([given], [named])


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"prompt": "a"}, "Whisper needs audio"),
        ({"audio": sound(0, seconds=1.01)}, "long-form audio is not supported"),
        ({"audio": "missing.wav"}, "there is no such file"),
        ({"audio": __file__}, "cannot read the audio"),
        ({"audio": "data:audio/wav;base64,AAAA"}, "only local files"),
        ({"audio": np.zeros(9, np.int16)}, "floating-point samples of one channel, not int16"),
        ({"audio": np.zeros((9, 2))}, "of the shape [9, 2]"),
        ({"audio": np.zeros(0)}, "empty"),
        ({"audio": [[0.0], [0.0, 0.0], [0.0]]}, "cannot read the audio samples"),
        ({"audio": sound(0) * 2**15}, "between -1 and 1"),
        ({"audio": {"array": np.zeros(9)}}, "sampling rate"),
        ({"audio": sound(0), "language": "Klingon"}, "no language 'Klingon'"),
        ({"audio": sound(0), "language": "en", "prompt": [1]}, "language and task cannot be added"),
        ({"audio": sound(0), "prompt": [999]}, "outside the vocabulary"),
        ({"audio": sound(0), "strategy": Guidance(2.0)}, "takes only audio"),
        ({"images": media.picture(0)}, "Whisper takes audio, and no images"),
        ({"prompt": [{"role": "user", "content": [{"type": "video", "path": "a.mp4"}]}]}, "type 'video'"),
    ],
)
def test_a_fault_fails_only_its_own_request(engine, given, cause):
    bad, good = engine.generate([Request(**given), Request(audio=sound(0))], Greedy(), max_new_tokens=2)
    assert cause in bad.error
    assert good.error is None


def test_language_is_refused_for_a_model_that_does_not_hear():
    with pytest.raises(ValueError, match="language and task are for Whisper"):
        Engine(media.vision_model("llava")).generate([[1]], Greedy(), language="en")
