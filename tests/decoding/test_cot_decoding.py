import math
import re
from statistics import fmean

import pytest

from decodelab import CoTDecoding, Engine, Greedy, Request, check_strategy, toy_model
from decodelab.decoding import cot_decoding
from tests.cache_free import (
    LETTERS,
    assert_equal_to_the_reference,
    ended,
    forward,
    letter_tokenizer,
    processed,
    random_requests,
    text_of,
    voted,
)
from tests.models import shared
from tests.references import assert_matches, close


def reference(model, request):
    method, scored = request.strategy, []

    def last_match(text):
        return [None, *re.finditer(method.pattern, text)][-1]

    first = processed(forward(model, request.prompt, [])[0], request, [])
    for token in first.argsort(descending=True)[: min(method.k, first.isfinite().sum())].tolist():
        tokens = [token]
        while not ended(request, tokens):
            tokens.append(int(processed(forward(model, request.prompt, tokens)[0], request, tokens).argmax()))
        match = last_match(text_of(tokens))
        places = [place for place, one in enumerate(tokens) if LETTERS[one]]  # of each character
        answer = range(places[match.start(1)], places[match.end(1) - 1] + 1) if match else []
        best = [forward(model, request.prompt, tokens[:place])[0].softmax(0).topk(2).values for place in answer]
        scored.append((tokens, fmean([float(one - two) for one, two in best] or [0])))
    return voted(scored, (lambda text: (match := last_match(text)) and match[1]) if method.vote else None)


@pytest.fixture(scope="module")
def cases():
    def method(rng):
        return CoTDecoding(rng.choice([2, 4, 30]), rng.choice(["([a-h]+)", "[i-p]([a-h]{1,2})"]), rng.random() < 0.5)

    return [(request, reference(shared(), request)) for request in random_requests("thoughts", 8, method)]


def test_random_cases_equal_the_reference(cases):
    assert_equal_to_the_reference(cases)


def the_answer_is_a_token_early(monkeypatch):
    token_at = cot_decoding.token_at
    monkeypatch.setattr(cot_decoding, "token_at", lambda node, character: max(0, token_at(node, character) - 1))


def the_whole_text_is_the_answer(monkeypatch):
    monkeypatch.setattr(CoTDecoding, "_answer_span", lambda self, text: (0, len(text)))


@pytest.mark.parametrize("fault", [the_answer_is_a_token_early, the_whole_text_is_the_answer])
def test_a_planted_fault_is_caught(fault, cases, monkeypatch):
    fault(monkeypatch)
    with pytest.raises(AssertionError):
        assert_equal_to_the_reference(cases)


def test_one_path_is_greedy_decoding(pace):
    engine, requests = Engine(shared(), letter_tokenizer()), random_requests("one path", 6, lambda rng: None)
    paths, greedy = (engine.generate(requests, strategy) for strategy in (CoTDecoding(1), Greedy()))
    for result, expected in zip(paths, greedy, strict=True):
        assert_matches(result, [(expected.outputs[0].token_ids, None)])


def test_a_tie_between_first_tokens_goes_as_in_greedy_decoding():
    engine = Engine(*toy_model({"the": dict.fromkeys("abcdefghijklmnopqrst", 0.05)}))
    (path,), (greedy,) = (engine.generate([Request("the")], strategy) for strategy in (CoTDecoding(1), Greedy()))
    assert path.outputs[0].token_ids == greedy.outputs[0].token_ids


def test_a_less_likely_path_wins_if_it_is_surer_of_its_last_number():
    table = {"q": {"5": 0.5, "3+4": 0.3, "unknown": 0.2}, "3+4": {"is": 1.0}, "is": {"-7.5": 0.9, "6": 0.1}}
    (result,) = Engine(*toy_model(table)).generate("q", CoTDecoding())
    assert [(one.text, one.score) for one in result.outputs] == [
        ("3+4 is -7.5", close(0.8)),
        ("5", close(0.2)),
        ("unknown", 0),
    ]
    assert result.outputs[0].logprob == close(math.log(0.27))


@pytest.mark.parametrize("wrong", [{"k": 0}, {"pattern": "("}, {"pattern": "(a)(b)"}, {"pattern": None}, {"vote": 1}])
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        CoTDecoding(**wrong)


def test_it_passes_the_check():
    report = check_strategy(CoTDecoding(3), ["12 34", "3"], max_new_tokens=5)
    assert report.passed, report
