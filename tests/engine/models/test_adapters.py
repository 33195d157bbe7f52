import copy

import pytest
import torch

import decodelab
from decodelab import BeamHF, Engine, Request
from decodelab.engine.fusion.modules import FusedLayer
from decodelab.kernels import backend
from tests.models import DEVICE, tiny
from tests.references import assert_matches, assert_right, right_outputs

peft = pytest.importorskip("peft", reason="PEFT is not installed")
REQUEST = Request([1, 2, 3, 4, 5] * 3, BeamHF(3), max_new_tokens=6)


def lora(*targets, **settings):
    settings = {"r": 2, "init_lora_weights": False, "task_type": "CAUSAL_LM"} | settings
    return peft.LoraConfig(target_modules=list(targets) or "all-linear", **settings)


def fused_layers(engine):
    return sum(type(module) is FusedLayer for module in engine._core.runner.model._row_model.module.modules())


def run(engine):
    """The log-probability, and how much of the prompt was reused."""
    (result,) = engine.generate(REQUEST)
    assert_right(engine.model, REQUEST, result)
    return round(result.outputs[0].logprob, 2), result.stats.cached_tokens


def test_a_checkpoint_loads_and_every_switch_is_respected(tmp_path):
    tiny().save_pretrained(tmp_path / "base")
    peft.get_peft_model(tiny(), lora("q_proj", "v_proj")).save_pretrained(tmp_path / "lora")
    engine = Engine.from_pretrained(tmp_path / "base", adapter=tmp_path / "lora", block_size=4)
    (adapted, _), model = run(engine), engine.model
    assert run(engine) == (adapted, 12)
    assert fused_layers(engine) == 2

    with model.disable_adapter():
        assert run(engine) == (plain := run(Engine(tiny()))[0], 0)
    model.add_adapter("other", lora("up_proj", "k_proj"))
    model.set_adapter("other")
    other, reused = run(engine)
    model.set_adapter("default")
    assert (run(engine), reused, len({adapted, plain, other})) == ((adapted, 0), 0, 3)
    model.merge_adapter()
    assert run(engine) == (adapted, 0)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen2", lora(lora_dropout=0.5)),
        ("qwen3", lora(use_rslora=True, rank_pattern={"k_proj": 3, "up_proj": 5}, alpha_pattern={"v_proj": 1})),
        ("llama", lora("gate_proj", "k_proj", "lm_head")),
        ("gpt2", lora(fan_in_fan_out=True)),
        ("t5", lora(task_type="SEQ_2_SEQ_LM")),
    ],
)
def test_plain_lora_runs_fused_and_may_be_trained_between_calls(family, config, pace):
    model = peft.get_peft_model(tiny(family, pad_token_id=0), config).eval()
    engine, request = Engine(model), REQUEST
    ours, optimizer = engine._core.runner.model, torch.optim.SGD(model.parameters(), lr=0.1)
    assert fused_layers(engine) == (0 if family in ("gpt2", "t5") else 2)
    assert [cause.split(":")[0] for cause in ours.slow_paths] == ["GPT2Attention", "GPT2MLP"] * (family == "gpt2")
    scores = set()
    for _ in range(3):
        (result,) = engine.generate(request)
        assert_matches(result, right_outputs(model.get_base_model(), request))
        scores.add(round(result.outputs[0].score, 3))
        ids = torch.tensor([request.prompt], device=DEVICE)
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
    assert len(scores) == 3
    assert engine._core.runner.model is ours


def test_a_float32_adapter_on_a_half_precision_model_is_fused_and_as_exact_as_pefts_code(pace):
    model, given = peft.get_peft_model(tiny("qwen2").bfloat16(), lora(r=16)).eval(), [[7, 2, 9, 4, 0, 6]]
    engines = Engine(model), Engine(model, backend="reference"), Engine(copy.deepcopy(model).float())
    ours, pefts, exact = (
        torch.tensor([result.outputs[0].token_logprobs for result in one.score([[i, 3] for i in range(8)], given * 8)])
        for one in engines
    )
    assert fused_layers(engines[0]) == 2
    assert (ours - exact).norm() < 2 * (pefts - exact).norm()


def test_tritons_kernels_serve_an_adapted_layer(triton, monkeypatch):
    monkeypatch.setattr(backend, "choose", lambda device: triton)
    engine = Engine(peft.get_peft_model(tiny("qwen2"), lora()).eval())
    request = Request([1, 2, 3], BeamHF(2), max_new_tokens=2)
    assert_right(engine.model, request, engine.generate(request)[0])
    assert fused_layers(engine) == 2


def with_two_active(model):
    model.add_adapter("other", lora("q_proj"))
    model.base_model.set_adapter(["default", "other"])


def with_a_hook_inside(model):
    model.get_base_model().model.layers[0].self_attn.q_proj.lora_A["default"].register_forward_hook(
        lambda *call: -call[2]
    )


@pytest.mark.parametrize(
    ("settings", "edit"),
    [({"use_dora": True}, id), ({"lora_bias": True}, id), ({}, with_two_active), ({}, with_a_hook_inside)],
)
def test_any_other_adapter_runs_as_peft_has_it_and_is_named(settings, edit):
    model = peft.get_peft_model(tiny("qwen2"), lora("q_proj", **settings)).eval()
    edit(model)
    run(engine := Engine(model))
    assert "the adapter on model.layers.0.self_attn.q_proj: not fused" in engine._core.runner.model.slow_paths


def test_prompts_stay_packed_for_a_module_that_peft_saves_whole():
    engine = Engine(peft.get_peft_model(tiny(), lora("q_proj", modules_to_save=["norm"])).eval())
    run(engine)
    assert not engine._core.runner.model.sees_shapes


def test_a_module_that_peft_saves_whole_may_lie_in_the_last_layer(pace):
    engine = Engine(peft.get_peft_model(tiny(), lora("q_proj", modules_to_save=["layers.1.mlp"])).eval())
    for first in range(4):
        request = Request([first, 2, 3], BeamHF(2), max_new_tokens=3)
        assert_right(engine.model, request, engine.generate(request)[0])


def test_an_export_belongs_to_the_adapters_state(tmp_path):
    engine = Engine(peft.get_peft_model(tiny(), lora("v_proj")), block_size=4)
    engine.generate(REQUEST, keep_cache=True)
    engine.block_range("0").export(tmp_path / "blocks")
    with engine.model.disable_adapter(), pytest.raises(decodelab.BadExport, match="adapter"):
        engine.import_blocks(tmp_path / "blocks")


def test_the_drop_in_takes_a_peft_model():
    model, ids = peft.get_peft_model(tiny(), lora("o_proj")).eval(), torch.tensor([[1, 2, 3]], device=DEVICE)
    assert torch.equal(decodelab.generate(model, ids, max_new_tokens=8), model.generate(ids, max_new_tokens=8))


def test_prompt_tuning_and_an_adapter_that_does_not_fit_are_refused(tmp_path):
    with pytest.raises(ValueError, match="only plain LoRA"):
        Engine(peft.get_peft_model(tiny(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)))
    tiny().save_pretrained(tmp_path / "base")
    peft.get_peft_model(tiny(num_hidden_layers=1), lora("q_proj")).save_pretrained(tmp_path / "lora")
    with pytest.raises(OSError, match=r"cannot load the adapter.*missing"):
        Engine.from_pretrained(tmp_path / "base", adapter=tmp_path / "lora")
