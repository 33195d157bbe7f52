"""What a strategy returns from a step, and the checks on it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from decodelab.engine.base import checks
from decodelab.engine.protocol.rows import Rows, context_of
from decodelab.kernels.row_table import Lineage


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
        each = [
            checked(context_of(one).spec.strategy, branches, one) for branches, one in zip(each, singles, strict=True)
        ]
        for place, (branches, one) in enumerate(zip(each, singles, strict=True)):
            context_of(rows).given[place] = _given_tokens(branches, one)
        return _stack(each, rows)


def checked(strategy: object, branches: Branches, rows: Rows) -> Branches:
    """Refuse wrong types and shapes. Wrong values are found on the device, when the rows fork."""
    name = type(strategy).__name__
    if not isinstance(branches, Branches):
        raise TypeError(f"{name} must return Branches from its step, not {type(branches).__name__}")
    lead = tuple(rows.score.shape[:-1])
    count = branches.parent.shape[-1] if isinstance(branches.parent, Tensor) and branches.parent.ndim else 1

    def tensor(label: str, value: object, shape: tuple[int, ...], dtype: torch.dtype | None) -> Tensor:
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} gave a {type(value).__name__} as Branches.{label}; it must be a tensor")
        if value.shape != shape:
            raise ValueError(f"{name} gave Branches.{label} the shape {list(value.shape)}, not {list(shape)}")
        if dtype is not None and value.numel() and not torch.can_cast(value.dtype, dtype):
            raise TypeError(f"{name} gave Branches.{label} as {value.dtype}; it must be {dtype}")
        return value.to(rows.score.device, dtype)

    def state(label: str, new: Mapping[str, Tensor], old: Mapping[str, Tensor], front: tuple[int, ...]) -> dict:
        checks.known(f"{name}.{label}() entry", new, old)
        return {
            k: tensor(f"{label}[{k!r}]", v, front + old[k].shape[len(front) :], old[k].dtype) for k, v in new.items()
        }

    then: Any = branches.then
    if not isinstance(then, list | tuple) or not all(isinstance(ids, list | tuple | Tensor) for ids in then):
        raise TypeError(f"{name} must give Branches.then as a list of lists of token ids, not {then!r:.80}")
    if then and (lead or len(then) != count):
        raise ValueError(f"{name} must give Branches.then in a single request's step, with a list for each branch")
    shape = (*lead, count)
    return Branches(
        tensor("parent", branches.parent, shape, torch.int64),
        tensor("token", branches.token, shape, torch.int64),
        tensor("score", branches.score, shape, torch.float32),
        tensor("finished", branches.finished, shape, torch.bool),
        parked=None if branches.parked is None else tensor("parked", branches.parked, shape, torch.bool),
        row_state=state("row_state", branches.row_state, rows.row_state, shape),
        request_state=state("request_state", branches.request_state, rows.request_state, lead),
        extras={
            k: tensor(f"extras[{k!r}]", v, shape + getattr(v, "shape", ())[len(shape) :][:1], None)
            for k, v in branches.extras.items()
        },
        notes={k: tensor(f"notes[{k!r}]", v, shape, None) for k, v in branches.notes.items()},
        then=branches.then,
    )


def _given_tokens(branches: Branches, rows: Rows) -> dict[int, list[int]]:
    """The given tokens of the branches that go on."""
    name = type(context_of(rows).spec.strategy).__name__
    given = {place: tokens for place, tokens in enumerate(branches.then) if len(tokens)}
    if not given:
        return {}
    goes_on = (~branches.finished & ~branches.score.isneginf()).tolist()
    given = {place: tokens for place, tokens in given.items() if goes_on[place]}
    if context_of(rows).bounds.lockstep or (branches.parked is not None and branches.parked[list(given)].any()):
        raise ValueError(f"{name} gave Branches.then to a parked branch, or under Bounds.lockstep")
    label = f"each id in {name}'s Branches.then"
    return {
        place: [checks.integer(label, token, 0, rows.vocab - 1) for token in _plain(tokens)]
        for place, tokens in given.items()
    }


def _plain(tokens: Sequence[Any]) -> list[Any]:
    return [token.tolist() if isinstance(token, Tensor) else token for token in tokens]


def _stack(each: Sequence[Branches], rows: Rows) -> Branches:
    """The branches of single requests as one batch, padded with dropped ones."""

    def padded(tensors: list[Tensor], fill: float = 0) -> Tensor:
        return pad_sequence(tensors, batch_first=True, padding_value=fill)

    def attached(given: list[Mapping[str, Tensor]]) -> dict[str, Tensor]:
        """An extra may be given only in the steps that finish something, so a request without it gets zeros."""
        examples = {name: value for one in given for name, value in one.items()}
        pairs = list(zip(given, each, strict=True))
        return {
            name: padded([own.get(name, like.new_zeros(len(one.parent), *like.shape[1:])) for own, one in pairs])
            for name, like in examples.items()
        }

    # A single request numbers its branches from its own width, and the batch from the padded one.
    held = (rows.live | rows.parked).sum(-1, keepdim=True)
    parent = padded([one.parent for one in each])
    parent = torch.where(parent < held, parent, parent - held + rows.width)

    inherited = (
        Lineage(parent, rows.width, context_of(rows).bounds.chain).inherit_all(rows.row_state) if rows.row_state else {}
    )
    return Branches(
        parent,
        padded([one.token for one in each]),
        padded([one.score for one in each], -math.inf),
        padded([one.finished for one in each]),
        parked=padded([torch.zeros_like(one.finished) if one.parked is None else one.parked for one in each]),
        row_state={
            name: padded([one.row_state.get(name, before[i, : len(one.parent)]) for i, one in enumerate(each)])
            for name, before in inherited.items()
        },
        request_state={
            name: torch.stack([one.request_state.get(name, before[i]) for i, one in enumerate(each)])
            for name, before in rows.request_state.items()
        },
        extras=attached([one.extras for one in each]),
        notes=attached([one.notes for one in each]),
    )
