"""Whisper and SmolVLM with their real weights, in float32."""

import shutil

import pytest
from PIL import Image, ImageDraw

from decodelab import BeamHF, Engine, Greedy, Request
from decodelab.engine.models.loading import load_processor
from decodelab.experiments.speech_bench import SENTENCES, spoken
from tests.media import asking, hf_beams, vision_inputs
from tests.references import assert_matches, close

pytestmark = [pytest.mark.hub, pytest.mark.slow]


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng speaks the clips")
def test_whisper_tiny_with_five_beams_equals_hf_on_twenty_clips():
    engine = Engine.from_pretrained("openai/whisper-tiny")
    extractor = load_processor(engine.model).feature_extractor
    clips = [spoken(text, extractor.sampling_rate, extractor.n_samples) for text in SENTENCES]
    languages = ["en"] * 17 + [None] * 3
    requests = [Request(audio=clip, language=language) for clip, language in zip(clips, languages, strict=True)]
    results = engine.generate(requests, BeamHF(5), max_new_tokens=64)
    settings = {"num_beams": 5, "max_new_tokens": 64, "return_dict_in_generate": True, "output_scores": True}
    for result, clip, language in zip(results, clips, languages, strict=True):
        features = extractor(clip, sampling_rate=extractor.sampling_rate, return_tensors="pt").input_features
        theirs = engine.model.generate(features.to(engine.model.device), language=language, **settings)
        assert result.prompt_ids + result.outputs[0].token_ids == theirs.sequences[0].tolist()
        assert result.outputs[0].score == close(theirs.sequences_scores.item())


def drawn(shape, colour):
    picture = Image.new("RGB", (320, 240), "white")
    getattr(ImageDraw.Draw(picture), shape)((80, 40, 240, 200), fill=colour)
    return picture


def test_smolvlm_equals_hf_on_pictures_that_share_no_block():
    loaded = Engine.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
    processor = load_processor(model := loaded.model)
    processor.image_processor.do_image_splitting = False  # one tile in place of thirteen
    engine, colours = Engine(model, processor), {"red": "ellipse", "blue": "rectangle", "green": "ellipse"}
    chats = [asking("What colour is the shape?", drawn(shape, colour)) for colour, shape in colours.items()]
    for strategy in (Greedy(), BeamHF(3)):
        results = engine.generate(chats, strategy, max_new_tokens=10, keep_cache=True)
        for result, chat, colour in zip(results, chats, colours, strict=True):
            assert_matches(result, hf_beams(model, vision_inputs(processor, chat), strategy, max_new_tokens=10))
            assert colour in result.outputs[0].text.lower()
    with engine.block_range("0") as one, engine.block_range("1") as other:
        assert not set(one[None].ids) & set(other[None].ids)

    # By default, the engine loads the processor itself, and a picture is cut into tiles.
    wide = asking("What colour is the shape?", drawn("ellipse", "red").resize((640, 120)))
    (result,) = loaded.generate([wide], Greedy(), max_new_tokens=10)
    assert_matches(result, hf_beams(model, vision_inputs(load_processor(model), wide), Greedy(), max_new_tokens=10))
