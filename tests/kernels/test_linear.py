"""The CPU's linear layer, whose packed copies must be the weights themselves."""

import pytest
import torch
from torch.testing import assert_close

from decodelab.kernels.linear import Linear, linears, packs

pytestmark = pytest.mark.skipif(not packs(torch.empty(256, 256)), reason="needs an x86 CPU with oneDNN")


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def linear(x, weight, bias, packed):
    return linears(x, [Linear(weight, bias)], packed)[0]


def checkpoint(last):
    """As saved in bfloat16, with rows far outside float16's range, and then given a `last` entry."""
    weight = (randn(300, 256) * torch.logspace(-12, 12, 300)[:, None]).bfloat16().float()
    weight[1], weight[-1, -1] = 0, last
    return weight


@pytest.mark.parametrize(("last", "narrow"), [(2.0**30, True), (2.0**30 + 2**10, False), (2.0**-10, False)])
def test_a_weight_is_held_in_16_bits_only_if_no_bit_is_lost(last, narrow):
    weight, packed = checkpoint(last), {}
    columns = torch.cat([linear(some, weight, None, packed) for some in torch.eye(256).split(16)])
    assert torch.equal(columns.T, weight)
    assert (packed[(id(weight),), "narrow"] is not None) == narrow


@pytest.mark.parametrize("rows", [1, 5, 100, 200])
@pytest.mark.parametrize("saved", [torch.bfloat16, torch.float32], ids=str)
def test_every_path_computes_in_float32(rows, saved):
    x, weight, bias = randn(1, rows, 256), randn(256, 300).to(saved).float().T, randn(300)
    expected = x.double() @ weight.double().T + bias
    for layout in (weight, weight.contiguous()):
        assert_close(linear(x, layout, bias, {}).double(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_weight_that_is_not_finite_still_shows(bad):
    assert linear(torch.ones(1, 256), checkpoint(bad), None, {}).isfinite().sum() == 299


@pytest.mark.parametrize("rows", [1, 100, 280])
def test_layers_that_are_packed_together_keep_their_own_results(rows):
    x, layers = randn(rows, 256), [Linear(randn(300, 256), randn(300)), Linear(randn(70, 256), None)]
    assert_close(
        list(linears(x, layers, {})), [torch.nn.functional.linear(x, *one) for one in layers], atol=1e-4, rtol=0
    )
