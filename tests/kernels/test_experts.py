"""The kernels for a mixture of experts, against the sums written out."""

import math

import pytest
import torch
from torch.testing import assert_close

from decodelab.kernels.backend import TORCH
from decodelab.kernels.experts import MOST_ROWS, Experts
from tests.kernels.test_rowwise import assert_rounds_alike, assert_sums_alike, randn
from tests.models import DEVICE, DTYPES

pytestmark = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def mixture(rows, count, choices, hidden, inner, activation, dtype):
    """The arguments of `run_experts`."""
    gate_up, down = randn(count, 2 * inner, hidden, dtype=dtype), randn(count, hidden, inner, dtype=dtype)
    weights, chosen = TORCH.route(randn(rows, count, dtype=torch.float32), choices, False, dtype)
    experts = Experts(gate_up / hidden**0.5, down / inner**0.5, activation)
    return randn(rows, hidden, dtype=dtype), chosen, weights, experts


def exactly(x, chosen, weights, experts):
    gate, up = torch.einsum("rh,rcih->rci", x.double(), experts.gate_up.double()[chosen]).chunk(2, -1)
    inner = TORCH.gated(gate, up, experts.activation)
    return torch.einsum("rci,rchi,rc->rh", inner, experts.down.double()[chosen], weights.double())


@pytest.mark.parametrize(
    ("count", "choices", "normalise"), [(128, 8, True), (60, 4, False), (5, 3, True), (2, 1, False)]
)
def test_the_likeliest_experts_are_chosen_in_order(triton, dtype, count, choices, normalise):
    logits = (randn(3, count, dtype=torch.float32).argsort() / 8).to(dtype)  # no two tie
    for own in (dtype, torch.float32):
        (ours, chosen), (theirs, expected) = (one.route(logits, choices, normalise, own) for one in (triton, TORCH))
        assert torch.equal(chosen, expected)
        assert_close(ours, theirs)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [0.0, math.nan, math.inf, -math.inf])
def test_a_row_of_ties_or_faults_chooses_distinct_experts_that_exist(triton, dtype, value):
    weights, chosen = triton.route(torch.full((1, 5), value, dtype=dtype, device=DEVICE), 3, True, dtype)
    assert chosen.tolist() == [[0, 1, 2]]
    assert weights.isnan().all() == (value != 0)


@pytest.mark.parametrize("roomy", [False, True])
@pytest.mark.parametrize(
    ("rows", "count", "choices", "hidden", "inner", "activation"),
    [
        (1, 16, 3, 160, 40, "silu"),
        (3, 8, 2, 24, 8, "gelu_tanh"),
        (20, 4, 1, 32, 144, "silu"),
        (40, 3, 2, 72, 24, "gelu_tanh"),
        (MOST_ROWS, 3, 3, 16, 16, "silu"),
        (2, 2, 2, 264, 16, "silu"),
    ],
)
def test_each_row_gets_its_own_experts(
    triton, dtype, rows, count, choices, hidden, inner, activation, roomy, monkeypatch
):
    if not roomy:
        monkeypatch.setattr("decodelab.kernels.experts_triton.roomy", lambda device: False)
    given = mixture(rows, count, choices, hidden, inner, activation, dtype)
    for kernels in (triton, TORCH):
        assert_sums_alike(kernels.run_experts(*given), exactly(*given))


@pytest.mark.parametrize("count", [4, 16])
def test_a_row_may_choose_an_expert_twice(kernels, dtype, count):
    x, _, weights, experts = mixture(3, count, 3, 32, 16, "silu", dtype)
    chosen = torch.tensor([[1, 1, 0], [2, 1, 2], [3, 3, 3]], device=DEVICE)
    assert_sums_alike(kernels.run_experts(x, chosen, weights, experts), exactly(x, chosen, weights, experts))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_stays_in_its_row_and_in_an_expert_that_nobody_chose(kernels, dtype):
    x, _, weights, experts = mixture(3, 4, 2, 32, 16, "silu", dtype)
    chosen = torch.tensor([[0, 1], [1, 3], [3, 0]], device=DEVICE)
    expected = kernels.run_experts(x, chosen, weights, experts)
    x[1] = experts.gate_up[2] = experts.down[2] = math.nan
    found = kernels.run_experts(x, chosen, weights, experts)
    assert found[1].isnan().all()
    assert_rounds_alike(found[::2], expected[::2])
