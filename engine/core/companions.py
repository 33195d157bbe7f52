"""The further models that strategies ask for: loading them, and checking that their tokens mean the same."""

import os
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from decodelab.engine.models import support
from decodelab.engine.models.loading import load_model, load_tokenizer
from decodelab.engine.protocol.strategy import Companion, Strategy
from decodelab.engine.runner.runner import Runner

_PADDING = 512  # vocabularies that differ by more are not one vocabulary, padded


class _Known(NamedTuple):
    """A companion that has been loaded and checked."""

    model: Any
    runner: Runner
    main: tuple[object, ...]  # the main model, as far as the checks and the loading depend on it


class Companions:
    """The runners of the companion models. Each has a cache of its own, and stays until a call asks for others."""

    def __init__(
        self, tokenizer: Any, make_runner: Callable[[Any], Runner], paged: bool, trust_remote_code: bool
    ) -> None:
        self._tokenizer, self._make_runner, self._paged = tokenizer, make_runner, paged
        self._trusted = trust_remote_code
        self._known: dict[Hashable, _Known] = {}
        self._current: dict[Hashable, Runner] = {}  # found to be true in this call
        self._changed = False

    @property
    def runners(self) -> list[Runner]:
        return [known.runner for known in self._known.values()]

    def begin(self) -> None:
        """A call begins, and any model may have changed."""
        self._known = {key: self._known[key] for key in self._current} or self._known
        self._current = {}

    def take_changed(self) -> bool:
        """Whether there has been a new runner since the last time, which older graphs do not know."""
        changed, self._changed = self._changed, False
        return changed

    def of(self, strategy: Strategy, model: Any, main: Runner) -> dict[str, Runner]:
        """A runner for each of the strategy's companions, by name. `main` runs the main `model`."""
        found = {}
        for name, given in strategy.companions().items():
            if isinstance(given, Companion):
                given = model if given.model is None else given.model
            key = name, os.fspath(given) if isinstance(given, str | os.PathLike) else id(given)
            if key not in self._current:
                self._current[key] = self._refreshed(key, f"the {name} model", given, model, main)
            found[name] = self._current[key]
        return found

    def _refreshed(self, key: Hashable, label: str, given: Any, model: Any, main: Runner) -> Runner:
        """The runner for a companion: the known one, unless that model or the main one has changed."""
        state = (main.model.device, main.model.dtype, main.model.vocab)
        known = self._known.get(key)
        if known is not None and known.main == state:
            other = known.model
            if known.runner.model.follows(support.unwrapped(other)):
                return known.runner
        elif given is model:
            other = model
        else:
            other = self._checked_model(label, given, model, main)
        runner = self._make_runner(support.unwrapped(other))
        if runner.model.device != main.model.device:
            raise ValueError(f"{label} is on {runner.model.device}, and the main one on {main.model.device}")
        if runner.model.has_encoder != main.model.has_encoder:
            raise ValueError(f"{label} and the main one must both be encoder-decoders, or neither")
        self._known[key] = _Known(model=other, runner=runner, main=state)
        self._changed = True
        return runner

    def _checked_model(self, label: str, given: Any, model: Any, main: Runner) -> Any:
        """The `given` model, loaded if it is a name, whose tokens must mean what those of the main `model` do."""
        trusted = self._trusted
        if isinstance(given, str | os.PathLike):
            dtype, device = main.model.dtype, main.model.device
            other = load_model(given, dtype, device, revision=None, paged=self._paged, trust_remote_code=trusted)
            theirs = load_tokenizer(given, None, trust_remote_code=trusted)
        else:
            other = given
            theirs = None
        ours = self._tokenizer or _tokenizer_of(model, trusted)
        theirs = theirs or _tokenizer_of(other, trusted)
        _check_tokens(label, model, support.unwrapped(other), ours=ours, theirs=theirs)
        return other


def _tokenizer_of(model: Any, trusted: bool) -> Any:
    """The one that lies where the model was loaded from, if any."""
    name = getattr(model, "name_or_path", "")
    try:
        return load_tokenizer(name, None, trust_remote_code=trusted) if name else None
    except OSError:
        return None


def _check_tokens(label: str, model: Any, other: Any, ours: Any, theirs: Any) -> None:
    """Refuse an `other` model with another vocabulary. `ours` and `theirs` are the two tokenizers, or None.

    Either tokenizer may have added tokens that the other lacks. Without both, only the sizes can be compared.
    """
    our_size = support.vocab_size(model.config)
    their_size = support.vocab_size(other.config)
    if ours is not None and theirs is not None:
        our_pieces = {id: piece for piece, id in ours.get_vocab().items()}
        their_pieces = {id: piece for piece, id in theirs.get_vocab().items()}
        compared = max(ours.vocab_size, theirs.vocab_size, min(len(our_pieces), len(their_pieces)))
        for token in range(compared):
            if our_pieces.get(token) != their_pieces.get(token):
                raise ValueError(
                    f"{label} has another tokenizer: its id {token} is {their_pieces.get(token)!r}, and the main "
                    f"model's {our_pieces.get(token)!r}"
                )
        return
    far_apart = abs(our_size - their_size) > min(_PADDING, our_size, their_size)
    lacks_tokens = ours is not None and their_size < min(ours.vocab_size, our_size)
    if far_apart or lacks_tokens:
        raise ValueError(
            f"{label} has another tokenizer: its vocabulary has {their_size} tokens and the main model's {our_size}, "
            "which padding does not explain"
        )
