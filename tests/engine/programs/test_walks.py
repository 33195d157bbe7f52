"""`next_logprobs` at every token, which one job serves for as long as each look adds a token to the one before."""

import asyncio
import random
import threading

import pytest

import decodelab
from decodelab import Engine, Greedy, Request, Sampling
from decodelab.engine.programs import spans
from decodelab.engine.scheduling import scheduler
from tests.models import shared, spoiled, tiny
from tests.programs import assert_idle, inspected
from tests.references import close, next_logprobs, random_prompt, token_logprobs

PROMPTS = [random_prompt(random.Random(seed), 12) for seed in range(3)] + [[7]]
OPTIONS = {"max_new_tokens": 14, "ignore_eos": True, "seed": 0}


@decodelab.program
async def runner_up(node):
    while not node.finished:
        node = await node.extend([(await node.next_logprobs(top=2))[1][0]])
    return node


@decodelab.program
async def restless(node):
    """Mostly goes straight on, but also forks, goes back, samples, changes its `top` and sleeps."""
    chance = node.random
    while not node.finished:
        top = await node.next_logprobs(top=chance.choice([3, 3, 3, 2]))
        first, second = [await node.extend([token]) for token, _ in top[:2]]
        way = chance.randrange(8)
        if way == 0:
            await asyncio.gather(first.next_logprobs(top=3), second.next_logprobs(top=3))
        elif way == 1:
            _, found = await asyncio.gather(first.next_logprobs(top=3), node.generate(Sampling(), max_new_tokens=2))
            (second,) = found
        elif way == 2:
            await asyncio.sleep(0.01)
        node = second[:-2] if way == 3 else second
    return node


def runners_up(model, prompt):
    tokens = []
    for _ in range(OPTIONS["max_new_tokens"]):
        logprobs = next_logprobs(model, prompt, tokens)
        tokens.append(sorted(range(len(logprobs)), key=logprobs.__getitem__)[-2])
    return tokens


@pytest.fixture
def started(monkeypatch):
    """The requests that any loop has been given."""
    requests, add = [], scheduler.Scheduler.add
    monkeypatch.setattr(scheduler.Scheduler, "add", lambda *given: (requests.append(given[1]), add(*given)))
    return requests


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_5_text"])
def test_one_job_serves_a_whole_path(family, pace, started):
    model, engine = shared(family), Engine(shared(family), block_size=4)
    for prompt, result in zip(PROMPTS, engine.generate(PROMPTS, runner_up(), **OPTIONS), strict=True):
        (output,) = result.outputs
        assert output.token_ids == runners_up(model, prompt)
        assert output.token_logprobs == close(token_logprobs(model, prompt, output.token_ids))
        assert (result.stats.rows, result.stats.steps) == (14, 14)
    assert (len(started), engine.stats.steps) == (len(PROMPTS), 14)
    assert_idle(engine)


def test_it_costs_what_separate_looks_cost(monkeypatch, started):
    (walked,) = Engine(shared()).generate(PROMPTS[:1], runner_up(), **OPTIONS)
    monkeypatch.setattr(spans, "_MOST_SHOWN", 1)
    engine = Engine(shared())
    (looked,) = engine.generate(PROMPTS[:1], runner_up(), **OPTIONS)
    assert (len(started), engine.stats.prefill_tokens) == (1 + 14, len(PROMPTS[0]) - 1)
    assert (walked.outputs[0].token_ids, walked.stats.compute) == (looked.outputs[0].token_ids, looked.stats.compute)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_5_text"])
@pytest.mark.parametrize(
    "settings", [{"block_size": 4}, {"block_size": 4, "cache_tokens": 40}, {"backend": "reference"}], ids=str
)
def test_forks_pauses_and_preemptions_leave_it_right(family, settings, all_are_preempted):
    if "cache_tokens" in settings:
        all_are_preempted()
    model, engine = shared(family), Engine(shared(family), **settings)
    for prompt, result in zip(PROMPTS, engine.generate(PROMPTS, restless(), **OPTIONS), strict=True):
        (output,) = result.outputs
        assert output.token_logprobs == close(token_logprobs(model, prompt, output.token_ids))
    assert_idle(engine)


def test_a_fork_finds_the_keys_of_a_walk_that_was_going_on():
    async def forking(node):
        for _ in range(9):
            earlier, node = node, await node.extend([(await node.next_logprobs(top=2))[1][0]])
        await asyncio.gather(node.next_logprobs(top=2), earlier.generate(Greedy(), max_new_tokens=2))

    engine = Engine(shared())
    inspected(forking, engine, ignore_eos=True)
    assert engine.stats.prefill_tokens == 2  # the prompt's


def test_another_threads_steps_only_cut_it_short():
    engine = Engine(shared())
    other = threading.Thread(target=lambda: engine.generate([[5]], Greedy(), max_new_tokens=40, ignore_eos=True))
    other.start()
    results = engine.generate(PROMPTS, runner_up(), **OPTIONS)
    other.join()
    assert [result.outputs[0].token_ids for result in results] == [runners_up(shared(), one) for one in PROMPTS]
    assert_idle(engine)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_cancelled_look_can_be_repeated_and_an_open_one_left_behind(family):
    @decodelab.program
    async def impatient(node):
        while not node.finished:
            look = asyncio.create_task(node.next_logprobs(top=2))
            for _ in range(node.random.choice([1, 14, 40])):  # before its step, about then, and after it
                await asyncio.sleep(0)
            top = await node.next_logprobs(top=2) if look.cancel() else look.result()
            node = await node.extend([top[1][0]])
        await node.next_logprobs(top=3)
        await node[:2].next_logprobs(top=2)
        return node

    engine = Engine(shared(family), block_size=4)
    results = engine.generate(PROMPTS[2:], impatient(), **OPTIONS)
    assert [one.outputs[0].token_ids for one in results] == [runners_up(shared(family), one) for one in PROMPTS[2:]]
    assert_idle(engine)


def test_nan_logits_in_a_walk_fail_only_its_request():
    model, tokens = tiny(), runners_up(shared(), PROMPTS[3])
    engine = Engine(spoiled(model, tokens[2]))
    requests = [Request(PROMPTS[3], max_new_tokens=limit) for limit in (14, tokens.index(tokens[2]) + 1)]
    failed, short = engine.generate(requests, runner_up(), ignore_eos=True)
    assert "NaN" in failed.error
    assert short.outputs[0].token_ids == tokens[: tokens.index(tokens[2]) + 1]
    assert_idle(engine)
