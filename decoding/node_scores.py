"""Calling a scorer from a program, so that one call serves all the programs that ask at the same time."""

import asyncio
import inspect
import weakref
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from decodelab.decoding import scorers
from decodelab.decoding.arguments import check_callable
from decodelab.decoding.node import Node
from decodelab.decoding.scorers import Candidate, Scorer
from decodelab.engine.results.compute import current_meter
from decodelab.engine.results.deferred import deferred

_Reply = list[float] | BaseException  # an error travels as a result, since a future refuses some as its exception


class _Question(NamedTuple):
    candidates: list[Candidate]
    reply: asyncio.Future[_Reply]


_asked = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, dict[Hashable, list[_Question]]]()  # by scorer


async def score_nodes(scorer: Scorer, nodes: Iterable[Node]) -> list[float]:
    """What `scorer` gives each of `nodes`, which it gets as `Candidate`s."""
    check_callable("scorer", scorer)
    if isinstance(nodes, Node):
        raise TypeError("a scorer takes a list of nodes; for one node, pass [node]")
    loop, candidates = asyncio.get_running_loop(), list(map(_candidate, nodes))
    waiting = _asked.setdefault(loop, {})
    key = scorer if inspect.ismethod(scorer) else id(scorer)  # a method is a new object each time that it is named
    if key not in waiting:
        loop.call_soon(lambda: _answer(scorer, waiting.pop(key)))
    waiting.setdefault(key, []).append(question := _Question(candidates, loop.create_future()))
    if isinstance(reply := await question.reply, BaseException):
        raise reply
    return reply


def _answer(scorer: Scorer, asked: Sequence[_Question]) -> None:
    """If the shared call fails, each question is asked alone, so that only the programs at fault get an error."""
    questions = [one for one in asked if not one.reply.cancelled()]
    replies = _replies(scorer, questions)
    if len(questions) > 1 and isinstance(replies[0], BaseException):
        alone = [reply for one in questions for reply in _replies(scorer, [one])]
        if any(isinstance(reply, BaseException) for reply in alone):  # or else the fault lies in sharing a call
            replies = alone
    for question, reply in zip(questions, replies, strict=True):
        question.reply.set_result(reply)


def _replies(scorer: Scorer, questions: Sequence[_Question]) -> list[_Reply]:
    try:
        return [own.tolist() for own in scorers.score_together("scorer", scorer, [one.candidates for one in questions])]
    except (KeyboardInterrupt, SystemExit):  # these end the event loop, which would only log any other
        raise
    except BaseException as error:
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
