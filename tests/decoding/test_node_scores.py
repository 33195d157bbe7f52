"""One call of a scorer for all the programs that ask at the same time."""

import asyncio

import pytest

from decodelab import Engine, program, score_nodes
from tests.models import byte_tokenizer, shared

PROMPTS = ["a", "bb", "ccc"]


@program
async def scored(node, scorer):
    return node.output(*await score_nodes(scorer, [node]))


def run(strategy):
    engine = Engine(shared(vocab_size=257), byte_tokenizer())
    return [result.outputs[0].score for result in engine.generate(PROMPTS, strategy, max_new_tokens=2)]


def test_a_cancelled_question_is_left_out_of_the_shared_call():
    calls = []

    def scorer(candidates):
        calls.append([one.prompt for one in candidates])
        return [len(one.prompt) for one in candidates]

    @program
    async def fickle(node):
        dropped, kept = (asyncio.create_task(score_nodes(scorer, [node] * count)) for count in (2, 1))
        await asyncio.sleep(0)
        dropped.cancel()
        return node.output(*await kept)

    assert (run(fickle()), calls) == ([1, 2, 3], [PROMPTS])


def test_an_exception_names_the_request_whose_node_caused_it():
    with pytest.raises(ZeroDivisionError) as caught:
        run(scored(lambda candidates: [1 / (len(one.prompt) - 2) for one in candidates]))
    assert [note[-16:] for note in caught.value.__notes__] == ["the request '1'."]


def test_a_scorer_that_fails_only_on_a_shared_call_is_not_excused():
    with pytest.raises(ValueError, match="a list of 3 numbers"):
        run(scored(lambda candidates: [0.0]))


def test_a_lone_node_is_refused():
    @program
    async def careless(node):
        await score_nodes(len, node)

    with pytest.raises(TypeError, match=r"pass \[node\]"):
        run(careless())
