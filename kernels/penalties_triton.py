"""The repetition, frequency and presence penalties, in Triton.

A program counts its row's tokens in scratch memory, of which it clears and touches only those tokens' entries.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from decodelab.kernels.history import History
from decodelab.kernels.history_triton import token_at


@triton.jit(do_not_specialize=["vocab", "row_stride", "generated_stride"])
def _penalise(
    scores: tl.tensor,
    token_buffer: tl.tensor,
    prompts: tl.tensor,
    requests: tl.tensor,
    generated: tl.tensor,
    lengths: tl.tensor,
    penalties: tl.tensor,
    scratch: tl.tensor,
    vocab: tl.tensor,
    row_stride: tl.tensor,
    token_stride: tl.tensor,
    generated_stride: tl.tensor,
    WITH_PROMPT: tl.constexpr,
    N: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    request = tl.load(requests + row)
    r = tl.load(penalties + request * 3, request >= 0, 1.0).to(tl.float32)
    f = tl.load(penalties + request * 3 + 1, request >= 0, 0.0).to(tl.float32)
    p = tl.load(penalties + request * 3 + 2, request >= 0, 0.0).to(tl.float32)
    if (r != 1) | (f != 0) | (p != 0):
        prompt, size = token_buffer + tl.load(prompts + request * 2), tl.load(prompts + request * 2 + 1)
        output, total, counts = generated + row * generated_stride, size + tl.load(lengths + row), scratch + row * vocab
        for phase in tl.static_range(3):
            for first in range(0 if WITH_PROMPT else size, total, N):
                index = first + tl.arange(0, N)
                token = token_at(prompt, size, output, index, index < total).to(tl.int64)
                if phase == 0:
                    tl.store(counts + token, 0, index < total)
                elif phase == 1:
                    tl.atomic_add(counts + token, 1, index < total, sem="relaxed")
                else:  # of a token's occurrences, exactly one gets its count
                    count = tl.atomic_xchg(counts + token, 0, index < total, sem="relaxed")
                    place, owner = scores + row * row_stride + token * token_stride, (index < total) & (count > 0)
                    x = tl.load(place, owner, 0.0).to(tl.float32)
                    tl.store(place, tl.where(x < 0, x * r, tl.div_rn(x, r)) - f * count - p, owner)
            tl.debug_barrier()


def penalise(scores: Tensor, history: History, penalties: Tensor, with_prompt: bool) -> None:
    """See the torch version."""
    scratch = torch.empty(scores.shape, dtype=torch.int32, device=scores.device)
    sizes = scores.shape[1], *scores.stride(), history.generated.stride(0)
    _penalise[(len(scores),)](
        scores, *history, penalties, scratch, *sizes, WITH_PROMPT=with_prompt, N=1024, num_warps=8
    )
