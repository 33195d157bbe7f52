"""Beam search of a fixed width, by the rule of HF `generate`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import torch
from torch import Tensor

from decodelab.decoding.arguments import check_widths
from decodelab.decoding.greedy import Greedy
from decodelab.decoding.sampling import Sampling
from decodelab.decoding.splitting import InSettings, Splittable, split_seed_of
from decodelab.engine.base import checks
from decodelab.engine.inputs.bounds import Bounds
from decodelab.engine.protocol.branches import Branches
from decodelab.engine.protocol.rows import Rows

_BANNED = -1e30  # some processors ban with the lowest float, and HF's pool never takes such a hypothesis
_SAFE_PENALTY = 3  # no real length overflows float32 under it; a larger one stays in its field, for `bounds` to check


@dataclass(frozen=True)
class BeamHF(Splittable):
    """A finished beam's place is refilled, and the `num_beams` best finished hypotheses form a pool.

    A hypothesis of t tokens scores its total / t ** length_penalty. Once the pool is full, the search stops:
    at once if `early_stopping` is True; if False, when the best running beam, scored at its present length, does
    not beat the pool's worst; if "never", when it could not at any length.

    With `sampling`, it is HF's beam sampling: each step's candidates are drawn without replacement from the softmax
    of the totals, to which the warped log-probabilities were added.
    """

    num_beams: int = 4
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    num_return_sequences: int = 1
    sampling: Sampling | None = field(default=None, kw_only=True)

    splittable = True

    def __post_init__(self) -> None:
        check_widths(self.num_beams, self.num_return_sequences)
        checks.finite("length_penalty", self.length_penalty)
        if not isinstance(self.early_stopping, bool) and self.early_stopping != "never":
            raise ValueError(f'early_stopping must be True, False or "never", not {self.early_stopping!r}')
        if self.sampling is not None and not (isinstance(self.sampling, Sampling) and self.sampling.n == 1):
            raise ValueError(f"sampling must be None or a Sampling with n=1, not {self.sampling!r}")

    @property
    def capturable(self) -> bool:
        return self.sampling is None or self.sampling.capturable

    def split_seed(self) -> tuple[Self, int | None]:
        return (self, None) if self.sampling is None else split_seed_of(self, "sampling")

    def split_settings(self) -> tuple[Self, Mapping[str, float]]:
        warps = self.sampling is not None and not self.sampling.neutral
        strategy, settings = self._split_settings_of("sampling") if warps else (self, {})
        if not self._gives_numbers or abs(self.length_penalty) > _SAFE_PENALTY:
            return strategy, settings
        return strategy._with(length_penalty=InSettings(0)), {**settings, "length_penalty": self.length_penalty}

    def bounds(self, max_new_tokens: int) -> Bounds:
        if abs(self.length_penalty) * math.log10(max_new_tokens) > 30:
            raise ValueError(f"length_penalty={self.length_penalty} overflows float32 at {max_new_tokens} tokens")
        return Bounds(rows=self.num_beams, outputs=self.num_return_sequences, lockstep=True)

    def request_state(self) -> Mapping[str, Tensor]:
        return {"pool": torch.full((self.num_beams,), -math.inf)}

    def step_batch(self, rows: Rows) -> Branches:
        width, length, penalty = self.num_beams, rows.length[:, :1] + 1, self._penalty(rows)
        divisor = self._divisor(length, penalty)
        if width == 1:  # HF hands this case to its greedy and sampling loop
            path = (self.sampling or Greedy()).step_batch(rows)
            return replace(path, score=(path.score / divisor).where(path.finished, path.score))

        total, parent, token = self._candidates(rows)
        total = torch.threshold(total, _BANNED, -math.inf)
        ends = rows.ends(parent, token)
        finished = ends & (torch.arange(total.shape[1], device=total.device) < width)
        running = total.masked_fill(ends | ((~ends).cumsum(1) > width), -math.inf)

        score = (total / divisor).where(finished, -math.inf)
        pool = torch.cat([rows.request_state["pool"], score], 1).topk(width).values
        worst = pool[:, -1:]  # -inf until the pool is full
        if self.early_stopping is True:
            done = worst > -math.inf
        else:
            horizon = divisor
            if self.early_stopping == "never":
                horizon = self._divisor(rows.max_new_tokens[:, None].where(penalty > 0, length), penalty)
            done = running.amax(1, keepdim=True) / horizon <= worst

        score = score.where(finished, running.masked_fill(done, -math.inf))
        return Branches(parent, token, score, finished, request_state={"pool": pool})

    def _candidates(self, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        """Totals, parents and tokens, best first: enough to leave `num_beams` if each beam's every EOS is there."""
        each = 1 + rows.stop_token_ids.shape[-1]
        if self.sampling is None:
            return rows.best(None, each * self.num_beams)

        logprobs = rows.process(rows.log_softmax(), inplace=True)
        warped = self.sampling.warped(rows, logprobs, keep=each)
        noisy, parent, token = rows.best(warped + rows.gumbel(), each * self.num_beams)
        total = rows.score.gather(1, parent) + warped.flatten(1).gather(1, parent * rows.vocab + token)
        total, order = total.masked_fill(noisy.isneginf(), -math.inf).sort(descending=True, stable=True)
        return total, parent.gather(1, order), token.gather(1, order)

    def _penalty(self, rows: Rows) -> Tensor:
        """[requests, 1], in float64."""
        if isinstance(self.length_penalty, InSettings):
            return rows.settings["length_penalty"][:, None]
        return rows.length.new_full((len(rows.length), 1), float(self.length_penalty), dtype=torch.float64)

    def _divisor(self, length: Tensor, penalty: Tensor) -> Tensor:
        return (length**penalty).float()
