"""What a strategy sees of a step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from decodelab.engine.base import checks
from decodelab.engine.base.constants import KEEP
from decodelab.engine.inputs.request import Request
from decodelab.engine.protocol.step_context import StepContext
from decodelab.engine.state.hf_order import hf_order
from decodelab.engine.state.logits import Logits
from decodelab.engine.text.spelling import continuation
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
    """Each [], in float64: the numbers that the strategy's `split_settings` took out."""
    _context: StepContext
    _batch: "Rows | None" = None  # that a single request was taken from

    @property
    def width(self) -> int:
        return self.score.shape[-1]

    @property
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

    @property
    def request(self) -> Request:
        """The request as the caller gave it. Only in `step`."""
        return self._context.spec.request

    @property
    def prompt_ids(self) -> list[int]:
        """Only in `step`."""
        return self._context.spec.prompt_ids

    @property
    def memory(self) -> Any:
        """What the strategy's `prepare_request` returned for the request. Only in `step`."""
        return self._context.spec.prepared

    def text(self, row: int, token: int = -1, *, finished: bool = False) -> str:
        """What a row adds to the prompt's text; with one more `token` unless that is KEEP. Only in `step`.

        With `finished` it is the text of an output that ends here, which is cut before a stop string.
        """
        ids = self._context.paths[row] + [int(token)] * (int(token) >= 0)
        return (
            self._context.output_text.final(ids)[0]
            if finished and self._context.output_text.stops
            else self._context.output_text.growing(ids)
        )

    def spell(self, row: int, text: str) -> list[int]:
        """The tokens that add just `text` to a row, as for `Branches.then`. Only in `step`."""
        return continuation(
            self._context.output_text.start.detokenizer, self._context.spec.prompt + self._context.paths[row], text
        )

    @property
    def layers(self) -> int:
        return self._context.hidden.shape[1] - 1

    def hidden(self, layer: int) -> Tensor:
        """[scored, hidden], in float32. As in HF, 0 is the embeddings, and `layers` or -1 comes after the last norm."""
        return self._context.hidden[self._context.logits.index, self._layer(layer)].float()

    def prompt_hidden(self, layer: int) -> Tensor:
        """[tokens, hidden]: the same for the prompt up to its last token, which is the first row. Only in `step`."""
        spec, key = self._context.spec, ("hidden", self._layer(layer))
        if key not in spec.memory:
            source, prompt = (torch.tensor(ids, device=self.score.device).long() for ids in (spec.source, spec.prompt))
            self._context.model.alone(source, prompt, states := self._context.model.empty_hidden(len(prompt)))
            spec.memory[key] = states[:-1, layer].to(torch.float32, copy=True)
        return spec.memory[key]

    def head(self, hidden: Tensor) -> Tensor:
        """[..., vocab], in float32: the model's output embeddings alone, applied to `hidden` [..., hidden]."""
        return self._context.model.head(hidden).float()

    @cached_property
    def logits(self) -> Tensor:
        """[scored, vocab]: the model's own, in float32, less any frequency and presence penalties."""
        return self._context.penalised()

    def log_softmax(self) -> Tensor:
        """[scored, vocab]: `logits.log_softmax(-1)` as a new tensor, in fewer passes."""
        return (
            self._context.penalised().log_softmax(-1)
            if self._context.pipeline.counts
            else self._context.logits.log_softmax()
        )

    def logprob(self, parent: Tensor, token: Tensor) -> Tensor:
        """[n]: the model's log-probability of each `token` [n] after the live row `parent` [n]."""
        return self._context.logits.logprob(parent, token)

    def process(self, scores: Tensor, *, inplace: bool = False) -> Tensor:
        """`scores` [scored, vocab] after the request's logit processors. With `inplace`, it may be overwritten."""
        if scores.shape != (*self._context.shape, self.vocab):
            raise ValueError(f"rows.process needs scores of the shape of rows.logits, not {list(scores.shape)}")
        if not self._context.pipeline.idle:
            scores = scores.contiguous() if inplace else scores.clone(memory_format=torch.contiguous_format)
            self._context.pipeline.process(scores.view(-1, *scores.shape[-2:]))
        return self._context.noted(scores)

    def warp(self, scores: Tensor, warp: Warp) -> Tensor:
        """`scores` [scored, vocab] over the temperature, with -inf for what top-k, top-p and min-p cut."""
        warp.check(self.score.shape[:-1], self.score.device)
        warped = warp.tempered(scores)
        if warp.cuts:
            flat = scores.reshape(-1, self.vocab)
            cut = self._context.pipeline.backend.find_cut(flat, torch.arange(len(flat), device=flat.device), warp)
            warped.masked_fill_(~cut.keeps(flat).view(scores.shape), -torch.inf)
        return self._context.noted(warped)

    def argmax(self, scores: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The token [scored] with the best of `scores` [scored, vocab] in each row, and whether there was any.

        Without `scores`, of the logits after the request's processors, which saves passes.
        """
        if (
            scores is None and self._context.untouched and "logits" not in vars(self)
        ):  # once read, they may have been edited
            best, token = self._context.logits.max()
        else:
            best, token = (self.process(self.logits, inplace=True) if scores is None else scores).max(-1)
        if scores is not None and not self._context.pipeline.guesses:
            self._context.note_nan(best, self._context.settled[..., : best.shape[-1]])
        return token, best > -torch.inf

    def draw(
        self,
        parent: Tensor,
        scores: Tensor | None = None,
        *,
        warp: Warp | None = None,
        seed: Tensor | None = None,
        lane: Tensor | int = 0,
        purpose: int = 0,
    ) -> tuple[Tensor, Tensor]:
        """A token for each `parent` [n], from the softmax of its `scores` [scored, vocab] after `warp`.

        Without `scores`, from the logits after the request's processors, which saves passes. Draws are independent
        if they differ in `seed` [n] (by default the request's), `lane` [n], `purpose` or the parent's length.
        Returns the tokens, and whether there was any to draw.
        """
        backend, warp = self._context.pipeline.backend, warp or Warp()
        warp.check(self.score.shape[:-1], self.score.device)
        parent, peak = parent.clamp(0, self._context.shape[-1] - 1), None
        if scores is not None and not self._context.pipeline.guesses:
            peak = scores.reshape(*self._context.shape, -1).amax(-1).gather(-1, parent)
            self._context.note_nan(peak, self._context.settled.gather(-1, parent))
        if scores is None and self._context.untouched:
            flat, index = self._context.logits.packed, self._context.logits.index
        else:
            scores = self.process(self._context.penalised(), inplace=True) if scores is None else scores
            if self._context.seen is not None:
                self.warp(scores, warp)
            flat = scores.reshape(self._context.shape.numel(), self.vocab)
            index = torch.arange(len(flat), device=flat.device).view(self._context.shape)
        lines, random_key = index.gather(-1, parent).flatten(), self._random_key(parent, seed, lane, purpose)
        cut = backend.find_cut(flat, lines, warp)
        token = backend.draw(flat, lines, cut, warp.temperature, random_key).view(parent.shape)
        return token.clamp(min=0), token >= 0 if peak is None else (token >= 0) & ~peak.isnan()

    def gumbel(self, *, purpose: int = 0) -> Tensor:
        """[scored, vocab]: standard Gumbel noise from the request's seed. Each row's lane is its place."""
        row = torch.arange(self._context.shape[-1], device=self.score.device).expand(self._context.shape)
        uniform = self._context.pipeline.backend.uniform(
            self._random_key(row, None, row + self._context.first_lane, purpose), self.vocab
        )
        return gumbel(uniform).view(*self._context.shape, self.vocab)

    def uniform(
        self, parent: Tensor, *, seed: Tensor | None = None, lane: Tensor | int = 0, purpose: int = 0
    ) -> Tensor:
        """[n]: a number between 0 and 1 for each `parent` [n], keyed as in `draw`."""
        return self._context.pipeline.backend.uniform(self._random_key(parent, seed, lane, purpose), 1).view(
            parent.shape
        )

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
            flat, index, shift = (
                self._context.logits.packed,
                self._context.logits.index,
                self._context.logits.normaliser,
            )
        else:
            scores = self.process(self.log_softmax(), inplace=True) if scores is None else scores
            if scores.shape[-1] != self.vocab or scores.shape[:-2] != self._context.shape[:-1] or scores.ndim < 2:
                raise ValueError(f"rows.best needs scores of the shape of rows.logits, not {list(scores.shape)}")
            flat, shift = scores.reshape(-1, self.vocab), scores.new_zeros(scores.shape[:-1], dtype=torch.float32)
            index = torch.arange(len(flat), device=flat.device).view(shift.shape)
        scored = index.shape[-1]
        base = self.score.where(self.live, -torch.inf)[..., :scored]
        lines, shift, base = (part.reshape(-1, scored) for part in (index, shift, base))
        found = self._context.pipeline.backend.top_candidates(flat, lines, shift, base, int(k))
        totals, parent, token = (part.view(*index.shape[:-1], k) for part in found)
        return totals, parent, token

    def ends(self, parent: Tensor, token: Tensor, *, ask: Tensor | None = None) -> Tensor:
        """[n]: whether appending each `token` [n] to the row `parent` [n] meets a stop rule.

        With the token KEEP, whether the row meets one as it is. With `ask` [n], the caller's `stopping_criteria`, which
        may remember what they have seen, get only the candidates that it marks.
        """
        shape = len(self._context.pipeline.table.status), parent.shape[-1]
        given = (parent, token) if ask is None else (parent, token, ask)
        ended = self._context.pipeline.ends(*(part.to(self.score.device).reshape(shape) for part in given))
        return ended.view(*self.finished.shape, shape[1])

    def extend(self, parent: Tensor, token: Tensor, wanted: Tensor, companion: str | None = None) -> "Rows":
        """In `step_batch`: the rows that appending `token` to `parent` would give, each [requests, n].

        Those not `wanted` are not live. They can be extended in turn, and have logits if a `companion` scores them.
        Its nodes are numbered from `width` on, in the order made. A branch that is the node of its own number keeps
        the companion's keys; the companion can make up for one missed token, a row's last.
        """
        if self.score.ndim == 1:
            raise RuntimeError("rows.extend works on all requests at once: call it in step_batch")
        table, first, logits = self._context.ahead.extend(
            self._context.table, self._context.first, parent, token, wanted, companion
        )
        index = torch.arange(parent.numel(), device=parent.device).view(parent.shape)
        scored = None if logits is None else Logits(self._context.pipeline.backend, logits, index)
        pipeline = replace(self._context.pipeline, table=table, guesses=True)
        context = replace(self._context, table=table, scored=scored, pipeline=pipeline, seen=None, first=first)
        return replace(self, row_state={}, _context=context)

    def companion(self, name: str) -> "Rows":
        """These rows with a companion's logits, free of penalties. It keeps up only if it is asked at every step."""
        context, batch = self._context, self._batch or self
        if context.first:
            raise RuntimeError("the rows that extend gives get a companion's logits from extend itself")
        companion_step = context.ahead.named(name)
        if (scored := companion_step.logits) is None:
            count = context.bounds.rows
            row = torch.arange(count, device=self.score.device).expand(len(batch.score), count)
            carried = batch.extend(row, torch.full_like(row, KEEP), batch.live[:, :count], name)
            scored = companion_step.logits = carried._context.logits
        if context.place is not None:
            scored = scored.of_request(context.place, context.shape[-1])
        columns = {label: column for label, column in context.pipeline.columns.items() if label != "counts"}
        pipeline = replace(context.pipeline, columns=columns)
        return replace(self, _context=replace(context, scored=scored, seen=None, pipeline=pipeline))

    def unbind(self) -> list["Rows"]:
        """In `step_batch`: each request's rows as `step` would see them. It waits for the device."""
        return list(self._singles)

    @cached_property
    def _singles(self) -> list["Rows"]:
        if self._context.specs is None:
            raise RuntimeError("a capturable strategy cannot take its rows apart, since that waits for the device")
        if self._context.first:
            raise RuntimeError("the rows that extend gives cannot be taken apart")
        batch = replace(self)  # a copy, since a cycle would keep the logits until the next collection
        counts = torch.stack([self.live.sum(-1), self.parked.sum(-1), self.finished, self.seed], -1).cpu()
        return [
            Rows(
                counts[i, 2],
                counts[i, 3],
                {name: value[i, : live + parked] for name, value in self.row_state.items()},
                {name: value[i] for name, value in self.request_state.items()},
                self.vocab,
                {name: value[i] for name, value in self.settings.items()},
                self._context.of_request(i, live, live + parked),
                batch,
            )
            for i, (live, parked, _, _) in enumerate(counts.tolist())
        ]

    def _layer(self, layer: int) -> int:
        return checks.integer("the layer", layer, -self.layers - 1, self.layers) % (self.layers + 1)

    def _random_key(self, parent: Tensor, seed: Tensor | None, lane: Tensor | int, purpose: int) -> RandomKey:
        zeros, position = torch.zeros_like(parent), self.length.gather(-1, parent.clamp(0, self.width - 1))
        seed = self.seed.to(parent.device)[..., None] if seed is None else seed
        return RandomKey((zeros + seed).flatten(), position.flatten(), (zeros + lane).flatten(), purpose)


def context_of(rows: Rows) -> StepContext:
    """For the engine, when a strategy hands it some rows."""
    return rows._context


def with_context(rows: Rows, context: StepContext) -> Rows:
    return replace(rows, _context=context)
