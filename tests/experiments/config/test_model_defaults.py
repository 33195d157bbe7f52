"""The generation settings that a model ships with."""

import shutil

import pytest
from transformers import GenerationConfig

from decodelab.experiments.runs.folder import read_run
from tests.experiments.commands import files_in, outputs
from tests.models import byte_tokenizer, tiny


@pytest.mark.parametrize("decoding", [[], ["decoding=greedy"]])
def test_a_marian_that_favours_its_pad_gives_none(command, decoding):
    model, tokenizer = tiny("marian", vocab_size=257, eos_token_id=2, pad_token_id=9), byte_tokenizer(chat=False)
    model.final_logits_bias[0, 9] = 8
    shipped = {"bad_words_ids": [[9]], "renormalize_logits": True, "num_beams": 3, "max_length": 7}
    model.generation_config.update(**shipped, forced_eos_token_id=2)
    model.save_pretrained("marian")
    tokenizer.save_pretrained("marian")

    def tokens(folder, *keys):
        status, printed = command("model.name=marian", "data.limit=6", *decoding, *keys, output_dir=folder)
        assert (status, "6 of 6 equal to HF generate" in printed) == (0, True)
        return [line["outputs"][0]["token_ids"] for line in outputs(f"{folder}/outputs.jsonl")]

    assert not any(9 in one for one in tokens("default", "generation.max_new_tokens=6"))
    assert "bad_words_ids" not in read_run("default").metrics["model_settings_not_applied"]
    assert any(9 in one for one in tokens("cleared", "generation.max_new_tokens=6", "generation.bad_words_ids=[]"))
    applied = tokens("applied", "generation.defaults=model")
    for line, ours in zip(outputs("applied/outputs.jsonl"), applied, strict=True):
        source = tokenizer(line["prompt"], return_tensors="pt").input_ids.to(model.device)
        assert ours == model.generate(source, num_beams=1 if decoding else 3, eos_token_id=[2, 0])[0, 1:].tolist()
    assert read_run("applied").metrics["model_settings_not_applied"] == ({"num_beams": 3} if decoding else {})


QWEN = {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.05}
LLAMA_2 = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "max_length": 4096}


@pytest.mark.parametrize(
    ("shipped", "keys", "strategy", "left"),
    [
        (QWEN, (), "temperature=0.7, top_k=20, top_p=0.8", set()),
        (QWEN, ("decoding=sampling", "decoding.top_k=5"), "temperature=0.7, top_k=5, top_p=0.8", {"top_k"}),
        (QWEN, ("decoding.num_beams=2",), "sampling=Sampling(", set()),
        (LLAMA_2, (), "temperature=0.6", {"max_length"}),
        (LLAMA_2, ("decoding=greedy",), "Greedy", {*LLAMA_2}),
        ({"cache_implementation": "hybrid", "output_scores": True, "return_dict_in_generate": True}, (), "Beam", set()),
    ],
)
def test_what_real_checkpoints_ship_is_applied_on_request(command, model_folder, shipped, keys, strategy, left):
    GenerationConfig(**shipped).save_pretrained(shutil.copytree(model_folder, "shipping"))
    assert command("model.name=shipping", "data.limit=1", "generation.defaults=model", *keys)[0] == 0
    metrics = read_run("out").metrics
    assert (strategy in metrics["strategy"], set(metrics["model_settings_not_applied"])) == (True, left)


def test_a_strategy_that_the_model_chose_is_not_mixed_with_the_users(command, model_folder):
    GenerationConfig(**QWEN).save_pretrained(shutil.copytree(model_folder, "shipping"))
    run = "model.name=shipping", "data.limit=1", "generation.defaults=model", "parity.limit=0"
    command(*run)
    before = files_in("out")
    assert (command(*run, "decoding=beam_hf")[0], files_in("out")) == (2, before)
