"""Bad words and sequence bias, in torch."""

import torch
from torch import Tensor

from decodelab.kernels.history import History


def bias_words(scores: Tensor, history: History, lists: Tensor, most_groups: int) -> None:
    """In `scores` [rows, vocab], add a word's bias to its last token where the row's history ends with the rest of it.

    `lists` [requests, 5] has each request's list: its start in the buffer (see `pack_words`), its number of groups, the
    range of output lengths at which it applies, and the first index of the history at which a match may begin.
    `most_groups` is at least the largest number of groups.
    """
    token_buffer = history.token_buffer
    start, groups, since, until, earliest = lists[history.request].unbind(1)
    active = (history.request >= 0) & (groups > 0) & (since <= history.length) & (history.length < until)
    (rows,) = active.nonzero(as_tuple=True)
    first = token_buffer[start[rows]]
    counts = (token_buffer[start[rows] + groups[rows]] - first).long() // 3

    # One entry for each word of each row, thinned out as the comparison goes back through the history.
    owner = torch.repeat_interleave(counts)
    row, place = rows[owner], torch.arange(len(owner), device=owner.device) - (counts.cumsum(0) - counts)[owner]
    record = start[row] + first[owner] + 3 * place
    rest = token_buffer[record + 1] - 1
    last, total = start[row] + token_buffer[record] + rest, history.total
    matched = total[row] - rest >= earliest[row]
    for back in range(1, int(rest.max()) + 1 if len(rest) else 0):
        (i,) = (matched & (rest >= back)).nonzero(as_tuple=True)
        matched[i] = history.at(row[i], total[row[i]] - back) == token_buffer[last[i] - back]

    targets, index = (row[matched] * scores.shape[1] + token_buffer[last[matched]]).unique(return_inverse=True)
    bias = token_buffer[record[matched] + 2].view(torch.float32)
    sums = bias.new_zeros(len(targets)).index_put_((index,), bias, accumulate=True)
    where = targets // scores.shape[1], targets % scores.shape[1]
    scores[where] = (scores[where] + sums).to(scores.dtype)
