import math
import random

import pytest

from decodelab import BeamHF, Engine, Greedy, Request
from tests.models import FAMILIES, shared, table_model
from tests.references import (
    assert_matches,
    assert_right,
    close,
    hf_outputs,
    random_beam,
    random_options,
    random_prompt,
    token_logprobs,
)
from tests.sweeps import sweep


@pytest.mark.parametrize("seed", sweep(range(5), quick=[0]))
@pytest.mark.parametrize("family", FAMILIES)
def test_random_cases_equal_hf(family, seed, pace):
    """Twelve cases in a batch: three requests for each of four settings."""
    rng, model = random.Random(f"{family}{seed}{pace}"), shared(family, seed)
    strategies = [random_beam(rng) for _ in range(4)] * 3
    requests = [Request(random_prompt(rng), strategy, **random_options(rng)) for strategy in strategies]
    results = Engine(model, block_size=rng.choice([4, 16])).generate(requests)
    for request, result in zip(requests, results, strict=True):
        assert_right(model, request, result)
    assert {output.finish_reason for result in results for output in result.outputs} == {"eos", "length"}


def test_logprob_is_the_models_own_and_score_is_penalised(pace):
    model, prompt = shared(), [3, 1, 4, 1, 5]
    strategy = BeamHF(3, length_penalty=2.0, num_return_sequences=3)
    (result,) = Engine(model).generate([prompt], strategy, max_new_tokens=9, min_new_tokens=3, eos_token_id=[2, 7])
    for output in result.outputs:
        expected = token_logprobs(model, prompt, output.token_ids)
        assert output.token_logprobs == close(expected)
        assert output.logprob == close(sum(expected))
        assert output.score == close(sum(expected) / len(expected) ** 2)


@pytest.mark.parametrize("early_stopping", [True, False, "never"])
def test_one_beam_gives_greedys_tokens(early_stopping, pace):
    rng, engine = random.Random(0), Engine(shared())
    requests = [Request(random_prompt(rng), **random_options(rng)) for _ in range(12)]
    beam, greedy = engine.generate(requests, BeamHF(1, 2.0, early_stopping)), engine.generate(requests, Greedy())
    for one, other in zip(beam, greedy, strict=True):
        (output,) = other.outputs
        assert_matches(one, [(output.token_ids, output.logprob / len(output.token_ids) ** 2)])


def test_the_prompt_does_not_count_towards_the_length():
    results = Engine(table_model(7, {})).generate(
        [[1] * 2, [1] * 50], BeamHF(3, num_return_sequences=3), eos_token_id=0
    )
    assert [output.score for result in results for output in result.outputs] == close([-math.log(7)] * 6)


@pytest.mark.parametrize(("early_stopping", "length"), [(True, 1), (False, 1), ("never", 10)])
def test_only_never_finds_a_slow_starter(early_stopping, length):
    model = table_model(5, {(0, ...): [0.44, 0.42, 0.135, 0.004, 0.001]}, [1e-4, 2e-4, 0.999, 3e-4, 4e-4])
    strategy, options = BeamHF(2, early_stopping=early_stopping), {"max_new_tokens": 10, "eos_token_id": [0, 1]}
    (result,) = Engine(model).generate([[3]], strategy, **options)
    assert len(result.outputs[0].token_ids) == length
    assert_matches(result, hf_outputs(model, [3], strategy, **options))


def test_nothing_follows_an_eos_even_if_another_is_likeliest():
    model = table_model(4, {}, [0.6, 0.25, 0.1, 0.05])
    (result,) = Engine(model).generate([[1]], BeamHF(4, num_return_sequences=4), max_new_tokens=6, eos_token_id=0)
    sequences = [tuple(output.token_ids) for output in result.outputs]
    assert len(set(sequences)) == 4
    assert not any(0 in sequence[:-1] for sequence in sequences)


def test_a_neighbour_that_ends_much_later_changes_nothing(pace):
    engine, strategy = Engine(shared()), BeamHF(4, num_return_sequences=4)
    short = Request([5, 6, 7], max_new_tokens=30, eos_token_id=[1, 2, 3, 4])
    (alone,) = engine.generate([short], strategy)
    beside, _ = engine.generate([short, Request([9] * 30, max_new_tokens=90)], strategy)
    assert_matches(beside, [(output.token_ids, output.score) for output in alone.outputs])


def test_fewer_continuations_than_beams_give_no_dead_duplicates(pace):
    model = table_model(3, {}, [0.5, 0.3, 0.2])
    (result,) = Engine(model).generate([[0]], BeamHF(8, num_return_sequences=8), max_new_tokens=1)
    assert_matches(result, [([0], math.log(0.5)), ([1], math.log(0.3)), ([2], math.log(0.2))])


def test_a_search_wider_than_an_attention_tile_equals_hf(pace):
    model, request = (
        shared(vocab_size=300),
        Request([1, 2, 3] * 7, BeamHF(70, num_return_sequences=5), max_new_tokens=6),
    )
    assert_right(model, request, Engine(model).generate([request])[0])


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"num_beams": 0}, ValueError, "num_beams must be an integer of at least 1, not 0"),
        ({"num_beams": 2.0}, TypeError, "num_beams must be an integer"),
        ({"num_beams": True}, TypeError, "num_beams must be an integer"),
        ({"num_beams": 2, "num_return_sequences": 3}, ValueError, r"num_return_sequences \(3\).*num_beams \(2\)"),
        ({"num_return_sequences": 0}, ValueError, "num_return_sequences"),
        ({"length_penalty": math.nan}, ValueError, "length_penalty must be finite"),
        ({"length_penalty": "1"}, TypeError, "length_penalty must be a number"),
        ({"early_stopping": "always"}, ValueError, 'True, False or "never"'),
        ({"early_stopping": 1}, ValueError, 'True, False or "never"'),
    ],
)
def test_a_wrong_setting_is_named(settings, error, message):
    with pytest.raises(error, match=message):
        BeamHF(**settings)
