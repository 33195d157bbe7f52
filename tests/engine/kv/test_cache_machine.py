"""The cache under any order of admitting, forking, cutting, evicting, preempting, aborting and importing."""

import contextlib
import functools
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from decodelab import BeamHF, CacheError, Engine, Greedy, Request, Sampling, Speculative
from decodelab.engine.kv.allocator import BlockAllocator
from decodelab.engine.state.row_table import Status
from tests.models import shared
from tests.references import assert_same

STEM = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9, 7]
# Beams and samples fork; beams and rejected drafts are cut.
KINDS = [Greedy(), BeamHF(3), Sampling(n=2, seed=0), Speculative("ngram", 2)]
cases = st.tuples(st.sampled_from([3, 9, 14]), st.sampled_from([0, 1, 2]), st.sampled_from(KINDS))


def request_for(case, **more):
    length, last, kind = case
    return Request([*STEM[:length], last, last], kind, max_new_tokens=9, **more)


@functools.cache
def alone(case):
    return Engine(shared("gemma2"), reuse=False).generate(request_for(case))


@functools.cache
def export(length):
    engine = Engine(shared("gemma2"), block_size=2)
    engine.generate([STEM[:length]], Greedy(), max_new_tokens=3, keep_cache=True)
    with tempfile.TemporaryDirectory() as folder:
        engine.block_range("0").export(path := Path(folder) / "blocks")
        return path.read_bytes()


class CacheMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.engine = Engine(shared("gemma2"), cache_tokens=64, block_size=2, chunk_size=5)
        self.cache, self.stream, self.cases, self.pinned = self.engine._runner.cache, None, [], []

    @precondition(lambda self: not self.stream)
    @rule(chosen=st.lists(cases, min_size=2, max_size=5))
    def admit(self, chosen):
        self.cases, self.stream = chosen, self.engine.stream([request_for(case) for case in chosen])
        self.advance(1)

    @precondition(lambda self: self.stream)
    @rule(events=st.integers(1, 12))
    def advance(self, events):
        for _ in range(events):
            if (event := next(self.stream, None)) is None:
                self.stream = None
                return
            if event.finished and not event.error:
                assert_same([event.result], alone(self.cases[int(event.request_id)]))
            assert not event.error or "aborted" in event.error or "open ranges" in event.error

    @precondition(lambda self: self.engine._loop and self.engine._loop._scheduler.running)
    @rule()
    def preempt(self):
        self.engine._loop._read_back_to(0)
        if self.engine._loop._scheduler.running:
            self.engine._loop._scheduler.preempt()

    @precondition(lambda self: self.stream)
    @rule(which=st.integers(0, 5))
    def abort(self, which):
        if which == 5:
            self.stream.close()
            self.stream = None
        self.engine.abort(str(which))

    @rule(pool=st.integers(0, 1), count=st.integers(1, 32))
    def evict(self, pool, count):
        blocks = self.cache.pools[pool].blocks
        blocks.release([blocks.take() for _ in range(min(count, blocks.available))])

    @rule(length=st.sampled_from([5, 14]))
    def take_in(self, length):
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(CacheError):
            (path := Path(folder) / "blocks").write_bytes(export(length))
            self.engine.import_blocks(path)

    @rule(which=st.integers(0, 2))
    def pin(self, which):
        """The range before it is dropped."""
        with contextlib.suppress(CacheError):
            blocks = self.engine.block_range(str(which))
            self.pinned = [(blocks, [block.clone() for window in blocks.windows for block in blocks[window]])]

    @invariant()
    def the_books_balance_and_pinned_blocks_stay(self):
        self.cache.check()
        for blocks, before in self.pinned:
            assert all(map(torch.equal, (block for window in blocks.windows for block in blocks[window]), before))

    @invariant()
    def rows_stand_on_their_own_blocks(self):
        for job in self.engine._loop._scheduler.running if self.engine._loop else ():
            table = self.engine._buffers.table.read(torch.tensor(job.rows))
            for pool, block_table in enumerate(job.tails):
                slots = table.slots[table.status == Status.LIVE][:, pool]
                assert set((slots[slots > 0] // 2).tolist()) <= set(block_table.tail.tolist())

    def teardown(self):
        while self.stream:
            self.advance(100)
        self.pinned = []
        self.engine.clear_cache()
        assert [pool.blocks.available for pool in self.cache.pools] == [pool.blocks.size for pool in self.cache.pools]


TestCacheMachine = CacheMachine.TestCase
TestCacheMachine.settings = settings(max_examples=15, stateful_step_count=25)


def test_the_check_finds_a_lost_block_and_a_reference_too_many():
    pool = BlockAllocator()
    pool.grow(4)
    block = pool.take()
    pool.check([block])
    for held in ([], [block, block]):
        with pytest.raises(AssertionError, match="references"):
            pool.check(held)
