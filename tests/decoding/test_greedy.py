import math
import random

import pytest

from decodelab import Engine, Greedy, Request
from tests.models import FAMILIES, shared, table_model
from tests.references import assert_right, close, random_options, random_prompt, token_logprobs
from tests.sweeps import sweep


@pytest.mark.parametrize("family", sweep(FAMILIES, quick=["gpt2", "llama"]))
def test_random_cases_equal_hf(family, pace):
    rng, model = random.Random(family + pace), shared(family)
    requests = [Request(random_prompt(rng), Greedy(), **random_options(rng)) for _ in range(16)]
    for request, result in zip(requests, Engine(model).generate(requests), strict=True):
        assert_right(model, request, result)
        (output,) = result.outputs
        assert output.score == close(sum(token_logprobs(model, request.prompt, output.token_ids)))


def test_a_tie_goes_to_the_lowest_id_as_in_hf():
    (result,) = Engine(table_model(4, {}, [0.1, 0.3, 0.3, 0.3])).generate([[0]], Greedy(), max_new_tokens=2)
    assert result.outputs[0].token_ids == [1, 1]


def test_a_subclass_may_edit_the_logits_in_place():
    class NeverOne(Greedy):
        def step_batch(self, rows):
            rows.logits[..., 1] = -math.inf
            return super().step_batch(rows)

    (result,) = Engine(table_model(4, {}, [0.1, 0.4, 0.3, 0.2])).generate([[0]], NeverOne(), max_new_tokens=2)
    assert result.outputs[0].token_ids == [2, 2]
