"""What a program sees of its request: places in a tree of tokens. docs/programs.md is the manual."""

import hashlib
import itertools
import math
import operator
import random
from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Real
from typing import Any, overload

from torch import Tensor

from decodelab.decoding.greedy import Greedy
from decodelab.engine.inputs.request import Request
from decodelab.engine.protocol.search import Place, Search, SpanEnd
from decodelab.engine.protocol.strategy import Strategy
from decodelab.engine.results.output_text import FinishReason
from decodelab.engine.results.result import Output, TokenDetails

_GREEDY = Greedy()
_OWN_RANDOM = -1  # in the place of a call's number


class Node:
    """An immutable place in a request's tree. Use it twice to fork, keep it to go back, and drop it to free it."""

    def __init__(self, search: Search, place: Place, key: int) -> None:
        self._search, self._place, self._key = search, place, key
        self._start = search.root.length
        self._calls = itertools.count()

    def __len__(self) -> int:
        return self._place.path.length - self._start

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        end = self.token_ids[-8:] if self.text is None else self.text[-40:]
        return f"<Node of {len(self)} tokens{', finished' * self.finished}, ending {end!r}>"

    @property
    def token_ids(self) -> list[int]:
        return self._place.path.ids(self._start)

    @cached_property
    def text(self) -> str | None:
        """What the whole path adds to the prompt's text, up to a stop string. None if the engine has no tokenizer."""
        return self._search.text(self._place)

    @property
    def token_logprobs(self) -> list[float]:
        """The model's own, before any processor."""
        return self._place.path.logprobs(self._start)

    @cached_property
    def logprob(self) -> float:
        return math.fsum(self.token_logprobs)

    @property
    def details(self) -> list[TokenDetails | None] | None:
        """For each token, if the request or that token's span had the option `logprobs`. None if no token has any."""
        details = self._place.path.details(self._start)
        return details if any(details) else None

    @property
    def finished(self) -> bool:
        """Whether it has met the request's own EOS, stop rule or `max_new_tokens`."""
        return self._place.finish_reason is not None

    @property
    def finish_reason(self) -> FinishReason | None:
        return self._place.finish_reason

    @property
    def tokens_left(self) -> int:
        """How many more the request's `max_new_tokens` and the model's context allow."""
        return self._search.limit - self._place.path.length

    @property
    def span_end(self) -> SpanEnd | None:
        """Whether the span that made it ended at a stop rule of its own, or at its length."""
        return self._place.span_end

    @property
    def score(self) -> float | None:
        """What the strategy of the span that made it gave it."""
        return self._place.score

    @property
    def extras(self) -> Mapping[str, Any]:
        """What that strategy attached to it."""
        return self._place.extras

    @property
    def request(self) -> Request:
        return self._search.request

    @property
    def seed(self) -> int:
        """The request's own, as in `Rows.seed`."""
        return self._search.seed

    @cached_property
    def random(self) -> random.Random:
        """This node's own, seeded."""
        return random.Random(_derived(self._key, _OWN_RANDOM))

    def __getitem__(self, prefix: slice) -> "Node":
        """`node[:i]` is the ancestor with i tokens."""
        if not isinstance(prefix, slice) or prefix.start not in (None, 0) or prefix.step not in (None, 1):
            raise TypeError("a node can only be cut as in node[:i]; its tokens are in node.token_ids")
        length = len(range(len(self))[: None if prefix.stop is None else operator.index(prefix.stop)])
        place = self._place if length == len(self) else Place(self._place.path.cut(self._start + length))
        return Node(self._search, place, self._next_key())

    async def generate(
        self,
        strategy: Strategy = _GREEDY,
        *,
        max_new_tokens: int | None = None,
        until: str | Sequence[str] | None = None,
        **options: object,
    ) -> list["Node"]:
        """A node for each output of `strategy`. There is none if this one is finished, or if nothing may follow.

        The span ends with the token that completes one of the strings `until` in its own text. Its `options` apply on
        top of the request's, and count from here.
        """
        key, options = self._next_key(), {"max_new_tokens": max_new_tokens, "until": until, **options}
        places = await self._search.generate(self._place, key, strategy, options)
        return [Node(self._search, place, _derived(key, index)) for index, place in enumerate(places)]

    async def extend(self, text_or_ids: str | Sequence[int]) -> "Node":
        """With those tokens appended, as far as the request's stop rules let them. No processor bans them."""
        key = self._next_key()
        return Node(self._search, await self._search.extend(self._place, key, text_or_ids), key)

    @overload
    async def next_logprobs(self, top: None = None) -> Tensor: ...
    @overload
    async def next_logprobs(self, top: int) -> list[tuple[int, float]]: ...
    async def next_logprobs(self, top: int | None = None) -> Tensor | list[tuple[int, float]]:
        """The model's own, before any processor: a tensor [vocab], or the `top` best ids with theirs, best first."""
        return await self._search.next_logprobs(self._place, top)

    def output(self, score: float | None = None, **extras: object) -> Output:
        """What to return for a `score` other than the log-probability, or for `extras`."""
        score = self.logprob if score is None else _plain("score", score)
        if not isinstance(score, Real) or math.isnan(score):
            raise TypeError(f"score must be a number, not {score!r:.60}")
        return self._search.output(self._place, float(score), {name: _plain(name, one) for name, one in extras.items()})

    def _next_key(self) -> int:
        return _derived(self._key, next(self._calls))


def _derived(key: int, number: int) -> int:
    """A seed of 62 bits."""
    return int.from_bytes(hashlib.blake2b(b"%d %d" % (key, number), digest_size=8).digest()) >> 2


def _plain(name: str, value: Any) -> Any:
    """As a run folder can store it."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [_plain(name, one) for one in value]
    if not isinstance(value, int | float | str | None):
        raise TypeError(f"{name} must be a number, a string, None or a list of those, not {type(value).__name__}")
    return value
