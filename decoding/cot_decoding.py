"""Chain-of-thought decoding (Wang and Zhou, 2024)."""

import asyncio
import math
import re
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch

from decodelab.decoding.arguments import check_pattern, check_tokenizer
from decodelab.decoding.node import Node
from decodelab.decoding.node_text import token_at
from decodelab.decoding.program import Program
from decodelab.decoding.votes import Scored, ranked
from decodelab.engine.base import checks
from decodelab.engine.inputs.bounds import Bounds
from decodelab.engine.inputs.request import Request
from decodelab.engine.protocol.branches import Branches
from decodelab.engine.protocol.rows import Rows
from decodelab.engine.protocol.strategy import Strategy
from decodelab.engine.results.result import Output


@dataclass(frozen=True)
class CoTDecoding(Program):
    """Branch on the `k` likeliest first tokens, and continue each greedily.

    A path's answer is the last match of `pattern`, or that match's group. Its confidence is the mean, over the answer's
    tokens, of the gap between the two highest probabilities, or 0 without an answer. With `vote`, paths that give the
    same answer add up their confidences.
    """

    k: int = 10
    pattern: str = r"(?:(?<![\w)])-)?\d+(?:[.,]\d+)*"
    vote: bool = False

    def __post_init__(self) -> None:
        checks.integer("k", self.k, 1)
        check_pattern(self.pattern)
        checks.boolean("vote", self.vote)

    def prepare_request(self, request: Request, tokenizer: Any) -> None:
        check_tokenizer(self, tokenizer)

    async def run(self, node: Node) -> list[Output]:
        starts = await node.generate(_Likeliest(self.k), max_new_tokens=1, logprobs=2)
        paths = filter(None, await asyncio.gather(*map(self._greedy, starts)))
        scored = [Scored(path, self._confidence(path)) for path in paths]
        return ranked(scored, self._answer if self.vote else None, "confidence")

    async def _greedy(self, start: Node) -> Node | None:
        """None if it comes to a place where every token is banned."""
        return start if start.finished else next(iter(await start.generate(logprobs=2)), None)

    def _confidence(self, path: Node) -> float:
        start, end = self._answer_span(path.text or "")
        if start == end:
            return 0.0
        gaps = []
        for one in filter(None, (path.details or [])[token_at(path, start) : token_at(path, end - 1) + 1]):
            first, second, *_ = [math.exp(logprob) for _, logprob in one.top] + [0.0]
            gaps.append(first - second)
        return fmean(gaps)

    def _answer(self, text: str) -> str | None:
        return text[slice(*self._answer_span(text))] or None

    def _answer_span(self, text: str) -> tuple[int, int]:
        matches = list(re.finditer(self.pattern, text))
        return matches[-1].span(matches[-1].re.groups) if matches else (0, 0)


@dataclass(frozen=True)
class _Likeliest(Strategy):
    """The `k` best next tokens. Unlike `next_logprobs` and beam search, it ranks them just as greedy decoding does."""

    k: int
    capturable = True

    def bounds(self, max_new_tokens: int) -> Bounds:
        return Bounds(rows=1, outputs=self.k)

    def step_batch(self, rows: Rows) -> Branches:
        ranking = rows.process(rows.logits)[:, 0].sort(descending=True, stable=True)  # ties go to the lowest id
        score, token = ranking.values[:, : self.k], ranking.indices[:, : self.k]  # [requests, k]
        return Branches(torch.zeros_like(token), token, score.float(), torch.ones_like(token, dtype=torch.bool))
