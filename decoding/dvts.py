"""Diverse verifier tree search (Beeching, Tunstall and Rush, 2024)."""

import asyncio
from dataclasses import dataclass, field

from decodelab.decoding.node import Node
from decodelab.decoding.sampling import Sampling
from decodelab.decoding.verifier_search import VerifierSearch
from decodelab.decoding.votes import Scored, ranked
from decodelab.engine.base import checks
from decodelab.engine.results.result import Output


@dataclass(frozen=True)
class DVTS(VerifierSearch):
    """`n` / `samples` independent subtrees. In each round, a subtree samples so many steps and keeps the best.

    It ends when that step has finished, adds no text or completes `answer_mark`. The outputs are all the candidates of
    each subtree's last round.
    """

    samples: int = 4
    max_rounds: int = 40
    answer_mark: str | None = field(default="\\boxed{", kw_only=True)
    sampling: Sampling = field(default=Sampling(temperature=0.8), kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n % checks.integer("samples", self.samples, 1):
            raise ValueError(f"n ({self.n}) must be a multiple of samples ({self.samples})")
        checks.integer("max_rounds", self.max_rounds, 1)
        if self.answer_mark is not None and not (isinstance(self.answer_mark, str) and self.answer_mark):
            raise ValueError(f"answer_mark must be some text or None, not {self.answer_mark!r}")

    async def run(self, node: Node) -> list[Output]:
        subtrees = await asyncio.gather(*(self._subtree(node, index) for index in range(self.n // self.samples)))
        return ranked([one for candidates in subtrees for one in candidates], self.extract, "reward")

    async def _subtree(self, root: Node, index: int) -> list[Scored]:
        best = Scored(root, 0.0)
        for depth in range(self.max_rounds):
            parent, draws = best, self.draws(root, (index * self.max_rounds + depth) * self.samples, self.samples)
            is_last = depth + 1 == self.max_rounds
            if not (candidates := await self.children(parent, draws, until=None if is_last else self.delimiter)):
                break
            best = max(candidates, key=lambda one: one.score)
            if best.node.finished or best.node.text == parent.node.text or self._has_answer(best.node):
                break
        return candidates

    def _has_answer(self, node: Node) -> bool:
        return self.answer_mark is not None and self.answer_mark in (node.text or "")
