"""The convolution and the scans, against a loop over each token's own path in float64."""

import numpy as np
import pytest
import torch
from torch.nn.functional import silu, softplus

from decodelab.engine.base.staging import upload
from decodelab.engine.runner.state_runs import CONTINUES, layout_of, packed_states
from decodelab.kernels.convolution import Convolution
from decodelab.kernels.gated_norm import GatedRMSNorm
from decodelab.kernels.scan import ScanInputs
from decodelab.kernels.state_layout import step_layout
from tests.models import DEVICE, DTYPES

SLOTS = 12
# Groups, heads, and the sizes of a key and a value. The last three are as in Falcon-H1, Nemotron-H and Qwen3.5.
SHAPES = [(2, 4, 6, 10), pytest.param((1, 1, 24, 40), marks=pytest.mark.extended)]
SHAPES += [
    pytest.param(shape, marks=pytest.mark.gpu) for shape in [(1, 8, 256, 64), (2, 8, 128, 80), (16, 32, 128, 128)]
]


def rows():
    """A chain 3, 4, 5 on slot 1 with a sibling 6, out of order; a fork of slot 2; a first token; padding."""
    source, target = torch.tensor([[4, 1, 3, 3, 2, 2, 0, 0], [5, 3, 4, 6, 7, 8, 9, 0]], device=DEVICE)
    return step_layout(source, target, SLOTS)


def prompts(chunk):
    """Runs of several chunks with a checkpoint, of one token, that end in their own source, and of no slot; padding."""
    lengths, first_sources = [150, 1, 2, 37, 5], [1, 2, 3, 4, 0]
    ends = np.cumsum(lengths)
    sources, targets = np.full(ends[-1], CONTINUES), np.zeros(ends[-1], np.int64)
    sources[ends - lengths], targets[ends - 1] = first_sources, [5, 6, 3, 4, 0]
    targets[[70, ends[2]]] = 7, 8
    return layout_of(upload(packed_states(sources, targets, chunk, ends[-1] + 3), DEVICE), chunk), int(ends[-1])


def made(kind, chunk=16):
    """A layout, and how many of its tokens are not padding."""
    return (rows(), 7) if kind == "step" else prompts(chunk)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def pool(*shape, dtype=torch.float32):
    states = randn(SLOTS, *shape, dtype=dtype)
    states[0] = 0
    return states


def followed(layout, real, states, advance):
    """The outputs and the pool, if `advance(state, token)` gives a token's output and the state after it."""
    previous, source, target = (column.tolist() for column in layout[:3])
    after, done = states.double(), {}

    def at(token):
        if token not in done:
            before = at(previous[token] - 1)[1] if previous[token] else states[source[token]].double()
            done[token] = advance(before, token)
        return done[token]

    outputs = torch.stack([at(token)[0] for token in range(real)])
    for token in filter(target.__getitem__, range(real)):
        after[target[token]] = done[token][1]
    return outputs, after


def assert_near(ours, expected, dtype):
    assert (ours - expected).abs().max() <= max(2e-5, 4 * torch.finfo(dtype).eps) * expected.abs().max()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("width", "plain"), [(4, False), (3, True), (2, False)])
@pytest.mark.parametrize("kind", ["step", "prefill"])
def test_a_convolution_follows_each_tokens_path(kernels, kind, width, plain, dtype):
    torch.manual_seed(0)
    (layout, real), channels = made(kind), 300 if width == 4 else 20
    x, windows = randn(len(layout.target), channels + 5, dtype=dtype)[:, 5:], pool(width - 1, channels, dtype=dtype)
    weight, bias = randn(channels, width, dtype=dtype), None if plain else randn(channels, dtype=dtype)

    def advance(window, token):
        inputs = torch.cat([x[token, None].double(), window])
        total = (inputs.flip(0).T * weight).sum(1)
        return total if plain else silu(total + bias), inputs[:-1]

    outputs, after = followed(layout, real, windows, advance)
    found = kernels.convolve(x, Convolution(weight, bias, silu=not plain), windows, layout)
    assert found.dtype == dtype
    assert_near(found[:real], outputs, dtype)
    assert torch.equal(windows.double(), after)


def scan_inputs(tokens, shape, dtype):
    """The keys are alike, which makes the delta rule's triangular system hard, and lie among other values."""
    groups, heads, key_size, value_size = shape
    joined = randn(tokens, 2 * groups * key_size + heads * value_size, dtype=dtype)
    joined[:, groups * key_size : 2 * groups * key_size] += 2
    query, key, value = joined.split([groups * key_size, groups * key_size, heads * value_size], 1)
    decay = -softplus(randn(tokens, heads)) * torch.logspace(-3, 1, heads, device=DEVICE)
    heads_of = (part.unflatten(1, (count, -1)) for part, count in ((query, groups), (key, groups), (value, heads)))
    return ScanInputs(*heads_of, decay, randn(tokens, heads).sigmoid())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("delta", [True, False])
@pytest.mark.parametrize("kind", ["step", "prefill"])
def test_a_scan_follows_each_tokens_path(kernels, kind, delta, shape, dtype):
    torch.manual_seed(0)
    groups, heads, key_size, value_size = shape
    layout, real = made(kind, kernels.chunk_size(dtype, value_size, key_size))
    inputs, states = scan_inputs(len(layout.target), shape, dtype), pool(heads, value_size, key_size)

    def advance(state, token):
        query, key, value, decay, rate = (part[token].double() for part in inputs)
        if delta:
            query, key = (x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt() for x in (query, key))
            query = query / key_size**0.5
        query, key = (x.repeat_interleave(heads // groups, 0) for x in (query, key))
        state = state * decay.exp()[:, None, None]
        new = value - torch.einsum("hvk,hk->hv", state, key) * delta
        state = state + torch.einsum("h,hv,hk->hvk", rate, new, key)
        return torch.einsum("hvk,hk->hv", state, query), state

    outputs, after = followed(layout, real, states, advance)
    found = kernels.scan(inputs, delta, states, layout)
    assert found.dtype == dtype
    assert found.isfinite().all()
    assert_near(found[:real], outputs, dtype)
    assert_near(states, after, dtype)
    assert not states[0].any()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's
@pytest.mark.parametrize(("kind", "spoiled", "reached"), [("step", 2, [0, 2]), ("prefill", 150, [150])])
def test_a_nan_reaches_only_the_tokens_after_it(kernels, kind, spoiled, reached):
    (layout, real), shape = made(kind), SHAPES[0]
    inputs = scan_inputs(len(layout.target), shape, torch.float32)
    for part in inputs:
        part[spoiled] = torch.nan
    scanned = kernels.scan(inputs, True, pool(4, 10, 6), layout)
    convolved = kernels.convolve(inputs.value.flatten(1), Convolution(randn(40, 4), None, True), pool(3, 40), layout)
    for found in (scanned.flatten(1), convolved):
        assert found[:real].isnan().any(1).nonzero()[:, 0].tolist() == reached


def test_slots_that_form_a_cycle_do_not_hang_a_step(kernels):
    """A job that has run out of slots gets arbitrary ones, and its next step is already on its way."""
    source, target = torch.tensor([[1, 2, 3], [2, 1, 4]], device=DEVICE)
    inputs, states = scan_inputs(3, SHAPES[0], torch.float32), pool(4, 10, 6)
    alone = kernels.scan(
        ScanInputs(*(part[2:] for part in inputs)), True, states, step_layout(source[2:], target[2:], 5)
    )
    assert_near(kernels.scan(inputs, True, states, step_layout(source, target, 5))[2:], alone, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_gates_keep_even_the_slowest_decays(kernels, dtype):
    a = torch.linspace(-30, 30, 300).view(50, 6).to(DEVICE, dtype)
    b, log_scale, bias = randn(50, 6, dtype=dtype), randn(6, dtype=dtype), randn(6, dtype=dtype)
    decay, rate = kernels.delta_gates(a, b, log_scale, bias)
    expected = -log_scale.double().exp() * softplus(a.double() + bias)
    torch.testing.assert_close(decay, expected.float(), rtol=5e-5, atol=0)
    torch.testing.assert_close(rate, b.double().sigmoid().float())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(3, 5, 6), (11, 128), (2, 1500)], ids=str)
def test_the_gated_norm_normalises_before_it_gates(kernels, shape, dtype):
    x, gate, weight = randn(*shape, dtype=dtype), randn(*shape, dtype=dtype), randn(shape[-1], dtype=dtype)
    expected = x.double() * (x.double().square().mean(-1, keepdim=True) + 0.1).rsqrt() * weight * silu(gate.double())
    assert_near(kernels.gated_norm(x, gate, GatedRMSNorm(weight, 0.1)), expected, dtype)
