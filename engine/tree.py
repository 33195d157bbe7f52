"""A request's tree of tokens, as the host keeps it: an append-only table with a node for every branch."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from decodelab.engine.job import Job
from decodelab.engine.result import Output, Result, Trace
from decodelab.engine.strategy import KEEP
from decodelab.engine.table import Fate

_FATE_NAMES = np.array(["kept", "parked", "finished"])


class Tree:
    """Steps are only noted as they come; paths are walked once, for the outputs that the result holds."""

    def __init__(self) -> None:
        self._links: list[np.ndarray] = []  # each [branches, 3], as in Record
        self._values: list[np.ndarray] = []  # each [branches, 2]
        self._extras: list[Mapping[str, np.ndarray]] = []
        self._late: list[tuple[np.ndarray, np.ndarray]] = []

    def append(self, links: np.ndarray, values: np.ndarray, extras: Mapping[str, np.ndarray]) -> None:
        self._links.append(links)
        self._values.append(values)
        self._extras.append(extras)

    def amend(self, nodes: np.ndarray, logprobs: np.ndarray) -> None:
        """Log-probabilities that came a step after their nodes."""
        self._late.append((nodes[nodes >= 0], logprobs[nodes >= 0]))

    def result(self, job: Job, decode: Callable[[list[int]], str | None]) -> Result:
        parent, token, fate = np.concatenate(self._links).T
        score, logprob = np.concatenate(self._values).T
        for nodes, late in self._late:
            logprob[nodes] = late
        sizes = [len(links) for links in self._links]
        step = np.repeat(np.arange(len(sizes)), sizes)

        def output(end: int) -> Output:
            path, node = [], end
            while node >= 0:
                path.append(node)
                node = parent.item(node)
            nodes = np.array(path[::-1])
            nodes = nodes[token[nodes] != KEEP]
            ids, logprobs = token[nodes].tolist(), logprob[nodes].tolist()
            full = len(ids) == job.options.max_new_tokens
            extras = self._extras[step[end]]
            return Output(
                token_ids=ids,
                text=decode(ids),
                score=score.item(end),
                logprob=math.fsum(logprobs),
                token_logprobs=logprobs,
                finish_reason="eos" if ids and ids[-1] in job.options.eos else "length" if full else "stop",
                extras={name: values.item(end - step.searchsorted(step[end])) for name, values in extras.items()},
            )

        finished = np.flatnonzero(fate == Fate.FINISHED)
        best = finished[np.argsort(-score[finished], kind="stable")[: job.bounds.outputs]]
        error = job.error
        if error is None and not len(best):
            error = f"{type(job.strategy).__name__} finished nothing: every continuation was banned or dropped"

        trace = None
        if job.options.trace:
            shown = fate != Fate.DROPPED
            renumbered = np.append(shown.cumsum() - 1, -1)  # the last entry serves the parent -1
            trace = Trace(
                step=step[shown],
                parent=renumbered[parent[shown]],
                token=token[shown],
                score=score[shown],
                fate=_FATE_NAMES[fate[shown]],
            )
        outputs = [] if error else [output(end) for end in best.tolist()]
        return Result(id=job.id, prompt_ids=job.prompt, outputs=outputs, error=error, trace=trace)
