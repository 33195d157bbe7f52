"""Sampling from p(sequence) ** alpha by Metropolis-Hastings (Karan and Du, 2025)."""

import math
import random
from dataclasses import dataclass

from decodelab.decoding.node import Node
from decodelab.decoding.program import Program
from decodelab.decoding.sampling import Sampling
from decodelab.engine.base import checks
from decodelab.engine.results.result import Output


@dataclass(frozen=True)
class PowerSampling(Program):
    """Append `block_size` tokens from q, the model at temperature 1 / `alpha`, make so many `moves`, and repeat.

    A move redraws the text from a random position on. The score is the output's log-probability.
    """

    alpha: float = 4.0
    moves: int = 10
    block_size: int = 192

    def __post_init__(self) -> None:
        checks.within("alpha", self.alpha, 1e-3, 1e3)
        checks.integer("moves", self.moves, 0)
        checks.integer("block_size", self.block_size, 1)

    async def run(self, node: Node) -> list[Output]:
        rng, length, proposed, accepted = node.random, 0, 0, 0
        while not node.finished:
            length += self.block_size
            if not (longer := await self.proposal(node, length)):
                return []
            node = longer
            for _ in range(self.moves):
                before, node = node, await self.move(node, length, rng)
                proposed, accepted = proposed + 1, accepted + (node is not before)
        return [node.output(proposed=proposed, accepted=accepted)]

    async def proposal(self, node: Node, length: int) -> Node | None:
        """`node` continued under q to `length`. None if it comes to a place where every token is banned."""
        q = Sampling(temperature=1 / self.alpha)
        found = await node.generate(q, max_new_tokens=length - len(node), logprobs=0, logprobs_of="processed")
        return found[0] if found else None

    async def move(self, old: Node, length: int, rng: random.Random) -> Node:
        """The text that stands after one move, among those that end within `length` tokens or have so many."""
        position = rng.randrange(len(old))
        if not (new := await self.proposal(old[:position], length)):
            return old
        log_ratio = self._log_weight(new, position) - self._log_weight(old, position)
        return new if rng.random() < math.exp(min(0.0, log_ratio)) else old

    def _log_weight(self, node: Node, start: int) -> float:
        """The sum of alpha log p - log q from `start` on, and the log of the chance that a move begins there.

        Without that last term, moves would favour long texts over those that end early.
        """
        log_p = math.fsum(node.token_logprobs[start:])
        log_q = math.fsum(one.logprob for one in (node.details or [])[start:] if one)
        return self.alpha * log_p - log_q - math.log(len(node))
