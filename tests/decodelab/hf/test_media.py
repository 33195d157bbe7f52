"""The drop-in with `inputs_embeds`, `input_features` and `pixel_values`, against `model.generate`."""

import functools

import pytest
import torch

import decodelab
from tests import media
from tests.media import asking, picture, sound
from tests.models import DEVICE, shared, tiny

MASK = torch.tensor([[1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1]], device=DEVICE)
VECTORS = torch.randn(2, 6, 32, generator=torch.Generator().manual_seed(0)).to(DEVICE)
IDS = torch.tensor([[4, 5, 6, 7, 8, 9], [0, 0, 9, 3, 9, 2]], device=DEVICE)
FULL = {"return_dict_in_generate": True, "output_scores": True}
whisper = functools.cache(media.whisper)


def by_length(ids, scores):
    return scores + 0.5 * (torch.arange(scores.shape[1], device=scores.device) % (2 + ids.shape[1]) == 0)


def assert_as_hf(model, *inputs, **settings):
    theirs = model.generate(*inputs, **settings)
    ways = (
        functools.partial(decodelab.generate, model),
        functools.partial(model.generate, custom_generate=decodelab.generate),
    )
    for generate in ways:
        ours = generate(*inputs, **settings)
        if isinstance(theirs, torch.Tensor):
            assert ours.tolist() == theirs.tolist()
        else:
            assert ours.sequences.tolist() == theirs.sequences.tolist()
            torch.testing.assert_close(ours.sequences_scores, theirs.sequences_scores, atol=1e-4, rtol=1e-4)
            torch.testing.assert_close(ours.scores[:2], theirs.scores[:2], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_new_tokens": 8, "repetition_penalty": 1.6, "no_repeat_ngram_size": 2},
        {"max_length": 13, "min_length": 10, "num_beams": 3, "num_return_sequences": 2, **FULL},
        {"max_new_tokens": 6, "logits_processor": [by_length], "begin_suppress_tokens": list(range(9))},
    ],
)
@pytest.mark.parametrize(("family", "ids"), [("llama", {}), ("llama", {"input_ids": IDS}), ("t5", {})])
def test_inputs_embeds(family, ids, settings):
    ends = {"eos_token_id": [3, 12], "pad_token_id": 0}
    assert_as_hf(shared(family), inputs_embeds=VECTORS, attention_mask=MASK, **ids, **ends, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"language": ["fr", "de", "en"], "task": "translate", "num_beams": 3},
        {"language": "en", "num_beams": 2, "max_new_tokens": 5, **FULL},
        {"prompt_ids": torch.tensor([263, 70, 71], device=DEVICE), "logits_processor": [by_length]},
        {"decoder_input_ids": torch.tensor([[70, 71]] * 3, device=DEVICE)},
        {"do_sample": True, "temperature": 1e-4, "num_return_sequences": 2},
    ],
)
def test_whisper(settings):
    assert_as_hf(whisper(), media.features_of(sound(0), sound(1), sound(2)), **settings)


@pytest.mark.parametrize("settings", [{}, {"num_beams": 3, **FULL}])
@pytest.mark.parametrize("family", ["llava", "idefics3"])
def test_images_in_a_padded_batch(family, settings):
    chats = asking("What?", picture(0)), asking("And these two?", picture(1), picture(2))
    inputs = media.vision_inputs(media.vision_processor(family), *chats)
    assert_as_hf(media.vision_model(family), **inputs, max_new_tokens=6, **settings)


@pytest.mark.parametrize("beams", [1, 2])
def test_hooked_models(beams):
    chats = asking("What?", picture(0)), asking("And this?", picture(1))
    for model, inputs in (
        (tiny(), {"inputs_embeds": VECTORS, "attention_mask": MASK}),
        (media.whisper(), {"input_features": media.features_of(sound(0), sound(1))}),
        (media.vision_model("llava"), media.vision_inputs(media.vision_processor("llava"), *chats)),
    ):
        model.get_decoder().layers[0].register_forward_hook(lambda _, __, hidden: hidden + 0.3)
        assert_as_hf(model, **inputs, max_new_tokens=5, num_beams=beams)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"input_features": torch.zeros(1, 8, 51)}, "long-form audio"),
        ({"input_features": torch.zeros(1, 9, 50)}, r"features of the shape \[8, 50\]"),
        ({"return_timestamps": True}, "without timestamps"),
        ({"no_speech_threshold": 0.6}, "no_speech_threshold"),
        ({"temperature": (0.0, 0.2)}, "fallback"),
        ({"do_sample": True}, "needs a temperature"),
        ({"language": ["en", "fr"]}, "a list of 1"),
        ({"task": "sing"}, "task"),
        ({"max_new_tokens": 21}, "exceed Whisper's context"),
        ({"pixel_values_videos": torch.ones(1)}, "no video"),
    ],
)
def test_what_whisper_is_not_served_with_is_refused_by_name(settings, cause):
    with pytest.raises(ValueError, match=cause):
        decodelab.generate(whisper(), **{"input_features": media.features_of(sound(0))} | settings)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"input_ids": IDS, "language": "en"}, "language is for Whisper"),
        ({"input_ids": IDS, "pixel_values": torch.ones(2, 3, 4, 4)}, "takes no pixel_values"),
        ({"input_ids": IDS[:, :3], "inputs_embeds": VECTORS}, "input_ids of the shape"),
        ({"inputs_embeds": VECTORS, "max_length": 6}, "leaves no room"),
    ],
)
def test_what_a_text_model_cannot_take_is_refused_by_name(settings, cause):
    with pytest.raises(ValueError, match=cause):
        decodelab.generate(shared(), **settings)


def test_a_strategy_with_several_outputs_is_refused_inside_whispers_own_generate():
    features, settings = media.features_of(sound(0)), {"strategy": decodelab.StochasticBeam(2), "max_new_tokens": 2}
    assert len(decodelab.generate(whisper(), features, return_dict_in_generate=True, **settings).sequences) == 2
    with pytest.raises(ValueError, match="one output for each clip, and StochasticBeam gives 2"):
        whisper().generate(features, custom_generate=decodelab.generate, **settings)
