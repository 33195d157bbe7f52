"""The base of programs that draw their spans from one `Sampling`."""

from dataclasses import dataclass, field, replace
from typing import Any

from decodelab.decoding.arguments import check_sampling, check_tokenizer
from decodelab.decoding.node import Node
from decodelab.decoding.program import Program
from decodelab.decoding.sampling import Sampling
from decodelab.engine.inputs.request import Request


@dataclass(frozen=True)
class SampledProgram(Program):
    """It numbers its draws, so that each is the same whenever and in whatever pieces it is made."""

    sampling: Sampling = field(default=Sampling(), kw_only=True)

    def __post_init__(self) -> None:
        check_sampling(self.sampling)

    def prepare_request(self, request: Request, tokenizer: Any) -> None:
        check_tokenizer(self, tokenizer)

    def draws(self, node: Node, first: int, count: int = 1) -> Sampling:
        """`count` samples from number `first` on. Number i has the seed of `sampling`, or else the request's, + i."""
        seed = node.seed if self.sampling.seed is None else self.sampling.seed
        return replace(self.sampling, n=count, seed=seed + first)
