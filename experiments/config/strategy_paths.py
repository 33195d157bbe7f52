"""`decoding=module.Name`: a user's strategy as a choice of the config group, with no file of its own."""

import importlib
import inspect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import MISSING

GROUP = "decoding"


def offer(arguments: Sequence[str]) -> dict[str, str]:
    """Give Hydra a config for each import path among these arguments' choices. Returns why any could not have one.

    That is no error yet: a config file may have a dot in its name too.
    """
    failures = {}
    for path in _dotted_choices(arguments):
        module, _, name = path.rpartition(".")
        try:
            defaults = dict(_defaults(getattr(importlib.import_module(module), name)))
        except Exception as error:  # whatever the user's module raises
            failures[path] = f"{type(error).__name__}: {error}"
        else:
            ConfigStore.instance().store(path, {"_target_": path, **defaults}, group=GROUP)
    return failures


def _dotted_choices(arguments: Sequence[str]) -> Iterator[str]:
    for argument in (argument for argument in arguments if argument.startswith(f"{GROUP}=")):
        with suppress(HydraException):  # Hydra will say so itself
            override = OverridesParser.create().parse_override(argument)
            choices = override.sweep_iterator() if override.is_choice_sweep() else [override.value()]
            yield from (one for one in choices if isinstance(one, str) and "." in one and not one.endswith(".yaml"))


def _defaults(target: Any) -> Iterator[tuple[str, object]]:
    """The arguments that become keys. One whose default a config cannot hold as it is stays the target's own affair."""
    for name, parameter in inspect.signature(target).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            continue
        if (default := parameter.default) is parameter.empty:
            yield name, MISSING
        elif default is None or type(default) in (bool, int, float) or (type(default) is str and "${" not in default):
            yield name, default
