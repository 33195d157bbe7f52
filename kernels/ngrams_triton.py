"""The ban on repeated n-grams, in Triton: a program for each row compares its end with every earlier place."""

import triton
import triton.language as tl
from torch import Tensor

from decodelab.kernels.history import History
from decodelab.kernels.history_triton import token_at


@triton.jit(do_not_specialize=["row_stride", "generated_stride"])
def _ban_ngrams(
    scores: tl.tensor,
    token_buffer: tl.tensor,
    prompts: tl.tensor,
    requests: tl.tensor,
    generated: tl.tensor,
    lengths: tl.tensor,
    sizes: tl.tensor,
    row_stride: tl.tensor,
    token_stride: tl.tensor,
    generated_stride: tl.tensor,
    N: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    request = tl.load(requests + row)
    n = tl.load(sizes + request, request >= 0, 0)
    if n > 0:
        prompt, size = token_buffer + tl.load(prompts + request * 2), tl.load(prompts + request * 2 + 1)
        output = generated + row * generated_stride
        tail = size + tl.load(lengths + row) - n + 1  # where the last n - 1 tokens start
        for first in range(0, tail, N):
            start = first + tl.arange(0, N)
            same = start < tail
            for i in range(0, n - 1):
                same &= token_at(prompt, size, output, start + i, same) == token_at(
                    prompt, size, output, tail + i, n > 0
                )
            token = token_at(prompt, size, output, start + n - 1, same)
            tl.store(scores + row * row_stride + token.to(tl.int64) * token_stride, -float("inf"), same)


def ban_ngrams(scores: Tensor, history: History, sizes: Tensor) -> None:
    """See the torch version."""
    _ban_ngrams[(len(scores),)](scores, *history, sizes, *scores.stride(), history.generated.stride(0), N=1024)
