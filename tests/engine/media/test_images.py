"""The forms in which images may come, and the families whose images do more than take the place of tokens."""

import functools

import pytest
import torch
import transformers as hf
from PIL import Image

import decodelab
from decodelab import BeamHF, Engine, Greedy, Request, Speculative
from tests import media
from tests.media import asking, picture
from tests.models import DEVICE, tiny, tiny_config
from tests.references import assert_matches, assert_same


@pytest.fixture(scope="module")
def engine():
    return Engine(media.vision_model("llava"), media.vision_processor("llava"), block_size=4)


def test_every_form_of_one_picture_gives_one_result(engine, tmp_path):
    image, turned = picture(0), Image.Exif()
    image.save(path := tmp_path / "a picture.png")
    turned[0x0112] = 6  # as a camera marks a picture that lies on its side
    image.rotate(90, expand=True).convert("RGBA").save(lying := tmp_path / "lying.png", exif=turned)
    text = {"type": "text", "text": "What?"}
    parts = [{"type": "image", "path": str(path)}, {"type": "image_url", "image_url": {"url": str(path)}}]
    requests = [
        asking("What?", image),
        asking("What?", lying),
        *([{"role": "user", "content": [p, text]}] for p in parts),
    ]
    requests.append(Request([{"role": "user", "content": [{"type": "image"}, text]}], images=[path]))
    requests.append(Request([{"role": "user", "content": "What?"}], images=image))
    requests.append(Request("[user]<image>What?[bot]", images=[image]))
    first, *others = engine.generate(requests, BeamHF(2))
    assert_same(others, [first] * len(others))


@pytest.mark.parametrize("family", ["llava", "idefics3"])
def test_a_later_turn_with_another_picture_equals_hf(family):
    model, processor = media.vision_model(family), media.vision_processor(family)
    first = asking("One?", picture(0))
    later = [*first, {"role": "assistant", "content": [{"type": "text", "text": "So."}]}, *asking("Two?", picture(1))]
    for result, chat in zip(Engine(model, processor).generate([first, later], BeamHF(2)), [first, later], strict=True):
        assert_matches(
            result, media.hf_beams(model, media.vision_inputs(processor, chat), BeamHF(2), max_new_tokens=20)
        )


def test_a_hook_on_the_tower_acts_anew_in_each_call():
    model, processor, shift = media.vision_model("llava"), media.vision_processor("llava"), [0.0]
    model.model.multi_modal_projector.register_forward_hook(lambda _, __, vectors: vectors + shift[0])
    engine, chat = Engine(model, processor), asking("What?", picture(0))
    for shift[0] in (0.0, 3.0):
        expected = media.hf_beams(model, media.vision_inputs(processor, chat), BeamHF(2), max_new_tokens=5)
        assert_matches(engine.generate([chat], BeamHF(2), max_new_tokens=5, keep_cache=True)[0], expected)


@pytest.mark.parametrize("engine_first", [True, False])
def test_a_patched_model_keeps_the_hooks_that_hf_adds_to_its_tower(engine_first):
    """Trainers wrap `forward`, and LLaVA reads its tower's states through hooks that come with its first pass."""
    model, processor = media.vision_model("llava"), media.vision_processor("llava")
    forward = model.forward
    model.forward = functools.wraps(forward)(lambda *unnamed, **named: forward(*unnamed, **named))
    engine = Engine(model, processor)
    engine.generate([asking("What?", picture(0)) if engine_first else "Text"], Greedy(), max_new_tokens=1)
    chat = asking("What?", picture(1))
    expected = media.hf_beams(model, media.vision_inputs(processor, chat), BeamHF(2), max_new_tokens=3)
    assert_matches(engine.generate([chat], BeamHF(2), max_new_tokens=3)[0], expected)


def test_messages_without_images_go_through_the_processors_template_too(engine):
    (result,) = engine.generate([[{"role": "user", "content": "Hi"}]], Greedy(), max_new_tokens=1)
    assert engine.tokenizer.decode(result.prompt_ids) == "[user]Hi[bot]"


def test_a_saved_model_brings_its_processor(engine, tmp_path):
    engine.model.save_pretrained(tmp_path)
    media.vision_processor("llava").save_pretrained(tmp_path)
    chats = [asking("What?", picture(0, (16, 16)))]  # with torchvision, the loaded processor would resize otherwise
    assert_same(Engine.from_pretrained(tmp_path).generate(chats, BeamHF(2)), engine.generate(chats, BeamHF(2)))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"prompt": "No place", "images": picture(0)}, "images"),
        ({"prompt": "<image><image>", "images": picture(0)}, "images"),
        ({"prompt": "<image>", "images": [picture(0), picture(1)]}, "images"),
        ({"prompt": [1, 2], "images": picture(0)}, "must be text or chat messages"),
        ({"prompt": asking("?", "missing.png")}, "there is no such file"),
        ({"prompt": asking("?", __file__)}, "cannot read the image"),
        ({"prompt": asking("?", "data:image/png;base64,AAAA")}, "only local files"),
        ({"prompt": asking("?", picture(0)), "images": picture(1)}, "either all in the messages' parts"),
        ({"prompt": asking("?", None)}, "1 empty parts for images, and the request brings 0"),
        ({"prompt": [{"role": "user", "content": [{"type": "video", "path": "a.mp4"}]}]}, "type 'video'"),
        ({"prompt": asking("?", picture(0)), "strategy": Speculative(tiny(vocab_size=259))}, "the draft model: Llama"),
    ],
)
def test_a_fault_fails_only_its_own_request(engine, given, cause):
    bad, good = engine.generate([Request(**given), asking("?", picture(0))], Greedy(), max_new_tokens=2)
    assert cause in bad.error
    assert good.error is None


def test_an_animation_is_refused(engine, tmp_path):
    picture(0).save(path := tmp_path / "moving.gif", save_all=True, append_images=[picture(1)])
    assert "video is not supported" in engine.generate([asking("?", path)], Greedy())[0].error


def test_a_transparent_background_is_white(engine, tmp_path):
    paths = {tmp_path / "clear.png": (0, 0, 0, 0), tmp_path / "white.png": "white"}
    for path, background in paths.items():
        drawing = Image.new("RGBA", (16, 16), background)
        drawing.paste("black", (2, 2, 9, 9))
        drawing.save(path)
    clear, white = engine.generate([asking("?", path) for path in paths], BeamHF(2), max_new_tokens=3)
    assert_same([clear], [white])


@pytest.mark.parametrize(("mode", "name"), [("I;16", "scan.png"), ("F", "scan.tif")])
def test_pixels_that_would_be_clipped_are_refused(engine, tmp_path, mode, name):
    Image.new(mode, (8, 8), 4000).save(path := tmp_path / name)
    assert "more than 8 bits" in engine.generate([asking("?", path)], Greedy())[0].error


def gemma3():
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.Gemma3Config(
        text_config=tiny_config("gemma3_text"),
        vision_config=tower | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=18,
    )
    return hf.Gemma3ForConditionalGeneration(config), {"pixel_values": torch.randn(1, 3, 8, 8)}, "token_type_ids"


def qwen2_vl():
    text = {"vocab_size": 19, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": None, "eos_token_id": None}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    tower = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
    config = hf.Qwen2VLConfig(text_config=text, vision_config=tower, image_token_id=18)
    images = {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    return hf.Qwen2VLForConditionalGeneration(config), images, "mm_token_type_ids"


@pytest.mark.parametrize(("make", "changed"), [(gemma3, "attention_mask"), (qwen2_vl, "position_ids")])
def test_images_that_change_masks_or_positions_are_refused(make, changed):
    (model, images, types), ids = make(), torch.tensor([[3, 4, 18, 18, 18, 18, 5, 6]])
    inputs = {name: value.to(DEVICE) for name, value in {"input_ids": ids, types: (ids == 18).long(), **images}.items()}
    with pytest.raises(ValueError, match=f"not supported for {type(model).__name__}: they also change the {changed}"):
        decodelab.generate(model.to(DEVICE).eval(), **inputs, max_new_tokens=2)
