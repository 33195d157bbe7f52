"""The command line that `wandb agent` builds. Of its macros, only `${args_json}` keeps the values' types."""

import json
from collections.abc import Iterator, Sequence

from decodelab.experiments.config.errors import UsageError
from decodelab.experiments.config.overrides import spell


def expand(arguments: Sequence[str]) -> list[str]:
    """Each argument that is a JSON object becomes Hydra overrides. No override starts with a brace."""
    expanded: list[str] = []
    for argument in arguments:
        expanded += _overrides(argument) if argument.startswith("{") else [argument]
    return expanded


def _overrides(argument: str) -> Iterator[str]:
    try:
        parameters = json.loads(argument)
    except ValueError as error:
        raise UsageError(f"an argument that starts with {{ must be a JSON object of config keys: {error}") from error
    for key, value in parameters.items():
        if isinstance(value, dict) and "." not in key:  # a section, written with W&B's nested parameters
            yield from (f"{key}.{name}={spell(item)}" for name, item in value.items())
        else:
            yield f"{key}={spell(value)}"
