"""How a rank's failure ends the others. They may be inside a collective, which would wait for it for ever."""

import atexit
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

_KEY = "decodelab failure"
_POLL = 0.1  # seconds


class RankFailed(RuntimeError):
    """The ranks are no longer in step, and can do no more work together."""


def portable(error: BaseException, note: str) -> BaseException:
    """A copy for another rank, with the traceback as text. Its class stays, if that can be pickled."""
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(f"{note}:\n{''.join(traceback.format_tb(error.__traceback__))}")
    return copy


class Failures:
    """The first cause goes into the ranks' store. On each rank, a thread looks for it there and ends the process."""

    def __init__(self, store: "dist.Store", rank: int) -> None:
        self._store, self._rank = store, rank
        self._cause: str | None = None  # once this rank has raised it
        self._exiting = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="decodelab ranks", daemon=True)
        self._watcher.start()
        atexit.register(self._stop)

    @property
    def has_failed(self) -> bool:
        return self._cause is not None

    @contextmanager
    def fatal(self) -> Iterator[None]:
        """An exception within this ends all ranks. If another has failed first, its cause is raised."""
        if self._cause is not None:
            raise RankFailed(self._cause)
        try:
            yield
        except BaseException as error:
            if self._cause is None:
                own = self._cause = f"rank {self._rank} failed:\n{''.join(traceback.format_exception(error))}"
                with suppress(dist.DistError):  # the store may have gone with its rank
                    self._cause = self._store.compare_set(_KEY, "", own).decode()
                if self._cause != own:
                    raise RankFailed(self._cause) from None
            raise

    def _watch(self) -> None:
        with suppress(dist.DistError):
            while not self._exiting.wait(_POLL):
                if self._store.check([_KEY]) and self._cause is None:
                    print(f"decodelab: {self._store.get(_KEY).decode()}", file=sys.stderr, flush=True)
                    os._exit(1)

    def _stop(self) -> None:
        """A thread that is inside the store while the interpreter ends would abort it."""
        self._exiting.set()
        self._watcher.join(1)
