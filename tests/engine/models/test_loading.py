import builtins
import json

import pytest
import torch
from transformers import AutoModelForCausalLM, dynamic_module_utils

from decodelab import Engine, Greedy, Speculative
from decodelab.engine.models import loading
from tests.models import DEVICE, byte_tokenizer, save_text_model, tiny

CODE = """
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

class OwnTokenizer(PreTrainedTokenizerFast):
    pass
"""
OWN = {
    "config.json": {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"},
    },
    "tokenizer_config.json": {
        "tokenizer_class": "OwnTokenizer",
        "auto_map": {"AutoTokenizer": [None, "own.OwnTokenizer"]},
    },
}


@pytest.mark.parametrize("file", OWN)
def test_code_that_comes_with_a_model_runs_only_if_trusted_and_nothing_is_asked(file, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(builtins, "input", lambda question: asked.append(question) or "n")
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    plain, own = save_text_model(tmp_path / "plain"), save_text_model(tmp_path / "own")
    (own / "own.py").write_text(CODE)
    (own / file).write_text(json.dumps(json.loads((own / file).read_text()) | OWN[file]))

    def drafted(**trust):
        return Engine.from_pretrained(plain, backend="reference", **trust).generate("a", Speculative(own))

    for load in drafted, lambda: Engine.from_pretrained(own, backend="reference"):
        with pytest.raises(OSError, match="pass trust_remote_code=True"):
            load()
    assert asked == []
    engine = Engine.from_pretrained(own, backend="reference", trust_remote_code=True)
    assert "Own" in type(engine.model).__name__ + type(engine.tokenizer).__name__
    assert drafted(trust_remote_code=True)[0].error is None


def test_the_automatic_dtype_is_the_checkpoints_on_a_gpu_and_float32_on_a_cpu(tmp_path):
    tiny().half().save_pretrained(tmp_path)
    assert Engine.from_pretrained(tmp_path).model.dtype == torch.float32
    expected = torch.float32 if DEVICE.type == "cpu" else torch.float16
    assert Engine.from_pretrained(tmp_path, dtype="auto").model.dtype == expected


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), torch.float32), ((8, 0), torch.bfloat16)])
def test_the_automatic_dtype_is_bfloat16_only_on_a_gpu_that_has_it(capability, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert loading._auto_dtype(torch.bfloat16, torch.device("cuda")) == dtype


def tuned(folder, rows=257, padding=None, tied=False, saves="auto", **settings):
    """A base, and an adapter for it with two more tokens."""
    peft = pytest.importorskip("peft", reason="PEFT is not installed")
    tokenizer = byte_tokenizer()
    for part in tiny(vocab_size=rows, tie_word_embeddings=tied), tokenizer:
        part.save_pretrained(folder / "base")
    model = AutoModelForCausalLM.from_pretrained(folder / "base")
    tokenizer.add_tokens(["<a>", "<b>"])
    model.resize_token_embeddings(len(tokenizer), padding, mean_resizing=False)
    settings = {"target_modules": ["q_proj"], "init_lora_weights": False, "task_type": "CAUSAL_LM"} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, **settings)).to(DEVICE).eval()
    model.save_pretrained(folder / "lora", save_embedding_layers=saves)
    tokenizer.save_pretrained(folder / "lora")
    return model


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"padding": 64},
        {"rows": 320},
        {"tied": True},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        {"trainable_token_indices": [257, 258]},
        {"trainable_token_indices": {"embed_tokens": [257, 258]}, "tied": True, "saves": False},
    ],
    ids=str,
)
def test_an_adapter_brings_its_added_tokens(settings, tmp_path):
    model, ids = tuned(tmp_path, **settings), torch.tensor([[257, 258]], device=DEVICE)
    expected = model.generate(input_ids=ids, max_new_tokens=6)[0, 2:].tolist()
    for tokenizer in tmp_path / "lora", None:
        engine = Engine.from_pretrained(tmp_path / "base", adapter=tmp_path / "lora", tokenizer=tokenizer)
        (result,) = engine.generate("<a><b>", Greedy(), max_new_tokens=6, ignore_eos=True)
        assert (result.prompt_ids, result.outputs[0].token_ids) == ([257, 258], expected)


def test_an_adapter_that_lacks_its_new_tokens_embeddings_is_refused(tmp_path):
    tuned(tmp_path, trainable_token_indices=[257, 258], saves=False)
    with pytest.raises(OSError, match="would be random"):
        Engine.from_pretrained(tmp_path / "base", adapter=tmp_path / "lora")
