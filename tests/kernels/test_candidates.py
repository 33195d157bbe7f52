import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from decodelab.kernels.candidates import top_candidates
from tests.models import DEVICE


@given(
    width=st.integers(1, 5),
    vocab=st.sampled_from([1, 3, 255, 256, 257, 1000, 5003]),
    k=st.integers(1, 40),
    coarse=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_it_finds_the_totals_of_a_full_sort(width, vocab, k, coarse, seed):
    torch.manual_seed(seed)
    scores, base = torch.randn(3, width, vocab, device=DEVICE), torch.randn(3, width, device=DEVICE)
    scores = scores.round() if coarse else scores  # many ties
    scores[torch.rand_like(scores) < 0.3] = -math.inf
    base[torch.rand_like(base) < 0.3] = -math.inf
    everything = scores + base[..., None]
    scores[base.isneginf()] = math.nan  # an unused row may hold anything

    totals, row, token = top_candidates(scores, base, k)

    padded = torch.nn.functional.pad(everything.flatten(1), (0, k), value=-math.inf)
    assert torch.equal(totals, padded.sort(descending=True).values[:, :k])
    for request, found in enumerate(totals.isfinite()):
        assert torch.equal(everything[request, row[request], token[request]][found], totals[request][found])
        assert len((row * vocab + token)[request][found].unique()) == found.sum()
