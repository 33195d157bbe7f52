"""Whatever code a model would run under HF decides the engine's result too, or is refused by name."""

import functools
import subprocess
import sys
from types import MethodType
from unittest import mock

import pytest
import torch
from transformers import AttentionInterface, DynamicCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek
from transformers.models.glm import modeling_glm as glm
from transformers.models.llama import modeling_llama as llama
from transformers.models.t5 import modeling_t5 as t5

import decodelab
from decodelab import BeamHF, Engine, Greedy, Request
from tests.models import DEVICE, tiny, tiny_config
from tests.references import assert_matches, right_outputs
from tests.sweeps import sweep

REQUESTS = [
    Request([3, 1, 4, 1, 5, 9, 2, 6, 5], BeamHF(3), max_new_tokens=6),
    Request([2, 7, 1], Greedy(), max_new_tokens=6),
]
VECTOR = torch.linspace(-3, 3, 32, device=DEVICE)


def from_hf(model):
    return [right_outputs(model, request) for request in REQUESTS]


def assert_equals_hf(engine, expected=None):
    results = engine.generate(REQUESTS)
    for result, outputs in zip(results, expected or from_hf(engine.model), strict=True):
        assert_matches(result, outputs)
    return round(results[0].outputs[0].score, 3)


def changed(function, change):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return change(function(*args, **kwargs))

    return wrapper


def patch_function(owner, name, change):
    return lambda patch, model: patch.setattr(owner, name, changed(getattr(owner, name), change))


def one_layer_by(is_it):
    def apply(patch, model):
        forward = llama.LlamaDecoderLayer.forward

        def steered(self, *args, **kwargs):
            return forward(self, *args, **kwargs) + VECTOR * is_it(self, model)

        patch.setattr(llama.LlamaDecoderLayer, "forward", steered)

    return apply


def instance_closure(patch, model):
    layer = model.model.layers[2]
    patch.setattr(layer, "forward", changed(layer.forward, lambda states: states + VECTOR))


def instance_method(patch, model):
    layer = model.model.layers[2]
    patch.setattr(layer, "forward", MethodType(changed(type(layer).forward, lambda states: states + VECTOR), layer))


def whole_model(patch, model):
    forward = model.forward

    def sharpened(**given):
        output = forward(**given)
        output.logits = 3 * output.logits
        return output

    patch.setattr(model, "forward", functools.wraps(forward)(sharpened))


def swapped_code(patch, model):
    patch.setattr(llama.LlamaMLP.forward, "__code__", (lambda self, x: self.down_proj(self.up_proj(x))).__code__)


def mocked(patch, model):
    patch.setattr(llama.LlamaMLP, "forward", mock.Mock(side_effect=torch.tanh))


PATCHES = {
    "layer 2 by its index": one_layer_by(lambda layer, model: layer.self_attn.layer_idx == 2),
    "layer 2 by identity": one_layer_by(lambda layer, model: layer is model.model.layers[2]),
    "mlp": patch_function(llama.LlamaMLP, "forward", torch.neg),
    "norm, at large values": patch_function(llama.LlamaRMSNorm, "forward", lambda x: x.clamp(-2.5, 2.5)),
    "attention layer": patch_function(llama.LlamaAttention, "forward", lambda both: (-both[0], both[1])),
    "call": patch_function(llama.LlamaMLP, "__call__", torch.neg),
    "rotary function": patch_function(llama, "apply_rotary_pos_emb", lambda both: (2 * both[0], both[1])),
    "rotary helper": patch_function(llama, "rotate_half", torch.neg),
    "linear": patch_function(torch.nn.Linear, "forward", lambda x: 1.1 * x),
    "functional": patch_function(torch.nn.functional, "silu", torch.abs),
    "another model's function": lambda patch, _: patch.setattr(llama, "rotate_half", glm.rotate_half),
    "instance, closure": instance_closure,
    "instance, method": instance_method,
    "instance, another's method": lambda patch, model: patch.setattr(
        model.model.layers[2].mlp, "forward", model.model.layers[0].mlp.forward
    ),
    "whole model": whole_model,
    "swapped code": swapped_code,
    "mock": mocked,
}


@pytest.fixture(scope="module")
def unpatched():
    return from_hf(tiny(num_hidden_layers=3))


@pytest.mark.parametrize("backend", sweep(["paged", "reference"], quick=["paged"]))
@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_counts_from_when_it_is_made_until_it_is_undone(name, backend, unpatched):
    model = tiny(num_hidden_layers=3)
    engine = Engine(model, block_size=4, backend=backend)
    before = assert_equals_hf(engine, unpatched)
    with pytest.MonkeyPatch.context() as patch:
        PATCHES[name](patch, model)
        patched = from_hf(model)
        assert assert_equals_hf(engine, patched) == assert_equals_hf(Engine(model, backend=backend), patched) != before
    assert assert_equals_hf(engine) == before
    assert engine._core.runner.model.hashable == (backend == "paged")


@pytest.mark.parametrize("name", ["layer 2 by identity", "mlp", "instance, closure"])
def test_a_patch_in_the_middle_of_a_call_counts_from_the_next_step(name, pace):
    model, prompt = tiny(num_hidden_layers=3), torch.tensor([[3, 1, 4, 1, 5]], device=DEVICE)

    def run(generate, patch_at):
        with pytest.MonkeyPatch.context() as patch:

            def processor(ids, scores):
                if ids.shape[1] == patch_at:
                    PATCHES[name](patch, model)
                return scores

            return generate(prompt, max_new_tokens=12, logits_processor=[processor]).tolist()

    ours = functools.partial(decodelab.generate, model)
    assert run(ours, 8) == run(model.generate, 8) != run(model.generate, None) == run(ours, None)


@pytest.mark.parametrize("backend", ["paged", "reference"])
@pytest.mark.parametrize("kind", ["patch", "class"])
def test_an_attribute_that_is_set_in_the_middle_of_a_call_counts_from_the_next_step(kind, backend):
    class Scaled(llama.LlamaMLP):
        def forward(self, x):
            return self.strength * super().forward(x)

    model, prompt = tiny(), [3, 1, 4, 1, 5]
    mlp = model.model.layers[1].mlp  # no key depends on the last layer's, so a pass without a cache agrees
    if kind == "class":
        mlp.__class__ = Scaled
    else:
        mlp.forward = changed(mlp.forward, lambda states: mlp.strength * states)

    def options(strength):
        def processor(ids, scores):
            mlp.strength = strength if ids.shape[1] > 7 else 1
            return scores

        mlp.strength = 1
        return {"logits_processor": [processor], "max_new_tokens": 12}

    theirs = [model.generate(torch.tensor([prompt], device=DEVICE), **options(s))[0, 5:].tolist() for s in (-3, 1)]
    (ours,) = Engine(model, backend=backend).generate([prompt], Greedy(), **options(-3))
    assert ours.outputs[0].token_ids == theirs[0] != theirs[1]


@pytest.mark.extended
def test_a_patch_from_before_the_import_counts():
    program = """
import torch, transformers
from transformers.models.llama.modeling_llama import LlamaMLP
LlamaMLP.forward = lambda self, x: self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)).clamp(max=9)
import decodelab
from tests.models import tiny
print(decodelab.Engine(tiny())._core.runner.model.slow_paths)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "a patch (LlamaMLP.forward)" in done.stdout


def test_the_state_that_a_patch_reads_may_change_and_what_it_writes_stays(monkeypatch):
    model, strength = tiny(), [1.0]

    def forward(self, x):
        self.width = x.shape[-1]
        return strength[0] * x

    monkeypatch.setattr(llama.LlamaMLP, "forward", forward)
    engine = Engine(model.train(), block_size=4)
    engine.generate(REQUESTS)
    assert (model.model.layers[1].mlp.width, model.training, model.config._attn_implementation) == (32, True, "eager")
    before, strength[0] = assert_equals_hf(engine), -1.0
    assert assert_equals_hf(engine) != before


def test_a_patch_that_raises_leaves_the_model_as_it_was(monkeypatch):
    model = tiny()
    before = right_outputs(model, REQUESTS[0])
    with monkeypatch.context() as patch:
        patch.setattr(model.model.layers[1], "forward", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            Engine(model)
    assert right_outputs(model, REQUESTS[0]) == before


@pytest.mark.parametrize("side", ["encoder", "decoder"])
def test_a_patched_block_of_an_encoder_decoder_runs(side):
    model = tiny("t5")
    engine, block = Engine(model), getattr(model, side).block[1]
    before = assert_equals_hf(engine)
    block.forward = changed(block.forward, lambda out: (out[0] + 9 * VECTOR, *out[1:]))
    assert assert_equals_hf(engine) != before


def test_each_layer_has_a_trial_of_its_own():
    model = tiny()
    attention = model.model.layers[1].self_attn
    attention.q_norm = attention.k_norm = llama.LlamaRMSNorm(8).to(DEVICE)  # Llama's code calls neither
    assert_equals_hf(Engine(model))


STOCK = "deepseek_v32 gemma2 gemma3_text gpt2 gpt_neox gpt_oss llama mistral mixtral opt phi3 qwen2 qwen2_moe qwen3"


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", [*STOCK.split(), "qwen3_moe", "bart", "marian", "t5"])
def test_no_stock_model_passes_for_patched(family, attention):
    model = tiny(family)
    if attention == "sdpa" and not model._supports_sdpa:
        pytest.skip("it has only eager attention")
    model.set_attn_implementation(attention)
    model.generate = lambda: None  # no forward pass runs this
    assert Engine(model)._core.runner.model.hashable


@pytest.mark.parametrize(
    ("family", "attention", "owner", "name", "named"),
    [
        ("llama", "eager", llama, "eager_attention_forward", "modeling_llama.eager_attention_forward"),
        ("llama", "eager", llama, "repeat_kv", "modeling_llama.repeat_kv"),
        ("llama", "eager", llama, "create_causal_mask", "modeling_llama.create_causal_mask"),
        ("llama", "sdpa", torch.nn.functional, "scaled_dot_product_attention", "scaled_dot_product_attention"),
        ("t5", "eager", t5.T5Attention, "compute_bias", "T5Attention.compute_bias"),
        ("deepseek_v32", "eager", deepseek.DeepseekV32Indexer, "forward", "DeepseekV32Indexer.forward"),
    ],
)
def test_a_patched_attention_function_is_refused_by_name(family, attention, owner, name, named, monkeypatch):
    model = tiny(family)
    model.set_attn_implementation(attention)
    engine = Engine(model)
    monkeypatch.setattr(owner, name, changed(getattr(owner, name), lambda result: result))
    with pytest.raises(ValueError, match=f"{named} is not transformers' own.*backend=.reference"):
        engine.generate(REQUESTS)
    assert_equals_hf(Engine(model, backend="reference"))


def test_a_registered_attention_function_is_refused_by_name(monkeypatch):
    halved = changed(sdpa_attention_forward, lambda both: (both[0] / 2, None))
    monkeypatch.setitem(AttentionInterface._global_mapping, "halved", halved)
    engine = Engine(tiny())
    engine.model.set_attn_implementation("halved")
    with pytest.raises(ValueError, match="the attention function 'halved' is not transformers' own"):
        engine.generate(REQUESTS)

    engine.model.set_attn_implementation("sdpa")
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", halved)
    with pytest.raises(ValueError, match="the attention function 'sdpa' is not transformers' own"):
        engine.generate(REQUESTS)


def test_an_attention_function_that_the_model_does_not_use_may_be_patched(monkeypatch):
    monkeypatch.setattr(llama, "eager_attention_forward", lambda *_, **__: None)
    assert_equals_hf(Engine(llama.LlamaForCausalLM(tiny_config()).to(DEVICE).eval()))


def test_a_patch_that_attends_by_itself_or_changes_the_mask_is_refused():
    model = tiny()
    attention = model.model.layers[0].self_attn
    forward = attention.forward
    for patch, message in [
        (lambda hidden_states, **_: (hidden_states, None), r"patch \(model.layers.0.self_attn.forward\).* 1 times"),
        (lambda attention_mask, **given: forward(attention_mask=attention_mask - 1, **given), "mask that is not plain"),
        (lambda paged, **given: forward(**given), r"without the \*\*kwargs"),
    ]:
        attention.forward = patch
        with pytest.raises(ValueError, match=message):
            Engine(model)


@pytest.mark.parametrize("backend", ["paged", "reference"])
def test_a_patched_cache_is_refused_by_name(backend, monkeypatch):
    monkeypatch.setattr(DynamicCache, "update", changed(DynamicCache.update, lambda both: [x.round() for x in both]))
    with pytest.raises(ValueError, match=r"DynamicCache\.update is patched"):
        Engine(tiny(), backend=backend)
