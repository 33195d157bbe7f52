"""What one call hands back: results, and events for a stream."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from decodelab.engine.core.token_tree import TokenTree
from decodelab.engine.protocol.strategy import selects
from decodelab.engine.results.output_text import TextStream, finished, output_text_of
from decodelab.engine.results.result import Event, Output, RequestStats, Result
from decodelab.engine.scheduling.job import Job
from decodelab.engine.state.row_table import Status


class _OutputStreams:
    """Streams a job each of whose branches continues one output for good."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._ids: dict[int, list[int]] = defaultdict(list)
        self._count = job.bounds.rows if job.bounds.chain == 1 else job.bounds.outputs
        self._running = set(range(self._count))
        reader = output_text_of(job)
        self._texts = [TextStream(reader) for _ in self._running] if reader else []
        self._guesses: dict[int, list[int]] = {}  # the links of the step before, by node
        self._nodes = 0

    def events(self, links: np.ndarray) -> list[Event]:
        events, guesses, branches = [], self._guesses, links.tolist()
        self._guesses = dict(enumerate(branches[self._count :], self._nodes + self._count))
        self._nodes += len(branches)
        for lane, (parent, token, status) in enumerate(branches):
            if lane not in self._running:
                continue
            if status != Status.LIVE:
                self._running.remove(lane)
            if status == Status.DROPPED:
                text, error = "" if self._texts else None, "every continuation of this output was banned"
                events.append(Event(request_id=self._job.id, index=lane, text=text, token_ids=[], error=error))
                continue
            new = [token] if token >= 0 else []
            while parent in guesses:
                parent, token, _ = guesses[parent]
                new.insert(0, token)
            self._ids[lane] += new
            if status == Status.FINISHED:
                text, reason = finished(self._job, self._ids[lane])
                piece = text and text[self._texts[lane].sent :]
            else:
                piece, reason = self._texts[lane].piece(new) if self._texts else None, None
            events.append(Event(request_id=self._job.id, index=lane, text=piece, token_ids=new, finish_reason=reason))
        return events


class Call:
    def __init__(
        self,
        jobs: Sequence[Job],
        streams: bool,
        on_result: Callable[[Result], object] | None,
        start: float,
    ) -> None:
        self.jobs = {job.id: job for job in jobs}
        self.results: dict[str, Result] = {}
        self.events: deque[Event] = deque()
        self.aborted: deque[Job] = deque()  # any thread may add to it
        self.streams, self._on_result = streams, on_result
        self.pauses = streams or on_result is not None  # for the caller's own code
        self._start = start
        self._first_token: dict[Job, float] = {}
        self._lanes: dict[Job, _OutputStreams] = {}

    def advance(self, job: Job, links: np.ndarray) -> None:
        """A step of `job` has been read back."""
        if job not in self._first_token:
            self._first_token[job] = time.perf_counter() - self._start
            if self.streams and job.bounds.lanes and not selects(job.strategy):
                self._lanes[job] = _OutputStreams(job)
        if job in self._lanes and not job.error:
            self.events.extend(self._lanes[job].events(links))

    def finish(self, job: Job, tree: TokenTree | None) -> Result:
        outputs = tree.outputs(job) if tree and not job.error else []
        trace = tree.trace(job) if tree and job.options.trace else None
        if outputs and selects(job.strategy):
            outputs, places = _selected(job, outputs)
            if not outputs:
                job.fail(f"{type(job.strategy).__name__} finished nothing: it kept no output")
            trace = trace and replace(trace, paths=[trace.paths[place] for place in places])
        if not outputs:
            job.fail(f"{type(job.strategy).__name__} finished nothing: every continuation was banned or dropped")
        stats = RequestStats(
            n=len(outputs),
            longest=max((len(output.token_ids) for output in outputs), default=0),
            prompt_tokens=len(job.prompt_ids),
            cached_tokens=job.cached_tokens,
            steps=len(tree.steps) if tree else 0,
            rows=job.scored,
            truncated_tokens=job.truncated_tokens,
            time_to_first_token=self._first_token.pop(job, None),
        )
        result = self.results[job.id] = Result(
            id=job.id,
            prompt_ids=job.prompt_ids,
            outputs=outputs,
            error=job.error,
            stats=stats,
            trace=trace,
            scores=tree.rows("scores") if tree and job.options.output_scores else None,
            logits=tree.rows("logits") if tree and job.options.output_logits else None,
        )
        job.memory.clear()
        if self.streams:
            self._end_stream(job, result)
        return result

    def deliver(self, result: Result) -> None:
        if self._on_result is not None:
            self._on_result(result)

    def _end_stream(self, job: Job, result: Result) -> None:
        """A search's outputs are known only now, so they come whole."""
        if self._lanes.pop(job, None) is None:
            self.events.extend(
                Event(
                    request_id=job.id, index=o.index, text=o.text, token_ids=o.token_ids, finish_reason=o.finish_reason
                )
                for o in result.outputs
            )
        if not self.events or self.events[-1].request_id != job.id:
            self.events.append(
                Event(request_id=job.id, index=0, text=None if job.tokenizer is None else "", token_ids=[])
            )
        self.events[-1] = replace(
            self.events[-1], finished=True, error=result.error or self.events[-1].error, result=result
        )


def _selected(job: Job, outputs: list[Output]) -> tuple[list[Output], list[int]]:
    """What the strategy keeps of `outputs`, numbered anew, and where each stood."""
    places = {output.id: place for place, output in enumerate(outputs)}
    kept = job.strategy.select_outputs(outputs, job.request)
    if not isinstance(kept, Sequence) or not all(isinstance(one, Output) and one.id in places for one in kept):
        raise TypeError(f"{type(job.strategy).__name__}.select_outputs must return a list of those that it gets")
    return [replace(one, index=i, id=f"{i}_{job.id}") for i, one in enumerate(kept)], [places[one.id] for one in kept]
