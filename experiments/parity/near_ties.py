"""Where two searches first decided differently, and how close that decision was on the reference model."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from decodelab import BeamHF, Trace
from decodelab.experiments.hf.reference import Path


class Recorder:
    """An HF logits processor that changes nothing, and notes each step's beams and best candidates."""

    def __init__(self, prompt_length: int, candidates: int) -> None:
        self._start, self._candidates = prompt_length, candidates
        self.beams: list[set[Path]] = []
        self.totals: list[dict[Path, float]] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        known = self.totals[-1] if self.totals else {(): 0.0}
        paths = [tuple(row) for row in input_ids[:, self._start :].tolist()]
        beams = [path for path in dict.fromkeys(paths) if path in known]  # without HF's dead duplicates
        self.totals.append({})
        if not beams:
            self.beams.append(set())
            return scores
        logprobs = scores.log_softmax(-1) if len(scores) == 1 else scores  # the greedy loop passes logits
        beam_rows = [paths.index(path) for path in beams]
        totals = logprobs[beam_rows] + scores.new_tensor([known[path] for path in beams])[:, None]
        best = totals.flatten().topk(min(self._candidates, totals.numel()))
        rows, tokens = (part.tolist() for part in torch.unravel_index(best.indices, totals.shape))
        found = zip(rows, tokens, best.values.tolist(), strict=True)
        self.beams.append(set(beams))
        self.totals[-1] = {(*beams[row], token): total for row, token, total in found if total > -math.inf}
        return scores


class SwappedPaths(NamedTuple):
    ours: Path  # what we went on with
    hf: Path  # and what HF did in its place


class _Step(NamedTuple):
    """What one step of our search decided."""

    kept: set[Path]
    finished: set[Path]


class Decision(NamedTuple):
    step: int  # from 1
    what: str
    margin: float
    scale: float  # the size of the scores compared
    divisor: float = 1.0  # what the totals were divided by to give those scores
    swapped: SwappedPaths | None = None


def first_difference(
    trace: Trace | None,
    ours: Sequence[Path],
    theirs: Sequence[Path],
    hf: Recorder,
    beam: BeamHF,
    limit: int,
    ends: Callable[[Path], bool],
) -> Decision:
    """The margin is the widest gap that our decision jumped, so a tie elsewhere in the step excuses nothing."""
    width = beam.num_beams

    def score(path: Path) -> float:
        known = hf.totals[len(path) - 1] if 0 < len(path) <= len(hf.totals) else {}
        return known.get(path, -math.inf) / len(path) ** beam.length_penalty

    pool: list[Path] = []
    assert trace is not None or width == 1
    decisions = _decisions(trace) if trace is not None and width > 1 else _decisions_along(ours[0])
    steps = zip(decisions, hf.totals, [*hf.beams[1:], set()], strict=False)
    for step, (decided, totals, their_kept) in enumerate(steps, 1):
        kept, finished = decided.kept, decided.finished
        # HF's order among equal totals shows only in what it went on with, or returned.
        ranked = sorted(totals, key=lambda path: (-totals[path], path not in theirs, ends(path)))
        first = set(ranked[:width])
        their_finished = set(filter(ends, first))
        if finished != their_finished:
            last_in, first_out = (totals[ranked[min(i, len(ranked) - 1)]] for i in (width - 1, width))
            gaps = [totals[path] - first_out for path in their_finished - finished]
            gaps += [last_in - totals.get(p, -math.inf) if ends(p) else math.inf for p in finished - their_finished]
            return Decision(step, "which hypotheses finish", max(gaps), last_in)

        pool = sorted([*pool, *finished], key=score, reverse=True)[:width]
        if bool(kept) != bool(their_kept):
            if len(pool) < width or width == 1 or beam.early_stopping is True:
                return Decision(step, "when to stop", math.inf, 0.0)
            longest = beam.early_stopping == "never" and beam.length_penalty > 0
            divisor = (limit if longest else step) ** beam.length_penalty
            best = max((totals[path] for path in ranked if not ends(path)), default=-math.inf) / divisor
            return Decision(step, "when to stop", abs(best - score(pool[-1])), score(pool[-1]), divisor)

        if kept != their_kept:
            dropped = max((totals[path] for path in their_kept - kept), default=math.inf)
            taken = min((totals.get(path, -math.inf) for path in kept - their_kept), default=-math.inf)
            swapped = None
            if kept - their_kept and their_kept - kept:
                worst = min(kept - their_kept, key=lambda path: totals.get(path, -math.inf))
                swapped = SwappedPaths(ours=worst, hf=max(their_kept - kept, key=totals.__getitem__))
            return Decision(step, "which tokens go on", dropped - taken, totals[ranked[0]], swapped=swapped)

    if len(ours) != len(theirs):
        return Decision(len(hf.totals), "how many outputs there are", math.inf, 0.0)
    gap, path = max((abs(score(mine) - score(other)), other) for mine, other in zip(ours, theirs, strict=True))
    return Decision(len(hf.totals), "the final ranking", gap, score(path), len(path) ** beam.length_penalty)


def _decisions_along(path: Path) -> Iterator[_Step]:
    """A lone path's decisions are its tokens, however many of them a step made."""
    for size in range(1, len(path)):
        yield _Step(kept={path[:size]}, finished=set())
    yield _Step(kept=set(), finished={path})
    yield _Step(kept=set(), finished=set())


def _decisions(trace: Trace) -> list[_Step]:
    """With an empty step after the last, in which HF may still go on."""
    paths: list[Path] = []
    steps = [_Step(kept=set(), finished=set()) for _ in range(trace.step[-1] + 2)]
    for step, parent, token, fate in zip(trace.step, trace.parent, trace.token.tolist(), trace.fate, strict=True):
        path = (*paths[parent], token) if parent >= 0 else (token,)
        paths.append(path)
        (steps[step].finished if fate == "finished" else steps[step].kept).add(path)
    return steps
