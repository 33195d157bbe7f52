"""A strategy that is built around another."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from torch import Tensor

from decodelab.decoding.splitting import Splittable, split_seed_of
from decodelab.engine.inputs.bounds import Bounds
from decodelab.engine.inputs.request import Request
from decodelab.engine.protocol.branches import Branches
from decodelab.engine.protocol.rows import Rows
from decodelab.engine.protocol.strategy import Strategy, identity


@dataclass(frozen=True)
class Wrapper(Splittable):
    """It steps as `base` does, except in what a subclass overrides."""

    base: Strategy = field(kw_only=True)

    splittable = True

    @property
    def capturable(self) -> bool:
        """A graph is found again by its strategy's hash, which a user's function or list may not have."""
        return self.base.capturable and identity(self) is not None

    def split_seed(self) -> tuple[Self, int | None]:
        return split_seed_of(self, "base")

    def split_settings(self) -> tuple[Self, Mapping[str, float]]:
        return self._split_settings_of("base")

    def one_sample(self) -> Self | None:
        base = self.base.one_sample() if self.splittable else None
        return None if base is None else self._with(base=base)

    def bounds(self, max_new_tokens: int) -> Bounds:
        bounds = self.base.bounds(max_new_tokens)
        return bounds if self.splittable else replace(bounds, independent=False)

    def companions(self) -> Mapping[str, Any]:
        return self.base.companions()

    def row_state(self) -> Mapping[str, Tensor]:
        return self.base.row_state()

    def request_state(self) -> Mapping[str, Tensor | Callable[[int], Tensor]]:
        return self.base.request_state()

    def prepare_request(self, request: Request, tokenizer: Any) -> Any:
        return self.base.prepare_request(request, tokenizer)

    def step_batch(self, rows: Rows) -> Branches:
        return self.base.step_batch(rows)
