"""Telling a prefill's recurrent layers which tokens follow which."""

import numpy as np

from decodelab.engine.base.staging import Tensors, padded
from decodelab.kernels.sizes import power_of_two
from decodelab.kernels.state_layout import Runs, StateLayout

CONTINUES = -1  # as a token's source: it goes on from the token before it in the pass


def sources_of(source: int, tokens: int) -> np.ndarray:
    """For consecutive `tokens`, of which the first reads the slot `source`."""
    return np.append(source, np.full(tokens - 1, CONTINUES))


def packed_states(sources: np.ndarray, targets: np.ndarray, chunk_size: int, tokens: int = 0) -> dict[str, np.ndarray]:
    """The arrays of a pass whose tokens have these slots. With more `tokens`, they are padded for a graph."""
    place, starts = np.arange(len(sources)), sources != CONTINUES
    cuts = starts | np.append(False, targets[:-1] != 0)
    since_cut = place - np.maximum.accumulate(place * cuts)
    firsts = np.flatnonzero(since_cut % chunk_size == 0)
    first_chunks = np.flatnonzero(starts[firsts])
    by_token = {"previous": place * ~starts, "source": sources * starts, "target": targets, "run": starts.cumsum() - 1}
    lists = {
        "runs": np.stack([first_chunks, np.diff(first_chunks, append=len(firsts)), sources[starts]], 1),
        "chunks": np.stack([firsts, np.diff(firsts, append=len(place))], 1),
    }
    if tokens:
        by_token, lists = padded(by_token, tokens), padded(lists, power_of_two(max(32, len(firsts))))
    return {f"state {name}": array for name, array in (by_token | lists).items()}


def layout_of(plan: Tensors, chunk_size: int) -> StateLayout:
    """`plan` has the arrays of `packed_states`."""
    runs = Runs(plan["state runs"], plan["state chunks"], plan["state run"], chunk_size)
    return StateLayout(plan["state previous"], plan["state source"], plan["state target"], runs)
