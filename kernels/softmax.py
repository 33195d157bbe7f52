"""The softmax of chosen rows of logits, and numbers that describe it, in torch.

The log-softmax comes in two halves, since many steps need only the first.
"""

import torch
from torch import Tensor
from torch.special import entr

_CACHED = 2**18  # so many values stay in a CPU's cache between passes


def logsumexp(logits: Tensor, rows: Tensor) -> Tensor:
    """The float32 normaliser [...] of `logits` [n, vocab] at `rows` [...]. Not finite if the row is no distribution."""
    if rows.numel() > len(logits):  # a request's unused places repeat a row
        return logsumexp(logits, torch.arange(len(logits), device=rows.device))[rows]
    parts = []
    for some in rows.flatten().split(_rows_at_once(logits)):
        # The largest entry of the fused log-softmax is minus the log of the sum. torch's logsumexp takes twice as long.
        chosen = logits.index_select(0, some).float()
        parts.append(chosen.amax(1) - chosen.log_softmax(1).amax(1))
    return torch.cat(parts).view(rows.shape)


def shifted(logits: Tensor, rows: Tensor, shift: Tensor) -> Tensor:
    """`logits` [n, vocab] at `rows` [...], less `shift` [...], as a new float32 tensor [..., vocab]."""
    return logits.index_select(0, rows.flatten()).float().view(*rows.shape, logits.shape[1]).sub_(shift[..., None])


def rank_and_entropy(logits: Tensor, rows: Tensor, normaliser: Tensor, token: Tensor) -> tuple[Tensor, Tensor]:
    """Each [n], in the softmax of `logits` [any, vocab] at `rows` [n]: the rank of `token` from 1, and the entropy."""
    ranks, entropies, size = [], [], _rows_at_once(logits)
    for some, shift, chosen in zip(rows.split(size), normaliser.split(size), token.split(size), strict=True):
        logprobs = shifted(logits, some, shift)
        ranks.append(1 + (logprobs > logprobs.gather(1, chosen[:, None])).sum(1))
        entropies.append(entr(logprobs.exp_()).sum(1))
    return torch.cat(ranks), torch.cat(entropies)


def jensen_shannon(first: Tensor, second: Tensor) -> Tensor:
    """[n]: the divergence, in nats, between the softmaxes of `first` and `second` [n, vocab]."""
    p, q = first.float().softmax(1), second.float().softmax(1)
    return (entr((p + q) / 2) - (entr(p) + entr(q)) / 2).sum(1)


def _rows_at_once(logits: Tensor) -> int:
    return max(1, max(torch.get_num_threads(), _CACHED // logits.shape[1]) if logits.is_cpu else len(logits))
