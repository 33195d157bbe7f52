"""What a request may ask to see of each step's distributions."""

from collections.abc import Mapping

import torch
from torch import Tensor

from decodelab.engine.protocol.rows import Rows, context_of
from decodelab.engine.results.result import TokenDetails
from decodelab.engine.scheduling.job import Job
from decodelab.engine.state.row_table import hf_order, take


def watches(job: Job) -> bool:
    """Whether its steps must keep the scores that the strategy's last `process` or `warp` gave."""
    return job.options.output_scores or job.options.logprobs_of == "processed"


def of_tokens(job: Job, rows: Rows, parent: Tensor, token: Tensor) -> dict[str, Tensor]:
    """The fields of `TokenDetails` for `token` after `parent`, each [requests, n, ...]. `job` stands for its group."""
    if job.options.logprobs is None:
        return {}
    seen = context_of(rows).seen if job.options.logprobs_of == "processed" else None
    logprobs = context_of(rows).logits.log_softmax() if seen is None else seen.log_softmax(-1)
    parent, token = parent.clamp(0, logprobs.shape[1] - 1), token.clamp(0, rows.vocab - 1)
    own = take(logprobs, parent)
    chosen = own.gather(2, token[..., None])
    top = logprobs.topk(job.options.logprobs)
    return {
        "logprob": chosen[..., 0],
        "rank": 1 + (own > chosen).sum(2),
        "entropy": take(torch.special.entr(logprobs.exp()).sum(2), parent),
        "top_ids": take(top.indices, parent),
        "top_logprobs": take(top.values, parent),
    }


def of_rows(job: Job, rows: Rows) -> dict[str, Tensor]:
    """HF's `scores` and `logits` of this step, each [requests, Bounds.rows, vocab]."""
    context, wanted = context_of(rows), {}
    if job.options.output_scores and context.seen is not None:
        wanted["scores"] = context.seen
    if job.options.output_logits:
        wanted["logits"] = context.logits.dense()
    if not wanted:
        return {}
    order, real = hf_order(context.table.status, context.table.branch, job.bounds.rows, job.bounds.lanes)
    kept = real | (rows.length[:, :1] == 0)  # at the first step HF holds copies of the prompt
    return {name: take(values, order).masked_fill_(~kept[..., None], 0.0) for name, values in wanted.items()}


def assemble(fields: Mapping[str, list]) -> list[TokenDetails]:
    """From the fields of `of_tokens` along one path."""
    names = ("logprob", "rank", "entropy", "top_ids", "top_logprobs")
    return [
        TokenDetails(
            logprob=logprob, rank=rank, entropy=entropy, top=[p for p in zip(*top, strict=True) if p[1] > -torch.inf]
        )
        for logprob, rank, entropy, *top in zip(*(fields[name] for name in names), strict=True)
    ]
