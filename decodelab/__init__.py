"""Swappable decoding strategies on one batched engine with a paged cache.

The names in `__all__` are the public API, and keep working in later releases. Everything else may change.
"""

from pathlib import Path

if not (Path(__file__).parent / "engine").is_dir():
    raise ImportError(
        "this clone has no symbolic links, so decodelab cannot run in place: install it with `pip install .`, "
        "then use the `decodelab` command, or Python, from another folder"
    )

from decodelab.decoding.beam_hf import BeamHF
from decodelab.decoding.beam_legacy import BeamLegacy
from decodelab.decoding.greedy import Greedy
from decodelab.drop_in import generate
from decodelab.engine.engine import Engine
from decodelab.engine.request import Request
from decodelab.engine.result import Output, Result, Stats, Trace
from decodelab.engine.rows import Rows
from decodelab.engine.strategy import KEEP, Bounds, Branches, Strategy

__version__ = "0.1.0"

__all__ = [
    "KEEP",
    "BeamHF",
    "BeamLegacy",
    "Bounds",
    "Branches",
    "Engine",
    "Greedy",
    "Output",
    "Request",
    "Result",
    "Rows",
    "Stats",
    "Strategy",
    "Trace",
    "generate",
]
