import itertools
import random
from collections import defaultdict

import pytest

from decodelab import BeamHF, Engine, Request, check_strategy
from decodelab.decoding.constrained_beam import ConstrainedBeam
from tests.models import VOCAB, byte_tokenizer, shared
from tests.references import assert_matches, assert_same, random_prompt
from tests.searches import Space, random_rules


def holds(path, phrase):
    return any(tuple(path[at : at + len(phrase)]) == phrase for at in range(len(path)))


def reference(space, strategy):
    k, phrases = strategy.num_beams, set(strategy.constraints)

    def progress(path):
        unmet = [phrase for phrase in phrases if not holds(path, phrase)]
        return [(p, next(n for n in reversed(range(len(p))) if n == 0 or path[-n:] == p[:n])) for p in unmet]

    def met(path):
        return sum(len(p) for p in phrases if holds(path, p)) + max((n for _, n in progress(path)), default=0)

    def normalised(path, total):
        return total / len(path) ** strategy.length_penalty

    beam, pool = {(): 0.0}, []
    while beam:
        totals, candidates = {}, set()
        for path, total in beam.items():
            allowed = {t: p for t, p in space.children(path).items() if t not in space.eos or not progress(path)}
            totals |= {(*path, token): total + logprob for token, logprob in allowed.items()}
            candidates |= {(*path, phrase[n]) for phrase, n in progress(path) if phrase[n] in allowed}
            candidates.add((*path, max(allowed, key=allowed.get)))
        candidates.update(sorted(totals, key=totals.get, reverse=True)[: 2 * k])

        banks = defaultdict(list)
        for path in sorted(candidates, key=totals.get, reverse=True):
            if not (space.ends(path) and progress(path)):
                banks[met(path)].append(path)
        rounds = itertools.zip_longest(*(banks[count] for count in sorted(banks, reverse=True)))
        order = [path for turn in rounds for path in turn if path][: 2 * k]

        pool += [(list(path), normalised(path, totals[path])) for path in order[:k] if space.ends(path)]
        pool = sorted(pool, key=lambda one: -one[1])[:k]
        beam = {path: totals[path] for path in [path for path in order if not space.ends(path)][:k]}
        if len(pool) == k and all(normalised(*one) <= pool[-1][1] for one in beam.items()):
            break
    return pool


def test_random_cases_equal_a_cache_free_reference(pace):
    rng, model, requests = random.Random(pace), shared(), []
    for _ in range(6):
        options, k = random_rules(rng, VOCAB, 4) | {"max_new_tokens": 8}, rng.randint(2, 6)
        free = sorted(set(range(VOCAB)).difference(options["eos_token_id"], *options.get("bad_words_ids", ())))
        phrases = [rng.sample(free[:6], rng.randint(1, 2)) for _ in range(rng.randint(1, 3))]
        strategy = ConstrainedBeam(k, rng.choice([0.0, 1.0]), num_return_sequences=k, constraints=phrases)
        requests.append(Request(random_prompt(rng, 8), strategy, **options))
    for request, result in zip(requests, Engine(model).generate(requests), strict=True):
        assert_matches(result, reference(Space(model, request), request.strategy))
        assert all(holds(o.token_ids, phrase) for o in result.outputs for phrase in request.strategy.constraints)


def test_without_phrases_it_is_hfs_beam():
    engine, prompts, options = Engine(shared()), [[1, 2, 3], [7]], {"max_new_tokens": 8, "eos_token_id": [4, 9]}
    expected = engine.generate(prompts, BeamHF(3, num_return_sequences=3), **options)
    assert_same(
        engine.generate(prompts, ConstrainedBeam(3, num_return_sequences=3, constraints=[]), **options), expected
    )


def test_two_beams_meet_more_phrases_than_that_with_no_token_to_spare():
    phrases = [(5, 5, 6), (5, 7), (1,), (2, 3)]
    (result,) = Engine(shared()).generate([[4]], ConstrainedBeam(2, constraints=phrases), max_new_tokens=8)
    assert all(holds(result.outputs[0].token_ids, phrase) for phrase in phrases)


@pytest.mark.parametrize(
    ("phrase", "options"), [([1, 2, 3, 4], {}), ([1, 2], {"bad_words_ids": [[1, 2]]}), ([VOCAB], {})]
)
def test_a_phrase_that_cannot_be_met_fails_the_request(phrase, options):
    (result,) = Engine(shared()).generate([[4]], ConstrainedBeam(constraints=[phrase]), max_new_tokens=3, **options)
    assert "ConstrainedBeam finished nothing" in result.error


@pytest.fixture(scope="module")
def text_engine():
    return Engine(shared(vocab_size=257), byte_tokenizer())


def test_each_request_has_the_phrases_of_its_own_record(text_engine):
    values = [["ox", "é"], "a b", [[7, 8]], None, [""], [3]]
    requests = [Request("Hi", record={"words": value}) for value in values] + [Request("Hi", record={"other": 1})]
    results = text_engine.generate(requests, ConstrainedBeam(field="words"), max_new_tokens=8)
    assert " ox" in results[0].outputs[0].text
    assert " é" in results[0].outputs[0].text
    assert " a b" in results[1].outputs[0].text
    assert holds(results[2].outputs[0].token_ids, (7, 8))
    for result, cause in zip(results[3:], ["list of phrases", "not empty", "got 3", "no field 'words'"], strict=True):
        assert cause in result.error


def test_a_pattern_finds_the_phrases_in_a_field(text_engine):
    requests = [Request("Hi", record={"set": value}) for value in ("cat_N#go_V", "cat")]
    found, none = text_engine.generate(requests, ConstrainedBeam(field="set", pattern="([a-z]+)_"), max_new_tokens=7)
    assert found.outputs[0].text in (" cat go", " go cat")
    assert "finds no phrase" in none.error


def test_text_needs_a_tokenizer():
    (result,) = Engine(shared()).generate([[1]], ConstrainedBeam(constraints=["cat"]))
    assert "tokenizer" in result.error


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "either constraints"),
        ({"constraints": ["a"], "field": "b"}, "either constraints"),
        ({"constraints": ["a"], "pattern": "b"}, "either constraints"),
        ({"constraints": "cat"}, "list of phrases"),
        ({"constraints": [[-1]]}, "token id"),
        ({"constraints": [], "num_beams": 1}, "num_beams"),
        ({"field": "a", "pattern": "("}, "regular expression"),
        ({"field": "a", "pattern": "(a)(b)"}, "several groups"),
    ],
)
def test_wrong_arguments_are_refused_with_the_cause(arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        ConstrainedBeam(**arguments)


def test_it_passes_the_checks():
    report = check_strategy(ConstrainedBeam(constraints=["7", [3]]))
    assert report.passed, report


def test_a_subclass_may_still_take_its_rows_apart(pace):
    ids = []

    class Watching(ConstrainedBeam):
        def step_batch(self, rows):
            ids.extend(one.prompt_ids[0] for one in rows.unbind())
            return super().step_batch(rows)

    engine, phrases = Engine(shared()), [[5, 6], [7] * 9]
    results = [
        engine.generate([[1], [2]], kind(constraints=phrases), max_new_tokens=12)
        for kind in (Watching, ConstrainedBeam)
    ]
    assert_same(*results)
    assert all(result.outputs for result in results[0])
    assert ids == [1, 2] * 12
