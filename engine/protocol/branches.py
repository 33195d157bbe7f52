"""What a strategy returns from a step, and the checks on it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from decodelab.engine.base import checks
from decodelab.engine.protocol.rows import Rows, context_of
from decodelab.engine.protocol.step_context import StepContext
from decodelab.engine.state.logits import unbound
from decodelab.kernels.row_table import Lineage

_DTYPES = {
    "parent": torch.int64,
    "token": torch.int64,
    "score": torch.float32,
    "finished": torch.bool,
    "parked": torch.bool,
    "embedded": torch.bool,
}
_OPTIONAL = "parked", "embedded"


@dataclass(frozen=True)
class Branches:
    """What comes next. Tensors are [branches] from `step`, and [requests, branches] from `step_batch`.

    Naming a parent twice forks it; leaving it out prunes it. Branches that neither finish nor park are the next
    step's scored rows, in this order, and a request ends when there are none.
    """

    parent: Tensor
    """A row; or `rows.width + i` for branch i, an earlier one, which gives a tree to score in one pass."""
    token: Tensor
    """The token to append, or KEEP."""
    score: Tensor
    """The next step's `rows.score`, or what an output is ranked by. A branch that scores -inf is dropped."""
    finished: Tensor
    parked: Tensor | None = field(default=None, kw_only=True)
    """Rows to hold without scoring them. A later KEEP branch that is not parked takes one up."""
    embedding: Tensor | None = field(default=None, kw_only=True)
    """A vector for each branch, which the model gets in place of its token's embedding. A KEEP branch needs none."""
    embedded: Tensor | None = field(default=None, kw_only=True)
    """Which branches use their `embedding`, by default all. The others are ordinary tokens."""
    row_state: Mapping[str, Tensor] = field(default_factory=dict, kw_only=True)
    """New values, one for each branch. What is left out is inherited from the parent."""
    request_state: Mapping[str, Tensor] = field(default_factory=dict, kw_only=True)
    """New values. What is left out stays."""
    extras: Mapping[str, Tensor] = field(default_factory=dict, kw_only=True)
    """A number or a vector for each branch; a finished one shows it in `Output.extras`."""
    notes: Mapping[str, Tensor] = field(default_factory=dict, kw_only=True)
    """A number for each branch, for `Trace.notes`."""
    then: Sequence[Sequence[int]] = field(default=(), kw_only=True)
    """In a single request's step: for each branch, more tokens to append before the strategy's next step."""

    @staticmethod
    def stack(each: Sequence["Branches"], rows: Rows) -> "Branches":
        """For `step_batch`: the branches of each of `rows.unbind()`, as one batch."""
        singles = rows.unbind()
        if len(each) != len(singles):
            raise ValueError(f"Branches.stack needs the branches of {len(singles)} requests, and got {len(each)}")
        name = type(context_of(rows).specs[0].strategy).__name__
        for branches, one in zip(each, singles, strict=True):
            _check(name, branches, one)
        stacked = _stack(each, rows)
        context_of(rows).given.clear()
        context_of(rows).given.update(_given_tokens(name, each, stacked, rows))
        return stacked


def checked(strategy: object, branches: Branches, rows: Rows) -> Branches:
    """A batch's branches on the device, in the engine's dtypes."""
    _check(type(strategy).__name__, branches, rows)
    sent = context_of(rows).sent
    return Branches(
        *(sent(getattr(branches, name), _DTYPES[name]) for name in ("parent", "token", "score", "finished")),
        parked=None if branches.parked is None else sent(branches.parked, torch.bool),
        embedding=None if branches.embedding is None else sent(branches.embedding),
        embedded=None if branches.embedded is None else sent(branches.embedded, torch.bool),
        row_state={name: sent(values, rows.row_state[name].dtype) for name, values in branches.row_state.items()},
        request_state={
            name: sent(values, rows.request_state[name].dtype) for name, values in branches.request_state.items()
        },
        extras={name: sent(values) for name, values in branches.extras.items()},
        notes={name: sent(values) for name, values in branches.notes.items()},
    )


def _check(name: str, branches: Branches, rows: Rows) -> None:
    """Refuse wrong types and shapes. Wrong values are found on the device, when the rows fork."""
    if not isinstance(branches, Branches):
        raise TypeError(f"{name} must return Branches from its step, not {type(branches).__name__}")
    lead = tuple(rows.finished.shape)
    count = branches.parent.shape[-1] if isinstance(branches.parent, Tensor) and branches.parent.ndim else 1
    shape = (*lead, count)

    then: Any = branches.then
    if not isinstance(then, list | tuple) or not all(isinstance(ids, list | tuple | Tensor) for ids in then):
        raise TypeError(f"{name} must give Branches.then as a list of lists of token ids, not {then!r:.80}")
    if then and (lead or len(then) != count):
        raise ValueError(f"{name} must give Branches.then in a single request's step, with a list for each branch")

    for label, dtype in _DTYPES.items():
        if label not in _OPTIONAL or getattr(branches, label) is not None:
            _check_tensor(name, label, getattr(branches, label), shape, dtype)
    if branches.embedding is not None:
        _check_embedding(name, branches.embedding, shape, context_of(rows))
    elif branches.embedded is not None:
        raise ValueError(f"{name} gave Branches.embedded without Branches.embedding")
    for label, front in ("row_state", shape), ("request_state", lead):
        if new := getattr(branches, label):
            checks.known(f"{name}.{label}() entry", new, old := getattr(rows, label))
            for key, values in new.items():
                _check_tensor(name, f"{label}[{key!r}]", values, front + old[key].shape[len(front) :], old[key].dtype)
    for key, values in branches.extras.items():
        _check_tensor(name, f"extras[{key!r}]", values, shape + getattr(values, "shape", ())[len(shape) :][:1])
    for key, values in branches.notes.items():
        _check_tensor(name, f"notes[{key!r}]", values, shape)


def _check_embedding(name: str, embedding: Tensor, shape: tuple[int, ...], context: StepContext) -> None:
    if context.ahead.companions:
        raise ValueError(
            f"{name} gave Branches.embedding, which its companions ({', '.join(context.ahead.companions)}) cannot "
            "follow: they would read the tokens instead"
        )
    _check_tensor(name, "embedding", embedding, (*shape, context.embeddings.size))
    if not embedding.is_floating_point():
        raise TypeError(f"{name} gave Branches.embedding as {embedding.dtype}; it must be floating-point")


def _check_tensor(
    name: str, label: str, value: object, shape: tuple[int, ...], dtype: torch.dtype | None = None
) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} gave a {type(value).__name__} as Branches.{label}; it must be a tensor")
    if value.shape != shape:
        raise ValueError(f"{name} gave Branches.{label} the shape {list(value.shape)}, not {list(shape)}")
    if dtype is not None and value.dtype != dtype and value.numel() and not torch.can_cast(value.dtype, dtype):
        raise TypeError(f"{name} gave Branches.{label} as {value.dtype}; it must be {dtype}")


def _given_tokens(
    name: str, each: Sequence[Branches], stacked: Branches, rows: Rows
) -> dict[int, dict[int, list[int]]]:
    """The given tokens of the branches that go on, by request and branch. Only if there are any does it wait."""
    if not any(len(tokens) for one in each for tokens in one.then):
        return {}
    assert stacked.parked is not None
    goes_on, parked = torch.stack([~stacked.finished & ~stacked.score.isneginf(), stacked.parked]).tolist()
    label, given = f"each id in {name}'s Branches.then", dict[int, dict[int, list[int]]]()
    for place, one in enumerate(each):
        for branch, tokens in enumerate(one.then):
            if len(tokens) and (context_of(rows).bounds.lockstep or (goes_on[place][branch] and parked[place][branch])):
                raise ValueError(f"{name} gave Branches.then to a parked branch, or under Bounds.lockstep")
            if len(tokens) and goes_on[place][branch]:
                given.setdefault(place, {})[branch] = _token_ids(label, tokens, rows.vocab)
    return given


def _token_ids(label: str, tokens: Sequence[Any] | Tensor, vocab: int) -> list[int]:
    """Plain integers are checked at once, since there may be thousands."""
    ids = tokens.tolist() if isinstance(tokens, Tensor) else list(tokens)
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocab:
        return ids
    return [checks.integer(label, one.tolist() if isinstance(one, Tensor) else one, 0, vocab - 1) for one in ids]


class _Padding:
    """Joins the tensors of single requests, which have so many branches each, in a fixed number of operations."""

    def __init__(self, context: StepContext, counts: list[int]) -> None:
        self._context, self._shape, self._places = context, (len(counts), max(counts)), None
        if min(counts) < max(counts):
            real = np.arange(max(counts)) < np.array(counts)[:, None]
            self._places = context.sent(torch.from_numpy(np.flatnonzero(real)))

    def __call__(self, each: list[Tensor], dtype: torch.dtype, fill: float = 0) -> Tensor:
        """[requests, most branches, ...] from `each` [branches, ...]."""
        joined = self._context.sent(torch.cat(self._alike(each, dtype)), dtype)
        if self._places is not None:
            padded = joined.new_full((math.prod(self._shape), *joined.shape[1:]), fill)
            joined = padded.index_copy_(0, self._places, joined)
        return joined.view(*self._shape, *joined.shape[1:])

    def by_request(self, each: list[Tensor], dtype: torch.dtype) -> Tensor:
        """[requests, ...] from `each` [...]."""
        return self._context.sent(torch.stack(self._alike(each, dtype)), dtype)

    def _alike(self, each: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
        if len({(values.device, values.dtype) for values in each}) == 1:
            return each
        return [self._context.sent(values, dtype) for values in each]


def _stack(each: Sequence[Branches], rows: Rows) -> Branches:
    """The branches of single requests as one batch, padded with dropped ones."""
    context, counts = context_of(rows), [one.parent.shape[0] for one in each]
    assert context.counts is not None
    padded = _Padding(context, counts)

    def filled(given: Sequence[Tensor | None], default: Tensor) -> Tensor:
        """`default` [requests, branches, ...] serves the requests that gave None."""
        if all(values is None for values in given):
            return default
        parts = zip(given, unbound(default, counts), strict=True)
        return padded([instead if values is None else values for values, instead in parts], default.dtype)

    def attached(given: list[Mapping[str, Tensor]]) -> dict[str, Tensor]:
        """An extra may be given only in the steps that finish something, so a request without it gets zeros."""
        examples = {name: values for one in given for name, values in one.items()}
        zeros = {
            name: parent.new_zeros(parent.shape + one.shape[1:], dtype=one.dtype) for name, one in examples.items()
        }
        return {name: filled([one.get(name) for one in given], zeros[name]) for name in examples}

    def request_state(name: str, before: Tensor) -> Tensor:
        if not any(name in one.request_state for one in each):
            return before
        parts = zip(each, before.unbind(), strict=True)
        return padded.by_request([one.request_state.get(name, old) for one, old in parts], before.dtype)

    parent = padded([one.parent for one in each], torch.int64)
    if (held := context.counts.held).min() < rows.width:  # a single request numbers its branches from its own width
        width = context.sent(torch.from_numpy(held[:, None]))
        parent = torch.where(parent < width, parent, parent - width + rows.width)
    finished = padded([one.finished for one in each], torch.bool)
    inherited = Lineage(parent, rows.width, context.bounds.chain).inherit_all(rows.row_state) if rows.row_state else {}
    embedding = embedded = None
    if any(one.embedding is not None for one in each):
        given = np.array([one.embedding is not None for one in each])
        nothing = finished.new_zeros((*parent.shape, context.embeddings.size), dtype=torch.float32)
        embedding = filled([one.embedding for one in each], nothing)
        embedded = filled([one.embedded for one in each], torch.ones_like(finished))
        if not given.all():
            embedded = embedded & context.sent(torch.from_numpy(given[:, None]))
    return Branches(
        parent,
        padded([one.token for one in each], torch.int64),
        padded([one.score for one in each], torch.float32, -math.inf),
        finished,
        parked=filled([one.parked for one in each], torch.zeros_like(finished)),
        embedding=embedding,
        embedded=embedded,
        row_state={name: filled([one.row_state.get(name) for one in each], old) for name, old in inherited.items()},
        request_state={name: request_state(name, before) for name, before in rows.request_state.items()},
        extras=attached([one.extras for one in each]),
        notes=attached([one.notes for one in each]),
    )
