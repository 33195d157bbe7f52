"""Where speculative decoding gets its guesses."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from decodelab.engine.base import checks
from decodelab.engine.protocol.rows import Rows

NO_TOKEN = -1
LONGEST_MATCH = 64


class Drafter:
    """Proposes what may follow each of `nodes`: the rows at one depth of a draft, for all requests at once.

    Write a frozen dataclass with `scores` or `guess`. Neither can change greedy tokens or the samples' distribution.
    """

    capturable: ClassVar[bool] = False
    """As for a strategy."""
    reads_prompt: ClassVar[bool] = False
    """Whether it uses `nodes.prompt`."""
    model: Any
    """If defined, a model or its name, whose logits `nodes` then have. A default here would become a field's too."""

    def scores(self, nodes: Rows) -> Tensor:
        """[requests, nodes, vocab]: logits. Under sampling, proposals are drawn from them, after the base's rules."""
        raise NotImplementedError(f"{type(self).__name__} must define scores(nodes) or guess(nodes, count)")

    def guess(self, nodes: Rows, count: int) -> Tensor:
        """[requests, nodes, count]: tokens, best first, or -1 for none. By default those with the best `scores`."""
        scores = self.scores(nodes)
        best, token = scores.max(-1, keepdim=True) if count == 1 else scores.topk(min(count, nodes.vocab))
        return pad(token.where(best > -torch.inf, NO_TOKEN), (0, count - token.shape[-1]), value=NO_TOKEN)


@dataclass(frozen=True)
class ModelDrafter(Drafter):
    """A smaller model, under the request's own processors."""

    model: Any

    capturable = True

    def scores(self, nodes: Rows) -> Tensor:
        return nodes.process(nodes.logits, inplace=True)


@dataclass(frozen=True)
class NgramDrafter(Drafter):
    """Prompt lookup (Saxena, 2023): what followed the last few tokens, earlier in the prompt or the output.

    The longest match of `min_size` to `max_size` tokens wins, and among equals the latest. A tree takes the next best.
    """

    max_size: int = 4
    min_size: int = 1

    capturable = True
    reads_prompt = True

    def __post_init__(self) -> None:
        checks.integer("min_size", self.min_size, 1, checks.integer("max_size", self.max_size, 1, LONGEST_MATCH))

    def guess(self, nodes: Rows, count: int) -> Tensor:
        prompt = nodes.prompt[:, None].expand(-1, nodes.width, -1)
        text = torch.cat([torch.full_like(prompt[..., : self.max_size], NO_TOKEN), prompt, nodes.tokens], 2)
        end = (self.max_size + prompt.shape[2] + nodes.length)[..., None]
        # Candidate i is the token after the window text[i : i + max_size].
        windows = text[..., :-1].unfold(2, self.max_size, 1)
        following = text[..., self.max_size :]
        last = text.gather(2, end + torch.arange(-self.max_size, 0, device=text.device))
        same = (windows == last[:, :, None]) & (windows != NO_TOKEN)
        match_size = same.flip(3).cummin(3).values.sum(3)  # counted back from the window's end
        place = torch.arange(following.shape[2], device=text.device)
        merit = match_size * len(place) + place  # the longest match first, and among equals the latest
        usable = (match_size >= self.min_size) & (place + self.max_size < end)
        merit = merit.where(usable, -1)
        tokens = []
        for _ in range(count):
            best, found = merit.max(2, keepdim=True)
            tokens.append(following.gather(2, found).where(best >= 0, NO_TOKEN))
            if count > 1:
                merit = merit.masked_fill(following == tokens[-1], -1)
        return torch.cat(tokens, 2)
