"""Faults to plant in the engine, which a parity check must find."""

import dataclasses
import math

import torch

from decodelab import BeamHF, Greedy, Sampling
from decodelab.decoding import rejection
from decodelab.engine.models.model import PagedModel
from decodelab.engine.processors.pipeline import ProcessorPipeline


def wrong_length_penalty(monkeypatch):
    """The length counts one token too many."""
    divisor = BeamHF._divisor
    monkeypatch.setattr(BeamHF, "_divisor", lambda self, length, penalty: divisor(self, length + 1, penalty))


def shifted_position(monkeypatch):
    """Generated tokens stand one place too far from the prompt."""
    forward = PagedModel.__call__

    def shifted(self, tokens, positions, views, states, keep, *more):
        return forward(self, tokens, positions + int(keep is None), views, states, keep, *more)

    monkeypatch.setattr(PagedModel, "__call__", shifted)


def coarse_logits(monkeypatch):
    """Half-precision logits lose their last three bits."""
    forward = PagedModel.__call__

    def coarse(self, *args):
        out = forward(self, *args)
        out.view(torch.int16).bitwise_and_(-8)
        return out

    monkeypatch.setattr(PagedModel, "__call__", coarse)


def missed_ban(monkeypatch):
    monkeypatch.setattr(ProcessorPipeline, "process", lambda self, scores: None)


def hasty_stop(monkeypatch):
    step = BeamHF.step_batch
    monkeypatch.setattr(
        BeamHF, "step_batch", lambda self, rows: step(dataclasses.replace(self, early_stopping=True), rows)
    )


def second_best(monkeypatch):
    step = Greedy.step_batch

    def without_the_best(self, rows):
        rows.logits.scatter_(-1, rows.logits.argmax(-1, keepdim=True), -math.inf)
        return step(self, rows)

    monkeypatch.setattr(Greedy, "step_batch", without_the_best)


def hot_sampler(monkeypatch):
    """Without a cut, every token that it draws is one that HF could draw."""
    _warp_with(monkeypatch, lambda sampling: {"temperature": 1.5 * sampling.temperature})


def narrow_nucleus(monkeypatch):
    _warp_with(monkeypatch, lambda sampling: {"top_p": 0.7 * sampling.top_p})


def missed_top_k(monkeypatch):
    _warp_with(monkeypatch, lambda sampling: {"top_k": None})


def _warp_with(monkeypatch, changes):
    warp = Sampling._warp
    monkeypatch.setattr(Sampling, "_warp", lambda self, keep=1: warp(dataclasses.replace(self, **changes(self)), keep))


def every_draft_accepted(monkeypatch):
    monkeypatch.setattr(rejection, "accepts", lambda uniform, p, q: p > 0)


def nan_late_in_long_prompts(monkeypatch):
    forward = PagedModel.__call__

    def spoiled(self, tokens, positions, views, states, keep, *more):
        out = forward(self, tokens, positions, views, states, keep, *more)
        return out.masked_fill(positions[:, None] > 48, math.nan) if keep is None else out

    monkeypatch.setattr(PagedModel, "__call__", spoiled)


def ignored_eos(monkeypatch):
    monkeypatch.setattr(
        ProcessorPipeline,
        "ends",
        lambda self, parent, *_: self.table.length.gather(1, parent) + 1 >= self.columns["max_new_tokens"][:, None],
    )


def early_end(monkeypatch):
    ends = ProcessorPipeline.ends
    monkeypatch.setattr(
        ProcessorPipeline,
        "ends",
        lambda self, *given: ends(self, *given) | (self.table.length[:, :1] >= 1),
    )
