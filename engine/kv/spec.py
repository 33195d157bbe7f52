"""What a pool of the cache holds."""

from typing import Literal, NamedTuple

SOURCE: Literal["source"] = "source"
Window = int | Literal["source"] | None
"""Which pool: a sliding window's size, None for full attention, or SOURCE for an encoder's output."""


class KVSpec(NamedTuple):
    """What the layers of one pool store for a token."""

    window: Window
    layers: int
    heads: int
    kv_heads: int
    dim: int
    index_dim: int  # of a sparse-attention indexer's key; else 0
    chunked: bool = False  # whether a token sees only its own chunk of `window` positions, which that window covers


class StateSpec(NamedTuple):
    """What one call of a recurrent layer keeps for a sequence."""

    shape: tuple[int, ...]
    is_matrix: bool  # a scan's state, in float32; else a convolution's window, in the model's dtype
