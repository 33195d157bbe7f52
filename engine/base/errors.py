"""The engine's errors, each under a name that a caller can catch."""


class BadPrompt(ValueError):
    """A fault in one prompt, which fails only its request."""


def no_tokenizer(what: str) -> ValueError:
    """For a setting or a strategy that works on text."""
    return ValueError(f"{what} needs a tokenizer: give tokenizer= to the Engine, or to decodelab.generate")


def raised(who: str, error: Exception) -> str:
    """An exception of somebody else's code, as a clause of one line."""
    return f"{who} raised {type(error).__name__}: {error}".splitlines()[0].rstrip(".")


class SearchFailed(Exception):
    """A program raises it to fail only its own request, with this cause."""


class CacheError(ValueError):
    """The base of the others; itself raised for a closed range, or a pool with no room."""


class UnknownWindow(CacheError, LookupError):
    """The model has no such pool."""


class UnknownRequest(CacheError, LookupError):
    """The request is neither running nor kept."""


class UnknownBlock(CacheError, LookupError):
    """The prefix cache has no block with that hash."""


class ChainTooShort(CacheError):
    """The prefix cache has fewer blocks before that one than were asked for."""


class BadExport(CacheError):
    """The file is damaged, or was written for another model, block size or format."""
