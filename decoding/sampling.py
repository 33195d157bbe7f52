"""Ancestral sampling, with HF's warpers."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor
from transformers import EpsilonLogitsWarper, EtaLogitsWarper, TypicalLogitsWarper

from decodelab.decoding.splitting import InSettings, Splittable
from decodelab.engine.base import checks
from decodelab.engine.inputs.bounds import Bounds
from decodelab.engine.protocol.branches import Branches
from decodelab.engine.protocol.rows import Rows, Warp

_SETTINGS = "temperature", "top_k", "top_p", "min_p"
_TRUNCATION = 4  # the purpose of its random numbers


@dataclass(frozen=True)
class Sampling(Splittable):
    """`n` independent samples that share their prompt. The score is each one's log-probability under the model.

    With a `seed`, sample i is drawn from seed + i, and so equals a lone sample with that seed. The rules act in the
    order of the fields. `truncation` takes min-p's place: it gets the scores [rows, vocab] after the temperature,
    top-k and top-p, and returns them with -inf for what it cuts. If it has a parameter `uniform`, that gets a seeded
    random number [rows] between 0 and 1 for each row.
    """

    n: int = 1
    seed: int | None = None
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    truncation: Callable[..., Tensor] | None = field(default=None, kw_only=True)
    typical_p: float = field(default=1.0, kw_only=True)
    epsilon_cutoff: float = field(default=0.0, kw_only=True)
    eta_cutoff: float = field(default=0.0, kw_only=True)

    splittable = True

    def __post_init__(self) -> None:
        checks.integer("n", self.n, 1)
        if self.seed is not None:
            checks.seed(self.seed)
        if self.top_k is not None:
            checks.integer("top_k", self.top_k, 0)
        checks.within("temperature", self.temperature, 0, 1e30)
        for name in ("top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"):
            checks.within(name, getattr(self, name), 0, 1)
        for name, excluded in ("typical_p", 0), ("epsilon_cutoff", 1), ("eta_cutoff", 1):
            if getattr(self, name) == excluded:
                raise ValueError(f"{name} must not be {excluded}, which would leave no token")
        if self.truncation is not None and not callable(self.truncation):
            raise TypeError(f"truncation must be a function from scores to scores, not {self.truncation!r}")
        if self.truncation is not None and self.min_p:
            raise ValueError("truncation takes the place of min_p; give only one of them")

    @property
    def capturable(self) -> bool:
        """Whether all its rules are in the fused kernels."""
        return self.truncation is None and self.typical_p == 1 and not self.epsilon_cutoff and not self.eta_cutoff

    @property
    def neutral(self) -> bool:
        """Whether it is known to have no rule, so that `warped` costs nothing. `split_settings` gives that up."""
        return self.capturable and not isinstance(self.temperature, InSettings) and self._warp() == Warp()

    def split_seed(self) -> tuple[Self, int | None]:
        return (self, None) if self.seed is None else (replace(self, seed=None), self.seed)

    def split_settings(self) -> tuple[Self, Mapping[str, float]]:
        """The temperature and the cuts in use. Requests that use other cuts step apart, and pay only for their own."""
        if not self._gives_numbers:
            return self, {}
        warp = self._warp()
        settings = {name: float(number) for name, number in {"temperature": warp.temperature, **warp.cuts}.items()}
        return self._with(temperature=InSettings(1), top_k=None, top_p=1.0, min_p=0.0), settings

    def one_sample(self) -> Self | None:
        return self._with(n=1) if self.splittable else None

    def bounds(self, max_new_tokens: int) -> Bounds:
        return Bounds(rows=self.n, outputs=self.n, shrinks=True, lanes=True, independent=self.splittable)

    def step_batch(self, rows: Rows) -> Branches:
        return self.follow(rows)

    def follow(self, rows: Rows, scores: Tensor | None = None) -> Branches:
        """A step by `scores` [requests, n, vocab], which stand for the processed logits."""
        parent, running = rows.lanes()  # [requests, n]
        seed = rows.seed[:, None] + torch.arange(self.n, device=parent.device)
        token, found = self.choose(rows, parent, seed, scores)
        score = (rows.score.gather(1, parent) + rows.logprob(parent, token)).where(running & found, -math.inf)
        return Branches(parent, token, score, finished=rows.ends(parent, token))

    def choose(self, rows: Rows, parent: Tensor, seed: Tensor, scores: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """A token after each `parent`, and whether there was any."""
        if self.capturable:
            return rows.draw(parent, scores, warp=self._warp_of(rows), seed=seed)
        scores = rows.process(rows.logits, inplace=True) if scores is None else scores
        if not self._draws_to_truncate:
            return rows.draw(parent, self.warped(rows, scores), seed=seed)

        # Samples that still share a row cut it differently, each by its own seed.
        warped = rows.warp(scores, self._warp_of(rows))
        own = warped.take_along_dim(parent[..., None], -2)
        uniform = rows.uniform(parent, seed=seed, purpose=_TRUNCATION)
        own = self._truncated(own, rows.live.gather(-1, parent), uniform)
        if parent.shape[-1]:
            rows.show(own.take_along_dim(_own_draw(rows, parent, warped.shape[-2])[..., None], -2))
        return rows.draw(parent, own, seed=seed, by_parent=True)

    def tempered(self, rows: Rows, scores: Tensor) -> Tensor:
        """`scores` [..., scored, vocab] after the temperature alone."""
        return self._warp_of(rows).tempered(scores)

    def warped(self, rows: Rows, scores: Tensor, keep: int = 1, *, seed: Tensor | None = None) -> Tensor:
        """`scores` [..., scored, vocab] after all the rules, of which HF's leave at least `keep` tokens.

        A truncation's random numbers come from each row's `seed`; by default, from the request's and the row's place.
        """
        if self.neutral:
            return scores
        scores = rows.warp(scores, self._warp_of(rows, keep))
        if self.capturable:
            return scores
        live, uniform = rows.live[..., : scores.shape[-2]], None
        if self._draws_to_truncate:
            row = torch.arange(live.shape[-1], device=live.device).expand_as(live)
            uniform = rows.uniform(row, seed=seed, lane=row if seed is None else 0, purpose=_TRUNCATION)
        return rows.show(self._truncated(scores, live, uniform, keep))

    def _truncated(self, scores: Tensor, live: Tensor, uniform: Tensor | None, keep: int = 1) -> Tensor:
        """The rules that are not in the kernels, in place on `scores` [..., n, vocab]. The others are [..., n]."""
        sound = live & scores.amax(-1).isfinite()
        values = scores[sound]
        if self.truncation is not None and len(values):
            cut = self.truncation(values) if uniform is None else self.truncation(values, uniform=uniform[sound])
            if not isinstance(cut, Tensor) or cut.shape != values.shape or not cut.is_floating_point():
                raise ValueError("truncation must return scores of the shape that it gets, with -inf for what it cuts")
            values = cut.to(values.dtype)
        for rule, value, off in (
            (TypicalLogitsWarper, self.typical_p, 1),
            (EpsilonLogitsWarper, self.epsilon_cutoff, 0),
            (EtaLogitsWarper, self.eta_cutoff, 0),
        ):
            if value != off and (some := values.amax(-1).isfinite()).any():
                values[some] = rule(value, min_tokens_to_keep=keep)(None, values[some])
        return scores.index_put_((sound,), values)

    @property
    def _draws_to_truncate(self) -> bool:
        function = self.truncation.forward if isinstance(self.truncation, torch.nn.Module) else self.truncation
        try:
            return function is not None and "uniform" in inspect.signature(function).parameters
        except ValueError:  # a built-in function may have no signature
            return False

    def _warp_of(self, rows: Rows, keep: int = 1) -> Warp:
        """With each request's own numbers, if `split_settings` took them out."""
        if not isinstance(self.temperature, InSettings):
            return self._warp(keep)
        numbers: dict[str, Any] = {name: rows.settings[name] for name in _SETTINGS if name in rows.settings}
        return Warp(**numbers, keep=keep)

    def _warp(self, keep: int = 1) -> Warp:
        """A temperature of 0 is greedy decoding: a top-p of 0 leaves just the likeliest token."""
        if self.temperature == 0:
            return Warp(top_p=0.0, keep=keep)
        return Warp(float(self.temperature), int(self.top_k or 0), float(self.top_p), float(self.min_p), keep)


def _own_draw(rows: Rows, parent: Tensor, scored: int) -> Tensor:
    """[..., scored]: which of `parent` [..., n] names each row. Among several, it is the one in the row's own lane."""
    row, place = (torch.arange(size, device=parent.device) for size in (scored, parent.shape[-1]))
    names = parent[..., None, :] == row[:, None]
    return (names * (1 + (rows.branch[..., :scored, None] == place))).argmax(-1)
