"""The best continuations of each request, in torch on every device.

A top-k over rows x vocabulary is slow, so it is done in two small ones. The k best entries lie in the k chunks with
the largest maxima, and finding the maxima is one plain pass.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

_CHUNK = 256


def top_candidates(scores: Tensor, base: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """The k largest of `base` [requests, width] + `scores` [requests, width, vocab], for each request, best first.

    Returns totals, rows and tokens, each [requests, k]. A row whose base is -inf is left out, whatever its scores
    hold. Where fewer than k remain, the rest have the total -inf.
    """
    requests, _, vocab = scores.shape
    size = min(_CHUNK, vocab)
    whole = vocab // size * size
    peaks = scores[..., :whole].unflatten(-1, (-1, size)).amax(-1)
    if whole < vocab:
        peaks = torch.cat([peaks, scores[..., whole:].amax(-1, keepdim=True)], -1)
    chunks = peaks.shape[-1]
    peaks = (peaks + base[..., None]).masked_fill_(base.isneginf()[..., None], -math.inf).flatten(1)
    chosen = peaks.topk(min(k, peaks.shape[1]), sorted=False).indices

    row = chosen // chunks
    token = (chosen % chunks * size)[..., None] + torch.arange(size, device=scores.device)
    place = (row[..., None] * vocab + token.clamp(max=vocab - 1)).flatten(1)
    offset = base.gather(1, row)[..., None]
    totals = scores.flatten(1).gather(1, place).view(requests, -1, size) + offset
    totals = totals.masked_fill_((token >= vocab) | offset.isneginf(), -math.inf).flatten(1)
    if (missing := k - totals.shape[1]) > 0:
        totals, place = pad(totals, (0, missing), value=-math.inf), pad(place, (0, missing))
    totals, order = totals.topk(k)
    place = place.gather(1, order)
    return totals, place // vocab, place % vocab
