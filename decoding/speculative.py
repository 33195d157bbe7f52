"""Speculative decoding (Leviathan et al., 2023; Chen et al., 2023), on chains and trees."""

import itertools
import math
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from decodelab.decoding import rejection
from decodelab.decoding.arguments import check_base
from decodelab.decoding.drafters import NO_TOKEN, Drafter, ModelDrafter, NgramDrafter
from decodelab.decoding.greedy import Greedy
from decodelab.decoding.sampling import Sampling
from decodelab.decoding.splitting import Splittable, split_seed_of
from decodelab.engine.base import checks
from decodelab.engine.inputs.bounds import Bounds
from decodelab.engine.protocol.branches import Branches
from decodelab.engine.protocol.rows import Rows

MOST_DEPTH = 64
_MOST_NODES = 1024


class _Keys(NamedTuple):
    """What selects each node's random numbers. Each is [requests, nodes]."""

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


class _Walk(NamedTuple):
    """How far each output got along its accepted proposals. Each is [requests, outputs]."""

    node: Tensor  # the last one that has a row
    score: Tensor  # that node's
    accepted: Tensor  # as in `_Tips`
    stopped: Tensor  # whether a stopping criterion ended the walk


class _Draft(NamedTuple):
    """The tree of proposals. Each list has a tensor for each depth, with the outputs' nodes side by side."""

    parent: list[Tensor]
    token: list[Tensor]
    live: list[Tensor]  # a proposal that would end its output needs no row
    scores: Tensor | None  # one for all depths, [requests, nodes, vocab]: what the nodes' children were drawn from


@dataclass(frozen=True)
class Speculative(Splittable):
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

    splittable = True

    def __post_init__(self) -> None:
        if not isinstance(self.draft, str | os.PathLike | torch.nn.Module | Drafter):
            raise TypeError(f'draft must be a model, a model\'s name, "ngram" or a Drafter, not {self.draft!r}')
        depth = checks.integer("num_draft_tokens", self.num_draft_tokens, 1, MOST_DEPTH)
        check_base(self.base, honoured=() if self._draws else ("choose",))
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
        return split_seed_of(self, "base")

    def split_settings(self) -> tuple[Self, Mapping[str, float]]:
        if isinstance(self.base, Sampling) and self._draws and self.base.neutral:
            return self, {}
        return self._split_settings_of("base")

    def one_sample(self) -> Self | None:
        base = self.base.one_sample() if self.splittable else None
        return None if base is None else self._with(base=base)

    def companions(self) -> Mapping[str, Any]:
        model = getattr(self._drafter, "model", None)
        return {} if model is None else {"draft": model}

    def bounds(self, max_new_tokens: int) -> Bounds:
        rows = sum(self._sizes)
        return Bounds(
            rows=rows,
            outputs=self._outputs,
            chain=self.num_draft_tokens + 1,
            nodes=self._outputs * max_new_tokens + rows,
            lanes=True,
            independent=self.splittable and self.base.bounds(max_new_tokens).independent,
            reads_prompt=self._drafter.reads_prompt,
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
        if self._draws:
            state["scores"] = lambda vocab: torch.zeros(sum(self._sizes[:-1]), vocab)
        return state

    def step_batch(self, rows: Rows) -> Branches:
        """Verify the last draft, then make the next. The branches are each output's next token, then the proposals."""
        state = rows.request_state
        row, live = rows.lanes()  # [requests, nodes], depth by depth
        keys = self._keys(rows)
        tips = self._verify(rows, row, live, keys)

        proposed = self._count_by_depth(state["children"] != NO_TOKEN)
        reach = self._adapted_reach(state["reach"], proposed, tips.accepted) if self.adaptive else state["reach"]
        running = ~tips.score.isneginf() & ~tips.ends
        draft = self._draft(rows, tips, running, reach, keys)

        new_state = {
            "children": self._children_table(draft),
            "reach": reach,
            "passes": state["passes"] + live[:, : self._outputs],
            "proposed": state["proposed"] + proposed,
            "accepted": state["accepted"] + tips.accepted,
        }
        if draft.scores is not None:
            new_state["scores"] = draft.scores
        counts = {
            "passes": new_state["passes"],
            "proposed": new_state["proposed"].sum(2),
            "accepted": new_state["accepted"].sum(2),
            "proposed_by_position": new_state["proposed"],
            "accepted_by_position": new_state["accepted"],
        }
        guesses = torch.cat(draft.live, 1)
        return Branches(
            parent=torch.cat([tips.row, *draft.parent], 1),
            token=torch.cat([tips.token, *draft.token], 1),
            score=torch.cat([tips.score, torch.where(guesses, 0.0, -math.inf)], 1),
            finished=_pad_branches(tips.ends, guesses.shape[1]),
            request_state=new_state,
            extras={name: _pad_branches(count, guesses.shape[1]) for name, count in counts.items()},
            notes={"drafted": torch.cat([tips.drafted, guesses], 1)},
        )

    def _verify(self, rows: Rows, row: Tensor, live: Tensor, keys: _Keys) -> _Tips:
        """Choose the model's token at every node, and follow the proposals that agree with it.

        Where the proposals were not drawn, rejection sampling comes down to drawing from p and comparing.
        """
        children = rows.request_state["children"]
        verification = None
        if isinstance(self.base, Sampling) and self._draws:
            # Each row's own, for a truncation that draws.
            seed = None if self.base.capturable else keys.seed.gather(1, rows.branch.clamp(0, row.shape[1] - 1))
            scores = self.base.warped(rows, rows.process(rows.logits, inplace=True), seed=seed)
            if self.base.truncation is not None:  # as the base's own draw would
                rows.refuse_nan(scores)
            p = scores.softmax(2)
            verification = rejection.Verification(
                rows=rows,
                p=p,
                scores=rows.request_state["scores"],
                children=children,
                row=row,
                seed=keys.seed,
                lane=keys.lane,
            )
            choice = verification.kept(branching=self._firsts[len(self.branching)])
            found = p[..., 0].gather(1, row) >= 0  # false where p is NaN
        else:
            choice, found = self.base.choose(rows, row, keys.seed)
        choice = choice.where(found, NO_TOKEN)

        matches = (children == choice[..., None]) & (choice != NO_TOKEN)[..., None]
        hit, sibling = matches.max(2)
        # A right guess that nothing may follow ends the walk, so the next step meets its fault as plain decoding would.
        sound = found & ~rows.logprob(row, torch.zeros_like(row)).isnan()
        walk = self._walk(rows, row, live=live & sound, choice=choice, hit=hit, sibling=sibling)

        last = row.gather(1, walk.node)
        token = choice.gather(1, walk.node)
        drafted = hit.gather(1, walk.node)
        if verification is not None:
            token = token.where(drafted, verification.replacement(walk.node))
        running = live[:, : self._outputs] & (token != NO_TOKEN)
        score = (walk.score + rows.logprob(last, token)).where(running, -math.inf)
        token = token.clamp(min=0)
        ends = walk.stopped | rows.ends(last, token, ask=running & ~walk.stopped)
        return _Tips(row=last, token=token, score=score, drafted=drafted, accepted=walk.accepted, ends=ends)

    def _walk(self, rows: Rows, row: Tensor, *, live: Tensor, choice: Tensor, hit: Tensor, sibling: Tensor) -> _Walk:
        """Go down from each output's last token, while a node's `choice` is a `hit`: its child number `sibling`.

        The tensors given are [requests, nodes]. Stopping criteria see no guess before it is accepted.
        """
        node = torch.arange(self._outputs, device=row.device).expand(len(row), -1)
        going = live[:, : self._outputs]
        score = rows.score.gather(1, row[:, : self._outputs])
        logprob = rows.logprob(row, choice)
        stopped = torch.zeros_like(going)
        accepted_by_depth = []
        firsts = self._firsts
        for depth, count in enumerate(self._children):
            accepted = going & hit.gather(1, node)
            if _known_none(accepted):
                accepted_by_depth += [accepted] * (self.num_draft_tokens - depth)
                break
            accepted_by_depth.append(accepted)
            # The children of this depth's i-th node begin i * count places into the next depth.
            offset = firsts[depth + 1] - firsts[depth] * count
            child = (node * count + offset + sibling.gather(1, node)).where(accepted, node)
            going = accepted & live.gather(1, child)
            stopped |= going & rows.ends(row.gather(1, node), choice.gather(1, node), ask=going)
            going &= ~stopped
            score = (score + logprob.gather(1, node)).where(going, score)
            node = child.where(going, node)
        return _Walk(node=node, score=score, accepted=torch.stack(accepted_by_depth, 2), stopped=stopped)

    def _draft(self, rows: Rows, tips: _Tips, running: Tensor, reach: Tensor, keys: _Keys) -> _Draft:
        """Grow a tree under each `running` output's tip, a depth at a time, down to that output's `reach`."""
        drafter = self._drafter
        draft_scores = torch.empty_like(rows.request_state["scores"]) if self._draws else None
        draft = _Draft(parent=[], token=[], live=[], scores=draft_scores)
        companion = next(iter(self.companions()), None)
        nodes = rows.extend(tips.row, tips.token, running, companion)
        for depth, count in enumerate(self._children):
            if isinstance(self.base, Sampling) and draft.scores is not None:
                level = slice(self._firsts[depth], self._firsts[depth + 1])
                scores = _checked(drafter, "scores", drafter.scores(nodes), nodes, rows.vocab)
                scores = self.base.warped(nodes, scores, seed=keys.seed[:, level])
                draft.scores[:, level] = scores
                token = rejection.propose(nodes, scores, count, seed=keys.seed[:, level], lane=keys.lane[:, level])
            elif _known_none(nodes.live):
                return self._ended(draft, rows, depth)
            else:
                token = _checked(drafter, "guess", drafter.guess(nodes, count), nodes, count)
            valid = nodes.live[..., None] & (token >= 0) & (token < rows.vocab)
            token = token.where(valid, NO_TOKEN).flatten(1)
            parent = (torch.arange(token.shape[1], device=token.device) // count).expand_as(token)
            draft.parent.append(parent + (rows.width + self._firsts[depth]))
            draft.token.append(token)
            live = (token != NO_TOKEN) & ~nodes.ends(parent, token, ask=torch.zeros_like(token, dtype=torch.bool))
            draft.live.append(live)
            if depth + 1 < self.num_draft_tokens:
                deeper = (reach > depth + 1).repeat_interleave(token.shape[1] // self._outputs, 1)
                nodes = nodes.extend(parent, token, live & deeper, companion)
        return draft

    def _ended(self, draft: _Draft, rows: Rows, depth: int) -> _Draft:
        """`draft`, with no proposals from `depth` on."""
        for size in self._sizes[depth + 1 :]:
            none = rows.length.new_full((len(rows.length), size), NO_TOKEN)
            draft.token.append(none)
            draft.parent.append(torch.zeros_like(none))
            draft.live.append(none != NO_TOKEN)
        return draft

    def _children_table(self, draft: _Draft) -> Tensor:
        """[requests, nodes, siblings]: the tokens proposed after each node, padded with NO_TOKEN."""
        siblings = max(self._children)
        levels = [
            pad(token.unflatten(1, (-1, count)), (0, siblings - count), value=NO_TOKEN)
            for token, count in zip(draft.token, self._children, strict=True)
        ]
        leaves = self._sizes[-1]
        return pad(torch.cat(levels, 1), (0, 0, 0, leaves), value=NO_TOKEN)

    def _adapted_reach(self, reach: Tensor, proposed: Tensor, accepted: Tensor) -> Tensor:
        """The next draft's depth: doubled after a draft that was accepted to its end, else one past where it failed."""
        offered = (proposed > 0).sum(2)
        taken = accepted.sum(2)
        return torch.where(taken < offered, taken + 1, reach.maximum(2 * taken)).clamp(max=self.num_draft_tokens)

    def _count_by_depth(self, children: Tensor) -> Tensor:
        """[requests, outputs, depth]: how many of `children` [requests, nodes, siblings] are true."""
        levels = children.sum(2).split(self._sizes, 1)[:-1]
        return torch.stack([level.unflatten(1, (self._outputs, -1)).sum(2) for level in levels], 2)

    def _keys(self, rows: Rows) -> _Keys:
        """As in `Sampling`, output i has the seed + i.

        A position may be drafted in several rounds, but never twice at one depth, so no noise is used twice.
        """
        device = rows.seed.device
        output = torch.arange(self._outputs, device=device)[:, None]
        outputs, lanes = [], []  # for each depth, [outputs, nodes of one output]
        for depth, size in enumerate(self._sizes):
            first = depth * _MOST_NODES
            lane = torch.arange(first, first + size // self._outputs, device=device)
            level_output, level_lane = torch.broadcast_tensors(output, lane)
            outputs.append(level_output)
            lanes.append(level_lane)
        node_output = torch.cat([level.flatten() for level in outputs])
        node_lane = torch.cat([level.flatten() for level in lanes])
        return _Keys(
            seed=rows.seed[:, None] + node_output,
            lane=(node_lane * max(self._children)).expand(len(rows.seed), -1),
        )

    @property
    def _drafter(self) -> Drafter:
        if isinstance(self.draft, Drafter):
            return self.draft
        return NgramDrafter() if self.draft == "ngram" else ModelDrafter(self.draft)

    @property
    def _draws(self) -> bool:
        """Whether proposals are drawn from the drafter's scores, and so need rejection sampling."""
        return isinstance(self.base, Sampling) and type(self._drafter).scores is not Drafter.scores

    @property
    def _outputs(self) -> int:
        return getattr(self.base, "n", 1)

    @property
    def _children(self) -> list[int]:
        """How many children a node has, at each depth."""
        return [*self.branching, *[1] * (self.num_draft_tokens - len(self.branching))]

    @property
    def _sizes(self) -> list[int]:
        """The nodes of all outputs at each depth; the last settled tokens are at depth 0."""
        return list(itertools.accumulate(self._children, operator.mul, initial=self._outputs))

    @property
    def _firsts(self) -> list[int]:
        """The index of each depth's first node, and then the number of nodes."""
        return list(itertools.accumulate(self._sizes, initial=0))


def _known_none(flags: Tensor) -> bool:
    """Whether all flags are known to be false. A CPU can look at no cost and skip work; a GPU would have to wait."""
    return flags.is_cpu and not flags.any()


def _pad_branches(values: Tensor, count: int) -> Tensor:
    """`values` [requests, branches, ...] with zeros for `count` more branches."""
    later_axes = (0, 0) * (values.ndim - 2)
    return pad(values, (*later_axes, 0, count))


def _checked(drafter: Drafter, method: str, value: object, nodes: Rows, last: int) -> Tensor:
    """What the drafter's `method` returned, as a tensor [requests, nodes, last] on the device of `nodes`."""
    shape = [*nodes.length.shape, last]
    floating = method == "scores"
    if not isinstance(value, Tensor) or list(value.shape) != shape or value.is_floating_point() != floating:
        kind = "scores" if floating else "token ids"
        raise ValueError(f"{type(drafter).__name__}.{method} must return a tensor of {kind} of the shape {shape}")
    return value.to(nodes.length.device, torch.float32 if floating else torch.int64)
