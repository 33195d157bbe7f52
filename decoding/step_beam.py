"""Step-level beam search under a verifier (Snell et al., 2024)."""

import asyncio
import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

from decodelab.decoding import scorers
from decodelab.decoding.arguments import check_callable, check_delimiter, check_sampling, check_tokenizer, check_widths
from decodelab.decoding.node import Node
from decodelab.decoding.node_scores import score_nodes
from decodelab.decoding.program import Program
from decodelab.decoding.sampling import Sampling
from decodelab.decoding.splitting import split_seed_of
from decodelab.engine.base import checks
from decodelab.engine.inputs.request import Request
from decodelab.engine.results.result import Output


@dataclass(frozen=True)
class StepBeam(Program):
    """In each round, sample `samples` lines for each beam, and keep the `num_beams` texts that `scorer` likes best.

    A line is complete once `delimiter` follows some text, at `max_line_tokens`, or at a stop rule. Equal texts count
    once. A kept text that has ended is an output, with the scorer's score, and its place is not refilled.
    """

    scorer: scorers.Scorer = scorers.mean_logprob
    num_beams: int = 2
    samples: int = 4
    num_return_sequences: int = 1
    delimiter: str = field(default="\n", kw_only=True)
    max_line_tokens: int | None = field(default=None, kw_only=True)
    sampling: Sampling = field(default_factory=Sampling, kw_only=True)

    def __post_init__(self) -> None:
        check_callable("scorer", self.scorer)
        check_widths(self.num_beams, self.num_return_sequences)
        checks.integer("samples", self.samples, 1)
        check_delimiter(self.delimiter)
        if self.max_line_tokens is not None:
            checks.integer("max_line_tokens", self.max_line_tokens, 1)
        check_sampling(self.sampling)

    def split_seed(self) -> tuple[Self, int | None]:
        return split_seed_of(self, "sampling")

    def prepare_request(self, request: Request, tokenizer: Any) -> None:
        check_tokenizer(self, tokenizer)

    async def run(self, node: Node) -> list[Output]:
        """The request's i-th line is drawn from its seed + i."""
        beams, outputs, seed = [node], list[Output](), node.seed
        while beams:
            width = self.num_beams - len(outputs)
            count = width * self.samples
            lines = await asyncio.gather(*(self._line(beams[i % len(beams)], seed + i) for i in range(count)))
            seed += count

            distinct: dict[tuple[str | None, bool], Node] = {}
            for line in filter(None, lines):
                distinct.setdefault((line.text, line.finished), line)
            scores = await score_nodes(self.scorer, list(distinct.values()))
            ranked = sorted(zip(distinct.values(), scores, strict=True), key=lambda pair: -pair[1])
            kept = [(line, score) for line, score in ranked[:width] if score > -math.inf]
            outputs += [line.output(score) for line, score in kept if line.finished]
            beams = [line for line, _ in kept if not line.finished]
        return sorted(outputs, key=lambda output: -output.score)[: self.num_return_sequences]

    async def _line(self, beam: Node, seed: int) -> Node | None:
        """None if it comes to a place where every token is banned."""
        node, text, sampling = beam, "", replace(self.sampling, seed=seed)
        while not (node.finished or len(node) - len(beam) == self.max_line_tokens or self.delimiter in text):
            room = self.max_line_tokens and self.max_line_tokens - (len(node) - len(beam))
            # After a delimiter that came before any text, the next may already have begun.
            begun = any(text.endswith(self.delimiter[:size]) for size in range(1, len(self.delimiter)))
            if not (found := await node.generate(sampling, until=self.delimiter, max_new_tokens=1 if begun else room)):
                return None
            (node,) = found
            text = (node.text or "")[len(beam.text or "") :].lstrip()
        return node
