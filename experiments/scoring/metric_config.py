"""From an entry of the config's `metrics` section to its `Metric`."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from hydra.utils import get_object

from decodelab.engine.base import checks
from decodelab.experiments.metrics import Item, Metric

_DESCRIPTION = ("unit", "meaning", "definition")

# A metric's name becomes a column, beside these and its own NAME_low, NAME_high and NAME_sd.
_RESERVED = re.compile(
    r"id|prompt|references|error|index|text|score|output_logprob|finish_reason|folder|strategy|width|seeds?|prompts|failed|repeat"
    r"|data|.*_(low|high|sd)"
)


def build_metric(name: str, spec: object) -> Metric:
    if not str(name).isidentifier() or _RESERVED.fullmatch(name):
        raise ValueError(f"metrics.{name}: choose another name; this one cannot be a column of the tables")
    if not isinstance(spec, Mapping) or "_target_" not in spec:
        raise ValueError(f"metrics.{name} needs a _target_, as in +metrics.{name}._target_=my_module.my_function")
    try:
        made = _build(spec)
    except Exception as error:  # whatever a user's module or constructor raises
        cause = error.__cause__ if isinstance(error, ImportError) and error.__cause__ else error
        raise ValueError(f"metrics.{name} ({spec['_target_']}): {keyed(cause, name)}") from error
    if not isinstance(made, Metric) and not callable(made):
        raise TypeError(f"metrics.{name}._target_ must name a function or a Metric, not {spec['_target_']}")
    metric = made if isinstance(made, Metric) else _Mean(made)
    if type(metric).statistics is Metric.statistics and type(metric).batch is Metric.batch:
        raise TypeError(f"metrics.{name} ({spec['_target_']}) must define statistics(item) or batch(items)")
    checks.integer(f"the definition of metrics.{name}", metric.definition, 1)
    if not isinstance(metric.unit, str) or not isinstance(metric.meaning, str):
        raise TypeError(f"the unit and the meaning of metrics.{name} must be text")
    return metric


def keyed(error: BaseException, name: str) -> str:
    """A metric does not know its name in the config, and writes KEY for it."""
    return str(error).replace("set KEY.", f"set metrics.{name}.")


class _Mean(Metric):
    """A user's plain function of an item."""

    def __init__(self, function: Callable[[Item], float | None]) -> None:
        self._function = function
        described = getattr(function, "func", function)  # a config's function comes as a partial
        vars(self).update({key: getattr(described, key) for key in _DESCRIPTION if hasattr(described, key)})

    def statistics(self, item: Item) -> float | None:
        if (value := self._function(item)) is not None and np.ndim(value):
            raise TypeError(f"it must return one number or None, not {value!r}")
        return value


def _build(spec: Any) -> Any:
    """Like Hydra's `instantiate`, but a function is not called: it keeps its arguments, and awaits its first."""
    if not isinstance(spec, Mapping) or "_target_" not in spec:
        return spec
    target = get_object(spec["_target_"])
    arguments = {key: _build(value) for key, value in spec.items() if key not in ("_target_", "_partial_")}
    if isinstance(target, type):
        return target(**arguments)
    inspect.signature(target).bind(None, **arguments)
    return functools.partial(target, **arguments)
