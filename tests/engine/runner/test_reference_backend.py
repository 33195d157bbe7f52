import gc

import pytest
import torch
from transformers import LlamaForCausalLM

from decodelab import BeamHF, BeamLegacy, DoLa, Engine, Greedy, Request, Sampling, Speculative, program
from decodelab.engine.models.trial import VerdictCache
from decodelab.engine.runner import cache_trial, hf_cache
from decodelab.engine.runner.cached_passes import CachedPasses
from decodelab.engine.scheduling import scheduler
from tests.any_model import any_model
from tests.models import blurred, shared, tiny
from tests.references import assert_right, assert_same
from tests.strategies import BestFirst
from tests.sweeps import sweep

PROMPTS = [[7], list(range(3, 12)), [9, 4, 8, 3, 6] * 2 + [7, 10, 11] * 5]
RECURRENT = "mamba", "mamba2", "lfm2", "qwen3_5_text", "falcon_h1", "nemotron_h"
MAMBA = {"n_groups": 1, "chunk_size": 8}
FALCON_H1 = {"d_ssm": 32, "n_heads": 4, "d_head": 8, "d_state": 8, **MAMBA}
SETTINGS = {
    "mamba2": {"num_heads": 8, "head_dim": 8, "state_size": 8, **MAMBA},
    "falcon_h1": {f"mamba_{name}": value for name, value in FALCON_H1.items()},
    "nemotron_h": {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 8, **MAMBA},
    "qwen3_5_text": {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "zamba2": {"chunk_size": 8, "mamba_d_state": 8},
    "falcon": {"alibi": True},
}


def built(kind):
    return any_model(kind, encoder_decoder=kind == "t5", **SETTINGS.get(kind, {}))


def assert_equals_hf(engine, model=None):
    kinds = Greedy(), BeamHF(3), Greedy()
    requests = [Request(*pair, max_new_tokens=14, eos_token_id=[5]) for pair in zip(PROMPTS, kinds, strict=True)]
    for request, result in zip(requests, engine.generate(requests), strict=True):
        assert_right(model or engine.model, request, result)


@pytest.fixture
def passes(monkeypatch):
    """The rows and the new tokens of each pass on a cache."""
    shapes, run = [], CachedPasses.run

    def noted(self, cohort, entries, *others):
        shapes.append(entries.shape)
        return run(self, cohort, entries, *others)

    monkeypatch.setattr(CachedPasses, "run", noted)
    return shapes


@pytest.mark.parametrize(
    "kind",
    [
        *RECURRENT,
        pytest.param("zamba2", marks=pytest.mark.extended),
        "bloom",
        "mpt",
        "falcon",
        "mistral",
        "gemma3_text",
    ],
)
def test_rows_of_any_lengths_share_a_cache_and_equal_hf(kind):
    engine = Engine(built(kind), backend="reference")
    assert_equals_hf(engine)
    assert engine.stats.slow_paths == []


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("t5", "only rows of equal length share a pass: it is an encoder-decoder"),
        ("llama4_text", "equal length share a pass: Llama4TextAttention takes its positions from the cache's length"),
        ("bart", "only rows of equal length share a pass: in a trial its logits were up to"),
        ("deepseek_v32", "each row has a pass of its own: its kind of cache"),
        ("openai-gpt", "without a cache: a trial raised"),
    ],
)
def test_a_model_that_allows_less_is_slower_and_says_why(kind, cause):
    engine = Engine(built(kind), backend="reference")
    assert_equals_hf(engine)
    (found,) = engine.stats.slow_paths
    assert cause in found


def test_a_model_that_keeps_its_states_on_its_modules_runs_without_a_cache():
    """HF's own beams leave those states in their old order."""
    engine, request = (
        Engine(built("recurrent_gemma"), backend="reference"),
        Request([3], BeamLegacy(3), max_new_tokens=6),
    )
    assert_right(engine.model, request, engine.generate(request)[0])
    assert "without a cache: in a trial its logits were up to" in engine.stats.slow_paths[0]


@program
async def going_back(node):
    first = await node.generate(Sampling(n=2), max_new_tokens=4)
    given = await first[0][:2].extend([8, 9])
    return await given.generate(BeamHF(2))


@pytest.mark.parametrize("kind", sweep(["qwen3_5_text", "falcon_h1", "bloom", "minimax", "t5"], quick=["falcon_h1"]))
def test_every_strategy_gives_what_it_gives_without_a_cache(kind):
    """HF's own beams leave MiniMax's recurrent states in their old order."""
    model = built(kind)
    kinds = [BeamHF(2), Sampling(n=2), Speculative(blurred(model), 3, Sampling(), branching=[2]), Speculative(model, 2)]
    kinds += [Speculative("ngram"), going_back(), DoLa([1])]
    requests = [Request([3, 4, 6] * (1 + i), kind, max_new_tokens=7) for i, kind in enumerate(kinds)]
    requests.append(Request([3], BestFirst(400), max_new_tokens=2))
    assert_same(*(Engine(model, backend=name).generate(requests, seed=0) for name in ("reference", "cache_free")))


@pytest.mark.parametrize("strategy", [Sampling(n=4), BeamHF(4)])
def test_each_prompt_has_one_pass_and_then_each_step(strategy, passes):
    engine = Engine(shared(), backend="reference")
    engine.generate([[1]], Greedy(), max_new_tokens=1)  # the trial
    passes.clear()
    engine.generate(PROMPTS, strategy, max_new_tokens=9, ignore_eos=True, seed=0)
    assert passes[:3] == [(1, 1), (1, 9), (1, 25)]
    assert [tokens for _, tokens in passes[3:]] == [1] * 8


def test_a_draft_never_computes_its_sequence_again(passes):
    engine, strategy = Engine(shared(), backend="reference"), Speculative(blurred(shared()), 3)
    engine.generate([[1]], strategy, max_new_tokens=2)
    passes.clear()
    engine.generate(PROMPTS[2:], strategy, max_new_tokens=30, ignore_eos=True)
    assert len([shape for shape in passes if shape[1] > 1]) == 2


def test_requests_join_and_leave_as_memory_allows(monkeypatch, passes):
    engine = Engine(model := built("lfm2"), backend="reference")
    requests = [Request(PROMPTS[i % 3], Greedy(), max_new_tokens=3 + 4 * (i % 4)) for i in range(8)]
    room = 3.5 * scheduler._COPIES * engine._core.runner.row_bytes(40)
    monkeypatch.setattr(scheduler, "free_bytes", lambda device: int(room))
    passes.clear()
    for request, result in zip(requests, engine.generate(requests, ignore_eos=True), strict=True):
        assert_right(model, request, result)
    assert max(rows for rows, _ in passes) == 3


def test_memory_follows_the_live_rows():
    held = []

    def cohorts():
        return [one for one in gc.get_objects() if type(one) is hf_cache.Cohort]

    def note(ids, scores):
        held.append([one.lengths for one in cohorts()])
        return scores

    gc.collect()
    engine, options = Engine(shared(), backend="reference"), {"ignore_eos": True}
    short = Request(PROMPTS[0], Greedy(), max_new_tokens=4, logits_processor=[note], **options)
    engine.generate([short, Request(PROMPTS[2], BeamHF(3), max_new_tokens=2, **options)])
    assert [sorted(map(sorted, step)) for step in held] == [[[1], [25]], [[2, 26, 26, 26]], [[3]], [[4]]]
    assert not cohorts()


def test_weights_may_change_between_calls():
    engine = Engine(model := built("lfm2"), backend="reference")
    assert_equals_hf(engine)
    for weight in model.parameters():
        weight.data.mul_(-1.1)
    assert_equals_hf(engine)


def steered(states):
    states = states.clone()
    states[:, -1] += 0.5
    return states


@pytest.mark.parametrize("way", ["hook", "patch"])
def test_the_callers_code_sees_each_prompt_whole_and_then_single_tokens(way):
    model = tiny()
    mlp, own = model.model.layers[0].mlp, model.model.layers[0].mlp.forward
    if way == "hook":
        mlp.register_forward_hook(lambda _, __, output: steered(output))
    else:
        mlp.forward = lambda states: steered(own(states))
    engine = Engine(model, backend="reference")
    assert_equals_hf(engine)
    assert "only rows of equal length share a pass: it has " in engine.stats.slow_paths[0]
    kinds = going_back(), BestFirst(400), Speculative("ngram")
    requests = [Request([3, 4] * 3, kind, max_new_tokens=n) for kind, n in zip(kinds, (7, 2, 7), strict=True)]
    assert_same(engine.generate(requests, seed=0), Engine(model).generate(requests, seed=0))


class OwnCode(LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)


class IgnoresItsCache(LlamaForCausalLM):
    def forward(self, input_ids, **kwargs):
        return super().forward(input_ids, use_cache=False)


@pytest.mark.parametrize(("kind", "cost"), [(OwnCode, "equal length"), (IgnoresItsCache, "without a cache")])
def test_a_model_with_its_own_code_uses_its_cache_only_if_that_works(kind, cost):
    model = tiny()
    model.__class__ = kind
    engine = Engine(model, backend="reference")
    assert_equals_hf(engine, tiny())
    assert cost in engine.stats.slow_paths[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_trial_sees_states_that_do_not_follow_their_rows(dtype, monkeypatch):
    model, states = built("lfm2").to(dtype), hf_cache._states
    assert cache_trial.verdict_on(Engine(model, backend="reference")._core.runner.model).cause is None

    def reversed_rows(each, picks):
        found = states(each, picks)
        return found.flip(0) if isinstance(found, torch.Tensor) else found

    monkeypatch.setattr(hf_cache, "_states", reversed_rows)
    monkeypatch.setattr(cache_trial, "_verdicts", VerdictCache())
    engine = Engine(model, backend="reference")
    engine.generate(PROMPTS, Greedy(), max_new_tokens=2)
    assert "each row has a pass of its own: in a trial" in engine.stats.slow_paths[0]


@pytest.mark.parametrize("family", ["mamba", "bloom", "t5"])
def test_models_that_the_paged_path_refuses_equal_hf(family):
    model = tiny(family)
    requests = [Request([1, 2, 3, 4], kind, max_new_tokens=5, eos_token_id=[5]) for kind in (Greedy(), BeamLegacy(2))]
    for request, result in zip(requests, Engine(model, backend="reference").generate(requests), strict=True):
        assert_right(model, request, result)


def test_every_strategy_gives_what_it_gives_on_the_paged_path():
    model = shared("gemma2")
    kinds = [BeamHF(2), Sampling(n=2), Speculative(blurred(model), 2, Sampling(), branching=[2]), Speculative("ngram")]
    requests = [Request([1, 2, 3] * (1 + i), kind, max_new_tokens=6) for i, kind in enumerate(kinds)]
    requests.append(Request([1], BestFirst(400), max_new_tokens=2))
    plain, paged = (Engine(model, backend=name).generate(requests, seed=0) for name in ("reference", "paged"))
    assert_same(plain, paged)


def test_length_dependent_rotary_runs_past_its_limit():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    model = tiny(rope_parameters=rope, max_position_embeddings=8)
    assert "dynamic rotary" in Engine(model).generate([[1, 2] * 5], Greedy(), max_new_tokens=3)[0].error
    engine = Engine(model, backend="reference")
    together = engine.generate([[1, 2] * 12, [1, 2] * 5], Greedy(), max_new_tokens=1)
    assert_right(model, Request([1, 2] * 5, Greedy(), max_new_tokens=1), together[1])


def test_a_folder_of_any_causal_model_loads(tmp_path):
    tiny("bloom").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match='backend="reference"'):
        Engine.from_pretrained(tmp_path)
    assert Engine.from_pretrained(tmp_path, backend="reference").generate([[1]], Greedy())[0].error is None


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: Engine(shared(), backend="fast"), "backend must be 'paged' or 'reference'"),
        (lambda: Engine(shared(), cache_tokens=64, backend="reference"), "no use for cache_tokens"),
        (lambda: Engine(shared(), backend="reference").generate([[1]], Greedy(), keep_cache=True), "nothing to keep"),
        (lambda: Engine(shared(), backend="reference").block_hashes([1]), "has a cache of blocks"),
    ],
)
def test_what_needs_a_cache_is_refused(action, message):
    with pytest.raises(ValueError, match=message):
        action()
