"""The protocol between the engine and a decoding strategy. docs/strategies.md is its manual."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from decodelab.engine import checks
from decodelab.engine.request import Prompt, Request
from decodelab.engine.rows import Rows
from decodelab.engine.table import Lineage

if TYPE_CHECKING:
    from decodelab.engine.result import Output

KEEP = -1
"""As a branch's token: carry the parent row over as it is."""


@dataclass(frozen=True, kw_only=True)
class Bounds:
    """The most that one request can need. It is admitted on these, and fails if its strategy passes them."""

    rows: int
    """Rows scored in one step."""
    outputs: int = 1
    """How many finished branches the result holds: those with the best scores."""
    parked: int = 0
    """Rows held without being scored."""
    chain: int = 1
    """Tokens that one step may add to a path, by hanging branches on each other."""
    nodes: int | None = None
    """Distinct scored tokens on the paths of all rows at once. The default, rows that share nothing, always holds."""
    shrinks: bool = False
    """Whether each finished branch gives up a row for good, which frees its share of the batch and the pool."""
    lanes: bool = False
    """Whether branch i of every step adds a token to output i for good. Such outputs stream, and keep their order.

    With a `chain`, that holds for the first `outputs` branches, which settle their ancestors too; the rest are guesses.
    """
    lockstep: bool = False
    """Whether its rows all have one length and stand in HF's order, so that HF's processors can get HF's shapes."""
    reads_prompt: bool = False
    """Whether it uses `rows.prompt`."""
    reads_hidden: bool = False
    """Whether it uses `rows.hidden`."""

    def __post_init__(self) -> None:
        for name, least in ("rows", 1), ("outputs", 1), ("parked", 0), ("chain", 1):
            object.__setattr__(self, name, checks.integer(f"Bounds.{name}", getattr(self, name), least))
        if self.nodes is not None:
            object.__setattr__(self, "nodes", checks.integer("Bounds.nodes", self.nodes, 0))
        for name in ("shrinks", "lanes", "lockstep", "reads_prompt", "reads_hidden"):
            checks.boolean(f"Bounds.{name}", getattr(self, name))
        if (self.lanes and self.parked) or (self.lockstep and (self.parked or self.chain > 1)):
            raise ValueError("Bounds.lanes and Bounds.lockstep rule out parked rows, and lockstep rules out chains")

    @property
    def as_in_hf(self) -> bool:
        return (self.lanes or self.lockstep) and self.chain == 1

    @property
    def _guesses(self) -> bool:
        return self.lanes and self.chain > 1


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
        each = [checked(one._job.strategy, branches, one) for branches, one in zip(each, singles, strict=True)]
        for branches, one in zip(each, singles, strict=True):
            one._job.owed = _owed(branches, one)
        return _stack(each, rows)


@dataclass(frozen=True)
class Companion:
    """A model whose cache follows a request's tree, from a prompt of its own if it has one."""

    model: Any = None
    """A model or its name. None is the engine's own."""
    prompt: Callable[[Request, list[int]], Prompt] | None = None
    """From the request and its prompt's tokens to the companion's prompt."""


class Strategy:
    """A decoding algorithm: it owns its width, its finishing and its ranking, and never sees the cache.

    Write a frozen dataclass with `bounds`, and either `step` or `step_batch`.
    """

    @property
    def capturable(self) -> bool:
        """True promises that `step_batch` has fixed shapes, asks the host nothing and has no side effects."""
        return False

    def __init_subclass__(cls) -> None:
        if "step" in vars(cls) and "step_batch" not in vars(cls) and cls.step_batch is not Strategy.step_batch:
            raise TypeError(f"{cls.__name__}.step would never run, since it inherits a step_batch; override that")

    def bounds(self, max_new_tokens: int) -> Bounds:
        raise NotImplementedError(f"{type(self).__name__} must define bounds(max_new_tokens)")

    def split_seed(self) -> tuple[Self, int | None]:
        """For a strategy that can pin `rows.seed`: itself without the seed, and the seed.

        Requests whose strategies differ only in their seeds then take their steps together.
        """
        return self, None

    def companions(self) -> Mapping[str, Any]:
        """For `rows.companion` and `rows.extend`: each a model, its name or a `Companion`, with the same tokenizer."""
        return {}

    def prepare_request(self, request: Request, tokenizer: Any) -> Any:
        """What `rows.memory` will be for this request. A ValueError fails the request, with that message."""
        return None

    def select_outputs(self, outputs: list["Output"], request: Request) -> list["Output"]:
        """The last word on a request's outputs: which it returns, in what order, and with what scores and extras."""
        return outputs

    def row_state(self) -> Mapping[str, Tensor]:
        """The first row's state, which follows forks. Its shapes and dtypes hold for every row."""
        return {}

    def request_state(self) -> Mapping[str, Tensor | Callable[[int], Tensor]]:
        """A request's state at its start: tensors, or functions of the vocabulary's size that make them.

        Its shapes and dtypes hold for every step.
        """
        return {}

    def step(self, rows: Rows) -> Branches:
        """One step of one request."""
        raise NotImplementedError(f"{type(self).__name__} must define step(rows) or step_batch(rows)")

    def step_batch(self, rows: Rows) -> Branches:
        """One step of all the running requests that have this strategy."""
        return Branches.stack([self.step(one) for one in rows.unbind()], rows)


def identity(strategy: Strategy) -> Hashable | None:
    """Equal for strategies that are interchangeable; None if that cannot be told.

    Equality alone will not do: a plain subclass of a dataclass inherits one that overlooks its own attributes.
    """
    key = strategy, *getattr(strategy, "__dict__", {}).items()
    try:
        hash(key)
    except TypeError:
        return None
    return key


def selects(strategy: Strategy) -> bool:
    return type(strategy).select_outputs is not Strategy.select_outputs


def checked(strategy: Strategy, branches: Branches, rows: Rows) -> Branches:
    """Refuse wrong types and shapes. Wrong values are found on the device, in forks.py."""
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


def _owed(branches: Branches, rows: Rows) -> dict[int, list[int]]:
    """The given tokens of the branches that go on."""
    name = type(rows._job.strategy).__name__
    owed = {place: tokens for place, tokens in enumerate(branches.then) if len(tokens)}
    if not owed:
        return {}
    goes_on = (~branches.finished & ~branches.score.isneginf()).tolist()
    owed = {place: tokens for place, tokens in owed.items() if goes_on[place]}
    if rows._bounds.lockstep or (branches.parked is not None and branches.parked[list(owed)].any()):
        raise ValueError(f"{name} gave Branches.then to a parked branch, or under Bounds.lockstep")
    label = f"each id in {name}'s Branches.then"
    return {
        place: [checks.integer(label, token, 0, rows.vocab - 1) for token in _plain(tokens)]
        for place, tokens in owed.items()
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

    inherited = Lineage(parent, rows.width, rows._bounds.chain).inherit_all(rows.row_state) if rows.row_state else {}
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
