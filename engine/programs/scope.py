"""Where a request's rules and those of its spans begin and end on a path."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch

from decodelab.engine.inputs.options import Options
from decodelab.engine.inputs.request_spec import SpanRules
from decodelab.engine.processors.processor import Processor
from decodelab.engine.processors.stop_strings import first_completed
from decodelab.engine.programs.rules import Rules, changed
from decodelab.engine.protocol.search import SpanEnd
from decodelab.engine.results.output_text import FinishReason
from decodelab.engine.results.path import Path
from decodelab.engine.scheduling.job import OpenRequest


@dataclass(eq=False, slots=True)
class Scope:
    """A request, or a span inside its `outer` scopes. Lengths count from the request's root."""

    request: OpenRequest
    rules: Rules
    outer: tuple["Scope", ...]  # the request's first
    start: int
    least: int  # the length before which no EOS may come
    own_limit: int
    limit: int  # the lowest of its own and those around it

    @classmethod
    def of(cls, request: OpenRequest) -> "Scope":
        options, limit = request.options, request.options.max_new_tokens
        return cls(request, Rules(options, options, request.stop_strings), (), 0, options.min_new_tokens, limit, limit)

    def inner(self, start: int, rules: Rules, most: int | None, least: int) -> "Scope":
        limit = self.limit if most is None else start + most
        chain, least = (*self.outer, self), max(self.least, start + least)
        return Scope(self.request, rules, chain, start, least, limit, min(limit, self.limit))

    # What the request of a span needs.

    def options(self) -> Options:
        chain, room = (*self.outer, self), self.limit - self.start
        forced = (scope.rules.own.forced_eos_token_id for scope in chain if scope.own_limit == self.limit)
        # HF suppresses the token after a forced BOS, which comes only after a prompt of one token.
        delay = self.request.options.forced_bos_token_id is not None and len(self.request.prompt) == 1
        due = [scope for scope in chain if self.start <= max(scope.start, delay)]
        return changed(
            self.rules.combined,
            max_new_tokens=room,
            min_new_tokens=max(0, min(room, self.least - self.start)),
            forced_eos_token_id=next(filter(None, forced), None),
            begin_suppress_tokens=tuple({token for scope in due for token in scope.rules.own.begin_suppress_tokens}),
        )

    def span_rules(self) -> tuple[SpanRules, ...]:
        spans = (*self.outer[1:], self)
        return tuple(SpanRules(scope.rules.own, scope.rules.stop_strings, self.start - scope.start) for scope in spans)

    def states(self, path: Path) -> tuple[Any, ...]:
        """After `path`, those of the `Processor`s of the outer scopes."""
        return tuple(
            path.fold((scope, place), scope.start, partial(scope._first_state, one, path), partial(_advanced, one))
            for scope in self.outer
            for place, one in enumerate(scope.rules.own.logits_processor)
            if isinstance(one, Processor)
        )

    def _first_state(self, processor: Processor, path: Path) -> Any:
        return processor.start(self.request.prompt[self.request.unseen :] + path.ids()[: self.start])

    # Stop rules on the host. `ids` are a prompt and a path, of which those from the place `first` on are new.

    def ending(self, ids: list[int], first: int) -> tuple[int, FinishReason | None]:
        """How many of `ids` stand before this scope or an outer one ends, and why it does; or None."""
        end = len(self.request.prompt) + self.limit
        count, met = min(len(ids), end), False
        for scope in (*self.outer, self):
            # As for any output, a stopping criterion does not explain an end at the limit.
            if (place := scope._first_stop(ids, first, count, end - 1)) < count:
                count, met = place + 1, True
        if met:
            return count, "eos" if ids[count - 1] in self.request.options.eos else "stop"
        return count, "length" if count == end else None

    def span_end(self, ids: list[int], outer_reason: FinishReason | None) -> SpanEnd | None:
        """Why this span ended with the last of `ids`."""
        if self._first_stop(ids, len(ids) - 1, len(ids), len(ids)) < len(ids):
            return "until"
        at_limit = len(ids) == len(self.request.prompt) + self.limit
        return "length" if at_limit and outer_reason in (None, "length") else None

    def _first_stop(self, ids: list[int], first: int, stop: int, criteria_stop: int) -> int:
        """The first place before `stop` at which a rule of its own is met, or else `stop`."""
        own, matcher = self.rules.own, self.rules.stop_strings
        if stops := own.stop_ids:
            stop = next((place for place in range(first, stop) if ids[place] in stops), stop)
        if matcher is not None:
            hidden = len(self.request.prompt) + self.start if self.outer else 0
            stop = hidden + first_completed(matcher, own.stop_strings, ids[hidden:stop], first - hidden)
        if own.stopping_criteria:
            tensor = torch.tensor([ids[:stop]], device=self.request.runner.model.device)
            for place in range(first, min(stop, criteria_stop)):
                if any(
                    bool(criterion(tensor[:, self.request.unseen : place + 1], None))
                    for criterion in own.stopping_criteria
                ):
                    return place
        return stop


def _advanced(processor: Processor, state: Any, ids: Sequence[int]) -> Any:
    return reduce(lambda state, token: processor.advance_all([state], [token])[0], ids, state)
