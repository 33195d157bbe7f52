"""A truncation that needs a random number: XTC, which now and then excludes the top choices."""

import math

import pytest
import torch

from decodelab import BeamHF, Engine, Request, Sampling, Speculative, StepBeam, StochasticBeam
from tests.cache_free import letter_tokenizer
from tests.models import shared, table_model
from tests.statistics import p_value

P = [0.5, 0.3, 0.15, 0.05]


def xtc(scores, uniform, threshold=0.1, chance=0.4):
    """Of the tokens above the threshold, it leaves only the least likely."""
    assert uniform.shape == scores.shape[:1]
    likely = scores.softmax(-1) >= threshold
    least = scores.where(likely, math.inf).amin(-1, keepdim=True)
    return scores.masked_fill((scores > least) & (uniform < chance)[:, None], -math.inf)


def samples(result):
    return [output.token_ids for output in result.outputs]


def idle(ids, scores):
    """It keeps a request's samples in lockstep, so that they share their first row."""
    return scores


@pytest.mark.parametrize("way", ["alone", "lockstep", "drafted"])
def test_samples_have_the_distribution_of_the_mixture(way):
    strategy = Sampling(1000, 0, truncation=xtc)
    if way == "drafted":
        strategy = Speculative(table_model(4, {}, P[::-1]), 2, strategy)
    options = {"logits_processor": [idle]} if way == "lockstep" else {}
    (result,) = Engine(table_model(4, {}, P)).generate([[0]], strategy, max_new_tokens=2, **options)
    mixture = [0.6 * p + 0.4 * cut for p, cut in zip(P, [0, 0, 0.75, 0.25], strict=True)]
    counts = [samples(result).count([a, b]) for a in range(4) for b in range(4)]
    assert p_value(counts, [a * b for a in mixture for b in mixture]) > 0.01
    assert p_value(counts, [a * b for a in P for b in P]) < 1e-6


def test_a_sample_depends_only_on_its_own_seed(pace):
    engine, prompt = Engine(shared()), [4, 8, 4, 8, 4]

    def run(strategy, **options):
        requests = [Request([1, 2], Sampling(2, truncation=xtc)), Request(prompt, strategy, **options)]
        return samples(engine.generate(requests, max_new_tokens=8, eos_token_id=3)[1])

    together = run(Sampling(6, 5, truncation=xtc))
    assert together == [run(Sampling(1, 5 + i, truncation=xtc))[0] for i in range(6)]
    assert together == run(Sampling(6, 5, truncation=xtc), logits_processor=[idle])
    assert together == run(Speculative("ngram", 3, Sampling(6, 5, truncation=xtc)))
    assert together != run(Sampling(6, 5))


def test_processed_logprobs_show_each_rows_own_cut():
    options = {"logprobs": 0, "logprobs_of": "processed", "logits_processor": [idle], "eos_token_id": 3}
    engine, strategy = Engine(table_model(4, {}, P)), Sampling(100, 0, truncation=xtc)
    (result,) = engine.generate([[0]], strategy, max_new_tokens=6, **options)
    shown = {round(math.exp(one.logprob), 3) for output in result.outputs for one in output.details[1:]}
    assert shown == {0.5, 0.3, 0.15, 0.05, 0.75, 0.25}


@pytest.mark.parametrize("kind", [BeamHF, StochasticBeam, StepBeam])
def test_searches_that_sample_give_it_seeded_numbers_too(kind):
    def numbers(seed):
        seen = []
        strategy = kind(sampling=Sampling(truncation=lambda scores, uniform: seen.append(uniform) or scores))
        Engine(shared(), letter_tokenizer()).generate([[1]], strategy, max_new_tokens=3, seed=seed, ignore_eos=True)
        return torch.cat(seen).tolist()

    first = numbers(0)
    assert first == numbers(0) != numbers(1)
    assert len(set(first)) == len(first) > 3
