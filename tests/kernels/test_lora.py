"""LoRA's terms, against the formula in float64."""

import pytest
import torch
from torch.nn.functional import silu

from decodelab.kernels.lora import Adapter
from tests.models import DEVICE, DTYPES

# Rows, inputs, and each layer's outputs and rank.
CASES = [
    (1, 32, [(48, 2)]),
    (37, 1100, [(200, 16), (24, 16), (130, 16)]),
    (5, 72, [(40, 40), (40, 40)]),
    (3, 48, [(140, 4), (140, 8)]),
    (530, 80, [(20, 3), (20, 3)]),
]


def made(case, dtype, own_dtype):
    (rows, inputs, layers), generator = case, torch.Generator().manual_seed(0)

    def randn(dtype, *shape):
        return torch.randn(shape, generator=generator).to(DEVICE, dtype)

    x, results = randn(dtype, rows, inputs), [randn(dtype, rows, outputs) for outputs, _ in layers]
    adapters = [
        Adapter(randn(own_dtype, rank, inputs) / inputs**0.5, randn(own_dtype, outputs, rank) / rank**0.5, 0.5 + place)
        for place, (outputs, rank) in enumerate(layers)
    ]
    expected = [
        result.double() + scale * x.double() @ down.double().T @ up.double().T
        for result, (down, up, scale) in zip(results, adapters, strict=True)
    ]
    return x, results, adapters, expected


def assert_near(ours, expected, dtype):
    assert ours.dtype == dtype
    assert (ours - expected).abs().max() <= max(1e-5, 4 * torch.finfo(dtype).eps) * expected.abs().max()


@pytest.mark.parametrize("in_float32", [True, False])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_result_gains_its_own_term(kernels, case, dtype, in_float32):
    x, results, adapters, expected = made(case, dtype, torch.float32 if in_float32 else dtype)
    kernels.adapt(x, results, adapters)
    for result, right in zip(results, expected, strict=True):
        assert_near(result, right, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", [*CASES[2:], (37, 1100, [(200, 16)] * 2)], ids=str)
def test_the_gate_comes_after_both_terms(kernels, case, dtype):
    x, results, adapters, (gate, up) = made(case, dtype, torch.float32)
    assert_near(kernels.adapt_gated(x, results, adapters), silu(gate) * up, dtype)
