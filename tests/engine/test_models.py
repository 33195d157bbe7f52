import random

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM

from decodelab import BeamHF, BeamLegacy, Engine, Greedy, Request
from decodelab.kernels import backend
from tests.models import DEVICE, FAMILIES, shared, tiny, tiny_config
from tests.references import assert_right, hf_outputs, random_prompt


def assert_equals_hf(engine, longest=40, new=8):
    rng = random.Random(0)
    strategies = [BeamHF(3, num_return_sequences=3), Greedy(), BeamLegacy(2)]
    requests = [Request(random_prompt(rng, longest), s, max_new_tokens=new, eos_token_id=[2]) for s in strategies]
    results = engine.generate(requests)
    for request, result in zip(requests, results, strict=True):
        assert_right(engine.model, request, result)
    return [result.outputs[0].logprob for result in results]


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **settings}}


VARIANTS = {
    "head 80, group 3": ("llama", {"head_dim": 80, "num_attention_heads": 6, "hidden_size": 48}),
    "head 96, group 7": ("qwen2", {"head_dim": 96, "num_attention_heads": 14, "hidden_size": 28}),
    "head 256": ("qwen3", {"head_dim": 256, "num_attention_heads": 2}),
    "biases, tied head": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "gelu": ("llama", {"hidden_act": "gelu"}),
    "scale by layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True}),
    "yarn": ("qwen2", rope("yarn", factor=4.0, original_max_position_embeddings=64)),
    "llama3": (
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32),
    ),
    "dynamic": ("llama", rope("dynamic", factor=2.0)),
    "qwen2 experts": ("qwen2_moe", {}),
    "qwen3 experts": ("qwen3_moe", {}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_of_the_families_equal_hf(variant):
    family, changes = VARIANTS[variant]
    assert_equals_hf(Engine(tiny(family, **changes)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about padding rows
@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_the_triton_kernels_give_hfs_results(family, triton, monkeypatch):
    monkeypatch.setattr(backend, "choose", lambda device: triton)
    monkeypatch.setattr("decodelab.kernels.attention_triton._PROGRAMS", 32)  # the interpreter runs them one by one
    assert_equals_hf(Engine(shared(family)), longest=20, new=4)


def test_a_model_on_the_cpu_runs_there_on_any_machine():
    assert_equals_hf(Engine(tiny("qwen2").cpu()))


def test_longrope_stops_at_its_original_length():
    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    engine = Engine(tiny(**rope("longrope", factor=4.0, original_max_position_embeddings=64, **factors)))
    assert_equals_hf(engine)
    assert "context of 64" in engine.generate([[1] * 60], Greedy())[0].error


@pytest.mark.parametrize("family", FAMILIES)
def test_the_callers_model_is_left_as_it_was(family, tmp_path):
    model = tiny(family)
    before = hf_outputs(model, [1, 2, 3], BeamHF(3), max_new_tokens=8)
    weights, config = {name: value.clone() for name, value in model.state_dict().items()}, model.config.to_dict()
    classes = [type(module) for module in model.modules()]

    model.train()  # the engine must neither use its dropout nor change its mode
    with torch.inference_mode():
        (result,) = Engine(model).generate([[1, 2, 3]], BeamHF(3), max_new_tokens=8)
    assert result.outputs[0].token_ids == before[0][0]
    assert all(module.training for module in model.modules())

    assert hf_outputs(model.eval(), [1, 2, 3], BeamHF(3), max_new_tokens=8) == before
    assert (model.config.to_dict(), model.config._attn_implementation) == (config, "eager")
    assert [type(module) for module in model.modules()] == classes
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE).state_dict(), weights, atol=0, rtol=0
    )


def adamw_step(model):
    optimiser, ids = (
        torch.optim.AdamW(model.parameters(), lr=0.05, fused=True),
        torch.tensor([[1, 2, 3]], device=DEVICE),
    )
    model(ids, labels=ids).loss.backward()
    optimiser.step()


def attention(model):
    return model.model.layers[0].self_attn


class Adapter(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.scale = base, 2.0

    def forward(self, x):
        return self.base(x) * self.scale


CHANGES = {
    "fused AdamW": adamw_step,
    "through .data": lambda model: attention(model).k_proj.weight.data.mul_(-1),
    "new data": lambda model: setattr(attention(model).v_proj.weight, "data", attention(model).v_proj.weight.data * 2),
    "loaded": lambda model: model.load_state_dict(tiny(seed=1).state_dict()),
    "assigned": lambda model: model.load_state_dict(tiny(seed=1).state_dict(), assign=True),
    "rounded": lambda model: model.bfloat16().float(),
    "setting": lambda model: setattr(attention(model), "scaling", 2.0),
    "config": lambda model: setattr(model.config, "num_hidden_layers", 1),
    "adapter": lambda model: setattr(attention(model), "q_proj", Adapter(attention(model).q_proj)),
    "hook": lambda model: model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, __, out: out * 3),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_is_noticed(change):
    engine = Engine(tiny())
    before = assert_equals_hf(engine)
    CHANGES[change](engine.model)
    assert assert_equals_hf(engine) != before


def test_a_switch_inside_an_adapter_is_noticed():
    model = tiny()
    CHANGES["adapter"](model)
    engine = Engine(model)
    before = assert_equals_hf(engine)
    attention(model).q_proj.scale = 0.5
    assert assert_equals_hf(engine) != before


def test_a_second_engine_shares_the_merged_weights():
    model = tiny()
    first = Engine(model)
    places = [parameter.data_ptr() for parameter in model.parameters()]
    assert_equals_hf(Engine(model))
    assert_equals_hf(first)
    assert [parameter.data_ptr() for parameter in model.parameters()] == places


def test_a_model_made_in_inference_mode_runs():
    with torch.inference_mode():
        model = tiny()
    assert_equals_hf(Engine(model))


def test_a_forward_method_bound_to_the_original_is_refused():
    model = tiny()
    attention(model).forward = attention(model).forward
    with pytest.raises(ValueError, match="1 of LlamaForCausalLM's 2 layers used the paged attention"):
        Engine(model).generate([[1, 2]], Greedy())


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: tiny("mistral"), ValueError, "model type 'mistral'; supported: gpt2, llama"),
        (lambda: tiny("qwen2", use_sliding_window=True, max_window_layers=1), ValueError, "sliding-window"),
        (lambda: tiny("qwen3_moe", use_sliding_window=True), ValueError, "sliding-window"),
        (lambda: tiny("gpt2", add_cross_attention=True), ValueError, "cross-attention"),
        (lambda: AutoModel.from_config(tiny_config()), ValueError, "LlamaModel has no language-model head"),
        (lambda: tiny().double(), ValueError, "float64"),
        (lambda: tiny().to("meta"), ValueError, "CPU or one GPU, not meta"),
        (lambda: "gpt2", TypeError, "expected a transformers model, not str"),
    ],
)
def test_an_unsupported_model_is_refused_with_the_reason(make, error, message):
    with pytest.raises(error, match=message):
        Engine(make())


def test_a_folder_loads_in_float32_and_needs_no_tokenizer(tmp_path):
    tiny().bfloat16().save_pretrained(tmp_path)
    with Engine.from_pretrained(tmp_path) as engine:
        assert (engine.model.dtype, engine.model.device.type, engine.tokenizer) == (torch.float32, DEVICE.type, None)
        assert_equals_hf(engine)
    assert Engine.from_pretrained(tmp_path, dtype="bfloat16", device="cpu").model.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("folder", "options", "error", "message"),
    [
        ("absent", {}, OSError, "absent.*no such folder"),
        ("", {}, OSError, "no usable config.json"),
        ("", {"dtype": "int8"}, ValueError, "dtype must be one of float32"),
        ("", {"device": "tpu"}, ValueError, "device must be cpu, cuda"),
        ("", {"device": "cuda:99"}, ValueError, "not available"),
    ],
)
def test_loading_names_what_is_wrong(tmp_path, folder, options, error, message):
    with pytest.raises(error, match=message):
        Engine.from_pretrained(tmp_path / folder, **options)


def test_a_damaged_or_incomplete_checkpoint_is_refused(tmp_path):
    AutoModel.from_config(tiny_config()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"lacks weights.*lm_head"):
        Engine.from_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"short")
    with pytest.raises(OSError, match="cannot load the weights"):
        Engine.from_pretrained(tmp_path)
