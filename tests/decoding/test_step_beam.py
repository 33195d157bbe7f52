import math
import zlib

import pytest

from decodelab import Engine, Request, Sampling, check_strategy
from decodelab.decoding.step_beam import StepBeam
from tests.cache_free import ended, forward, letter_tokenizer, noise, processed, random_requests, text_of
from tests.models import shared
from tests.references import assert_matches, assert_same, close, token_logprobs


def value(text, finished):
    return -math.inf if text.endswith("p") else zlib.crc32(text.encode()) % 1000 + finished


def scorer(candidates):
    return [value(one.text, one.finished) for one in candidates]


def reference(model, request):
    """Each line is sampled to its end before the next begins."""
    strategy, beams, outputs, seed = request.strategy, [[]], [], request.strategy.sampling.seed

    def with_line(beam, seed):
        line = []
        while not (
            ended(request, beam + line)
            or len(line) == strategy.max_line_tokens
            or strategy.delimiter in text_of(line).lstrip()
        ):
            scores = processed(forward(model, request.prompt, beam + line)[0], request, beam + line)
            line.append(int((scores / strategy.sampling.temperature + noise(seed, len(beam + line))).argmax()))
        return beam + line

    while beams:
        width, texts = strategy.num_beams - len(outputs), {}
        for place in range(width * strategy.samples):
            tokens, seed = with_line(beams[place % len(beams)], seed), seed + 1
            texts.setdefault((text_of(tokens), ended(request, tokens)), tokens)
        kept = [key for key in sorted(texts, key=lambda key: -value(*key))[:width] if value(*key) > -math.inf]
        outputs += [(texts[key], value(*key)) for key in kept if key[1]]
        beams = [texts[key] for key in kept if not key[1]]
    return sorted(outputs, key=lambda output: -output[1])[: strategy.num_return_sequences]


def test_random_cases_equal_the_reference():
    def strategy(rng):
        width, sampling = rng.randint(1, 3), Sampling(seed=rng.randrange(99), temperature=rng.choice([0.5, 2.0]))
        lines = {"delimiter": rng.choice("\n a"), "max_line_tokens": rng.choice([None, 2, 3])}
        return StepBeam(scorer, width, rng.randint(2, 3), width, **lines, sampling=sampling)

    model, requests = shared(), random_requests("lines", 6, strategy)
    for request, result in zip(requests, Engine(model, letter_tokenizer()).generate(requests), strict=True):
        assert_matches(result, reference(model, request))


def test_the_scorer_gets_whole_lines_of_several_requests_with_their_records():
    calls, model = [], shared()
    requests = [Request([token], record={"token": token}) for token in (3, 4, 5)]
    strategy = StepBeam(lambda candidates: calls.append(candidates) or scorer(candidates), 2, 2, max_line_tokens=2)
    Engine(model, letter_tokenizer()).generate(requests, strategy, max_new_tokens=4, seed=0, ignore_eos=True)
    assert {one.record["token"] for one in calls[0]} == {3, 4, 5}
    seen = [one for call in calls for one in call]
    lines = {(one.record["token"], len(one.token_ids), one.finished) for one in seen}
    assert lines == {(token, length, length == 4) for token in (3, 4, 5) for length in (2, 4)}
    for one in seen:
        assert (one.prompt, one.text) == ([one.record["token"]], text_of(one.token_ids))
        assert one.logprob == close(sum(token_logprobs(model, one.prompt, one.token_ids)))


def test_the_scorer_may_call_the_running_engine():
    engine = Engine(shared(), letter_tokenizer())

    def rescored(candidates):
        results = engine.score([one.prompt for one in candidates], [one.token_ids for one in candidates])
        return [result.outputs[0].logprob / len(result.outputs[0].token_ids) for result in results]

    strategies = StepBeam(rescored, max_line_tokens=2), StepBeam(max_line_tokens=2)
    assert_same(*(engine.generate([[3], [4, 5]], one, max_new_tokens=4, seed=0) for one in strategies))


@pytest.mark.parametrize(
    "wrong", [{"scorer": None}, {"samples": 0}, {"delimiter": ""}, {"max_line_tokens": 0}, {"sampling": Sampling(n=2)}]
)
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        StepBeam(**wrong)


def test_it_passes_the_check():
    report = check_strategy(StepBeam(samples=2, max_line_tokens=3), ["12 34", "3"], max_new_tokens=5)
    assert report.passed, report
