"""Checks on arguments, made once where they enter. Each error names the argument and what is allowed."""

import difflib
import math
from collections.abc import Collection, Iterable
from numbers import Integral, Real


def integer(name: str, value: object, least: int, most: int | None = None) -> int:
    allowed = f"an integer of at least {least}" if most is None else f"an integer from {least} to {most}"
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be {allowed}, not {value!r}")
    number = int(value)
    if number < least or (most is not None and number > most):
        raise ValueError(f"{name} must be {allowed}, not {value}")
    return number


def finite(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value}")
    return float(value)


def positive(name: str, value: object) -> float:
    if (number := finite(name, value)) <= 0:
        raise ValueError(f"{name} must be above 0, not {value}")
    return number


def within(name: str, value: object, least: float, most: float) -> float:
    if not least <= (number := finite(name, value)) <= most:
        raise ValueError(f"{name} must be from {least:g} to {most:g}, not {value}")
    return number


def seed(value: object) -> int:
    """It must fit 63 bits, with room for a sample's index."""
    return integer("seed", value, 0, 2**63 - 2**32)


def boolean(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def token_ids(name: str, value: object, least: int = 0) -> tuple[int, ...]:
    """One id, several (a list, a tensor) or None, as distinct ids in their order."""
    value = value.tolist() if hasattr(value, "tolist") else value
    several = () if value is None else value if isinstance(value, list | tuple) else [value]
    return tuple(dict.fromkeys(integer(name, token, least) for token in several))


def choice(name: str, value: object, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} must be {' or '.join(map(repr, allowed))}, not {value!r}")
    return value


def known(kind: str, names: Iterable[str], allowed: Collection[str]) -> None:
    for name in names:
        if name not in allowed:
            hint = "".join(f" (did you mean {near}?)" for near in difflib.get_close_matches(name, allowed, 1, 0.8))
            raise TypeError(f"unknown {kind} {name!r}{hint}; supported: {', '.join(allowed)}")
