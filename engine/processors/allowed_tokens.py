"""HF's `prefix_allowed_tokens_fn`, for all the rows of a step."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from decodelab.engine.base.staging import upload
from decodelab.engine.inputs.batch_row import BatchRow
from decodelab.engine.inputs.request_spec import RequestSpec
from decodelab.engine.processors.views import Jobs, Shown
from decodelab.engine.results.result import Stats
from decodelab.engine.results.user_time import users_time


def keep_allowed(jobs: Jobs, shown: Shown, stats: Stats, values: Tensor) -> Tensor:
    """`values` [entries, vocab] with all else banned. An entry that allows an id outside the vocabulary becomes NaN."""
    (entries,), owner, vocab = (shown.job >= 0).nonzero(), jobs.owner[shown.job], values.shape[1]
    rows = [row for ids in shown.ids() for row in ids.unbind()]
    places, faulty = [np.zeros(0, np.int64)], []
    with users_time(stats):
        for entry in entries.tolist():
            tokens = _ask(jobs.requests[owner[entry]], rows[entry])
            if ((tokens >= 0) & (tokens < vocab)).all():
                places.append(entry * vocab + tokens)
            else:
                faulty.append(entry)

    # As in HF, the function prevails where earlier bans would leave a sample, or all of a search, nothing.
    search = np.arange(len(values))
    if not jobs.requests[0].bounds.lanes:
        by_call = search[: len(shown.sizes)].repeat(shown.sizes)
        search = search // jobs.requests[0].bounds.rows if jobs.requests[0].lockstep else by_call
    plan = upload({"places": np.concatenate(places), "faulty": np.array(faulty), "search": search}, values.device)
    mask = torch.full_like(values, -torch.inf)
    mask.view(-1).index_fill_(0, plan["places"], 0)
    values = values + mask.index_fill_(0, plan["faulty"], torch.nan)
    open_rows = torch.zeros_like(plan["search"]).index_add_(0, plan["search"], (~values.amax(1).isneginf()).long())
    return values.where(open_rows[plan["search"], None] > 0, mask)


def _ask(spec: RequestSpec, ids: Tensor) -> np.ndarray:
    """The function's first argument is the prompt's position in the call."""
    function: Any = spec.options.prefix_allowed_tokens_fn
    tokens = function(spec.request.prompt_number if isinstance(spec.request, BatchRow) else spec.index, ids)
    return np.array(tokens.tolist() if isinstance(tokens, Tensor) else list(tokens), np.int64)
