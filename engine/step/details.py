"""What a request may ask to see of each step's distributions."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from decodelab.engine.inputs.options import Options
from decodelab.engine.protocol.rows import Rows, context_of
from decodelab.engine.results.result import TokenDetails
from decodelab.engine.state.hf_order import hf_order
from decodelab.engine.state.logits import Logits
from decodelab.kernels.row_table import take

FIELDS = ("logprob", "rank", "entropy", "top_ids", "top_logprobs")


def watches(options: Options) -> bool:
    """Whether a step must keep the scores that the strategy's last `process` or `warp` gave."""
    return options.output_scores or options.logprobs_of == "processed"


def of_tokens(options: Options, rows: Rows, parent: Tensor, token: Tensor) -> dict[str, Tensor]:
    """The `FIELDS` for `token` after `parent`, each [requests, n, ...], if the options ask for them."""
    if options.logprobs is None:
        return {}
    context = context_of(rows)
    seen = context.seen if options.logprobs_of == "processed" else None
    logits = context.logits if seen is None else Logits.of_scores(context.logits.backend, seen)
    return described(logits, parent, token, options.logprobs)


def described(logits: Logits, parent: Tensor, token: Tensor, alternatives: int) -> dict[str, Tensor]:
    """The same from the `logits` of [requests, rows], which are read where they lie."""
    backend, packed = logits.backend, logits.packed
    parent, token = parent.clamp(0, logits.index.shape[1] - 1), token.clamp(0, packed.shape[1] - 1)
    line, normaliser = logits.index.gather(1, parent), logits.normaliser.gather(1, parent)
    rank, entropy = backend.rank_and_entropy(packed, line.flatten(), normaliser.flatten(), token.flatten())
    if alternatives:
        shift = logits.normaliser.reshape(-1, 1)
        top = backend.top_candidates(packed, logits.index.reshape(-1, 1), shift, torch.zeros_like(shift), alternatives)
        top_logprobs, _, top_ids = (take(part.view(*logits.index.shape, -1), parent) for part in top)
    else:
        top_logprobs, top_ids = normaliser.new_empty((*parent.shape, 0)), token.new_empty((*parent.shape, 0))
    return {
        "logprob": packed[line, token] - normaliser,
        "rank": rank.view_as(token),
        "entropy": entropy.view_as(token),
        "top_ids": top_ids,
        "top_logprobs": top_logprobs,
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


def assemble(fields: Mapping[str, np.ndarray]) -> list[TokenDetails]:
    """From the fields of `of_tokens` along one path."""
    columns = (fields[name].tolist() for name in ("logprob", "rank", "entropy"))
    return [
        TokenDetails(logprob=logprob, rank=rank, entropy=entropy, top=top)
        for logprob, rank, entropy, top in zip(*columns, tops(fields["top_ids"], fields["top_logprobs"]), strict=True)
    ]


def tops(ids: np.ndarray, logprobs: np.ndarray) -> list[list[tuple[int, float]]]:
    """Each line of those [lines, alternatives] as pairs, without the impossible tokens."""
    lines = [list(pairs) for pairs in map(zip, ids.tolist(), logprobs.tolist())]
    for place in np.flatnonzero(~(logprobs > -np.inf).all(1)).tolist():
        lines[place] = [(token, logprob) for token, logprob in lines[place] if logprob > -np.inf]
    return lines
