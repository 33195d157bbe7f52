"""What a strategy sees of a step."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from decodelab.engine.base.constants import KEEP
from decodelab.engine.inputs.request import Request
from decodelab.engine.protocol.host_request import layer_number
from decodelab.engine.protocol.step_context import StepContext
from decodelab.engine.state.hf_order import hf_order
from decodelab.engine.state.logits import Logits, unbound
from decodelab.kernels.gumbel_sample import RandomKey, gumbel
from decodelab.kernels.row_table import Status
from decodelab.kernels.topk_topp import Warp


@dataclass(frozen=True, eq=False)
class Rows:
    """A request's rows: first the live ones, which the model has just scored, and then the parked ones.

    In `step` the shapes are exact: `scored` counts the live rows and `width` all of them. In `step_batch` every
    tensor has a leading [requests] axis, `scored` is `Bounds.rows`, `width` adds `Bounds.parked`, and the unused
    places have the score -inf and arbitrary logits.
    """

    finished: Tensor
    """[]: how many branches have finished so far."""
    seed: Tensor
    """[]: the request's own seed, from the call's `seed` and the request's id."""
    row_state: Mapping[str, Tensor]
    """Each [width, ...]."""
    request_state: Mapping[str, Tensor]
    vocab: int
    settings: Mapping[str, Tensor]
    """In float64: each number [] that the strategy's `split_settings` took out, and the arrays of any `Settings`."""
    _context: StepContext
    _batch: "Rows | None" = None  # that a single request was taken from

    @property
    def width(self) -> int:
        return self._context.table.score.shape[-1]

    @cached_property
    def score(self) -> Tensor:
        """[width]: what the strategy gave each row; 0 at the start."""
        return self._context.table.score

    @property
    def length(self) -> Tensor:
        """[width]: tokens generated."""
        return self._context.table.length

    @property
    def tokens(self) -> Tensor:
        """[width, more than the longest row's length]: the generated tokens, then zeros."""
        return self._context.table.tokens[..., 1:]

    @property
    def live(self) -> Tensor:
        """[width]."""
        return self._context.table.status == Status.LIVE

    @property
    def parked(self) -> Tensor:
        """[width]."""
        return self._context.table.status == Status.PARKED

    @property
    def branch(self) -> Tensor:
        """[width]: which branch of the step before each row was; -1 at the start."""
        return self._context.table.branch

    @property
    def prompt(self) -> Tensor:
        """[at least the prompt's length]: -1s, then its tokens. An encoder's input comes before the start token."""
        if not self._context.bounds.reads_prompt:
            raise RuntimeError("rows.prompt needs Bounds(reads_prompt=True)")
        return self._context.pipeline.prompt.view(*self.finished.shape, -1)

    @property
    def max_new_tokens(self) -> Tensor:
        """[]."""
        return self._context.pipeline.columns["max_new_tokens"].view(self.finished.shape)

    @property
    def stop_token_ids(self) -> Tensor:
        """[ids]: the EOS ids and other tokens that end the request, or just -1. A batch's requests have as many."""
        return self._context.pipeline.columns["stops"].view(*self.finished.shape, -1)

    # A single request's rows, as in `step`, have the members of `HostRequest`, which describes them.

    @property
    def request(self) -> Request:
        return self._context.host.request

    @property
    def prompt_ids(self) -> list[int]:
        return self._context.host.prompt_ids

    @property
    def memory(self) -> Any:
        return self._context.host.memory

    def path(self, row: int, token: int = KEEP) -> list[int]:
        return self._context.host.path(row, token)

    def text(self, row: int, token: int = KEEP, *, finished: bool = False) -> str:
        return self._context.host.text(row, token, finished=finished)

    @property
    def text_of(self) -> Callable[[list[int], bool], str]:
        return self._context.host.text_of

    def spell(self, row: int, text: str) -> list[int]:
        return self._context.host.spell(row, text)

    def prompt_hidden(self, layer: int) -> Tensor:
        return self._context.host.prompt_hidden(self._layer(layer))

    def on_host(self, function: Callable[..., Tensor], *tensors: Tensor, like: Tensor) -> Tensor:
        """`function(requests, *tensors)`, which runs at every step, even between the graphs of a capturable one.

        It gets a `HostRequest` for each request, and copies of `tensors` [requests, ...] without any padding. It
        returns a tensor [requests, ...] on any device, which comes back with the shape and dtype of `like`, and with
        zeros as padding. For a single request's rows, only `function` sees that first axis.
        """
        context, lead = self._context, self.finished.shape
        for one in (*tensors, like):
            if not isinstance(one, Tensor):
                raise TypeError(f"rows.on_host takes tensors, not {type(one).__name__}")
            if one.shape[: len(lead)] != lead:
                raise ValueError(f"rows.on_host needs tensors with a leading [requests] axis, not {list(one.shape)}")
        result = torch.zeros(like.shape, dtype=like.dtype, device=context.model.device)
        context.on_host(function, [context.sent(one) for one in tensors], result)
        return result

    @property
    def layers(self) -> int:
        return self._context.hidden.shape[1] - 1

    def hidden(self, layer: int) -> Tensor:
        """[scored, hidden], in float32. As in HF, 0 is the embeddings, and `layers` or -1 comes after the last norm."""
        return self._context.hidden[self._context.logits.index, self._layer(layer)].float()

    def head(self, hidden: Tensor) -> Tensor:
        """[..., vocab], in float32: the model's output embeddings alone, applied to `hidden` [..., hidden]."""
        return self._context.model.head(hidden).float()

    def embed(self, tokens: Tensor) -> Tensor:
        """[..., size], in float32: the model's input embeddings of `tokens` [...], as HF takes `inputs_embeds`."""
        if not isinstance(tokens, Tensor) or not torch.can_cast(tokens.dtype, torch.int64):
            raise TypeError(f"rows.embed takes a tensor of token ids, not {getattr(tokens, 'dtype', tokens)!r:.80}")
        return self._context.embeddings.of(self._context.sent(tokens, torch.int64))

    @cached_property
    def logits(self) -> Tensor:
        """[scored, vocab]: the model's own, in float32, less any frequency and presence penalties."""
        return self._dense(StepContext.penalised)

    def log_softmax(self) -> Tensor:
        """[scored, vocab]: `logits.log_softmax(-1)` as a new tensor, in fewer passes."""
        return self._dense(StepContext.log_softmax)

    def divergence(self, first: Tensor, second: Tensor) -> Tensor:
        """[...]: the Jensen-Shannon divergence between the softmaxes of two scores [..., vocab], in nats."""
        if first.shape != second.shape:
            raise ValueError(f"rows.divergence needs equal shapes, not {list(first.shape)} and {list(second.shape)}")
        flat = (scores.reshape(-1, first.shape[-1]) for scores in (first, second))
        return self._context.model.backend.jensen_shannon(*flat).view(first.shape[:-1])

    def logprob(self, parent: Tensor, token: Tensor) -> Tensor:
        """[n]: the model's log-probability of each `token` [n] after the live row `parent` [n]."""
        return self._context.logits.logprob(parent, token)

    def process(self, scores: Tensor, *, inplace: bool = False) -> Tensor:
        """`scores` [scored, vocab] after the request's logit processors. With `inplace`, it may be overwritten."""
        self._check_shape("process", scores)
        if not self._context.idle:
            scores = scores.contiguous() if inplace else scores.clone(memory_format=torch.contiguous_format)
            self._context.pipeline.process(scores.view(-1, *scores.shape[-2:]))
        return self._context.noted(scores)

    def warp(self, scores: Tensor, warp: Warp) -> Tensor:
        """`scores` [scored, vocab] over the temperature, with -inf for what top-k, top-p and min-p cut."""
        warp.check(self.score.shape[:-1], self.score.device)
        warped = warp.tempered(scores)
        if warp.cuts:
            flat = scores.reshape(-1, self.vocab)
            cut = self._context.model.backend.find_cut(flat, torch.arange(len(flat), device=flat.device), warp)
            warped.masked_fill_(~cut.keeps(flat).view(scores.shape), -torch.inf)
        return self._context.noted(warped)

    def show(self, scores: Tensor) -> Tensor:
        """Returns `scores` [scored, vocab], which now count as the processed ones for `logprobs` and `output_scores`.

        `process` and `warp` show their own results.
        """
        self._check_shape("show", scores)
        return self._context.noted(scores)

    def refuse_nan(self, scores: Tensor) -> None:
        """Fail each request that has NaN in the `scores` [scored, vocab] of a row, as `argmax` and `draw` do."""
        self._check_shape("refuse_nan", scores)
        self._note_nan(scores.amax(-1))

    def argmax(self, scores: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The token [scored] with the best of `scores` [scored, vocab] in each row, and whether there was any.

        Without `scores`, of the logits after the request's processors, which saves passes.
        """
        if scores is not None:
            best, token = scores.max(-1)
            self._note_nan(best)
        elif self._context.untouched and "logits" not in vars(self):  # once read, they may have been edited
            token, found = self._shared("argmax", lambda rows: _chosen(*rows._context.logits.max()))
            return token, found
        else:
            best, token = self.process(self.logits, inplace=True).max(-1)
        return _chosen(best, token)

    def top(self, scores: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
        """The k largest `scores` [scored, k] of each row, best first, and their tokens. It is faster than `topk`.

        None stands for the log-probabilities after the request's processors, and saves passes. A row that is not live
        has only -inf, and so have the places past a row's last token.
        """
        if scores is None and self._context.untouched:
            values, tokens = self._shared(("top", int(k)), lambda rows: rows._top(None, int(k)))
            return values, tokens
        scores = self.process(self.log_softmax(), inplace=True) if scores is None else scores
        self._check_shape("top", scores)
        return self._top(scores, int(k))

    def draw(
        self,
        parent: Tensor,
        scores: Tensor | None = None,
        *,
        warp: Warp | None = None,
        seed: Tensor | None = None,
        lane: Tensor | int = 0,
        purpose: int = 0,
        by_parent: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """A token for each `parent` [n], from the softmax of its `scores` [scored, vocab] after `warp`.

        Without `scores`, from the logits after the request's processors, which saves passes. With `by_parent`, they
        are [n, vocab], so that siblings may differ. Draws are independent if they differ in `seed` [n] (by default
        the request's), `lane` [n], `purpose` or the parent's length. Returns the tokens, and whether there was any.
        """
        context, backend, warp = self._context, self._context.model.backend, warp or Warp()
        warp.check(self.score.shape[:-1], self.score.device)
        parent = parent.clamp(0, context.shape[-1] - 1)
        if by_parent and (scores is None or scores.shape != (*parent.shape, self.vocab)):
            raise ValueError(f"rows.draw(by_parent=True) needs scores of the shape {[*parent.shape, self.vocab]}")
        if scores is None and context.untouched:
            source = context.logits
        elif scores is None:
            processed = self.process(self._dense(StepContext.penalised), inplace=True)
            source = Logits.of_scores(backend, processed)
        else:
            source = Logits.of_scores(backend, scores if by_parent else scores.reshape(*context.shape, self.vocab))
        lines = source.index if by_parent else source.index.gather(-1, parent)

        peak = None
        if scores is not None and not context.pipeline.guesses:
            peak = source.packed.amax(-1)[lines]
            context.note_nan(peak, context.settled.gather(-1, parent))
        if context.seen is not None and not by_parent:
            self.warp(source.packed.view(*context.shape, self.vocab), warp)
        lines, random_key = lines.flatten(), self._random_key(parent, seed, lane, purpose)
        cut = backend.find_cut(source.packed, lines, warp)
        token = backend.draw(source.packed, lines, cut, warp.temperature, random_key).view(parent.shape)
        return token.clamp(min=0), token >= 0 if peak is None else (token >= 0) & ~peak.isnan()

    def gumbel(self, *, purpose: int = 0) -> Tensor:
        """[scored, vocab]: standard Gumbel noise from the request's seed. Each row's lane is its place."""
        context = self._context
        row = torch.arange(context.shape[-1], device=self.score.device).expand(context.shape)
        random_key = self._random_key(row, None, row + context.first_lane, purpose)
        return gumbel(context.model.backend.uniform(random_key, self.vocab)).view(*context.shape, self.vocab)

    def uniform(
        self, parent: Tensor, *, seed: Tensor | None = None, lane: Tensor | int = 0, purpose: int = 0
    ) -> Tensor:
        """[n]: a number between 0 and 1 for each `parent` [n], keyed as in `draw`."""
        random_key = self._random_key(parent, seed, lane, purpose)
        return self._context.model.backend.uniform(random_key, 1).view(parent.shape)

    def lanes(self) -> tuple[Tensor, Tensor]:
        """Under `Bounds.lanes`: the row [Bounds.rows] that each branch of the step before made, and whether it is live.

        At the start, each has the prompt's row.
        """
        table, count = self._context.table, self._context.lanes
        status, branch = (column.reshape(-1, self.width) for column in (table.status, table.branch))
        row, running = hf_order(status, branch, count, lanes=True)
        return row.view(*self.finished.shape, count), running.view(*self.finished.shape, count)

    def best(self, scores: Tensor | None, k: int) -> tuple[Tensor, Tensor, Tensor]:
        """The k largest of `score[row] + scores[row, token]` over the live rows, best first.

        None stands for the log-probabilities after the request's processors, and saves passes.
        Returns totals, parents and tokens, each [k]. Where fewer than k exist, the rest have the total -inf.
        """
        if scores is None and self._context.untouched:
            if "score" in vars(self):  # once read, it may have been edited
                return self._best(None, int(k))
            total, parent, token = self._shared(("best", int(k)), lambda rows: rows._best(None, int(k)), by_row=False)
            return total, parent, token
        scores = self.process(self.log_softmax(), inplace=True) if scores is None else scores
        if scores.shape[-1] != self.vocab or scores.shape[:-2] != self._context.shape[:-1] or scores.ndim < 2:
            raise ValueError(f"rows.best needs scores of the shape of rows.logits, not {list(scores.shape)}")
        return self._best(scores, int(k))

    def ends(self, parent: Tensor, token: Tensor, *, ask: Tensor | None = None) -> Tensor:
        """[n]: whether appending each `token` [n] to the row `parent` [n] meets a stop rule.

        With the token KEEP, whether the row meets one as it is. With `ask` [n], the caller's `stopping_criteria`, which
        may remember what they have seen, get only the candidates that it marks.
        """
        context, lead, count = self._context, self.finished.shape, parent.shape[-1]
        given = (parent, token) if ask is None else (parent, token, ask)
        ended = context.ends(*[context.sent(part).reshape(lead.numel(), count) for part in given])
        return ended.view(*lead, count)

    def extend(self, parent: Tensor, token: Tensor, wanted: Tensor, companion: str | None = None) -> "Rows":
        """In `step_batch`: the rows that appending `token` to `parent` would give, each [requests, n].

        Those not `wanted` are not live. They can be extended in turn, and have logits if a `companion` scores them.
        Its nodes are numbered from `width` on, in the order made. A branch that is the node of its own number keeps
        the companion's keys; the companion can make up for one missed token, a row's last.
        """
        if self.score.ndim == 1:
            raise RuntimeError("rows.extend works on all requests at once: call it in step_batch")
        context = self._context
        table, first, logits = context.ahead.extend(context.table, context.first, parent, token, wanted, companion)
        backend, shape = context.model.backend, (*parent.shape, self.vocab)
        scored = None if logits is None else Logits.of_scores(backend, logits.view(shape))
        pipeline = replace(context.pipeline, table=table, guesses=True)
        context = replace(context, table=table, scored=scored, pipeline=pipeline, seen=None, first=first)
        return replace(self, row_state={}, _context=context)

    def companion(self, name: str) -> "Rows":
        """These rows with a companion's logits, free of penalties. It keeps up only if it is asked at every step."""
        context, batch = self._context, self._batch
        if batch is not None and context.place is not None:
            if name not in batch._companions:
                batch._companions[name] = batch.companion(name)
            return replace(batch._companions[name]._singles[context.place])  # with logits of its own
        if context.first:
            raise RuntimeError("the rows that extend gives get a companion's logits from extend itself")
        companion_step = context.ahead.named(name)
        if (scored := companion_step.logits) is None:
            count = context.bounds.rows
            row = torch.arange(count, device=self.score.device).expand(len(self.score), count)
            carried = self.extend(row, torch.full_like(row, KEEP), self.live[:, :count], name)
            scored = companion_step.logits = carried._context.logits
        pipeline = context.pipeline.without_counts()
        return replace(self, _context=replace(context, scored=scored, seen=None, pipeline=pipeline))

    def unbind(self) -> list["Rows"]:
        """Each request's rows as `step` would see them."""
        return [self] if self._batch is not None else list(self._singles)

    @cached_property
    def _singles(self) -> list["Rows"]:
        contexts, counts = self._context.unbind(), self._context.counts
        assert counts is not None
        batch = replace(self)  # a copy, since a cycle would keep the logits until the next collection

        def each(named: Mapping[str, Tensor], rows: Sequence[int] | None = None) -> list[dict[str, Tensor]]:
            parts = {name: unbound(values, rows) for name, values in named.items()}
            return [{name: own[place] for name, own in parts.items()} for place in range(len(contexts))]

        finished, seeds = (torch.from_numpy(numbers.copy()).unbind() for numbers in (counts.finished, counts.seed))
        row_state, request_state = each(self.row_state, counts.held.tolist()), each(self.request_state)
        settings = each(self.settings)
        return [
            Rows(finished[i], seeds[i], row_state[i], request_state[i], self.vocab, settings[i], context, batch)
            for i, context in enumerate(contexts)
        ]

    @cached_property
    def _companions(self) -> dict[str, "Rows"]:
        return {}

    @cached_property
    def _unclaimed(self) -> dict[Hashable, dict[int, Sequence[Tensor]]]:
        """What `_shared` has computed for this batch, by the places of the requests that have not taken theirs."""
        return {}

    def _shared(
        self, key: Hashable, compute: Callable[["Rows"], Sequence[Tensor]], by_row: bool = True
    ) -> Sequence[Tensor]:
        """`compute(self)`, which the first single request to ask computes for its whole batch.

        A request takes its part only once, since it may overwrite it. With `by_row`, the tensors are [scored, ...].
        """
        batch, place, counts = self._batch, self._context.place, self._context.counts
        if batch is None or place is None or counts is None:
            return compute(self)
        if key not in batch._unclaimed:
            parts = [unbound(values, counts.live.tolist() if by_row else None) for values in compute(batch)]
            batch._unclaimed[key] = dict(enumerate(zip(*parts, strict=True)))
        return batch._unclaimed[key].pop(place, None) or compute(self)

    def _dense(self, compute: Callable[[StepContext], Tensor]) -> Tensor:
        """[scored, vocab]. A batch that is mostly padding would take too much memory to be shared."""
        if self._batch is None or self._batch._is_sparse:
            return compute(self._context)
        return self._shared(compute, lambda rows: [compute(rows._context)])[0]

    @cached_property
    def _is_sparse(self) -> bool:
        counts = self._context.counts
        return counts is not None and 2 * int(counts.live.sum()) < self._context.shape.numel()

    def _best(self, scores: Tensor | None, k: int) -> tuple[Tensor, Tensor, Tensor]:
        logits, shift = self._source(scores)
        scored, lead = shift.shape[-1], shift.shape[:-1]
        base = self.score.where(self.live, -torch.inf)[..., :scored]
        lines, shift, base = (part.reshape(-1, scored) for part in (logits.index, shift, base))
        total, parent, token = logits.backend.top_candidates(logits.packed, lines, shift, base, k)
        return total.view(*lead, k), parent.view(*lead, k), token.view(*lead, k)

    def _top(self, scores: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
        logits, shift = self._source(scores)
        base = torch.zeros_like(shift).masked_fill_(~self.live[..., : shift.shape[-1]], -torch.inf)
        lines, shift, base = (part.reshape(-1, 1) for part in (logits.index, shift, base))  # each row by itself
        values, _, token = logits.backend.top_candidates(logits.packed, lines, shift, base, k)
        return values.view(*logits.index.shape, k), token.view(*logits.index.shape, k)

    def _source(self, scores: Tensor | None) -> tuple[Logits, Tensor]:
        """Where `scores` lie, and what to take off each row [scored]. None is the model's log-probabilities."""
        if scores is None:
            return self._context.logits, self._context.logits.normaliser
        nothing = scores.new_zeros(scores.shape[:-1], dtype=torch.float32)
        return Logits.of_scores(self._context.model.backend, scores), nothing

    def _check_shape(self, method: str, scores: Tensor) -> None:
        if scores.shape != (*self._context.shape, self.vocab):
            raise ValueError(f"rows.{method} needs scores of the shape of rows.logits, not {list(scores.shape)}")

    def _note_nan(self, peak: Tensor) -> None:
        if not self._context.pipeline.guesses:
            self._context.note_nan(peak, self._context.settled[..., : peak.shape[-1]])

    def _layer(self, layer: int) -> int:
        return layer_number(layer, self.layers)

    def _random_key(self, parent: Tensor, seed: Tensor | None, lane: Tensor | int, purpose: int) -> RandomKey:
        zeros, position = torch.zeros_like(parent), self.length.gather(-1, parent.clamp(0, self.width - 1))
        if (earlier := (self._batch or self)._context.pipeline.columns.get("earlier")) is not None:  # of a span
            position = position + (earlier[:, None] if self._batch is None else earlier[self._context.place])
        if seed is None:  # a single request's own is on the host
            seed = self.seed[:, None] if self._batch is None else self._batch.seed[self._context.place]
        return RandomKey((zeros + seed).flatten(), position.flatten(), (zeros + lane).flatten(), purpose)


def _chosen(best: Tensor, token: Tensor) -> tuple[Tensor, Tensor]:
    return token, best > -torch.inf


def context_of(rows: Rows) -> StepContext:
    """For the engine, when a strategy hands it some rows."""
    return rows._context


def with_context(rows: Rows, context: StepContext) -> Rows:
    return replace(rows, _context=context)
