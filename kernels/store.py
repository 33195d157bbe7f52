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
    guesses: bool = False,
) -> None:
    """Write `key` and `value` [tokens, kv heads, dim] to `pool` [2, slots, kv heads, dim] at `slot` [tokens].

    With `rotary`, a cosine and a sine [..., width] with a line for each token, the key is rotated first, and `query`
    [tokens, heads, dim] is rotated in place. Only the first `width` values of each head turn.

    Attention multiplies the keys and values that it masks too, so one token's NaN would reach all of its tile. Among
    `guesses` it must not: such a token writes zeros, and its query becomes NaN, which keeps the fault its own.
    """
    if rotary is not None:
        tokens, heads, dim = query.shape
        width = rotary[0].shape[-1]
        cos, sin = (part.reshape(tokens, 1, width) for part in rotary)
        both = torch.cat([query, key], 1)
        turning = both if width == dim else both[:, :, :width]
        turned = turning * cos
        (low, high), (new_low, new_high), sines = turning.chunk(2, 2), turned.chunk(2, 2), sin.chunk(2, 2)
        new_low.addcmul_(high, sines[0], value=-1)
        new_high.addcmul_(low, sines[1])
        if width < dim or turned.dtype != both.dtype:  # some models keep their angles in float32
            turning.copy_(turned)
            turned = both
        rotated, key = turned.split_with_sizes((heads, key.shape[1]), 1)
        query.copy_(rotated)
    if guesses and not (key.is_cpu and (key.sum() + value.sum()).isfinite()):  # a CPU can look, and skip the work
        broken = ~(key.isfinite() & value.isfinite()).flatten(1).all(1)[:, None, None]
        key, value = key.masked_fill(broken, 0), value.masked_fill(broken, 0)
        query.masked_fill_(broken, torch.nan)
    keys, values = pool.unbind()
    keys.index_copy_(0, slot, key)
    values.index_copy_(0, slot, value)
