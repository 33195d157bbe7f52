"""The checks of arguments that several strategies take."""

import inspect
import re
from collections.abc import Collection
from typing import Any

from decodelab.decoding.greedy import Greedy
from decodelab.decoding.sampling import Sampling
from decodelab.engine.base import checks
from decodelab.engine.base.errors import no_tokenizer


def check_base(base: object, honoured: Collection[str]) -> None:
    """For a strategy that makes its own steps, and leaves only the choice of a token to `base`.

    A subclass will do if it overrides only `honoured` methods. Any other would be passed over without a word.
    """
    kind = next((kind for kind in (Greedy, Sampling) if isinstance(base, kind)), None)
    if kind is None:
        raise TypeError(f"base must be Greedy() or a Sampling(...), not {base!r}")
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        if not name.startswith("__") and name not in honoured and getattr(type(base), name) is not method:
            raise TypeError(f"base must be Greedy() or a Sampling(...), and {type(base).__name__}.{name} would not run")


def check_sampling(sampling: object) -> None:
    if not (isinstance(sampling, Sampling) and sampling.n == 1):
        raise ValueError(f"sampling must be a Sampling with n=1, not {sampling!r}")


def check_widths(num_beams: int, num_return_sequences: int) -> None:
    checks.integer("num_beams", num_beams, 1)
    if checks.integer("num_return_sequences", num_return_sequences, 1) > num_beams:
        raise ValueError(f"num_return_sequences ({num_return_sequences}) must be at most num_beams ({num_beams})")


def check_delimiter(delimiter: object) -> None:
    if not isinstance(delimiter, str) or not delimiter:
        raise ValueError(f"delimiter must be some text, not {delimiter!r}")


def check_pattern(pattern: str) -> None:
    try:
        if re.compile(pattern).groups > 1:
            raise re.error("it has several groups")
    except (re.error, TypeError) as error:
        raise ValueError(f"pattern must be a regular expression with at most one group: {error}") from error


def check_callable(name: str, function: object) -> None:
    if not callable(function):
        raise TypeError(f"{name} must be a function, or in a config name one by its _target_, not {function!r}")


def check_tokenizer(strategy: object, tokenizer: Any) -> None:
    if tokenizer is None:
        raise no_tokenizer(f"the text that {type(strategy).__name__} reads")
