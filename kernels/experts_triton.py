"""A mixture of experts for the rows of a step, in Triton: one launch to choose the experts, and three to run them.

A program multiplies one tile of one expert's weights with all the rows, and masks those that chose others. For a
step's few rows that costs no more than reading the tile, so nothing is sorted or counted. A **pair** is one choice of
one row, numbered as in `chosen.flatten()`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from decodelab.kernels.card_triton import early, roomy, wait
from decodelab.kernels.experts import Experts
from decodelab.kernels.gate_triton import opening
from decodelab.kernels.project_triton import Tiling
from decodelab.kernels.sizes import ceil_div, power_of_two

_CHUNK = 256


@triton.jit
def _route(
    logits: tl.tensor,
    weights: tl.tensor,
    chosen: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    NORMALISE: tl.constexpr,
    E: tl.constexpr,
    C: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    wait(EARLY)
    row, expert, choice = tl.program_id(0).to(tl.int64), tl.arange(0, E), tl.arange(0, C)
    free = expert < EXPERTS
    logit = tl.load(logits + row * EXPERTS + expert, free, -float("inf")).to(tl.float32)
    rank = tl.where(logit == logit, logit, -float("inf"))  # a row of NaN must still choose experts that exist
    picked = tl.full([C], -1, tl.int32)
    for turn in tl.static_range(CHOICES):
        best = tl.max(tl.where(free, rank, -float("inf")))
        winner = tl.min(tl.where(free & (rank == best), expert, E))
        picked, free = tl.where(choice == turn, winner, picked), free & (expert != winner)
    mass = tl.exp(logit - tl.max(rank))
    share = tl.sum(tl.where(picked[:, None] == expert[None, :], mass[None, :], 0.0), 1) / tl.sum(mass)
    if NORMALISE:
        share /= tl.sum(share)
    tl.store(weights + row * CHOICES + choice, share, choice < CHOICES)
    tl.store(chosen + row * CHOICES + choice, picked, choice < CHOICES)


def route(logits: Tensor, choices: int, normalise: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """See the torch version. Of experts that tie, the first is chosen."""
    rows, experts = logits.shape
    weights, chosen = (logits.new_empty((rows, choices), dtype=own) for own in (dtype, torch.int64))
    sizes = {"E": power_of_two(experts), "C": power_of_two(choices)}
    _route[(rows,)](
        logits.contiguous(), weights, chosen, experts, choices, normalise, **sizes, num_warps=1, **early(logits.device)
    )
    return weights, chosen


@triton.jit(do_not_specialize=["rows"])
def _expert(
    x: tl.tensor,
    weight: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    CHOICES: tl.constexpr,
    BY_PAIR: tl.constexpr,
    C: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """With an ACTIVATION, the gated layer from rows to pairs; without, the last layer from pairs to pairs.

    The grid's second axis counts the experts or, BY_PAIR, the pairs, of which each expert's first does its work.
    """
    wait(EARLY)
    row, choice, k = tl.arange(0, M), tl.arange(0, C)[None, :], tl.arange(0, K)
    pair, nobody = row[:, None] * CHOICES + choice, M * CHOICES
    expert = tl.load(chosen + tl.program_id(1)) if BY_PAIR else tl.program_id(1)
    matches = tl.load(chosen + pair, (row < rows)[:, None] & (choice < CHOICES), -1) == expert
    own_pair = tl.min(tl.where(matches, pair, nobody), 1)
    first = tl.min(own_pair)
    works = (first == tl.program_id(1)) if BY_PAIR else (first < nobody)
    if works:
        output, served = tl.program_id(0) * N + tl.arange(0, N), (own_pair < nobody)[None, :]
        line = expert.to(tl.int64) * (OUTPUTS if ACTIVATION is None else 2 * OUTPUTS) + tl.minimum(output, OUTPUTS - 1)
        source = own_pair if ACTIVATION is None else row
        total, up = tl.zeros([N, M], tl.float32), tl.zeros([N, M], tl.float32)
        for start in range(0, INPUTS, K):
            within = (start + k < INPUTS) | (INPUTS % K == 0)
            tile = weight + line[:, None] * INPUTS + (start + k)[None, :]
            given = tl.load(x + source[None, :] * INPUTS + (start + k)[:, None], served & within[:, None], 0.0)
            total = tl.dot(tl.load(tile, within[None, :], 0.0), given, total, "ieee")
            if ACTIVATION is not None:
                up = tl.dot(tl.load(tile + OUTPUTS * INPUTS, within[None, :], 0.0), given, up, "ieee")
        places, real = out + output[:, None], (output < OUTPUTS)[:, None]
        if ACTIVATION is not None:
            tl.store(places + own_pair[None, :] * OUTPUTS, total * opening(total, ACTIVATION) * up, served & real)
        else:
            for turn in tl.static_range(CHOICES):  # a row may have chosen this expert twice
                pairs = row * CHOICES + turn
                wanted = tl.load(chosen + pairs, row < rows, -1) == expert
                tl.store(places + pairs[None, :] * OUTPUTS, total, wanted[None, :] & real)


@triton.jit
def _weighted_sum(
    results: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    CHOICES: tl.constexpr,
    C: tl.constexpr,
    N: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A launch of its own, since atomic additions would round differently from run to run."""
    wait(EARLY)
    row, choice, column = tl.program_id(0), tl.arange(0, C)[:, None], tl.program_id(1) * N + tl.arange(0, N)
    pair = row * CHOICES + choice
    result = tl.load(results + pair * SIZE + column[None, :], (choice < CHOICES) & (column < SIZE)[None, :], 0.0)
    weight = tl.load(weights + pair, choice < CHOICES, 0.0).to(tl.float32)
    tl.store(out + row * SIZE + column, tl.sum(result * weight, 0), column < SIZE)


def tiling(x: Tensor) -> Tiling:
    """Not timed. The tiles are narrow, so that a single row's few experts occupy every multiprocessor."""
    rows = max(16, power_of_two(len(x)))
    if x.dtype == torch.float32 or not roomy(x.device):
        return Tiling(rows, 32, 32 if rows > 32 else 64, 4, 2)
    return Tiling(rows, 32, 128, 4, 4) if rows <= 32 else Tiling(rows, 64, 64, rows // 16, 4)


def run_experts(x: Tensor, chosen: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    """See the torch version."""
    (rows, choices), (count, hidden, inner), tile = chosen.shape, experts.down.shape, tiling(x)
    chosen, pairs = chosen.contiguous(), rows * choices
    common = {"CHOICES": choices, "C": power_of_two(choices), **early(x.device)}
    settings = {"BY_PAIR": pairs < count, "M": tile.rows, "N": tile.outputs, "K": tile.inputs, **common}
    settings |= {"num_warps": tile.warps, "num_stages": tile.stages}

    def layer(given: Tensor, weight: Tensor, out: Tensor, activation: str | None) -> Tensor:
        grid = ceil_div(out.shape[1], tile.outputs), min(pairs, count)
        _expert[grid](given, weight, chosen, out, rows, out.shape[1], given.shape[1], activation, **settings)
        return out

    gated = layer(x.contiguous(), experts.gate_up, x.new_empty(pairs, inner), experts.activation)
    results = layer(gated, experts.down, x.new_empty((pairs, hidden), dtype=torch.float32), None)
    out = x.new_empty(x.shape)
    _weighted_sum[rows, ceil_div(hidden, _CHUNK)](results, weights.contiguous(), out, hidden, N=_CHUNK, **common)
    return out
