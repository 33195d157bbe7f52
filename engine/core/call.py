"""One call: its requests, the news that the loop leaves for it, and the results and events that it makes of them."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from decodelab.engine.base.modes import running_on
from decodelab.engine.kv.block_table import SequenceBlocks
from decodelab.engine.kv.generated import Handle
from decodelab.engine.protocol.strategy import Strategy, selects
from decodelab.engine.records.token_tree import TokenTree, trace_of
from decodelab.engine.results.compute import Compute, meter_of, metered
from decodelab.engine.results.deferred import replaced
from decodelab.engine.results.output_text import TextStream, finished, output_text_of
from decodelab.engine.results.result import Event, Output, RequestStats, Result, Stats
from decodelab.engine.results.trace import Trace
from decodelab.engine.scheduling.job import OpenRequest
from decodelab.engine.step.accounting import price
from decodelab.kernels.row_table import Status


class Progress(NamedTuple):
    """A step of a job whose outputs stream."""

    request: OpenRequest
    sample: int
    links: np.ndarray  # [branches, 3]


class Sight(NamedTuple):
    """A step of a `Walk`."""

    request: OpenRequest
    top: list[tuple[int, float]]


@dataclass
class Outcome:
    """What a request's jobs have left."""

    request: OpenRequest
    trees: dict[int, TokenTree] = field(default_factory=dict)  # by sample
    scored: int = 0  # rows, in all steps
    kept: SequenceBlocks | None = None  # its prompt's blocks, with `keep_cache`
    handles: dict[int, list[Handle]] = field(default_factory=dict)  # of a span: by sample, one for each output

    @property
    def steps(self) -> int:
        return max((tree.steps for tree in self.trees.values()), default=0)

    @property
    def rows(self) -> int:
        """The samples' first rows are one and the same."""
        return self.scored - max(0, len(self.trees) - 1)

    def compute(self, paid: int = 0) -> Compute:
        """Of its own models, if so many tokens of its prompt are `paid` for."""
        return price(self.request, [tree.work() for tree in self.trees.values()], paid)

    def outputs(self) -> list[Output]:
        return [output for _, tree in sorted(self.trees.items()) for output in tree.outputs(self.request)]

    def trace(self) -> Trace | None:
        trees = [tree for _, tree in sorted(self.trees.items())]
        return trace_of(self.request, [tree.trace(self.request) for tree in trees])[0] if trees else None


class _OutputStreams:
    """Streams a job each of whose branches continues one output for good."""

    def __init__(self, request: OpenRequest, sample: int) -> None:
        self._request, self._first = request, sample
        self._ids: dict[int, list[int]] = defaultdict(list)
        self._count = request.bounds.rows if request.bounds.chain == 1 else request.bounds.outputs
        self._running = set(range(self._count))
        reader = output_text_of(request)
        self._texts = [TextStream(reader) for _ in self._running] if reader else []
        self._guesses: dict[int, list[int]] = {}  # the links of the step before, by node
        self._nodes = 0

    def events(self, links: np.ndarray) -> list[Event]:
        events, guesses, branches, id = [], self._guesses, links.tolist(), self._request.id
        self._guesses = dict(enumerate(branches[self._count :], self._nodes + self._count))
        self._nodes += len(branches)
        for lane, (parent, token, status) in enumerate(branches):
            if lane not in self._running:
                continue
            index = self._first + lane
            if status != Status.LIVE:
                self._running.remove(lane)
            if status == Status.DROPPED:
                text, error = "" if self._texts else None, "every continuation of this output was banned"
                events.append(Event(request_id=id, index=index, text=text, token_ids=[], error=error))
                continue
            new = [token] if token >= 0 else []
            while parent in guesses:
                parent, token, _ = guesses[parent]
                new.insert(0, token)
            self._ids[lane] += new
            if status == Status.FINISHED:
                text, reason = finished(self._request, self._ids[lane])
                piece = text and text[self._texts[lane].sent :]
            else:
                piece, reason = self._texts[lane].piece(new) if self._texts else None, None
            events.append(Event(request_id=id, index=index, text=piece, token_ids=new, finish_reason=reason))
        return events


class Call:
    """Whichever caller drives the loop adds to `news`, or sets `error`. All else happens on the call's own thread."""

    def __init__(
        self, model: Any, requests: Sequence[OpenRequest], stats: Stats, streams: bool, pauses: bool, start: float
    ):
        """A call `pauses` if its caller's own code may run between its steps."""
        self.requests, self.stats, self.streams = {request.id: request for request in requests}, stats, streams
        self.model = model
        self.programs = [request for request in requests if not request.error and request.strategy.as_program()]
        self.open: dict[OpenRequest, None] = {}  # what its loop holds of them, and of its programs' spans
        self.span_kinds: dict[Hashable, OpenRequest] = {}  # one span of each kind
        # For what runs its programs: what their spans have found, the aborted programs, and None for new work.
        self.inbox: deque[Outcome | Sight | None] = deque()
        self.runs_users_code = pauses or any(request.runs_users_code for request in requests)
        self.news: deque[Progress | Outcome] = deque()
        self.error: BaseException | None = None
        self.wake: Callable[[], object] | None = None  # while its caller waits
        self.results: dict[str, Result] = {}
        self.events: deque[Event] = deque()
        self.earlier_hook_seconds = 0.0  # what its models' hooks had taken when it was submitted
        self._start = start
        self._lanes: dict[OpenRequest, dict[int, _OutputStreams]] = defaultdict(dict)

    @property
    def done(self) -> bool:
        return len(self.results) == len(self.requests)

    @property
    def has_news(self) -> bool:
        return bool(self.news or self.inbox) or self.error is not None

    @property
    def stepped(self) -> list[OpenRequest]:
        """The requests that take steps, with one span for all of a kind."""
        programs = set(self.programs)
        return [*(one for one in self.requests.values() if one not in programs), *self.span_kinds.values()]

    def notify(self) -> None:
        """Wake its caller, from any thread."""
        if wake := self.wake:
            wake()

    def streams_steps_of(self, request: OpenRequest) -> bool:
        """A search's outputs are known only at its end, and so are those that a strategy selects."""
        return self.streams and request.bounds.lanes and not (request.is_span or selects(request.strategy))

    def collect(self) -> Iterator[tuple[Outcome, Result]]:
        """Take up the news: add to `events`, and yield each request that has ended."""
        while self.news:
            self.stats.seconds = time.perf_counter() - self._start
            if isinstance(item := self.news[0], Outcome):
                with running_on(item.request.runner.model.device):
                    result = self._finish(item)
                yield item, result
            else:
                streams = self._lanes[item.request]
                if item.sample not in streams:
                    streams[item.sample] = _OutputStreams(item.request, item.sample)
                self.events.extend(streams[item.sample].events(item.links))
            self.news.popleft()
        if self.error is not None:
            raise self.error

    def _finish(self, outcome: Outcome) -> Result:
        request, trees = outcome.request, [tree for _, tree in sorted(outcome.trees.items())]
        options, name = request.options, type(request.strategy).__name__
        outputs = [] if request.error else outcome.outputs()
        trace = outcome.trace() if options.trace else None
        if outputs and selects(request.strategy):
            with metered(meter_of(request)):
                outputs, places = selected(request.strategy, request, outputs)
            if not outputs:
                request.fail(f"{name} finished nothing: it kept no output")
            trace = trace and replace(trace, paths=[trace.paths[place] for place in places])
        if not outputs:
            request.fail(f"{name} finished nothing: every continuation was banned or dropped")
        error = request.error  # another thread may abort it at any time
        outputs = [] if error else outputs
        stats = RequestStats(
            n=len(outputs),
            longest=max((len(output.token_ids) for output in outputs), default=0),
            prompt_tokens=len(request.prompt_ids),
            cached_tokens=request.cached_tokens or 0,
            steps=outcome.steps,
            rows=outcome.rows,
            truncated_tokens=request.truncated_tokens,
            compute=outcome.compute() + meter_of(request).total,
            time_to_first_token=request.first_token_at and request.first_token_at - self._start,
        )
        result = self.results[request.id] = Result(
            id=request.id,
            prompt_ids=request.prompt_ids,
            outputs=outputs,
            error=error,
            stats=stats,
            trace=trace,
            scores=trees[0].rows("scores") if trees and options.output_scores else None,
            logits=trees[0].rows("logits") if trees and options.output_logits else None,
        )
        request.memory.clear()
        request.prepared = None
        if self.streams:
            self._end_stream(request, result)
        return result

    def _end_stream(self, request: OpenRequest, result: Result) -> None:
        id = request.id
        if self._lanes.pop(request, None) is None:
            self.events.extend(
                Event(request_id=id, index=o.index, text=o.text, token_ids=o.token_ids, finish_reason=o.finish_reason)
                for o in result.outputs
            )
        if not self.events or self.events[-1].request_id != id:
            self.events.append(
                Event(request_id=id, index=0, text=None if request.tokenizer is None else "", token_ids=[])
            )
        self.events[-1] = replace(
            self.events[-1], finished=True, error=result.error or self.events[-1].error, result=result
        )


def selected(strategy: Strategy, request: OpenRequest, outputs: list[Output]) -> tuple[list[Output], list[int]]:
    """What the strategy keeps of `outputs`, numbered anew, and where each stood."""
    places = {output.id: place for place, output in enumerate(outputs)}
    kept = strategy.select_outputs(outputs, request.request)
    if not isinstance(kept, Sequence) or not all(isinstance(one, Output) and one.id in places for one in kept):
        raise TypeError(f"{type(strategy).__name__}.select_outputs must return a list of those that it gets")
    numbered = [replaced(one, index=i, id=f"{i}_{request.id}") for i, one in enumerate(kept)]
    return numbered, [places[one.id] for one in kept]
