"""How the built-in strategies give the engine their samples and their numbers, and which subclasses still may."""

import copy
import inspect
from typing import Any, ClassVar, Self

from decodelab.engine.protocol.strategy import Strategy


class Splittable(Strategy):
    """A strategy that the engine may step a sample at a time, and with its numbers in `rows.settings`.

    A subclass that overrides a method may couple its samples or read its own fields. It therefore stays whole, unless
    it sets `splittable = True` itself, or overrides only methods that take no part in a step.
    """

    splittable: ClassVar[bool] = True
    _outside_steps: ClassVar[tuple[str, ...]] = ("prepare_request", "select_outputs")

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "splittable" not in vars(cls):
            parent = next(base for base in cls.__mro__[1:] if issubclass(base, Splittable))
            inherits = all(getattr(cls, name) is method for name, method in parent._stepping_methods().items())
            cls.splittable = parent.splittable and inherits

    @classmethod
    def _stepping_methods(cls) -> dict[str, object]:
        methods = inspect.getmembers(cls, lambda member: inspect.isfunction(member) or isinstance(member, property))
        exempt = {*cls._outside_steps, *getattr(cls, "__dataclass_fields__", ())}
        return {name: method for name, method in methods if name not in exempt and not name.startswith("__")}

    def _with(self, **fields: Any) -> Self:
        """A copy with other `fields`. Unlike `dataclasses.replace`, it runs no constructor, which may be a user's."""
        changed = copy.copy(self)
        for name, value in fields.items():
            object.__setattr__(changed, name, value)
        return changed
