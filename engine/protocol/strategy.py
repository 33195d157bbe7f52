"""The protocol between the engine and a decoding strategy. docs/reference/protocol.md is its manual."""

import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from decodelab.engine.inputs.bounds import Bounds
from decodelab.engine.inputs.request import Prompt, Request
from decodelab.engine.protocol.branches import Branches
from decodelab.engine.protocol.rows import Rows, context_of
from decodelab.engine.protocol.search import Main
from decodelab.engine.results.compute import meter_of, metered
from decodelab.engine.results.result import Output

Step = TypeVar("Step", bound=Callable[..., Branches])

_BATCH_STEPS = weakref.WeakSet[Callable[..., Branches]]()  # `functools.wraps` would copy an attribute to other steps


@dataclass(frozen=True)
class Companion:
    """A model whose cache follows a request's tree, from a prompt of its own if it has one."""

    model: Any = None
    """A model or its name. None is the engine's own."""
    prompt: Callable[[Request, list[int]], Prompt] | None = None
    """From the request and its prompt's tokens to the companion's prompt."""


class Settings(dict[str, np.ndarray]):
    """From `prepare_request`: arrays of a request's own numbers, which join `rows.settings`.

    Unlike any other memory, they reach a capturable step. Requests step together only if their shapes are equal.
    """

    def __init__(self, **arrays: ArrayLike) -> None:
        super().__init__({name: np.array(values, np.float64) for name, values in arrays.items()})


class Strategy:
    """A decoding algorithm: it owns its width, its finishing and its ranking, and never sees the cache.

    Write a frozen dataclass with `bounds`, and either `step` or `step_batch`.
    """

    @property
    def capturable(self) -> bool:
        """True promises that `step_batch` has fixed shapes, and asks the host or has side effects only in `on_host`."""
        return False

    def __init_subclass__(cls) -> None:
        if "step" in vars(cls) and "step_batch" not in vars(cls) and cls.step_batch is not Strategy.step_batch:
            raise TypeError(f"{cls.__name__}.step would never run, since it inherits a step_batch; override that")

    _outruns_context = False  # by one last token, which the model scores and never reads

    def bounds(self, max_new_tokens: int) -> Bounds:
        raise NotImplementedError(f"{type(self).__name__} must define bounds(max_new_tokens)")

    def split_seed(self) -> tuple[Self, int | None]:
        """For a strategy that can pin `rows.seed`: itself without the seed, and the seed.

        Requests whose strategies differ only in their seeds then take their steps together.
        """
        return self, None

    def split_settings(self) -> tuple[Self, Mapping[str, float]]:
        """For a strategy that reads its numbers from `rows.settings`: itself without them, and the numbers by name.

        Requests whose strategies differ only in those numbers then take their steps together.
        """
        return self, {}

    def one_sample(self) -> "Strategy | None":
        """Under `Bounds.independent`: a strategy with one output, which is sample i when `rows.seed` is greater by i.

        Without one, each sample's step runs this whole strategy, with only that sample's lane running.
        """
        return None

    def companions(self) -> Mapping[str, Any]:
        """For `rows.companion` and `rows.extend`: each a model, its name or a `Companion`, with the same tokenizer."""
        return {}

    def prepare_request(self, request: Request, tokenizer: Any) -> Any:
        """What `rows.memory` will be for this request. A ValueError fails the request, with that message."""
        return None

    def select_outputs(self, outputs: list[Output], request: Request) -> list[Output]:
        """The last word on a request's outputs: which it returns, in what order, and with what scores and extras."""
        return outputs

    def as_program(self) -> Main | None:
        """The coroutine that makes its outputs, if it is a program or wraps one. It then takes no steps of its own."""
        return None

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
        if _step_takes_batches(self):
            return self.step(rows)
        each = []
        for one, spec in zip(rows.unbind(), context_of(rows).specs, strict=False):
            with metered(meter_of(spec)):
                each.append(self.step(one))
        return Branches.stack(each, rows)


def takes_batches(step: Step) -> Step:
    """Marks a `step` that also works with a leading [requests] axis, so that one call serves a whole batch.

    A subclass that overrides that `step` gets single requests again.
    """
    _BATCH_STEPS.add(step)
    return step


def _step_takes_batches(strategy: Strategy) -> bool:
    return getattr(strategy.step, "__func__", None) in _BATCH_STEPS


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


def batches(strategy: Strategy) -> bool:
    return type(strategy).step_batch is not Strategy.step_batch or _step_takes_batches(strategy)


def selects(strategy: Strategy) -> bool:
    return type(strategy).select_outputs is not Strategy.select_outputs


def sure_outputs(strategy: Strategy, limit: int) -> int:
    """How many outputs a request can be expected to have. A selection or a program promises only its best."""
    return 1 if selects(strategy) or strategy.as_program() else strategy.bounds(limit).outputs
