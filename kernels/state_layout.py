"""Where the tokens of one forward pass read and write their recurrent states."""

from typing import NamedTuple

import torch
from torch import Tensor


class Runs(NamedTuple):
    """A prefill's tokens. Each run goes on from one state, and is cut into chunks of at most `chunk_size` tokens.

    Only the last token of a chunk has a target. Padding tokens are in no chunk, and padding runs have none.
    """

    runs: Tensor  # [runs, 3]: first chunk, number of chunks, source
    chunks: Tensor  # [chunks, 2]: first token, number of tokens
    run: Tensor  # [tokens]: a line of `runs`
    chunk_size: int


class StateLayout(NamedTuple):
    """A token goes on from the token before it if that is in the pass, and else from the state in a slot.

    Slot 0 always holds the empty state, and as a target it means "none". No pass writes a slot that it also reads,
    except that a run may end in its own source.
    """

    previous: Tensor  # [tokens]: 1 + the place of the token before it, or 0
    source: Tensor  # [tokens]: the slot that a token without one reads
    target: Tensor  # [tokens]: the slot for the state after it
    prefill: Runs | None = None


def step_layout(source: Tensor, target: Tensor, slots: int) -> StateLayout:
    """For rows, which may hang on each other. A row's parent is in the pass if some target is its source."""
    places = torch.arange(1, len(target) + 1, device=target.device) * (target > 0)
    writer = target.new_zeros(slots).scatter_reduce_(0, target, places, "amax")
    return StateLayout(writer[source], source, target)
