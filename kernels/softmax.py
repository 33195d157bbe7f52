"""The log-softmax of chosen rows of logits, in torch and in two halves, since many steps need only the first."""

from torch import Tensor


def logsumexp(logits: Tensor, rows: Tensor) -> Tensor:
    """The float32 normaliser [...] of `logits` [n, vocab] at `rows` [...]. Not finite if the row is no distribution."""
    return logits[rows].float().logsumexp(-1)


def shifted(logits: Tensor, rows: Tensor, shift: Tensor) -> Tensor:
    """`logits` [n, vocab] at `rows` [...], less `shift` [...], as a new float32 tensor [..., vocab]."""
    return logits[rows].float().sub_(shift[..., None])
