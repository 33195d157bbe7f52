"""The user's own Python in a step: logit processors, `prefix_allowed_tokens_fn` and stopping criteria.

The engine's work for them is done once for all of a group's requests. It waits for the device only to show criteria the
tokens that a strategy has just chosen, and for rows that a strategy has made inside its step.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from decodelab.engine.base.staging import Tensors, upload
from decodelab.engine.processors.allowed_tokens import keep_allowed
from decodelab.engine.processors.criteria import Verdicts, name_of
from decodelab.engine.processors.host_rows import HostRows
from decodelab.engine.processors.processor import Processor
from decodelab.engine.processors.states import Paths
from decodelab.engine.processors.views import ByRequest, Jobs, Shown, WholeBatch
from decodelab.engine.results.result import Stats
from decodelab.engine.results.user_time import users_time
from decodelab.kernels.backend import Backend


class NanCheck(NamedTuple):
    """It reaches the host with its step's record, so that nothing waits for it."""

    flags: Tensor  # [1 + rounds, entries]: whether each held NaN at first, and after each round
    blame: Callable[[np.ndarray], None]  # fails the requests that the flags call for


class _Round(NamedTuple):
    """At most one callback for each entry."""

    apply: Callable[[Tensor], Tensor]  # on the scores [entries, vocab]
    fault: Callable[[int], str]  # why the request of a call fails, if this round brings it NaN


class Kinds(NamedTuple):
    """Which methods of `Callbacks` have anything to do."""

    constrain: bool
    process: bool
    stop: bool


@dataclass(frozen=True, kw_only=True)
class Callbacks:
    """Those of some jobs, in one step. Each method takes the `tokens` of the jobs' `RowTable`, and works in place."""

    jobs: Jobs
    by_request: ByRequest
    whole_batch: WholeBatch | None  # in lockstep
    paths: Paths
    backend: Backend
    stats: Stats
    checks: list[NanCheck] = field(default_factory=list)  # of the whole step

    @cached_property
    def kinds(self) -> Kinds:
        requests = self.jobs.requests
        return Kinds(
            any(one.options.prefix_allowed_tokens_fn for one in requests),
            any(one.options.logits_processor for one in requests),
            bool(self.whole_batch) or any(one.options.stopping_criteria or one.stops_on_host for one in requests),
        )

    @property
    def guarded(self) -> list[bool]:
        """For each job, whether it has guesses that its callbacks must see one depth at a time; or nothing."""
        if not self.jobs.requests[0].bounds._guesses:
            return []
        each = [
            bool(one.options.logits_processor or one.options.prefix_allowed_tokens_fn) for one in self.jobs.requests
        ]
        return [each[owner] for owner in self.jobs.owner.tolist()]

    def of_job(self, place: int, width: int) -> "Callbacks":
        jobs, request = self.jobs, self.jobs.owner.item(place)
        one, owner = slice(place, place + 1), slice(request, request + 1)
        rows = jobs.rows.at((one, slice(width)))
        return replace(self, jobs=Jobs(jobs.requests[owner], jobs.prompts[owner], np.array([0]), jobs.lines[one], rows))

    def at(self, rows: HostRows) -> "Callbacks":
        """For other rows of the same jobs."""
        return replace(self, jobs=replace(self.jobs, rows=rows.at(slice(len(self.jobs.lines)))))

    def constrain(self, tokens: Tensor, scores: Tensor, lost: Tensor | None) -> None:
        """Run `prefix_allowed_tokens_fn`, as in `process`."""
        if shown := self._rows(tokens, [bool(one.options.prefix_allowed_tokens_fn) for one in self.jobs.requests]):
            fault = f"prefix_allowed_tokens_fn allowed an id outside the vocabulary (0 to {scores.shape[2] - 1})"
            self._apply(
                shown, [_Round(partial(keep_allowed, self.jobs, shown, self.stats), lambda _: fault)], scores, lost
            )

    def process(self, tokens: Tensor, scores: Tensor, lost: Tensor | None) -> None:
        """Run the logits processors on `scores` [jobs, scored, vocab].

        With `lost` [jobs, scored], the rows are guesses that may never be taken. NaN fails nothing, and marks its row.
        """
        if shown := self._rows(tokens, [bool(one.options.logits_processor) for one in self.jobs.requests]):
            self._apply(shown, list(self._rounds(tokens, shown)), scores, lost)

    def stop(
        self, tokens: Tensor, ended: Tensor, parent: Tensor, token: Tensor, ask: Tensor | None, seen: Tensor | None
    ) -> None:
        """Mark in `ended` the candidates [jobs, n] that the host ends. Criteria see only those that `ask` marks."""
        jobs, count, verdicts = self.jobs, len(self.jobs.lines), Verdicts(token.shape, token.device)
        if batch := self.whole_batch:
            shown, request = batch.candidates(jobs, tokens, parent[:count], token[:count]), jobs.requests[0]
            if not (rules := [*request.options.stopping_criteria, *request.stops_on_host]):
                return
            if seen is not None:
                batch.scores += (self._gathered(seen, batch.rows(jobs, tokens).flat(seen.shape[1]))[0],)
            verdicts.ask(shown, [rules], batch.scores or None, self.stats)
        else:
            chosen = torch.stack([parent, token] if ask is None else [parent, token, ask]).cpu().numpy()[:, :count]
            everything = np.ones(chosen[0].shape, bool)
            marked = everything if ask is None else chosen[2] != 0
            criteria = {one: one.options.stopping_criteria for one in jobs.requests}
            stop_strings = {one: one.stops_on_host for one in jobs.requests}
            for asked, each in (marked, criteria), (everything, stop_strings):
                wanted = np.array(list(map(bool, each.values())))[jobs.owner, None]
                if found := self.by_request.candidates(jobs, tokens, asked & wanted, chosen[0], chosen[1]):
                    verdicts.ask(found, [each[request] for request in found.requests], None, self.stats)
        ended |= verdicts.stopped()

    def _rows(self, tokens: Tensor, wanted: Sequence[bool]) -> Shown | None:
        if self.whole_batch:
            return self.whole_batch.rows(self.jobs, tokens)
        return self.by_request.rows(self.jobs, tokens, wanted)

    def _gathered(self, scores: Tensor, lines: np.ndarray, **more: np.ndarray) -> tuple[Tensor, Tensor, Tensors]:
        """Those `lines` of `scores` [jobs, scored, vocab] as a new tensor, and whether each holds NaN.

        Also the numbers of these "entries", and `more` arrays, which go to the device in the same copy.
        """
        plan = upload({"lines": lines, "entries": np.arange(len(lines)), **more}, scores.device)
        values = scores.new_empty((len(lines), scores.shape[2]))
        return values, self.backend.move_rows(scores.flatten(0, 1), plan["lines"], values, plan["entries"]), plan

    def _apply(self, shown: Shown, rounds: Sequence[_Round], scores: Tensor, lost: Tensor | None) -> None:
        lines = shown.flat(scores.shape[1])
        places, real = np.where(shown.real, lines, -1), np.flatnonzero(shown.real)
        values, has_nan, plan = self._gathered(scores, lines, places=places, real=real)
        flags = [has_nan]
        for earlier in rounds[:-1]:
            values = earlier.apply(values)
            flags.append(values.amax(1).isnan())
        values = rounds[-1].apply(values)
        flags.append(self.backend.move_rows(values, plan["entries"], scores.flatten(0, 1), plan["places"]))
        if lost is None:
            self.checks.append(NanCheck(torch.stack(flags), _blamer(self.jobs, shown, [one.fault for one in rounds])))
        else:
            lost.view(-1)[plan["places"][plan["real"]]] |= torch.stack(flags).any(0)[plan["real"]]
            scores.masked_fill_(lost[..., None], -torch.inf)

    def _rounds(self, tokens: Tensor, shown: Shown) -> Iterator[_Round]:
        """Each request's processors in its order. A `Processor` waits for the functions that others run before it."""
        left = [list(reversed(request.options.logits_processor)) for request in shown.requests]
        while any(left):
            shared = all(isinstance(own[-1], Processor) for own in left if own)
            due = [own.pop() if own and isinstance(own[-1], Processor) == shared else None for own in left]
            apply = partial(self._shared, tokens, shown, due) if shared else partial(self._each, shown, due)
            yield _Round(apply, partial(_nan_fault, due))

    def _each(self, shown: Shown, processors: Sequence[Callable | None], values: Tensor) -> Tensor:
        """Call processors of HF's kind. Results are copied only if some are not the scores that were given."""
        given, all_ids = values.split_with_sizes(shown.sizes), shown.ids()
        with users_time(self.stats):
            results = [
                part if processor is None else _checked(processor, ids, part)
                for processor, ids, part in zip(processors, all_ids, given, strict=True)
            ]
        if all(result is part for result, part in zip(results, given, strict=True)):
            return values
        results = [result.to(values.device) for result in results]
        return results[0] if len(results) == 1 else torch.cat(results)

    def _shared(self, tokens: Tensor, shown: Shown, processors: Sequence[Any], values: Tensor) -> Tensor:
        """Call each `Processor` once, with the real entries of all the requests that have it."""
        for processor in {id(one): one for one in processors if one is not None}.values():
            (entries,) = (shown.real & np.repeat([one is processor for one in processors], shown.sizes)).nonzero()
            if not len(entries):
                continue
            index = None if len(entries) == len(values) else upload({"": entries}, values.device)[""]
            with users_time(self.stats):
                states = self.paths.states(processor, self.jobs, tokens, shown.job[entries], shown.place[entries])
                result = _checked(processor, states, values if index is None else values[index])
            values = result.to(values.device) if index is None else values.index_copy(0, index, result.to(values))
        return values


def _checked(processor: Callable, first: object, scores: Tensor) -> Tensor:
    shape, result = scores.shape, processor(first, scores)
    if not isinstance(result, Tensor) or result.shape != shape:
        raise ValueError(f"the logits processor {name_of(processor)} must return a tensor of the shape {list(shape)}")
    return result


def _nan_fault(processors: Sequence[Any], call: int) -> str:
    return f"the scores hold NaN after the logits processor {name_of(processors[call])}"


def _blamer(jobs: Jobs, shown: Shown, faults: Sequence[Callable[[int], str]]) -> Callable[[np.ndarray], None]:
    """It keeps no tensor alive."""
    requests, owner, real, sizes = jobs.requests, jobs.owner[shown.job], shown.real, shown.sizes

    def blame(flags: np.ndarray) -> None:
        for entry in np.flatnonzero(flags.any(0) & ~flags[0] & real).tolist():  # a model's NaN is no callback's fault
            call = int(np.cumsum(sizes).searchsorted(entry, "right"))
            requests[owner[entry]].fail(faults[int(flags[1:, entry].argmax())](call))

    return blame
