"""Which candidates meet a stop id, the length limit or a stop string, in torch."""

import torch
from torch import Tensor


def ends(
    tokens: Tensor, length: Tensor, stops: Tensor, limit: Tensor, parent: Tensor, token: Tensor, first: int = 0
) -> Tensor:
    """For each `token` after the row `parent`, both [requests, n]. A negative token leaves its parent as it is.

    The rows are `tokens` [requests, width, span], which end at `length` [requests, width] and start with a token that
    stops nothing. `stops` is [requests, ids], and `limit` [requests]. These four may have more requests than the
    candidates, which are then those of the requests from `first` on.
    """
    tokens, length, stops, limit = (values[first : first + len(parent)] for values in (tokens, length, stops, limit))
    grows, parent = token >= 0, parent.clamp(0, length.shape[1] - 1)
    last = token.where(grows, tokens.gather(2, length[..., None])[..., 0].gather(1, parent))
    length = length.gather(1, parent) + grows
    return (last[..., None] == stops[:, None]).any(2) & (length > 0) | (length >= limit[:, None])


def completes(
    tokens: Tensor, length: Tensor, buffer: Tensor, rules: Tensor, parent: Tensor, token: Tensor, first: int = 0
) -> Tensor:
    """Whether a stop string ends inside each candidate's last token. The rows and candidates are those of `ends`.

    An automaton reads the last tokens of prompt and output. `rules` [requests, 5] gives its start in `buffer`, the size
    of its vocabulary, how many tokens it reads (0 if there is none), and the start and size of the prompt's end.

    The automaton is a class for each token, and then a table with a row for each state and an entry for each class.
    An entry is twice the place of the next state's row, plus 1 if a string has ended. Unknown tokens have class 0.
    """
    tokens, length, rules = (values[first : first + len(parent)] for values in (tokens, length, rules))
    start, vocab, reach, prompt, size = rules[..., None, None].unbind(1)
    grows, parent = token >= 0, parent.clamp(0, length.shape[1] - 1)
    made = length.gather(1, parent)[..., None]
    back = torch.arange(int(reach.max()), 0, -1, device=token.device)
    place = made + grows[..., None] - back  # among the generated tokens; below 0 in the prompt
    request = torch.arange(len(token), device=token.device)[:, None, None]
    generated = tokens[request, parent[..., None], (place + 1).clamp(0, tokens.shape[2] - 1)]
    ids = torch.where(place < 0, buffer[prompt + (size + place.clamp(max=-1)).clamp(min=0)], generated)
    ids = ids.where(place < made, token[..., None])
    known = (back <= reach) & (place >= -size) & (ids < vocab)
    entry = torch.zeros_like(token)
    for kind in buffer[(start + ids) * known].mul_(known).unbind(2):
        entry = buffer[(start + vocab)[..., 0] + (entry >> 1) + kind].long() * (reach[..., 0] > 0)
    return (entry & 1).bool() & (made[..., 0] + grows > 0)
