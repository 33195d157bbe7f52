"""A trace in a line of `outputs.jsonl`: the fields of `Trace`, with lists for its arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from decodelab import Trace
from decodelab.experiments.runs.formats import finite_or_none

DRAWN = 64  # positions of a search that a page shows

_ARRAYS = {"step": int, "parent": int, "token": int, "score": np.float32, "logprob": np.float32, "fate": str}


def saved(trace: Trace) -> dict[str, Any]:
    return {
        **{name: _listed(getattr(trace, name)) for name in _ARRAYS},
        "notes": {name: _listed(values) for name, values in trace.notes.items()},
        "paths": list(map(_listed, trace.paths)),
        "text": trace.text,
        "strategy": trace.strategy,
    }


def restored(fields: Mapping[str, Any]) -> Trace:
    arrays: dict[str, Any] = {name: np.array(fields[name], kind) for name, kind in _ARRAYS.items()}
    return Trace(
        **arrays,
        notes={name: np.array(values, float if None in values else None) for name, values in fields["notes"].items()},
        paths=[np.array(path, int) for path in fields["paths"]],
        text=fields["text"],
        strategy=fields["strategy"],
    )


def drawn(fields: Mapping[str, Any]) -> str:
    return restored(fields).draw(length=DRAWN).svg


def _listed(values: np.ndarray) -> list[Any]:
    return [finite_or_none(value) if isinstance(value, float) else value for value in values.tolist()]
