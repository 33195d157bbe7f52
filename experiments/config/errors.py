"""Errors that are the user's to mend, and so are shown as one message without a traceback."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # the disk, the user's quota, or the limit on a file's size


class UsageError(Exception):
    pass


def lack_of_room(error: BaseException | None) -> OSError | None:
    """The write that failed for want of space, if one is behind `error`."""
    while error is not None and not (isinstance(error, OSError) and error.errno in _NO_ROOM):
        error = error.__cause__ or error.__context__
    return error


def printable(text: str) -> str:
    """With control characters other than line breaks and tabs escaped, so that no text can steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


@contextmanager
def blaming_input() -> Iterator[None]:
    """For code that checks what the user gave: its refusals, and a missing extra, become UsageErrors."""
    try:
        yield
    except (ImportError, OSError, TypeError, ValueError) as error:
        raise UsageError(str(error)) from error
