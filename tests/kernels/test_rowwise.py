"""The Triton kernels that work row by row, against their torch versions."""

import math

import pytest
import torch
from torch.testing import assert_close

from decodelab.kernels.backend import TORCH
from decodelab.kernels.linear import Linear
from decodelab.kernels.norm import RMSNorm
from tests.models import DEVICE, DTYPES

pytestmark = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def randn(*shape, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


def assert_rounds_alike(actual, expected):
    """Within a few roundings: the torch versions round after each operation."""
    error = 4 * torch.finfo(actual.dtype).eps
    assert_close(actual, expected, atol=error, rtol=error)


@pytest.mark.parametrize(("offset", "rounds_first"), [(0.0, True), (0.0, False), (1.0, False), (1.0, True)])
@pytest.mark.parametrize("size", [8, 576, 4096])
def test_rms_norm(triton, dtype, size, offset, rounds_first):
    x, norm = randn(3, 5, size, dtype=dtype)[:, :2] * 3, RMSNorm(randn(size, dtype=dtype), 0.01, offset, rounds_first)
    expected = TORCH.rms_norm(x, norm)
    assert_rounds_alike(triton.rms_norm(x, norm), expected)
    for kernels in (triton, TORCH):
        residual = expected.sign().contiguous()  # so that no sum cancels
        added = expected + residual
        assert kernels.rms_norm(x, norm, residual) is residual
        assert_rounds_alike(residual, added)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, when a closed gate overflows
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("size", [48, 1536])
def test_a_gate(triton, dtype, size, activation):
    gate, up = randn(1, 5, 2 * size, dtype=dtype).chunk(2, -1)
    gate[0, 0] *= 1000
    assert_rounds_alike(triton.gated(gate, up, activation), TORCH.gated(gate, up, activation))


@pytest.mark.parametrize(("share", "wide_angles"), [(0, False), (1, False), (1, True), (0.25, False), (0.75, True)])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(9, 3, 64), (7, 1, 80), (32, 8, 128), (2, 2, 256)])
def test_store_writes_only_its_slots(triton, dtype, heads, kv_heads, dim, share, wide_angles):
    """The `share` of each head turns."""
    angle = randn(4, int(share * dim), dtype=torch.float32 if wide_angles else dtype)
    slot = torch.tensor([7, 1, 4, 2], device=DEVICE)

    def run(kernels):
        packed, pool = randn(4, heads + 2 * kv_heads, dim, dtype=dtype), randn(2, 9, kv_heads, dim, dtype=dtype)
        query, key, value = packed.split([heads, kv_heads, kv_heads], 1)
        kernels.store(query, key, value, (angle.cos(), angle.sin()) if share else None, pool, slot)
        return packed, pool

    for actual, expected in zip(run(triton), run(TORCH), strict=True):
        assert_rounds_alike(actual, expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("vocab", [5, 4096, 9001])
def test_log_softmax_of_chosen_rows(triton, dtype, vocab):
    logits = randn(4, vocab, dtype=dtype) * 5 - 100
    logits[1, :-2] = -math.inf
    rows = torch.tensor([[3, 1, 1], [0, 2, 3]], device=DEVICE)
    for kernels in (triton, TORCH):
        logprobs = kernels.shifted(logits, rows, kernels.logsumexp(logits, rows))
        assert_close(logprobs, logits[rows].double().log_softmax(-1).float(), atol=2e-5, rtol=0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("vocab", [5, 9001])
def test_a_row_that_is_no_distribution_has_no_finite_normaliser(triton, dtype, vocab):
    logits = randn(5, vocab, dtype=dtype)
    logits[0, -1], logits[1], logits[2, 0], logits[3] = math.nan, math.nan, math.inf, -math.inf
    for kernels in (triton, TORCH):
        finite = kernels.logsumexp(logits, torch.arange(5, device=DEVICE)).isfinite()
        assert finite.tolist() == [False, False, False, False, True]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rotate", [False, True])
def test_a_guess_that_overflows_stores_zeros_and_keeps_the_nan_to_itself(triton, dtype, rotate):
    angle, slot = randn(4, 24, dtype=dtype), torch.arange(4, device=DEVICE)
    for kernels in (triton, TORCH):
        query, key, value = randn(4, 9, 24, dtype=dtype).split([3, 3, 3], 1)
        key[1, 2, 5], value[2, 0, 23], pool = math.inf, math.nan, randn(2, 4, 3, 24, dtype=dtype)
        kernels.store(query, key, value, (angle.cos(), angle.sin()) if rotate else None, pool, slot, True)
        assert query.isnan().flatten(1).all(1).tolist() == [False, True, True, False]
        assert (pool == 0).transpose(0, 1).flatten(1).all(1).tolist() == [False, True, True, False]
        assert torch.equal(pool[1, ::3], value[::3])


def layer(outputs, inputs, biased, dtype, shift=0):
    weight = randn(outputs + shift, inputs, dtype=dtype)[shift:] / inputs**0.5
    return Linear(weight, randn(outputs + shift, dtype=dtype)[shift:] if biased else None)


def exactly(x, layer):
    return torch.nn.functional.linear(x.double(), *(None if part is None else part.double() for part in layer))


def assert_sums_alike(actual, expected):
    error = 16 * torch.finfo(actual.dtype).eps  # the sums are long
    assert_close(actual.double(), expected, atol=error, rtol=error)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "biased", "add"),
    [(1, 32, 19, False, False), (16, 48, 70, True, True), (300, 24, 8, False, True), (300, 24, 8, True, False)],
)
def test_a_projection_with_its_residual(kernels, dtype, rows, inputs, outputs, biased, add):
    x, own, residual = (
        randn(rows, inputs, dtype=dtype),
        layer(outputs, inputs, biased, dtype),
        randn(rows + 1, outputs, dtype=dtype),
    )
    out = residual.clone()
    kernels.project(x, own, None, out[:-1], add)
    assert_sums_alike(out[:-1], exactly(x, own) + add * residual[:-1])
    assert torch.equal(out[-1], residual[-1])


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "biased"),
    [
        (5, 592, 48, (True, False)),
        (30, 64, 40, (False, True)),
        (50, 160, 70, (False, False)),
        (200, 80, 130, (True, True)),
        (300, 16, 8, (True, True)),
    ],
)
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_a_gated_projection(kernels, dtype, rows, inputs, outputs, biased, activation):
    x = randn(rows, inputs, dtype=dtype)
    gate, up = (layer(outputs, inputs, own, dtype, shift) for shift, own in enumerate(biased))
    expected = TORCH.gated(exactly(x, gate), exactly(x, up), activation)
    assert_sums_alike(kernels.project_gated(x, gate, up, None, activation), expected)


@pytest.mark.parametrize("biased", [(False,) * 3, (True,) * 3, (False, False, True)])
@pytest.mark.parametrize(("rows", "inputs", "sizes"), [(3, 592, (70, 24, 8)), (130, 48, (128, 40, 40))])
def test_queries_keys_and_values_from_three_separate_weights(kernels, dtype, rows, inputs, sizes, biased):
    x = randn(rows, inputs, dtype=dtype)
    layers = [layer(sizes[i], inputs, biased[i], dtype, shift=i) for i in range(3)]
    for actual, own in zip(kernels.project_qkv(x, *layers, None), layers, strict=True):
        assert_sums_alike(actual, exactly(x, own))
