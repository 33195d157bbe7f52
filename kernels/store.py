"""The rotary embedding and the write to the pool, in torch."""

import torch
from torch import Tensor


def store(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rotary: tuple[Tensor, Tensor] | None,
    pool: Tensor,
    slot: Tensor,
) -> None:
    """Write `key` and `value` [tokens, kv heads, dim] to `pool` [2, slots, kv heads, dim] at `slot` [tokens].

    With `rotary`, a cosine and a sine [tokens, dim], the key is rotated first, and `query` [tokens, heads, dim] is
    rotated in place.
    """
    if rotary is not None:
        query.copy_(_rotate(query, *rotary))
        key = _rotate(key, *rotary)
    pool[0].index_copy_(0, slot, key)
    pool[1].index_copy_(0, slot, value)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat([-high, low], -1) * sin[:, None]
