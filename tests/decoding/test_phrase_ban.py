import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from decodelab import BeamHF, Engine, Greedy, PhraseBan, Sampling, check_strategy, toy_model
from decodelab.decoding import phrase_ban
from decodelab.decoding.phrase_list import PhraseList, read_phrases
from tests.cache_free import LETTERS, ended, forward, letter_tokenizer, processed, random_requests, text_of
from tests.models import byte_tokenizer, scripted_model, shared
from tests.references import assert_matches, assert_same


def start_of_first(phrases, text):
    """Of the longest phrase among those that end first."""
    spans = ((start, end) for end in range(len(text) + 1) for start in range(end))
    return next((start for start, end in spans if text[start:end].casefold() in map(str.casefold, phrases)), None)


def depth_first(model, request, tokens=()):
    """The output's tokens, or else the place to go back to."""
    if (start := start_of_first(request.strategy.phrases, text_of(tokens))) is not None:
        return [place for place, token in enumerate(tokens) if LETTERS[token]][start]
    if ended(request, tokens):
        return list(tokens)
    scores = processed(forward(model, request.prompt, tokens)[0], request, tokens)
    for token in scores.argsort(descending=True)[: scores.isfinite().sum()].tolist():
        if (found := depth_first(model, request, (*tokens, token))) != len(tokens):
            return found
    return len(tokens) - 1


@pytest.fixture(scope="module")
def cases():
    """Four letters are allowed. Nothing may follow the first, so a search that takes it must come back."""

    def method(rng):
        stuck = ["aa", "aB", "Ac", "ad"] if rng.random() < 0.5 else []
        phrases = ["".join(rng.choices("abcdBC", k=rng.randint(2, 4))) for _ in range(8)]
        return PhraseBan(phrases + stuck, stride=rng.choice([1, 3, 8]))

    requests = random_requests("phrases", 10, method)
    for request in requests:
        request.options |= {"max_new_tokens": 9, "eos_token_id": (0,), "suppress_tokens": (0, 1, 2, *range(7, 19))}
    return [(request, depth_first(shared(), request)) for request in requests]


def assert_equal_to_the_reference(cases):
    results = Engine(shared(), letter_tokenizer()).generate([request for request, _ in cases])
    for result, (_, expected) in zip(results, cases, strict=True):
        if expected == -1:
            assert "finished nothing" in str(result.error)
        else:
            assert_matches(result, [(expected, None)])
    assert sum(one.extras["backtracks"] for result in results for one in result.outputs) > 2 * len(cases)


def test_greedily_it_equals_a_depth_first_search(cases):
    assert_equal_to_the_reference(cases)


def bans_a_phrases_second_token(monkeypatch):
    token_at = phrase_ban.token_at
    monkeypatch.setattr(phrase_ban, "token_at", lambda node, character: token_at(node, character + 1))


def misses_phrases_across_spans(monkeypatch):
    first_in = PhraseList.first_in
    monkeypatch.setattr(PhraseList, "first_in", lambda self, text, clean: first_in(self, "?" * clean + text[clean:]))


@pytest.mark.parametrize("fault", [bans_a_phrases_second_token, misses_phrases_across_spans])
def test_a_planted_fault_is_caught(fault, cases, monkeypatch):
    fault(monkeypatch)
    with pytest.raises(AssertionError):
        assert_equal_to_the_reference(cases)


def test_no_sample_holds_a_phrase_and_the_stride_changes_none():
    engine, method = Engine(shared(), letter_tokenizer()), PhraseBan(["AB", "ca", "bcb", "dd"], base=Sampling())
    options = {"max_new_tokens": 10, "suppress_tokens": (0, 1, 2, *range(7, 19)), "seed": 0}
    short, long = (engine.generate([[3]] * 8, replace(method, stride=stride), **options) for stride in (2, 10))
    assert_same(short, long)
    outputs = [result.outputs[0] for result in long]
    assert [one.text for one in outputs if re.search("ab|ca|bcb|dd", one.text) or len(one.text) < 10] == []
    assert sum(one.extras["backtracks"] for one in outputs) > 8


@pytest.mark.parametrize("base", [Greedy(), Sampling(top_k=5), Sampling(seed=7)])
def test_if_no_phrase_is_met_the_tokens_are_the_bases(base):
    engine, requests = Engine(shared(), letter_tokenizer()), random_requests("none met", 4, lambda rng: None)
    assert_same(*(engine.generate(requests, one, seed=0) for one in (PhraseBan(["z"], base=base, stride=3), base)))


def test_a_phrase_that_begins_within_a_token_bans_that_token():
    table = {"a": {"rich": 1.0}, "rich": {"Tapestry": 0.5, "history": 0.3, "tale": 0.2}, "history": {"of": 1.0}}
    (result,) = Engine(*toy_model(table)).generate("a", PhraseBan(["tapestry", "story of"]))
    assert (result.outputs[0].text, result.outputs[0].extras) == ("rich tale", {"backtracks": 2})


@pytest.mark.parametrize("stride", [1, 2, 8])
def test_a_phrase_whose_first_letter_takes_two_tokens_is_banned_at_the_first(stride):
    tokenizer = byte_tokenizer()
    script = tokenizer.encode("äéb")
    engine = Engine(scripted_model(script, len(tokenizer)), tokenizer)
    (result,) = engine.generate([[1]], PhraseBan(["ÉB"], stride=stride), max_new_tokens=5, ignore_eos=True)
    assert [one == other for one, other in zip(result.outputs[0].token_ids, script, strict=True)] == [1, 1, 0, 1, 1]


def test_only_backtracks_that_get_no_further_count_against_the_limit():
    table = {word: {"delve": 0.5, "tapestry": 0.3, "on": 0.2} for word in ("go", "on")}
    engine = Engine(*toy_model(table))
    (enough,), (too_few,) = (
        engine.generate("go", PhraseBan(["delve", "tapestry"], max_backtracks=most), max_new_tokens=4)
        for most in (2, 1)
    )
    assert (enough.outputs[0].text, enough.outputs[0].extras) == ("on on on on", {"backtracks": 8})
    assert "finished nothing" in too_few.error


TEXTS = st.text("aAsSßİi ", min_size=1, max_size=3)


@given(st.lists(TEXTS, min_size=1, max_size=5), st.lists(TEXTS).map("".join))
def test_the_list_finds_what_a_plain_search_finds(phrases, text):
    assert PhraseList(phrases).first_in(text) == start_of_first(phrases, text)


def test_typographic_quotes_and_spaces_equal_plain_ones():
    plain, typographic = 'that\'s "it"', "that\u2019s\u00a0\u201cit\u201d"
    assert PhraseList([plain]).first_in(f"So {typographic}") == PhraseList([typographic]).first_in(f"So {plain}") == 3


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("list.txt", "delve\nà la\n"),
        ("LIST.TXT", "\ufeffdelve \r\n\r\n  à la"),
        ("list.json", '["delve", "à la"]'),
        ("list.json", '\ufeff[["delve", 0.03], ["\\u00e0 la", 12]]'),
    ],
)
def test_a_file_gives_its_phrases(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert read_phrases(tmp_path / name) == ["delve", "à la"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("missing.txt", None, "No such file"),
        ("list.csv", b"delve", ".txt or .json"),
        ("list.txt", b"\n \n", "no phrase"),
        ("list.txt", "à la".encode("cp1252"), "UTF-8"),
        ("list.txt", "delve".encode("utf-16"), "UTF-8"),
        ("list.txt", "delve".encode("utf-16-le"), "UTF-8"),
        ("list.json", b'["delve",]', "not JSON .*line 1"),
        ("list.json", b'{"delve": 0.5}', "array"),
        ("list.json", b'["delve", ["one", "two"]]', "entry 2"),
        ("list.json", b'[""]', "entry 1"),
    ],
)
def test_a_wrong_file_is_named_with_the_cause(name, content, cause, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=cause) as error:
        PhraseBan(["other"], file=tmp_path / name)
    assert name in str(error.value)


@pytest.mark.parametrize(
    "wrong",
    [
        {"phrases": "delve"},
        {"phrases": []},
        {"phrases": [""]},
        {"phrases": [3]},
        {"file": 3},
        {"base": BeamHF()},
        {"base": Sampling(n=2)},
        {"stride": 0},
        {"max_backtracks": 0},
    ],
)
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        PhraseBan(**{"phrases": ["delve"]} | wrong)


def test_it_passes_the_check():
    report = check_strategy(PhraseBan(["1", "23"], base=Sampling(), stride=3), ["12 34", "3"], max_new_tokens=5)
    assert report.passed, report
