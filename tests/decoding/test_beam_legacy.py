import math
import random

import pytest

from decodelab import BeamHF, BeamLegacy, Engine, Request
from tests.models import FAMILIES, shared, table_model
from tests.references import assert_matches, assert_right, hf_outputs, random_options, random_prompt
from tests.sweeps import sweep

A, B, EOS = range(3)


@pytest.mark.parametrize("family", sweep(FAMILIES, quick=["gpt2", "llama"]))
def test_random_cases_equal_a_cache_free_oracle(family, pace):
    rng, model = random.Random(family + pace), shared(family)
    widths = [rng.randint(1, 8) for _ in range(5)] * 3
    requests = [Request(random_prompt(rng), BeamLegacy(k, k), **random_options(rng)) for k in widths]
    for request, result in zip(requests, Engine(model).generate(requests), strict=True):
        assert_right(model, request, result)
        assert len({tuple(output.token_ids) for output in result.outputs}) == request.strategy.num_beams


def test_the_worked_case_loses_what_a_fixed_width_finds(pace):
    rows = {(0, ...): [0.5, 0.2, 0.3], (1, A): [0.5, 0.4, 0.1], (2, A): [0.35, 0.25, 0.4], (2, B): [0.05, 0.05, 0.9]}
    requests = [Request([A], BeamLegacy(2, 2)), Request([A], BeamHF(2, 0.0, num_return_sequences=2))]
    shrinking, fixed = Engine(table_model(3, rows)).generate(requests, eos_token_id=EOS)
    assert_matches(shrinking, [([EOS], math.log(0.3)), ([A, A, EOS], math.log(0.1))])
    assert_matches(fixed, [([EOS], math.log(0.3)), ([A, B, EOS], math.log(0.18))])


def test_without_an_eos_it_is_hfs_search_without_a_penalty(pace):
    model, prompt = shared(), [4, 8, 15, 16]
    (result,) = Engine(model).generate([prompt], BeamLegacy(5, 5), max_new_tokens=12)
    assert_matches(result, hf_outputs(model, prompt, BeamHF(5, 0.0, num_return_sequences=5), max_new_tokens=12))


def three_of_four_end_at_once():
    """Each of the tokens 0 to 3 is followed by itself, so four beams never merge."""
    repeat = {(p, t): [0.96 if u == t else 0.01 for u in range(5)] for p in range(1, 64) for t in range(4)}
    return table_model(5, {(0, ...): [0.3, 0.25, 0.22, 0.2, 0.03], **repeat})


def test_finished_beams_cost_no_rows_and_no_memory(pace):
    engine = Engine(three_of_four_end_at_once(), block_size=4)
    engine.generate([[4]], BeamLegacy(4), max_new_tokens=60)
    assert engine.stats.rows == 1 + 4 * 59
    assert engine.stats.peak_cache_tokens >= 4 * 59

    engine.generate([[4]], BeamLegacy(4), max_new_tokens=60, eos_token_id=[1, 2, 3])
    assert engine.stats.rows == 60 + (3 if pace == "ahead" else 0)  # a host that is ahead learns of them a step late
    assert engine.stats.peak_cache_tokens <= 64 + 4  # a custom model's prompt is computed whole, into a block


def test_what_finished_beams_do_not_need_is_left_to_other_requests(pace):
    engine = Engine(three_of_four_end_at_once(), cache_tokens=320, block_size=4)  # each may need 244
    engine.generate([[4], [4]], BeamLegacy(4), max_new_tokens=60)
    assert engine.stats.preemptions > 0
    engine.generate([[4], [4]], BeamLegacy(4), max_new_tokens=60, eos_token_id=[1, 2, 3])
    assert (engine.stats.steps, engine.stats.preemptions) == (60, 0)


def test_more_results_than_beams_are_refused():
    with pytest.raises(ValueError, match="num_return_sequences"):
        BeamLegacy(2, 3)
