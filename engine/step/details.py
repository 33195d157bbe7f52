"""What a request may ask to see of each step's distributions."""

from collections.abc import Mapping

import torch
from torch import Tensor

from decodelab.engine.inputs.options import Options
from decodelab.engine.protocol.rows import Rows, context_of
from decodelab.engine.results.result import TokenDetails
from decodelab.engine.state.hf_order import hf_order
from decodelab.kernels.row_table import take

FIELDS = ("logprob", "rank", "entropy", "top_ids", "top_logprobs")


def watches(options: Options) -> bool:
    """Whether a step must keep the scores that the strategy's last `process` or `warp` gave."""
    return options.output_scores or options.logprobs_of == "processed"


def of_tokens(options: Options, rows: Rows, parent: Tensor, token: Tensor) -> dict[str, Tensor]:
    """The `FIELDS` for `token` after `parent`, each [requests, n, ...], if the options ask for them."""
    if options.logprobs is None:
        return {}
    seen = context_of(rows).seen if options.logprobs_of == "processed" else None
    logprobs = context_of(rows).logits.log_softmax() if seen is None else seen.log_softmax(-1)
    return described(logprobs, parent.clamp(0, logprobs.shape[1] - 1), token.clamp(0, rows.vocab - 1), options.logprobs)


def described(logprobs: Tensor, parent: Tensor, token: Tensor, alternatives: int) -> dict[str, Tensor]:
    """The same from `logprobs` [requests, rows, vocab]."""
    own = take(logprobs, parent)
    chosen = own.gather(2, token[..., None])
    top = logprobs.topk(alternatives)
    return {
        "logprob": chosen[..., 0],
        "rank": 1 + (own > chosen).sum(2),
        "entropy": take(torch.special.entr(logprobs.exp()).sum(2), parent),
        "top_ids": take(top.indices, parent),
        "top_logprobs": take(top.values, parent),
    }


def of_rows(options: Options, rows: Rows) -> dict[str, Tensor]:
    """HF's `scores` and `logits` of this step, each [requests, Bounds.rows, vocab]."""
    context, wanted = context_of(rows), {}
    if options.output_scores and context.seen is not None:
        wanted["scores"] = context.seen
    if options.output_logits:
        wanted["logits"] = context.logits.dense()
    if not wanted:
        return {}
    order, real = hf_order(context.table.status, context.table.branch, context.bounds.rows, context.bounds.lanes)
    kept = real | (rows.length[:, :1] == 0)  # at the first step HF holds copies of the prompt
    return {name: take(values, order).masked_fill_(~kept[..., None], 0.0) for name, values in wanted.items()}


def assemble(fields: Mapping[str, list]) -> list[TokenDetails]:
    """From the fields of `of_tokens` along one path."""
    return [
        TokenDetails(
            logprob=logprob, rank=rank, entropy=entropy, top=[p for p in zip(*top, strict=True) if p[1] > -torch.inf]
        )
        for logprob, rank, entropy, *top in zip(*(fields[name] for name in FIELDS), strict=True)
    ]
