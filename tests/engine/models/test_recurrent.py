"""The families with recurrent layers: against HF under greedy and beams, and else against the cache-free backend."""

import functools
import itertools
import math
import random

import pytest
import torch
from transformers import AutoModelForImageTextToText
from transformers.models.qwen3_5 import modeling_qwen3_5

import decodelab
from decodelab import BeamHF, Engine, Greedy, Request, Sampling, Speculative
from decodelab.engine.fusion.modules import FusedDeltaRule, FusedLayer
from decodelab.kernels import backend
from tests import programs, strategies
from tests.any_model import any_config, any_model
from tests.cache_free import embedded, letter_tokenizer
from tests.models import DEVICE, RECURRENT, VOCAB, blurred, shared, spoiled, tiny
from tests.references import (
    assert_equals_hf,
    assert_matches,
    assert_right,
    assert_same,
    close,
    hf_outputs,
    needs_pinned_rules,
    token_logprobs,
)
from tests.sweeps import sweep

pytestmark = needs_pinned_rules

QWEN = "qwen3_5_text"
ENGINES = {
    "roomy": {},
    "in chunks": {"block_size": 4, "chunk_size": 5},
    "without reuse": {"block_size": 2, "reuse": False},
    "preempted": {"block_size": 4, "chunk_size": 7},
}


def ids(length, seed=0):
    return random.Random(seed).choices(range(1, VOCAB), k=length)


def mostly_slow(cases, *quick):
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow, id=str(case)) for case in cases]


@functools.cache
def workload(family):
    """Requests, and HF's outputs for them. The longest prompt has several of a scan's chunks."""
    options = {"max_new_tokens": 9, "min_new_tokens": 6, "eos_token_id": [2]}
    plans = (70, Greedy()), (1, BeamHF(2)), (25, BeamHF(3, num_return_sequences=2)), (2, Greedy()), (9, BeamHF(2))
    requests = [Request(ids(length, length), strategy, **options) for length, strategy in plans]
    return requests, [hf_outputs(shared(family), one.prompt, one.strategy, **one.options) for one in requests]


@pytest.mark.parametrize("family", RECURRENT)
def test_greedy_and_beams_equal_hf_in_chunks_and_from_checkpoints(family, pace):
    engine = Engine(shared(family), block_size=4, chunk_size=48)
    assert_equals_hf(engine, *workload(family))
    assert [result.stats.cached_tokens for result in assert_equals_hf(engine, *workload(family))] == [68, 0, 24, 0, 8]
    assert [cause for cause in engine.stats.slow_paths if ": not fused, since " not in cause] == []
    assert bool(engine.stats.graphs) == (pace == "ahead")


@pytest.mark.parametrize("family", mostly_slow([one for one in RECURRENT if one != "mamba2"], QWEN))
def test_a_pool_that_preempts_changes_nothing(family, pace):
    requests = [Request(ids(9, seed), BeamHF(3), max_new_tokens=20) for seed in range(4)]
    engine = Engine(shared(family), block_size=4, cache_tokens=64)
    assert_same(engine.generate(requests), Engine(shared(family)).generate(requests))
    assert engine.stats.preemptions


def every_strategy(model):
    """All that are shipped, and some that a user might write, each with its limit. Their prompts start alike."""
    draft, other, by_length = (
        blurred(model, 0.01),
        shared("lfm2", seed=1),
        lambda texts: [-len(one.text) for one in texts],
    )
    few = Sampling(n=3)
    shipped = [
        *(Greedy(), BeamHF(3), decodelab.BeamLegacy(3), few),
        *(Speculative(), Speculative(draft, 3, branching=[2]), Speculative(other, 2, Sampling(n=2))),
        *(decodelab.DiverseBeam(), decodelab.StochasticBeam(3), decodelab.ConstrainedBeam(2, constraints=[[7, 8]])),
        *(
            decodelab.ContrastiveSearch(3),
            decodelab.DoLa([1]),
            decodelab.ContrastiveDecoding(other),
            decodelab.Guidance(),
        ),
        *(decodelab.SMC(by_length, 3), decodelab.StepBeam(samples=2, max_line_tokens=3), decodelab.BestOfN(base=few)),
        *(decodelab.MajorityVote(base=few), decodelab.MBR(base=few)),
        *(decodelab.DeepConf(n=3, window=3, top_k=3), decodelab.PowerSampling(moves=2, block_size=4)),
        *(
            decodelab.DVTS(n=4, samples=2, delimiter="a"),
            decodelab.REBASE(n=3, delimiter="a"),
            decodelab.CoTDecoding(2),
        ),
        decodelab.PhraseBan(["a", "b", "c", "d", "e"], stride=3),
    ]
    own = [
        strategies.VerifyTree(((3,), (4,), (3, 5))),
        strategies.Interjecting(),
        programs.wandering(2),
        programs.in_spans(),
    ]
    plans = [(one, 8) for one in shipped] + [(one, 14) for one in own] + [(decodelab.BestFirst(40, 3), 3)]
    # A concept feeds its probabilities back, so each step multiplies the rounding of those before it.
    plans.insert(4, (decodelab.SoftThinking(3, end_of_thinking="a"), 5))
    return [
        Request(ids(6) + ids(1 + place % 9, place), strategy, max_new_tokens=limit, min_new_tokens=2)
        for place, (strategy, limit) in enumerate(plans)
    ]


@functools.cache
def without_a_cache(family):
    requests = every_strategy(shared(family))
    return requests, Engine(shared(family), letter_tokenizer(), backend="cache_free").generate(requests, seed=0)


def test_no_shipped_strategy_is_left_out():
    kinds = {
        kind for kind in vars(decodelab).values() if isinstance(kind, type) and issubclass(kind, decodelab.Strategy)
    }
    assert kinds - {type(one.strategy) for one in every_strategy(shared(QWEN))} == {
        decodelab.Strategy,
        decodelab.Program,
    }


QUICK = {"in chunks": "ahead" if DEVICE.type == "cuda" else "in_step", "without reuse": "in_step", "preempted": "ahead"}


@pytest.mark.parametrize(
    ("family", "setting", "pace"),
    [
        pytest.param(
            family, setting, pace, marks=() if (family, pace) == (QWEN, QUICK.get(setting)) else pytest.mark.slow
        )
        for family, setting, pace in itertools.product(RECURRENT, ENGINES, ["in_step", "ahead"])
    ],
    indirect=["pace"],
)
def test_every_strategy_in_one_batch_equals_the_cache_free_backend(family, setting, pace, all_are_preempted):
    requests, expected = without_a_cache(family)
    if setting == "preempted":
        all_are_preempted()
    engine = Engine(shared(family), letter_tokenizer(), **ENGINES[setting])
    for _ in range(1 + (setting == "in chunks")):
        assert_same(engine.generate(requests, seed=0), expected)
    assert bool(engine.stats.preemptions) == (setting == "preempted")
    programs.assert_idle(engine)


@pytest.mark.parametrize("family", ["mamba2", "lfm2"])
def test_a_model_with_or_without_keys_drafts_parks_and_goes_back(family, all_are_preempted):
    model = shared(family)
    kinds = Speculative(blurred(model, 0.01), 3, branching=[2]), strategies.Interjecting(), programs.wandering(3)
    requests = [Request(ids(5 + place), kind, max_new_tokens=14) for place, kind in enumerate(kinds)]
    expected = Engine(model, backend="cache_free").generate(requests, seed=0)
    assert_same(Engine(model, block_size=4).generate(requests, seed=0), expected)
    all_are_preempted()
    assert_same(Engine(model, block_size=4, chunk_size=3).generate(requests, seed=0), expected)


@pytest.mark.parametrize("chunk_size", [4, 64])
@pytest.mark.parametrize("family", [QWEN, "mamba2"])
def test_given_continuations_are_scored_in_a_few_passes(family, chunk_size):
    engine, continuations = Engine(shared(family), chunk_size=chunk_size), [ids(n, n) for n in (21, 1, 2, 3, 12)]
    (result,) = engine.score([ids(7)], [continuations])
    for output, tokens in zip(result.outputs, continuations, strict=True):
        assert output.token_logprobs == close(token_logprobs(shared(family), ids(7), tokens))
    assert engine.stats.steps < 5
    assert engine.stats.peak_states < sum(map(len, continuations)) - 10


@pytest.mark.parametrize("family", sweep(["lfm2", QWEN, "mamba2", "falcon_h1"], quick=[QWEN, "mamba2"]))
def test_no_state_leaks_between_packed_requests(family, pace):
    """The requests that hold a NaN stand around the others, and leave their slots to later ones."""
    model, bad = spoiled(tiny(family), 0), [Request([3, 0, 4] * n, BeamHF(2), max_new_tokens=4) for n in (1, 5, 2)]
    good = [Request(ids(n), BeamHF(2), max_new_tokens=4, suppress_tokens=[0]) for n in (1, 11)]
    engine = Engine(model, block_size=4, reuse=False)
    for _ in range(2):
        results = engine.generate([bad[0], good[0], bad[1], good[1], bad[2]])
        assert all("NaN" in result.error for result in results[::2])
        for request, result in zip(good, results[1::2], strict=True):
            assert_right(model, request, result)


def test_vectors_in_prompts_reach_the_states():
    model = shared(QWEN)
    requests = [ids(9), Request(ids(9, 1), inputs_embeds=embedded(model, ids(9))), ids(9, 1)]
    plain, fed, other = Engine(model, block_size=4).generate(requests, BeamHF(2), max_new_tokens=5)
    assert_same([fed], [plain])
    assert other.outputs[0].score != close(fed.outputs[0].score)


@pytest.mark.parametrize("family", sweep([QWEN, "mamba2", "lfm2"], quick=[QWEN]))
def test_a_hook_steers_it_as_under_hf(family, pace, all_are_preempted):
    """The prompt's last token is then part of the prompt's state."""
    model = tiny(family)

    def steer(module, args, hidden):
        hidden[:, -1] += 0.5

    with model.base_model.layers[0].register_forward_hook(steer):
        requests = [Request(ids(n), kind, max_new_tokens=8) for n, kind in [(1, Greedy()), (9, BeamHF(3))]]
        for request, result in zip(requests, (engine := Engine(model, block_size=4)).generate(requests), strict=True):
            assert_right(model, request, result)
        (greedy,) = expected = hf_outputs(model, ids(6), Greedy(), max_new_tokens=12)
        assert_matches(engine.generate([ids(6)], programs.in_spans(), max_new_tokens=12, seed=0)[0], expected)
        (scored,) = engine.score([ids(6)], [greedy[0]])
        assert_same([scored], engine.score([ids(6)], [greedy[0]]))
        assert scored.outputs[0].token_logprobs == close(
            engine.generate([ids(6)], Greedy(), max_new_tokens=12)[0].outputs[0].token_logprobs
        )
        all_are_preempted()
        for request, result in zip(requests, engine.generate(requests), strict=True):
            assert_right(model, request, result)


@pytest.mark.parametrize("hooked", [False, True])
def test_the_drop_in_equals_hf_on_a_padded_batch(hooked):
    model, mask = tiny(QWEN), (torch.arange(11) >= torch.tensor([[0], [4]])).long().to(DEVICE)
    if hooked:
        model.lm_head.register_forward_hook(lambda _, __, logits: 2 * logits)
    tokens = torch.tensor([ids(11), ids(11, 1)], device=DEVICE) * mask
    given = {"attention_mask": mask, "num_beams": 2, "max_new_tokens": 8, "pad_token_id": 0}
    assert torch.equal(decodelab.generate(model, tokens, **given), model.generate(tokens, **given))


def test_a_patch_beside_the_recurrence_runs_and_one_within_it_is_refused(monkeypatch):
    model, request = tiny(QWEN), Request(ids(9), BeamHF(2), max_new_tokens=5)
    forward, own = modeling_qwen3_5.Qwen3_5RMSNormGated.forward, model.model.layers[0].linear_attn.norm
    with monkeypatch.context() as patch:
        patch.setattr(type(own), "forward", lambda norm, *given: forward(norm, *given) * (2 if norm is own else 1))
        assert_right(model, request, Engine(model).generate(request)[0])
    assert type(model.model.layers[0].linear_attn) is modeling_qwen3_5.Qwen3_5GatedDeltaNet

    with monkeypatch.context() as patch:
        patch.setattr(modeling_qwen3_5, "l2norm", lambda x, **_: x)
        with pytest.raises(ValueError, match=r"l2norm is not transformers' own.*backend=.reference"):
            Engine(model)
    mixer = model.model.layers[0].linear_attn
    mixer.forward = functools.partial(lambda whole, **given: 2 * whole(**given), mixer.forward)
    with pytest.raises(ValueError, match=r"has a patch.*backend=.reference"):
        Engine(model)


def modules_of(engine):
    return list(engine._core.runner.model.module.modules())


@pytest.mark.parametrize("adapted", [False, True])
def test_qwen_3_5_is_fused_throughout(adapted):
    model, request = tiny(QWEN), Request(ids(9), BeamHF(2), max_new_tokens=5)
    if adapted:
        peft = pytest.importorskip("peft", reason="PEFT is not installed")
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", r=2, init_lora_weights=False))
    engine = Engine(model)
    assert_right(model, request, engine.generate(request)[0])
    assert engine.stats.slow_paths == []
    layers = [one for one in modules_of(engine) if isinstance(one, FusedLayer)]
    assert [type(layer._steps[0].fused.__self__) is FusedDeltaRule for layer in layers] == [True, False, True]


@pytest.mark.parametrize("kind", sweep(["qwen3_5", "qwen3_5_moe"], quick=["qwen3_5"]))
def test_a_checkpoint_inside_a_vision_wrapper_decodes_text(kind, tmp_path):
    torch.manual_seed(0)
    config = any_config(kind)
    config.vision_config.update({"depth": 1, "out_hidden_size": 32})
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").to(DEVICE).eval()
    model.save_pretrained(tmp_path)
    request = Request(ids(13), BeamHF(3), max_new_tokens=6, eos_token_id=[2])
    for engine in (Engine(model), Engine.from_pretrained(tmp_path)):
        assert_right(model, request, engine.generate(request)[0])
        assert engine._core.runner.cache.states is not None


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", sweep(RECURRENT, quick=[QWEN]))
def test_in_half_precision_it_stays_near_float32(family, dtype):
    model = tiny(family, initializer_range=0.1).to(dtype)
    (result,) = (engine := Engine(model)).generate([ids(70)], Greedy(), max_new_tokens=6)
    assert engine._core.runner.model.fused
    (output,) = result.outputs
    assert math.dist(output.token_logprobs, token_logprobs(model.float(), ids(70), output.token_ids)) < 0.15


@pytest.mark.extended
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about padding rows
@pytest.mark.parametrize("family", mostly_slow(RECURRENT, QWEN))
def test_the_triton_kernels_serve_it(family, triton, monkeypatch):
    """On a GPU, so they do in all the tests above."""
    monkeypatch.setattr(backend, "choose", lambda device: triton)
    if DEVICE.type == "cpu":
        monkeypatch.setattr("decodelab.kernels.attention_triton._PROGRAMS", 1)
        monkeypatch.setattr("decodelab.kernels.checksum_triton._SHARES", 1)
    model, beams = shared(family), Request(ids(21), BeamHF(2), max_new_tokens=3)
    drafts = Request(ids(3), strategies.VerifyTree(((3,), (3, 5))), max_new_tokens=3)
    searched, drafted = Engine(model).generate([beams, drafts])
    assert_right(model, beams, searched)
    assert_matches(drafted, hf_outputs(model, drafts.prompt, Greedy(), max_new_tokens=3))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: any_model("jamba"), "recurrent layers are of an unknown kind"),
        (lambda: tiny("mamba2", time_step_limit=(0.2, 0.4)), "time steps have limits"),
        (lambda: tiny("lara_mini", sliding_window=4), "beside sliding"),
    ],
)
def test_other_recurrences_are_refused(make, cause):
    with pytest.raises(ValueError, match=f"{cause}.*backend=.reference"):
        Engine(make().to(DEVICE))
