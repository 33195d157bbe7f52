"""Which strategies can be the `base` of one that makes its own steps and leaves only the choice of a token to it."""

import inspect
from collections.abc import Collection

from decodelab.decoding.greedy import Greedy
from decodelab.decoding.sampling import Sampling


def check_base(base: object, honoured: Collection[str]) -> None:
    """A subclass will do if it overrides only `honoured` methods. Any other would be passed over without a word."""
    kind = next((kind for kind in (Greedy, Sampling) if isinstance(base, kind)), None)
    if kind is None:
        raise TypeError(f"base must be Greedy() or a Sampling(...), not {base!r}")
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        if not name.startswith("__") and name not in honoured and getattr(type(base), name) is not method:
            raise TypeError(f"base must be Greedy() or a Sampling(...), and {type(base).__name__}.{name} would not run")
