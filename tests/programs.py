"""Programs written as a user would."""

import asyncio

import decodelab
from decodelab import Greedy, Sampling


@decodelab.program
async def in_spans(node, strategy=None, until=None, longest=3):
    """One output of `strategy`, in spans of random lengths, and now and then a step back."""
    while not node.finished:
        size = node.random.randint(1, longest)
        if not (found := await node.generate(strategy or Greedy(), max_new_tokens=size, until=until)):
            return []
        (longer,) = found
        node = longer[:-1] if len(longer) > len(node) + 1 and node.random.random() < 0.3 else longer
    return node


@decodelab.program
async def best_steps(node, width=4):
    while not node.finished:
        steps = await node.generate(Sampling(n=width), until="\n", max_new_tokens=4)
        node = max(steps, key=lambda step: step.logprob / len(step))
    return node


@decodelab.program
async def wandering(root, rounds=4):
    """Goes on from any earlier place, in every way that there is, and returns all that it has made."""
    nodes = [root]

    async def go_on(node, way):
        if way == 0:
            return [await node.extend([node.random.randrange(1, 19) for _ in range(node.random.choice([1, 2, 7]))])]
        if way == 1:
            return [await node.extend([(await node.next_logprobs(top=2))[1][0]])]
        return await node.generate(Sampling(n=2) if way == 2 else decodelab.BeamHF(2), max_new_tokens=5)

    for _ in range(rounds):
        starts = [root.random.choice(nodes[-4:]) for _ in range(3)]
        starts = [node[: root.random.randint(len(node) // 2, len(node) + 2)] for node in starts]
        for found in await asyncio.gather(*(go_on(node, root.random.randrange(4)) for node in starts)):
            nodes += found
    return nodes[1:]


def inspected(function, engine, prompt=(3, 4, 5), **options):
    """What the coroutine `function` returns, when it gets the root of a request."""
    returned = []

    @decodelab.program
    async def inspecting(node):
        returned.append(await function(node))
        return node

    (result,) = engine.generate([prompt], inspecting(), **{"seed": 0} | options)
    assert result.error is None
    return returned[0]


def assert_idle(engine):
    cache = engine._core.runner.cache
    cache.release_dropped()
    cache.check()
    assert not cache.holders
    assert not any(loop.calls or loop.scheduler.rosters for loop in engine._core.loops)
