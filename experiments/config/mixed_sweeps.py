"""A sweep over strategies that have different keys, in which each strategy gets those that it has.

Hydra sweeps only over a whole product. So each strategy with its own keys becomes one choice of the group `decoding`,
whose name spells those overrides.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote, unquote

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import ConfigCompositionException, HydraException
from omegaconf import OmegaConf

from decodelab.experiments.config.errors import UsageError
from decodelab.experiments.config.strategy_paths import GROUP

_CHOICE, _MARK = f"{GROUP}=", "+"


def separated(arguments: Sequence[str]) -> list[str]:
    """The command line's `arguments`, changed only if a swept strategy lacks one of their keys."""
    keys = [one for one in arguments if one.lstrip("+~").startswith(f"{GROUP}.")]
    chosen = [one for one in arguments if one.startswith(_CHOICE)]
    if not (keys and len(chosen) == 1 and {"-m", "--multirun"} & set(arguments)):
        return list(arguments)
    try:
        with hydra.initialize_config_module("decodelab.conf", version_base="1.3"):
            own = {strategy: _accepted(strategy, keys) for strategy in _values(chosen[0])}
            if len(own) == 1 or all(accepted == keys for accepted in own.values()):
                return list(arguments)
            if unused := [key for key in keys if not any(key in accepted for accepted in own.values())]:
                raise UsageError(f"none of the swept strategies has the key {unused[0].partition('=')[0]}")
            jobs = [[one, *values] for one, its in own.items() for values in itertools.product(*map(_values, its))]
            sweep = _CHOICE + ",".join(f"'{_stored(job)}'" for job in jobs)
    except HydraException:  # Hydra will say so itself
        return list(arguments)
    return [sweep if one in chosen else one for one in arguments if one not in keys]


def spelt_out(overrides: Sequence[str]) -> Iterator[str]:
    """A job's `overrides`, as they would be typed to run it alone."""
    for override in overrides:
        if override.startswith(_CHOICE) and (name := override.removeprefix(_CHOICE).strip("'")).startswith(_MARK):
            yield from map(unquote, name.split(_MARK)[1:])
        else:
            yield override


def _values(argument: str) -> list[str]:
    """An override for each value that it sweeps over."""
    override = OverridesParser.create().parse_override(argument)
    if not override.is_sweep_override():
        return [argument]
    return [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]


def _accepted(strategy: str, keys: Sequence[str]) -> list[str]:
    """A key may lie inside one that an earlier override has set."""
    accepted: list[str] = []
    for key in keys:
        try:
            _config([strategy, *(_values(one)[0] for one in (*accepted, key))])
        except ConfigCompositionException:
            _config([strategy])  # the fault may be the strategy's
        else:
            accepted.append(key)
    return accepted


def _config(overrides: list[str]) -> Any:
    return OmegaConf.to_container(hydra.compose("config", overrides)[GROUP])


def _stored(overrides: list[str]) -> str:
    name = "".join(_MARK + quote(override, safe="") for override in overrides)
    ConfigStore.instance().store(name, _config(overrides), group=GROUP)
    return name
