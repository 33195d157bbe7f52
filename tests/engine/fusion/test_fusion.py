"""What is fused in transformers' own models, and that they then compute what they did."""

import copy
import dataclasses
from collections import Counter
from contextlib import ExitStack

import pytest
import torch
from transformers.activations import ACT2FN

from decodelab import BeamHF, Engine, Greedy, Request
from decodelab.engine.fusion.modules import FusedLayer
from decodelab.kernels import backend
from decodelab.kernels.experts import MOST_ROWS
from tests.any_model import any_model
from tests.models import DEVICE, tiny
from tests.references import assert_matches, assert_right, close, hf_outputs, token_logprobs

REQUEST = Request([3, 1, 4, 1, 5, 9, 2, 6], BeamHF(2), max_new_tokens=4)
TIMED = ["gemma3_text", "phi3", "qwen3_moe"]  # by the benchmark's F workloads
LAYERS, MIXTURES = {"Layer", "Norm"}, {"Layer", "Norm", "Router", "Experts"}


def fused(engine):
    names = (type(module).__name__ for module in engine._core.runner.model.module.modules())
    return Counter(name.removeprefix("Fused") for name in names if name.startswith("Fused"))


def causes(engine):
    return [phrase.replace(": not fused, since", ":") for phrase in engine._core.runner.model.slow_paths]


def assert_equals_hf(engine, request=REQUEST):
    assert_right(engine.model, request, engine.generate(request)[0])


def choose_torch_but(monkeypatch, **kernels):
    monkeypatch.setattr(backend, "choose", lambda device: dataclasses.replace(backend.TORCH, **kernels))


@pytest.mark.parametrize(
    ("family", "changes", "replaced", "left"),
    [
        *((family, {}, LAYERS, []) for family in ("llama", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "olmo2")),
        *((family, {}, MIXTURES, []) for family in ("mixtral", "qwen3_moe")),
        ("qwen3_moe", {"norm_topk_prob": True, "hidden_act": "gelu_pytorch_tanh"}, MIXTURES, []),
        ("qwen2_moe", {}, MIXTURES | {"MLP"}, ["Qwen2MoeSparseMoeBlock: no fused kernel has its structure"]),
        ("granite", {"residual_multiplier": 0.5}, LAYERS, []),
        ("llama", {"hidden_act": "gelu"}, LAYERS, ["LlamaMLP: no fused kernel has its structure"]),
        # Llama's code, around another rotary embedding.
        ("ernie4_5", {}, {"MLP", "Norm"}, ["Ernie4_5Attention: it calls repeat_interleave"]),
        # No trial would meet the clip.
        ("olmo", {"clip_qkv": 1e3}, {"MLP"}, ["OlmoAttention: it calls clamp_"]),
    ],
)
def test_modules_are_replaced_by_what_they_do_and_the_others_are_named(family, changes, replaced, left):
    engine = Engine(tiny(family, **changes))
    assert (fused(engine).keys(), causes(engine)) == (replaced, left)
    assert_equals_hf(engine)


def test_llama_4_keeps_the_attention_that_depends_on_late_positions():
    engine = Engine(any_model("llama4_text").to(DEVICE))
    assert "Llama4TextAttention: it scales its queries by their positions" in causes(engine)
    assert fused(engine)["Norm"]


def test_each_instance_is_judged_by_its_own_settings():
    model = tiny("gemma3_text", num_hidden_layers=3, layer_types=None)
    _, second, third = model.model.layers
    second.self_attn.scaling, second.post_attention_layernorm.eps, second.mlp.act_fn = 0.1, 0.5, ACT2FN["silu"]
    third.mlp.act_fn = ACT2FN["relu"]
    engine = Engine(model)
    assert (fused(engine)["Layer"], causes(engine)) == (3, ["Gemma3MLP: it calls relu"])
    assert_equals_hf(engine)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", [*TIMED, "olmo2"])
def test_half_precision_is_fused_too_and_as_exact_as_hfs_code(family, dtype):
    model = tiny(family, initializer_range=0.1).to(dtype)
    engines = Engine(model), Engine(model, backend="reference"), Engine(copy.deepcopy(model).float())
    prompts, given = [[i, 3] for i in range(16)], [[7, 2, 9, 4]] * 16
    ours, hfs, exact = (
        torch.tensor([result.outputs[0].token_logprobs for result in one.score(prompts, given)]) for one in engines
    )
    assert (fused(engines[0])["Layer"], causes(engines[0])) == (2, [])
    assert (ours - exact).abs().median() < 2 * (hfs - exact).abs().median()  # rounding sends a few to other experts


def test_a_float32_rotary_embedding_in_half_precision_costs_no_other_module():
    engine = Engine(tiny("ernie4_5").bfloat16())
    assert (fused(engine).keys(), len(causes(engine))) == ({"MLP", "Norm"}, 1)


@pytest.mark.extended
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about padding rows
@pytest.mark.parametrize("family", TIMED)
def test_tritons_kernels_serve(family, triton, monkeypatch):
    monkeypatch.setattr(backend, "choose", lambda device: triton)
    if DEVICE.type == "cpu":  # the interpreter runs one program after another
        monkeypatch.setattr("decodelab.kernels.attention_triton._PROGRAMS", 1)
        monkeypatch.setattr("decodelab.kernels.checksum_triton._SHARES", 1)
    engine = Engine(tiny(family))
    assert (fused(engine)["Layer"], causes(engine)) == (2, [])
    assert_equals_hf(engine, Request([1, 2, 3], BeamHF(2), max_new_tokens=2))


@pytest.mark.parametrize("family", TIMED)
def test_steps_stay_in_graphs(family, pace):
    engine = Engine(tiny(family))
    for _ in range(2):
        assert_equals_hf(engine)
    assert (engine.stats.slow_paths, engine.stats.graphs > 0) == ([], pace == "ahead")


def test_a_pass_of_many_tokens_goes_through_hfs_grouped_matmuls(monkeypatch):
    rows, run = set(), backend.TORCH.run_experts
    choose_torch_but(monkeypatch, run_experts=lambda x, *others: rows.add(len(x)) or run(x, *others))
    assert_equals_hf(Engine(tiny("qwen3_moe").cpu()), Request(list(range(19)) * 8, BeamHF(2), max_new_tokens=3))
    assert 2 in rows
    assert max(rows) <= MOST_ROWS


@pytest.mark.parametrize("family", TIMED)
def test_a_fused_layer_calls_nothing_of_hfs(family, monkeypatch):
    engine = Engine(model := tiny(family))
    expected = hf_outputs(model, REQUEST.prompt, REQUEST.strategy, **REQUEST.options)
    for layer in engine._core.runner.model.module.model.layers:
        assert isinstance(layer, FusedLayer)
        for part in layer._replaced.modules():
            if type(part).__module__.startswith(("transformers.", "torch.")) and "MoeBlock" not in type(part).__name__:
                part.forward = None
    assert_matches(engine.generate(REQUEST)[0], expected)


def negated(kernel):
    return lambda *given: -kernel(*given)


def raising(_):
    def kernel(*_):
        raise OSError("no compiler\nand more")

    return kernel


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (negated, "its replacement gave another result in a trial"),
        (raising, "a trial of its replacement raised OSError: no compiler"),
    ],
)
@pytest.mark.parametrize(
    ("family", "kernel", "left"),
    [
        ("gemma3_text", "rms_norm", "Gemma3RMSNorm"),
        ("phi3", "project_gated", "Phi3MLP"),
        ("qwen3_moe", "run_experts", "Qwen3MoeExperts"),
        ("qwen3_moe", "route", "Qwen3MoeTopKRouter"),
    ],
)
def test_a_faulty_kernel_costs_only_speed(family, kernel, left, fault, cause, monkeypatch):
    own = getattr(backend.TORCH, kernel)
    wrong = (lambda logits, *rest: own(-logits, *rest)) if (kernel, fault) == ("route", negated) else fault(own)
    choose_torch_but(monkeypatch, **{kernel: wrong})
    engine = Engine(tiny(family).cpu())
    assert causes(engine) == [f"{left}: {cause}"]
    assert_equals_hf(engine)


def test_a_module_whose_weights_are_zero_is_left_and_may_be_trained():
    model = tiny("phi3")
    weight = model.model.layers[0].mlp.down_proj.weight.data.zero_()
    engine = Engine(model)
    assert causes(engine) == ["Phi3MLP: it gave only zeros in a trial, which prove nothing"]
    weight.normal_()
    assert_equals_hf(engine)


@pytest.mark.parametrize(
    ("family", "site"),
    [
        ("gemma3_text", "model.layers.0"),
        ("gemma3_text", "model.layers.0.post_attention_layernorm"),
        ("phi3", "model.layers.0.mlp.gate_up_proj"),
        ("qwen3_moe", "model.layers.0.mlp"),
        ("qwen3_moe", "model.layers.0.mlp.experts"),
    ],
)
def test_a_hook_sees_its_modules_own_input_and_output(family, site, pace):
    model = tiny(family)
    model.get_submodule(site).register_forward_hook(lambda _, args, out: out / 2 + args[0].mean(-1, keepdim=True))
    engine = Engine(model)
    assert_equals_hf(engine)
    assert fused(engine)["Layer"] == (2 if site == "model.layers.0" else 1)
    assert [cause.split(":")[0] for cause in causes(engine)] == [f"hooks on {site}"]


@pytest.mark.parametrize("family", TIMED)
def test_lora_runs_in_the_fused_layers(family, pace):
    peft = pytest.importorskip("peft")
    targets = ["o_proj", "down_proj", "q_proj", "gate_proj", "up_proj", "qkv_proj", "gate_up_proj"]
    config = peft.LoraConfig(r=2, target_modules=targets[:3:2] if "moe" in family else targets, init_lora_weights=False)
    model = peft.get_peft_model(tiny(family), config).eval()
    engine = Engine(model)
    assert (fused(engine)["Layer"], causes(engine)) == (2, [])
    assert_right(model.get_base_model(), REQUEST, engine.generate(REQUEST)[0])


def test_lora_on_the_experts_weights_runs_as_peft_has_it():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny("qwen3_moe"), config).eval()
    engine = Engine(model)
    assert_right(model.get_base_model(), REQUEST, engine.generate(REQUEST)[0])
    assert (fused(engine)["Experts"], causes(engine)) == (0, ["the adapter on model.layers.0.mlp.experts: not fused"])


def test_a_patched_function_is_never_traced_into_a_replacement(monkeypatch):
    model = tiny("gemma3_text")
    norm = type(model.model.norm)
    own = norm._norm
    monkeypatch.setattr(norm, "_norm", lambda module, x: own(module, x) if x.abs().max() < 1e4 else x)
    engine = Engine(model)
    assert not fused(engine)
    assert causes(engine) == ["a patch (Gemma3RMSNorm._norm): no fused layers or graphs"]


def test_an_encoder_decoders_layers_are_named_unless_they_are_t5s():
    assert causes(Engine(tiny("bart"))) == ["BartDecoderLayer: it attends to an encoder"]
    assert causes(Engine(tiny("t5"))) == []


@pytest.mark.parametrize(("activation", "scaling"), [("relu", 1.0), ("gated-gelu", 1.0), ("relu", 0.5)])
def test_a_block_of_t5_is_replaced_unless_it_computes_something_else(activation, scaling):
    model = tiny("t5", feed_forward_proj=activation)
    model.decoder.block[1].layer[1].EncDecAttention.scaling = scaling
    engine = Engine(model)
    kinds = [type(block).__name__ for block in engine._core.runner.model._row_model.module.decoder.block]
    assert kinds == ["FusedT5Block", "FusedT5Block" if scaling == 1 else "T5Block"]
    (result,) = engine.generate([[3, 1, 4, 1, 5]], Greedy(), max_new_tokens=6)
    assert result.outputs[0].token_ids == hf_outputs(model, [3, 1, 4, 1, 5], Greedy(), max_new_tokens=6)[0][0]


def steered(model):
    vectors = {model.model.layers[0]: 1.0}
    return [layer.register_forward_hook(lambda own, _, x: x + vectors.get(own, 0.0)) for layer in model.model.layers]


def hooked_everywhere(model):
    mlp = type(model.model.layers[0].mlp)
    return [torch.nn.modules.module.register_module_forward_hook(lambda own, _, x: -x if type(own) is mlp else None)]


def lone_bias(model):
    for layer in (model.model.layers[1].self_attn.v_proj, model.model.layers[0].mlp.gate_proj):
        layer.bias = torch.nn.Parameter(torch.full_like(layer.weight[:, 0], 2.0))
    return []


def shared_weight(model):
    first, second = (layer.self_attn.v_proj for layer in model.model.layers)
    second.weight = first.weight
    return []


@pytest.mark.parametrize("edit", [steered, hooked_everywhere, lone_bias, shared_weight])
def test_an_edited_model_runs_as_it_does_in_hf(edit):
    model, prompt = tiny(), [3, 1, 4, 1, 5]
    with ExitStack() as hooks:
        for hook in edit(model):
            hooks.enter_context(hook)
        engine = Engine(model)
        for _ in range(2):
            (output,) = engine.generate([prompt], Greedy(), max_new_tokens=4)[0].outputs
            assert output.token_logprobs == close(token_logprobs(model, prompt, output.token_ids))
            model.model.layers[0].self_attn.v_proj.weight.data.neg_()
