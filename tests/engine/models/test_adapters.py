import pytest
import torch

import decodelab
from decodelab import BeamHF, Engine, Request
from decodelab.engine.models.fusion import _Attention, _GatedMLP
from tests.models import DEVICE, tiny
from tests.references import assert_right

peft = pytest.importorskip("peft", reason="PEFT is not installed")
REQUEST = Request([1, 2, 3, 4, 5] * 3, BeamHF(3), max_new_tokens=6)


def lora(*targets):
    return peft.LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False, task_type="CAUSAL_LM")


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
    fused = {type(module) for module in engine._core.runner.model._row_model.module.modules()}
    assert _GatedMLP in fused
    assert _Attention not in fused

    with model.disable_adapter():
        assert run(engine) == (plain := run(Engine(tiny()))[0], 0)
    model.add_adapter("other", lora("up_proj", "k_proj"))
    model.set_adapter("other")
    other, reused = run(engine)
    model.set_adapter("default")
    assert (run(engine), reused, len({adapted, plain, other})) == ((adapted, 0), 0, 3)
    model.merge_adapter()
    assert run(engine) == (adapted, 0)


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
