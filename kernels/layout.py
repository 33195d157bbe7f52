"""Where the tokens of one forward pass write and read in one pool."""

from dataclasses import dataclass

from torch import Tensor

SCRATCH = 0
"""Slot 0 and block 0 belong to no request. Padding writes there, and in a table 0 means "none"."""


@dataclass(frozen=True)
class Layout:
    """A token sees the start of its request's prompt, which its siblings share, and then a tail of its own.

    It stands at the last place that it sees. A tile is a run of consecutive tokens of one request: the unit that reads
    the prompt once. Padding tokens are in no tile, and padding tiles hold no token.
    """

    slot: Tensor  # [tokens]: where each token's key and value go
    shared: Tensor  # [tokens]: how many prompt tokens it sees
    tiles: Tensor  # [tiles, 3]: first token, number of tokens, row of `blocks`
    tile_size: int  # the most tokens in a tile
    blocks: Tensor  # [requests, blocks]: each prompt's blocks
    block_size: int
    tails: Tensor | None = None  # [tokens, span]: its own slots, then SCRATCH; None in prefill
    tail_length: Tensor | None = None  # [tokens]
    window: int | None = None  # a token sees itself and window - 1 before it; older slots and blocks may be SCRATCH
    bias: Tensor | None = None  # [heads, n]: added to a score, by the key's distance; the last serves all beyond
    prefill: bool = False
    guesses: bool = False  # whether some tokens may yet be rejected, so that their NaN must harm no other
    ragged: bool = False  # whether some contexts are much longer than most
    reach: Tensor | None = None  # [tokens]: a narrower window for each token, as in chunked attention
