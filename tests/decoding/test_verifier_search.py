import math
import zlib
from dataclasses import replace
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from decodelab import DVTS, REBASE, Engine, Request, Sampling, StepBeam, check_strategy, toy_model
from decodelab.decoding import verifier_search
from tests.cache_free import (
    assert_equal_to_the_reference,
    ended,
    length_class,
    letter_tokenizer,
    random_requests,
    sampled,
    text_of,
    voted,
)
from tests.models import shared

AGGREGATES = {"last": lambda rewards: rewards[-1], "min": min, "product": math.prod}


def reward(text):
    """There are few values, so that ties are common."""
    return -math.inf if text.endswith("p") else (1 + zlib.crc32(text.encode()) % 8) / 8


def scorer(candidates):
    return [reward(one.text) for one in candidates]


def children(model, request, parent, numbers, until):
    """A path is its tokens and the rewards of its steps."""
    tokens, rewards = parent
    steps = [sampled(model, request, tokens, request.strategy.sampling, number, until) for number in numbers]
    return [(step, [*rewards, reward(text_of(step))]) for step in steps if reward(text_of(step)) > -math.inf]


def dvts(model, request):
    search, found = request.strategy, []
    value = AGGREGATES[search.aggregate]
    for subtree in range(search.n // search.samples):
        best = [], []
        for depth in range(search.max_rounds):
            first = (subtree * search.max_rounds + depth) * search.samples
            until = search.delimiter if depth < search.max_rounds - 1 else None
            candidates = children(model, request, best, range(first, first + search.samples), until)
            best = max(candidates, key=lambda path: value(path[1]), default=None)
            if best is None or ended(request, best[0]) or search.answer_mark in text_of(best[0]):
                break
        found += [(tokens, value(rewards)) for tokens, rewards in candidates]
    return voted(found, search.extract)


def shares(rewards, budget, temperature):
    """The authors' rule, in exact arithmetic."""
    weights = [Fraction(math.exp(one / temperature)) for one in rewards]
    for place, weight in enumerate(weights):
        yield (width := math.ceil(budget * weight / sum(weights[place:])))
        budget -= width


def rebase(model, request):
    search, found, first = request.strategy, [], 0
    value, plan = AGGREGATES[search.aggregate], [(([], []), search.n)]
    while plan:
        paths = []
        for parent, width in plan:
            paths += children(model, request, parent, range(first, first + width), search.delimiter)
            first += search.n * bool(width)
        found += [(tokens, value(rewards)) for tokens, rewards in paths if ended(request, tokens)]
        parents = sorted((path for path in paths if not ended(request, path[0])), key=lambda path: -value(path[1]))
        widths = shares([value(rewards) for _, rewards in parents], search.n - len(found), search.balance_temperature)
        plan = list(zip(parents, widths, strict=True))
    return voted(found, search.extract)


def common(rng):
    return {
        "delimiter": rng.choice("bcdj"),
        "aggregate": rng.choice(list(AGGREGATES)),
        "extract": rng.choice([None, length_class]),
        "sampling": Sampling(seed=rng.randrange(99), temperature=rng.choice([1.0, 2.0])),
    }


def random_dvts(rng):
    samples = rng.randint(2, 3)
    return DVTS(scorer, 2 * samples, samples, rng.choice([2, 9]), answer_mark=rng.choice("ef"), **common(rng))


def random_rebase(rng):
    return REBASE(scorer, rng.randint(3, 7), rng.choice([0.1, 0.5]), **common(rng))


def with_many_steps(requests):
    """Half of the vocabulary is banned, so that a delimiter comes often."""
    for request in requests:
        request.options |= {
            "max_new_tokens": 8,
            "eos_token_id": (0,),
            "suppress_tokens": (1, 2, 3, 9, 10, 11, 13, 14, 15),
        }
    return requests


@pytest.fixture(scope="module")
def cases():
    """For each search, requests with what they must give."""
    searches = {DVTS: (random_dvts, dvts), REBASE: (random_rebase, rebase)}
    return {
        kind: [(one, reference(shared(), one)) for one in with_many_steps(random_requests("steps", 8, strategy))]
        for kind, (strategy, reference) in searches.items()
    }


@pytest.mark.parametrize("kind", [DVTS, REBASE])
def test_random_cases_equal_the_reference(kind, cases):
    assert_equal_to_the_reference(cases[kind])


def subtrees_share_their_draws(monkeypatch):
    subtree = DVTS._subtree
    monkeypatch.setattr(DVTS, "_subtree", lambda self, root, index: subtree(self, root, 0))


def answers_go_unnoticed(monkeypatch):
    monkeypatch.setattr(DVTS, "_has_answer", lambda self, node: False)


def only_the_last_step_counts(monkeypatch):
    for name in AGGREGATES:
        monkeypatch.setitem(verifier_search._AGGREGATES, name, lambda path, step: step)


def the_budget_never_falls(monkeypatch):
    widths = REBASE.widths
    monkeypatch.setattr(REBASE, "widths", lambda self, rewards, budget: widths(self, rewards, self.n))


def rewards_do_not_steer(monkeypatch):
    widths = REBASE.widths
    monkeypatch.setattr(REBASE, "widths", lambda self, rewards, budget: widths(self, [0] * len(rewards), budget))


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        (DVTS, subtrees_share_their_draws),
        (DVTS, answers_go_unnoticed),
        (DVTS, only_the_last_step_counts),
        (REBASE, the_budget_never_falls),
        (REBASE, rewards_do_not_steer),
    ],
)
def test_a_planted_fault_is_caught(kind, fault, cases, monkeypatch):
    fault(monkeypatch)
    with pytest.raises(AssertionError):
        assert_equal_to_the_reference(cases[kind])


def distinct_rewards(candidates):
    return [zlib.crc32(bytes(one.token_ids)) / 2**32 for one in candidates]


def test_dvts_equals_separate_step_beams_of_width_one():
    engine, (request,) = Engine(shared(), letter_tokenizer()), with_many_steps([Request([3, 4])])
    search = DVTS(distinct_rewards, 9, 3, 10, delimiter="c", sampling=Sampling(seed=5, temperature=2.0))
    beams = [
        StepBeam(distinct_rewards, 1, 3, delimiter="c", sampling=replace(search.sampling, seed=5 + 30 * subtree))
        for subtree in range(3)
    ]
    outputs, *winners = (engine.generate([request], one)[0].outputs for one in (search, *beams))
    assert len(outputs) == 9
    assert len({best.text for (best,) in winners}) == 3
    assert {(best.text, best.score) for (best,) in winners} <= {(one.text, one.score) for one in outputs}
    assert outputs[0].score == max(best.score for (best,) in winners)


def test_rebases_outputs_and_open_nodes_always_add_up_to_n(monkeypatch):
    totals, finished, draw = [], [], REBASE.children

    async def counted(self, parent, draws, until):
        depth = parent.node.text.count("c")
        if depth == len(totals):
            totals.append(len(finished))
        totals[depth] += draws.n
        found = await draw(self, parent, draws, until)
        finished.extend(one for one in found if one.node.finished)
        return found

    monkeypatch.setattr(REBASE, "children", counted)
    search = REBASE(distinct_rewards, 12, delimiter="c", sampling=Sampling(temperature=2.0))
    (result,) = Engine(shared(), letter_tokenizer()).generate(with_many_steps([Request([3, 4])]), search, seed=0)
    assert len(totals) > 2
    assert (set(totals), len(result.outputs)) == ({12}, 12)


@given(st.lists(st.sampled_from([-3.0, 0.0, 0.1, 0.5, 1.0]), min_size=1, max_size=9), st.integers(1, 256))
def test_widths_follow_the_authors_rule_however_large_the_rewards(rewards, budget):
    rewards.sort(reverse=True)
    expected = list(shares(rewards, budget, 0.5))
    assert sum(expected) == budget
    for shift in 0, 2**20:
        assert REBASE(balance_temperature=0.5).widths([one + shift for one in rewards], budget) == expected


@pytest.mark.parametrize("kind", [DVTS, REBASE])
def test_equal_steps_are_scored_once_and_ruling_all_out_fails_only_that_request(kind):
    seen = []

    def only_cats(candidates):
        seen.extend(one.text for one in candidates)
        return [1.0 if one.text == "cat" else -math.inf for one in candidates]

    engine = Engine(*toy_model({"a": {"cat": 1.0}, "the": {"dog": 1.0}}))
    cat, dog = engine.generate(["a", "the"], kind(only_cats, 4), seed=0)
    assert sorted(seen) == ["cat", "dog"]
    assert [(one.text, one.extras) for one in cat.outputs] == [("cat", {"reward": 1.0})] * 4
    assert "finished nothing" in dog.error


@pytest.mark.parametrize(("arguments", "message"), [({}, "a vote cannot"), ({"aggregate": "product"}, "product")])
def test_negative_rewards_are_refused_where_they_would_mislead(arguments, message):
    search = REBASE(lambda candidates: [-1.0] * len(candidates), 2, **arguments)
    with pytest.raises(ValueError, match=message):
        Engine(shared(), letter_tokenizer()).generate([[3]], search, max_new_tokens=2)


WRONG = [{"scorer": 1}, {"n": 0}, {"delimiter": ""}, {"aggregate": "sum"}, {"extract": "x"}, {"sampling": Sampling(2)}]


@pytest.mark.parametrize(
    ("kind", "wrong"),
    [
        *((DVTS, wrong) for wrong in [*WRONG, {"samples": 3}, {"samples": 0}, {"max_rounds": 0}, {"answer_mark": ""}]),
        *((REBASE, wrong) for wrong in [*WRONG, {"balance_temperature": 0}]),
    ],
)
def test_a_wrong_argument_is_named(kind, wrong):
    with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        kind(**wrong)


@pytest.mark.parametrize("search", [DVTS(n=4, samples=2, delimiter="3"), REBASE(n=3, delimiter="3")])
def test_it_passes_the_check(search):
    report = check_strategy(search, ["12 34", "3"], max_new_tokens=5)
    assert report.passed, report
