"""The rotary embedding and the write to the pool, in one Triton launch."""

import triton
import triton.language as tl
from torch import Tensor

from decodelab.kernels.card_triton import early, wait
from decodelab.kernels.sizes import power_of_two


@triton.jit
def _rotated(
    heads: tl.tensor, mask: tl.tensor, cos: tl.tensor, sin: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """The vectors that `heads` [heads, 1] points to, rotated; `cos` and `sin` point to the token's row."""
    dim = tl.arange(0, mask.shape[1])[None, :]
    low = dim < WIDTH // 2
    x = tl.load(heads + dim, mask, 0.0).to(tl.float32)
    above = tl.load(heads + WIDTH // 2 + dim, mask & low, 0.0).to(tl.float32)
    below = tl.load(heads - WIDTH // 2 + dim, mask & ~low, 0.0).to(tl.float32)
    c = tl.load(cos + dim, dim < WIDTH, 0.0).to(tl.float32)
    s = tl.load(sin + dim, dim < WIDTH, 0.0).to(tl.float32)
    turned = x * c + (below - above) * s
    return turned if WIDTH == DIM else tl.where(dim < WIDTH, turned, x)


@triton.jit
def _finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x.to(tl.float32)) < float("inf")


@triton.jit
def _store(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slot: tl.tensor,
    query_token: tl.tensor,
    query_head: tl.tensor,
    key_token: tl.tensor,
    key_head: tl.tensor,
    value_token: tl.tensor,
    value_head: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    H: tl.constexpr,
    KV: tl.constexpr,
    D: tl.constexpr,
    GUESSES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    wait(EARLY)
    token = tl.program_id(0).to(tl.int64)
    dim, kv_head = tl.arange(0, D)[None, :], tl.arange(0, KV)[:, None]
    mask = (kv_head < KV_HEADS) & (dim < DIM)
    target = (tl.load(slot + token) * KV_HEADS + kv_head) * DIM + dim
    stored = tl.load(value + token * value_token + kv_head * value_head + dim, mask)
    key_heads = key + token * key_token + kv_head * key_head
    head = tl.arange(0, H)[:, None]
    query_heads, query_mask = query + token * query_token + head * query_head, (head < HEADS) & (dim < DIM)
    if cos is None:
        turned = tl.load(key_heads + dim, mask)
    else:
        turned = _rotated(key_heads, mask, cos + token * WIDTH, sin + token * WIDTH, DIM, WIDTH).to(stored.dtype)
        rotated = _rotated(query_heads, query_mask, cos + token * WIDTH, sin + token * WIDTH, DIM, WIDTH)
        tl.debug_barrier()  # in place: each thread has read an element that another one writes
        tl.store(query_heads + dim, rotated, query_mask)
    if GUESSES:
        broken = tl.max((mask & ~(_finite(turned) & _finite(stored))).to(tl.int32)) > 0
        turned, stored = tl.where(broken, 0.0, turned), tl.where(broken, 0.0, stored)
        tl.debug_barrier()
        tl.store(query_heads + dim, float("nan"), query_mask & broken)
    tl.store(keys + target, turned, mask)
    tl.store(values + target, stored, mask)


def store(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rotary: tuple[Tensor, Tensor] | None,
    pool: Tensor,
    slot: Tensor,
    guesses: bool = False,
) -> None:
    """See the torch version."""
    tokens, heads, dim = query.shape
    cos, sin = (None, None) if rotary is None else (part.contiguous() for part in rotary)
    _store[(tokens,)](
        query,
        key,
        value,
        cos,
        sin,
        pool[0],
        pool[1],
        slot,
        *query.stride()[:2],
        *key.stride()[:2],
        *value.stride()[:2],
        HEADS=heads,
        KV_HEADS=key.shape[1],
        DIM=dim,
        WIDTH=dim if cos is None else cos.shape[-1],
        H=power_of_two(heads),
        KV=power_of_two(key.shape[1]),
        D=power_of_two(dim),
        GUESSES=guesses,
        **early(query.device),
    )
