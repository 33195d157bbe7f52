"""Fields that cost Python for every token, and are therefore computed only when somebody reads them."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

T = TypeVar("T")


class _Deferred:
    __slots__ = ("compute",)

    def __init__(self, compute: Callable[[], object]) -> None:
        self.compute = compute

    def __reduce__(self) -> tuple[Callable[[Any], Any], tuple[object]]:
        """A pickle or a deep copy holds the value itself."""
        return _itself, (self.compute(),)


def _itself(value: T) -> T:
    return value


def deferred(compute: Callable[[], T]) -> T:
    """Stands for `compute()` as the value of a `deferrable` field."""
    return cast(T, _Deferred(compute))


def replaced(instance: T, **changes: object) -> T:
    """As `dataclasses.replace`, which would read the deferred fields."""
    return type(instance)(**vars(instance) | changes)


def deferrable(name: str) -> Callable[[type[T]], type[T]]:
    """Above `@dataclass`: lets the field `name` be given a `deferred` value, which its first reading computes."""

    def read(self: object) -> object:
        if isinstance(value := vars(self)[name], _Deferred):
            value = vars(self)[name] = value.compute()
        return value

    def write(self: object, value: object) -> None:
        vars(self)[name] = value

    def install(cls: type[T]) -> type[T]:
        setattr(cls, name, property(read, write))
        return cls

    return install
