"""Growing a pool on a device that is nearly full."""

import pytest
import torch

from decodelab.engine.kv.pool import KeyPool
from decodelab.engine.kv.spec import KVSpec
from decodelab.engine.scheduling import pool_sizing
from decodelab.engine.scheduling.pool_sizing import Sizing
from tests.models import DEVICE


def filled_pool(blocks):
    pool = KeyPool(KVSpec(None, 4, 8, 8, 128, 16), 16, torch.float32, DEVICE)
    pool.resize(blocks)
    return pool, pool.entries.normal_().cpu().clone(), pool.index_keys.normal_().cpu().clone()


def assert_holds(pool, entries, index_keys):
    assert pool.entries.device == pool.index_keys.device == pool.device
    assert torch.equal(pool.entries[:, :, : entries.shape[2]].cpu(), entries)
    assert torch.equal(pool.index_keys[:, : entries.shape[2]].cpu(), index_keys)


@pytest.mark.parametrize(("free", "grown"), [(1000, 202), (150, 135)])
def test_a_pool_doubles_or_takes_what_fits_beside_it(free, grown, monkeypatch):
    pool, *values = filled_pool(100)
    monkeypatch.setattr(pool_sizing, "free_bytes", lambda device: free * pool.block_bytes)
    monkeypatch.setattr(pool_sizing, "_LEAST_BYTES", 0)
    assert Sizing(None).provide({pool: 101}) == []
    assert pool.blocks.size == grown
    assert_holds(pool, *values)


@pytest.mark.gpu
def test_through_the_host_a_pool_needs_only_its_new_size():
    pool, *values = filled_pool(100)
    others = torch.cuda.memory_allocated() - pool.bytes
    torch.cuda.reset_peak_memory_stats()
    pool.resize(150, through_host=True)
    assert torch.cuda.max_memory_allocated() - others < 1.1 * pool.bytes
    assert_holds(pool, *values)


@pytest.mark.gpu
def test_a_pool_that_could_not_grow_comes_back_from_the_host():
    pool, *values = filled_pool(100)
    with pytest.raises(torch.OutOfMemoryError):
        pool.resize(10**7, through_host=True)
    assert Sizing(None).provide({pool: 1}) == []
    assert_holds(pool, *values)
