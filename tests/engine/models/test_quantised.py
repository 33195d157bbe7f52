import importlib.util

import pytest
import torch
from transformers import BitsAndBytesConfig, TorchAoConfig

from decodelab import BeamHF, Engine, Greedy, Request
from decodelab.engine.fusion.modules import FusedLayer
from decodelab.engine.fusion.quantised import contents, is_quantised_linear
from decodelab.experiments.hf.reference import Rescorer
from tests import references
from tests.models import DEVICE, tiny
from tests.sweeps import sweep

bitsandbytes = pytest.importorskip("bitsandbytes", reason="bitsandbytes is not installed")


def torchao():
    return pytest.importorskip("torchao.quantization", reason="torchao is not installed")


FORMATS = {
    "nf4": lambda **more: BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, **more
    ),
    "fp4": lambda: BitsAndBytesConfig(load_in_4bit=True),
    "int8": lambda: BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0),
    "int8 with outliers": lambda: "int8",
    "torchao int8": lambda: TorchAoConfig(torchao().Int8WeightOnlyConfig()),
    "torchao int4": lambda: TorchAoConfig(torchao().IntxWeightOnlyConfig(torch.int4, torchao().PerGroup(32))),
}
REQUEST = Request([1, 2, 3, 4, 5] * 3, BeamHF(3), max_new_tokens=6)
REQUESTS = [REQUEST, Request([7, 8], Greedy(), max_new_tokens=9), Request([9, 3, 1], BeamHF(2), max_new_tokens=4)]


def whole(family="llama"):
    """Its sizes are whole blocks of every format."""
    sizes = {"hidden_size": 64, "initializer_range": 0.15}
    if family == "t5":
        return tiny(family, hidden_size=64, d_kv=16, d_ff=128)
    if family == "bart":
        return tiny(family, hidden_size=64, encoder_ffn_dim=128, decoder_ffn_dim=128, init_std=0.15)
    sizes |= {"linear_value_head_dim": 16} if family == "qwen3_5_text" else {}
    return tiny(family, **sizes, **{} if family == "gpt2" else {"intermediate_size": 128, "head_dim": 16})


def load(folder, config, family="llama", **more):
    whole(family).save_pretrained(folder)
    return Engine.from_pretrained(folder, quantization_config=config, block_size=4, **more)


def fused_layers(engine):
    return sum(type(module) is FusedLayer for module in engine._core.runner.model.module.modules())


def graphs(engine):
    (loop,) = engine._core.loops
    return loop.buffers.graphs


def assert_right(model, request, result):
    """An 8-bit layer rounds its inputs, so on a GPU the last bits of other kernels may move one by a whole step."""
    if DEVICE.type == "cuda" and any(isinstance(layer, bitsandbytes.nn.Linear8bitLt) for layer in model.modules()):
        assert_within_rounding(model, request.prompt, result)
    else:
        references.assert_right(model, request, result)


def assert_within_rounding(model, prompt, result):
    (output,) = result.outputs
    assert Rescorer(model)(prompt, output.token_ids).excess(output.token_logprobs) <= 1


def reused(engine):
    """How much of the prompt a request finds in the cache. It gets HF's outputs."""
    (result,) = engine.generate(REQUEST)
    assert_right(engine.model, REQUEST, result)
    return result.stats.cached_tokens


@pytest.mark.parametrize("name", sweep(["nf4", "fp4", "int8", "torchao int8", "torchao int4"], ["nf4"]))
@pytest.mark.parametrize("pace", ["ahead"], indirect=True)
def test_a_quantised_model_gives_hfs_outputs_fused_captured_and_with_reuse(name, tmp_path, pace):
    engine = load(tmp_path, FORMATS[name]())
    assert sum(map(is_quantised_linear, engine.model.modules())) == 14
    for request, result in zip(REQUESTS, engine.generate(REQUESTS), strict=True):
        assert_right(engine.model, request, result)
    assert (fused_layers(engine), list(engine.stats.slow_paths), reused(engine)) == (2, [], 12)
    assert len(graphs(engine))
    assert not graphs(engine).refused


def test_layers_that_look_for_outliers_see_each_prompt_whole_as_under_hf(tmp_path, pace):
    engine = load(tmp_path, FORMATS["int8 with outliers"](), chunk_size=4)
    for request in REQUESTS:
        assert_right(engine.model, request, engine.generate(request)[0])
    assert any(len(layer.state.idx) for layer in engine.model.modules() if is_quantised_linear(layer))
    (cause,) = engine.stats.slow_paths
    assert cause == "8-bit layers that look for outliers (llm_int8_threshold > 0): no graphs or prefix cache"
    assert (fused_layers(engine), reused(engine), graphs(engine).refused) == (2, 0, {})


@pytest.mark.parametrize("name", ["nf4", pytest.param("torchao int8", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "family", sweep(["qwen2", "phi3", "gemma2", "qwen3_moe", "qwen3_5_text", "gpt2", "t5", "bart"], ["phi3"])
)
def test_other_families(family, name, tmp_path):
    engine = load(tmp_path, FORMATS[name](), family)
    reused(engine)
    plain = Engine(whole(family))
    assert (fused_layers(engine), engine._core.runner.model.slow_paths) == (
        fused_layers(plain),
        plain._core.runner.model.slow_paths,
    )


@pytest.mark.extended
@pytest.mark.skipif(DEVICE.type == "cuda", reason="BitNet rounds its inputs, which magnifies the last bits")
def test_a_format_of_transformers_own(tmp_path):
    model = whole()
    settings = {"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "online"}
    model.config.quantization_config = settings
    model.save_pretrained(tmp_path)
    with torch.compiler.set_stance("force_eager"):
        engine = Engine.from_pretrained(tmp_path, block_size=4)
        assert type(engine.model.model.layers[0].mlp.up_proj).__name__ == "AutoBitLinear"
        assert (reused(engine), reused(engine), fused_layers(engine)) == (0, 12, 2)


@pytest.mark.extended
@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_a_model_with_recurrent_layers(family):
    torchao().quantize_(model := tiny(family), torchao().Int8WeightOnlyConfig())
    engine = Engine(model, block_size=4)
    assert (reused(engine), reused(engine), fused_layers(engine)) == (0, 12, fused_layers(Engine(tiny(family))))


def test_a_quantised_head(tmp_path, pace):
    tiny(vocab_size=64, hidden_size=64, intermediate_size=64, head_dim=16).save_pretrained(tmp_path)
    engine = Engine.from_pretrained(tmp_path, quantization_config=FORMATS["nf4"](llm_int8_skip_modules=[]))
    assert is_quantised_linear(engine.model.lm_head)
    reused(engine)


@pytest.mark.parametrize("name", sweep(["nf4", "int8", "torchao int8"], ["nf4"]))
def test_a_quantised_checkpoint_loads_by_name_and_takes_no_second_config(name, tmp_path):
    first = load(tmp_path / "whole", FORMATS[name]())
    first.model.save_pretrained(tmp_path / "small")
    engine = Engine.from_pretrained(tmp_path / "small", block_size=4)
    assert (reused(engine), reused(engine), fused_layers(engine)) == (0, 12, 2)
    assert engine.generate(REQUEST)[0].outputs[0].token_ids == first.generate(REQUEST)[0].outputs[0].token_ids
    with pytest.raises(ValueError, match="is quantised already"):
        Engine.from_pretrained(tmp_path / "small", quantization_config=FORMATS["fp4"]())


@pytest.mark.parametrize("name", sweep(["nf4", "int8", "torchao int8"], ["nf4"]))
def test_a_change_to_any_part_of_a_weight_empties_the_cache(name, tmp_path):
    engine = load(tmp_path, FORMATS[name]())
    layer = engine.model.model.layers[0].self_attn.k_proj
    tensors = contents(layer.weight, vars(layer)).tensors
    assert len(tensors) >= (6 if name == "nf4" else 2)
    engine.generate(REQUEST)
    for tensor in tensors:
        assert engine.generate(REQUEST)[0].stats.cached_tokens == 12
        tensor.data.view(-1)[-1] -= 1 if not tensor.is_floating_point() else 0.01
        assert engine.generate(REQUEST)[0].stats.cached_tokens == 0
    assert reused(engine) == 12


def test_scales_that_are_replaced_are_noticed(tmp_path, pace):
    engine = load(tmp_path, FORMATS["fp4"]())
    assert (reused(engine), reused(engine)) == (0, 12)
    state = engine.model.model.layers[0].self_attn.v_proj.weight.quant_state
    state.absmax = 2 * state.absmax
    assert reused(engine) == 0


@pytest.mark.parametrize("name", sweep(["nf4", "int8", "torchao int8"], ["nf4"]))
@pytest.mark.parametrize("pace", ["ahead"], indirect=True)
def test_lora_on_top_runs_fused(name, tmp_path, pace):
    peft = pytest.importorskip("peft", reason="PEFT is not installed")
    adapter = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    peft.get_peft_model(whole(), adapter).save_pretrained(tmp_path / "lora")
    engine = load(tmp_path / "base", FORMATS[name](), adapter=tmp_path / "lora")
    assert (reused(engine), reused(engine), fused_layers(engine), list(engine.stats.slow_paths)) == (0, 12, 2, [])
    adapted = engine.generate(REQUEST)[0].outputs[0].logprob
    with engine.model.disable_adapter():
        assert reused(engine) == 0
        assert engine.generate(REQUEST)[0].outputs[0].logprob != pytest.approx(adapted, abs=1e-2)


def test_an_adapter_can_be_trained_between_calls(tmp_path):
    peft = pytest.importorskip("peft", reason="PEFT is not installed")
    base = peft.prepare_model_for_kbit_training(load(tmp_path, FORMATS["nf4"]()).model, False)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"))
    engine, ids = Engine(model, block_size=4), torch.tensor([REQUEST.prompt], device=DEVICE)
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.5)
    for _ in range(2):
        model.eval()
        assert (reused(engine), reused(engine)) == (0, 12)
        model.train()(ids, labels=ids).loss.backward()
        optimizer.step()


@pytest.mark.extended
def test_a_model_that_torchao_has_quantised_in_place():
    torchao().quantize_(model := whole(), torchao().Int8WeightOnlyConfig())
    engine = Engine(model, block_size=4)
    assert (reused(engine), reused(engine), fused_layers(engine)) == (0, 12, 2)


def test_hooks_on_a_quantised_layer_and_patches_to_it_run(tmp_path, monkeypatch, pace):
    engine = load(tmp_path, FORMATS["nf4"]())
    with engine.model.model.layers[0].mlp.down_proj.register_forward_hook(lambda _, __, output: -output):
        reused(engine)
    forward = bitsandbytes.nn.Linear4bit.forward
    monkeypatch.setattr(bitsandbytes.nn.Linear4bit, "forward", lambda layer, x: 0.5 * forward(layer, x))
    reused(engine)
    assert "a patch (Linear4bit.forward)" in engine.stats.slow_paths[0]


@pytest.mark.slow
def test_real_weights_in_4_and_8_bits_give_hfs_tokens():
    for name in ("nf4", "int8 with outliers"):
        engine = Engine.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", quantization_config=FORMATS[name]())
        for text in ("The capital of France is", "Once upon a time there was a little"):
            request = Request(engine.tokenizer(text).input_ids, Greedy(), max_new_tokens=12)
            assert_right(engine.model, request, engine.generate(request)[0])
        assert fused_layers(engine) == 30


@pytest.mark.parametrize("name", sweep(["nf4", "int8 with outliers", "torchao int8"], ["int8 with outliers"]))
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_rescorer_allows_for_what_the_layers_round_and_no_more(name, dtype, tmp_path):
    engine = load(tmp_path, FORMATS[name](), dtype=dtype)
    rescore, rounds = Rescorer(engine.model), dtype == "bfloat16" or name == "int8 with outliers"
    for request, result in zip(REQUESTS, engine.generate(REQUESTS), strict=True):
        rescored, found = rescore(request.prompt, result.outputs[0].token_ids), result.outputs[0].token_logprobs
        assert bool(rescored.token_error) == rounds
        assert rescored.excess(found) <= 1 < rescored.excess([logprob - (2 if rounds else 0.01) for logprob in found])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["nf4", "fp4", "int8", "torchao int8"])
def test_in_bfloat16_the_graphs_hold_the_librarys_kernels(name, tmp_path):
    engine = load(tmp_path, name if name == "nf4" else FORMATS[name](), dtype="bfloat16")
    prompts = [[1 + row % 17, *REQUEST.prompt] for row in range(24)]
    for some in (prompts[:1], prompts):  # bitsandbytes has other kernels for a few rows
        for prompt, result in zip(some, engine.generate(some, BeamHF(3), max_new_tokens=12), strict=True):
            assert_within_rounding(engine.model, prompt, result)
    assert (fused_layers(engine), list(engine.stats.slow_paths), graphs(engine).refused) == (2, [], {})
    assert len(graphs(engine)) >= 2


def test_loading_fetches_no_kernels(tmp_path):
    assert not load(tmp_path, "nf4").model.use_kernels


def test_a_wrong_config_and_a_missing_library_are_named(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="quantization_config must be nf4, int8 or one of transformers' configs"):
        load(tmp_path, "4bit")
    config, find = FORMATS["nf4"](), importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "bitsandbytes" else find(name))
    with pytest.raises(ImportError, match=r"the extra \[bitsandbytes\]"):
        load(tmp_path, config)
