"""Sequential Monte Carlo steering (Lew et al., 2023; Loula et al., 2025)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from decodelab.decoding import scorers
from decodelab.decoding.arguments import check_callable, check_tokenizer
from decodelab.decoding.splitting import Splittable
from decodelab.engine.base import checks
from decodelab.engine.base.constants import KEEP
from decodelab.engine.inputs.bounds import Bounds
from decodelab.engine.inputs.request import Request
from decodelab.engine.protocol.branches import Branches
from decodelab.engine.protocol.host_request import HostRequest
from decodelab.engine.protocol.rows import Rows

_RESAMPLING = 1  # the purpose of its random numbers
_ROUNDING = 1e-4  # a potential of 0 or 1 often puts the effective size exactly on the threshold


@dataclass(frozen=True)
class SMC(Splittable):
    """`n` weighted samples from p(text) * exp(potential(text)) / Z, and an unbiased estimate of Z.

    Each particle draws a token, and its weight is multiplied by the change in exp(potential), and by the mass that the
    request's processors left. They are resampled when their effective number falls below `ess_threshold` * n. A
    particle that has ended is parked, and still takes part in that.

    An output's score is its log-weight. The weights add up to the estimate, whose logarithm is `extras["log_z"]`.
    """

    potential: scorers.Scorer
    n: int = 8
    ess_threshold: float = 0.5

    splittable = True

    def __post_init__(self) -> None:
        check_callable("potential", self.potential)
        checks.integer("n", self.n, 1)
        checks.within("ess_threshold", self.ess_threshold, 0, 1)

    @property
    def capturable(self) -> bool:
        return self._suits_a_graph

    def bounds(self, max_new_tokens: int) -> Bounds:
        return Bounds(rows=self.n, parked=self.n, outputs=self.n, nodes=self.n * max_new_tokens, calls_host=True)

    def row_state(self) -> Mapping[str, Tensor]:
        """A weight is summed in float64, or rounding would order the particles whose potentials have gained alike."""
        potential, log_weight = torch.tensor([0.0, -math.log(self.n)], dtype=torch.float64)
        return {"potential": potential, "log_weight": log_weight, "logprob": torch.tensor(0.0)}

    def prepare_request(self, request: Request, tokenizer: Any) -> None:
        check_tokenizer(self, tokenizer)

    def step_batch(self, rows: Rows) -> Branches:
        """Tensors are [requests, n]."""
        lane = torch.arange(self.n, device=rows.score.device)
        started = rows.length[:, :1] > 0  # until then, the prompt's row stands for all particles
        parent = lane * started
        token, log_mass = self._propose(rows, parent, lane)
        held = rows.score.gather(1, parent) > -math.inf
        log_weight = rows.row_state["log_weight"].gather(1, parent).where(held, -math.inf) + log_mass

        grows = (token != KEEP) & (log_weight > -math.inf)
        ended = ~grows | rows.ends(parent, token)
        logprob = rows.row_state["logprob"].gather(1, parent) + rows.logprob(parent, token).where(grows, 0.0)
        before = rows.row_state["potential"].gather(1, parent)
        particles = torch.stack([values.double() for values in (grows, parent, token, logprob, ended)], 2)
        potential = rows.on_host(self._potentials, particles, like=before).where(grows, before)
        log_weight = log_weight + (potential - before).where(grows, 0.0)

        log_z = log_weight.logsumexp(1, keepdim=True)
        share = log_weight.softmax(1)
        effective = 1 / share.square().sum(1, keepdim=True)
        running = (~ended & (log_weight > -math.inf)).any(1, keepdim=True)
        resamples = running & (effective < self.ess_threshold * self.n * (1 - _ROUNDING))
        kept = _systematic(share, rows.uniform(parent[:, :1], purpose=_RESAMPLING)).where(resamples, lane)
        log_weight = (log_z - math.log(self.n)).where(resamples, log_weight)

        parent, token, ended, potential, logprob = (
            x.gather(1, kept) for x in (parent, token, ended, potential, logprob)
        )
        return Branches(
            parent,
            token,
            log_weight,
            finished=(ended | log_weight.isneginf()).all(1, keepdim=True).expand_as(ended),
            parked=ended,
            row_state={"potential": potential, "log_weight": log_weight, "logprob": logprob},
            extras={"log_z": log_z.expand_as(log_weight)},
        )

    def _potentials(self, requests: list[HostRequest], particles: Tensor) -> Tensor:
        """[requests, n]. Each of the `particles` is whether it is asked about, and then as in `candidates_of`."""
        particles = particles.cpu()
        candidates = [
            candidate
            for request, own in zip(requests, particles.tolist(), strict=True)
            for candidate in scorers.candidates_of(request, [branch for asked, *branch in own if asked])
        ]
        (found,) = scorers.score_together("potential", self.potential, [candidates])
        asked = particles[..., 0]
        return torch.zeros_like(asked).masked_scatter_(asked.bool(), found)

    def _propose(self, rows: Rows, parent: Tensor, lane: Tensor) -> tuple[Tensor, Tensor]:
        """Each particle's token, or KEEP if it has ended, and the logarithm of the mass that it was drawn from."""
        live = rows.live.gather(1, parent)
        logprobs = rows.log_softmax()
        scores = rows.process(logprobs)
        token, _ = rows.draw(parent, scores, lane=lane)
        if scores is logprobs:  # there is no processor
            return token.where(live, KEEP), torch.zeros_like(live, dtype=scores.dtype)
        log_mass = scores.logsumexp(-1) - logprobs.logsumexp(-1)  # exactly 0 if nothing changed, so ties stay ties
        return token.where(live, KEEP), log_mass.gather(1, parent).where(live, 0.0)


def _systematic(share: Tensor, offset: Tensor) -> Tensor:
    """The particles at n evenly spaced points of the cumulative `share`. `offset` [requests, 1] is between 0 and 1."""
    n, total = share.shape[1], share.cumsum(1)
    points = (torch.arange(n, device=share.device) + offset.double()) / n * total[:, -1:]
    return torch.searchsorted(total, points).clamp(max=n - 1)
