import random

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from decodelab import BeamHF, BeamLegacy, Engine, Greedy, Request
from decodelab.kernels import backend
from tests.models import DEVICE, FAMILIES, SEQ2SEQ, shared, tiny, tiny_config
from tests.references import assert_right, close, hf_outputs, next_logprobs, random_prompt, token_logprobs
from tests.sweeps import sweep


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
    "window in the mask alone": ("qwen2_moe", {"use_sliding_window": True, "sliding_window": 4}),
    "linear, past its length": ("llama", {"max_position_embeddings": 28, **rope("linear", factor=2.0)}),
    "qwen3 experts": ("qwen3_moe", {}),
    "qwen2, mixed windows": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "gated t5": ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    **{family: (family, {}) for family in ("mistral", "mixtral", "gemma2", "gemma3_text", "gpt_oss", "phi3")},
    **{family: (family, {}) for family in ("gpt_neox", "opt", "deepseek_v32", *SEQ2SEQ)},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_of_the_families_equal_hf(variant):
    family, changes = VARIANTS[variant]
    engine = Engine(tiny(family, **changes), block_size=4, chunk_size=16)
    assert_equals_hf(engine, new=14)
    assert (
        engine.stats.graphs
        or DEVICE.type == "cpu"
        or family in ("deepseek_v32", "gpt_oss", "mixtral")
        or "moe" in family
    )


def test_gemma_3_with_a_vision_tower_runs_on_text():
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 32,
    }
    config = AutoConfig.for_model(
        "gemma3",
        text_config=tiny_config("gemma3_text").to_dict(),
        vision_config=vision,
        mm_tokens_per_image=4,
        initializer_range=0.3,
    )
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(DEVICE).eval()
    assert_equals_hf(Engine(model))
    assert model.config.text_config._attn_implementation == "eager"


def test_the_indexer_decides_the_result():
    """So the parity test of DeepSeek V3.2 could not pass with dense attention."""
    assert assert_equals_hf(Engine(tiny("deepseek_v32"))) != assert_equals_hf(
        Engine(tiny("deepseek_v32", index_topk=99))
    )


@pytest.mark.parametrize("length", [2, 3, 4, 5])
def test_a_token_sees_itself_and_three_before_it_in_a_window_of_four(length):
    model, prompt = tiny("mistral", sliding_window=4, num_hidden_layers=1), [3, 1, 4, 1, 5][:length]
    (result,) = Engine(model, block_size=2).generate([prompt], Greedy(), max_new_tokens=6)
    tokens = prompt + result.outputs[0].token_ids
    # With one layer and rotary positions, a token's logits are those of its window alone.
    alone = [next_logprobs(model, tokens[max(0, i - 4) : i])[tokens[i]] for i in range(length, len(tokens))]
    assert result.outputs[0].token_logprobs == close(alone)
    assert_right(model, Request(prompt, Greedy(), max_new_tokens=6), result)


def test_an_encoder_runs_once_and_all_beams_share_its_keys():
    model, passes = tiny("bart"), []
    model.get_encoder().layers[0].register_forward_hook(lambda _, __, out: passes.append(out.shape[:2]))
    engine = Engine(model, block_size=4)
    (result,) = engine.generate([list(range(2, 18))], BeamHF(8), max_new_tokens=5)
    assert passes == [(1, 16)]
    assert engine.stats.peak_by_window["source"] == 16
    assert (result.prompt_ids, result.stats.prompt_tokens) == (list(range(2, 18)), 16)


def test_an_encoder_decoders_source_and_output_each_have_the_context():
    engine = Engine(tiny("bart", max_position_embeddings=20))
    requests = [Request([2] * length, max_new_tokens=new) for length, new in [(20, 19), (21, 2), (2, 20)]]
    fits, source, output = engine.generate(requests, Greedy())
    assert fits.error is None
    assert "21 tokens exceed the model's context of 20" in source.error
    assert [(len(one.token_ids), one.finish_reason) for one in output.outputs] == [(19, "length")]


@pytest.mark.parametrize("family", SEQ2SEQ)
def test_an_encoder_decoder_scores_continuations_and_forces_tokens(family):
    model, options = shared(family), {"forced_bos_token_id": 5, "forced_eos_token_id": 2, "no_repeat_ngram_size": 2}
    request = Request([4, 5, 6, 4], BeamHF(3), max_new_tokens=7, eos_token_id=[2], **options)
    engine = Engine(model)
    assert_right(model, request, engine.generate(request)[0])
    (result,) = engine.score([[4, 5, 6]], [[7, 8, 9]])
    assert result.outputs[0].token_logprobs == close(token_logprobs(model, [4, 5, 6], [7, 8, 9]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about padding rows
@pytest.mark.parametrize("family", sweep(["gpt2", "qwen3", "t5"], quick=["qwen3"]))
def test_the_triton_kernels_give_hfs_results(family, triton, monkeypatch):
    monkeypatch.setattr(backend, "choose", lambda device: triton)
    if DEVICE.type == "cpu":  # the interpreter runs programs one by one; the kernels' own tests split their work
        monkeypatch.setattr("decodelab.kernels.attention_triton._PROGRAMS", 1)
        monkeypatch.setattr("decodelab.kernels.checksum_triton._SHARES", 1)
    assert_equals_hf(Engine(shared(family)), longest=20, new=3 if DEVICE.type == "cpu" else 8)


def test_a_model_on_the_cpu_runs_there_on_any_machine():
    assert_equals_hf(Engine(tiny("qwen2").cpu()))


def test_longrope_stops_at_its_original_length():
    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    engine = Engine(tiny(**rope("longrope", factor=4.0, original_max_position_embeddings=64, **factors)))
    assert_equals_hf(engine)
    error = engine.generate([[1] * 60], Greedy())[0].error
    assert all(part in error for part in ("context of 64", "longrope", 'backend="reference"'))


@pytest.mark.parametrize("family", [*FAMILIES, "deepseek_v32", "bart"])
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
    torch.testing.assert_close(type(model).from_pretrained(tmp_path).to(DEVICE).state_dict(), weights, atol=0, rtol=0)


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
    "rotary": lambda model: model.model.rotary_emb.inv_freq.mul_(2),
    "rounded": lambda model: model.bfloat16().float(),
    "setting": lambda model: setattr(attention(model), "scaling", 2.0),
    "config": lambda model: setattr(model.config, "num_hidden_layers", 1),
    "adapter": lambda model: setattr(attention(model), "q_proj", Adapter(attention(model).q_proj)),
    "hook": lambda model: model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, __, out: out * 3),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_is_noticed(change, monkeypatch):
    """Neither a reused block nor, on a CPU, a packed weight may be stale."""
    monkeypatch.setattr("decodelab.kernels.linear._PACKED_SIZE", 1)
    engine = Engine(tiny(), block_size=4)
    before = assert_equals_hf(engine)
    CHANGES[change](engine.model)
    assert assert_equals_hf(engine) != before


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_packed_weights_follow_an_edit_also_without_reuse(family, monkeypatch):
    monkeypatch.setattr("decodelab.kernels.linear._PACKED_SIZE", 1)
    engine = Engine(tiny(family), reuse=False)
    before = assert_equals_hf(engine)
    engine.model.lm_head.weight.data.neg_()
    assert assert_equals_hf(engine) != before


def test_a_switch_inside_an_adapter_is_noticed():
    model = tiny()
    CHANGES["adapter"](model)
    engine = Engine(model)
    before = assert_equals_hf(engine)
    attention(model).q_proj.scale = 0.5
    assert assert_equals_hf(engine) != before


def test_a_model_made_in_inference_mode_runs():
    with torch.inference_mode():
        model = tiny()
    assert_equals_hf(Engine(model))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: tiny("mamba"), ValueError, "recurrent layers.*backend=.reference"),
        (lambda: tiny("gemma3_text", use_bidirectional_attention=True), ValueError, "not causal"),
        (lambda: tiny("gpt2", add_cross_attention=True), ValueError, "cross-attention"),
        (lambda: AutoModel.from_config(tiny_config()), ValueError, "LlamaModel has no language-model head"),
        (lambda: tiny().double(), ValueError, "float64"),
        (lambda: tiny().to("meta"), ValueError, "CPU or one GPU, not on meta"),
        (lambda: "gpt2", TypeError, "expected a transformers model, not str"),
    ],
)
def test_an_unsupported_model_is_refused_with_the_reason(make, error, message):
    with pytest.raises(error, match=message):
        Engine(make())


def test_an_unknown_attention_argument_is_refused_by_name():
    class Gated(type(attention(shared()))):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs, gate=0.5)

    model = tiny()
    attention(model).__class__ = Gated
    with pytest.raises(ValueError, match=r"unknown argument 'gate'.*backend=.reference"):
        Engine(model)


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
