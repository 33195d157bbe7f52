import math
import random
import re
from collections import Counter

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel

from decodelab import BeamHF, BeamLegacy, Engine, Greedy, Processor, Request, Sampling
from tests.models import DEVICE, VOCAB, shared, table_model
from tests.references import (
    assert_matches,
    assert_right,
    close,
    hf_outputs,
    needs_pinned_rules,
    next_logprobs,
    random_beam,
    random_options,
)
from tests.strategies import BestFirst, ShrinkingBeam, VerifyTree
from tests.sweeps import sweep


def tokens(rng, least, most):
    return [rng.randrange(VOCAB) for _ in range(rng.randint(least, most))]


OPTIONS = {
    "repetition_penalty": lambda rng: rng.choice([0.7, 1.3, 2.0]),
    "no_repeat_ngram_size": lambda rng: rng.randint(2, 3),
    "bad_words_ids": lambda rng: [tokens(rng, 1, 1), *(tokens(rng, 2, 3) for _ in range(60))],
    "sequence_bias": lambda rng: [[tokens(rng, 1, 3), rng.uniform(-3, 3)] for _ in range(60)],
    "suppress_tokens": lambda rng: tokens(rng, 1, 4),
    "begin_suppress_tokens": lambda rng: tokens(rng, 1, 6),
    "forced_eos_token_id": lambda rng: rng.randrange(VOCAB),
    "prefix_allowed_tokens_fn": lambda rng: lambda _, ids: [t for t in range(VOCAB) if (t + int(ids[-1])) % 4],
    "logits_processor": lambda rng: [hf.TopKLogitsWarper(12), lambda ids, s: s - ids[:, -1:] / 10 * (s > -2)],
}


def random_requests(rng, names):
    requests = []
    for strategy in [Greedy(), random_beam(rng), random_beam(rng)] * 3:
        options = {name: OPTIONS[name](rng) for name in names(rng)}
        if "forced_eos_token_id" in options and "suppress_tokens" in options:
            options["suppress_tokens"] = [
                t for t in options["suppress_tokens"] if t != options["forced_eos_token_id"]
            ] or None
        lengths = random_options(rng)
        lengths["max_new_tokens"] += 3  # so that there are as many outputs as beams
        requests.append(Request(tokens(rng, 3, 30), strategy, **lengths, **{k: v for k, v in options.items() if v}))
    return requests


def assert_all_equal_hf(requests):
    for request, result in zip(requests, Engine(shared()).generate(requests), strict=True):
        assert_right(shared(), request, result)


@pytest.mark.parametrize("name", OPTIONS)
def test_each_processor_gives_hfs_tokens(name, pace):
    assert_all_equal_hf(random_requests(random.Random(name + pace), lambda _: [name]))


@pytest.mark.parametrize("seed", sweep(range(8), quick=[0, 1]))
def test_random_combinations_give_hfs_tokens(seed, pace):
    names = list(OPTIONS)[: None if seed % 2 else -2]  # without Python callbacks the step is captured
    assert_all_equal_hf(
        random_requests(random.Random(f"{seed}{pace}"), lambda rng: rng.sample(names, rng.randint(0, 6)))
    )


@needs_pinned_rules
def test_a_bad_word_may_cover_the_whole_context_and_a_forced_bos_delays_begin_suppression():
    first = hf_outputs(shared(), [3], Greedy(), max_new_tokens=2)[0][0]
    options = [{"bad_words_ids": [[3, first[0]]]}, {"forced_bos_token_id": first[0], "begin_suppress_tokens": first}]
    assert_all_equal_hf([Request([3], Greedy(), max_new_tokens=4, **one) for one in options])


def test_frequency_and_presence_act_on_logits_and_count_only_the_output(pace):
    model, prompt, output, total = shared(), [1, 2, 3, 3], [], 0.0
    for _ in range(15):
        counts = Counter(output)
        logits = torch.tensor(
            [x - 0.6 * counts[t] - 0.9 * (t in counts) for t, x in enumerate(next_logprobs(model, prompt + output))]
        )
        output.append(int(logits.argmax()))
        total += logits.log_softmax(0).max().item()
    requests = [Request(prompt, s) for s in (Greedy(), Sampling(top_k=1), BeamLegacy(1), ShrinkingBeam(1))]
    results = Engine(model).generate(requests, max_new_tokens=15, frequency_penalty=0.6, presence_penalty=0.9)
    assert [result.outputs[0].token_ids for result in results] == [output] * 4
    assert [result.outputs[0].score for result in results[2:]] == close([total] * 2)
    assert results[2].outputs[0].logprob == close(results[0].outputs[0].score)


@pytest.mark.parametrize("name", OPTIONS)
def test_processors_hold_at_every_position_of_a_tree(name):
    rng, model = random.Random(name), shared()
    options = {name: OPTIONS[name](rng), "max_new_tokens": 12}
    for prompt in (tokens(rng, 3, 9) for _ in range(3)):
        expected = hf_outputs(model, prompt, Greedy(), **Request(prompt, **options).options)
        path = expected[0][0]
        guesses = sorted({tuple(path[i : i + n]) for i in range(10) for n in (1, 2, 3)}, key=len)
        assert_matches(Engine(model).generate([prompt], VerifyTree(tuple(guesses)), **options)[0], expected)


@pytest.mark.parametrize(("scope", "expected"), [("all", [2, 1, 1]), ("output", [1, 1, 1])])
def test_the_scope_says_whether_a_match_may_begin_in_the_prompt(scope, expected):
    model, options = table_model(3, {}, [0.1, 0.6, 0.3]), {"bad_words_ids": [[0, 1]], "bad_words_scope": scope}
    assert Engine(model).generate([[0]], Greedy(), max_new_tokens=3, **options)[0].outputs[0].token_ids == expected


def test_a_word_is_banned_bare_and_after_a_space_even_if_the_tokenizer_adds_one():
    core = Tokenizer(WordLevel({"?": 0, "▁": 1, "\n": 2, "cat": 3, "▁cat": 4, "▁dog": 5}, "?"))
    core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), pre_tokenizers.Split("\n", "isolated")])
    engine = Engine(
        table_model(6, {}, [0.01, 0.02, 0.03, 0.44, 0.3, 0.2]), hf.PreTrainedTokenizerFast(tokenizer_object=core)
    )
    for word in ("cat", " cat"):
        assert engine.generate([[0]], Greedy(), max_new_tokens=1, bad_words=[word])[0].outputs[0].token_ids == [5]


def test_ten_thousand_words_are_one_copy_for_all_requests(pace):
    rng, engine = random.Random(0), Engine(shared())
    words = [tokens(rng, 4, 6) for _ in range(10_000)] + [tokens(rng, 2, 2) for _ in range(50)]
    prompts = [tokens(rng, 6, 9) for _ in range(20)]
    results = engine.generate(prompts, BeamHF(3), bad_words_ids=words, max_new_tokens=8)
    assert_matches(results[-1], hf_outputs(shared(), prompts[-1], BeamHF(3), bad_words_ids=words, max_new_tokens=8))
    assert len(engine._core.loops[0].buffers.token_buffer) <= 2**17


@pytest.mark.parametrize("strategy", [Greedy(), BeamHF(2), Sampling(3, top_p=0.9)], ids=repr)
def test_a_request_with_every_token_banned_at_its_second_step_fails_alone(strategy, pace):
    everything = [[a, b] for a in range(VOCAB) for b in range(VOCAB)]
    doomed, healthy = Request([1], bad_words_ids=everything, bad_words_scope="output"), Request([1], id="fine")
    engine = Engine(shared())
    bad, good = engine.generate([doomed, healthy], strategy, seed=0)
    assert "every continuation was banned" in bad.error
    assert_matches(good, [(o.token_ids, o.score) for o in engine.generate([healthy], strategy, seed=0)[0].outputs])


@pytest.mark.parametrize(("strategy", "rows"), [(Greedy(), 1), (Sampling(5, 0), 5), (BeamHF(3), 3)], ids=repr)
def test_an_hf_processor_gets_hfs_shapes_and_a_steady_order(strategy, rows):
    calls = []

    def look(ids, scores):
        calls.append((ids.tolist(), scores.shape))
        return scores

    (result,) = Engine(shared()).generate([[1, 2, 3]], strategy, eos_token_id=[4, 9, 10], logits_processor=[look])
    assert [(len(ids), len(ids[0]), shape) for ids, shape in calls] == [
        (rows, 3 + t, (rows, VOCAB)) for t in range(len(calls))
    ]
    for output in result.outputs if isinstance(strategy, Sampling) else ():
        assert calls[len(output.token_ids) - 1][0][output.index][3:] == output.token_ids[:-1]


@pytest.mark.parametrize("strategy", [Greedy(), Sampling(2), BeamHF(2)], ids=repr)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"suppress_tokens": list(range(VOCAB)), "logits_processor": hf.LogitNormalization()}, "NaN after.*LogitNorm"),
        ({"prefix_allowed_tokens_fn": lambda *_: []}, "every continuation was banned"),
        ({"prefix_allowed_tokens_fn": lambda *_: [99]}, "outside the vocabulary"),
    ],
)
def test_a_callback_that_leaves_no_distribution_fails_its_request_alone(strategy, options, message):
    bad, good = Engine(shared()).generate([Request([1], **options), [1]], strategy, max_new_tokens=3)
    assert re.search(message, bad.error)
    assert good.error is None


def test_a_request_keeps_its_first_error():
    class Twice(Greedy):
        def step_batch(self, rows):
            rows.process(rows.logits)
            return super().step_batch(rows)

    allowed = iter([[1], [99]])
    options = {"prefix_allowed_tokens_fn": lambda *_: next(allowed), "logits_processor": lambda _, x: x * math.nan}
    (result,) = Engine(shared()).generate([[1]], Twice(), max_new_tokens=1, **options)
    assert result.error == "the scores hold NaN after the logits processor <lambda>"


def test_a_token_forced_with_infinity_is_drawn():
    def forcing(ids, scores):
        scores[:, 4] = math.inf
        return scores

    (result,) = Engine(shared()).generate([[1]], Sampling(), max_new_tokens=3, logits_processor=forcing)
    assert result.outputs[0].token_ids == [4] * 3


def synth_id():
    return hf.SynthIDTextWatermarkLogitsProcessor(2, [1, 2, 3], 64, 0, 8, DEVICE)


def test_a_stateful_hf_processor_works_where_hfs_rows_are_kept_and_is_refused_elsewhere():
    engine = Engine(shared())
    for strategy in Greedy(), BeamHF(3):
        (result,) = engine.generate([[1, 2]], strategy, logits_processor=[synth_id()])
        assert_matches(result, hf_outputs(shared(), [1, 2], strategy, max_new_tokens=20, logits_processor=[synth_id()]))
    with pytest.raises(ValueError, match=r"SynthID.*BeamLegacy"):
        engine.generate([[1]], BeamLegacy(2), logits_processor=[synth_id()])
    with pytest.raises(ValueError, match="one of its own"):
        engine.generate([[1], [2]], Greedy(), logits_processor=[synth_id()])


class NeverTwice(Processor):
    def start(self, prompt_ids):
        return frozenset(prompt_ids)

    def advance(self, state, token):
        return state | {token}

    def __call__(self, states, scores):
        for row, seen in zip(scores, states, strict=True):
            row[list(seen)] = -math.inf
        return scores


@pytest.mark.parametrize(
    "strategy",
    [BeamHF(4), BeamLegacy(4, 4), Sampling(3, 1), BestFirst(400), VerifyTree(((3,), (8,), (3, 8)))],
    ids=repr,
)
def test_a_native_processors_state_follows_forks_and_cuts(strategy):
    requests = [Request([1, 2], logits_processor=[NeverTwice()]), Request([1, 2], no_repeat_ngram_size=1)]
    native, built_in = Engine(shared()).generate(requests, strategy, max_new_tokens=4, eos_token_id=5)
    assert_matches(native, [(output.token_ids, output.score) for output in built_in.outputs])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bad_words_ids": [[VOCAB]]}, ValueError, "bad_words_ids.*from 0 to 18"),
        ({"bad_words_ids": [[-1]]}, ValueError, "bad_words_ids.*at least 0"),
        ({"bad_words_ids": [[]]}, ValueError, "bad_words_ids holds an empty word"),
        ({"bad_words_ids": [1, 2]}, TypeError, "each entry of bad_words_ids must be a list"),
        ({"bad_words_ids": [[1], [True]]}, TypeError, "bad_words_ids"),
        ({"bad_words_ids": [[1]] * 100_001}, ValueError, "the limit is 100,000"),
        ({"bad_words": ["a"]}, ValueError, "bad_words needs a tokenizer"),
        ({"bad_words": [""]}, ValueError, "empty string"),
        ({"bad_words_scope": "prompt"}, ValueError, "'all' or 'output'"),
        ({"sequence_bias": {(VOCAB,): 1.0}}, ValueError, "sequence_bias"),
        ({"sequence_bias": {(1,): math.nan}}, ValueError, "finite or -inf"),
        ({"suppress_tokens": [VOCAB]}, ValueError, "suppress_tokens"),
        ({"repetition_penalty": 0}, ValueError, "repetition_penalty must be above 0"),
        ({"frequency_penalty": math.inf}, ValueError, "frequency_penalty"),
        ({"no_repeat_ngram_size": -1}, ValueError, "no_repeat_ngram_size"),
        ({"stopping_criteria": [lambda *_: None]}, ValueError, "must return a bool for each row"),
        ({"logits_processor": [NeverTwice]}, TypeError, "instance"),
        ({"logits_processor": [lambda ids, scores: None]}, ValueError, "must return a tensor of the shape"),
        (
            {"repetition_penalty": 2, "logits_processor": [hf.RepetitionPenaltyLogitsProcessor(1.5)]},
            ValueError,
            "would replace repetition_penalty",
        ),
    ],
)
def test_a_wrong_processor_is_refused_by_name(options, error, message):
    with pytest.raises(error, match=message):
        Engine(shared()).generate([[1]], Greedy(), **options)
