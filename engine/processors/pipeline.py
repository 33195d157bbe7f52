"""The logit processors and stop rules of the requests in a step. HF's order is stated here, and only here."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from decodelab.engine.inputs.request_spec import RequestSpec
from decodelab.engine.processors import callbacks
from decodelab.engine.processors.params import NONE
from decodelab.kernels.backend import Backend
from decodelab.kernels.history import History
from decodelab.kernels.row_table import RowTable, Status


@dataclass(frozen=True)
class ProcessorPipeline:
    """Tensors here always have the [requests] axis, also for a single request."""

    backend: Backend
    token_buffer: Tensor
    columns: Mapping[str, Tensor]  # see params.py
    most_groups: Mapping[str, int]
    table: RowTable  # [requests, width]
    callers: Sequence[RequestSpec]  # each job's request if they call Python, else none
    guesses: bool = False  # whether the rows are ones that their requests may never take

    def of_request(self, request: int, width: int) -> "ProcessorPipeline":
        one = slice(request, request + 1)
        columns = {name: column[one] for name, column in self.columns.items()}
        table = RowTable(*(column[one, :width] for column in self.table))
        return replace(self, columns=columns, table=table, callers=self.callers[one])

    @property
    def counts(self) -> bool:
        """Whether any request has a frequency or presence penalty."""
        return "counts" in self.columns

    @property
    def idle(self) -> bool:
        """Whether neither `penalise` nor `process` would change anything."""
        return "prompt" not in self.columns and not self.callers

    @property
    def prompt(self) -> Tensor:
        """[requests, width]: the prompts that the strategy reads, padded on the left with NONE."""
        start, size = self.columns["text"].split(1, 1)
        place = size + torch.arange(-self.most_groups["text"], 0, device=start.device)
        return self.token_buffer[start + place.clamp(min=0)].long().masked_fill_(place < 0, NONE)

    def penalise(self, logits: Tensor) -> None:
        """The frequency and presence penalties, in place on the contiguous `logits` [requests, scored, vocab]."""
        if self.counts:
            penalties = self.columns["counts"].view(torch.float64)
            self.backend.penalise(logits.flatten(0, 1), self._history(logits.shape[1]), penalties, False)

    def process(self, scores: Tensor) -> None:
        """The other processors, in place on the contiguous `scores` [requests, scored, vocab]."""
        backend, columns, flat, scored = self.backend, self.columns, scores.flatten(0, 1), scores.shape[1]
        history = self._history(scored) if "prompt" in columns else None

        def words(name: str) -> None:
            if history and name in columns:
                backend.bias_words(flat, history, columns[name], self.most_groups[name])

        def force(name: str, at: Tensor | int, table: RowTable) -> None:
            if name in columns:
                due = (table.length[:, :scored] == at) & (table.status[:, :scored] == Status.LIVE)
                tokens = columns[name][:, None].where(due[..., None], NONE)  # [requests, scored, choices]
                backend.force(flat, tokens[..., 0].flatten())
                if tokens.shape[2] > 1:  # the kernel leaves one choice
                    places = tokens.clamp(min=0)
                    scores.scatter_(2, places, scores.gather(2, places).masked_fill_(tokens != NONE, 0))

        words("sequence_bias")
        if history and "repetition" in columns:
            unpadded = history._replace(prompt=columns["unpadded"])
            backend.penalise(flat, unpadded, columns["repetition"].view(torch.float64), True)
        if history and "ngram" in columns:
            backend.ban_ngrams(flat, history, columns["ngram"])
        words("bad_words")
        words("min_new_tokens")
        for part in self._depths(scores):
            if history and part is not self:
                history = part._history(scored)
            # The guesses at which a callback fails. They are emptied last, since a later rule may lift a ban.
            lost = torch.zeros_like(scores[..., 0], dtype=torch.bool) if part.guesses and self.callers else None
            part._call_back(callbacks.constrain, scores, lost)
            force("forced_first", 0, part.table)
            if "forced_last" in columns:
                force("forced_last", columns["max_new_tokens"][:, None] - 1, part.table)
            words("suppress_tokens")
            words("begin_suppress_tokens")
            part._call_back(callbacks.process, scores, lost)
            if lost is not None:
                scores[lost] = -torch.inf

    def ends(self, parent: Tensor, token: Tensor, ask: Tensor | None = None) -> Tensor:
        """Whether each candidate [requests, n] meets a stop rule. A negative token leaves its parent as it is."""
        table, columns = self.table, self.columns
        ended = self.backend.ends(
            table.tokens, table.length, columns["stops"], columns["max_new_tokens"], parent, token
        )
        width = table.length.shape[1]
        for spec, jobs in self._requests():
            rows, tokens = self._rows_of(jobs), token[jobs].flatten()
            first = torch.arange(0, len(rows.length), width, device=parent.device)
            row = (first[:, None] + parent[jobs].clamp(0, width - 1)).flatten()
            begun = (rows.length[row] > 0) | (tokens >= 0)
            asked = None if ask is None else ask[jobs].flatten()
            ended[jobs] |= (callbacks.stops(spec, rows, row, tokens, asked) & begun).view_as(ended[jobs])
        return ended

    def _depths(self, scores: Tensor) -> Iterator["ProcessorPipeline"]:
        """The rows in parts, of which each is processed before the next is made.

        A guess that the final `scores` before it ban leads nowhere, and the caller's grammar may have no state for it.
        So it is in no part, and is left without a token. A request without such callbacks is all in the first part.
        """
        guarded = [
            spec.bounds._guesses and bool(spec.options.logits_processor or spec.options.prefix_allowed_tokens_fn)
            for spec in self.callers
        ]
        if not any(guarded):
            yield self
            return
        table = RowTable(*(column[:, : scores.shape[1]] for column in self.table))
        request, source = torch.arange(len(scores), device=scores.device)[:, None], table.source.clamp(min=0)
        token, left = table.tokens.gather(2, table.length[..., None])[..., 0], table.status == Status.LIVE
        now, guesses = left & ((table.source < 0) | ~left.new_tensor(guarded)[:, None]), self.guesses
        while now.any():
            yield replace(self, table=table._replace(status=table.status.where(now, Status.DROPPED)), guesses=guesses)
            left, guesses = left & ~now, True
            now = left & now.gather(1, source) & (scores[request, source, token] > -torch.inf)  # nor NaN
        scores[left] = -torch.inf

    def _requests(self) -> Iterator[tuple[RequestSpec, slice]]:
        """Each request that calls Python, with its jobs. Its callbacks get the rows of all of them at once."""
        stop = 0
        for spec, jobs in itertools.groupby(self.callers):
            yield spec, slice(stop, stop := stop + len(list(jobs)))

    def _rows_of(self, jobs: slice) -> RowTable:
        return RowTable(*(column[jobs].flatten(0, 1) for column in self.table))

    def _call_back(self, apply: Callable[..., None], scores: Tensor, lost: Tensor | None) -> None:
        for spec, jobs in self._requests():
            apply(spec, self._rows_of(jobs), scores[jobs].flatten(0, 1), None if lost is None else lost[jobs].flatten())

    def _history(self, scored: int) -> History:
        table = RowTable(*(column[:, :scored] for column in self.table))
        live = table.status == Status.LIVE
        request = torch.arange(len(live), device=live.device)[:, None].where(live, NONE)
        generated, length = table.tokens.flatten(0, 1)[:, 1:], table.length.flatten().contiguous()
        return History(self.token_buffer, self.columns["prompt"], request.flatten(), generated, length)
