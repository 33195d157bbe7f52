import pytest

from decodelab import BeamHF, BeamLegacy, Engine, Greedy, Request, Sampling, Speculative
from tests.models import blurred, shared, tiny
from tests.references import assert_right, assert_same
from tests.strategies import BestFirst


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
        (lambda: Engine(shared(), backend="reference").block_hashes([1]), "has no cache"),
    ],
)
def test_what_needs_a_cache_is_refused(action, message):
    with pytest.raises(ValueError, match=message):
        action()
