from contextlib import ExitStack

import pytest
import torch

from decodelab import Engine, Greedy
from decodelab.engine.models import support
from tests.models import tiny
from tests.references import close, hf_outputs, token_logprobs


@pytest.mark.parametrize(
    ("family", "changes", "replaced"),
    [
        ("llama", {}, {"_Layer", "Norm"}),
        ("qwen3", {}, {"_Layer", "Norm"}),
        ("llama", {"hidden_act": "gelu"}, {"_Attention", "Norm"}),
        ("mixtral", {}, {"_Attention", "Norm"}),
        ("qwen3_moe", {}, {"_Attention", "Norm"}),
        ("granite", {"residual_multiplier": 0.5}, {"_Attention", "_GatedMLP", "Norm"}),
        ("ernie4_5", {}, {"_GatedMLP", "Norm"}),  # Llama's code, around another rotary embedding
        ("olmo", {"clip_qkv": 1e3}, {"_GatedMLP"}),  # no trial would meet the clip
    ],
)
def test_modules_are_replaced_by_what_they_do_and_not_by_their_names(family, changes, replaced, monkeypatch):
    monkeypatch.setattr(support, "check_paged", lambda config: None)  # the last three are not supported families
    model = tiny(family, **changes)
    engine = Engine(model)
    kinds = {type(module).__name__ for module in engine._core.runner.model._row_model.module.modules()}
    assert kinds & {"_Layer", "_Attention", "_GatedMLP", "Norm"} == replaced
    (result,) = engine.generate([[3, 1, 4, 1, 5]], Greedy(), max_new_tokens=6)
    assert result.outputs[0].token_ids == hf_outputs(model, [3, 1, 4, 1, 5], Greedy(), max_new_tokens=6)[0][0]


@pytest.mark.parametrize(("activation", "scaling"), [("relu", 1.0), ("gated-gelu", 1.0), ("relu", 0.5)])
def test_a_block_of_t5_is_replaced_unless_it_computes_something_else(activation, scaling):
    model = tiny("t5", feed_forward_proj=activation)
    model.decoder.block[1].layer[1].EncDecAttention.scaling = scaling
    engine = Engine(model)
    kinds = [type(block).__name__ for block in engine._core.runner.model._row_model.module.decoder.block]
    assert kinds == ["_Block", "_Block" if scaling == 1 else "T5Block"]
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
