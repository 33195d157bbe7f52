"""Banning phrases by backtracking, after the idea of Paech's antislop sampler."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from decodelab.decoding.arguments import check_tokenizer
from decodelab.decoding.greedy import Greedy
from decodelab.decoding.node import Node
from decodelab.decoding.node_text import UNFINISHED, token_at
from decodelab.decoding.phrase_list import PhraseList, read_phrases
from decodelab.decoding.program import Program
from decodelab.decoding.sampling import Sampling
from decodelab.engine.base import checks
from decodelab.engine.inputs.request import Request
from decodelab.engine.protocol.strategy import Strategy
from decodelab.engine.results.result import Output


@dataclass(frozen=True)
class PhraseBan(Program):
    """Decode with `base` until the text holds one of the `phrases` or of those in `file`, in any case and tokens.

    Then go back to the token in which it begins, ban that token at that place, and go on. A place with no token left
    sends the search one token further back. It gives up after `max_backtracks` in a row that get no further. The text
    is read every `stride` tokens.
    """

    phrases: Sequence[str] = ()
    file: str | os.PathLike[str] | None = None
    base: Greedy | Sampling = field(default=Greedy(), kw_only=True)
    stride: int = field(default=8, kw_only=True)
    max_backtracks: int = field(default=1000, kw_only=True)
    _banned: PhraseList = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if isinstance(self.phrases, str) or not isinstance(self.phrases, Sequence):
            raise TypeError(f"phrases must be a list of strings, not {self.phrases!r:.60}")
        if not isinstance(self.file, str | os.PathLike | None):
            raise TypeError(f"file must be a path, not {self.file!r:.60}")
        if not (isinstance(self.base, Greedy) or (isinstance(self.base, Sampling) and self.base.n == 1)):
            raise ValueError(f"base must be Greedy() or a Sampling with n=1, not {self.base!r}")
        checks.integer("stride", self.stride, 1)
        checks.integer("max_backtracks", self.max_backtracks, 1)
        if not (phrases := [*self.phrases, *([] if self.file is None else read_phrases(self.file))]):
            raise ValueError("there is nothing to ban: give phrases, or a file that holds some")
        object.__setattr__(self, "_banned", PhraseList(phrases))
        object.__setattr__(self, "phrases", tuple(self.phrases))

    def prepare_request(self, request: Request, tokenizer: Any) -> None:
        check_tokenizer(self, tokenizer)

    async def run(self, node: Node) -> list[Output]:
        bans: dict[int, list[int]] = {}  # by their place on the present path
        backtracks = furthest = stuck = 0
        while True:
            node, place = await self._decoded(node, self._base(node, backtracks), bans.get(len(node)))
            if place is None:
                return [node.output(backtracks=backtracks)]
            furthest, stuck = max(furthest, place), 1 if place > furthest else stuck + 1
            if place < 0 or stuck > self.max_backtracks:
                return []
            bans = {earlier: tokens for earlier, tokens in bans.items() if earlier <= place}
            bans.setdefault(place, []).append(node.token_ids[place])
            node, backtracks = node[:place], backtracks + 1

    async def _decoded(self, node: Node, base: Strategy, banned: list[int] | None) -> tuple[Node, int | None]:
        """Go on from `node`, not with a `banned` token. Returns how far it came, and the place to go back to if any."""
        stride = self.stride
        while not node.finished:
            if found := await node.generate(base, max_new_tokens=stride, begin_suppress_tokens=banned):
                clean = len((node.text or "").rstrip(UNFINISHED))
                (node,), banned = found, None
                if (start := self._banned.first_in(node.text or "", clean)) is not None:
                    return node, token_at(node, start)
            elif stride > 1:
                stride = 1  # somewhere in that span no token was left
            else:
                return node, len(node) - 1
        return node, None

    def _base(self, node: Node, backtracks: int) -> Strategy:
        """A seed makes spans draw as one would. The old one's random numbers would lead to the phrase's rest again."""
        if not isinstance(self.base, Sampling):
            return self.base
        return replace(self.base, seed=(node.seed if self.base.seed is None else self.base.seed) + backtracks)
