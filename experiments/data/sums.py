"""The problems of `experiment=accuracy`, and the verifier of their steps."""

import itertools
import random
import re

from decodelab import Candidate
from decodelab.engine.base import checks

_TERMS, _DIGITS = 4, range(2, 10)
_STEP = re.compile(r"([0-9]+) \+ ([0-9]+) = ([0-9]+)")


def problems(count: int = 100, seed: int = 0) -> list[dict[str, str]]:
    """Distinct sums of four numbers from 2 to 9, which take three additions."""
    sums = list(itertools.product(_DIGITS, repeat=_TERMS))
    random.Random(checks.seed(seed)).shuffle(sums)
    chosen = sums[: checks.integer("count", count, 1, len(sums))]
    return [{"prompt": " + ".join(map(str, terms)), "reference": str(sum(terms))} for terms in chosen]


def calculator(candidates: list[Candidate]) -> list[float]:
    """1 if each line is a true equation such as "7 + 5 = 12", or else 0. It reads neither the prompt nor the record."""
    return [float(all(map(_is_true, one.text.removesuffix("\n").split("\n")))) for one in candidates]


def _is_true(line: str) -> bool:
    step = _STEP.fullmatch(line)
    return step is not None and int(step[1]) + int(step[2]) == int(step[3])
