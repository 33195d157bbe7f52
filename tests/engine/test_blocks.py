import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from decodelab.engine.blocks import BlockPool


class Leasing(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool, self.leases = BlockPool(20, 4), []

    @rule(limit=st.integers(1, 12))
    def lease(self, limit):
        fits = sum(lease.limit for lease in self.leases) + limit <= 20
        lease = self.pool.lease(limit)
        assert (lease is not None) == fits
        self.leases += [lease] if fits else []

    @precondition(lambda self: self.leases)
    @rule(which=st.integers(0, 20), count=st.integers(0, 14), action=st.sampled_from(["fill", "lower", "release"]))
    def use(self, which, count, action):
        lease = self.leases[which % len(self.leases)]
        if action == "release":
            self.leases.remove(lease)
            self.pool.release(lease)
        else:
            getattr(self.pool, action)(lease, count)

    @invariant()
    def is_sound(self):
        self.pool.check()
        assert self.pool.held == sum(len(lease.blocks) for lease in self.leases)


TestLeasing = Leasing.TestCase


def test_the_check_finds_a_block_held_twice():
    pool = BlockPool(4, 4)
    one, other = pool.lease(2), pool.lease(2)
    pool.fill(one, 1)
    other.blocks.append(one.blocks[0])
    with pytest.raises(AssertionError, match="held twice"):
        pool.check()
