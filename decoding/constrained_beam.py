"""Lexically constrained beam search, by dynamic beam allocation (Post and Vilar 2018; Hu et al. 2019)."""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from decodelab.decoding.beam_hf import BeamHF
from decodelab.decoding.phrases import Phrase, check_field, checked_phrases, phrases_in, spelt
from decodelab.engine.base import checks
from decodelab.engine.inputs.request import Request
from decodelab.engine.protocol.rows import Rows


@dataclasses.dataclass(frozen=True)
class ConstrainedBeam(BeamHF):
    """`BeamHF`, whose outputs must hold every phrase of `constraints`, or of the `field` of the request's record.

    Candidates that lack equally many of the phrases' tokens form a bank, and the banks take turns to fill the beam, so
    its width does not grow with the constraints. A candidate may end only when it lacks nothing.
    """

    _: dataclasses.KW_ONLY
    constraints: Sequence[Phrase] | None = None
    field: str | None = None
    pattern: str | None = None
    sampling: None = dataclasses.field(default=None, init=False, repr=False)

    capturable = False
    splittable = True

    def __post_init__(self) -> None:
        checks.integer("num_beams", self.num_beams, 2)
        super().__post_init__()
        if (self.constraints is None) == (self.field is None) or (self.pattern is not None and self.field is None):
            raise ValueError("give either constraints, or a field and perhaps its pattern; set the others to None")
        if self.field is None:
            object.__setattr__(self, "constraints", checked_phrases("constraints", self.constraints))
        else:
            check_field(self.field, self.pattern)

    def prepare_request(self, request: Request, tokenizer: Any) -> list[str]:
        phrases = self.constraints if self.field is None else phrases_in(request.record, self.field, self.pattern)
        return list(dict.fromkeys(_string(spelt(phrase, tokenizer)) for phrase in phrases or ()))

    def _candidates(self, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        each = [self._allocated(one) for one in rows.unbind()]
        total, parent, token = map(torch.stack, zip(*each, strict=True))
        return total, parent, token

    def _allocated(self, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        """One request's totals, parents and tokens, in the order in which they get a place."""
        stops = [token for token in rows.stop_token_ids.tolist() if 0 <= token < rows.vocab]
        count = (1 + len(rows.stop_token_ids)) * self.num_beams
        paths = [_string(path) for path in rows.tokens[:, : int(rows.length[0])].tolist()]
        logprobs = rows.process(rows.log_softmax(), inplace=True)

        # The candidates: each row's tokens that advance a phrase, each row's best token, and the best of all.
        pairs = []
        for row, path in enumerate(paths):
            if unmet := _unmet(rows.memory, path):
                logprobs[row, stops] = -math.inf
                pairs += [(row, ord(phrase[done])) for phrase, done in unmet.items() if ord(phrase[done]) < rows.vocab]
        pairs += enumerate(logprobs.argmax(1).tolist())
        _, best_parent, best_token = rows.best(logprobs, count)
        pairs += map(tuple, torch.stack([best_parent, best_token], 1).tolist())
        pairs = list(dict.fromkeys(pairs))
        parent, token = torch.tensor(pairs, device=logprobs.device).T
        bank = [_lacking(rows.memory, paths[row] + chr(last)) for row, last in pairs]
        too_soon = rows.ends(parent, token) & (parent.new_tensor(bank) > 0)
        total = (rows.score[parent] + logprobs[parent, token]).masked_fill(too_soon, -math.inf)

        # Each bank's best, from the most complete bank down; then each one's second best; and so on.
        ranked = total.argsort(descending=True, stable=True)
        possible = int((total > -math.inf).sum())
        served = Counter[int]()
        turn = {}
        for index in ranked[:possible].tolist():
            turn[index] = served[bank[index]], bank[index]
            served[bank[index]] += 1
        placed = sorted(turn, key=turn.__getitem__)[:count]
        order = parent.new_tensor(placed + [-1] * (count - len(placed)))
        return total[order].where(order >= 0, -math.inf), parent[order], token[order]


def _unmet(phrases: Sequence[str], path: str) -> dict[str, int]:
    """For each phrase that is not in `path`, how many of its first tokens end the path."""
    absent = [phrase for phrase in phrases if phrase not in path]
    return {phrase: max(n for n in range(len(phrase)) if path.endswith(phrase[:n])) for phrase in absent}


def _lacking(phrases: Sequence[str], path: str) -> int:
    """The tokens of the unmet phrases, less those of the one that is furthest under way."""
    unmet = _unmet(phrases, path)
    return sum(map(len, unmet)) - max(unmet.values(), default=0)


def _string(tokens: Sequence[int]) -> str:
    """A character for each token, so that Python's string search finds phrases."""
    return "".join(map(chr, tokens))
