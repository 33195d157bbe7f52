"""Sampled tokens against the distributions that HF would have drawn them from. docs/parity.md gives the test."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from decodelab.experiments.hf.reference import Rules

LEVEL = 1e-5  # the chance that a right sampler is called a fault
FEWEST_DRAWS = 200  # effective ones; with fewer, the statistic's tail is too far from chi-squared at that level


class Draw(NamedTuple):
    """A token's stretch of the unit interval, with the vocabulary laid along it from the likeliest."""

    before: float
    probability: float
    removed: bool  # by HF's processors or warpers
    weight: float  # the chance that two draws there differ; it must not depend on the token


def draws(rules: Rules, tokens: Sequence[int], logits: Tensor) -> Iterator[Draw]:
    """`logits` is [tokens, vocab]."""
    for step, token in enumerate(tokens):
        scores = rules(tokens[:step], logits[step].clone())
        probabilities = scores.double().softmax(-1).nan_to_num(0.0)
        own = probabilities[token]
        before = probabilities.where(probabilities > own, 0).sum() + own * (probabilities[:token] == own).sum()
        weight = 1 - probabilities.square().sum()
        yield Draw(before.item(), own.item(), bool(scores[token].isneginf()), weight.item())


def within_rounding(rules: Rules, path: Sequence[int], token: int, logits: Tensor, allowed: float) -> bool:
    """Whether HF would keep a token that it removes, were the logits [vocab] off by `allowed`. A ban stays a ban."""
    moved = (logits < logits[token]).float()  # with the token, so that the mass above it changes too
    moved[token] = 1
    return any(rules(path, logits + sign * allowed * moved)[token] > -math.inf for sign in (1, -1))


def effective(sample: Sequence[Draw]) -> int:
    """How many equally weighted draws they are worth (Kish)."""
    squares = sum(draw.weight**2 for draw in sample)
    return round(sum(draw.weight for draw in sample) ** 2 / squares) if squares else 0


def p_value(sample: Sequence[Draw]) -> float:
    """Neyman's smooth test of order four. If the draws are HF's, random points in their stretches are uniform.

    Most tokens of real text are all but certain, and without the weights their points would drown the others.
    """
    before, probability, _, weight = np.array(sample).T
    points = before + probability * np.random.default_rng(0).random(len(sample))
    sums = weight @ np.polynomial.legendre.legvander(2 * points - 1, 4)[:, 1:]
    half = (sums**2 * [3, 5, 7, 9]).sum() / (weight**2).sum() / 2
    return math.exp(-half) * float(1 + half)  # the tail of chi-squared with four degrees of freedom
