"""Calling a scorer from a program, so that one call serves all the programs that ask at the same time."""

import asyncio
import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from decodelab.decoding import scorers
from decodelab.decoding.node import Node
from decodelab.decoding.scorers import Candidate, Scorer
from decodelab.engine.results.compute import current_meter
from decodelab.engine.results.deferred import deferred


class _Question(NamedTuple):
    candidates: list[Candidate]
    answer: asyncio.Future[list[float]]


_asked = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, dict[int, list[_Question]]]()  # by the scorer's id


async def score_nodes(scorer: Scorer, nodes: Iterable[Node]) -> list[float]:
    """What `scorer` gives each of `nodes`, which it gets as `Candidate`s."""
    scorers.check_callable("scorer", scorer)
    if isinstance(nodes, Node):
        raise TypeError("a scorer takes a list of nodes; for one node, pass [node]")
    loop, candidates = asyncio.get_running_loop(), list(map(_candidate, nodes))
    waiting = _asked.setdefault(loop, {})
    if id(scorer) not in waiting:
        loop.call_soon(_answer, scorer, waiting)
    waiting.setdefault(id(scorer), []).append(question := _Question(candidates, loop.create_future()))
    return await question.answer


def _answer(scorer: Scorer, waiting: dict[int, list[_Question]]) -> None:
    """If the shared call fails, each question is asked alone, so that only the programs at fault get an error."""
    questions = [one for one in waiting.pop(id(scorer)) if not one.answer.cancelled()]
    replies = _replies(scorer, questions)
    if len(questions) > 1 and isinstance(replies[0], Exception):
        alone = [reply for one in questions for reply in _replies(scorer, [one])]
        if any(isinstance(reply, Exception) for reply in alone):  # or else the fault lies in sharing a call
            replies = alone
    for question, reply in zip(questions, replies, strict=True):
        if isinstance(reply, Exception):
            question.answer.set_exception(reply)
        else:
            question.answer.set_result(reply)


def _replies(scorer: Scorer, questions: Sequence[_Question]) -> list[list[float] | Exception]:
    try:
        return [own.tolist() for own in scorers.score_together("scorer", scorer, [one.candidates for one in questions])]
    except Exception as error:
        return [error] * len(questions)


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
