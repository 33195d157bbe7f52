"""A user's scorer: what it is given, what it must return, and two simple ones."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from decodelab.engine.base import checks
from decodelab.engine.inputs.request import Prompt
from decodelab.engine.protocol.host_request import HostRequest, meter_for
from decodelab.engine.results.compute import Meter, shared_among
from decodelab.engine.results.deferred import deferrable, deferred


@deferrable("text")
@dataclass(frozen=True, kw_only=True)
class Candidate:
    """An output, or the beginning of one."""

    text: str
    """It is decoded when it is first read."""
    token_ids: list[int]
    logprob: float
    """The model's own."""
    finished: bool
    """Whether it has met a stop rule."""
    prompt: Prompt
    record: Mapping[str, Any]
    meter: Meter | None = field(default=None, compare=False, repr=False)
    """Its request's, if the scorer's call may serve others too. Work for it is otherwise charged to the present one."""


Scorer = Callable[[list[Candidate]], Sequence[float] | Tensor]
"""A number for each candidate. More is better, and -inf rules it out."""


def mean_logprob(candidates: list[Candidate]) -> list[float]:
    """The model's log-probability for each token."""
    return [one.logprob / len(one.token_ids) for one in candidates]


def short_words(candidates: list[Candidate], letters: int = 7, penalty: float = 3.0) -> list[float]:
    """Less `penalty` for each word that has more than so many `letters`."""
    long = re.compile(rf"\w{{{checks.integer('letters', letters, 0) + 1},}}")
    return [-checks.finite("penalty", penalty) * len(long.findall(one.text)) for one in candidates]


def candidates_of(owner: HostRequest, branches: Iterable[Sequence[float]]) -> list[Candidate]:
    """Each of one request's `branches` is a parent, a token, a log-probability and whether it finishes."""
    request, text_of, found = owner.request, owner.text_of, []
    meter = meter_for(owner)
    for parent, token, logprob, ends in branches:
        ids, finished = owner.path(int(parent), int(token)), bool(ends)
        text = deferred(partial(text_of, ids.copy(), finished))
        found.append(
            Candidate(
                text=text,
                token_ids=ids,
                logprob=logprob,
                finished=finished,
                prompt=request.prompt,
                record=request.record,
                meter=meter,
            )
        )
    return found


def score_together(name: str, scorer: Scorer, groups: Sequence[list[Candidate]]) -> Sequence[Tensor]:
    """Each group's scores, from at most one call."""
    batch = [one for group in groups for one in group]
    count = len(batch)
    with shared_among([one.meter for one in batch]):
        values = scorer(batch) if batch else []
    return numbers(name, values, count).split([len(group) for group in groups])


def numbers(name: str, values: Any, count: int) -> Tensor:
    """[count], in float64 on the host: what the user's function `name` returned."""
    wanted = f"{name} must return a list of {count} numbers, one for each input"
    try:
        found = torch.as_tensor(values, dtype=torch.float64, device="cpu").detach()
    except (TypeError, ValueError) as error:
        raise TypeError(f"{wanted}, not {values!r:.80}") from error
    if found.shape != (count,):
        raise ValueError(f"{wanted}, not the shape {list(found.shape)}")
    if not (found < math.inf).all():
        raise ValueError(f"{name} returned NaN or +inf; it may return numbers and -inf")
    return found
