"""The trial rejects planted faults, in the engine and in models, and passes what is right in any precision."""

from types import SimpleNamespace

import pytest
import torch
from transformers import LlamaForCausalLM, masking_utils
from transformers.modeling_outputs import CausalLMOutput

from decodelab import Engine, Greedy, Request
from decodelab.engine.architectures import masks, positions, recurrent
from decodelab.engine.architectures.masks import Rule
from decodelab.engine.base.widening import Widened
from decodelab.engine.models import attention, row_model
from decodelab.engine.models import model as paged_model
from decodelab.engine.models.trial import Trial, VerdictCache
from tests.any_model import any_model
from tests.models import DEVICE, tiny, tiny_config
from tests.references import assert_right, needs_pinned_rules

pytestmark = needs_pinned_rules
OFF = "off those of its own forward pass"
# As long as the real ones, which no path of a trial is.
REAL_LLAMA_4 = {"attention_chunk_size": 8192, "floor_scale": 8192, "max_position_embeddings": 2**18}


@pytest.fixture(autouse=True)
def no_earlier_verdicts(monkeypatch):
    monkeypatch.setattr(paged_model, "_verdicts", VerdictCache())


def changing_attend(monkeypatch, change):
    attend = attention.ForwardContext.attend
    monkeypatch.setattr(attention.ForwardContext, "attend", lambda *args, **given: attend(*args, **given | change))


def positions_along_the_pass(monkeypatch):
    monkeypatch.setattr(positions.Positions, "arguments", lambda *_: {})
    return tiny()


def chunks_taken_for_a_window(monkeypatch):
    rule_of = masks.rule_of
    monkeypatch.setattr(masks, "rule_of", lambda mask: rule_of(mask)._replace(chunked=False))
    return any_model("llama4_text", **REAL_LLAMA_4)


def queries_not_scaled_at_late_positions(monkeypatch):
    monkeypatch.setattr(attention, "tempered", lambda module, query, positions: query)
    return any_model("llama4_text", **REAL_LLAMA_4)


def window_one_too_wide(monkeypatch):
    monkeypatch.setattr(masks, "rule_of", lambda mask: Rule(True, mask.rule.window + 1))
    return tiny("mistral")


def no_softcap(monkeypatch):
    changing_attend(monkeypatch, {"softcap": None})
    return tiny("gemma2", attn_logit_softcapping=10.0)


def no_sinks(monkeypatch):
    changing_attend(monkeypatch, {"sinks": None})
    return tiny("gpt_oss")


def keys_of_the_wrong_layer(monkeypatch):
    monkeypatch.setattr(attention, "Place", lambda pool, layer, _, place=attention.Place: place(pool, 0, layer > 0))
    return tiny()


def no_position_bias(monkeypatch):
    monkeypatch.setattr("decodelab.engine.models.seq2seq.Seq2Seq.bias", lambda _: None)
    return tiny("t5")


FAULTS = [
    positions_along_the_pass,
    chunks_taken_for_a_window,
    queries_not_scaled_at_late_positions,
    window_one_too_wide,
    no_softcap,
    no_sinks,
    keys_of_the_wrong_layer,
    no_position_bias,
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("plant", FAULTS)
def test_a_planted_fault_is_refused_in_any_precision(plant, dtype):
    with pytest.MonkeyPatch.context() as patch:
        model = plant(patch).to(DEVICE, dtype)
        with pytest.raises(ValueError, match=f"{OFF}.*backend=.reference"):
            Engine(model)
    assert Engine(model)._core.runner.model.fused


@pytest.mark.parametrize("family", ["llama", "mixtral", "gemma3_text", "gpt2", "deepseek_v32", "t5", "bart"])
def test_a_model_in_float16_passes(family):
    assert Engine(tiny(family).half())._core.runner.model.fused


def test_a_convolution_is_found_even_if_its_weights_are_zero(monkeypatch):
    monkeypatch.setattr(recurrent, "SEAMS", {})  # as if it were computed in an unknown function
    model = any_model("lfm2").to(DEVICE)
    for layer in model.model.layers[::2]:
        layer.conv.conv.weight.data.zero_()
    with pytest.raises(ValueError, match="tokens reach each other outside paged attention"):
        Engine(model)


def test_a_patched_model_is_tried_too(monkeypatch):
    model = any_model("roberta").to(DEVICE)  # it counts its positions from the pad token's id
    model.lm_head.forward = lambda x, forward=model.lm_head.forward: 2 * forward(x)
    with pytest.raises(ValueError, match=rf"has a patch \(lm_head.forward\), and .*{OFF}"):
        Engine(model)


class WithoutACache(LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        return CausalLMOutput(logits=2 * super().forward(*args, **kwargs).logits)


def test_a_custom_model_need_not_serve_hfs_cache():
    torch.manual_seed(0)
    model, ids = WithoutACache(tiny_config()).to(DEVICE).eval(), [3, 1, 4]
    (result,) = Engine(model).generate([ids], Greedy(), max_new_tokens=5)
    tokens = result.outputs[0].token_ids
    assert model(torch.tensor([ids + tokens], device=DEVICE)).logits[0, 2:-1].argmax(1).tolist() == tokens


def test_a_patch_that_adds_noise_is_no_fault():
    model = tiny()
    model.lm_head.forward = lambda x, forward=model.lm_head.forward: forward(x + 0.1 * torch.randn_like(x))
    assert Engine(model).generate([[1, 2]], Greedy(), max_new_tokens=2)[0].error is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wrong_fused_copy_gives_way_to_the_models_own_layers(dtype, monkeypatch):
    """By less than bfloat16's rounding."""
    fuse = row_model.fuse

    def wrongly(module, *args):
        left_slow = fuse(module, *args)
        module.model.norm.register_forward_hook(lambda _, __, out: out * 1.002)
        return left_slow

    monkeypatch.setattr(row_model, "fuse", wrongly)
    engine, request = Engine(tiny().to(dtype)), Request([3, 1, 4], Greedy(), max_new_tokens=5)
    (result,) = engine.generate(request)
    (slow,) = engine.stats.slow_paths
    assert slow.startswith("no fused layers")
    assert OFF in slow
    assert not engine._core.runner.model.fused
    if dtype == torch.float32:
        assert_right(engine.model, request, result)


def test_a_fused_copy_that_raises_gives_way_too(monkeypatch):
    monkeypatch.setattr(row_model, "fuse", lambda *_: torch.zeros(2) @ torch.zeros(3))
    engine, request = Engine(tiny()), Request([3, 1, 4], Greedy(), max_new_tokens=5)
    assert_right(engine.model, request, engine.generate(request)[0])
    assert "a trial of its fused layers raised RuntimeError" in engine.stats.slow_paths[0]


def test_the_kernels_get_heads_whose_values_are_adjacent():
    given, heads = [], torch.randn(1, 2, 8, 3).mT
    context = SimpleNamespace(attend=lambda q, kv, *_, **__: given.extend([q, *kv]) or q)
    attention._paged_attention(torch.nn.Module(), heads, heads, heads, None, paged=context)
    assert [one.stride(2) for one in given] == [1, 1, 1]


@pytest.mark.parametrize(
    ("kind", "encoder_decoder", "cause"),
    [
        ("bloom", False, "computes attention itself"),
        ("stablelm", False, r"without the \*\*kwargs"),
        ("doge", False, "a mask that is not plainly causal, sliding or chunked"),
        ("glm_moe_dsa", False, "sparse, by an unknown indexer"),
        ("roberta", False, f"{OFF}, from position 0 on"),
        ("nllb-moe", True, "experts have a capacity"),
        ("umt5", True, "a position bias of its own"),
    ],
)
def test_a_refusal_names_its_cause(kind, encoder_decoder, cause):
    with pytest.raises(ValueError, match=f"{cause}.*backend=.reference"):
        Engine(any_model(kind, encoder_decoder).to(DEVICE))


def test_the_context_ends_where_hfs_cache_and_mask_disagree():
    engine = Engine(tiny(sliding_window=12))  # Llama's mask has no window, but its cache then has
    request = Request([3] * 6, Greedy(), max_new_tokens=6)
    assert_right(engine.model, request, engine.generate(request)[0])
    assert "context of 12, past which HF's cache drops keys" in engine.generate([[3] * 13], Greedy())[0].error


def test_rules_are_read_from_the_mask_at_any_size():
    def read(function):
        return masks.rule_of(masks.marked_mask(mask_function=function, dtype=torch.float32, device="cpu"))

    causal, both = masking_utils.causal_mask_function, masking_utils.and_masks
    window = masking_utils.sliding_window_causal_mask_function(10**6)
    chunks = masking_utils.chunked_causal_mask_function(8192, torch.zeros(1))
    assert [read(one) for one in (causal, window, chunks)] == [Rule(True), Rule(True, 10**6), Rule(True, 8192, True)]
    assert read(masking_utils.bidirectional_mask_function) == Rule(False)
    text, image = (masking_utils.blockwise_overlay(torch.tensor([[block]])) for block in (-1, 0))
    assert read(masking_utils.or_masks(window, text)) == Rule(True, 10**6)
    assert read(masking_utils.or_masks(window, image)) is None
    assert read(both(window, chunks)) is None
    assert read(both(causal, lambda batch, head, query, key: key != 10**5)) is None


@pytest.fixture
def trials(monkeypatch):
    made, init = [], Trial.__init__
    monkeypatch.setattr(Trial, "__init__", lambda self, *args: (made.append(self), init(self, *args))[1])
    return made


def test_a_trial_is_repeated_for_other_settings_and_not_for_other_weights_or_hooks(trials):
    Engine(tiny())
    model = tiny(seed=1)
    model.lm_head.register_forward_hook(lambda *_: None)
    Engine(model)
    assert len(trials) == 1
    model.model.layers[0].self_attn.scaling = 2.0
    Engine(model)
    Engine(tiny(rms_norm_eps=1e-3))
    assert len(trials) == 3


def test_weights_that_hide_attention_vouch_for_no_others(monkeypatch):
    blind = positions_along_the_pass(monkeypatch)
    for layer in blind.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()
    Engine(blind)
    with pytest.raises(ValueError, match=OFF):
        Engine(tiny())


def test_a_trial_calls_no_hook_and_draws_no_random_number():
    model, calls = tiny(), []
    model.model.layers[0].register_forward_hook(lambda *_: calls.append(1))
    state = torch.get_rng_state()
    Engine(model)
    assert not calls
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt2"])
def test_a_widened_pass_is_that_of_the_model_in_float32(family):
    model, ids = tiny(family).bfloat16(), torch.tensor([[3, 1, 4, 1, 5]], device=DEVICE)
    with torch.inference_mode(), Widened():
        widened = model(ids).logits
    assert model.dtype == torch.bfloat16
    torch.testing.assert_close(widened, model.float()(ids).logits, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, NotImplementedError])
def test_without_room_or_a_kernel_for_float32_the_trial_runs_in_half_precision(error, monkeypatch):
    def failing(*_, **__):
        raise error

    monkeypatch.setattr(Widened, "__torch_dispatch__", failing)
    assert Engine(tiny().bfloat16())._core.runner.model.fused
    with pytest.raises(ValueError, match=OFF):
        Engine(keys_of_the_wrong_layer(monkeypatch).bfloat16())
