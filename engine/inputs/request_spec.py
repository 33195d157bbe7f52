"""A request once it is checked and tokenised, as processors and strategies need it."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from decodelab.engine.inputs.batch_row import Batch, BatchRow
from decodelab.engine.inputs.bounds import Bounds
from decodelab.engine.inputs.media import Features, Media
from decodelab.engine.inputs.options import Options
from decodelab.engine.inputs.request import Request
from decodelab.engine.text.detokenizer import Detokenizer

if TYPE_CHECKING:
    from decodelab.engine.protocol.strategy import Strategy


class SpanRules(NamedTuple):
    """A span's own rules that cannot be merged into its request's options, since they count from another place."""

    options: Options  # for its frequency and presence penalties and its bad words
    until: Callable | None  # the matcher of its strings
    earlier: int  # the tokens at the prompt's end that belong to it, if a program runs inside it


@dataclass(eq=False, kw_only=True)
class RequestSpec:
    """It knows nothing of scheduling, which `OpenRequest` adds."""

    index: int  # its position in the call
    id: str
    request: Request
    strategy: "Strategy"
    samples: int  # how many jobs it runs as: one for each independent sample, or just one
    stepper: "Strategy"  # what steps each of them
    bounds: Bounds  # the stepper's
    options: Options
    seed: int
    settings: Mapping[str, float | np.ndarray]  # taken out of the strategy, or prepared by it
    tokenizer: Any
    prompt: list[int] = field(default_factory=list)  # what the decoder starts from
    source: list[int] = field(default_factory=list)  # what an encoder reads
    ids: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))  # `source` and then `prompt`
    media: Media | None = None
    media_row: int = 0
    truncated_tokens: int = 0
    error: str | None = None
    fed_embeddings: bool = False  # whether any row got one in place of a token's, so that ids do not tell its keys
    detokenizer: Detokenizer | None = None
    stop_strings: Callable | None = None  # their matcher
    stops_on_host: tuple[Callable, ...] = ()  # that matcher, unless the device runs it
    lockstep: Batch | None = None  # the batch of the drop-in whose rows it keeps step with
    memory: dict[Hashable, Any] = field(default_factory=dict)  # what callbacks and the detokenizer keep between steps
    prepared: Any = None  # the strategy's own memory

    # A span of a program is a request whose prompt ends with the path that it continues.
    is_span: bool = False
    earlier: int = 0  # that path's tokens
    span_rules: tuple[SpanRules, ...] = ()
    states: tuple[Any, ...] = ()  # after that path, of the `Processor`s that have followed it
    shows_text: bool = True  # whether anybody reads its outputs' texts

    def fail(self, reason: str) -> None:
        """The first reason stands, since a later one is often its consequence."""
        self.error = self.error or reason

    @property
    def calls_python(self) -> bool:
        """Whether the host must look at its rows in every step."""
        return bool(self.options.has_callbacks or self.stops_on_host)

    @property
    def shown_prompt(self) -> np.ndarray:
        """What processors and stop rules see ahead of the generated tokens."""
        if isinstance(self.request, BatchRow):
            return self.request.ids
        return self.ids[len(self.source) or self.stand_ins :]

    @property
    def stand_ins(self) -> int:
        """How many of the first `ids` only hold the places of vectors."""
        if self.media is None or self.media.has_ids:
            return 0
        return len(self.source) or len(self.prompt) - self.earlier

    @property
    def unseen(self) -> int:
        """How many of those are in `prompt`."""
        return 0 if self.source else self.stand_ins

    def features_for(self, model: object) -> Features | None:
        rows = self.media and self.media.features.get(model)
        return rows[self.media_row] if rows else None

    @property
    def root(self) -> list[int]:
        """`prompt` without a program's path."""
        return self.prompt[: len(self.prompt) - self.earlier]

    @property
    def left_padding(self) -> int:
        """How many of those tokens HF's repetition penalty skips."""
        return int(self.request.padding.argmin()) if isinstance(self.request, BatchRow) and not self.unseen else 0

    @property
    def as_in_hf(self) -> bool:
        """Whether its callbacks get the rows that HF would hold."""
        return self.bounds.as_in_hf and self.samples == 1

    @property
    def prompt_ids(self) -> list[int]:
        """As the caller gave them. Where an encoder gets no tokens, they are the decoder's."""
        if self.stand_ins:
            return self.prompt[self.unseen :]
        return self.source or self.prompt
