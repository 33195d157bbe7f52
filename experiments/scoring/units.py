"""Figures as a person reads them. Stored numbers stay raw; every table, summary and plot spells them through here."""

import math
from collections.abc import Sequence

SHARE = "%"  # the unit of a number from 0 to 1
PREFIXED = ("FLOP", "B")  # the units that take k, M, G and so on
_PREFIXES = ("", "k", "M", "G", "T", "P", "E")
_MOST_DECIMALS = 6


def spell(
    value: float | None, low: float | None = None, high: float | None = None, unit: str = "", change: bool = False
) -> str:
    """As in `40.9 GFLOP [38.2, 44.0]`. `change` says that the value is a difference."""
    return " ".join(filter(None, parts(value, low, high, unit, change)))


def parts(
    value: float | None, low: float | None = None, high: float | None = None, unit: str = "", change: bool = False
) -> tuple[str, str]:
    """The value with its unit, and its interval on the same scale, if it has one."""
    if value is None or math.isnan(value):
        return "-", ""
    numbers = [value, low, high] if low is not None and high is not None and low < high else [value]
    if unit == SHARE:
        texts = _digits([100 * number for number in numbers], decimals=1, bounds=(0, 100))
        texts, unit = (texts, "points") if change else ([f"{text}%" for text in texts], "")
    else:
        if unit in PREFIXED:
            largest = max(*map(abs, numbers), 1)
            thousands = min(int(math.log10(largest) / 3), len(_PREFIXES) - 1)
            numbers, unit = [number / 1000**thousands for number in numbers], _PREFIXES[thousands] + unit
        texts = _digits(numbers, _decimals(numbers, significant=3 if unit else 4))
    return f"{texts[0]} {unit}".rstrip(), f"[{texts[1]}, {texts[2]}]" if texts[1:] else ""


def _decimals(numbers: Sequence[float], significant: int) -> int:
    if all(float(number).is_integer() for number in numbers):
        return 0
    return max(significant - 1 - math.floor(math.log10(max(map(abs, numbers)))), 0)


def _digits(numbers: Sequence[float], decimals: int, bounds: Sequence[float] = (0,)) -> list[str]:
    """With more decimals where an interval would seem empty, or a value would seem to be at a bound that it is not."""

    def misleads(decimals: int) -> bool:
        value, *ends = (round(number, decimals) for number in numbers)
        return (value in bounds and round(numbers[0], 12) not in bounds) or (bool(ends) and ends[0] == ends[1])

    while decimals < _MOST_DECIMALS and misleads(decimals):
        decimals += 1
    if 0 < max(map(abs, numbers)) < 10**-_MOST_DECIMALS:
        return [f"{number:.3g}" for number in numbers]
    return [f"{number:z,.{decimals}f}" for number in numbers]
