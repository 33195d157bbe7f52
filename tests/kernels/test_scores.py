"""The kernels around the caller's Python: both versions against plain Python."""

import math

import pytest
import torch

from tests.models import DEVICE


@pytest.mark.parametrize("vocab", [7, 4096, 5000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_rows_move_with_infinity_bounded_and_nan_reported(kernels, vocab, dtype):
    source = torch.randn(4, vocab, generator=torch.Generator().manual_seed(0)).to(DEVICE, dtype)
    source[0, 1], source[0, 2], source[1, -1], source[3, 0] = math.inf, -math.inf, math.nan, math.nan
    lines, places = (torch.tensor(one, device=DEVICE) for one in ([1, 0, -1, 3, 0, 2], [0, 5, 1, -1, 2, 4]))
    target = torch.full((6, vocab), 9.0, device=DEVICE)
    assert kernels.move_rows(source, lines, target, places).tolist() == [True] + [False] * 5

    first = source[0].float().index_fill(0, lines[:1], 1e4)
    expected = [source[1].float(), torch.zeros_like(first), first, torch.full_like(first, 9), source[2].float(), first]
    torch.testing.assert_close(target, torch.stack(expected), equal_nan=True, atol=0, rtol=0)


@pytest.mark.parametrize(("vocab", "words"), [(70, 3), (70, 2), (20, 2), (5000, 157)])
def test_only_tokens_with_their_bit_stay(kernels, vocab, words):
    generator = torch.Generator().manual_seed(0)
    masks = torch.randint(-(2**31), 2**31, (3, words), generator=generator, dtype=torch.int32)
    scores, lines = torch.randn(4, vocab + 3, generator=generator).to(DEVICE)[:, :vocab], [2, 0, 2, 1]
    expected = [
        [
            score if token < 32 * words and mask[token // 32] >> token % 32 & 1 else -math.inf
            for token, score in enumerate(row)
        ]
        for row, mask in zip(scores.tolist(), masks[lines].tolist(), strict=True)
    ]
    kernels.keep_allowed(scores, masks.to(DEVICE), torch.tensor(lines, device=DEVICE))
    assert scores.tolist() == expected
