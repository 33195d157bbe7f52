"""Cuts against HF's warpers, and draws against their distribution."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from decodelab.kernels.backend import TORCH, choose
from decodelab.kernels.gumbel_sample import RandomKey, gumbel, uniform
from decodelab.kernels.topk_topp import Warp
from tests.models import DEVICE, DTYPES
from tests.statistics import p_value
from tests.sweeps import sweep

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about masked lanes

warps = st.builds(
    Warp,
    temperature=st.sampled_from([0.3, 1.0, 2.0]),
    top_k=st.sampled_from([0, 0, 1, 7, 50, 300, 10**6]),
    top_p=st.sampled_from([1.0, 0.0, 0.31, 0.9, 0.99]),
    min_p=st.sampled_from([0.0, 0.0, 0.05, 1.0]),
    keep=st.sampled_from([1, 1, 3]),
)
VOCABS = [3, 130, 5003, 128256 if DEVICE.type == "cuda" else 2049]


def arange(n):
    return torch.arange(n, device=DEVICE)


def logits(seed, vocab, dtype):
    """Three rows, strided: a flat one with a huge outlier, a peaked one with bans, and one that is all ties."""
    torch.manual_seed(seed)
    x = torch.randn(3, 2 * vocab + 1, device=DEVICE).to(dtype)[:, 1 :: 1 + seed % 2][:, :vocab]
    x[0, 1] = torch.finfo(dtype).min
    x[1] = x[1] * 4 - 20
    x[1, 1::3] = -math.inf
    x[2] = x[2].round()
    return x


def kept_by_hf(x, warp, slack):
    x = x.double() / warp.temperature
    if warp.top_k:
        x = TopKLogitsWarper(warp.top_k, min_tokens_to_keep=warp.keep)(None, x)
    if warp.top_p < 1:
        x = TopPLogitsWarper(max(0, warp.top_p + slack), min_tokens_to_keep=warp.keep)(None, x)
    if warp.min_p:
        x = MinPLogitsWarper(warp.min_p * (1 - slack) if warp.min_p < 1 else 1, min_tokens_to_keep=warp.keep)(None, x)
    return x.isfinite().sum(1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("vocab", sweep(VOCABS, quick=[3, 5003]))
@settings(max_examples=15)
@given(seed=st.integers(0, 10**6), warp=warps)
def test_a_cut_keeps_as_many_tokens_as_hf_and_ties_go_to_the_lowest_ids(kernels, dtype, seed, vocab, warp):
    x, rows = logits(seed, vocab, dtype), torch.tensor([2, 0, 1], device=DEVICE)
    cut = kernels.find_cut(x, rows, warp)
    x = x[rows].float()
    kept = cut.keeps(x) & (x > -1e4)
    count = kept.sum(1)
    x = x.masked_fill(x <= -1e4, -math.inf)  # whether the outlier stays makes no difference
    assert (kept_by_hf(x, warp, -1e-5) <= count).all()  # float32 sums may differ so far
    assert (count <= kept_by_hf(x, warp, 1e-5)).all()
    assert torch.equal(kept.gather(1, x.argsort(descending=True, stable=True)), arange(vocab) < count[:, None])
    assert torch.equal(cut.peak, x.amax(1))


@pytest.mark.parametrize(("top_p", "kept"), [(0.74, 2), (0.76, 3), (0.88, 4)])
def test_top_p_on_a_case_by_hand(kernels, top_p, kept):
    x = torch.tensor([[0.5, 0.25, 0.125, 0.125]], device=DEVICE).log()
    assert kernels.find_cut(x, arange(1), Warp(top_p=top_p)).keeps(x)[0].tolist() == [i < kept for i in range(4)]


@pytest.mark.parametrize("scale", sweep([0.01, 1.0, 30.0], quick=[1.0]))
@pytest.mark.parametrize("warp", [Warp(top_p=0.5), Warp(top_k=9000), Warp(top_k=14000, top_p=0.97)], ids=str)
def test_rows_that_take_several_passes(triton, scale, warp):
    x = logits(0, 30011, torch.float32) * scale
    ours, exact = (kernels.find_cut(x, arange(3), warp).keeps(x) & x.isfinite() for kernels in (triton, TORCH))
    assert ((ours != exact).sum(1) <= (warp.top_p < 1)).all()  # float32 sums may move a cut by one token


def draws(kernels, x, rows, warp, stream):
    return kernels.draw(x, rows, kernels.find_cut(x, rows, warp), warp.divisor, stream)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(seed=st.integers(0, 2**63 - 9), vocab=st.sampled_from(VOCABS), warp=warps)
def test_both_versions_draw_the_same_tokens(triton, dtype, seed, vocab, warp):
    x, rows = logits(seed, vocab, dtype), arange(4) % 3
    stream = RandomKey(seed + arange(4), arange(4) * 7, arange(4) // 2, seed % 3)
    cut = TORCH.find_cut(x, rows, warp)
    assert torch.equal(triton.draw(x, rows, cut, warp.divisor, stream), TORCH.draw(x, rows, cut, warp.divisor, stream))


def stacked(warps):
    return Warp(*torch.tensor([warp[:4] for warp in warps], dtype=torch.float64, device=DEVICE).T, warps[0].keep)


@settings(max_examples=8)
@given(seed=st.integers(0, 10**6), each=st.lists(warps, min_size=3, max_size=3))
def test_requests_with_their_own_numbers_get_what_each_would_alone(kernels, seed, each):
    """They share their rows and their keys, and the last is padding, whose numbers are all 0."""
    each = [warp._replace(keep=each[0].keep) for warp in [*each, Warp(0.0, 0, 0.0, 0.0)]]
    x, rows = logits(seed, 130, torch.float32), arange(3)
    key = RandomKey(rows + seed, rows, rows, 0)
    all_rows, all_keys = rows.repeat(4), RandomKey(*(part.repeat(4) for part in key[:3]), 0)
    cut = kernels.find_cut(x, all_rows, stacked(each))
    assert torch.equal(cut.keeps(x[all_rows]), torch.cat([kernels.find_cut(x, rows, one).keeps(x) for one in each]))
    tokens = kernels.draw(x, all_rows, cut, stacked(each).temperature, all_keys)
    assert torch.equal(tokens, torch.cat([draws(kernels, x, rows, one, key) for one in each]))


def test_requests_with_one_temperature_and_one_key_draw_within_their_own_cuts(kernels):
    x, zeros = -arange(130)[None] / 999, arange(2) * 0
    key = RandomKey(zeros, zeros, zeros, 0)
    (free,) = draws(kernels, x, zeros, Warp(), key).unique().tolist()
    assert draws(kernels, x, zeros, Warp(top_k=arange(2)), key).tolist() == [free, 0] != [0, 0]


@pytest.mark.parametrize("temperatures", [(1.0, 1.7), (0.3, 1.7, 1e-40, 0.0)], ids=str)
def test_a_tensor_of_temperatures_divides_as_its_numbers_do(temperatures):
    x = torch.randn(len(temperatures), 2, 130, device=DEVICE) * 1e10
    together = stacked([Warp(one) for one in temperatures]).tempered(x)
    assert torch.equal(together, torch.stack([Warp(one).tempered(x[i]) for i, one in enumerate(temperatures)]))
    assert together.amax(-1).isfinite().all()


def test_a_draw_is_what_it_would_be_alone_however_many_repeat_it(kernels):
    x, warp = torch.randn(2, 130, device=DEVICE) / 9, Warp(top_p=0.9)
    given = torch.cat([torch.eye(4), torch.zeros(2, 4), torch.eye(4)]).to(DEVICE, torch.int64)  # rows, and their keys

    def tokens(some):
        rows, *keys = some.T.contiguous()
        return draws(kernels, x, rows, warp, RandomKey(*keys, 0)).tolist()

    assert tokens(given) == [tokens(one[None])[0] for one in given]


def test_large_seeds_stay_apart_beside_a_lane_of_floats():
    x, zeros = torch.zeros(1, 999, device=DEVICE), torch.zeros(6, dtype=torch.int64, device=DEVICE)
    seed = 2**40 + torch.arange(6, device=DEVICE)
    whole, real = (draws(TORCH, x, zeros, Warp(), RandomKey(seed, zeros, lane, 0)) for lane in (zeros, zeros.float()))
    assert real.tolist() == whole.tolist() != [whole[0]] * 6


@pytest.mark.parametrize("counter", ["seed", "position", "lane"])
def test_draws_fit_their_distribution_and_neighbours_are_independent(counter):
    n, x, warp = 60_000, torch.tensor([[1.0, -1, 0.5, -9, 2, 0, -3]], device=DEVICE), Warp(1.5, top_k=6)
    stream = RandomKey(arange(n) * 0, arange(n) * 0, arange(n) * 0, 0)._replace(**{counter: arange(n)})
    tokens = draws(choose(DEVICE), x, arange(n) * 0, warp, stream)
    exact = (x[0] / 1.5).masked_fill(x[0] == -9, -math.inf).softmax(0)
    assert p_value(tokens.bincount(minlength=7), exact) > 1e-3
    assert p_value((tokens[::2] * 7 + tokens[1::2]).bincount(minlength=49), exact.outer(exact).flatten()) > 1e-3
    wrong = (x[0] / 1.4).masked_fill(x[0] == -9, -math.inf).softmax(0)
    assert p_value(tokens.bincount(minlength=7), wrong) < 1e-6

    other_purpose = draws(choose(DEVICE), x, arange(n) * 0, warp, stream._replace(purpose=1))
    assert p_value((tokens * 7 + other_purpose).bincount(minlength=49), exact.outer(exact).flatten()) > 1e-3


def test_both_backends_make_the_same_uniforms(triton):
    stream = RandomKey(arange(3) * 2**40 + 5, arange(3), arange(3) * 7, 2)
    assert torch.equal(triton.uniform(stream, 2100), uniform(stream, 2100))


def test_the_noise_is_gumbel_far_into_its_tail():
    noise = gumbel(uniform(RandomKey(arange(40), arange(40) * 0, arange(40) * 0, 0), 100_000)).flatten()
    edges = torch.arange(-2.0, 13.0, device=DEVICE)
    cdf = torch.cat([edges.new_zeros(1), (-(-edges.double()).exp()).exp(), edges.new_ones(1)])
    assert p_value(torch.bucketize(noise, edges).bincount(minlength=16), cdf.diff()) > 1e-3


@pytest.mark.parametrize("warp", [Warp(1e-4), Warp(1e-40), Warp(1e-40, 2, 0.5, 0.1, 2)], ids=str)
def test_a_tiny_temperature_takes_the_largest(kernels, warp):
    x = torch.tensor([[3, 12, -math.inf]], dtype=torch.float16, device=DEVICE)
    assert draws(kernels, x, arange(6) * 0, warp, RandomKey(arange(6), arange(6), arange(6), 0)).tolist() == [1] * 6


@pytest.mark.parametrize("warp", [Warp(), Warp(0.7, 5, 0.9, 0.1, 2)], ids=str)
def test_a_row_that_is_no_distribution_never_gives_an_id_outside_the_vocabulary(kernels, warp):
    x = torch.randn(5, 777, device=DEVICE)
    x[0], x[1], x[2, 5], x[3, 9] = math.nan, -math.inf, math.nan, math.inf
    tokens = draws(kernels, x, arange(5), warp, RandomKey(arange(5), arange(5), arange(5), 0)).tolist()
    assert tokens[:2] == [-1, -1]
    assert all(-1 <= token < 777 for token in tokens)
    assert tokens[4] >= 0
