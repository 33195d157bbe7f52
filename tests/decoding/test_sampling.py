import itertools
import math
import random
from collections import Counter

import pytest
import torch

import decodelab
from decodelab import BeamHF, Engine, Greedy, Request, Sampling
from tests.models import DEVICE, shared, table_model
from tests.references import close, needs_pinned_rules, next_logprobs, random_prompt, token_logprobs
from tests.statistics import p_value


def samples(result):
    return [output.token_ids for output in result.outputs]


WARPERS = [
    {},
    {"temperature": 0.6, "top_k": 7},
    {"temperature": 1.7, "top_p": 0.8},
    {"min_p": 0.2, "top_k": 12, "top_p": 0.95},
    {"typical_p": 0.7, "temperature": 2.0},
    {"epsilon_cutoff": 0.03},
    {"eta_cutoff": 0.05, "top_k": 9},
]


@pytest.mark.parametrize("num_beams", [1, 2])
@pytest.mark.parametrize("warpers", WARPERS, ids=str)
def test_the_distribution_at_each_step_is_hfs(warpers, num_beams, pace):
    model, ids = shared(), torch.tensor([[3, 1, 4, 1, 5]], device=DEVICE)
    settings = {"do_sample": True, "top_k": 0, "repetition_penalty": 1.3, "bad_words_ids": [[5, 9], [2]], **warpers}
    settings |= {"num_beams": num_beams, "return_dict_in_generate": True, "output_scores": True}
    torch.manual_seed(0)
    ours = decodelab.generate(model, ids, max_new_tokens=5, **settings)
    for step, scores in enumerate(ours.scores):
        theirs = model.generate(ours.sequences[:, : 5 + step], max_new_tokens=1, **settings).scores[0]
        row = 0 if num_beams == 1 else ours.beam_indices[0, step]
        torch.testing.assert_close(scores[row], theirs[0], atol=1e-4, rtol=1e-4)
        assert theirs[0, ours.sequences[0, 5 + step]].isfinite()


def test_whole_sequences_fit_their_exact_distribution(pace):
    model, prompt = shared(vocab_size=4, initializer_range=0.15), [1, 2]

    def exact(temperature, tokens=()):
        if len(tokens) == 3 or tokens[-1:] == (0,):
            return {tokens: 1.0}
        logits = torch.tensor(next_logprobs(model, prompt + list(tokens))) / temperature
        logits[logits.argmin()] = -math.inf
        return {
            s: p * q
            for t, p in enumerate(logits.softmax(0).tolist())
            for s, q in exact(temperature, (*tokens, t)).items()
        }

    results = Engine(model).generate(
        [prompt] * 64, Sampling(64, None, 0.8, 3), seed=0, max_new_tokens=3, eos_token_id=0
    )
    counts = Counter(tuple(tokens) for result in results for tokens in samples(result))
    right, wrong = exact(0.8), exact(1.2)
    assert counts.total() == sum(counts[s] for s in right) == 4096
    assert p_value([counts[s] for s in right], list(right.values())) > 1e-3
    assert p_value([counts[s] for s in wrong], list(wrong.values())) < 1e-6


def test_children_share_their_prompt_and_each_equals_a_lone_request(pace):
    engine, prompt, options = Engine(shared()), [4, 8, 15, 16], {"eos_token_id": [3, 7], "max_new_tokens": 30}
    (result,) = engine.generate([Request(prompt, Sampling(6, 7, top_p=0.95), id="a")], **options)
    lengths = list(map(len, samples(result)))
    assert [(output.id, output.index) for output in result.outputs] == [(f"{i}_a", i) for i in range(6)]
    assert engine.stats.prefill_tokens == 3
    assert engine.stats.rows <= sum(lengths) + 6 * (pace == "ahead") < 6 * max(lengths)
    assert (result.stats.n, result.stats.longest, result.stats.prompt_tokens) == (6, max(lengths), 4)
    assert result.stats.time_to_first_token > 0
    for output in result.outputs:
        assert output.score == close(sum(token_logprobs(shared(), prompt, output.token_ids)))

    lone = engine.generate([Request(prompt, Sampling(1, 7 + i, top_p=0.95)) for i in range(6)], **options)
    assert [samples(one)[0] for one in lone] == samples(result)


def test_a_seeded_result_does_not_depend_on_its_batch(pace):
    rng, mine = random.Random(0), Request([1, 2, 3], Sampling(3, temperature=1.5), id="mine")
    others = [
        Request(random_prompt(rng), s, no_repeat_ngram_size=2) for s in (Sampling(3, temperature=1.5), BeamHF(3)) * 3
    ]
    (alone,) = Engine(shared()).generate([mine], seed=5)
    assert samples(Engine(shared(), cache_tokens=256).generate([*others, mine], seed=5)[-1]) == samples(alone)


def test_runs_prompts_and_children_share_no_stream():
    engine = Engine(table_model(50, {}))
    runs = [engine.generate([[1]] * 4, Sampling(4), seed=seed, max_new_tokens=8) for seed in (0, 1, 0, None, None)]
    drawn = [[tuple(tokens) for result in results for tokens in samples(result)] for results in runs]
    assert drawn[0] == drawn.pop(2)
    assert len(set(itertools.chain(*drawn))) == 4 * 16


def test_a_hand_written_min_p_equals_the_built_in_at_temperature_2(pace):
    def min_p(scores):
        probabilities = scores.softmax(-1)
        return scores.masked_fill(probabilities < 0.3 * probabilities.amax(-1, keepdim=True), -math.inf)

    strategies = [Sampling(8, 3, 2.0, truncation=min_p), Sampling(8, 3, 2.0, min_p=0.3), Sampling(8, 3, 2.0)]
    mine, built_in, neither = Engine(shared()).generate([Request([1, 2], s) for s in strategies], eos_token_id=4)
    assert samples(mine) == samples(built_in) != samples(neither)


@pytest.mark.parametrize("temperature", [0, 1e-4, 1e-40])
def test_a_tiny_temperature_is_greedy_also_in_float16(temperature, pace):
    model = table_model(3, {}, [0.9998, 0.0002, 0.0]).half()
    strategies = Sampling(2, temperature=temperature), Sampling(temperature=temperature, typical_p=0.9), Greedy()
    for result in Engine(model).generate([Request([1], s) for s in strategies], max_new_tokens=3):
        assert {(*output.token_ids, math.isfinite(output.score)) for output in result.outputs} == {(0, 0, 0, True)}


def test_a_sample_with_nothing_left_is_pruned_and_its_siblings_keep_their_indices():
    model = table_model(2, {})
    (free,) = Engine(model).generate([[0]], Sampling(8, 0), max_new_tokens=2)
    (result,) = Engine(model).generate([[0]], Sampling(8, 0), max_new_tokens=2, bad_words_ids=[[1, 0], [1, 1]])
    assert result.outputs == [output for output in free.outputs if output.token_ids[0] == 0]
    assert 0 < len(result.outputs) < 8


@needs_pinned_rules
def beam_samples(generate, copies=1, **changes):
    model, ids = shared(vocab_size=6, initializer_range=0.1), torch.ones(1500, 1, dtype=torch.long, device=DEVICE)
    settings = {"num_beams": 2, "do_sample": True, "temperature": 1.5, "top_k": 5, "max_new_tokens": 3}
    settings |= {"attention_mask": ids, "eos_token_id": 2, "pad_token_id": 2}
    torch.manual_seed(0)
    rows = (row for _ in range(copies) for row in generate(model, ids, **settings | changes).tolist())
    return Counter(tuple([*row, 2, 2][:4]) for row in rows)


@pytest.fixture(scope="module")
def theirs():
    return beam_samples(type(shared()).generate, copies=40)


def test_beam_sampling_has_hfs_distribution(theirs, pace):
    common = [row for row, count in theirs.items() if count >= 400]

    def fit(counts):
        shares = [theirs[row] / theirs.total() for row in common]
        seen = [counts[row] for row in common]
        return p_value([*seen, counts.total() - sum(seen)], [*shares, 1 - sum(shares)])

    assert fit(beam_samples(decodelab.generate)) > 1e-3
    assert fit(beam_samples(decodelab.generate, temperature=0.5)) < 1e-6


def test_beam_sampling_repeats_with_its_seed_beside_any_neighbour(pace):
    engine = Engine(shared())
    requests = [
        Request([1, 2], BeamHF(3, num_return_sequences=3, sampling=Sampling(seed=s, temperature=3))) for s in (1, 2, 1)
    ]
    first, other, again = map(samples, engine.generate(requests))
    assert first == again == samples(engine.generate(requests[:1])[0]) != other


@pytest.mark.parametrize(
    "settings",
    [
        {"n": 0},
        {"seed": -1},
        {"seed": 2**64},
        {"temperature": -1},
        {"temperature": math.nan},
        {"top_k": -1},
        {"top_k": 0.5},
        {"top_p": 1.1},
        {"min_p": -0.1},
        {"typical_p": 0},
        {"eta_cutoff": 1},
        {"truncation": 3},
        {"truncation": print, "min_p": 0.1},
    ],
    ids=str,
)
def test_a_value_out_of_range_is_refused_by_name(settings):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(settings))} "):
        Sampling(**settings)
