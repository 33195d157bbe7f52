"""The numbers that describe a softmax, against their definitions in float64."""

import math

import pytest
import torch
from torch.distributions import Categorical, kl_divergence
from torch.testing import assert_close

from tests.models import DEVICE, DTYPES

pytestmark = [pytest.mark.parametrize("dtype", DTYPES, ids=str), pytest.mark.parametrize("vocab", [2, 300, 9001])]


def logits_of(rows, vocab, dtype, seed):
    """With ties, banned tokens, and probabilities that underflow."""
    torch.manual_seed(seed)
    logits = (torch.randn(rows, vocab) * torch.logspace(0, 1.7, rows)[:, None]).round(decimals=1)
    logits[:, 1:][torch.rand(rows, vocab - 1) < 0.3] = -math.inf
    return logits.to(DEVICE, dtype)


def test_rank_and_entropy(kernels, vocab, dtype):
    logits, rows = logits_of(4, vocab, dtype, 0), torch.tensor([3, 0, 0, 2, 1], device=DEVICE)
    token = torch.tensor([0, 1, vocab - 1, vocab // 2, logits[1].argmax()], device=DEVICE)
    exact = logits[rows].double()

    rank, entropy = kernels.rank_and_entropy(logits, rows, kernels.logsumexp(logits, rows), token)

    assert torch.equal(rank, 1 + (exact > exact.gather(1, token[:, None])).sum(1))
    assert_close(entropy, Categorical(logits=exact).entropy().float(), atol=2e-5, rtol=1e-5)


def test_jensen_shannon(kernels, vocab, dtype):
    first, second = logits_of(4, vocab, dtype, 1), logits_of(4, vocab, dtype, 2)
    second[0] = first[0]
    p, q = (Categorical(logits=logits.double()) for logits in (first, second))
    middle = Categorical((p.probs + q.probs) / 2)
    exact = (kl_divergence(p, middle) + kl_divergence(q, middle)) / 2
    assert_close(kernels.jensen_shannon(first, second), exact.float(), atol=2e-5, rtol=1e-5)
