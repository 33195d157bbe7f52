"""Speculative decoding (Leviathan et al., 2023; Chen et al., 2023), on chains and trees."""

import itertools
import math
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from decodelab.decoding import rejection
from decodelab.decoding.drafters import NO_TOKEN, Drafter, ModelDrafter, NgramDrafter
from decodelab.decoding.greedy import Greedy
from decodelab.decoding.sampling import Sampling
from decodelab.engine.base import checks
from decodelab.engine.inputs.bounds import Bounds
from decodelab.engine.protocol.branches import Branches
from decodelab.engine.protocol.rows import Rows
from decodelab.engine.protocol.strategy import Strategy

MOST_DEPTH, _MOST_NODES = 64, 1024


class _Keys(NamedTuple):
    """Of each node's randomness: [requests, nodes]."""

    seed: Tensor
    lane: Tensor  # its first child's; the other children have the lanes after it


class _Tips(NamedTuple):
    """Where each output stands after a draft is checked. Each is [requests, outputs]."""

    row: Tensor
    token: Tensor  # the next one, which the model has not seen
    score: Tensor  # -inf for an output that is not running
    drafted: Tensor  # whether that token was proposed
    accepted: Tensor  # [requests, outputs, depth]: whether a proposal was, at each depth
    ends: Tensor  # whether that token meets a stop rule


class _Draft(NamedTuple):
    """Each has a tensor for each depth, with the outputs' nodes side by side."""

    parent: list[Tensor]
    token: list[Tensor]
    live: list[Tensor]  # a proposal that would end its output needs no row
    scores: Tensor | None  # one for all depths, [requests, nodes, vocab]: what the nodes' children were drawn from


@dataclass(frozen=True)
class Speculative(Strategy):
    """A drafter guesses several tokens, and the model checks them in one pass. The outputs are those of `base`.

    `draft` is a model, a model's name, "ngram" or a `Drafter`. A draft is `num_draft_tokens` deep, and `branching`
    gives the children of a node at each of its first depths; the others have one. With `adaptive`, each output's depth
    follows its own acceptance, up to that limit.
    """

    draft: Any = "ngram"
    num_draft_tokens: int = 4
    base: Greedy | Sampling = field(default_factory=Greedy)
    branching: Sequence[int] = field(default=(), kw_only=True)
    adaptive: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.draft, str | os.PathLike | torch.nn.Module | Drafter):
            raise TypeError(f'draft must be a model, a model\'s name, "ngram" or a Drafter, not {self.draft!r}')
        depth = checks.integer("num_draft_tokens", self.num_draft_tokens, 1, MOST_DEPTH)
        if type(self.base) not in (Greedy, Sampling):
            raise TypeError(f"base must be Greedy() or a Sampling(...), not {self.base!r}")
        if not isinstance(self.branching, list | tuple) or len(self.branching) > depth:
            raise ValueError(f"branching must be a list of at most num_draft_tokens numbers, not {self.branching!r}")
        object.__setattr__(self, "branching", tuple(checks.integer("each of branching", n, 1) for n in self.branching))
        if (nodes := sum(self._sizes) // self._outputs - 1) > _MOST_NODES:
            raise ValueError(
                f"branching={list(self.branching)} makes drafts of {nodes} tokens; the limit is {_MOST_NODES}"
            )
        checks.boolean("adaptive", self.adaptive)

    @property
    def capturable(self) -> bool:
        return self.base.capturable and self._drafter.capturable

    def split_seed(self) -> tuple[Self, int | None]:
        base, seed = self.base.split_seed()
        return (self, None) if seed is None else (replace(self, base=base), seed)

    def companions(self) -> Mapping[str, Any]:
        model = getattr(self._drafter, "model", None)
        return {} if model is None else {"draft": model}

    def bounds(self, max_new_tokens: int) -> Bounds:
        rows, outputs = sum(self._sizes), self._outputs
        nodes, chain = outputs * max_new_tokens + rows, self.num_draft_tokens + 1
        return Bounds(
            rows=rows, outputs=outputs, chain=chain, nodes=nodes, lanes=True, reads_prompt=self._drafter.reads_prompt
        )

    def request_state(self) -> Mapping[str, Tensor | Callable[[int], Tensor]]:
        outputs, depth = self._outputs, self.num_draft_tokens
        state: dict[str, Tensor | Callable[[int], Tensor]] = {
            "children": torch.full((sum(self._sizes), max(self._children)), NO_TOKEN),
            "reach": torch.full((outputs,), min(depth, 2) if self.adaptive else depth),
            "passes": torch.zeros(outputs, dtype=torch.int64),
            "proposed": torch.zeros((outputs, depth), dtype=torch.int64),
            "accepted": torch.zeros((outputs, depth), dtype=torch.int64),
        }
        return state | ({"scores": lambda vocab: torch.zeros(sum(self._sizes[:-1]), vocab)} if self._draws else {})

    def step_batch(self, rows: Rows) -> Branches:
        state, outputs = rows.request_state, self._outputs
        row, live = rows.lanes()  # [requests, nodes], depth by depth
        keys = self._keys(rows)
        tips = self._verify(rows, row, live, keys)
        proposed = self._by_depth(state["children"] != NO_TOKEN)
        reach = self._adapted(state["reach"], proposed, tips.accepted) if self.adaptive else state["reach"]
        draft = self._draft(rows, tips, ~tips.score.isneginf() & ~tips.ends, reach, keys)

        shape = len(row), -1, max(self._children)
        children = [
            pad(t.unflatten(1, (-1, n)), (0, shape[2] - n), value=NO_TOKEN)
            for t, n in zip(draft.token, self._children, strict=True)
        ]
        new = {
            "children": pad(torch.cat(children, 1), (0, 0, 0, self._sizes[-1]), value=NO_TOKEN),
            "reach": reach,
            "passes": state["passes"] + live[:, :outputs],
            "proposed": state["proposed"] + proposed,
            "accepted": state["accepted"] + tips.accepted,
            **({} if draft.scores is None else {"scores": draft.scores}),
        }
        records = {"passes": new["passes"], **{name: new[name].sum(2) for name in ("proposed", "accepted")}}
        records |= {f"{name}_by_position": new[name] for name in ("proposed", "accepted")}
        guesses = torch.cat(draft.live, 1)
        return Branches(
            torch.cat([tips.row, *draft.parent], 1),
            torch.cat([tips.token, *draft.token], 1),
            torch.cat([tips.score, torch.where(guesses, 0.0, -math.inf)], 1),
            pad(tips.ends, (0, guesses.shape[1])),
            request_state=new,
            extras={name: pad(v, (0, 0) * (v.ndim - 2) + (0, guesses.shape[1])) for name, v in records.items()},
            notes={"drafted": torch.cat([tips.drafted, guesses], 1)},
        )

    def _verify(self, rows: Rows, row: Tensor, live: Tensor, keys: _Keys) -> _Tips:
        """Where the proposals were not drawn, rejection sampling comes down to drawing from p and comparing."""
        children, verification = rows.request_state["children"], None
        if isinstance(self.base, Sampling) and self._draws:
            scores = self.base.warped(rows, rows.process(rows.logits, inplace=True))
            if self.base.truncation is not None:
                rows.argmax(scores)  # fails a request for the truncation's NaN, as the base's own draw would
            p = scores.softmax(2)
            verification = rejection.Verification(rows, p, rows.request_state["scores"], children, row, *keys)
            choice, found = (
                verification.kept(self._firsts[len(self.branching)]),
                p[..., 0].gather(1, row) >= 0,
            )  # or NaN
        elif isinstance(self.base, Sampling):
            choice, found = self.base.choose(rows, row, keys.seed)
        else:
            choice, found = (values.gather(1, row) for values in rows.argmax())
        choice = choice.where(found, NO_TOKEN)

        hit, sibling = ((children == choice[..., None]) & (choice != NO_TOKEN)[..., None]).max(2)
        # A right guess that nothing may follow ends the walk, so the next step meets its fault as plain decoding would.
        sound = found & ~rows.logprob(row, torch.zeros_like(row)).isnan()
        node, score, accepted, stopped = self._walk(rows, row, live & sound, choice, hit, sibling)
        last, token, drafted = (values.gather(1, node) for values in (row, choice, hit))
        if verification is not None:
            token = token.where(drafted, verification.replacement(node))
        running = live[:, : self._outputs] & (token != NO_TOKEN)
        score, token = (score + rows.logprob(last, token)).where(running, -math.inf), token.clamp(min=0)
        return _Tips(last, token, score, drafted, accepted, stopped | rows.ends(last, token, ask=running & ~stopped))

    def _walk(
        self, rows: Rows, row: Tensor, live: Tensor, choice: Tensor, hit: Tensor, sibling: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Go down from each output's last token, while a node's `choice` is a `hit`: its child `sibling`.

        Returns the last node with a row, its score, `_Tips.accepted`, and whether a stopping criterion ended the walk.
        The criteria see no guess before it is accepted.
        """
        node = torch.arange(self._outputs, device=row.device).expand(len(row), -1)
        going, score, accepted = live[:, : self._outputs], rows.score.gather(1, row[:, : self._outputs]), []
        logprob, stopped = rows.logprob(row, choice), torch.zeros_like(going)
        for first, size, count in zip(self._firsts, self._sizes, self._children, strict=False):
            accepted.append(going & hit.gather(1, node))
            if _none(accepted[-1]):
                accepted += accepted[-1:] * (self.num_draft_tokens - len(accepted))
                break
            child = (node * count + (first + size - first * count) + sibling.gather(1, node)).where(accepted[-1], node)
            going = accepted[-1] & live.gather(1, child)
            stopped |= going & rows.ends(row.gather(1, node), choice.gather(1, node), ask=going)
            going &= ~stopped
            score, node = (score + logprob.gather(1, node)).where(going, score), child.where(going, node)
        return node, score, torch.stack(accepted, 2), stopped

    def _draft(self, rows: Rows, tips: _Tips, running: Tensor, reach: Tensor, keys: _Keys) -> _Draft:
        drafter = self._drafter
        draft = _Draft([], [], [], torch.empty_like(rows.request_state["scores"]) if self._draws else None)
        companion = next(iter(self.companions()), None)
        nodes = rows.extend(tips.row, tips.token, running, companion)
        for depth, count in enumerate(self._children):
            if isinstance(self.base, Sampling) and draft.scores is not None:
                scores = self.base.warped(nodes, _checked(drafter, "scores", drafter.scores(nodes), nodes, rows.vocab))
                level = slice(*self._firsts[depth : depth + 2])
                draft.scores[:, level] = scores
                token = rejection.propose(nodes, scores, count, keys.seed[:, level], keys.lane[:, level])
            elif _none(nodes.live):
                return self._ended(draft, rows, depth)
            else:
                token = _checked(drafter, "guess", drafter.guess(nodes, count), nodes, count)
            token = token.where(nodes.live[..., None] & (token >= 0) & (token < rows.vocab), NO_TOKEN).flatten(1)
            parent = (torch.arange(token.shape[1], device=token.device) // count).expand_as(token)
            draft.parent.append(parent + (rows.width + self._firsts[depth]))
            draft.token.append(token)
            draft.live.append(
                (token != NO_TOKEN) & ~nodes.ends(parent, token, ask=torch.zeros_like(token, dtype=torch.bool))
            )
            if depth + 1 < self.num_draft_tokens:
                deeper = (reach > depth + 1).repeat_interleave(token.shape[1] // self._outputs, 1)
                nodes = nodes.extend(parent, token, draft.live[-1] & deeper, companion)
        return draft

    def _ended(self, draft: _Draft, rows: Rows, depth: int) -> _Draft:
        """`draft`, with no proposals from `depth` on."""
        for size in self._sizes[depth + 1 :]:
            draft.token.append(none := rows.length.new_full((len(rows.length), size), NO_TOKEN))
            draft.parent.append(torch.zeros_like(none))
            draft.live.append(none != NO_TOKEN)
        return draft

    def _adapted(self, reach: Tensor, proposed: Tensor, accepted: Tensor) -> Tensor:
        """Twice as deep after a draft that was accepted to its end; else one past where it failed."""
        offered, taken = (proposed > 0).sum(2), accepted.sum(2)
        return torch.where(taken < offered, taken + 1, reach.maximum(2 * taken)).clamp(max=self.num_draft_tokens)

    def _by_depth(self, children: Tensor) -> Tensor:
        """[requests, outputs, depth]: how many of `children` [requests, nodes, siblings] hold."""
        levels = children.sum(2).split(self._sizes, 1)[:-1]
        return torch.stack([level.unflatten(1, (self._outputs, -1)).sum(2) for level in levels], 2)

    def _keys(self, rows: Rows) -> _Keys:
        """As in `Sampling`, output i has the seed + i.

        A position may be drafted in several rounds, but never twice at one depth, so no noise is used twice.
        """
        output, lanes = torch.arange(self._outputs, device=rows.seed.device)[:, None], []
        for depth, size in enumerate(self._sizes):
            lane = torch.arange(first := depth * _MOST_NODES, first + size // self._outputs, device=output.device)
            lanes.append(torch.broadcast_tensors(output, lane))
        output, lane = (torch.cat([part.flatten() for part in parts]) for parts in zip(*lanes, strict=True))
        return _Keys(rows.seed[:, None] + output, (lane * max(self._children)).expand(len(rows.seed), -1))

    @property
    def _drafter(self) -> Drafter:
        if isinstance(self.draft, Drafter):
            return self.draft
        return NgramDrafter() if self.draft == "ngram" else ModelDrafter(self.draft)

    @property
    def _draws(self) -> bool:
        return isinstance(self.base, Sampling) and type(self._drafter).scores is not Drafter.scores

    @property
    def _outputs(self) -> int:
        return getattr(self.base, "n", 1)

    @property
    def _children(self) -> list[int]:
        return [*self.branching, *[1] * (self.num_draft_tokens - len(self.branching))]

    @property
    def _sizes(self) -> list[int]:
        """The nodes of all outputs at each depth; the last settled tokens are at depth 0."""
        return list(itertools.accumulate(self._children, operator.mul, initial=self._outputs))

    @property
    def _firsts(self) -> list[int]:
        return list(itertools.accumulate(self._sizes, initial=0))


def _none(flags: Tensor) -> bool:
    """Whether none is known to hold. A CPU can look for nothing and skip the work; a GPU would have to wait."""
    return flags.is_cpu and not flags.any()


def _checked(drafter: Drafter, method: str, value: object, nodes: Rows, last: int) -> Tensor:
    shape, floating = [*nodes.length.shape, last], method == "scores"
    if not isinstance(value, Tensor) or list(value.shape) != shape or value.is_floating_point() != floating:
        kind = "scores" if floating else "token ids"
        raise ValueError(f"{type(drafter).__name__}.{method} must return a tensor of {kind} of the shape {shape}")
    return value.to(nodes.length.device, torch.float32 if floating else torch.int64)
