"""Running one sample of a strategy that declares its samples independent, and does not say how to step one alone."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from decodelab.engine.inputs.bounds import Bounds
from decodelab.engine.protocol.branches import Branches, checked
from decodelab.engine.protocol.rows import Rows, context_of, with_context
from decodelab.engine.protocol.strategy import Strategy, identity
from decodelab.kernels.row_table import take


def one_sample_of(strategy: Strategy, bounds: Bounds) -> Strategy:
    """What steps each sample of `strategy`, whose `bounds` are independent."""
    if (own := strategy.one_sample()) is not None:
        return own
    if bounds.rows != bounds.outputs or bounds.chain > 1 or strategy.request_state():
        raise ValueError(
            f"{type(strategy).__name__} has independent samples and no one_sample(), so it needs exactly one row for "
            "each output, no chain, and row_state in place of request_state"
        )
    return OneLane(strategy, bounds.outputs, identity(strategy))


@dataclass(frozen=True)
class OneLane(Strategy):
    """Shows `whole` a request in which only one of its `count` lanes is running, and keeps that lane's branch."""

    whole: Strategy
    count: int
    whole_identity: object  # tells apart what the equality of `whole` overlooks

    @property
    def capturable(self) -> bool:
        return self.whole.capturable

    def bounds(self, max_new_tokens: int) -> Bounds:
        return replace(self.whole.bounds(max_new_tokens), rows=1, outputs=1, nodes=None)

    def companions(self) -> Mapping[str, Any]:
        return self.whole.companions()

    def row_state(self) -> Mapping[str, Tensor]:
        return self.whole.row_state()

    def step_batch(self, rows: Rows) -> Branches:
        context = context_of(rows)
        lane = context.sample[:, None]
        table = context.table._replace(branch=context.table.branch.where(context.table.branch < 0, lane))
        counts = context.counts and context.counts._replace(seed=np.array([one.seed for one in context.specs]))
        shown = replace(context, table=table, counts=counts, lanes=self.count, first_lane=lane)
        whole = replace(with_context(rows, shown), seed=rows.seed - context.sample)
        branches = checked(self.whole, self.whole.step_batch(whole), whole)
        if (count := branches.parent.shape[1]) != self.count:
            raise ValueError(
                f"{type(self.whole).__name__} has {self.count} independent samples, so each of its steps must return "
                f"{self.count} branches, not {count}; rows.lanes() gives their parents"
            )
        lanes = context.sample.tolist() if context.given else []
        for place, tokens in context.given.items():
            own = tokens.get(lanes[place])
            context.given[place] = {0: own} if own else {}

        def picked(named: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {name: take(values, lane) for name, values in named.items()}

        return Branches(
            *(take(values, lane) for values in (branches.parent, branches.token, branches.score, branches.finished)),
            embedding=None if branches.embedding is None else take(branches.embedding, lane),
            embedded=None if branches.embedded is None else take(branches.embedded, lane),
            row_state=picked(branches.row_state),
            extras=picked(branches.extras),
            notes=picked(branches.notes),
        )
