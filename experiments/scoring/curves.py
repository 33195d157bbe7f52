"""From one run of n samples for each prompt: the accuracy that each way of choosing among k of them would have."""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from decodelab.decoding.votes import Extract
from decodelab.experiments.metrics.answers import Graded, graded, pass_at
from decodelab.experiments.metrics.cost import prompt_cost
from decodelab.experiments.runs.formats import ModelSize, OutputLine
from decodelab.experiments.scoring import bootstrap
from decodelab.experiments.scoring.bootstrap import Estimate
from decodelab.experiments.scoring.tables import Row

RULES = ("pass@k", "majority@k", "best-of-k", "weighted vote")
COSTS = {"rows": "rows", "tokens_forwarded": "tokens", "flops": "flops"}  # columns, and their fields of `Compute`
_SUBSETS = 2000  # if there are more, so many are drawn
_LOGARITHMS = ("logprob", "mean_logprob")


def sizes(n: int) -> list[int]:
    """1, 2, 4, ... and n."""
    return [*(2**power for power in range((n - 1).bit_length())), n]


@functools.lru_cache(maxsize=32)
def _subsets(n: int, k: int) -> np.ndarray:
    """[subsets, n]: 1 for the k samples of each."""
    if math.comb(n, k) <= _SUBSETS:
        members = np.array(list(itertools.combinations(range(n), k)))
    else:
        members = np.random.RandomState(0).rand(_SUBSETS, n).argsort(1)[:, :k]
    chosen = np.zeros((len(members), n))
    np.put_along_axis(chosen, members, 1, axis=1)
    return chosen


def accuracies(answers: Graded, scores: np.ndarray, logarithms: bool, k: int) -> list[float]:
    """For each of `RULES`, its mean over a prompt's subsets of k samples. Ties count as a random choice.

    The weights of the vote are the `scores`, unless those are their `logarithms`.
    """
    chosen, right = _subsets(len(scores), k), np.array(answers.right)
    best = _credit(np.where(chosen, scores, -np.inf), chosen > 0, right)
    firsts = [answers.votes.index(vote) for vote in set(answers.votes) - {None}]
    if not right[firsts].any():
        return [pass_at(k, answers.right), 0.0, best, 0.0]
    ballots = np.array([[vote == answers.votes[first] for first in firsts] for vote in answers.votes], float)
    weights = np.where(chosen * ballots.sum(1), scores, -np.inf if logarithms else 0)
    if logarithms:  # relative to each subset's best, or those of long outputs would all round to 0
        weights = np.exp(weights - np.nan_to_num(weights.max(1, keepdims=True)))
    counts = chosen @ ballots  # [subsets, answers]
    majority, weighted = (_credit(totals, counts > 0, right[firsts]) for totals in (counts, weights @ ballots))
    return [pass_at(k, answers.right), majority, best, weighted]


def _credit(values: np.ndarray, present: np.ndarray, right: np.ndarray) -> float:
    """How often the highest of a subset's `values` [subsets, options] is `right` [options]."""
    best = present & np.isclose(values, values.max(1, keepdims=True), rtol=1e-12, atol=0)
    return float(((best & right).sum(1) / np.maximum(1, best.sum(1))).mean())


def score_of(output: Mapping[str, Any], name: str) -> float:
    if name == "mean_logprob":
        return float(output["logprob"] / max(1, len(output["token_ids"])))
    if name in ("logprob", "score"):
        value = output[name]
    elif name.startswith("extras."):
        value = output.get("extras", {}).get(name.removeprefix("extras."))
    else:
        raise ValueError(f"curves.score must be mean_logprob, logprob, score or extras.NAME, not {name!r}")
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"curves.score={name} must be a finite number in every output, and one has {value!r:.40}")
    return value


def _costs(line: OutputLine, size: ModelSize, share: float) -> list[float]:
    """The prompt is read once, and the rest is that `share` of what all the samples took."""
    stats = line["stats"] or {}
    if not line["outputs"]:  # as in a run's own scores
        return [math.nan] * len(COSTS)
    if "compute" not in stats or "flops" not in size:
        raise ValueError("the run has no record of its compute, since an earlier release made it; decode it again")
    once = prompt_cost(size, stats["prompt_tokens"])
    totals = [(stats["compute"][field], getattr(once, field)) for field in COSTS.values()]
    return [total - (1 - share) * max(0, total - shared) for total, shared in totals]


def curves(lines: Iterable[OutputLine], n: int, size: ModelSize, extract: Extract, score: str) -> list[Row]:
    """A row for each rule and k. The weighted vote is left out if a score that is no logarithm is negative.

    A prompt with fewer than n outputs, as one that failed, has wrong samples in place of the missing ones.
    """
    ks, logarithms, signed = sizes(n), score in _LOGARITHMS, False
    figures, answered = [], []  # [prompts, ks, rules and costs]
    for line in lines:
        outputs, missing = line["outputs"], n - len(line["outputs"])
        answers = graded(extract, [output["text"] or "" for output in outputs], line["references"])
        answered.append(answers is not None)
        if answers is not None:
            own = [score_of(output, score) for output in outputs]
            signed |= not logarithms and min(own, default=0) < 0
            whole = Graded([*answers.votes, *[None] * missing], [*answers.right, *[False] * missing])
            scores = np.array([*own, *[-np.inf] * missing])
            figures.append([accuracies(whole, scores, logarithms, k) + _costs(line, size, k / n) for k in ks])
    if not figures:
        raise ValueError("no prompt of the run has a reference with an answer")
    estimates = _means(np.array(figures), answered)
    rows = []
    for (rule, name), (place, k) in itertools.product(enumerate(RULES[:-1] if signed else RULES), enumerate(ks)):
        row: Row = {"rule": name, "setting": "k", "k": k}
        for column, estimate in zip(
            ("accuracy", *COSTS), [estimates[place][rule], *estimates[place][len(RULES) :]], strict=True
        ):
            low, high = estimate.interval
            row |= {column: estimate.value, f"{column}_low": low, f"{column}_high": high}
        rows.append(row)
    return rows


def _means(figures: np.ndarray, answered: Sequence[bool]) -> list[list[Estimate]]:
    """Over the first axis, which has the `answered` prompts. NaN leaves a prompt out."""
    draws = np.ones((1, len(figures)))
    if len(figures) >= bootstrap.FEWEST_PROMPTS:
        draws = np.concatenate([draws, *(some[:, answered] for some in bootstrap.resamples(len(answered)))])
    totals, counts = (np.tensordot(one, draws, (0, 1)) for one in (np.nan_to_num(figures), ~np.isnan(figures)))
    means = totals / np.where(counts > 0, counts, np.nan)  # [ks, figures, the run and its resamples]
    return [[Estimate(float(one[0]), one[1:]) for one in of_k] for of_k in means]
