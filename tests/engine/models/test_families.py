"""The families that docs/models.md names, each against HF with texts that are longer than its windows."""

import functools
import math
import random

import pytest
import torch

import decodelab
from decodelab import BeamHF, DoLa, Engine, Greedy, Request, Speculative
from decodelab.kernels import backend
from tests import survey
from tests.any_model import REACH, VOCAB, any_model
from tests.models import DEVICE, blurred
from tests.references import assert_equals_hf, assert_matches, assert_right, hf_outputs, needs_pinned_rules
from tests.sweeps import sweep

pytestmark = needs_pinned_rules

CAUSAL = ["olmo2", "olmo3", "smollm3", "granite", "glm4", "cohere2", "phi", "phimoe", "deepseek_v3"]
CAUSAL += ["gemma3n_text", "gemma4_text", "llama4_text"]
SEQ2SEQ = ["mbart", "mt5", "pegasus", "m2m_100"]  # the last is NLLB's type
NAMED = CAUSAL + SEQ2SEQ
UNUSUAL = ["gemma4_text", "llama4_text", "m2m_100"]
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2, "logits_scaling": 2.0}


@functools.cache
def named(family):
    return any_model(family, family in SEQ2SEQ, **GRANITE if family == "granite" else {}).to(DEVICE)


@functools.cache
def workload(family):
    """Requests, and HF's outputs for them. An encoder-decoder's windows and positions are in its output."""
    rng, new = random.Random(1), REACH + 3
    options = {"max_new_tokens": new, "min_new_tokens": new - 3, "eos_token_id": [2]}
    requests = [
        Request([rng.randrange(3, VOCAB) for _ in range(length)], strategy, **options)
        for length, strategy in [(29, Greedy()), (25, BeamHF(3, num_return_sequences=2)), (6, BeamHF(2))]
    ]
    return requests, [hf_outputs(named(family), one.prompt, one.strategy, **one.options) for one in requests]


@pytest.mark.parametrize("family", NAMED)
def test_greedy_and_beams_equal_hf_also_from_reused_blocks(family):
    engine = Engine(named(family), block_size=4, chunk_size=16)
    assert_equals_hf(engine, *workload(family))
    assert all(result.stats.cached_tokens for result in assert_equals_hf(engine, *workload(family)))
    known = ": not fused, since ", "PhimoeForCausalLM cannot be captured"  # it makes its rotary table on the host
    assert [cause for cause in engine.stats.slow_paths if not any(one in cause for one in known)] == []


@pytest.mark.parametrize("family", sweep(NAMED, quick=UNUSUAL))
def test_a_tight_pool_changes_nothing(family, pace):
    tokens = 48 if family in SEQ2SEQ else 56 if family == "phimoe" else 72  # all of PhiMoE's layers have windows
    engine = Engine(named(family), block_size=4, cache_tokens=tokens)
    assert_equals_hf(engine, *workload(family))
    assert engine.stats.preemptions or engine.stats.steps > REACH + 6  # some were recomputed, or had to wait


@pytest.mark.parametrize("family", sweep(NAMED, quick=UNUSUAL))
def test_speculation_equals_greedy(family):
    (request, *_), (expected, *_) = workload(family)
    strategy = Speculative(blurred(named(family), noise=0.005), 3, branching=[2])
    engine = Engine(named(family), block_size=4)
    assert_matches(engine.generate([request.prompt], strategy, **request.options)[0], expected)
    assert engine.stats.steps < len(expected[0][0])


@pytest.mark.parametrize("family", UNUSUAL)
def test_a_hooked_model_runs_in_hfs_shapes(family, pace):
    """Its prompts attend in scratch memory, where a layer that shares another's keys no longer finds them."""
    seen, model = [], named(family)
    with model.get_output_embeddings().register_forward_hook(lambda _, __, out: seen.append(out.shape)):
        assert_equals_hf(Engine(model, block_size=4), *workload(family))
    assert seen


@pytest.mark.gpu
@pytest.mark.parametrize("family", NAMED)
def test_on_a_gpu_it_equals_hf_through_the_kernels(family, triton):
    """So do the tests above, since their engines are made in the same way."""
    engine = Engine(named(family), block_size=4)
    assert engine._core.runner.model.backend is triton
    assert_equals_hf(engine, *workload(family))


@pytest.mark.extended
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about padding rows
@pytest.mark.parametrize(
    "family", [one if one in UNUSUAL[:2] else pytest.param(one, marks=pytest.mark.slow) for one in NAMED]
)
def test_the_triton_kernels_serve_it_in_the_interpreter_too(family, triton, monkeypatch):
    monkeypatch.setattr(backend, "choose", lambda device: triton)
    if DEVICE.type == "cpu":
        monkeypatch.setattr("decodelab.kernels.attention_triton._PROGRAMS", 1)
        monkeypatch.setattr("decodelab.kernels.checksum_triton._SHARES", 1)
    request = Request(list(range(3, 2 + 2 * REACH)), BeamHF(2), max_new_tokens=4)
    assert_right(named(family), request, Engine(named(family)).generate(request)[0])


def test_layers_that_share_keys_store_them_once_in_pools_of_their_own_head_size():
    shapes = Engine(named("gemma4_text"))._core.runner.model.shapes
    assert [(shape.window, shape.layers, shape.dim) for shape in shapes] == [(None, 1, 16), (REACH, 1, 8)]


def test_nllb_starts_with_its_language_and_counts_a_pad_token_as_hf_does():
    model = named("m2m_100")
    for language in (40, model.config.pad_token_id):
        request = Request([5, 6, 7, 2], BeamHF(3), max_new_tokens=8, forced_bos_token_id=language)
        (result,) = Engine(model).generate(request)
        assert result.outputs[0].token_ids[0] == language
        assert_right(model, request, result)


@pytest.mark.parametrize("family", ["llama4_text", "gemma4_text"])
def test_the_drop_in_equals_hf_on_a_padded_batch(family):
    ids = torch.randint(3, VOCAB, (2, 15), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    mask = (torch.arange(15) >= torch.tensor([[0], [4]])).long().to(DEVICE)
    given = {"attention_mask": mask, "num_beams": 2, "max_new_tokens": 10, "pad_token_id": 0}
    model = named(family)
    assert torch.equal(decodelab.generate(model, ids * mask, **given), model.generate(ids * mask, **given))


@pytest.mark.parametrize("kind", ["gemma3n_text", "hrm_text"])
def test_hidden_states_that_are_not_one_for_each_layer_are_refused(kind):
    with pytest.raises(ValueError, match=r"hidden states .* not one for each layer"):
        Engine(any_model(kind).to(DEVICE)).generate([[3, 4, 5]], DoLa([0]), max_new_tokens=2)


def decoded_in(dtype, kind, encoder_decoder):
    engine = Engine(any_model(kind, encoder_decoder).to(DEVICE, dtype))
    (result,) = engine.generate([list(range(3, 20))], BeamHF(2), max_new_tokens=3)
    assert result.error is None
    assert math.isfinite(result.outputs[0].logprob)
    return engine


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", sweep(NAMED, quick=UNUSUAL))
def test_it_passes_its_trial_in_half_precision(family, dtype):
    assert decoded_in(dtype, family, family in SEQ2SEQ)._core.runner.model.fused


@pytest.fixture(scope="module")
def found():
    return {(kind, name): survey.surveyed(kind, name) for name, kinds in survey.MAPPINGS.items() for kind in kinds}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_changes_no_verdict(found, dtype):
    for (kind, mapping), finding in found.items():
        if finding.verdict == "equal":
            decoded_in(dtype, kind, mapping == "seq2seq")


@pytest.mark.slow
def test_of_all_model_types_none_is_wrong_and_most_are_equal(found):
    assert {kind: one.cause for kind, one in found.items() if one.verdict == "wrong"} == {}
    causal = [one.verdict for one in found.values() if one.group == "causal"]
    assert causal.count("equal") >= len(causal) * 2 / 3
