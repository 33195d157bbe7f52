"""A path that is made in spans is the one that a request would make in one go."""

import asyncio
import gc
import itertools
import math
import random
from collections import Counter

import pytest
import torch
from transformers import MaxLengthCriteria

import decodelab
from decodelab import BeamHF, BestOfN, Engine, Greedy, Guidance, Processor, Regex, Request, Sampling, Speculative
from decodelab.engine.core import loop
from decodelab.engine.processors import stop_strings
from decodelab.engine.scheduling import pool_sizing
from tests.cache_free import LETTERS, letter_tokenizer
from tests.models import VOCAB, blurred, byte_tokenizer, shared, tiny
from tests.programs import assert_idle, in_spans, inspected, wandering
from tests.references import assert_same, close, next_logprobs, random_prompt, token_logprobs
from tests.statistics import p_value
from tests.strategies import ShrinkingBeam

PROMPTS = [random_prompt(random.Random(seed), 12) for seed in range(4)] + [[7]]
SMALL = {"cache_tokens": 48, "block_size": 4}


class NotTheFirstOrLast(Processor):
    def start(self, prompt_ids):
        return prompt_ids[-1], prompt_ids[-1]

    def advance(self, state, token):
        return state[0], token

    def __call__(self, states, scores):
        for row, banned in zip(scores, states, strict=True):
            row[list(banned)] = -math.inf
        return scores


def by_length(ids, scores):
    return scores.index_fill(1, torch.arange(ids.shape[1] % 3, VOCAB, 3, device=scores.device), -math.inf)


PAIRS = [[first, second] for first in range(VOCAB) for second in range(VOCAB) if (first + second) % 2]
RULES = {
    "min_new_tokens": {"min_new_tokens": 7, "eos_token_id": list(range(12))},
    "frequency": {"frequency_penalty": 1.5},
    "presence": {"presence_penalty": 3.0},
    "repetition": {"repetition_penalty": 3.0},
    "ngram": {"no_repeat_ngram_size": 2},
    "bias": {"sequence_bias": [[pair, 3.0] for pair in PAIRS]},
    "bad words": {"bad_words_ids": PAIRS},
    "bad words in the output": {"bad_words_ids": PAIRS, "bad_words_scope": "output"},
    "forced": {"forced_bos_token_id": 2, "forced_eos_token_id": 5, "begin_suppress_tokens": list(range(3, VOCAB))},
    "suppress": {"suppress_tokens": list(range(9))},
    "begin": {"begin_suppress_tokens": list(range(16))},
    "allowed": {"prefix_allowed_tokens_fn": lambda index, ids: [index, len(ids) % VOCAB, 11]},
    "function": {"logits_processor": [by_length]},
    "stateful": {"logits_processor": [NotTheFirstOrLast()]},
    "stop ids": {"stop_token_ids": [3, 6, 9, 12]},
    "stop strings": {"stop_strings": [LETTERS[first] + LETTERS[second] for first, second in PAIRS[12::3]]},
    "criterion": {"stopping_criteria": [MaxLengthCriteria(13)]},
}


@pytest.mark.parametrize("rule", RULES)
def test_greedy_spans_give_greedys_outputs_under_every_rule_in_a_pool_that_evicts(rule, pace):
    options, model, tokenizer = {"max_new_tokens": 14, "ignore_eos": "min" not in rule}, shared(), letter_tokenizer()
    expected = Engine(model, tokenizer).generate(PROMPTS, Greedy(), **options, **RULES[rule])
    plain = Engine(model, tokenizer).generate(PROMPTS, Greedy(), **options)
    assert [one.outputs[0].token_ids for one in expected] != [one.outputs[0].token_ids for one in plain]
    engine = Engine(model, tokenizer, **SMALL)
    assert_same(engine.generate(PROMPTS, in_spans(until="a"), seed=0, **options, **RULES[rule]), expected)
    assert_idle(engine)


def test_a_grammar_follows_the_path_from_its_root():
    tokenizer = byte_tokenizer()
    engine = Engine(shared(vocab_size=len(tokenizer)), tokenizer)
    options = {"logits_processor": [Regex(r"[a-c]{3}-\d{2,4}é")], "max_new_tokens": 20}
    assert_same(*(engine.generate(["a", "bc"], one, **options) for one in (in_spans(), Greedy())))


@pytest.mark.parametrize("family", ["gpt2", "mistral", "gemma2", "t5", "bart", "deepseek_v32"])
@pytest.mark.parametrize("settings", [{"block_size": 4}, {"reuse": False}, {"backend": "reference"}, SMALL], ids=str)
def test_a_pinned_seed_draws_as_in_one_go_on_any_model_and_engine(family, settings):
    model, sampling = shared(family), Sampling(seed=5, temperature=2.0)
    expected = Engine(model).generate(PROMPTS[2:], sampling, max_new_tokens=18)
    assert_same(
        Engine(model, **settings).generate(PROMPTS[2:], in_spans(sampling, longest=9), max_new_tokens=18), expected
    )


@pytest.mark.parametrize("family", ["llama", "mistral", "t5"])
def test_a_hook_steers_spans_as_it_does_one_request_and_each_token_is_computed_about_once(family):
    def steer(module, given, output):
        shapes.append(output.shape[1])
        return torch.cat([output[:, :-1], output[:, -1:] + 0.7], 1)

    model, shapes, prompt = tiny(family), [], [*range(1, 14)]
    (model.decoder.block[0].layer[-1] if family == "t5" else model.model.layers[0].mlp).register_forward_hook(steer)
    engine = Engine(model, block_size=4)
    expected = engine.generate([prompt], Greedy(), max_new_tokens=40)
    assert_same(engine.generate([prompt], in_spans(), max_new_tokens=40, seed=0), expected)
    assert set(shapes) <= {1, len(prompt)}
    assert engine.stats.prefill_tokens <= 2 * len(prompt) + 8
    small = Engine(model, cache_tokens=72, block_size=4)
    assert_same(small.generate([prompt] * 3, in_spans(), max_new_tokens=40, seed=0), expected * 3)


@pytest.mark.parametrize(
    "strategy",
    [
        Speculative("ngram", 3),
        Speculative(blurred(shared()), 3),
        Speculative("ngram", 3, Sampling(seed=3)),
        Guidance(2.0, [4, 9]),
        Sampling(seed=1, typical_p=0.8),
    ],
    ids=["ngram", "draft", "sampled", "guidance", "uncaptured"],
)
def test_a_span_may_use_guesses_and_companions(strategy):
    engine, options = Engine(shared(), block_size=4), {"max_new_tokens": 15, "frequency_penalty": 0.3}
    assert_same(*(engine.generate(PROMPTS, one, **options) for one in (in_spans(strategy, longest=6), strategy)))


@pytest.mark.parametrize("strategy", [BeamHF(3, 2.0, num_return_sequences=3), ShrinkingBeam(3)], ids=["hf", "own"])
def test_a_search_in_a_span_starts_as_from_a_prompt(strategy, pace):
    async def search(root):
        return await (await root.extend([8, 2])).generate(strategy, max_new_tokens=6)

    engine = Engine(shared())
    (expected,) = engine.generate([[3, 4, 5, 8, 2]], strategy, max_new_tokens=6, eos_token_id=[1, 6, 11])
    found = inspected(search, engine, eos_token_id=[1, 6, 11])
    assert [node.token_ids[2:] for node in found] == [output.token_ids for output in expected.outputs]
    assert [node.score for node in found] == close([output.score for output in expected.outputs])
    assert [node.finished for node in found] == [output.finish_reason == "eos" for output in expected.outputs]


@pytest.mark.parametrize("rule", sorted(set(RULES) - {"forced", "min_new_tokens"}))
def test_a_spans_own_options_count_from_its_start(rule):
    async def spanning(root):
        return await (await root.extend([6, 6, 2])).generate(max_new_tokens=10, **RULES[rule])

    engine = Engine(shared(), letter_tokenizer())
    ((expected,),) = (
        result.outputs
        for result in engine.generate([[3, 6, 6, 2]], Greedy(), max_new_tokens=10, **RULES[rule], ignore_eos=True)
    )
    (node,) = inspected(spanning, engine, [3], ignore_eos=True)
    assert node.token_ids[3:] == expected.token_ids
    assert not node.finished
    assert node.span_end == {"stop": "until", "length": "length"}[expected.finish_reason]


def test_a_spans_options_apply_on_top_of_the_requests():
    request = {"frequency_penalty": 0.8, "repetition_penalty": 1.3, "suppress_tokens": [1], "min_new_tokens": 5}
    request |= {"bad_words_ids": PAIRS[::2], "bad_words_scope": "output", "eos_token_id": 0}
    span = {"presence_penalty": 1.1, "repetition_penalty": 1.2, "suppress_tokens": [2], "forced_eos_token_id": 7}
    span |= {"bad_words_ids": PAIRS[1::4], "min_new_tokens": 11}

    async def spanning(root):
        return await (await root.extend([6, 6, 9])).generate(max_new_tokens=12, **span)

    prompt, path = [3, 4], [6, 6, 9]
    while len(path) < 14:
        with torch.no_grad():
            scores = shared()(torch.tensor([prompt + path], device=shared().device)).logits[0, -1].cpu()
        for token, count in Counter(path).items():
            scores[token] -= 0.8 * count + 1.1 * (token in path[3:])
        for token in {*prompt, *path}:
            scores[token] *= 1.56 if scores[token] < 0 else 1 / 1.56
        scores[[0, 1, 2, *(last for first, last in PAIRS[::2] + PAIRS[1::4] if first == path[-1])]] = -math.inf
        path.append(int(scores.argmax()))
    (node,) = inspected(spanning, Engine(shared()), prompt, **request)
    assert node.token_ids == [*path, 7]


@pytest.mark.parametrize("on_host", [False, True])
def test_until_is_sought_in_the_spans_own_text_and_its_token_stays(on_host, monkeypatch):
    if on_host:
        monkeypatch.setattr(stop_strings, "_MOST_ENTRIES", 0)
    tokenizer = byte_tokenizer()
    text = tokenizer.encode("xabcabcab")
    forced = {"prefix_allowed_tokens_fn": lambda _, ids: [text[len(ids)]], "max_new_tokens": 8}

    async def spans(root):
        (first,) = await root.generate(until=["zz", "a"])
        (second,) = await first.generate(until="ab")
        (third,) = await second.generate(until="ab", max_new_tokens=2)
        return first, second, third, *await third.generate(until="ab")

    found = inspected(spans, Engine(shared(vocab_size=len(tokenizer)), tokenizer), "x", **forced)
    assert [(node.text, node.span_end, node.finish_reason) for node in found] == [
        ("a", "until", None),
        ("abcab", "until", None),
        ("abcabca", "length", None),
        ("abcabcab", "length", "length"),
    ]


def test_sampled_spans_have_the_exact_distribution_in_a_pool_that_evicts():
    @decodelab.program
    async def chains(root, repeated):
        async def chain():
            (first,) = await root.generate(Sampling(), max_new_tokens=2)
            (second,) = await first[:1].generate(Sampling(seed=1) if repeated else Sampling(), max_new_tokens=1)
            return (await second.generate(Sampling()))[0]

        return await asyncio.gather(*(chain() for _ in range(500)))

    model, prompt = shared(vocab_size=3), [1, 2, 0, 1, 1, 2]
    paths = list(itertools.product(range(3), repeat=3))
    exact = torch.tensor([math.exp(sum(token_logprobs(model, prompt, list(path)))) for path in paths])

    def fit(repeated):
        engine = Engine(model, cache_tokens=128, block_size=2)
        (result,) = engine.generate([prompt], chains(repeated), max_new_tokens=3, seed=0)
        assert engine.stats.prefill_tokens > len(prompt)
        counts = Counter(tuple(output.token_ids) for output in result.outputs)
        return p_value(torch.tensor([counts[path] for path in paths]), exact)

    assert fit(False) > 1e-3 > fit(True)


@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(one, marks=pytest.mark.extended) for one in ("gemma2", "bart"))]
)
def test_a_seeded_program_gives_the_same_alone_and_among_others_in_any_pool(family, pace):
    model, options = shared(family), {"max_new_tokens": 16, "seed": 3, "eos_token_id": 0, "repetition_penalty": 1.2}
    requests = [Request(prompt, wandering(), id=str(place)) for place, prompt in enumerate(PROMPTS[:3])]
    alone = [Engine(model, backend="cache_free").generate(request, **options)[0] for request in requests]
    others = [Request([1, 2], BeamHF(2), id="beam"), Request([5], Sampling(3), id="samples")]
    for settings in {"block_size": 4}, SMALL:
        engine = Engine(model, **settings)
        together = engine.generate(others + requests, **options)[2:]
        assert_same(together, alone)
        assert [result.stats for result in together] == [result.stats for result in alone]
        assert_idle(engine)
    for request, result in zip(requests, alone, strict=True):
        for output in result.outputs[-3:] if family != "bart" else ():
            assert output.token_logprobs == close(token_logprobs(model, request.prompt, output.token_ids))


def test_programs_survive_preemption_at_any_step(all_are_preempted, small_steps):
    expected = Engine(shared()).generate(PROMPTS[:2], wandering(), max_new_tokens=16, seed=0)
    all_are_preempted()
    assert_same(Engine(shared(), block_size=4).generate(PROMPTS[:2], wandering(), max_new_tokens=16, seed=0), expected)


def test_equal_calls_and_equal_slices_draw_independently():
    async def draws(root):
        (node,) = await root.generate(Sampling(temperature=9), max_new_tokens=2)
        starts = [node, node, node[:1], node[:1], node[:2]]
        found = await asyncio.gather(*(start.generate(Sampling(2, temperature=9)) for start in starts))
        return [one.token_ids[2:] for some in found for one in some], [start.random.random() for start in starts[1:]]

    paths, numbers = inspected(draws, Engine(shared()))
    assert len(set(map(tuple, paths))) == 10
    assert len(set(numbers)) == 4
    assert inspected(draws, Engine(shared())) == (paths, numbers) != inspected(draws, Engine(shared()), seed=1)


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("reuse", [True, False])
def test_a_span_computes_nothing_that_its_path_has_computed(family, reuse, pace):
    @decodelab.program
    async def mixed(node):
        while not node.finished:
            (_, node) = await node.generate(Sampling(2), max_new_tokens=5)
            node = await node[:-2].extend([1, 2, 3, 4, 5, 6])
            node = await node.extend([(await node.next_logprobs(top=3))[2][0]])
        return node

    engine = Engine(shared(family), reuse=reuse)
    engine.generate([[1, 2, 3, 4, 5]], mixed(), max_new_tokens=60, seed=0)
    assert engine.stats.prefill_tokens == 4


def test_a_later_request_reuses_what_a_program_has_generated():
    engine = Engine(shared(), block_size=4)
    (first,) = engine.generate([[1, 2, 3]], in_spans(), max_new_tokens=14)
    (second,) = engine.generate([[1, 2, 3, *first.outputs[0].token_ids, 5]], Greedy())
    assert second.stats.cached_tokens >= 12


@pytest.mark.parametrize("fixed", [True, False])
def test_the_keys_of_held_nodes_outlast_those_of_dropped_ones(fixed, monkeypatch):
    async def hoarding(root):
        held = [(await root.generate(Sampling(), max_new_tokens=7))[0] for _ in range(2 if fixed else 12)]
        for _ in range(12):
            await root.generate(Sampling(), max_new_tokens=7)
        before = engine.stats.prefill_tokens
        for node in held[:2]:
            await node.next_logprobs(top=1)
        return engine.stats.prefill_tokens - before

    monkeypatch.setattr(pool_sizing, "_LEAST_BYTES", 0)
    engine = Engine(shared(), cache_tokens=48 if fixed else None, block_size=4)
    assert inspected(hoarding, engine, [3]) == 0
    gc.collect()
    engine.clear_cache()
    assert engine._core.runner.cache.pools[0].blocks.kept_tokens == 0


def test_extend_gives_the_models_logprobs_past_bans_and_up_to_a_stop():
    async def extending(root):
        banned = await root.extend([2, 7, 7, 9, 1])
        return banned, await banned.extend("ab"), await banned.extend([4, 0, 4]), await banned.extend([8] * 9)

    engine = Engine(shared(), letter_tokenizer())
    found = inspected(extending, engine, suppress_tokens=[7], max_new_tokens=9, stop_strings=["\na"])
    assert [(node.token_ids[5:], node.finish_reason) for node in found] == [
        ([], None),
        ([3], "stop"),
        ([4, 0], "eos"),
        ([8] * 4, "length"),
    ]
    assert [node.tokens_left for node in found] == [4, 3, 2, 0]
    assert [node.text for node in found[:2]] == [" eeg\n", " eeg"]
    for node in found:
        assert node.token_logprobs == close(token_logprobs(shared(), [3, 4, 5], node.token_ids))


def test_next_logprobs_are_the_models_own(pace):
    async def looking(root):
        node = await root.extend([2, 7])
        whole, top = await node.next_logprobs(), await node.next_logprobs(top=3)
        return whole.neg_().neg_(), top, await node.extend([top[2][0]])

    whole, top, longer = inspected(looking, Engine(shared()), suppress_tokens=list(range(12)), max_new_tokens=3)
    expected = torch.tensor(next_logprobs(shared(), [3, 4, 5], [2, 7]))
    assert whole.tolist() == close(expected.tolist())
    assert [token for token, _ in top] == expected.topk(3).indices.tolist()
    assert [value for _, value in top] == close(expected.topk(3).values.tolist())
    assert longer.finish_reason == "length"
    assert longer.token_logprobs == close(token_logprobs(shared(), [3, 4, 5], longer.token_ids))


def test_details_follow_the_path_and_outputs_get_what_their_request_asked_for():
    @decodelab.program
    async def detailed(root):
        (node,) = await (await root.extend([2])).generate(max_new_tokens=2, logprobs=4)
        seen.append(node.details)
        return await node.generate()

    engine, seen = Engine(shared()), []
    ((plain,),), ((asked,),) = (
        [result.outputs for result in engine.generate([[3]], detailed(), max_new_tokens=5, logprobs=top)]
        for top in (None, 1)
    )
    assert [[one and len(one.top) for one in details] for details in seen] == [[None, 4, 4], [1, 4, 4]]
    assert plain.details is None
    assert [(len(one.top), one.logprob) for one in asked.details] == [(1, close(one)) for one in asked.token_logprobs]
    assert asked.given == [True, False, False, False, False]


def test_a_scorer_in_a_span_reads_the_whole_answer():
    async def selecting(root):
        return await (await root.extend("abc")).generate(BestOfN(scorer, base=Sampling(4)), max_new_tokens=2)

    def scorer(candidates):
        seen.extend((one.text, one.token_ids) for one in candidates)
        return [sum(one.token_ids) for one in candidates]

    seen = []
    found = inspected(selecting, Engine(shared(), letter_tokenizer()), ignore_eos=True)
    assert sorted(seen) == sorted((node.text, node.token_ids[3:]) for node in found)
    assert [node.score for node in found] == sorted((sum(ids) for _, ids in seen), reverse=True)


def test_a_program_may_be_a_spans_strategy_and_a_selections_base():
    def spanning(strategy):
        async def function(root):
            own = {"frequency_penalty": 2.0, "until": "d\n", "logits_processor": [NotTheFirstOrLast()]}
            (node,) = await (await root.extend([6, 2])).generate(strategy, max_new_tokens=9, **own)
            return node.token_ids, node.text, node.span_end, node.finished

        return inspected(function, engine, presence_penalty=0.7, ignore_eos=True)

    engine = Engine(shared(), letter_tokenizer())
    assert spanning(in_spans()) == spanning(Greedy())
    longest = BestOfN(lambda candidates: [len(one.token_ids) for one in candidates], base=wandering())
    (ranked,), (plain,) = (engine.generate([[3]], one, seed=0) for one in (longest, wandering()))
    assert [one.token_ids for one in ranked.outputs] == sorted(
        (one.token_ids for one in plain.outputs), key=len, reverse=True
    )


def test_programs_wait_for_room_so_that_early_ones_end_early(monkeypatch):
    monkeypatch.setitem(loop.MOST_ROWS, shared().device.type, 4)
    engine, steps = Engine(shared()), []
    engine.generate(
        [[3]] * 16, in_spans(), max_new_tokens=8, seed=0, on_result=lambda _: steps.append(engine.stats.steps)
    )
    assert steps[0] < steps[-1] / 3
