"""Bad words and sequence bias, in Triton. A grid sized to the device takes turns at (row, chunk of its list) items."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from decodelab.kernels.history import History
from decodelab.kernels.history_triton import token_at

_CHUNK = 256


@triton.jit(do_not_specialize=["rows", "chunks", "row_stride", "generated_stride"])
def _bias_words(
    scores: tl.tensor,
    token_buffer: tl.tensor,
    prompts: tl.tensor,
    requests: tl.tensor,
    generated: tl.tensor,
    lengths: tl.tensor,
    lists: tl.tensor,
    rows: tl.tensor,
    chunks: tl.tensor,
    row_stride: tl.tensor,
    token_stride: tl.tensor,
    generated_stride: tl.tensor,
    N: tl.constexpr,
) -> None:
    for item in range(tl.program_id(0), rows * chunks, tl.num_programs(0)):
        row = tl.cast(item // chunks, tl.int64)
        request, length = tl.load(requests + row), tl.load(lengths + row)
        entry = lists + tl.maximum(request, 0) * 5
        groups = tl.load(entry + 1)
        applies = (request >= 0) & (tl.load(entry + 2) <= length) & (length < tl.load(entry + 3))
        if applies & (item % chunks * N < groups):
            words, earliest = token_buffer + tl.load(entry), tl.load(entry + 4)
            prompt, size = token_buffer + tl.load(prompts + request * 2), tl.load(prompts + request * 2 + 1)
            output, total = generated + row * generated_stride, size + length
            group = item % chunks * N + tl.arange(0, N)
            first, stop = tl.load(words + group, group < groups, 0), tl.load(words + group + 1, group < groups, 0)

            bias, target = tl.zeros([N], tl.float32), tl.zeros([N], tl.int32)
            for offset in range(0, tl.max(stop - first), 3):
                record, present = words + first + offset, first + offset < stop
                rest = tl.load(record + 1, present, 1) - 1
                last = words + tl.load(record, present, 0) + rest
                matched = present & (total - rest >= earliest)
                back = 1
                while tl.max(tl.where(matched, rest, 0)) >= back:
                    seen = token_at(prompt, size, output, total - back, total >= back)
                    matched &= tl.load(last - back, matched & (rest >= back), -1) == tl.where(rest >= back, seen, -1)
                    back += 1
                bias += tl.load(record + 2, matched, 0).to(tl.float32, bitcast=True)
                target = tl.maximum(target, tl.load(last, matched, 0))
            place = scores + row * row_stride + target.to(tl.int64) * token_stride
            tl.store(place, tl.load(place, bias != 0, 0.0).to(tl.float32) + bias, bias != 0)


@functools.cache
def _programs(device: torch.device) -> int:
    return 8 * torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 3


def bias_words(scores: Tensor, history: History, lists: Tensor, most_groups: int) -> None:
    """See the torch version."""
    sizes = len(scores), triton.cdiv(most_groups, _CHUNK), *scores.stride(), history.generated.stride(0)
    _bias_words[(_programs(scores.device),)](scores, *history, lists, *sizes, N=_CHUNK)
