"""What a strategy sees of a step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from decodelab.engine.job import Job
from decodelab.engine.logits import Logits
from decodelab.engine.processors import Rules
from decodelab.engine.request import Request
from decodelab.engine.table import Fate, RowTable
from decodelab.kernels.candidates import top_candidates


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
    _table: RowTable
    _logits: Logits
    _rules: Rules
    _chain: int
    _jobs: Sequence[Job] | None

    @property
    def width(self) -> int:
        return self.score.shape[-1]

    @property
    def vocab(self) -> int:
        return self._logits.packed.shape[-1]

    @property
    def score(self) -> Tensor:
        """[width]: what the strategy gave each row; 0 at the start."""
        return self._table.score

    @property
    def length(self) -> Tensor:
        """[width]: tokens generated."""
        return self._table.length

    @property
    def tokens(self) -> Tensor:
        """[width, at least max_new_tokens]: the generated tokens, then zeros."""
        return self._table.tokens[..., 1:]

    @property
    def live(self) -> Tensor:
        """[width]."""
        return self._table.fate == Fate.LIVE

    @property
    def parked(self) -> Tensor:
        """[width]."""
        return self._table.fate == Fate.PARKED

    @property
    def max_new_tokens(self) -> Tensor:
        """[]."""
        return self._rules.max_new_tokens

    @property
    def eos_token_ids(self) -> Tensor:
        """[ids], padded with -1."""
        return self._rules.eos

    @property
    def request(self) -> Request:
        """The request as the caller gave it. Only in `step`."""
        return self._job.request

    @property
    def prompt_ids(self) -> list[int]:
        """Only in `step`."""
        return self._job.prompt

    @cached_property
    def logits(self) -> Tensor:
        """[scored, vocab]: the model's own, in float32."""
        return self._logits.dense()

    def log_softmax(self) -> Tensor:
        """[scored, vocab]: `logits.log_softmax(-1)` as a new tensor, in fewer passes."""
        return self._logits.log_softmax()

    def logprob(self, parent: Tensor, token: Tensor) -> Tensor:
        """[n]: the model's log-probability of each `token` [n] after the live row `parent` [n]."""
        return self._logits.logprob(parent, token)

    def process(self, scores: Tensor, *, inplace: bool = False) -> Tensor:
        """`scores` [scored, vocab] after the request's logit processors. With `inplace`, it may be overwritten."""
        return self._rules.process(scores, self.length[..., : scores.shape[-2]], inplace)

    def best(self, scores: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
        """The k largest of `score[row] + scores[row, token]` over the live rows, best first.

        Returns totals, parents and tokens, each [k]. Where fewer than k exist, the rest have the total -inf.
        """
        scored = scores.shape[-2]
        base = self.score.where(self.live, -torch.inf)
        found = top_candidates(scores.reshape(-1, scored, self.vocab), base[..., :scored].reshape(-1, scored), k)
        totals, parent, token = (part.view(*scores.shape[:-2], k) for part in found)
        return totals, parent, token

    def ends(self, parent: Tensor, token: Tensor) -> Tensor:
        """[n]: whether appending each `token` [n] to the row `parent` [n] meets a stop rule.

        With the token KEEP, whether the row meets one as it is.
        """
        parent = parent.clamp(0, self.width - 1)
        length, grows = self.length.gather(-1, parent), token >= 0
        last = self._table.tokens.gather(-1, self.length[..., None])[..., 0].where(self.length > 0, -1)
        return self._rules.ends(token.where(grows, last.gather(-1, parent)), length + grows)

    def unbind(self) -> list["Rows"]:
        """In `step_batch`: each request's rows as `step` would see them. It waits for the device."""
        if self._jobs is None:
            raise RuntimeError("a capturable strategy cannot take its rows apart, since that waits for the device")
        counts = torch.stack([self.live.sum(-1), self.parked.sum(-1), self.finished, self.seed], -1).cpu()
        return [
            Rows(
                counts[i, 2],
                counts[i, 3],
                {name: value[i, : live + parked] for name, value in self.row_state.items()},
                {name: value[i] for name, value in self.request_state.items()},
                RowTable(*(column[i, : live + parked] for column in self._table)),
                self._logits.of_request(i, live),
                self._rules.of_request(i),
                self._chain,
                self._jobs[i : i + 1],
            )
            for i, (live, parked, _, _) in enumerate(counts.tolist())
        ]

    @property
    def _job(self) -> Job:
        if self._jobs is None or self.score.ndim > 1:
            raise RuntimeError("this belongs to one request: read it in step, or from rows.unbind()")
        return self._jobs[0]
