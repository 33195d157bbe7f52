"""Calling a scorer from a program, so that one call serves all the programs that ask at the same time."""

import asyncio
import weakref
from collections.abc import Sequence
from functools import partial
from operator import attrgetter

from decodelab.decoding import scorers
from decodelab.decoding.node import Node
from decodelab.decoding.scorers import Candidate, Scorer
from decodelab.engine.results.compute import current_meter
from decodelab.engine.results.deferred import deferred

_Question = tuple[list[Candidate], asyncio.Future[list[float]]]

_asked = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, dict[int, list[_Question]]]()  # by the scorer's id


async def score_nodes(scorer: Scorer, nodes: Sequence[Node]) -> list[float]:
    """What `scorer` gives each of `nodes`, which it gets as `Candidate`s."""
    scorers.check_callable("scorer", scorer)
    loop, candidates = asyncio.get_running_loop(), list(map(_candidate, nodes))
    waiting = _asked.setdefault(loop, {})
    if id(scorer) not in waiting:
        loop.call_soon(_answer, scorer, waiting)
    waiting.setdefault(id(scorer), []).append((candidates, answer := loop.create_future()))
    return await answer


def _answer(scorer: Scorer, waiting: dict[int, list[_Question]]) -> None:
    questions = [(candidates, answer) for candidates, answer in waiting.pop(id(scorer)) if not answer.cancelled()]
    try:
        scores = scorers.score_together("scorer", scorer, [candidates for candidates, _ in questions])
    except Exception as error:
        for _, answer in questions:
            answer.set_exception(error)
    else:
        for (_, answer), own in zip(questions, scores, strict=True):
            answer.set_result(own.tolist())


def _candidate(node: Node) -> Candidate:
    if not isinstance(node, Node):
        raise TypeError(f"nodes must be a list of a program's nodes, and holds {node!r:.60}")
    return Candidate(
        text=deferred(partial(attrgetter("text"), node)),
        token_ids=node.token_ids,
        logprob=node.logprob,
        finished=node.finished,
        prompt=node.request.prompt,
        record=node.request.record,
        meter=current_meter(),
    )
