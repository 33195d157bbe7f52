"""Errors that are the user's to mend, and so are shown as one message without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class UsageError(Exception):
    pass


@contextmanager
def blaming_input() -> Iterator[None]:
    """For code that checks what the user gave: its refusals become UsageErrors."""
    try:
        yield
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(str(error)) from error
