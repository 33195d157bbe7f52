"""How the built-in strategies give the engine their seeds, samples and numbers, and which subclasses still may."""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self, TypeVar

from decodelab.engine.protocol.strategy import Strategy, identity

S = TypeVar("S", bound=Strategy)


def split_seed_of(strategy: S, name: str) -> tuple[S, int | None]:
    """`split_seed` for a dataclass whose seed is that of the strategy in its field `name`."""
    part = getattr(strategy, name)
    unseeded, seed = part.split_seed()
    return strategy if unseeded is part else replace(strategy, **{name: unseeded}), seed  # type: ignore[type-var]


class InSettings(float):
    """Stands in a field whose number is in `rows.settings`. As a float, it passes the constructor's checks."""


class Splittable(Strategy):
    """A strategy that the engine may step a sample at a time, and with its numbers in `rows.settings`.

    A subclass that overrides a method may couple its samples or read its own fields. It therefore stays whole, unless
    it sets `splittable = True` itself. If it overrides only methods that take no part in a step, its samples may still
    run alone, but it keeps its numbers.
    """

    splittable: ClassVar[bool] = True
    _gives_numbers: ClassVar[bool] = True
    _outside_steps: ClassVar[tuple[str, ...]] = ("prepare_request", "select_outputs")

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "splittable" in vars(cls):
            cls._gives_numbers = cls.splittable
            return
        parent = next(base for base in cls.__mro__[1:] if issubclass(base, Splittable))
        overridden = {name for name, method in parent._methods().items() if getattr(cls, name) is not method}
        cls.splittable = parent.splittable and overridden.issubset(parent._outside_steps)
        cls._gives_numbers = parent._gives_numbers and not overridden

    @classmethod
    def _methods(cls) -> dict[str, object]:
        methods = inspect.getmembers(cls, lambda member: inspect.isfunction(member) or isinstance(member, property))
        fields = getattr(cls, "__dataclass_fields__", ())
        return {name: method for name, method in methods if name not in fields and not name.startswith("__")}

    @property
    def _suits_a_graph(self) -> bool:
        """A subclass's own methods have promised nothing, and a graph is found again by equality and a hash."""
        declared = getattr(self, "__dataclass_params__", None)
        return bool(self._gives_numbers and declared and declared.eq and identity(self) is not None)

    def _split_settings_of(self, name: str) -> tuple[Self, Mapping[str, float]]:
        """`split_settings` for the strategy in the field `name`."""
        if not self._gives_numbers:
            return self, {}
        part, settings = getattr(self, name).split_settings()
        return (self._with(**{name: part}), settings) if settings else (self, {})

    def _with(self, **fields: Any) -> Self:
        """A copy with other `fields`. Unlike `dataclasses.replace`, it runs no constructor, which may be a user's."""
        changed = copy.copy(self)
        for name, value in fields.items():
            object.__setattr__(changed, name, value)
        return changed
