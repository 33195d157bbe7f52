"""The Triton kernels of a step's bookkeeping against torch, under a strategy that does everything at random."""

import dataclasses
import math
import random

import pytest
import torch

from decodelab import KEEP, Bounds, Branches, Engine, Greedy, Speculative, Strategy
from decodelab.kernels import backend, fork
from decodelab.kernels.row_table import RowTable, Status, read_rows
from decodelab.kernels.slots import Space
from tests.models import DEVICE, VOCAB, shared
from tests.references import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@dataclasses.dataclass
class Erratic(Strategy):
    """Forks, parks, carries over and finishes; and now and then makes a mistake."""

    width: int
    rng: random.Random

    def bounds(self, max_new_tokens):
        return Bounds(rows=self.width, parked=2, nodes=3 * self.width + 8)

    def step(self, rows):
        rng, live, branches = self.rng, int(rows.live.sum()), []
        for parks in rng.sample([False] * self.width + [True] * 2, self.width + 2):
            parent = rng.randrange(rows.width)
            token = KEEP if parent >= live or rng.random() < 0.1 else rng.randrange(VOCAB)
            branches.append([parent, token, rng.choice([-math.inf, 0, 1, 2, 3]), rng.random() < 0.1, parks])
        if rng.random() < 0.12:
            place, wrong = rng.choice([(0, -1), (0, 99), (1, VOCAB), (1, -2), (2, math.nan), (4, True)])
            rng.choice(branches)[place] = wrong
        parent, token, score, finished, parked = (torch.tensor(column) for column in zip(*branches, strict=True))
        return Branches(parent, token, score.float(), finished, parked=parked)


MISTAKES = [  # a fault, and the field, branch and value of each change that leads to it
    (fork.Fault.CHAIN, [(0, 4, 7 + 4)]),
    (fork.Fault.CHAIN, [(0, 4, 7 + 2), (0, 5, 7 + 4), (2, 5, 0.0)]),
    (fork.Fault.CHAIN, [(1, 4, KEEP)]),
    (fork.Fault.CHAIN, [(3, 4, True)]),
    (fork.Fault.PARENT, [(0, 4, 99)]),
    (fork.Fault.PARENT, [(0, 4, 7 + 3), (2, 3, -math.inf)]),
]


@dataclasses.dataclass
class Tangled(Strategy):
    """Grows random trees, of which a companion has scored some nodes. Request i soon makes mistake i."""

    other: object
    rng: random.Random

    def companions(self):
        return {"other": self.other}

    def bounds(self, max_new_tokens):
        return Bounds(rows=6, parked=1, chain=3, nodes=80)

    def step_batch(self, rows):
        parent, token, score, finished, parked = (
            torch.tensor(column, device=DEVICE) for column in zip(*map(self.tree, rows.unbind()), strict=True)
        )
        first = rows.extend(parent[:, :2], token[:, :2], score[:, :2] == 0, "other")
        first.extend(parent[:, 2:4] - rows.width, token[:, 2:4], score[:, 2:4] == 0, "other")
        token[:, self.rng.randrange(1, 4)] //= 3  # so that branch is no longer the companion's node
        return Branches(parent, token, score, finished, parked=parked)

    def tree(self, rows):
        """Two branches on rows, two on those, two on any of them, and one that ends or parks."""
        rng, width = self.rng, 7
        starts = [row for row in range(int(rows.live.sum())) if rows.branch[row] < 2] or [0]
        parent = [*rng.choices(starts, k=2), *(width + rng.randrange(n) for n in (2, 2, 4, 4)), 0, 0]
        token = [rng.choice([KEEP, *range(VOCAB)]), *rng.choices(range(VOCAB), k=7)]
        score = [0.0] * 4 + [0.0, rng.choice([0.0, -math.inf]), 0.0, 0.0]
        branches = [parent, token, score, [False] * 7 + [True], [False] * 6 + [True, False]]
        if rows.prompt_ids[0] < len(MISTAKES) and rows.finished == 2:
            for field, branch, wrong in MISTAKES[rows.prompt_ids[0]][1]:
                branches[field][branch] = wrong
        return branches


@pytest.fixture
def faults(triton, monkeypatch):
    """Every fork is made both ways, and compared. This gets each request's faults at each step."""
    found = []

    def both(choices, old, scores, target, pools, rules):
        copied = target._replace(table=RowTable(*map(torch.clone, target.table)), finished=target.finished.clone())
        wanted = fork.fork(choices, old, scores, copied, pools, rules)
        forked = triton.fork(choices, old, scores, target, pools, rules)
        assert torch.equal(forked.faults, wanted.faults)
        sound = ~forked.faults.any(1) & (target.rows[:, 0] > 0)
        for ours, theirs in zip(outcome(forked, target), outcome(wanted, copied), strict=True):
            assert torch.equal(ours[sound], theirs[sound])
        stops = torch.full_like(rules.limit, 3)[:, None]
        given = old.tokens, old.length, stops, rules.limit, choices.parent, choices.token
        assert torch.equal(triton.ends(*given), backend.TORCH.ends(*given))
        found.extend({fault for fault, has in zip(fork.Fault, one, strict=True) if has} for one in forked.faults)
        return forked

    def outcome(forked, target):
        table = read_rows(target.table, target.rows)
        table.tokens[table.status == Status.DROPPED] = 0
        return *forked, *table, target.finished[target.rows[:, 0]]

    mixed = dataclasses.replace(backend.TORCH, fork=both, allocate=triton.allocate)
    monkeypatch.setattr(backend, "choose", lambda device: mixed)
    return found


@pytest.mark.parametrize(("family", "width", "requests"), [("llama", 3, 7), ("gemma3_text", 2, 7), ("llama", 35, 2)])
def test_the_fused_fork_and_stop_rules_are_torchs(family, width, requests, faults):
    prompts, strategy = [[1, 2, 3]] * requests, Erratic(width, random.Random(0))
    Engine(shared(family), block_size=3).generate(prompts, strategy, max_new_tokens=8, eos_token_id=[2, 5])
    assert 0 < sum(map(bool, faults)) < len(faults) / 3


@pytest.mark.parametrize(("family", "other"), [("llama", "gemma3_text"), ("gemma3_text", "llama")])
def test_so_are_they_with_chains_and_a_companion(family, other, faults):
    strategy = Tangled(shared(other), random.Random(0))
    results = Engine(shared(family), block_size=3).generate([[i, 2] for i in range(8)], strategy, max_new_tokens=12)
    wanted = [fault for fault, _ in MISTAKES] + [fork.Fault.LENGTH] * 2
    for result, fault in zip(results, wanted, strict=True):
        assert fault.value.format(strategy="Tangled") in result.error
    assert sum(map(bool, faults)) == 8


def test_a_deep_draft_that_slides_past_its_window_forks_as_in_torch(faults):
    engine, prompts = Engine(shared("gemma2"), block_size=2), [[1, 2, 3]]
    (result,) = engine.generate(prompts, Speculative(shared("gemma2"), 9, branching=[2]), max_new_tokens=24)
    assert result.outputs[0].extras["passes"] == len(faults) == 4
    assert_same([result], engine.generate(prompts, Greedy(), max_new_tokens=24))


@pytest.mark.parametrize(("blocks", "size", "count"), [(4, 3, 5), (1, 1, 1), (170, 16, 1500)])
def test_both_versions_hand_out_the_same_slots(blocks, size, count, triton):
    torch.manual_seed(0)
    owned = (torch.randperm(3 * blocks, device=DEVICE) + 1).view(3, blocks)
    owned[1, blocks // 4 :] = 0
    space = Space(owned, size, (3 * blocks + 1) * size, None)
    paths = owned[:, torch.randint(blocks, (2, count))] * size + torch.randint(size, (3, 2, count), device=DEVICE)
    paths[2], needs = 0, torch.rand(3, count, device=DEVICE) < 0.5
    needs[1] = True
    ours, theirs = triton.allocate(space, paths, needs), backend.TORCH.allocate(space, paths, needs)
    assert ours.overflow.tolist() == theirs.overflow.tolist()
    assert ours.overflow[1:].tolist() == [True, False]
    assert torch.equal(ours.in_use, theirs.in_use)
    assert torch.equal(ours.slot[~ours.overflow], theirs.slot[~ours.overflow])
