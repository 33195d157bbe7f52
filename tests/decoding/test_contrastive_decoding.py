import pytest

from decodelab import Engine, Greedy, Sampling, check_strategy
from decodelab.decoding.contrastive_decoding import ContrastiveDecoding
from tests.cache_free import contrasted, forward, random_requests
from tests.models import shared, spoiled, table_model, tiny
from tests.references import assert_matches, assert_same


def distributions(model, request, tokens):
    strategy = request.strategy
    amateur, _ = forward(strategy.amateur, request.prompt[0 if strategy.amateur_reads_prompt else -1 :], tokens)
    return forward(model, request.prompt, tokens)[0], amateur / strategy.amateur_temperature


def test_random_cases_equal_the_reference(pace):
    def strategy(rng):
        base = rng.choice([Greedy(), Sampling(n=2, seed=3, temperature=2.0)])
        settings = rng.choice([0.05, 0.3]), rng.choice([0.5, 1.0, 3.0]), rng.choice([True, False])
        return ContrastiveDecoding(shared("gpt2"), *settings, base=base)

    model, requests = shared(), random_requests(pace, 5, strategy)
    for request, result in zip(requests, Engine(model).generate(requests), strict=True):
        assert_matches(result, contrasted(request, lambda tokens, own=request: distributions(model, own, tokens)))


@pytest.mark.parametrize(
    ("alpha", "options", "expected"),
    [
        (1.0, {}, [0, 0]),
        (0.1, {}, [1, 1]),  # 2 has the best ratio, and is not plausible
        (0.0, {}, [2, 2]),  # the amateur rules out 2, and both rule out 3
        (1.0, {"suppress_tokens": [0]}, [1, 1]),
        (0.1, {"presence_penalty": 1.0}, [1, 0]),  # it must not cancel in the ratio
    ],
)
def test_cases_worked_by_hand(alpha, options, expected):
    expert, amateur = table_model(4, {}, [0.6, 0.38, 0.02, 0.0]), table_model(4, {}, [0.7, 0.3, 0.0, 0.0])
    (result,) = Engine(expert).generate([[0]], ContrastiveDecoding(amateur, alpha), max_new_tokens=2, **options)
    assert result.outputs[0].token_ids == expected


@pytest.mark.parametrize("wrong", [{"amateur": None}, {"alpha": -1}, {"amateur_temperature": 0}])
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        ContrastiveDecoding(**{"amateur": "a/name"} | wrong)


def test_it_passes_the_check():
    report = check_strategy(ContrastiveDecoding(shared("gpt2")), ["12 34", "3"], max_new_tokens=5)
    assert report.passed, report


@pytest.mark.parametrize("options", [{}, {"logits_processor": lambda _, scores: scores}], ids=["alone", "processed"])
@pytest.mark.parametrize("base", [Greedy(), Sampling(n=2, seed=0)], ids=["greedy", "sampling"])
def test_nan_from_the_amateur_fails_its_request_alone(base, options, pace):
    engine, options = Engine(shared()), {"suppress_tokens": [7], "max_new_tokens": 4, **options}
    good, bad = engine.generate([[1], [7]], ContrastiveDecoding(spoiled(tiny(seed=1), 7), base=base), **options)
    assert bad.error == "at step 1, ContrastiveDecoding gave a branch or a token the score NaN"
    assert_same([good], engine.generate([[1]], ContrastiveDecoding(shared(seed=1), base=base), **options))
