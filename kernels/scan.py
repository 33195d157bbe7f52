"""The recurrences of Mamba-2 and of the gated delta rule, in torch.

Each head has a matrix S [value size, key size], and for each token

    S <- exp(decay) S;    S <- S + rate u k^T;    output = S q.

In Mamba-2, u is the value. The delta rule writes only what S does not yet hold, u = value - S k, and it first scales k
to the length 1 and q to the length (key size) ** -0.5.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from decodelab.kernels.state_layout import Runs, StateLayout

LENGTH_EPS = 1e-6  # under the root of a key's length


class ScanInputs(NamedTuple):
    query: Tensor  # [tokens, groups, key size]; each group serves as many consecutive heads
    key: Tensor
    value: Tensor  # [tokens, heads, value size]
    decay: Tensor  # [tokens, heads]
    rate: Tensor


def chunk_size(dtype: torch.dtype, value_size: int, key_size: int) -> int:
    """The most tokens in a chunk of a prefill."""
    return 64


def scan(inputs: ScanInputs, delta: bool, states: Tensor, layout: StateLayout) -> Tensor:
    """The outputs [tokens, heads, value size]. `states` is [slots, heads, value size, key size], in float32."""
    query, key, value, decay, rate = (part.float() for part in inputs)
    if delta:
        query, key = (x * (x.square().sum(2, keepdim=True) + LENGTH_EPS).rsqrt() for x in (query, key))
        query = query * query.shape[2] ** -0.5
    query, key = (x.repeat_interleave(value.shape[1] // x.shape[1], 1) for x in (query, key))
    wide, out = ScanInputs(query, key, value, decay, rate), torch.zeros_like(value)
    if layout.prefill is None:
        _by_token(wide, delta, states, layout, out)
    else:
        _by_chunk(wide, delta, states, layout.prefill, layout.target.tolist(), out)
    return out.to(inputs.value.dtype)


def delta_gates(a: Tensor, b: Tensor, log_scale: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The delta rule's decays and rates, in float32, from two projections [tokens, heads] and two weights [heads]."""
    return -log_scale.float().exp() * softplus(a.float() + bias), b.float().sigmoid()


def _by_token(inputs: ScanInputs, delta: bool, states: Tensor, layout: StateLayout, out: Tensor) -> None:
    """A level of the pass's trees at a time."""
    level = (layout.previous == 0).nonzero()[:, 0]
    state = states[layout.source[level]]
    while len(level):
        query, key, value, decay, rate = (part[level] for part in inputs)
        state *= decay.exp()[..., None, None]
        new = value[..., None] - state @ key[..., None] if delta else value[..., None]
        state.addcmul_(new * rate[..., None, None], key[:, :, None])
        out[level] = (state @ query[..., None])[..., 0]
        target = layout.target[level]
        kept = slice(None) if target.all() else target > 0
        states[target[kept]] = state[kept]
        level, parent = (layout.previous[:, None] == level + 1).nonzero().unbind(1)
        state = state[parent]


def _by_chunk(inputs: ScanInputs, delta: bool, states: Tensor, runs: Runs, targets: list[int], out: Tensor) -> None:
    chunks = runs.chunks.tolist()
    for first, count, source in runs.runs.tolist():
        state = states[source]
        for start, tokens in chunks[first : first + count]:
            own = slice(start, start + tokens)
            found, state = _chunk(ScanInputs(*(part[own].transpose(0, 1) for part in inputs)), delta, state)
            out[own] = found.transpose(0, 1)
            if target := targets[own.stop - 1]:
                states[target] = state


def _chunk(inputs: ScanInputs, delta: bool, state: Tensor) -> tuple[Tensor, Tensor]:
    """Here the heads come before the tokens. Returns the outputs, and the state after the last token.

    Each u depends on the earlier ones only through the keys' products, so they all follow from a triangular system.
    """
    query, key, value, decay, rate = inputs
    total = decay.cumsum(1)[..., None]
    left = (total - total.mT).clamp(max=0).exp().tril()  # [heads, later, earlier]: of what the earlier token wrote
    if delta:
        system, missing = rate[..., None] * (key @ key.mT) * left, value - total.exp() * (key @ state.mT)
        written = torch.linalg.solve_triangular(system, rate[..., None] * missing, upper=False, unitriangular=True)
    else:
        written = rate[..., None] * value
    found = total.exp() * (query @ state.mT) + ((query @ key.mT) * left) @ written
    return found, state * total[:, -1:].exp() + (written * left[:, -1, :, None]).mT @ key
