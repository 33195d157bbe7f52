import itertools
from dataclasses import replace
from statistics import fmean

import pytest
import torch

from decodelab import DeepConf, Engine, Sampling, check_strategy
from decodelab.decoding import votes
from tests.cache_free import (
    assert_equal_to_the_reference,
    forward,
    length_class,
    letter_tokenizer,
    random_requests,
    sampled,
    voted,
)
from tests.models import shared
from tests.references import close

MEASURES = {
    "lowest": lambda positions, windows: min(windows),
    "bottom_tenth": lambda positions, windows: fmean(sorted(windows)[: len(windows) // 10 or 1]),
    "last": lambda positions, windows: windows[-1],
    "mean": lambda positions, windows: fmean(positions),
}


def reference(model, request):
    """Every trace is drawn to its end, and the online ones are cut afterwards."""
    method, traces = request.strategy, []
    for number in range(method.n):
        tokens = sampled(model, request, [], method.sampling, number)
        each = (forward(model, request.prompt, tokens[:place])[0] for place in range(len(tokens)))
        positions = [-float(logits.log_softmax(0).topk(method.top_k).values.mean()) for logits in each]
        size = min(method.window, len(tokens))
        windows = [fmean(positions[start : start + size]) for start in range(len(tokens) - size + 1)]
        traces.append((tokens, MEASURES[method.measure](positions, windows), windows))

    whole = traces[: method.warmup]
    threshold = float(torch.tensor([one[1] for one in whole], dtype=torch.float64).quantile(1 - method.keep)) - 1e-9
    voters = [(tokens, confidence) for tokens, confidence, _ in whole if confidence >= threshold]
    others = [(tokens, confidence) for tokens, confidence, _ in whole if confidence < threshold]
    for tokens, confidence, windows in traces[len(whole) :]:
        low = next((start for start, mean in enumerate(windows) if mean < threshold), None)
        if low is None or len(tokens) < method.window:
            voters.append((tokens, confidence))
        else:
            others.append((tokens[: low + method.window], windows[low]))
    return voted(voters, method.extract) + [(tokens, 0) for tokens, _ in voted(others, None)]


def random_method(rng):
    warmup = rng.choice([None, 3])
    return DeepConf(
        length_class,
        6,
        rng.choice([0.1, 0.6, 1.0]),
        warmup,
        window=rng.choice([1, 3, 5]),
        top_k=rng.choice([2, 5]),
        measure="lowest" if warmup else rng.choice(list(MEASURES)),
        sampling=Sampling(seed=rng.randrange(99), temperature=1.5),
    )


@pytest.fixture(scope="module")
def cases():
    requests = random_requests("confidence", 12, random_method)
    for request in requests:
        request.options["max_new_tokens"] = 8
    long = DeepConf(length_class, 2, window=2, top_k=3, measure="bottom_tenth", sampling=Sampling(seed=0))
    requests[0].strategy = long
    requests[0].options |= {"max_new_tokens": 22, "min_new_tokens": 22}
    return [(request, reference(shared(), request)) for request in requests]


def test_random_cases_equal_the_reference(cases):
    assert_equal_to_the_reference(cases)


@pytest.mark.parametrize("drift", [1e-6, -1e-6])
def test_rounding_does_not_decide_between_traces_of_equal_confidence(drift, monkeypatch):
    """Traces of one token all have the first position's confidence, so each answer's weight ties with another's."""
    engine, method = Engine(shared(), letter_tokenizer()), DeepConf(n=6, top_k=3, sampling=Sampling(temperature=5.0))

    def tokens():
        return [one.token_ids for one in engine.generate([[3, 4]], method, max_new_tokens=1, seed=0)[0].outputs]

    wanted, measured, calls = tokens(), DeepConf._measured, itertools.count()
    assert len(set(map(tuple, wanted))) > 3
    monkeypatch.setattr(DeepConf, "_measured", lambda *arguments: measured(*arguments) + drift * next(calls))
    assert tokens() == wanted


def looks_too_late(monkeypatch):
    safe = DeepConf._safe_tokens
    monkeypatch.setattr(DeepConf, "_safe_tokens", lambda *arguments: safe(*arguments) + 1)


def votes_have_no_weight(monkeypatch):
    shares = votes._shares
    monkeypatch.setattr(votes, "_shares", lambda answers, weights: shares(answers, [1] * len(weights)))


def judges_by_the_mean(monkeypatch):
    monkeypatch.setattr(DeepConf, "_measured", lambda self, confidences: fmean(confidences))


@pytest.mark.parametrize("fault", [looks_too_late, votes_have_no_weight, judges_by_the_mean])
def test_a_planted_fault_is_caught(fault, cases, monkeypatch):
    fault(monkeypatch)
    with pytest.raises(AssertionError):
        assert_equal_to_the_reference(cases)


def test_every_online_trace_is_a_prefix_of_its_offline_twin_and_nothing_more_is_computed():
    engine, offline = Engine(shared(), letter_tokenizer()), DeepConf(n=12, keep=0.4, window=4, top_k=5)
    offline = replace(offline, sampling=Sampling(temperature=3.0))
    options = {"max_new_tokens": 16, "ignore_eos": True, "seed": 0}
    (whole,), (cut,) = (engine.generate([[3, 4]], one, **options) for one in (offline, replace(offline, warmup=4)))
    twins = {tuple(one.token_ids[:4]): one for one in whole.outputs}
    assert len(twins) == len(cut.outputs) == 12
    for trace in cut.outputs:
        twin = twins.pop(tuple(trace.token_ids[:4]))
        assert trace.token_ids == twin.token_ids[: len(trace.token_ids)]
        if len(trace.token_ids) < 16:
            assert (trace.score, trace.finish_reason) == (0, "stop")
        else:
            assert trace.extras["confidence"] == close(twin.extras["confidence"])
    assert cut.stats.compute.rows <= sum(len(one.token_ids) for one in cut.outputs) < whole.stats.compute.rows - 12


@pytest.mark.parametrize(
    "wrong",
    [
        {"extract": None},
        {"n": 0},
        {"keep": 90},
        {"warmup": 257},
        {"window": 0},
        {"top_k": 0},
        {"measure": "median"},
        {"measure": "mean", "warmup": 4},
        {"sampling": Sampling(n=2)},
    ],
)
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        DeepConf(**wrong)


def test_a_top_k_beyond_the_vocabulary_is_named():
    (result,) = Engine(shared(), letter_tokenizer()).generate([[3]], DeepConf(top_k=20))
    assert "top_k must be an integer from 1 to 19" in result.error


def test_it_passes_the_check():
    report = check_strategy(DeepConf(n=4, warmup=2, window=2, top_k=3), ["12 34", "3"], max_new_tokens=5)
    assert report.passed, report
