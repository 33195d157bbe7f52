"""`Request(inputs_embeds=)`."""

import pytest
import torch

from decodelab import BeamHF, Engine, Greedy, Guidance, Request, Speculative, program
from tests import media
from tests.any_model import any_model
from tests.models import DEVICE, byte_tokenizer, shared, tiny
from tests.references import assert_matches, assert_same

IDS = [5, 1, 7, 7, 2, 9, 4, 3, 11]


def embedded(model, ids):
    return model.get_input_embeddings()(torch.tensor(ids, device=DEVICE))


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text", "bart"])
def test_a_prompts_own_embeddings_give_its_outputs_beside_other_prompts(family):
    model, rules = shared(family), {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "max_new_tokens": 8}
    prompts = [
        IDS,
        Request(IDS, inputs_embeds=embedded(model, IDS)),
        [4],
        Request([4], inputs_embeds=embedded(model, [4])),
    ]
    results = Engine(model, block_size=4).generate(prompts, BeamHF(3), **rules)
    assert_same(results[1::2], results[::2])


@program
async def in_pieces(node):
    while not node.finished:
        (node,) = await node.generate(max_new_tokens=2)
    return node


def test_without_a_prompt_no_rule_sees_one():
    model, vectors = shared(), embedded(shared(), IDS) + 0.1
    rules = {"repetition_penalty": 3.0, "no_repeat_ngram_size": 1, "max_new_tokens": 19}
    expected = media.hf_beams(model, {"inputs_embeds": vectors[None]}, Greedy(), **rules)
    for strategy in (Greedy(), in_pieces()):
        seen = []

        def look(ids, scores, seen=seen):
            seen.append(ids.shape[1])
            return scores

        (result,) = Engine(model).generate([Request(inputs_embeds=vectors)], strategy, logits_processor=look, **rules)
        assert_matches(result, expected)
        assert (result.prompt_ids, seen) == ([], list(range(19)))


def test_the_text_is_the_outputs_alone():
    tokenizer = byte_tokenizer()
    model = tiny(vocab_size=len(tokenizer))
    request = Request(inputs_embeds=embedded(model, IDS)[None])
    (result,) = Engine(model, tokenizer).generate([request], Greedy(), stop_strings="<end>", ignore_eos=True)
    assert result.outputs[0].text == tokenizer.decode(result.outputs[0].token_ids, skip_special_tokens=True)


def test_prompts_share_the_blocks_before_their_first_other_vector():
    model = shared()
    engine, vectors = Engine(model, block_size=4), embedded(model, IDS + IDS)
    engine.generate([Request(inputs_embeds=vectors)], Greedy())
    other = vectors.clone()
    other[9] += 1e-3
    assert engine.generate([Request(inputs_embeds=other)], Greedy())[0].stats.cached_tokens == 8


def test_generated_tokens_are_not_taken_for_vectors_that_have_their_ids():
    model = media.vision_model("llava")
    processor, image = media.vision_processor("llava"), model.config.image_token_id
    engine = Engine(model, processor, block_size=4)
    forced = {"sequence_bias": [[processor.tokenizer.encode("abcde"[i : i + 2]), 99.0] for i in range(4)]}
    forced["sequence_bias"] += [[[*processor.tokenizer.encode("e"), image], 99.0], [[image, image], 99.0]]
    (first,) = engine.generate(["a"], Greedy(), max_new_tokens=24, **forced)
    assert first.outputs[0].token_ids[4:] == [image] * 20
    request = Request("abcde<image>?", images=media.picture(0))
    (again,), (fresh,) = (one.generate([request], BeamHF(2)) for one in (engine, Engine(model, processor)))
    assert_same([again], [fresh])
    assert again.stats.cached_tokens == 4


def test_a_companion_with_a_prompt_of_its_own_gets_no_vectors():
    model, strategy = shared(), Guidance(2.0, negative_prompt=[3, 4, 5, 6])
    plain, fed = Engine(model).generate([IDS, Request(inputs_embeds=embedded(model, IDS))], strategy)
    assert_same([fed], [plain])


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"inputs_embeds": torch.zeros(3, 31)}, "vectors of 31 numbers, and LlamaForCausalLM takes 32"),
        ({"inputs_embeds": torch.zeros(3, 32), "prompt": [1, 2]}, "3 vectors, and the prompt 2 tokens"),
        ({"inputs_embeds": torch.zeros(0, 32)}, "is empty"),
        ({"inputs_embeds": torch.full((3, 32), torch.nan)}, "NaN"),
        ({"inputs_embeds": torch.zeros(300, 32)}, "300 tokens exceed"),
        ({"inputs_embeds": torch.zeros(300, 32), "truncate_prompt": "left"}, "cannot cut one with inputs_embeds"),
        ({"inputs_embeds": torch.zeros(3, 32), "audio": [0.0]}, "both inputs_embeds and audio"),
        ({"inputs_embeds": torch.zeros(3, 32), "strategy": Speculative(tiny(seed=1))}, "nothing to the draft model"),
        ({"audio": [0.0]}, "audio is supported only for Whisper"),
        ({"images": media.picture(0), "prompt": "?"}, "LlamaForCausalLM takes no images"),
    ],
)
def test_a_fault_fails_only_its_own_request(given, cause):
    bad, good = Engine(shared()).generate([Request(**given), IDS], Greedy(), max_new_tokens=2)
    assert cause in bad.error
    assert good.error is None


@pytest.mark.parametrize("given", [[[0.0]], torch.zeros(2, 3, dtype=torch.int64), torch.zeros(3), torch.zeros(2, 3, 4)])
def test_what_is_no_list_of_vectors_raises(given):
    with pytest.raises((TypeError, ValueError), match="inputs_embeds must"):
        Request(inputs_embeds=given)


def test_a_model_that_also_reads_the_ids_is_refused():
    request = Request(inputs_embeds=torch.zeros(3, 32))
    (result,) = Engine(any_model("gemma3n_text").to(DEVICE)).generate([request], Greedy())
    assert "reads a token's id beside its input embedding" in result.error
