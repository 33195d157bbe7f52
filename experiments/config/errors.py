"""What the user is told on standard error: notes, and errors that are theirs to mend and so have no traceback."""

import errno
import re
import sys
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


def needs_extra(what: str, extra: str) -> str:
    return f"{what} needs the extra `{extra}`: run pip install '.[{extra}]' in a clone"


def printable(text: str) -> str:
    """With control characters other than line breaks and tabs escaped, so that no text can steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)


@contextmanager
def blaming_input() -> Iterator[None]:
    """For code that checks what the user gave: its refusals, and a missing extra, become UsageErrors."""
    try:
        yield
    except (ImportError, OSError, TypeError, ValueError) as error:
        raise UsageError(str(error)) from error
