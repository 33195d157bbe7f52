"""Reward-balanced search (Wu et al., 2024)."""

import asyncio
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from decodelab.decoding.node import Node
from decodelab.decoding.verifier_search import VerifierSearch
from decodelab.decoding.votes import Extract, Scored, best_first, ranked
from decodelab.engine.base import checks
from decodelab.engine.results.result import Output


@dataclass(frozen=True)
class REBASE(VerifierSearch):
    """At each depth, the open nodes share a budget of children by the weights exp(reward / `balance_temperature`).

    The budget starts at `n`, and each finished node becomes an output and lowers it by one.
    """

    balance_temperature: float = 0.2
    extract: Extract | None = field(default=str.strip, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.positive("balance_temperature", self.balance_temperature)

    async def run(self, node: Node) -> list[Output]:
        outputs, parents = list[Scored](), [Scored(node, 0.0)]
        firsts = itertools.count(step=self.n)  # each family has its own numbers for its draws
        while parents:
            widths = self.widths([parent.score for parent in parents], self.n - len(outputs))
            families = [
                self.children(parent, self.draws(node, next(firsts), width), until=self.delimiter)
                for parent, width in zip(parents, widths, strict=True)
                if width
            ]
            children = [child for family in await asyncio.gather(*families) for child in family]
            outputs += [child for child in children if child.node.finished]
            parents = best_first([child for child in children if not child.node.finished])
        return ranked(outputs, self.extract, "reward")

    def widths(self, rewards: Sequence[float], budget: int) -> list[int]:
        """How many children each node gets. The `rewards` are in descending order."""
        # Each node's weight and those after it, in units of its own, so that nothing overflows and the last is 1.
        remaining = [1.0] * len(rewards)
        for i in reversed(range(len(rewards) - 1)):
            remaining[i] += remaining[i + 1] * math.exp((rewards[i + 1] - rewards[i]) / self.balance_temperature)
        widths = []
        for weight in remaining:
            widths.append(math.ceil(budget / weight))
            budget -= widths[-1]
        return widths
