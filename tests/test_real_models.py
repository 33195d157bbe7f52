"""Parity on pretrained models and real text, in float32."""

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from decodelab import BeamHF, BeamLegacy, Engine, Greedy, Request
from decodelab.experiments.data import read_prompts
from decodelab.experiments.settings import DataSettings
from tests.models import DEVICE
from tests.references import assert_matches, hf_outputs, shrinking_beam

pytestmark = pytest.mark.hub


@pytest.mark.parametrize(
    ("name", "eos"),
    [("distilbert/distilgpt2", 50256), ("HuggingFaceTB/SmolLM2-135M", 0), ("HuggingFaceTB/SmolLM2-135M-Instruct", 2)],
)
def test_real_prompts_give_hfs_tokens_and_scores(name, eos):
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32", attn_implementation="eager").to(DEVICE)
    tokenizer = AutoTokenizer.from_pretrained(name)
    texts = [*read_prompts(DataSettings(None, None, 3)), "Thank you for reading. All rights reserved."]
    prompts = [[{"role": "user", "content": text}] for text in texts] if tokenizer.chat_template else texts
    strategies = [Greedy(), BeamHF(4, num_return_sequences=4), BeamHF(3, 2.0, "never", 2)]
    requests = [Request(prompt, strategy) for prompt in prompts for strategy in strategies]
    engine = Engine(model, tokenizer)

    results = engine.generate(requests, max_new_tokens=12)

    for request, result in zip(requests, results, strict=True):
        assert_matches(result, hf_outputs(model, result.prompt_ids, request.strategy, [eos], max_new_tokens=12))
    assert any(output.token_ids[-1] == eos for result in results for output in result.outputs)
    (legacy,) = engine.generate(prompts[-1:], BeamLegacy(3, 3), max_new_tokens=4)
    assert_matches(legacy, shrinking_beam(model, legacy.prompt_ids, BeamLegacy(3, 3), 4, [eos]))


def test_a_word_of_several_tokens_bare_and_one_after_a_space_is_banned_in_both_spellings():
    engine = Engine.from_pretrained("distilbert/distilgpt2")
    bare, spaced = (engine.tokenizer(form).input_ids for form in ("television", " television"))
    assert (len(bare), len(spaced)) == (2, 1)
    for spelling in (bare, spaced):
        lure = {
            "sequence_bias": {tuple(spelling[: n + 1]): 100.0 * (n + 1) for n in range(len(spelling))},
            "max_new_tokens": 4,
        }
        assert "television" in engine.generate(["I watch"], Greedy(), **lure)[0].outputs[0].text
        assert (
            "television"
            not in engine.generate(["I watch"], Greedy(), bad_words=["television"], **lure)[0].outputs[0].text
        )
