"""The cache under any order of what calls can do to it, with several streams open at once."""

import contextlib
import functools
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from decodelab import BeamHF, CacheError, Engine, Greedy, Request, Sampling, Speculative
from decodelab.engine.kv.allocator import BlockAllocator
from decodelab.kernels.row_table import Status, read_rows
from tests.models import shared
from tests.references import assert_same
from tests.strategies import Interjecting

STEM = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9, 7]
# Beams and samples fork; beams and rejected drafts are cut.
KINDS = [Greedy(), BeamHF(3), Sampling(n=5, seed=0), Speculative("ngram", 2), Interjecting()]
# A case's prompt may go on from what the same case without the last entry has generated.
cases = st.tuples(st.sampled_from([3, 9, 14]), st.sampled_from([0, 1]), st.sampled_from(KINDS), st.booleans())


def request_for(case):
    length, last, kind, follows = case
    earlier = alone((length, last, kind, False))[0].outputs[0].token_ids if follows else []
    return Request([*STEM[:length], last, last, *earlier], kind, max_new_tokens=9)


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
    cache_tokens = 64

    def __init__(self):
        super().__init__()
        self.engine = Engine(shared("gemma2"), cache_tokens=self.cache_tokens, block_size=2, chunk_size=5)
        self.cache, self.streams, self.pinned = self.engine._core.runner.cache, [], []

    @property
    def loop(self):
        return next((loop for loop in self.engine._core.loops if loop.scheduler.running), None)

    @precondition(lambda self: len(self.streams) < 3)
    @rule(chosen=st.lists(cases, min_size=1, max_size=4))
    def admit(self, chosen):
        self.streams.insert(0, (self.engine.stream([request_for(case) for case in chosen]), chosen))
        self.advance(0, 1)

    @precondition(lambda self: self.streams)
    @rule(which=st.integers(0, 2), events=st.integers(1, 20))
    def advance(self, which, events):
        stream, chosen = entry = self.streams[which % len(self.streams)]
        for _ in range(events):
            if (event := next(stream, None)) is None:
                self.streams.remove(entry)
                return
            if event.finished:
                self.check(event.result, chosen[int(event.request_id)])

    @rule(case=cases)
    def generate_and_follow_up(self, case):
        for one in (*case[:3], False), (*case[:3], True):
            self.check(self.engine.generate(request_for(one))[0], one)

    def check(self, result, case):
        if result.error:
            assert "aborted" in result.error or (self.cache_tokens and "open ranges" in result.error)
        else:
            assert_same([result], alone(case))

    @precondition(lambda self: self.loop)
    @rule()
    def preempt(self):
        (loop := self.loop)._read_back_to(0)
        if holders := loop.scheduler.paused or loop.scheduler.running:
            loop.scheduler.preempt(next(reversed(holders)))

    @precondition(lambda self: self.streams)
    @rule(which=st.integers(0, 4))
    def abort(self, which):
        if which == 4:
            self.streams.pop()[0].close()
        self.engine.abort(str(which))

    @rule(keep_memory=st.booleans())
    def clear(self, keep_memory):
        self.engine.clear_cache(keep_memory=keep_memory)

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
        for job in self.loop.scheduler.running if self.loop else ():
            table = read_rows(self.loop.buffers.table, torch.tensor(job.rows))
            for pool, blocks in enumerate(job.blocks()):
                slots = table.slots[table.status == Status.LIVE][:, pool]
                assert set((slots[slots > 0] // 2).tolist()) <= set(blocks)

    def teardown(self):
        while self.streams:
            self.advance(0, 100)
        self.pinned = []
        self.engine.clear_cache()
        assert [pool.entries.numel() for pool in self.cache.pools] == [0, 0]
        assert not self.cache.holders
        assert not self.cache.generated


class GrowingCacheMachine(CacheMachine):
    cache_tokens = None


@pytest.mark.parametrize("machine", [CacheMachine, GrowingCacheMachine])
def test_the_cache_stays_sound(machine, small_steps):
    run_state_machine_as_test(machine, settings=settings(max_examples=10, stateful_step_count=20))


def test_the_check_finds_a_lost_block_and_a_reference_too_many():
    pool = BlockAllocator()
    pool.resize(4)
    block = pool.take()
    pool.check([block])
    for held in ([], [block, block]):
        with pytest.raises(AssertionError, match="references"):
            pool.check(held)
