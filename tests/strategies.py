"""Strategies written as a user would, from the public protocol alone."""

import math
from dataclasses import dataclass

import torch

from decodelab import KEEP, Bounds, Branches, Greedy, Strategy


@dataclass(frozen=True)
class ShrinkingBeam(Strategy):
    num_beams: int

    def bounds(self, max_new_tokens):
        return Bounds(rows=self.num_beams, outputs=self.num_beams, shrinks=True)

    def step(self, rows):
        totals = rows.score[:, None] + rows.process(rows.logits.log_softmax(-1))
        best = totals.flatten().topk(self.num_beams - rows.finished)
        parent, token = best.indices // rows.vocab, best.indices % rows.vocab
        return Branches(parent, token, score=best.values, finished=rows.ends(parent, token))


@dataclass(frozen=True)
class VerifyTree(Strategy):
    """Greedy decoding that hangs a tree of guesses under each new token, and keeps the path that the model agrees to.

    `guesses` are the tree's paths, each after its prefixes.
    """

    guesses: tuple[tuple[int, ...], ...]

    def bounds(self, max_new_tokens):
        count = len(self.guesses)
        return Bounds(rows=1 + count, chain=1 + max(map(len, self.guesses)), nodes=max_new_tokens + count)

    def paths(self, room):
        return [(), *(guess for guess in self.guesses if len(guess) < room)]

    def step(self, rows):
        limit, best = int(rows.max_new_tokens), rows.process(rows.logits).argmax(-1).tolist()
        paths, row = self.paths(limit - int(rows.length[0]))[: rows.width], 0
        while not (ends := rows.ends(*torch.tensor([[row], [best[row]]], device=rows.score.device)).item()):
            if (*paths[row], best[row]) not in paths:
                break
            row = paths.index((*paths[row], best[row]))

        paths = [()] if ends else self.paths(limit - int(rows.length[row]) - 1)
        parent = [row] + [rows.width + paths.index(path[:-1]) for path in paths[1:]]
        token = [best[row]] + [path[-1] for path in paths[1:]]
        count = len(paths)
        return Branches(torch.tensor(parent), torch.tensor(token), torch.zeros(count), torch.full((count,), ends))


@dataclass(frozen=True)
class BestFirst(Strategy):
    """Exact search for the likeliest output: park every extension, and take up the best one."""

    frontier: int

    def bounds(self, max_new_tokens):
        return Bounds(rows=1, parked=self.frontier)

    def row_state(self):
        return {"complete": torch.tensor(False)}

    def request_state(self):
        return {"expanded": torch.tensor(0)}

    def step(self, rows):
        total, parent, token = rows.best(rows.process(rows.log_softmax()), rows.vocab)
        complete = torch.cat([rows.ends(parent, token), rows.row_state["complete"][1:]])
        waiting = torch.arange(1, rows.width, device=parent.device)
        parent, token = torch.cat([parent, waiting]), torch.cat([token, torch.full_like(waiting, KEEP)])
        score = torch.cat([total, rows.score[1:]])
        taken = torch.arange(len(score), device=score.device) == score.argmax()
        expanded = rows.request_state["expanded"] + 1
        return Branches(
            parent,
            token,
            score.masked_fill(score < score.masked_fill(~complete, -math.inf).max(), -math.inf),
            finished=taken & complete,
            parked=~taken,
            row_state={"complete": complete},
            request_state={"expanded": expanded},
            extras={"expanded": expanded.expand(len(score))},
        )


@dataclass(frozen=True)
class Interjecting(Strategy):
    """A beam of two that parks its runner-up, and at every third token gives the leader `count` more."""

    count: int = 5

    def bounds(self, max_new_tokens):
        return Bounds(rows=2, parked=1, outputs=2)

    def step(self, rows):
        total, parent, token = rows.best(None, 3)
        finished, then = rows.ends(parent, token), [[], [], []]
        if rows.length[0] % 3 == 1:
            then[:2] = [[(3 * i + int(token[0])) % rows.vocab for i in range(self.count)], [4, 5]]
        return Branches(parent, token, total, finished, parked=torch.tensor([False, False, True]), then=then)


@dataclass(frozen=True)
class Peeking(Greedy):
    """Says that it is capturable, and asks the host all the same."""

    def step_batch(self, rows):
        rows.score.sum().item()
        return super().step_batch(rows)
