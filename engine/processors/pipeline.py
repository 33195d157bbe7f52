"""The logit processors and stop rules of the requests in a step. HF's order is stated here, and only here."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from decodelab.engine.processors.interludes import Interludes
from decodelab.engine.processors.params import NONE, kind_of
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
    interludes: Interludes | None  # if the requests call Python
    guesses: bool = False  # whether the rows are ones that their requests may never take

    def of_request(self, request: int, width: int) -> "ProcessorPipeline":
        columns, table = self._singles[request]
        if width < self.table.status.shape[1]:
            table = RowTable(*(column[:, :width] for column in table))
        interludes = self.interludes and replace(self.interludes, own=table, job=request)
        return ProcessorPipeline(self.backend, self.token_buffer, columns, self.most_groups, table, interludes)

    @cached_property
    def _singles(self) -> list[tuple[dict[str, Tensor], RowTable]]:
        """Each tensor is split once for all the requests."""
        columns = zip(*(column.split(1) for column in self.columns.values()), strict=True)
        tables = map(RowTable._make, zip(*(column.split(1) for column in self.table), strict=True))
        return [(dict(zip(self.columns, own, strict=True)), table) for own, table in zip(columns, tables, strict=True)]

    @property
    def counts(self) -> bool:
        """Whether any request has a frequency or presence penalty."""
        return bool(self._named("counts"))

    def without_counts(self) -> "ProcessorPipeline":
        counts = self._named("counts")
        return replace(self, columns={name: column for name, column in self.columns.items() if name not in counts})

    @property
    def idle(self) -> bool:
        """Whether neither `penalise` nor `process` would change anything."""
        return "prompt" not in self.columns and not self._processes_on_host

    @property
    def _processes_on_host(self) -> bool:
        kinds = self.interludes and self.interludes.current.callbacks.kinds
        return bool(kinds and (kinds.constrain or kinds.process))

    @property
    def prompt(self) -> Tensor:
        """[requests, width]: the prompts that the strategy reads, padded on the left with NONE."""
        start, size = self.columns["text"].split(1, 1)
        place = size + torch.arange(-self.most_groups["text"], 0, device=start.device)
        return self.token_buffer[start + place.clamp(min=0)].long().masked_fill_(place < 0, NONE)

    def penalise(self, logits: Tensor) -> None:
        """The frequency and presence penalties, in place on the contiguous `logits` [requests, scored, vocab]."""
        for name in self._named("counts"):
            history, penalties = self._history(logits.shape[1]), self.columns[name].view(torch.float64)
            if (earlier := self.columns.get(name.replace("counts", "counted"))) is not None:
                history = history._replace(prompt=earlier)
            self.backend.penalise(logits.flatten(0, 1), history, penalties, earlier is not None)

    def process(self, scores: Tensor) -> None:
        """The other processors, in place on the contiguous `scores` [requests, scored, vocab]."""
        backend, columns, flat, scored = self.backend, self.columns, scores.flatten(0, 1), scores.shape[1]
        history = self._history(scored) if "prompt" in columns else None

        def words(kind: str) -> None:
            if history:
                for name in self._named(kind):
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
        interludes = self.interludes if self._processes_on_host else None
        for part in self._depths(scores):
            if history and part is not self:
                history = part._history(scored)
            # The guesses at which a callback fails. They are emptied last, since a later rule may lift a ban.
            lost = torch.zeros_like(scores[..., 0], dtype=torch.bool) if part.guesses and interludes else None
            if interludes:
                interludes.constrain(part.table, scores, lost)
            force("forced_first", 0, part.table)
            if "forced_last" in columns:
                force("forced_last", columns["max_new_tokens"][:, None] - 1, part.table)
            words("suppress_tokens")
            words("begin_suppress_tokens")
            if interludes:
                interludes.process(part.table, scores, lost)
            if lost is not None:
                scores.masked_fill_(lost[..., None], -torch.inf)

    def ends(self, parent: Tensor, token: Tensor, ask: Tensor | None = None, first: int = 0) -> Tensor:
        """Whether each candidate [requests, n] meets a stop rule. A negative token leaves its parent as it is.

        Without interludes, the candidates may be those of only some requests, from `first` on.
        """
        table, columns, candidates = self.table, self.columns, (parent, token, first)
        ended = self.backend.ends(table.tokens, table.length, columns["stops"], columns["max_new_tokens"], *candidates)
        for name in self._named("stop_strings"):
            ended |= self.backend.completes(table.tokens, table.length, self.token_buffer, columns[name], *candidates)
        if self.interludes:
            self.interludes.stop(table, ended, parent, token, ask)
        return ended

    def _named(self, kind: str) -> list[str]:
        """Its columns of that kind: the requests' own, and those of their spans."""
        return [name for name in self.columns if name.startswith(kind) and kind_of(name) == kind]

    def _depths(self, scores: Tensor) -> Iterator["ProcessorPipeline"]:
        """The rows in parts, of which each is processed before the next is made.

        A guess that the final `scores` before it ban leads nowhere, and the caller's grammar may have no state for it.
        So it is in no part, and is left without a token. A request without such callbacks is all in the first part.
        """
        guarded = self.interludes.guarded if self.interludes else []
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

    def _history(self, scored: int) -> History:
        table = RowTable(*(column[:, :scored] for column in self.table))
        live = table.status == Status.LIVE
        request = torch.arange(len(live), device=live.device)[:, None].where(live, NONE)
        generated, length = table.tokens.flatten(0, 1)[:, 1:], table.length.flatten().contiguous()
        return History(self.token_buffer, self.columns["prompt"], request.flatten(), generated, length)
